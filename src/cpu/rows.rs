//! Sets of one segment's rows.

use std::ops::Range;

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use crate::column::{LINE_ROWS, Line, SIMD};

/// Rows evaluated at a time: a page of each plane, and one bit of a word for each line.
pub(crate) const TILE_ROWS: usize = 64 * LINE_ROWS;

/// Below one row in this many, picking their bits beats decoding whole lines.
const SPARSE: usize = 32;

/// A bitmap over consecutive lines.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mask {
    pub first_line: usize,
    pub lines: Vec<Line>,
}

impl Mask {
    /// All of `rows`, which start on a line.
    pub fn full(rows: Range<usize>) -> Self {
        let mut lines = vec![Line::FULL; rows.len() / LINE_ROWS];
        lines.extend((!rows.len().is_multiple_of(LINE_ROWS)).then(|| Line::first(rows.len() % LINE_ROWS)));
        Self { first_line: rows.start / LINE_ROWS, lines }
    }

    /// The mask of ascending `rows`, from the first one's line to the last one's.
    pub fn of(rows: &[u32]) -> Self {
        let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { return Self::default() };
        let first_line = first as usize / LINE_ROWS;
        let mut lines = vec![Line::EMPTY; last as usize / LINE_ROWS + 1 - first_line];
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut lines);
        for &row in rows {
            words[row as usize / 32 - first_line * 16] |= 1 << (row % 32);
        }
        Self { first_line, lines }
    }

    pub fn contains(&self, row: u32) -> bool {
        let words: &[u32] = bytemuck::cast_slice(&self.lines);
        words[row as usize / 32 - self.first_line * 16] >> (row % 32) & 1 == 1
    }

    pub fn count(&self) -> usize {
        dispatch!(*SIMD, simd => count_rows(simd, &self.lines))
    }

    /// Combines each word with the same word of `other`.
    #[inline(always)]
    pub fn combine(&mut self, other: &[Line], combine: impl Fn(u32, u32) -> u32) {
        let others: &[u32] = bytemuck::cast_slice(other);
        for (word, &other) in bytemuck::cast_slice_mut::<_, u32>(&mut self.lines).iter_mut().zip(others) {
            *word = combine(*word, other);
        }
    }

    pub fn append_to(&self, list: &mut Vec<u32>) {
        dispatch!(*SIMD, simd => list_rows(simd, self, list));
    }
}

#[simd]
fn list_rows<S: Simd>(_: S, mask: &Mask, list: &mut Vec<u32>) {
    let mut count = list.len();
    list.resize(count + mask.count() + 4, 0);
    for (index, line) in mask.lines.iter().enumerate().filter(|(_, line)| !line.is_empty()) {
        for (first_row, &word) in (((mask.first_line + index) * LINE_ROWS) as u32..).step_by(64).zip(line.words()) {
            // Four rows are written whether or not the word has them, which spares most branches.
            let (mut rest, mut at) = (word, count);
            loop {
                for row in &mut list[at..][..4] {
                    (*row, rest) = (first_row + rest.trailing_zeros(), rest & rest.wrapping_sub(1));
                }
                if rest == 0 {
                    break;
                }
                at += 4;
            }
            count += word.count_ones() as usize;
        }
    }
    list.truncate(count);
}

#[simd]
fn count_rows<S: Simd>(_: S, lines: &[Line]) -> usize {
    let mut count = 0;
    for word in bytemuck::cast_slice::<_, u64>(lines) {
        count += word.count_ones() as usize;
    }
    count
}

/// Chosen rows in ascending order, in the form that is cheaper to gather.
#[derive(Clone, Debug)]
pub(crate) enum Rows {
    Listed(Vec<u32>),
    Masked(Mask),
}

impl Rows {
    /// Adds the rows of `mask` after those in `pieces`, extending the last piece where both are sparse.
    pub fn append(pieces: &mut Vec<Self>, mask: Mask) {
        let count = mask.count();
        if count * SPARSE >= mask.lines.len().max(1) * LINE_ROWS {
            pieces.push(Self::Masked(mask));
        } else if let Some(Self::Listed(list)) = pieces.last_mut() {
            mask.append_to(list);
        } else if count > 0 {
            let mut list = Vec::with_capacity(count);
            mask.append_to(&mut list);
            pieces.push(Self::Listed(list));
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Listed(list) => list.len(),
            Self::Masked(mask) => mask.count(),
        }
    }

    pub fn to_list(&self) -> Vec<u32> {
        match self {
            Self::Listed(list) => list.clone(),
            Self::Masked(mask) => {
                let mut list = Vec::with_capacity(mask.count());
                mask.append_to(&mut list);
                list
            }
        }
    }

    /// Cuts the rows into parts of `limit`: exactly for a list, and on average for a mask.
    pub fn split(self, limit: usize) -> Vec<Self> {
        match self {
            Self::Listed(list) if list.len() <= limit => vec![Self::Listed(list)],
            Self::Listed(list) => list.chunks(limit).map(|part| Self::Listed(part.to_vec())).collect(),
            Self::Masked(mask) => {
                let size = (limit * mask.lines.len() / mask.count().max(1)).max(1);
                let parts = (mask.first_line..).step_by(size).zip(mask.lines.chunks(size));
                parts.map(|(first_line, lines)| Self::Masked(Mask { first_line, lines: lines.to_vec() })).collect()
            }
        }
    }
}
