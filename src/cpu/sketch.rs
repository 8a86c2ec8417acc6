//! What a replica needs of the host to hold a sketch of a skewed column.

use std::sync::Arc;

use fearless_simd::dispatch;

use super::Rows;
use super::gather::{decode_words, gather_nullable};
use crate::column::{CodedColumn, LINE_ROWS, Line, Planes, PlanesWriter, SIMD, Storage};
use crate::program::Approximation;

/// The codes of about `count` evenly spread rows, less the NULLs.
pub(crate) fn sample(column: &CodedColumn, rows: usize, count: usize) -> Vec<u64> {
    let spacing = rows.div_ceil(count);
    // A fixed spacing would fall in step with periodic data.
    let jitter = |index: usize| (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(24) as usize % spacing;
    let chosen = Rows::Listed((0..rows / spacing).map(|index| (index * spacing + jitter(index)) as u32).collect());
    gather_nullable(column, &chosen).into_iter().flatten().collect()
}

/// The planes of each row's bucket number.
pub(crate) fn sketch_planes(planes: &Planes, rows: usize, approximation: &Approximation) -> Planes {
    let mut storage = Storage::new(approximation.bits as usize * planes.stride());
    let mut writer = PlanesWriter::new(storage.lines_mut(), rows);
    let mut codes = [0; LINE_ROWS];
    for (line, start) in (0..rows).step_by(LINE_ROWS).enumerate() {
        dispatch!(*SIMD, simd => decode_words(simd, planes, (line, &[Line::FULL]), (1, 0), &mut codes));
        writer.extend(&codes[..LINE_ROWS.min(rows - start)], |code| approximation.bucket(code));
    }
    writer.finish();
    Planes::new(&Arc::new(storage), 0, rows, approximation.bits)
}
