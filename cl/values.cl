// Tests that need a row's value, where comparing plane by plane will not do.
//
// Each takes one word of rows, and returns those that surely pass (x) and those that may (y).
// These need many registers, so they are built into a second copy of the `approximate` kernel.

enum { OUTSIDE, INSIDE, MIXED };

typedef struct {
  Field coarse;  // at most 16 planes
  Field fine;    // all planes on the device
  ulong origin;
  uint shift;
  uint last_bucket;
  uint classes_at;
  uint ranges_at;
  uint range_count;
  uint unused;
} Set;

typedef struct {
  Field sides[2];     // at most 32 planes each
  uint tables_at[2];  // 0 for none
  ulong negative_zero;
  uint has_negative_zero;
  uint equality;
} Comparison;

INLINE uint bucket_of(Set set, ulong rank) {
  return min(sub_sat(rank, set.origin) >> set.shift, (ulong)set.last_bucket);
}

// How the ranks from `first` to `last` lie to the set, by binary search.
INLINE uint search(global const ulong *ranges, uint count, ulong first, ulong last) {
  while (count > 1) {
    uint middle = count / 2;
    ranges += ranges[2 * middle] <= last ? 2 * middle : 0;
    count -= middle;
  }
  if (ranges[0] > last || ranges[1] < first) return OUTSIDE;
  return ranges[0] <= first && last <= ranges[1] ? INSIDE : MIXED;
}

// A table lookup on the leading planes settles most rows. The others are read whole and searched.
INLINE uint2 test_set(global const Set *stored, global const uint *program, global const uint *planes,
                      uint stride, uint word, uint rows) {
  Set set = *stored;
  global const uchar *classes = AT(uchar, set.classes_at);
  uint inside = 0, mixed = ~0u;
  if (set.coarse.slack >> set.shift == 0) {
    uint codes[32] = {0};
    load_planes(codes, 0, 0, 16, planes, &stored->coarse, stride, word);
    transpose(codes);
    mixed = 0;
    EACH_ROW for (int row = 0; row < 32; row++) {
      ulong rank = set.coarse.offset + codes[row] * set.coarse.scale;
      uint class = classes[bucket_of(set, rank)];
      if (set.coarse.slack && class != classes[bucket_of(set, add_sat(rank, set.coarse.slack))]) class = MIXED;
      inside |= (class & INSIDE) << row;
      mixed |= class / MIXED << row;
    }
  }
  uint undecided = 0;
  for (mixed &= rows; mixed; mixed &= mixed - 1) {
    uint row = lowest_bit(mixed);
    ulong bits = read_row(planes + set.fine.planes_at + word, stride, set.fine.count, row);
    ulong rank = set.fine.offset + bits * set.fine.scale;
    uint class = search(AT(ulong, set.ranges_at), set.range_count, rank, add_sat(rank, set.fine.slack));
    inside |= (class & INSIDE) << row;
    undecided |= class / MIXED << row;
  }
  return (uint2)(inside, inside | undecided);
}

// The least and the greatest value that one side may have.
INLINE ulong2 side_of(Comparison comparison, int side, global const uint *program, uint code) {
  Field field = comparison.sides[side];
  ulong least = field.offset + code * field.scale;
  if (comparison.tables_at[side]) least = program[comparison.tables_at[side] + least];
  ulong greatest = add_sat(least, field.slack);
  if (comparison.has_negative_zero) {
    least += least == comparison.negative_zero;
    greatest += greatest == comparison.negative_zero;
  }
  return (ulong2)(least, greatest);
}

INLINE uint2 test_comparison(global const Comparison *stored, global const uint *program,
                             global const uint *planes, uint stride, uint word) {
  Comparison comparison = *stored;
  uint codes[2][32];
  UNROLL for (int side = 0; side < 2; side++) {
    load_planes(codes[side], 0, 0, 32, planes, &stored->sides[side], stride, word);
    transpose(codes[side]);
  }
  uint2 passing = 0;
  EACH_ROW for (int row = 0; row < 32; row++) {
    ulong2 a = side_of(comparison, 0, program, codes[0][row]), b = side_of(comparison, 1, program, codes[1][row]);
    uint sure = comparison.equality ? a.x == b.y && a.y == b.x : a.y < b.x;
    uint maybe = comparison.equality ? a.x <= b.y && b.x <= a.y : a.x < b.y;
    passing |= (uint2)(sure << row, maybe << row);
  }
  return passing;
}
