//! Reads the codes of chosen rows out of planes.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::error::ArrowError;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::{Mask, Rows};
use crate::column::{CodedColumn, LINE_ROWS, Line, LineCodes, Planes, PlanesWriter, SIMD, decode_line, prefetch};
use crate::program::Approximation;

/// Listed rows fetched together. Their lines of the next plane are prefetched meanwhile.
const ROWS_AT_ONCE: usize = 256;

/// The codes of one line's rows.
#[simd]
pub(super) fn decode_codes<S: Simd>(simd: S, planes: &Planes, line: usize, codes: &mut [u64; LINE_ROWS]) {
    let high_planes = planes.width().saturating_sub(32);
    let mut half = LineCodes([0; LINE_ROWS]);
    decode_line(simd, planes.slice(high_planes..planes.width()), planes.stride(), line, &mut half);
    for (code, &low) in codes.iter_mut().zip(&half.0) {
        *code = low.into();
    }
    if high_planes > 0 {
        decode_line(simd, planes.slice(0..high_planes), planes.stride(), line, &mut half);
        for (code, &high) in codes.iter_mut().zip(&half.0) {
            *code |= u64::from(high) << 32;
        }
    }
}

/// Replaces `codes` by those of `rows`.
pub(crate) fn gather(planes: &Planes, rows: &Rows, codes: &mut Vec<u64>) {
    match rows {
        Rows::Masked(mask) => dispatch!(*SIMD, simd => gather_masked(simd, planes, mask, codes)),
        Rows::Listed(list) => {
            codes.clear();
            codes.resize(list.len(), 0);
            gather_residuals(planes, 0, list, codes);
        }
    }
}

#[simd]
fn gather_masked<S: Simd>(simd: S, planes: &Planes, mask: &Mask, codes: &mut Vec<u64>) {
    // Each line is decoded in place at the end of the codes so far, and then closed up.
    codes.resize(mask.count() + LINE_ROWS, 0);
    let mut count = 0;
    for (index, line) in mask.lines.iter().enumerate().filter(|(_, line)| !line.is_empty()) {
        let Some(window) = codes[count..].first_chunk_mut() else { break };
        decode_codes(simd, planes, mask.first_line + index, window);
        if *line != Line::FULL {
            close_up(simd, line, window);
        }
        count += line.count();
    }
    codes.truncate(count);
}

/// Moves the codes of the rows in `line` to the front.
#[inline(always)]
fn close_up<S: Simd>(simd: S, line: &Line, codes: &mut [u64; LINE_ROWS]) {
    use fearless_simd::{mask64x8, prelude::*, u64x8};
    let mut kept = 0;
    for (index, &byte) in bytemuck::cast_ref::<_, [u8; 64]>(line).iter().enumerate() {
        let chosen =
            u64x8::from_slice(simd, &codes[index * 8..][..8]).compress(mask64x8::from_bitmask(simd, byte.into()));
        chosen.store_slice(&mut codes[kept..][..8]);
        kept += byte.count_ones() as usize;
    }
}

/// Shifts the bits of `rows` from plane `from` on into `codes`, which hold the bits before it.
pub(crate) fn gather_residuals(planes: &Planes, from: u32, rows: &[u32], codes: &mut [u64]) {
    if from < planes.width() {
        dispatch!(*SIMD, simd => gather_listed(simd, planes, from, rows, codes));
    }
}

#[simd]
fn gather_listed<S: Simd>(_: S, planes: &Planes, from: u32, rows: &[u32], codes: &mut [u64]) {
    let memory: &[u32] = bytemuck::cast_slice(planes.slice(from..planes.width()));
    let stride = planes.stride() * 16;
    for (rows, codes) in rows.chunks(ROWS_AT_ONCE).zip(codes.chunks_mut(ROWS_AT_ONCE)) {
        // One row for each line that is needed.
        let mut lines = [0; ROWS_AT_ONCE];
        let mut count = 0;
        for &row in rows {
            let word = row as usize / LINE_ROWS * 16;
            count += usize::from(count == 0 || lines[count - 1] != word);
            lines[count - 1] = word;
        }
        let planes_ahead = (64 / count).clamp(1, 16);
        let fetch = |plane: usize| {
            if plane * stride < memory.len() {
                lines[..count].iter().for_each(|word| prefetch(memory, plane * stride + word));
            }
        };
        (0..planes_ahead).for_each(fetch);
        for (plane, words) in memory.chunks_exact(stride).enumerate() {
            fetch(plane + planes_ahead);
            let last = words.len() - 1;
            for (code, &row) in codes.iter_mut().zip(rows) {
                *code = *code << 1 | u64::from(words[(row as usize / 32).min(last)] >> (row % 32) & 1);
            }
        }
    }
}

/// The ascending `rows` of a column that stayed Arrow, taken from its array that starts at row `start`.
pub(crate) fn gather_arrow(array: &ArrayRef, start: u32, rows: &[u32]) -> Result<ArrayRef, ArrowError> {
    match rows {
        _ if rows.len() == array.len() => Ok(Arc::clone(array)),
        [first, .., last] if (last - first) as usize + 1 == rows.len() => {
            Ok(array.slice((first - start) as usize, rows.len()))
        }
        _ => take(array, &UInt32Array::from_iter_values(rows.iter().map(|row| row - start)), None),
    }
}

/// The codes of about `count` evenly spread rows, less the NULLs.
pub(crate) fn sample(column: &CodedColumn, rows: usize, count: usize) -> Vec<u64> {
    let spacing = rows.div_ceil(count);
    // A fixed spacing would fall in step with periodic data.
    let jitter = |index: usize| (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(24) as usize % spacing;
    let chosen = Rows::Listed((0..rows / spacing).map(|index| (index * spacing + jitter(index)) as u32).collect());
    let (mut codes, mut valid) = (Vec::new(), Vec::new());
    gather(&column.planes, &chosen, &mut codes);
    if let Some(validity) = &column.validity {
        gather(validity, &chosen, &mut valid);
        let mut valid = valid.iter();
        codes.retain(|_| valid.next() == Some(&1));
    }
    codes
}

/// The planes of each row's bucket number.
pub(crate) fn sketch_planes(planes: &Planes, rows: usize, approximation: &Approximation) -> Planes {
    let mut writer = PlanesWriter::new(rows, approximation.bits);
    let mut codes = [0; LINE_ROWS];
    for (line, start) in (0..rows).step_by(LINE_ROWS).enumerate() {
        dispatch!(*SIMD, simd => decode_codes(simd, planes, line, &mut codes));
        writer.extend(&codes[..LINE_ROWS.min(rows - start)], |code| approximation.bucket(code));
    }
    writer.finish()
}
