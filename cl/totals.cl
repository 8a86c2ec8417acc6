// Running totals, in private memory and in tables that work items share.
//
// A table holds one word of all its entries, then the next word. Sums are added 32 bits at a time
// with a carry, since 64-bit atomics are slow or missing. Only wide maxima and float sums need them.

#ifdef WIDE_ATOMICS
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif

// A sum's kind is also its size in words. The last two take a pair of words, as one ulong.
enum { SUM32 = 1, SUM64, SUM96, MAX32, MAX64, FLOAT_SUM };

typedef struct {
  ulong low;
  uint high;
} Total;

// Zero is neutral for every kind.
INLINE Total merge(int kind, Total a, Total b) {
  Total sum = {a.low + b.low, a.high + b.high + (a.low + b.low < b.low)};
  if (kind == MAX32) sum.low = max((uint)a.low, (uint)b.low);
  if (kind == MAX64) sum.low = max(a.low, b.low);
#ifdef FLOATS
  if (kind == FLOAT_SUM) sum.low = float_add(a.low, b.low);
#endif
  return sum;
}

INLINE Total total_of(ulong word) {
  Total total = {word, 0};
  return total;
}

INLINE Total read_total(int kind, local const uint *words, uint entries, uint entry) {
  if (kind >= MAX64) return total_of(((local const ulong *)words)[entry]);
  Total total = total_of(words[entry]);
  if (kind == SUM64 || kind == SUM96) total.low |= (ulong)words[entries + entry] << 32;
  if (kind == SUM96) total.high = words[2 * entries + entry];
  return total;
}

#ifdef PTX_FLOAT_SUMS
// OpenCL has no atomic sum of doubles. NVIDIA's own is many times faster than a loop where items meet in a cell.
#define ADD_FLOAT(window) \
  if (total.low) asm volatile("red." window ".add.f64 [%0], %1;" ::"l"(cell), "d"(as_double(total.low)) : "memory");
#else
// Takes the cell's value out and puts the sum in, and so on with whatever another item has put there meanwhile.
// That is about three times as fast as comparing and trying again.
#define ADD_FLOAT(window)                                       \
  while (total.low) {                                           \
    total = merge(kind, total, total_of(atom_xchg(cell, 0UL))); \
    total.low = atom_xchg(cell, total.low);                     \
  }
#endif

#ifdef WIDE_ATOMICS
#define MERGE_WIDE(space, window)                                       \
  volatile space ulong *cell = (space ulong *)words + entry;            \
  if (kind == FLOAT_SUM) {                                              \
    ADD_FLOAT(window)                                                   \
  } else {                                                              \
    for (ulong seen = 0, found; seen < total.low; seen = found)         \
      if ((found = atom_cmpxchg(cell, seen, total.low)) == seen) break; \
  }
#else
#define MERGE_WIDE(space, window)
#endif

// OpenCL C 1.2 has no pointer that serves both address spaces. `window` is a space's name in NVIDIA's assembly.
#define DEFINE_ADD_TO(space, window, name)                                                  \
  INLINE void name(int kind, space uint *words, uint entries, uint entry, Total total) {    \
    uint low = total.low, middle = total.low >> 32, high = total.high;                      \
    if (kind >= MAX64) {                                                                    \
      MERGE_WIDE(space, window)                                                             \
    } else if (kind == MAX32) {                                                             \
      if (low) atomic_max(words + entry, low);                                              \
    } else {                                                                                \
      if (low && atomic_add(words + entry, low) > ~low) high += ++middle == 0;              \
      if (kind >= SUM64 && middle) high += atomic_add(words + entries + entry, middle) > ~middle; \
      if (kind == SUM96 && high) atomic_add(words + 2 * entries + entry, high);             \
    }                                                                                       \
  }
DEFINE_ADD_TO(local, "shared", add_to_local)
DEFINE_ADD_TO(global, "global", add_to_global)
