//! Small SIMD idioms on sixteen 32-bit lanes.

use fearless_simd::prelude::*;
use fearless_simd::{mask32x16, u32x16};

/// The first 16 of `words`, or all of them and then `padding`.
#[inline(always)]
pub(super) fn load_padded<S: Simd>(simd: S, words: &[u32], padding: u32) -> u32x16<S> {
    if let Some(words) = words.first_chunk::<16>() {
        return u32x16::from_slice(simd, words);
    }
    let mut padded = [padding; 16];
    padded[..words.len()].copy_from_slice(words);
    u32x16::from_slice(simd, &padded)
}

/// Writes the chosen lanes to the start of `out`, which has room for all 16, and returns how many they are.
#[inline(always)]
pub(super) fn append<S: Simd>(lanes: u32x16<S>, chosen: mask32x16<S>, out: &mut [u32]) -> usize {
    lanes.compress(chosen).store_slice(&mut out[..16]);
    chosen.to_bitmask().count_ones() as usize
}
