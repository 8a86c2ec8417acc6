//! What a launch sends back.

use std::ops::Range;
use std::time::Duration;

use datafusion::arrow::buffer::ScalarBuffer;

use super::memory::HostBuffer;
use crate::column::{LINE_ROWS, Line};
use crate::cpu::Mask;
use crate::program::Tie;

/// Words before the directory; `Header` in `cl/approximate.cl`.
pub(super) const HEADER_WORDS: usize = 4;

/// The rows that a device reported for one tile.
pub(crate) enum Tile {
    /// Positions in [`Outcome::records`].
    Listed(Range<usize>),
    Dense {
        listed: Mask,
        undecided: Option<Mask>,
    },
}

pub(super) struct SpanOutcome {
    pub first_tile: usize,
    pub rows: Range<usize>,
    pub ties: Vec<Tie>,
    /// For each gathered word, how many planes of its column the replica has.
    pub planes: Vec<u32>,
}

/// How to read a launch's results.
pub(super) struct Legend {
    pub spans: Vec<SpanOutcome>,
    pub tile_rows: usize,
    /// A tile that reports more rows than this sends bitmaps.
    pub dense_rows: usize,
    pub lists_sure: bool,
    pub lists_undecided: bool,
    /// The column of each gathered word. A column's low word comes first.
    pub gathered: Vec<usize>,
}

pub(crate) struct Outcome {
    /// The index of the device that ran the launch.
    pub device: usize,
    pub(super) legend: Legend,
    pub(super) directory: HostBuffer,
    /// The records, then each gathered word of all records.
    pub(super) records: HostBuffer,
    pub(super) bitmaps: HostBuffer,
    /// An aggregate's totals, or the bitmap of marked keys.
    pub table: Option<ScalarBuffer<u32>>,
    pub bytes_copied: usize,
    pub device_time: Duration,
    pub copy_time: Duration,
}

impl Outcome {
    /// Rows that match for sure.
    pub fn sure_rows(&self) -> usize {
        self.directory[0] as usize
    }

    pub fn records(&self) -> &[u32] {
        &self.records[..self.directory[1] as usize]
    }

    pub fn ties(&self, span: usize) -> &[Tie] {
        &self.legend.spans[span].ties
    }

    /// How many rows each of a span's tiles reported. Empty where the launch listed nothing.
    pub fn reported_rows(&self, span: usize) -> impl Iterator<Item = usize> {
        let SpanOutcome { first_tile, rows, .. } = &self.legend.spans[span];
        let (entries, _) = self.directory.get(HEADER_WORDS + 2 * first_tile..).unwrap_or_default().as_chunks::<2>();
        entries.iter().take(rows.len().div_ceil(self.legend.tile_rows)).map(|entry| entry[1] as usize)
    }

    pub fn tile(&self, span: usize, tile: usize) -> Tile {
        let (legend, span) = (&self.legend, &self.legend.spans[span]);
        let entry = &self.directory[HEADER_WORDS + 2 * (span.first_tile + tile)..];
        let (start, count) = (entry[0] as usize, entry[1] as usize);
        if count <= legend.dense_rows {
            return Tile::Listed(start..start + count);
        }
        let first_row = span.rows.start + tile * legend.tile_rows;
        let mask = |which: usize| {
            let mut lines = vec![Line::EMPTY; (span.rows.end - first_row).min(legend.tile_rows).div_ceil(LINE_ROWS)];
            let words: &mut [u32] = bytemuck::cast_slice_mut(&mut lines);
            words.copy_from_slice(&self.bitmaps[start + which * legend.tile_rows / 32..][..words.len()]);
            Mask { first_line: first_row / LINE_ROWS, lines }
        };
        Tile::Dense { listed: mask(0), undecided: legend.lists_undecided.then(|| mask(legend.lists_sure.into())) }
    }

    /// Replaces `codes` by the leading bits of `column` in the records at `positions`, and says how many bits those are.
    pub fn approximations(&self, span: usize, column: usize, positions: &[u32], codes: &mut Vec<u64>) -> u32 {
        codes.clear();
        codes.resize(positions.len(), 0);
        let Some(first) = self.legend.gathered.iter().position(|&gathered| gathered == column) else { return 0 };
        let count = self.records().len();
        for word in (0..2).filter(|word| self.legend.gathered.get(first + word) == Some(&column)) {
            let words = &self.records[(1 + first + word) * count..][..count];
            codes
                .iter_mut()
                .zip(positions)
                .for_each(|(code, &position)| *code |= u64::from(words[position as usize]) << (32 * word));
        }
        self.legend.spans[span].planes[first]
    }
}
