//! Between 512 codes and one line of each of their planes, with SIMD.
//!
//! ```text
//! eight planes --transpose bits, zip--> one byte of each code --zip--> codes
//! ```
//!
//! Each step takes eight vectors, which fit the registers, and can be undone.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use fearless_simd::u8x16;
use fearless_simd_macros::simd;

use super::planes::{LINE_ROWS, Line, prefetch};

/// Lines ahead that decoding asks for: hardware prefetchers lose track of 32 streams.
pub(crate) const LINES_AHEAD: usize = 4;
/// Lines that are decoded together, so that memory is read eight planes at a time and in longer runs.
pub(crate) const BAND_LINES: usize = 4;

/// Each byte of a line's codes, from the lowest.
type LineBytes = [[u8; LINE_ROWS]; 8];

/// The codes of one line's rows, and room to transpose a band.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct LineCodes {
    codes: [u64; LINE_ROWS],
    bytes: [LineBytes; BAND_LINES],
}

/// Codes in the smaller type that holds them.
pub(crate) enum Codes<'a> {
    Narrow(&'a mut [u32]),
    Wide(&'a mut [u64]),
}

impl LineCodes {
    #[inline(always)]
    pub fn of_width(&mut self, width: usize) -> Codes<'_> {
        match width as u32 {
            ..=u32::BITS => Codes::Narrow(&mut bytemuck::cast_slice_mut(&mut self.codes)[..LINE_ROWS]),
            _ => Codes::Wide(&mut self.codes),
        }
    }
}

/// As wide as the processor's registers: one, two or four blocks.
type Vector<S> = <S as Simd>::u8s;
type Eight<S> = [Vector<S>; 8];
/// The bytes of a block. Shuffles on x86 are cheapest within one.
const BLOCK: usize = 16;

