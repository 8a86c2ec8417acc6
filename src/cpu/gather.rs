//! Reads the codes of chosen rows out of planes.

use std::cell::Cell;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, u32x16};
use fearless_simd_macros::simd;

use super::lanes::{append, load_padded, pick};
use super::{Mask, Rows};
use crate::column::{
    BAND_LINES, CodedColumn, Codes, Decoder, LINE_ROWS, Line, LineCodes, Planes, SIMD, decode_line, low_bits, prefetch,
    read_band,
};

/// Lines that are on their way from memory while listed rows are picked out of others.
const LINES_IN_FLIGHT: usize = 64;

/// With fewer rows in a line, moving their codes one by one beats compressing all vectors.
const FEW_TO_MOVE: usize = 48;

thread_local! {
    /// A new one would have to be cleared for each line that an aggregate reads.
    static ROOM: Cell<Option<Box<LineCodes>>> = const { Cell::new(None) };
}

/// Calls `visit` with the codes of each line's rows. `lines` are a mask's, from line `first_line` on.
#[inline(always)]
fn decode<S: Simd>(simd: S, planes: &Planes, first_line: usize, lines: &[Line], mut visit: impl FnMut(Codes)) {
    let mut room = ROOM.take().unwrap_or_else(bytemuck::zeroed_box);
    for (lines, first) in lines.chunks(BAND_LINES).zip((first_line..).step_by(BAND_LINES)) {
        let (mut band, mut count) = ([0; BAND_LINES], 0);
        for (index, line) in (first..).zip(lines) {
            (band[count], count) = (index, count + usize::from(!line.is_empty()));
        }
        read_band(simd, planes.slice(0..planes.width()), planes.stride(), &band[..count], &mut room);
        for (nth, index) in band[..count].iter().enumerate() {
            let rows = &lines[index - first];
            visit(match decode_line(simd, &mut room, nth, planes.width() as usize) {
                Codes::Narrow(codes) => Codes::Narrow(close_up::<S, _, S::u32s>(simd, rows, codes)),
                Codes::Wide(codes) => Codes::Wide(close_up::<S, _, S::u64s>(simd, rows, codes)),
            });
        }
    }
    ROOM.set(Some(room));
}

/// Fills `words` with the codes of the rows of `lines`, as [`rescale`] makes them with `meaning`.
#[simd]
pub(super) fn decode_words<S: Simd>(
    simd: S,
    planes: &Planes,
    (first_line, lines): (usize, &[Line]),
    meaning: (u64, u64),
    mut words: &mut [u64],
) {
    decode(
        simd,
        planes,
        first_line,
        lines,
        #[inline(always)]
        |codes| match codes {
            Codes::Narrow(codes) => rescale_into(&mut words, codes, meaning),
            Codes::Wide(codes) => rescale_into(&mut words, codes, meaning),
        },
    );
}

/// Fills the first of `words`, and leaves the others.
#[inline(always)]
fn rescale_into(words: &mut &mut [u64], codes: &[impl Copy + Into<u64>], (scale, offset): (u64, u64)) {
    let pairs = words.split_off_mut(..codes.len()).unwrap_or_default().iter_mut().zip(codes);
    match scale {
        1 => pairs.for_each(|(word, &code)| *word = code.into().wrapping_add(offset)),
        _ => pairs.for_each(|(word, &code)| *word = code.into().wrapping_mul(scale).wrapping_add(offset)),
    }
}

/// Replaces `codes` by those of `rows`.
pub(crate) fn gather(planes: &Planes, rows: &Rows, codes: &mut Vec<u64>) {
    codes.resize(rows.count(), 0);
    dispatch!(*SIMD, simd => gather_words(simd, planes, rows, (1, 0), codes));
}

/// As [`decode_words`], for rows in either form.
#[inline(always)]
pub(super) fn gather_words<S: Simd>(simd: S, planes: &Planes, rows: &Rows, meaning: (u64, u64), words: &mut [u64]) {
    match rows {
        Rows::Masked(mask) => decode_words(simd, planes, (mask.first_line, &mask.lines), meaning, words),
        Rows::Listed(list) => {
            words.fill(0);
            gather_residuals(planes, 0, list, words);
            rescale(words, meaning);
        }
    }
}

/// The codes of `rows`, with `None` for NULL.
pub(super) fn gather_nullable(column: &CodedColumn, rows: &Rows) -> Vec<Option<u64>> {
    let (mut codes, mut valid) = (Vec::new(), Vec::new());
    gather(&column.planes, rows, &mut codes);
    column.validity.iter().for_each(|validity| gather(validity, rows, &mut valid));
    codes.iter().enumerate().map(|(row, &code)| (valid.get(row) != Some(&0)).then_some(code)).collect()
}

