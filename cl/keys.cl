// Sets of join keys, as src/program/key_set.rs lays them out: a bitmap, or a sorted list.

typedef struct {
  ulong first;
  ulong last;
  uint shift;
  uint count;
  uint starts_at;  // 0 where only `has_key` is asked of a bitmap
  uint members_at;
  uint is_sorted;
  uint unused;
} Keys;

// For a bitmap.
INLINE uint has_key(Keys keys, global const uint *program, ulong rank) {
  if (rank < keys.first || rank > keys.last) return 0;
  return program[keys.members_at + (uint)(rank / 32 - keys.first / 32)] >> (uint)rank % 32 & 1;
}

// Kept out of line, since its callers are unrolled for 32 rows.
static __attribute__((noinline)) uint count_less(global const ulong *sorted, uint start, uint end, ulong rank) {
  while (start < end) {
    uint middle = start + (end - start) / 2;
    if (sorted[middle] < rank) start = middle + 1;
    else end = middle;
  }
  return start;
}

// How many members lie below `rank`.
INLINE uint position_of(global const uint *program, uint keys_at, ulong rank) {
  global const Keys *keys = AT(Keys, keys_at);
  if (rank < keys->first) return 0;
  if (rank > keys->last) return keys->count;
  uint bucket = (rank >> keys->shift) - (keys->first >> keys->shift), start = program[keys->starts_at + bucket];
  if (keys->is_sorted) return count_less(AT(ulong, keys->members_at), start, program[keys->starts_at + bucket + 1], rank);
  return start + popcount(program[keys->members_at + bucket] & ((1u << (uint)rank % 32) - 1));
}
