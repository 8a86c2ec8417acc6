// Aggregates the rows that `approximate` marked in its masks.
//
// A work item takes 32 rows, packs the planes of all columns into as few 32x32 bit matrices as
// hold them, and transposes those in registers. It keeps totals in private memory for as long as
// the group stays the same, and then adds them to a table: in local memory, with a copy for each
// of several neighbouring work items, if that fits, else in global memory.
//
// src/device/codegen.rs defines what differs between queries:
//   CONSTANTS      further parameters, so that a new literal builds nothing
//   MATRICES, LOAD_MATRICES, CONDITIONS
//   COMPUTE        one row's nodes, and `group`
//   SLOTS(X)       X(number, kind, first word, value) for each slot
//   TABLE_WORDS    words for each group
//   BY_PLANES      for plain counts and sums without groups: a slot's value is that of all 32 rows,
//                  by one bit count for each plane
//   SPARSE         for few rows: their bits are picked out of the planes, a row at a time
//   LOCAL_TABLE, FLOATS, WIDE_ATOMICS, PTX_FLOAT_SUMS

#define LOAD(matrix, to, index, from, bits) \
  load_planes(matrices[matrix], to, from, bits, planes, fields + index, span.stride, word);
#ifdef SPARSE
#define BITS(matrix, at, bits) pick_bits(matrices[matrix] + at, bits, row)
#else
#define BITS(matrix, at, bits) (matrices[matrix][row] >> at & 0xFFFFFFFFu >> (32 - bits))
#endif
#define RANK(type, index, code) ((type)fields[index].offset + (code) * (type)fields[index].scale)
#define LOOKUP(table_at, index) program[(uint)table_at + (uint)index]
#define HOLDS(condition) (conditions[condition] >> row & 1)
#define SUM_OF(matrix, at, bits, index, mask) \
  (fields[index].offset * popcount(mask) + fields[index].scale * sum_planes(matrices[matrix] + at, bits, mask))

INLINE ulong sum_planes(const uint *planes, int count, uint rows) {
  ulong sum = 0;
  UNROLL for (int bit = 0; bit < 32; bit++)
    if (bit < count) sum += (ulong)popcount(planes[bit] & rows) << bit;
  return sum;
}

INLINE uint pick_bits(const uint *planes, int count, uint row) {
  uint code = 0;
  UNROLL for (int bit = 0; bit < 32; bit++)
    if (bit < count) code |= rotate(planes[bit], bit - row) & 1u << bit;
  return code;
}

#define DECLARE(number, kind, at, value) Total total##number = total_of(0);
#define ADD(number, kind, at, value) total##number = merge(kind, total##number, total_of(value));
#define ADD_COPY(number, kind, at, value) \
  total##number = merge(kind, total##number, read_total(kind, copies + at * entries, entries, entry));
#define TO_GLOBAL(number, kind, at, value) \
  add_to_global(kind, table + at * groups, groups, current, total##number), total##number = total_of(0);
#define TO_LOCAL(number, kind, at, value) \
  add_to_local(kind, copies + at * entries, entries, current * copy_count + copy, total##number), total##number = total_of(0);

#ifdef LOCAL_TABLE
#define FLUSH SLOTS(TO_LOCAL)
#else
#define FLUSH SLOTS(TO_GLOBAL)
#endif

// `groups` is even, which aligns the wide slots. The conditions' masks follow the filter's.
KERNEL aggregate(global const uint *restrict planes, global const uint *restrict program, global uint *out,
                 local ulong *shared, uint spans_at, uint span_count, uint masks_at, uint mask_words,
                 uint table_at, uint groups, uint copy_count CONSTANTS) {
  const uint item = get_local_id(0);
  global uint *table = out + table_at;
  uint current = 0;
  SLOTS(DECLARE)
#ifdef LOCAL_TABLE
  local uint *copies = (local uint *)shared;
  const uint entries = groups * copy_count, copy = item & (copy_count - 1);
  for (uint i = item; i < entries * TABLE_WORDS; i += GROUP) copies[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
#endif

  EACH_TILE(walk) {
    const uint tile = walk.tile;
    const Span span = *walk.span;
    global const Field *restrict fields = AT(Field, span.fields_at);
    for (uint index = item; index < TILE_WORDS; index += GROUP) {
      global const uint *masks = program + masks_at + tile * TILE_WORDS + index;
      const uint rows = masks[0], word = first_row_of(tile, span) / 32 + index;
      if (!rows) continue;
      uint conditions[CONDITIONS + 1], matrices[MATRICES + 1][32];
      UNROLL for (int i = 0; i < CONDITIONS; i++) conditions[i] = masks[(i + 1) * mask_words];
      UNROLL for (int i = 0; i < MATRICES; i++)
        UNROLL for (int bit = 0; bit < 32; bit++) matrices[i][bit] = 0;
      LOAD_MATRICES
#ifdef BY_PLANES
      SLOTS(ADD)
#else
#ifdef SPARSE
      for (uint rest = rows; rest; rest &= rest - 1) {
        const uint row = lowest_bit(rest);
#else
      UNROLL for (int i = 0; i < MATRICES; i++) transpose(matrices[i]);
      EACH_ROW for (int row = 0; row < 32; row++) {
        if (!(rows >> row & 1)) continue;
#endif
        COMPUTE
        if (group != current) {
          FLUSH
          current = group;
        }
        SLOTS(ADD)
      }
#endif
    }
  }
  FLUSH

#ifdef LOCAL_TABLE
  barrier(CLK_LOCAL_MEM_FENCE);
  for (current = item; current < groups; current += GROUP) {
    for (uint entry = current * copy_count; entry < (current + 1) * copy_count; entry++) { SLOTS(ADD_COPY) }
    SLOTS(TO_GLOBAL)
  }
#endif
}
