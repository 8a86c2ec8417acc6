//! Between 512 codes and one line of each of their planes, with SIMD.
//!
//! Sixteen 32x32 bit matrices are transposed side by side, one in each lane, and perfect shuffles
//! put the codes in row order.

use bytemuck::{Pod, Zeroable};
use fearless_simd::{prelude::*, u32x16};
use fearless_simd_macros::simd;

use super::planes::{LINE_ROWS, Line, prefetch};

/// Up to 32 bits of the codes of one line's rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct LineCodes(pub [u32; LINE_ROWS]);

/// Lines ahead that decoding asks for: hardware prefetchers lose track of 32 streams.
const LINES_AHEAD: usize = 4;

/// Swaps the off-diagonal `SIZE` x `SIZE` blocks of each bit matrix.
#[inline(always)]
fn swap_blocks<S: Simd, const SIZE: usize, const N: usize>(simd: S, rows: &mut [u32x16<S>; N]) {
    if SIZE >= N {
        return;
    }
    let low = u32x16::splat(simd, u32::MAX / ((1 << SIZE) + 1));
    for pair in 0..N / 2 {
        let upper = pair / SIZE * SIZE * 2 + pair % SIZE;
        let (a, b) = (rows[upper], rows[upper + SIZE]);
        rows[upper] = (a & low) | ((b << SIZE as u32) & !low);
        rows[upper + SIZE] = ((a >> SIZE as u32) & low) | (b & !low);
    }
}

/// Transposes every `N` x `N` bit matrix that lies across `rows`.
#[inline(always)]
fn transpose_bits<S: Simd, const N: usize>(simd: S, rows: &mut [u32x16<S>; N]) {
    swap_blocks::<S, 16, N>(simd, rows);
    swap_blocks::<S, 8, N>(simd, rows);
    swap_blocks::<S, 4, N>(simd, rows);
    swap_blocks::<S, 2, N>(simd, rows);
    swap_blocks::<S, 1, N>(simd, rows);
}

/// Rotates the nine bits of each element's position left by one.
#[inline(always)]
fn shuffle<S: Simd>(from: [u32x16<S>; 32]) -> [u32x16<S>; 32] {
    let mut to = from;
    for index in 0..16 {
        (to[2 * index], to[2 * index + 1]) = from[index].interleave(from[index + 16]);
    }
    to
}

/// Writes `codes` to line `line` of `planes`, which are `stride` lines long and 32 at most.
#[simd]
pub(super) fn encode_line<S: Simd>(simd: S, codes: &LineCodes, planes: &mut [Line], stride: usize, line: usize) {
    let mut rows = [u32x16::splat(simd, 0); 32];
    for (row, codes) in rows.iter_mut().zip(codes.0.chunks_exact(16)) {
        *row = u32x16::from_slice(simd, codes);
    }
    rows = shuffle(shuffle(shuffle(shuffle(rows))));
    transpose_bits(simd, &mut rows);
    for (row, plane) in rows.iter().zip(planes.chunks_exact_mut(stride).rev()) {
        row.store_slice(&mut plane[line].0);
    }
}

/// The inverse of [`encode_line`].
#[simd]
pub(crate) fn decode_line<S: Simd>(simd: S, planes: &[Line], stride: usize, line: usize, codes: &mut LineCodes) {
    match planes.len() / stride {
        width @ ..=8 => decode::<S, 8>(simd, planes, width, stride, line, codes),
        width @ ..=16 => decode::<S, 16>(simd, planes, width, stride, line, codes),
        width => decode::<S, 32>(simd, planes, width, stride, line, codes),
    }
}

#[inline(always)]
fn decode<S: Simd, const N: usize>(
    simd: S,
    planes: &[Line],
    width: usize,
    stride: usize,
    line: usize,
    codes: &mut LineCodes,
) {
    let mut bits = [u32x16::splat(simd, 0); N];
    for (bit, row) in bits.iter_mut().enumerate() {
        if bit < width {
            let at = (width - 1 - bit) * stride + line;
            prefetch(planes, at + LINES_AHEAD);
            *row = u32x16::from_slice(simd, &planes[at].0);
        }
    }
    transpose_bits(simd, &mut bits);
    let field = u32x16::splat(simd, u32::MAX >> (32 - N));
    let mut rows = [field; 32];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = (bits[index % N] >> (index / N * N) as u32) & field;
    }
    rows = shuffle(shuffle(shuffle(shuffle(shuffle(rows)))));
    for (row, codes) in rows.iter().zip(codes.0.chunks_exact_mut(16)) {
        row.store_slice(codes);
    }
}
