// Sets of join keys, as src/program/key_set.rs lays them out: a bitmap, or a sorted list.
// Of a bitmap, a launch gets only the buckets that its rows can reach.

typedef struct {
  ulong first;
  ulong last;
  uint shift;
  uint count;      // the members up to `last`
  uint starts_at;  // 0 where only `has_key` is asked of a bitmap
  uint members_at;
  uint is_sorted;
  uint unused;
} Keys;

// For a bitmap; 0 unless `wanted` is 1. It has no branch, so that many rows' reads overlap.
INLINE uint has_key(Keys keys, global const uint *program, ulong rank, uint wanted) {
  ulong origin = keys.first / 128 * 128, bit = rank - origin;
  wanted &= bit <= keys.last - origin;
  return program[keys.members_at + (wanted ? (uint)(bit / 32) : 0)] >> (uint)bit % 32 & wanted;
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
  Keys keys = *AT(Keys, keys_at);
  ulong near = clamp(rank, keys.first, keys.last);
  uint bucket = (near >> keys.shift) - (keys.first >> keys.shift), position = program[keys.starts_at + bucket];
  if (keys.is_sorted)
    position = count_less(AT(ulong, keys.members_at), position, program[keys.starts_at + bucket + 1], near);
  else
    position += count_bits(AT(Mask, keys.members_at)[bucket] & first_bits(near % 128));
  return rank > keys.last ? keys.count : position;
}
