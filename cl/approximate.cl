// Runs a predicate's steps (src/program/steps.rs) on the approximations.
//
// A work item holds 128 rows as two masks: those that surely pass and those that may. It counts
// the first, and tells the host of the undecided rows, or of all that may pass. A tile with few
// such rows lists them in order; a dense one sends its masks.
//
// Tunables:
//   FIRST_PLANES  planes read before the first look whether any row is still tied with a bound
//   SHORT_PLANES  the same, for a test of fewer planes than that
//   LATER_PLANES  planes read between later looks

#define FIRST_PLANES 11
#define LATER_PLANES 2
#define SHORT_PLANES 6

enum { RANGE, SET, COMPARISON, UNKNOWN, OPEN, CLOSE };
// Step flags. The tie's number lies above them.
enum { NEGATED = 1, TEST_FIRST = 2, TEST_LAST = 4, FIRST_UNDECIDED = 8, LAST_UNDECIDED = 16, TIE_SHIFT = 5 };
// Launch flags.
enum { LIST_UNDECIDED = 1, LIST_SURE = 2, KEEP_MASK = 4 };

typedef struct {
  uint kind;
  uint flags;
  uint at;  // a range's planes, or the details of another test
  uint count;
  ulong first;  // a range's bounds, in the highest bits
  ulong last;
} Step;

// The directory follows it: for each tile, where its rows are and how many.
typedef struct {
  uint sure;
  uint records;
  uint bitmap_words;
  uint unused;
} Header;

typedef struct {
  Mask sure;
  Mask maybe;
} Verdict;

// Why rows are undecided, a mask for each bit of a record (src/cpu/refine.rs).
typedef struct {
  Mask sides[2];
  Mask number[3];
} Ties;

INLINE bool has_rows(Mask mask) { return (mask.x | mask.y | mask.z | mask.w) != 0; }

INLINE uint word_of(Mask mask, uint index) {
  return index < 2 ? (index ? mask.y : mask.x) : (index == 2 ? mask.z : mask.w);
}

INLINE void note_ties(Ties *ties, Mask rows, uint number) {
  Mask again = rows & (ties->number[0] | ties->number[1] | ties->number[2]);
  UNROLL for (int bit = 0; bit < 3; bit++) ties->number[bit] |= number >> bit & 1 ? rows : again;
}

// For each bound: the rows that equal it so far, and each other row's bit where it first differed.
typedef struct {
  global const Mask *plane;
  uint left;
  ulong bounds[2];
  Mask tied[2];
  Mask parted[2];
} RangeTest;

// Asks for all `count` planes before it uses one, so that their latencies overlap. Unless `surely`
// there, planes past the last read as zero, as the bounds do, which changes nothing.
INLINE void compare_planes(RangeTest *test, uint stride, int count, bool surely) {
  Mask bits[FIRST_PLANES];
  UNROLL for (int i = 0; i < FIRST_PLANES; i++)
    if (i < count) bits[i] = surely || i == 0 || i < test->left ? test->plane[i * stride] : 0;
  UNROLL for (int i = 0; i < FIRST_PLANES; i++) {
    UNROLL for (int side = 0; side < 2 && i < count; side++) {
      uint bound = (int)((uint)(test->bounds[side] >> 32) << i) >> 31;
      test->parted[side] = (bits[i] & test->tied[side]) | (test->parted[side] & ~test->tied[side]);
      test->tied[side] &= ~(bits[i] ^ bound);
    }
  }
  test->plane += count * stride;
  test->left -= min(test->left, (uint)count);
  test->bounds[0] <<= count;
  test->bounds[1] <<= count;
}

