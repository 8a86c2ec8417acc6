//! Small SIMD idioms.

use fearless_simd::prelude::*;
use fearless_simd::{u8x64, u32x16};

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

/// The lanes of `words` at `indices`, which count modulo 16.
#[inline(always)]
pub(super) fn pick<S: Simd>(simd: S, words: u32x16<S>, indices: u32x16<S>) -> u32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let fearless_simd::Level::Avx2(avx2) = simd.level() {
        return pick_avx2(avx2, words.into(), indices.into()).simd_into(simd);
    }
    let bytes: u8x64<S> = ((indices & 15) * 0x0404_0404 + 0x0302_0100).bitcast();
    words.swizzle_dyn(bytes)
}

// AVX2 shuffles words across a register, but bytes only within its halves, which takes more shuffles.
#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn pick_avx2(avx2: Avx2, words: [u32; 16], indices: [u32; 16]) -> [u32; 16] {
        use std::arch::x86_64::*;

        use bytemuck::cast;
        let [low, high]: [__m256; 2] = cast(words);
        let half = |indices: __m256i| {
            let is_high = cast(_mm256_slli_epi32::<28>(indices));
            _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, indices), _mm256_permutevar8x32_ps(high, indices), is_high)
        };
        let [first, second]: [__m256i; 2] = cast(indices);
        cast([half(first), half(second)])
    }
);

/// Writes the chosen lanes to the start of `out`, which has room for all, and returns how many they are.
#[inline(always)]
pub(super) fn append<S: Simd, V: SimdBase<S>>(lanes: V, chosen: V::Mask, out: &mut [V::Element]) -> usize {
    lanes.compress(chosen).store_slice(&mut out[..V::LEN]);
    chosen.to_bitmask().count_ones() as usize
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use rand::prelude::*;

    use super::*;
    use crate::column::instruction_sets;

    #[test]
    fn every_instruction_set_picks_the_same_lanes() {
        let (mut rng, levels) = (StdRng::seed_from_u64(0), instruction_sets());
        for level in levels.repeat(50) {
            let [words, indices]: [[u32; 16]; 2] = rng.random();
            let picked: [u32; 16] =
                dispatch!(level, simd => pick(simd, words.simd_into(simd), indices.simd_into(simd)).into());
            assert_eq!(picked, indices.map(|index| words[index as usize % 16]), "{level:?}");
        }
    }
}
