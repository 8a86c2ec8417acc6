//! Sets of one segment's rows.

use std::ops::Range;

use datafusion::arrow::array::BooleanBufferBuilder;
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::util::bit_chunk_iterator::BitChunks;
use datafusion::arrow::util::bit_iterator::{BitIndexIterator, BitSliceIterator};
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use crate::column::{LINE_ROWS, Line, SIMD};

/// Rows evaluated at a time: a page of each plane, and one bit of a word for each line.
pub(crate) const TILE_ROWS: usize = 64 * LINE_ROWS;

/// Below one row in this many, a list beats a mask for any purpose.
const SPARSE: usize = 32;
/// Below one row in this many, picking their bits beats decoding whole lines.
const THIN: usize = 10;
/// Room in a list that may grow. Under glibc, a smaller one may lie in another thread's arena, and then grows there.
const FIRST_ROOM: usize = 512;

/// A bitmap over consecutive lines.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mask {
    pub first_line: usize,
    pub lines: Vec<Line>,
}

fn lines_of(rows: &Range<usize>) -> Range<usize> {
    rows.start / LINE_ROWS..rows.end.div_ceil(LINE_ROWS)
}

impl Mask {
    /// All of `rows`.
    pub fn full(rows: Range<usize>) -> Self {
        Self::trimmed(vec![Line::FULL; lines_of(&rows).len()], rows)
    }