INLINE Verdict test_range(Step step, global const uint *planes, uint stride, uint word, Mask rows, Ties *ties) {
  RangeTest test = {(global const Mask *)(planes + step.at + word), step.count, {step.first, step.last},
                    {step.flags & TEST_FIRST ? rows : 0, step.flags & TEST_LAST ? rows : 0}, {(Mask)~0u, (Mask)0}};
  if (test.left >= FIRST_PLANES) compare_planes(&test, stride / 4, FIRST_PLANES, true);
  else if (test.left >= SHORT_PLANES) compare_planes(&test, stride / 4, SHORT_PLANES, true);
  while (test.left && has_rows(test.tied[0] | test.tied[1])) compare_planes(&test, stride / 4, LATER_PLANES, false);

  Mask inside = (test.tied[0] | test.parted[0]) & (test.tied[1] | ~test.parted[1]);
  Verdict verdict = {inside, inside};
  if (step.flags & (FIRST_UNDECIDED | LAST_UNDECIDED)) {
    Mask first = step.flags & FIRST_UNDECIDED ? test.tied[0] : 0, last = step.flags & LAST_UNDECIDED ? test.tied[1] : 0;
    ties->sides[0] |= first;
    ties->sides[1] |= last;
    note_ties(ties, first | last, step.flags >> TIE_SHIFT);
    verdict.sure &= ~(first | last);
  }
  return verdict;
}

INLINE Verdict test_values(Step step, global const uint *program, local const uint *classes,
                           global const uint *planes, uint stride, uint word, Mask rows, Ties *ties) {
  Verdict verdict = {(Mask)0, (Mask)~0u};
#ifdef VALUE_TESTS
  for (uint i = 0; i < 4 && step.kind != UNKNOWN; i++) {
    uint wanted = word_of(rows, i);
    uint2 passing = 0;
    if (wanted && step.kind == SET)
      passing = test_set(AT(Set, step.at), program, classes, planes, stride, word + i, wanted);
    if (wanted && step.kind == COMPARISON)
      passing = test_comparison(AT(Comparison, step.at), program, planes, stride, word + i, wanted);
    verdict.sure = (Mask)(verdict.sure.yzw, passing.x);
    verdict.maybe = (Mask)(verdict.maybe.yzw, passing.y);
  }
#endif
  note_ties(ties, rows & verdict.maybe & ~verdict.sure, MANY_TIES);
  return verdict;
}

INLINE Verdict evaluate(Span span, global const uint *program, local const uint *classes, global const uint *planes,
                        uint row, Mask rows, Ties *ties) {
  if (row + ITEM_ROWS > span.end_row) rows &= first_bits(sub_sat(span.end_row, row));
  Verdict all = {rows, rows}, outer[MAX_DEPTH];
  uint depth = 0;
  for (uint index = 0; index < span.step_count; index++) {
    Step step = AT(Step, span.steps_at)[index];
    Verdict next = all;
    if (step.kind == OPEN) {
      outer[depth++] = all;
      all.sure = all.maybe;
      continue;
    } else if (step.kind == CLOSE) {
      all = outer[--depth];
    } else if (!has_rows(all.maybe)) {
      continue;
    } else if (step.kind == RANGE) {
      next = test_range(step, planes, span.stride, row / 32, all.maybe, ties);
    } else {
      next = test_values(step, program, classes, planes, span.stride, row / 32, all.maybe, ties);
    }
    // Negation swaps yes and no, and leaves undecided rows undecided.
    all.sure &= step.flags & NEGATED ? ~next.maybe : next.sure;
    all.maybe &= step.flags & NEGATED ? ~next.sure : next.maybe;
  }
  return all;
}

INLINE void write_records(global uint *records, uint row, Mask listed, Mask undecided, Ties ties) {
  while (has_rows(listed)) {
    uint word = listed.x ? 0 : listed.y ? 1 : listed.z ? 2 : 3, bit = lowest_bit(word_of(listed, word));
#define BIT(mask) (word_of(mask, word) >> bit & 1)
    uint why = BIT(ties.sides[0]) | BIT(ties.sides[1]) << 1 | BIT(ties.number[0]) << 2 | BIT(ties.number[1]) << 3 |
               BIT(ties.number[2]) << 4;
    *records++ = (row + 32 * word + bit) | BIT(undecided) * why << ROW_BITS;
    listed ^= (Mask)(word == 0, word == 1, word == 2, word == 3) << bit;
  }
}

