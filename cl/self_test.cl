// Exercises what the other kernels rely on: barriers, atomics, bit counts and 64-bit arithmetic.
// src/device/runtime.rs works out the same sum.

KERNEL self_test(global uint *words, uint count) {
  local uint sum;
  if (get_local_id(0) == 0) sum = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint i = get_global_id(0); i < count; i += get_global_size(0)) {
    uint word = words[i + 1];
    atomic_add(&sum, popcount(word) + clz(word) + (uint)((ulong)word * word >> 29));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) atomic_add(words, sum);
}