    /// `lines` are those that `rows` lie in. Other rows of theirs are dropped.
    fn trimmed(mut lines: Vec<Line>, rows: Range<usize>) -> Self {
        if let Some(line) = lines.first_mut().filter(|_| !rows.start.is_multiple_of(LINE_ROWS)) {
            line.keep(rows.start % LINE_ROWS..LINE_ROWS);
        }
        if let Some(line) = lines.last_mut().filter(|_| !rows.end.is_multiple_of(LINE_ROWS)) {
            line.keep(0..rows.end % LINE_ROWS);
        }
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

    /// The rows of its lines.
    pub fn span(&self) -> Range<usize> {
        self.first_line * LINE_ROWS..(self.first_line + self.lines.len()) * LINE_ROWS
    }

    /// From its first row to its last, if it has any.
    pub fn extent(&self) -> Option<Range<usize>> {
        let (words, start) = (bytemuck::cast_slice::<_, u64>(&self.lines), self.span().start);
        let (first, last) = (words.iter().position(|&word| word != 0)?, words.iter().rposition(|&word| word != 0)?);
        let first_row = start + 64 * first + words[first].trailing_zeros() as usize;
        Some(first_row..start + 64 * last + words[last].bit_width() as usize)
    }

    /// Those of its rows that lie in `rows`, which is part of its span.
    fn within(&self, rows: Range<usize>) -> Self {
        let lines = lines_of(&rows);
        Self::trimmed(self.lines[lines.start - self.first_line..][..lines.len()].to_vec(), rows)
    }

    /// Keeps the rows whose flags are set. There is a flag for each row of its extent, which starts at `first_row`.
    pub fn intersect(&mut self, first_row: usize, flags: &BooleanBuffer) {
        let mut aligned = BooleanBufferBuilder::new(self.span().len());
        aligned.append_n(first_row - self.span().start, false);
        aligned.append_buffer(flags);
        let words = bytemuck::cast_slice_mut::<_, u64>(&mut self.lines);
        words.iter_mut().zip(aligned.finish().bit_chunks().iter_padded()).for_each(|(word, flags)| *word &= flags);
    }

    pub fn contains(&self, row: u32) -> bool {
        let words: &[u32] = bytemuck::cast_slice(&self.lines);
        words[row as usize / 32 - self.first_line * 16] >> (row % 32) & 1 == 1
    }

    pub fn count(&self) -> usize {
        dispatch!(*SIMD, simd => count_rows(simd, &self.lines))
    }

    /// The lines that have any row, each with its index in the segment.
    #[inline(always)]
    pub fn occupied_lines(&self) -> impl Iterator<Item = (usize, &Line)> {
        (self.first_line..).zip(&self.lines).filter(|(_, line)| !line.is_empty())
    }

    /// Whether `count` rows are fewer than one in `every` of those that it spans.
    fn has_under_one_in(&self, every: usize, count: usize) -> bool {
        count * every < self.lines.len().max(1) * LINE_ROWS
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
    for (index, line) in mask.occupied_lines() {
        for (first_row, &word) in ((index * LINE_ROWS) as u32..).step_by(64).zip(line.words()) {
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

/// The stretches of consecutive numbers among `rows`.
pub(crate) fn runs_of<T: Copy>(rows: &[T], number: impl Fn(T) -> usize + Copy) -> impl Iterator<Item = Range<usize>> {
    let runs = rows.chunk_by(move |&row, &next| number(row) + 1 == number(next));
    runs.map(move |run| number(run[0])..number(run[0]) + run.len())
}

/// Chosen rows in ascending order.
#[derive(Clone, Debug)]
pub(crate) enum Rows {
    Listed(Vec<u32>),
    Masked(Mask),
}

impl Rows {
    /// Adds the rows of `mask` after those in `pieces`, extending the last piece where both have the same form.
    pub fn append(pieces: &mut Vec<Self>, mask: Mask) {
        let count = mask.count();
        if !mask.has_under_one_in(SPARSE, count) {
            match pieces.last_mut() {
                Some(Self::Masked(last)) if last.first_line + last.lines.len() == mask.first_line => {
                    last.lines.extend(mask.lines)
                }
                _ => pieces.push(Self::Masked(mask)),
            }
        } else if let Some(Self::Listed(list)) = pieces.last_mut() {
            mask.append_to(list);
        } else if count > 0 {
            let mut list = Vec::with_capacity(FIRST_ROOM.max(2 * count));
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
                let mut list = Vec::new();
                mask.append_to(&mut list);
                list
            }
        }
    }

    /// The stretches of consecutive rows.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let mask = match self {
            Self::Listed(list) => return runs_of(list, |row| row as usize).collect(),
            Self::Masked(mask) => mask,
        };
        let (first, bytes) = (mask.first_line * LINE_ROWS, bytemuck::cast_slice(&mask.lines));
        BitSliceIterator::new(bytes, 0, 8 * bytes.len()).map(|(start, end)| first + start..first + end).collect()
    }

    /// As [`Self::runs`], but a mask's stretches are of whole lines, and so far fewer.
    pub fn cover(&self) -> Vec<Range<usize>> {
        let Self::Masked(mask) = self else { return self.runs() };
        let lines = Vec::from_iter(mask.occupied_lines().map(|(index, _)| index));
        runs_of(&lines, |index| index).map(|run| run.start * LINE_ROWS..run.end * LINE_ROWS).collect()
    }

    /// Adds a flag for each row of [`Self::cover`], set where it is one of these.
    pub fn flag_in_cover(&self, flags: &mut BooleanBufferBuilder) {
        match self {
            Self::Listed(list) => flags.append_n(list.len(), true),
            Self::Masked(mask) => mask
                .occupied_lines()
                .for_each(|(_, line)| flags.append_packed_range(0..LINE_ROWS, bytemuck::bytes_of(line))),
        }
    }

    /// Keeps the rows whose flags are set.
    pub fn retain(&mut self, flags: &BooleanBuffer) {
        let Self::Masked(mask) = self else {
            let list = self.to_list();
            return *self = Self::Listed(flags.set_indices().map(|index| list[index]).collect());
        };
        let mut done = 0;
        for word in bytemuck::cast_slice_mut::<_, u64>(&mut mask.lines).iter_mut().filter(|word| **word != 0) {
            let count = word.count_ones() as usize;
            let mut kept =
                BitChunks::new(flags.values(), flags.offset() + done, count).iter_padded().next().unwrap_or(0);
            done += count;
            if count == 64 {
                *word = kept;
                continue;
            }
            let mut rest = std::mem::take(word);
            while kept != 0 {
                *word |= rest.isolate_lowest_one() & (kept & 1).wrapping_neg();
                (rest, kept) = (rest & (rest - 1), kept >> 1);
            }
        }
    }

    /// Changes to the form whose codes are cheaper to read.
    pub fn suit_gathering(&mut self) {
        if matches!(self, Self::Masked(mask) if mask.has_under_one_in(THIN, mask.count())) {
            *self = Self::Listed(self.to_list());
        }
    }

    /// Cuts the rows into parts. All but the last of a list have `limit` rows, which is a line at least, and those of a
    /// mask no more. A mask is cut before one of the ascending `seams` where it can be, and else between lines.
    pub fn split(self, limit: usize, seams: &[u32]) -> Vec<Self> {
        match self {
            Self::Listed(list) if list.len() <= limit => vec![Self::Listed(list)],
            Self::Listed(list) => list.chunks(limit).map(|part| Self::Listed(part.to_vec())).collect(),
            Self::Masked(mask) => dispatch!(*SIMD, simd => split_mask(simd, &mask, limit, seams)),
        }
    }
}

#[simd]
fn split_mask<S: Simd>(_: S, mask: &Mask, limit: usize, seams: &[u32]) -> Vec<Rows> {
    let (mut parts, Range { mut start, end }) = (Vec::with_capacity(mask.span().len().div_ceil(limit)), mask.span());
    while start < end {
        // The first row that the part has no room for.
        let (mut excess, mut room) = (end, limit);
        for (index, line) in (start / LINE_ROWS..).zip(&mask.lines[start / LINE_ROWS - mask.first_line..]) {
            let mut line = *line;
            if index * LINE_ROWS < start {
                line.keep(start % LINE_ROWS..LINE_ROWS);
            }
            if line.count() > room {
                let mut rows = BitIndexIterator::new(bytemuck::bytes_of(&line), 0, LINE_ROWS);
                excess = index * LINE_ROWS + if seams.is_empty() { 0 } else { rows.nth(room).unwrap_or(0) };
                break;
            }
            room -= line.count();
        }
        let seam = seams[..seams.partition_point(|&seam| seam as usize <= excess)].last().map(|&seam| seam as usize);
        let cut = seam.filter(|&seam| seam > start && excess < end).unwrap_or(excess / LINE_ROWS * LINE_ROWS);
        parts.push(Rows::Masked(mask.within(start..cut)));
        start = cut;
    }
    parts
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_mask_is_cut_at_seams_and_loses_no_row() {
        let mut rng = StdRng::seed_from_u64(0);
        for case in 0..300 {
            let (share, limit) = ([1.0, 0.9, 0.3][case % 3], rng.random_range(LINE_ROWS..3000));
            let list = Vec::from_iter((rng.random_range(0..2000)..9000).filter(|_| rng.random_bool(share)));
            let gap = rng.random_range(1..4000);
            let seams = Vec::from_iter((rng.random_range(0..gap as u32)..12_000).step_by(gap).filter(|_| case % 4 > 0));
            let parts = Rows::Masked(Mask::of(&list)).split(limit, &seams);
            let parts = Vec::from_iter(parts.iter().map(Rows::to_list));
            assert_eq!(parts.concat(), list);
            assert!(parts.iter().all(|part| part.len() <= limit));
            let array_of = |row: &u32| seams.partition_point(|seam| seam <= row);
            if !seams.is_empty() && gap <= limit {
                assert!(parts.is_sorted_by(|a, b| b.is_empty() || a.last().map(array_of) < b.first().map(array_of)));
            }
        }
    }
}
