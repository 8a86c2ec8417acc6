//! Codes and planes: Arrow arrays in, the same arrays out.
//!
//! ```text
//! value --Codec--> key --Encoding--> code --transpose--> planes
//! ```
//!
//! A *key* is an integer that orders like its value (for strings, a dictionary position). A float's key is
//! made of its bits or, where it has [`Places`], of its digits.

mod chunk;
mod codec;
mod decoder;
mod dictionary;
mod encoding;
mod places;
mod planes;
mod segment;
mod storage;
mod strings;
mod transpose;

use std::sync::LazyLock;

pub(crate) use codec::{Codec, Layout, encode, float_from_key, float_key, scalar_key};
pub(crate) use decoder::{Decoder, array_from_keys};
pub(crate) use dictionary::has_narrow_keys;
pub(crate) use encoding::{Encoding, Recoding, low_bits};
pub(crate) use places::Places;
pub(crate) use planes::{LINE_ROWS, Line, Planes, PlanesWriter, prefetch};
pub(crate) use segment::{CodedColumn, Column, Lot, SEGMENT_ROWS, Segment};
pub(crate) use storage::Storage;
pub(crate) use transpose::{BAND_LINES, Codes, LINES_AHEAD, LineCodes, decode_line, read_band};

/// The best instruction set of this CPU.
pub(crate) static SIMD: LazyLock<fearless_simd::Level> = LazyLock::new(fearless_simd::Level::new);

/// Those that tests compare on this CPU.
#[cfg(test)]
pub(crate) fn instruction_sets() -> Vec<fearless_simd::Level> {
    use fearless_simd::Level;
    let mut levels = vec![Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(SIMD.as_avx2().map(Level::Avx2));
    levels.push(*SIMD);
    levels
}