/// Makes `offset + code * scale` of each code, modulo 2^64.
#[inline(always)]
pub(crate) fn rescale(codes: &mut [u64], (scale, offset): (u64, u64)) {
    match (scale, offset) {
        (1, 0) => {}
        (1, _) => codes.iter_mut().for_each(|code| *code = code.wrapping_add(offset)),
        _ => codes.iter_mut().for_each(|code| *code = code.wrapping_mul(scale).wrapping_add(offset)),
    }
}

/// Gives `decoder` the codes of the rows of `mask`.
pub(crate) fn decode_masked(planes: &Planes, mask: &Mask, decoder: &mut Decoder) {
    dispatch!(*SIMD, simd => decode_values(simd, planes, mask, decoder));
}

#[simd]
fn decode_values<S: Simd>(simd: S, planes: &Planes, mask: &Mask, decoder: &mut Decoder) {
    decode(simd, planes, mask.first_line, &mask.lines, |codes| match codes {
        Codes::Narrow(codes) => decoder.push(codes),
        Codes::Wide(codes) => decoder.push(codes),
    });
}

/// Moves the codes of the rows in `line` to the front, and returns them.
#[inline(always)]
fn close_up<'a, S: Simd, T: Copy, V: SimdBase<S, Element = T>>(
    simd: S,
    line: &Line,
    codes: &'a mut [T],
) -> &'a mut [T] {
    let mut kept = 0;
    match line.count() {
        LINE_ROWS => return codes,
        ..FEW_TO_MOVE => line.for_each_row(|row| (codes[kept], kept) = (codes[row], kept + 1)),
        _ => {
            for first in (0..LINE_ROWS).step_by(V::LEN) {
                let rows = line.words()[first / 64] >> (first % 64) & low_bits(V::LEN as u32);
                let vector = V::from_slice(simd, &codes[first..][..V::LEN]);
                kept += append(vector, V::Mask::from_bitmask(simd, rows), &mut codes[kept..]);
            }
        }
    }
    &mut codes[..kept]
}

/// Shifts the bits of `rows` from plane `from` on into `codes`, which hold the bits before it.
pub(crate) fn gather_residuals(planes: &Planes, from: u32, rows: &[u32], codes: &mut [u64]) {
    if from < planes.width() {
        dispatch!(*SIMD, simd => gather_listed(simd, planes, from, rows, codes));
    }
}

/// Takes up to 16 rows of one line at a time, and picks their bits out of each plane by one shuffle.
#[simd]
fn gather_listed<S: Simd>(simd: S, planes: &Planes, from: u32, rows: &[u32], codes: &mut [u64]) {
    let (mut runs, mut start) = (Vec::with_capacity(rows.len().min(planes.stride())), 0);
    while let Some(&first) = rows.get(start) {
        let same_line = (load_padded(simd, &rows[start..], u32::MAX) ^ first).simd_lt(LINE_ROWS as u32);
        runs.push((first as usize / LINE_ROWS, start));
        start += same_line.to_bitmask().trailing_ones() as usize;
    }
    let (stride, mut picked) = (planes.stride(), vec![0; rows.len() + 16]);
    for from in (from..planes.width()).step_by(32) {
        let count = (planes.width() - from).min(32);
        let (memory, ahead) = (planes.slice(from..from + count), LINES_IN_FLIGHT / count as usize);
        for &(line, _) in runs.iter().take(ahead) {
            (0..count as usize).for_each(|plane| prefetch(memory, plane * stride + line));
        }
        for (index, &(line, start)) in runs.iter().enumerate() {
            let rows = load_padded(simd, &rows[start..], 0);
            let (words, wanted) = (rows >> 5, u32x16::splat(simd, 1) << (rows & 31));
            let (mut bits, later_line) = (u32x16::splat(simd, 0), runs.get(index + ahead).map_or(line, |run| run.0));
            for plane in memory.chunks_exact(stride) {
                prefetch(plane, later_line);
                bits = bits + bits + (pick(simd, u32x16::from_slice(simd, &plane[line].0), words) & wanted).min(1);
            }
            // The next run overwrites the lanes that are not this one's.
            bits.store_slice(&mut picked[start..][..16]);
        }
        codes.iter_mut().zip(&picked).for_each(|(code, &bits)| *code = *code << count | u64::from(bits));
    }
}
