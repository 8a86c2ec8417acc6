//! Between 512 codes and one line of each of their planes, with SIMD.
//!
//! Bit matrices are transposed side by side in all lanes, 16 planes at a time, and perfect shuffles
//! put the codes in row order.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::u32x16;
use fearless_simd_macros::simd;

use super::planes::{LINE_ROWS, Line, prefetch};

/// Up to 32 bits of the codes of one line's rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct LineCodes(pub [u32; LINE_ROWS]);

/// Lines ahead that decoding asks for: hardware prefetchers lose track of 32 streams.
pub(crate) const LINES_AHEAD: usize = 4;

/// Sixteen vectors, which fit the registers together with what is made of them.
type Block<S> = [u32x16<S>; 16];

/// `[f(0), ..., f(15)]`. The compiler does not unroll such loops itself, and then keeps a block in memory.
macro_rules! block {
    (|$index:ident| $vector:expr) => {
        block!(@ $index, $vector, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $index:ident, $vector:expr, $($each:literal)*) => {
        [$({
            let $index: usize = $each;
            $vector
        }),*]
    };
}

/// One of the two results of swapping the off-diagonal `SIZE` x `SIZE` blocks of bit matrices.
#[inline(always)]
fn swapped<S: Simd, const SIZE: u32>(upper: u32x16<S>, lower: u32x16<S>, want_lower: bool) -> u32x16<S> {
    let low = u32::MAX / ((1 << SIZE) + 1);
    if want_lower { ((upper >> SIZE) & low) | (lower & !low) } else { (upper & low) | ((lower << SIZE) & !low) }
}

#[inline(always)]
fn swap_blocks<S: Simd, const SIZE: u32>(rows: Block<S>) -> Block<S> {
    let size = SIZE as usize;
    block!(|row| swapped::<S, SIZE>(rows[row & !size], rows[row | size], row & size != 0))
}

/// Transposes the two 16 x 16 bit matrices that lie across the vectors in each lane.
#[inline(always)]
fn transpose_bits<S: Simd>(rows: Block<S>) -> Block<S> {
    swap_blocks::<S, 1>(swap_blocks::<S, 2>(swap_blocks::<S, 4>(swap_blocks::<S, 8>(rows))))
}

/// Swaps the roles of vectors and lanes, by four perfect shuffles.
#[inline(always)]
fn transpose_lanes<S: Simd>(rows: Block<S>) -> Block<S> {
    #[inline(always)]
    fn shuffle<S: Simd>(rows: Block<S>) -> Block<S> {
        block!(|row| {
            let (even, odd) = rows[row / 2].interleave(rows[row / 2 + 8]);
            if row.is_multiple_of(2) { even } else { odd }
        })
    }
    shuffle(shuffle(shuffle(shuffle(rows))))
}

/// Writes `codes` to line `line` of `planes`, which are `stride` lines long and 32 at most.
#[simd]
pub(super) fn encode_line<S: Simd>(simd: S, codes: &LineCodes, planes: &mut [Line], stride: usize, line: usize) {
    let mut planes = planes.chunks_exact_mut(stride).rev();
    for high in [false, true].into_iter().take(planes.len().div_ceil(16)) {
        let halves = block!(|word| {
            let (first, second) = codes.0[word * 32..][..32].split_at(16);
            swapped::<S, 16>(u32x16::from_slice(simd, first), u32x16::from_slice(simd, second), high)
        });
        for (bits, plane) in transpose_bits(transpose_lanes(halves)).iter().zip(&mut planes) {
            bits.store_slice(&mut plane[line].0);
        }
    }
}

/// The inverse of [`encode_line`].
#[simd]
pub(crate) fn decode_line<S: Simd>(simd: S, planes: &[Line], stride: usize, line: usize, codes: &mut LineCodes) {
    let (width, zero) = (planes.len() / stride, u32x16::splat(simd, 0));
    // Lane `j` of vector `w` gets 16 bits of row `32 * w + j`, and above them 16 bits of the row 16 further.
    let mut halves = [[zero; 16]; 2];
    for (half, first_bit) in halves.iter_mut().zip((0..width).step_by(16)) {
        *half = transpose_lanes(transpose_bits(block!(|bit| match width.checked_sub(first_bit + bit + 1) {
            Some(plane) => {
                prefetch(planes, plane * stride + line + LINES_AHEAD);
                u32x16::from_slice(simd, &planes[plane * stride + line].0)
            }
            None => zero,
        })));
    }
    for ((codes, low), high) in codes.0.chunks_exact_mut(32).zip(halves[0]).zip(halves[1]) {
        swapped::<S, 16>(low, high, false).store_slice(&mut codes[..16]);
        swapped::<S, 16>(low, high, true).store_slice(&mut codes[16..]);
    }
}