// Unless `within_at` is 0, only the rows of the masks there are tested.
// What does not fit `record_room` or `bitmap_room` is only counted, and the host asks again.
KERNEL approximate(global const uint *restrict planes, global const uint *restrict program, global uint *out,
                   uint spans_at, uint span_count, uint flags, uint header_at, uint within_at, uint masks_at,
                   uint dense_rows, uint records_at, uint record_room, uint bitmaps_at, uint bitmap_room) {
  local uint counts[GROUP], sixteens[GROUP / 16], tile_start, tile_rows, group_sure;
#ifdef VALUE_TESTS
  local uint classes[LOCAL_CLASS_WORDS];
  load_classes(classes, program);
#else
  local uint *classes = 0;
#endif
  global Header *header = (global Header *)(out + header_at);
  const uint item = get_local_id(0);
  const bool two_bitmaps = (flags & LIST_SURE) && (flags & LIST_UNDECIDED);
  uint sure = 0;
  if (item == 0) group_sure = 0;

  EACH_TILE(walk) {
    const uint tile = walk.tile;
    const Span span = *walk.span;
    uint row = first_row_of(tile, span) + item * ITEM_ROWS;
    Ties ties = {{(Mask)0, (Mask)0}, {(Mask)0, (Mask)0, (Mask)0}};
    Mask rows = ~0u;
    if (within_at) rows = AT(Mask, within_at)[tile * GROUP + item];
    Verdict verdict = evaluate(span, program, classes, planes, row, rows, &ties);
    sure += count_bits(verdict.sure);
    if (flags & KEEP_MASK) ((global Mask *)(out + masks_at))[tile * GROUP + item] = verdict.sure;

    if (flags & (LIST_UNDECIDED | LIST_SURE)) {
      Mask undecided = verdict.maybe & ~verdict.sure, listed = flags & LIST_SURE ? verdict.maybe : undecided;
      // A prefix sum in two levels keeps the records in row order.
      counts[item] = count_bits(listed);
      barrier(CLK_LOCAL_MEM_FENCE);
      if (item < GROUP / 16) {
        uint before = 0;
        UNROLL for (uint i = 0; i < 16; i++) {
          uint count = counts[item * 16 + i];
          counts[item * 16 + i] = before;
          before += count;
        }
        sixteens[item] = before;
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      if (item == 0) {
        uint total = 0;
        UNROLL for (uint i = 0; i < GROUP / 16; i++) {
          uint count = sixteens[i];
          sixteens[i] = total;
          total += count;
        }
        uint start = 0;
        if (total > dense_rows) start = atomic_add(&header->bitmap_words, TILE_WORDS << two_bitmaps);
        else if (total) start = atomic_add(&header->records, total);
        ((global uint2 *)(header + 1))[tile] = (uint2)(start, total);
        tile_start = start;
        tile_rows = total;
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      if (tile_rows > dense_rows && tile_start + (TILE_WORDS << two_bitmaps) <= bitmap_room) {
        global Mask *bitmap = (global Mask *)(out + bitmaps_at + tile_start);
        bitmap[item] = listed;
        if (two_bitmaps) bitmap[GROUP + item] = undecided;
      }
      // PoCL quirk: version 5 crashes where this is the other arm of the branch above.
      listed &= (tile_rows <= dense_rows) & (tile_start + tile_rows <= record_room) ? ~0u : 0;
      write_records(out + records_at + tile_start + sixteens[item / 16] + counts[item], row, listed, undecided, ties);
      // PoCL quirk: without this, all work items follow the first one out of that loop.
      barrier(CLK_LOCAL_MEM_FENCE);
    }
  }

  barrier(CLK_LOCAL_MEM_FENCE);
  if (sure) atomic_add(&group_sure, sure);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item == 0 && group_sure && !within_at) atomic_add(&header->sure, group_sure);
}
