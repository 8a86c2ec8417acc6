// What all kernels share. OpenCL C 1.2; src/device/upload.rs writes these structs.
//
// A launch covers many spans, each a run of one segment's rows. Spans are cut into tiles, and a
// work group takes a run of tiles. Names that end in `_at` are offsets in 32-bit words.
//
// Tunables, set for each device by src/device/programs.rs:
//   GROUP       work items in a group, a power of two from 16 to 128
//   EACH_ROW    the pragma on loops over a word's 32 rows; unrolled, their codes stay in registers
// It also defines the constants that the host shares, such as ITEM_ROWS, which is 128.

#define TILE_ROWS (GROUP * ITEM_ROWS)
#define TILE_WORDS (TILE_ROWS / 32)

#define UNROLL _Pragma("unroll")
// Constant arguments must reach these functions' bodies, or arrays leave the registers.
#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

typedef struct {
  uint first_tile;  // counted from the start of the launch
  uint first_row;   // counted from the start of the segment
  uint end_row;
  uint stride;      // words from one plane to the next
  uint steps_at;
  uint step_count;
  uint fields_at;
  uint unused;
} Span;

// Planes read as a number: a row's value is between `offset + bits * scale` and `slack` more.
typedef struct {
  ulong scale;
  ulong offset;
  ulong slack;
  uint planes_at;
  uint count;
} Field;

#define AT(type, offset) ((global const type *)(program + (offset)))

// A work group's way through its run of tiles. One more span after the last marks the end.
typedef struct {
  global const Span *span;
  uint tile;
  uint end;
} Walk;

INLINE Walk start_walk(global const Span *spans, uint count) {
  uint first = spans[0].first_tile, end = spans[count].first_tile;
  uint share = (end - first + get_num_groups(0) - 1) / get_num_groups(0), tile = first + get_group_id(0) * share;
  while (count > 1) {
    uint middle = count / 2;
    spans += spans[middle].first_tile <= tile ? middle : 0;
    count -= middle;
  }
  Walk walk = {spans, tile, min(tile + share, end)};
  return walk;
}

#define EACH_TILE(walk)                                                                \
  for (Walk walk = start_walk(AT(Span, spans_at), span_count); walk.tile < walk.end; \
       walk.span += ++walk.tile == walk.span[1].first_tile)

INLINE uint first_row_of(uint tile, Span span) {
  return span.first_row + (tile - span.first_tile) * TILE_ROWS;
}

// A bit for each of a work item's rows, or for each of a bucket's keys.
typedef uint4 Mask;

INLINE uint count_bits(Mask mask) {
  mask = popcount(mask);
  return mask.x + mask.y + mask.z + mask.w;
}

INLINE Mask first_bits(uint count) {
  Mask bits = sub_sat((Mask)count, (Mask)(0, 32, 64, 96));
  return select(((Mask)1 << bits) - 1, (Mask)~0u, bits >= 32);
}

INLINE uint lowest_bit(uint word) { return 31 - clz(word & -word); }

// One row's bits in `count` planes, the first plane highest.
INLINE ulong read_row(global const uint *plane, uint stride, uint count, uint row) {
  ulong bits = 0;
  plane += row / 32;
  // Eight loads in flight at a time.
  _Pragma("unroll 8") for (uint i = 0; i < count; i++, plane += stride) bits = bits << 1 | (*plane >> row % 32 & 1);
  return bits;
}

// Fills `matrix[to]` and on with `bits` planes of a field, from bit `from` upwards, for one word
// of rows. Bits that the field lacks are zero.
INLINE void load_planes(uint *matrix, int to, int from, int bits, global const uint *planes,
                        global const Field *field, uint stride, uint word) {
  uint count = field->count, last_at = field->planes_at + (count - 1) * stride + word;
  UNROLL for (int bit = 0; bit < 32; bit++)
    if (bit < bits) matrix[to + bit] = from + bit < count ? planes[last_at - (from + bit) * stride] : 0;
}

// Turns 32 planes of 32 rows into the rows' codes.
INLINE void transpose(uint *matrix) {
  UNROLL for (int level = 4; level >= 0; level--) {
    const uint size = 1 << level, low = 0xFFFFFFFFu / ((1u << size) + 1);
    UNROLL for (int upper = 0; upper < 32; upper++) {
      if (upper & size) continue;
      uint a = matrix[upper], b = matrix[upper + size];
      matrix[upper] = (a & low) | (b << size & ~low);
      matrix[upper + size] = (a >> size & low) | (b & ~low);
    }
  }
}
