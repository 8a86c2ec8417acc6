//! Between 512 codes and one line of each of their planes, with SIMD.
//!
//! Bit matrices are transposed side by side in all lanes, 16 planes at a time, and perfect shuffles
//! put the codes in row order.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::planes::{LINE_ROWS, Line, prefetch};

/// Up to 32 bits of the codes of one line's rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct LineCodes(pub [u32; LINE_ROWS]);

/// Lines ahead that decoding asks for: hardware prefetchers lose track of 32 streams.
pub(crate) const LINES_AHEAD: usize = 4;

/// As wide as the processor's registers: 4, 8 or 16 words.
type Vector<S> = <S as Simd>::u32s;
/// Sixteen vectors, which about fit the registers.
type Block<S> = [Vector<S>; 16];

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
fn swapped<S: Simd, const SIZE: u32>(upper: Vector<S>, lower: Vector<S>, want_lower: bool) -> Vector<S> {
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

/// Swaps the roles of vectors and lanes by perfect shuffles, in each square of the block.
#[inline(always)]
fn transpose_lanes<S: Simd>(rows: Block<S>) -> Block<S> {
    #[inline(always)]
    fn shuffle<S: Simd>(rows: Block<S>) -> Block<S> {
        let lanes = Vector::<S>::LEN;
        block!(|row| {
            let first = row / lanes * lanes + row % lanes / 2;
            let (even, odd) = rows[first].interleave(rows[first + lanes / 2]);
            if row.is_multiple_of(2) { even } else { odd }
        })
    }
    let rows = shuffle::<S>(shuffle::<S>(rows));
    match Vector::<S>::LEN {
        4 => rows,
        8 => shuffle::<S>(rows),
        _ => shuffle::<S>(shuffle::<S>(rows)),
    }
}

/// Vector `index` of a transposed block has 16 bits of the rows from this one on, and above them
/// 16 bits of the rows 16 further. The block's planes start at `first_word` of their lines.
#[inline(always)]
fn first_row<S: Simd>(first_word: usize, index: usize) -> usize {
    let lanes = Vector::<S>::LEN;
    32 * (first_word + index % lanes) + index / lanes * lanes
}

/// Writes `codes` to line `line` of `planes`, which are `stride` lines long and 32 at most.
#[simd]
pub(super) fn encode_line<S: Simd>(simd: S, codes: &LineCodes, planes: &mut [Line], stride: usize, line: usize) {
    let (lanes, width) = (Vector::<S>::LEN, planes.len() / stride);
    let load = |row: usize| Vector::<S>::from_slice(simd, &codes.0[row..][..lanes]);
    for first_bit in (0..width).step_by(16) {
        for word in (0..Line::WORDS).step_by(lanes) {
            let halves = block!(|index| {
                let row = first_row::<S>(word, index);
                swapped::<S, 16>(load(row), load(row + 16), first_bit > 0)
            });
            for (bits, plane) in
                transpose_bits::<S>(transpose_lanes::<S>(halves)).iter().zip((0..width - first_bit).rev())
            {
                bits.store_slice(&mut planes[plane * stride + line].0[word..][..lanes]);
            }
        }
    }
}

/// The inverse of [`encode_line`].
#[simd]
pub(crate) fn decode_line<S: Simd>(simd: S, planes: &[Line], stride: usize, line: usize, codes: &mut LineCodes) {
    let (lanes, width, zero) = (Vector::<S>::LEN, planes.len() / stride, Vector::<S>::splat(simd, 0));
    let mut lines = [&Line::EMPTY; 32];
    for (own, plane) in lines.iter_mut().zip((0..width).rev()) {
        prefetch(planes, plane * stride + line + LINES_AHEAD);
        *own = &planes[plane * stride + line];
    }
    for word in (0..Line::WORDS).step_by(lanes) {
        let mut halves = [[zero; 16]; 2];
        for (half, lines) in halves.iter_mut().zip(lines.as_chunks::<16>().0).take(width.div_ceil(16)) {
            let bits = block!(|bit| Vector::<S>::from_slice(simd, &lines[bit].0[word..][..lanes]));
            *half = transpose_lanes::<S>(transpose_bits::<S>(bits));
        }
        let _: [(); 16] = block!(|index| {
            let (row, [low, high]) = (first_row::<S>(word, index), [halves[0][index], halves[1][index]]);
            swapped::<S, 16>(low, high, false).store_slice(&mut codes.0[row..][..lanes]);
            swapped::<S, 16>(low, high, true).store_slice(&mut codes.0[row + 16..][..lanes]);
        });
    }
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use rand::prelude::*;

    use super::*;
    use crate::column::instruction_sets;

    #[test]
    fn planes_hold_each_bit_at_every_vector_width() {
        let (mut rng, levels) = (StdRng::seed_from_u64(0), instruction_sets());
        for (level, width) in levels.into_iter().flat_map(|level| (0..=32).map(move |width| (level, width))) {
            let codes = LineCodes(std::array::from_fn(|_| rng.random::<u32>().unbounded_shr(32 - width as u32)));
            let (mut planes, mut decoded) = (vec![Line::EMPTY; 3 * width], LineCodes([7; LINE_ROWS]));
            dispatch!(level, simd => encode_line(simd, &codes, &mut planes, 3, 1));
            for (row, &code) in codes.0.iter().enumerate() {
                let bits = planes.chunks(3).map(|plane| plane[1].0[row / 32] >> (row % 32) & 1);
                assert_eq!(bits.fold(0, |code, bit| code << 1 | bit), code, "{level:?}, {width} bits");
            }
            dispatch!(level, simd => decode_line(simd, &planes, 3, 1, &mut decoded));
            assert_eq!(decoded.0, codes.0, "{level:?}, {width} bits");
        }
    }
}