/// `[f(0), ..., f(7)]`. The compiler does not unroll such loops itself, and then keeps the vectors in memory.
macro_rules! eight {
    (|$index:ident| $each:expr) => {
        eight!(@ $index, $each, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $each:expr, $($number:literal)*) => {
        [$({
            let $index: usize = $number;
            $each
        }),*]
    };
}

#[inline(always)]
fn load<S: Simd>(simd: S, bytes: &[u8], index: usize) -> Vector<S> {
    Vector::<S>::from_slice(simd, &bytes[index * Vector::<S>::LEN..][..Vector::<S>::LEN])
}

#[inline(always)]
fn store<S: Simd>(vector: Vector<S>, bytes: &mut [u8], index: usize) {
    vector.store_slice(&mut bytes[index * Vector::<S>::LEN..][..Vector::<S>::LEN]);
}

/// Swaps the off-diagonal `SIZE` x `SIZE` parts of bit matrices.
#[inline(always)]
fn swap_parts<S: Simd, const SIZE: u32>(rows: Eight<S>) -> Eight<S> {
    let (size, low) = (SIZE as usize, u32::MAX / ((1 << SIZE) + 1));
    eight!(|row| {
        let (upper, lower): (S::u32s, S::u32s) = (rows[row & !size].bitcast(), rows[row | size].bitcast());
        let changed = ((upper >> SIZE) ^ lower) & low;
        if row & size == 0 { upper ^ (changed << SIZE) } else { lower ^ changed }.bitcast()
    })
}

/// Transposes the 8 x 8 bit matrix that lies across the vectors in each byte.
#[inline(always)]
fn transpose_bits<S: Simd>(rows: Eight<S>) -> Eight<S> {
    swap_parts::<S, 1>(swap_parts::<S, 2>(swap_parts::<S, 4>(rows)))
}

/// Interleaves the bytes of each block with those of the same block of `second`.
#[inline(always)]
fn interleave<S: Simd>(simd: S, first: Vector<S>, second: Vector<S>) -> [Vector<S>; 2] {
    #[cfg(target_arch = "x86_64")]
    if let fearless_simd::Level::Avx512(avx512) = simd.level() {
        let [low, high] = interleave_avx512(avx512, first.as_slice(), second.as_slice());
        return [load(simd, &low, 0), load(simd, &high, 0)];
    } else if let fearless_simd::Level::Avx2(avx2) = simd.level() {
        let [low, high] = interleave_avx2(avx2, first.as_slice(), second.as_slice());
        return [load(simd, &low, 0), load(simd, &high, 0)];
    }
    let [mut low, mut high] = [first, second];
    for start in (0..Vector::<S>::LEN).step_by(BLOCK) {
        let (low, high) = (&mut low.as_mut_slice()[start..][..BLOCK], &mut high.as_mut_slice()[start..][..BLOCK]);
        let both = u8x16::from_slice(simd, low).interleave(u8x16::from_slice(simd, high));
        both.0.store_slice(low);
        both.1.store_slice(high);
    }
    [low, high]
}

/// One instruction for all blocks, which the compiler does not find itself.
#[cfg(target_arch = "x86_64")]
macro_rules! interleave_on_x86 {
    ($name:ident, $level:ident, $vector:ident, $bytes:literal, $low:ident, $high:ident) => {
        fearless_simd::kernel!(
            #[inline(always)]
            fn $name(simd: $level, first: &[u8], second: &[u8]) -> [[u8; $bytes]; 2] {
                use std::arch::x86_64::{$high, $low};

                use fearless_simd::$vector;
                let (first, second) =
                    ($vector::from_slice(simd, first).into(), $vector::from_slice(simd, second).into());
                let (low, high) = ($low(first, second), $high(first, second));
                [$vector::simd_from(simd, low).into(), $vector::simd_from(simd, high).into()]
            }
        );
    };
}
#[cfg(target_arch = "x86_64")]
interleave_on_x86!(interleave_avx2, Avx2, u8x32, 32, _mm256_unpacklo_epi8, _mm256_unpackhi_epi8);
#[cfg(target_arch = "x86_64")]
interleave_on_x86!(interleave_avx512, Avx512, u8x64, 64, _mm512_unpacklo_epi8, _mm512_unpackhi_epi8);

/// A perfect shuffle of the bytes of the first `COUNT` vectors, block by block.
#[inline(always)]
fn shuffle<S: Simd, const COUNT: usize>(simd: S, rows: Eight<S>) -> Eight<S> {
    let pairs = eight!(|pair| match pair < COUNT / 2 {
        true => interleave(simd, rows[pair], rows[(pair + COUNT / 2) % 8]),
        false => [rows[pair]; 2],
    });
    eight!(|row| pairs[row / 2][row % 2])
}

/// Deals out runs of `BLOCK / COUNT` bytes to each vector's blocks in turn, so that shuffling within blocks leaves
/// all in order. `UNDO` collects them again.
#[inline(always)]
fn deal<S: Simd, const COUNT: usize, const UNDO: bool>(simd: S, rows: Eight<S>) -> Eight<S> {
    let sources = const {
        let (mut sources, mut byte, run, blocks) = ([0; 64], 0, BLOCK / COUNT, Vector::<S>::LEN / BLOCK);
        while byte < Vector::<S>::LEN {
            let dealt = byte / run % blocks * BLOCK + byte / run / blocks * run + byte % run;
            sources[if UNDO { byte } else { dealt }] = if UNDO { dealt } else { byte } as u8;
            byte += 1;
        }
        sources
    };
    let sources = load(simd, &sources, 0);
    eight!(|row| if row < COUNT && Vector::<S>::LEN > BLOCK { rows[row].swizzle_dyn(sources) } else { rows[row] })
}

/// How many of a vector's bytes [`zip`] keeps in order. Storing two blocks apart costs less than dealing to them.
#[inline(always)]
fn zipped_run<S: Simd>() -> usize {
    if Vector::<S>::LEN > 2 * BLOCK { Vector::<S>::LEN } else { BLOCK }
}

/// Takes a byte of each of the first four or eight vectors in turn, run by run.
#[inline(always)]
fn zip<S: Simd, const COUNT: usize>(simd: S, rows: Eight<S>) -> Eight<S> {
    let rows = if zipped_run::<S>() > BLOCK { deal::<S, COUNT, false>(simd, rows) } else { rows };
    let rows = shuffle::<S, COUNT>(simd, shuffle::<S, COUNT>(simd, rows));
    if COUNT == 8 { shuffle::<S, COUNT>(simd, rows) } else { rows }
}

/// Undoes a [`zip`] of whole vectors. Each shuffle rotates the bits of a byte's place by one, and four complete the turn.
#[inline(always)]
fn unzip<S: Simd, const COUNT: usize>(simd: S, rows: Eight<S>) -> Eight<S> {
    let rows = shuffle::<S, COUNT>(simd, shuffle::<S, COUNT>(simd, rows));
    let rows = shuffle::<S, COUNT>(simd, shuffle::<S, COUNT>(simd, rows));
    deal::<S, COUNT, true>(simd, rows)
}

/// Each row's byte, from the planes of its eight bits, the lowest first.
#[inline(always)]
fn bytes_of_bits<S: Simd>(simd: S, bits: Eight<S>) -> Eight<S> {
    #[cfg(target_arch = "x86_64")]
    if let fearless_simd::Level::Avx512(avx512) = simd.level() {
        let matrices = zip::<S, 8>(simd, eight!(|bit| bits[7 - bit]));
        return eight!(|index| load(simd, &transpose_words_avx512(avx512, matrices[index].as_slice()), 0));
    }
    zip::<S, 8>(simd, transpose_bits::<S>(bits))
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    /// Transposes each 8 x 8 bit matrix of eight bytes, the last row first, as its product with the identity.
    #[inline(always)]
    fn transpose_words_avx512(simd: Avx512, matrices: &[u8]) -> [u8; 64] {
        use std::arch::x86_64::{_mm512_gf2p8affine_epi64_epi8, _mm512_set1_epi64};

        use fearless_simd::u8x64;
        let identity = _mm512_set1_epi64(0x8040_2010_0804_0201u64.cast_signed());
        let matrices = u8x64::from_slice(simd, matrices).into();
        u8x64::simd_from(simd, _mm512_gf2p8affine_epi64_epi8::<0>(identity, matrices)).into()
    }
);

/// Makes codes of `SIZE` bytes from their lowest `used` bytes, which [`bytes_of_bits`] has made.
#[inline(always)]
fn join_bytes<S: Simd, const SIZE: usize>(simd: S, bytes: &LineBytes, used: usize, codes: &mut [u64; LINE_ROWS]) {
    let bytes = eight!(|byte| if byte < used { &bytes[byte] } else { &[0; LINE_ROWS] });
    let (codes, run) = (bytemuck::bytes_of_mut(codes), zipped_run::<S>());
    let runs = Vector::<S>::LEN / run;
    for index in 0..LINE_ROWS / Vector::<S>::LEN {
        let rows = zip::<S, SIZE>(simd, eight!(|byte| load(simd, bytes[byte], index)));
        for nth in 0..runs {
            // The same run of eight vectors has consecutive rows.
            let codes = &mut codes[((index / 8 * runs + nth) * 8 + index % 8) * SIZE * run..][..SIZE * run];
            eight!(|part| if part < SIZE {
                codes[part * run..][..run].copy_from_slice(&rows[part].as_slice()[nth * run..][..run]);
            });
        }
    }
}

/// Splits codes of `SIZE` bytes into one array for each byte.
#[inline(always)]
fn split_bytes<S: Simd, const SIZE: usize>(simd: S, room: &mut LineCodes) {
    for index in 0..LINE_ROWS / Vector::<S>::LEN {
        let rows = eight!(|part| load(simd, bytemuck::bytes_of(&room.codes), SIZE * index + part));
        let rows = unzip::<S, SIZE>(simd, rows);
        eight!(|byte| if byte < SIZE {
            store::<S>(rows[byte], &mut room.bytes[0][byte], index);
        });
    }
}

/// Writes the codes in `room` to line `line` of `planes`, which are `stride` lines long.
#[simd]
pub(super) fn encode_line<S: Simd>(simd: S, room: &mut LineCodes, planes: &mut [Line], stride: usize, line: usize) {
    let width = planes.len() / stride;
    match room.of_width(width) {
        Codes::Narrow(_) => split_bytes::<S, 4>(simd, room),
        Codes::Wide(_) => split_bytes::<S, 8>(simd, room),
    }
    for (bytes, first_bit) in room.bytes[0].iter().zip((0..width).step_by(8)) {
        for part in 0..size_of::<Line>() / Vector::<S>::LEN {
            let bits = transpose_bits::<S>(unzip::<S, 8>(simd, eight!(|index| load(simd, bytes, 8 * part + index))));
            eight!(|bit| if let Some(plane) = width.checked_sub(first_bit + bit + 1) {
                store::<S>(bits[bit], bytemuck::bytes_of_mut(&mut planes[plane * stride + line]), part);
            });
        }
    }
}

/// Transposes up to [`BAND_LINES`] of the `lines` of `planes`, as far as [`decode_line`] needs.
#[simd]
pub(crate) fn read_band<S: Simd>(simd: S, planes: &[Line], stride: usize, lines: &[usize], room: &mut LineCodes) {
    let width = planes.len() / stride;
    for (byte, first_bit) in (0..8).zip((0..width).step_by(8)) {
        for (&line, bytes) in lines.iter().zip(&mut room.bytes) {
            let lines = eight!(|bit| match width.checked_sub(first_bit + bit + 1) {
                Some(plane) => {
                    prefetch(planes, plane * stride + line + LINES_AHEAD);
                    &planes[plane * stride + line]
                }
                None => &Line::EMPTY,
            });
            for part in 0..size_of::<Line>() / Vector::<S>::LEN {
                let rows = bytes_of_bits(simd, eight!(|bit| load(simd, bytemuck::bytes_of(lines[bit]), part)));
                eight!(|index| store::<S>(rows[index], &mut bytes[byte], 8 * part + index));
            }
        }
    }
}

/// The codes of the `nth` line of the band that was read last, from `width` planes.
#[simd]
pub(crate) fn decode_line<S: Simd>(simd: S, room: &mut LineCodes, nth: usize, width: usize) -> Codes<'_> {
    match room.of_width(width) {
        Codes::Narrow(_) => join_bytes::<S, 4>(simd, &room.bytes[nth], width.div_ceil(8), &mut room.codes),
        Codes::Wide(_) => join_bytes::<S, 8>(simd, &room.bytes[nth], width.div_ceil(8), &mut room.codes),
    }
    room.of_width(width)
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use rand::prelude::*;

    use super::*;
    use crate::column::instruction_sets;

    #[test]
    fn planes_hold_each_bit_at_every_vector_width() {
        let (mut rng, mut room) = (StdRng::seed_from_u64(0), LineCodes::zeroed());
        for (level, width) in instruction_sets().into_iter().flat_map(|level| (0..=64).map(move |width| (level, width)))
        {
            let codes = Vec::from_iter((0..LINE_ROWS).map(|_| rng.random::<u64>().unbounded_shr(64 - width)));
            match room.of_width(width as usize) {
                Codes::Narrow(narrow) => narrow.iter_mut().zip(&codes).for_each(|(own, &code)| *own = code as u32),
                Codes::Wide(wide) => wide.copy_from_slice(&codes),
            }
            let mut planes = vec![Line::EMPTY; 3 * width as usize];
            dispatch!(level, simd => encode_line(simd, &mut room, &mut planes, 3, 1));
            for (row, &code) in codes.iter().enumerate() {
                let bits = planes.chunks(3).map(|plane| plane[1].0[row / 32] >> (row % 32) & 1);
                assert_eq!(bits.fold(0, |code, bit| code << 1 | u64::from(bit)), code, "{level:?}, {width} bits");
            }
            rng.fill(bytemuck::bytes_of_mut(&mut room));
            dispatch!(level, simd => read_band(simd, &planes, 3, &[0, 2, 1], &mut room));
            let decoded = match dispatch!(level, simd => decode_line(simd, &mut room, 2, width as usize)) {
                Codes::Narrow(narrow) => narrow.iter().map(|&code| code.into()).collect(),
                Codes::Wide(wide) => wide.to_vec(),
            };
            assert_eq!(decoded, codes, "{level:?}, {width} bits");
        }
    }
}
