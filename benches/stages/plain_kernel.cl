// The yardstick: a range count over uncompressed int32 values, limited by memory bandwidth alone.

kernel void count_plain(global const uint4 *values, ulong vectors, uint low, uint span, global uint *counts) {
  local uint total;
  if (get_local_id(0) == 0) total = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  int4 inside = 0;
  for (ulong index = get_global_id(0); index < vectors; index += get_global_size(0))
    inside -= values[index] - low <= span;
  atomic_add(&total, inside.x + inside.y + inside.z + inside.w);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0) == 0) counts[get_group_id(0)] = total;
}
