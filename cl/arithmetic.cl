// The operators of src/program/aggregation.rs. Floats travel as the bits of a double.

INLINE ulong word_add(ulong a, ulong b) { return a + b; }
INLINE ulong word_multiply(ulong a, ulong b) { return a * b; }
INLINE ulong word_divide(ulong a, ulong b) { return b ? a / b : 0; }
INLINE ulong word_minimum(ulong a, ulong b) { return min(a, b); }
INLINE ulong word_and(ulong a, ulong b) { return a & b; }

#ifdef FLOATS
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
// A fused multiply-add rounds once where the host rounds twice.
#pragma OPENCL FP_CONTRACT OFF

// Maps a double's bits to an integer in the same order, and back.
INLINE ulong flip_negative(ulong bits) { return bits ^ (ulong)((long)bits >> 63) >> 1; }

INLINE ulong float_add(ulong a, ulong b) { return as_ulong(as_double(a) + as_double(b)); }
INLINE ulong float_subtract(ulong a, ulong b) { return as_ulong(as_double(a) - as_double(b)); }
INLINE ulong float_multiply(ulong a, ulong b) { return as_ulong(as_double(a) * as_double(b)); }
INLINE ulong float_divide(ulong a, ulong b) { return as_ulong(as_double(a) / as_double(b)); }
INLINE ulong float_sqrt(ulong a, ulong unused) { return as_ulong(sqrt(as_double(a))); }
INLINE ulong float_floor(ulong a, ulong unused) { return as_ulong(floor(as_double(a))); }
INLINE ulong float_ceil(ulong a, ulong unused) { return as_ulong(ceil(as_double(a))); }
INLINE ulong float_round(ulong a, ulong unused) { return as_ulong(round(as_double(a))); }
INLINE ulong float_to_signed(ulong a, ulong unused) { return (long)as_double(a); }
INLINE ulong float_from_signed(ulong a, ulong unused) { return as_ulong((double)(long)a); }
INLINE ulong float_from_unsigned(ulong a, ulong unused) { return as_ulong((double)a); }
INLINE ulong float_from_key64(ulong a, ulong unused) { return flip_negative(a); }
INLINE ulong float_to_key(ulong a, ulong unused) { return flip_negative(a); }

// A NaN sorts by its sign, in which libraries differ, so the host gives its own as `invalid`.
INLINE ulong with_hosts_nan(double result, ulong a, ulong invalid) {
  return isnan(as_double(a)) ? a : isnan(result) ? invalid : as_ulong(result);
}
INLINE ulong float_exp(ulong a, ulong invalid) { return with_hosts_nan(exp(as_double(a)), a, invalid); }
INLINE ulong float_ln(ulong a, ulong invalid) { return with_hosts_nan(log(as_double(a)), a, invalid); }
INLINE ulong float_log2(ulong a, ulong invalid) { return with_hosts_nan(log2(as_double(a)), a, invalid); }
INLINE ulong float_log10(ulong a, ulong invalid) { return with_hosts_nan(log10(as_double(a)), a, invalid); }

// NVIDIA quirk: where it sees a quotient of singles rounded to a single, it divides singles, which OpenCL lets be
// inexact. A zero that it learns only at the launch hides that.
INLINE ulong float_to_single(ulong a, ulong zero) { return as_ulong((double)(float)as_double(a | zero)); }

INLINE ulong float_from_key32(ulong a, ulong unused) {
  return as_ulong((double)as_float((uint)a ^ (uint)((int)a >> 31) >> 1));
}
#endif
