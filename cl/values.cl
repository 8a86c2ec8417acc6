// Tests that need a row's value, where comparing plane by plane will not do.
//
// Each takes one word of rows, and returns those that surely pass (x) and those that may (y).
// These need many registers, so they are built into a second copy of the `approximate` kernel.

enum { OUTSIDE, INSIDE, MIXED };

typedef struct {
  Field coarse;  // at most 32 planes
  Field fine;    // all planes on the device
  ulong origin;
  uint shift;
  uint last_bucket;
  uint classes_at;
  uint ranges_at;
  uint range_count;
  uint keys_at;  // where not 0, the set is these keys, and has no classes or ranges
} Set;

typedef struct {
  Field sides[2];     // at most 32 planes each
  uint keys_at[2];    // 0 for none
  uint tables_at[2];  // likewise
  ulong divisors[2];  // likewise; else the side has digits, which become the key of a double's bits
  ulong negative_zero;
  uint has_negative_zero;
  uint equality;
} Comparison;

// Scattered reads of global memory take a turn for each cache line, so a work group keeps one
// set's class table in local memory. The program's first two words say where that is, and its size.
INLINE void load_classes(local uint *classes, global const uint *program) {
  for (uint i = get_local_id(0); i < program[1]; i += GROUP) classes[i] = program[program[0] + i];
  barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE uint class_of(Set set, global const uint *program, local const uint *classes, ulong rank) {
  uint bucket = min(rank > set.origin ? (rank - set.origin) >> set.shift : 0, (ulong)set.last_bucket);
  uint word = set.classes_at == program[0] ? classes[bucket / 16] : program[set.classes_at + bucket / 16];
  return word >> bucket % 16 * 2 & 3;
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

// The same for keys, by counting those in between.
INLINE uint search_keys(global const uint *program, uint keys_at, ulong first, ulong last) {
  uint end = last == ULONG_MAX ? AT(Keys, keys_at)->count : position_of(program, keys_at, last + 1);
  uint members = end - position_of(program, keys_at, first);
  return members == 0 ? OUTSIDE : members - 1 == last - first ? INSIDE : MIXED;
}

// A table lookup on the leading planes settles most rows. The others are searched for.
INLINE uint2 test_set(global const Set *stored, global const uint *program, local const uint *classes,
                      global const uint *planes, uint stride, uint word, uint rows) {
  Set set = *stored;
  uint codes[32], inside = 0, mixed = ~0u;
  load_planes(codes, 0, 0, 32, planes, &stored->coarse, stride, word);
  transpose(codes);
  if (set.keys_at) {
    Keys keys = *AT(Keys, set.keys_at);
    if (!keys.is_sorted && !set.coarse.slack) {
      mixed = 0;
      EACH_ROW for (int row = 0; row < 32; row++)
        inside |= has_key(keys, program, set.coarse.offset + codes[row] * set.coarse.scale, rows >> row & 1) << row;
    }
  } else if (set.coarse.slack >> set.shift == 0) {
    mixed = 0;
    EACH_ROW for (int row = 0; row < 32; row++) {
      ulong rank = set.coarse.offset + codes[row] * set.coarse.scale;
      uint class = class_of(set, program, classes, rank);
      if (set.coarse.slack && class != class_of(set, program, classes, add_sat(rank, set.coarse.slack))) class = MIXED;
      inside |= (class & INSIDE) << row;
      mixed |= class / MIXED << row;
    }
  }
  uint undecided = 0;
  for (mixed &= rows; mixed; mixed &= mixed - 1) {
    uint row = lowest_bit(mixed), code = 0, further = set.fine.count - set.coarse.count;
    // An index that is known only now would move the codes out of the registers.
    EACH_ROW for (int other = 0; other < 32; other++) code = other == row ? codes[other] : code;
    global const uint *next_plane = planes + set.fine.planes_at + set.coarse.count * stride + word;
    ulong bits = (ulong)code << further | read_row(next_plane, stride, further, row);
    ulong first = set.fine.offset + bits * set.fine.scale, last = add_sat(first, set.fine.slack);
    uint class = set.keys_at ? search_keys(program, set.keys_at, first, last)
                             : search(AT(ulong, set.ranges_at), set.range_count, first, last);
    inside |= (class & INSIDE) << row;
    undecided |= class / MIXED << row;
  }
  return (uint2)(inside, inside | undecided);
}

// The key of the bits of the double that `digits` stand for, unless `divisor` is 0. Both count from LONG_MIN.
INLINE ulong key_of_digits(ulong digits, ulong divisor) {
#ifdef FLOATS
  if (divisor) return float_to_key(float_divide(float_from_signed(digits ^ LONG_MIN, 0), divisor), 0) ^ LONG_MIN;
#endif
  return digits;
}

// The least and the greatest value that one side may have.
INLINE ulong2 side_of(Comparison comparison, int side, global const uint *program, uint code, ulong divisor) {
  Field field = comparison.sides[side];
  ulong least = field.offset + code * field.scale;
  if (comparison.tables_at[side]) least = program[comparison.tables_at[side] + least];
  ulong greatest = key_of_digits(add_sat(least, field.slack), divisor);
  least = key_of_digits(least, divisor);
  if (comparison.has_negative_zero) {
    least += least == comparison.negative_zero;
    greatest += greatest == comparison.negative_zero;
  }
  return (ulong2)(least, greatest);
}

// The row's bit in each of two words: whether it surely passes, and whether it may.
INLINE uint2 compare_sides(uint equality, ulong2 a, ulong2 b, uint row) {
  uint sure = equality ? a.x == b.y && a.y == b.x : a.y < b.x;
  uint maybe = equality ? a.x <= b.y && b.x <= a.y : a.x < b.y;
  return (uint2)(sure << row, maybe << row);
}

// Row by row, as a division for each of 32 rows would swell the kernel that all other comparisons use.
INLINE uint2 test_digits(Comparison comparison, global const uint *program, global const uint *planes, uint stride,
                         uint word, uint rows) {
  uint2 passing = 0;
  for (; rows; rows &= rows - 1) {
    uint row = lowest_bit(rows);
    ulong2 sides[2];
    UNROLL for (int side = 0; side < 2; side++) {
      Field field = comparison.sides[side];
      uint code = read_row(planes + field.planes_at + word, stride, field.count, row);
      sides[side] = side_of(comparison, side, program, code, comparison.divisors[side]);
    }
    passing |= compare_sides(comparison.equality, sides[0], sides[1], row);
  }
  return passing;
}

INLINE uint2 test_comparison(global const Comparison *stored, global const uint *program,
                             global const uint *planes, uint stride, uint word, uint rows) {
  Comparison comparison = *stored;
  if (comparison.divisors[0] | comparison.divisors[1])
    return test_digits(comparison, program, planes, stride, word, rows);
  uint codes[2][32];
  UNROLL for (int side = 0; side < 2; side++) {
    load_planes(codes[side], 0, 0, 32, planes, &stored->sides[side], stride, word);
    transpose(codes[side]);
  }
  UNROLL for (int side = 0; side < 2; side++) {
    if (!comparison.keys_at[side]) continue;
    // A joined column: the key's position stands in for its code from here on.
    Field *key = comparison.sides + side;
    EACH_ROW for (int row = 0; row < 32; row++) {
      ulong rank = key->offset + codes[side][row] * key->scale;
      codes[side][row] = rows >> row & 1 ? position_of(program, comparison.keys_at[side], rank) : 0;
    }
    key->offset = 0;
    key->scale = 1;
  }
  uint2 passing = 0;
  EACH_ROW for (int row = 0; row < 32; row++) {
    ulong2 a = side_of(comparison, 0, program, codes[0][row], 0);
    ulong2 b = side_of(comparison, 1, program, codes[1][row], 0);
    passing |= compare_sides(comparison.equality, a, b, row);
  }
  return passing;
}
