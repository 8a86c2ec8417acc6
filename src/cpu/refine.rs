//! Decides the rows that a device left undecided.
//!
//! A record is a row that a device listed, as `cl/approximate.cl` writes it:
//!
//! ```text
//! bits 0-21 row | 22 tied with the first bound | 23 tied with the last | 24-26 which tie, or 0 if sure
//! ```

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, mask32x16, u32x16};
use fearless_simd_macros::simd;

use super::lanes::append;
use super::{Mask, SegmentView, TILE_ROWS, evaluate};
use crate::column::{Planes, SEGMENT_ROWS, SIMD, prefetch};
use crate::program::{Step, Tie, compare_plane};

const ROW: u32 = SEGMENT_ROWS as u32 - 1;
const SIDES: [u32; 2] = [SEGMENT_ROWS as u32, 2 * SEGMENT_ROWS as u32];
const TIE_SHIFT: u32 = SEGMENT_ROWS.ilog2() + 2;
/// The tie of a row that more than one test left undecided, or a test that is no range.
pub(crate) const MANY_TIES: u32 = 7;
/// Stands for a record that refinement has ruled out, and for lanes past the end.
const REJECTED: u32 = u32::MAX;

/// Rows ahead whose bits are prefetched: enough to keep memory busy where several share a line.
const ROWS_AHEAD: usize = 192;

/// Records in ascending order of their rows, each with a position of the caller's choice.
pub(crate) struct Records {
    pub records: Vec<u32>,
    pub positions: Vec<u32>,
}

impl Records {
    /// The records at these positions of `all`.
    pub fn new(all: &[u32], positions: &[Range<usize>]) -> Self {
        // Where vectors grow from a few bytes, glibc's threads end up queuing for one arena.
        let room = positions.iter().map(Range::len).sum::<usize>().next_multiple_of(16);
        let mut new = Self { records: Vec::with_capacity(room), positions: Vec::with_capacity(room) };
        for positions in positions {
            new.records.extend_from_slice(&all[positions.clone()]);
            new.positions.extend(positions.start as u32..positions.end as u32);
        }
        new
    }

    /// Keeps the records that pass `steps`, as plain rows, and returns how many were undecided.
    /// Tie `n` in a record is `ties[n - 1]`.
    ///
    /// Where a single range test is open, it alone decides the row, and only its residual is read.
    pub fn refine(&mut self, steps: &[Step], ties: &[Tie], segment: SegmentView) -> usize {
        dispatch!(*SIMD, simd => self.refine_with(simd, steps, ties, segment))
    }

    #[simd]
    fn refine_with<S: Simd>(&mut self, simd: S, steps: &[Step], ties: &[Tie], segment: SegmentView) -> usize {
        let (mut present, mut undecided) = (0u32, 0u32);
        for &record in &self.records {
            present |= 1 << (record >> TIE_SHIFT & MANY_TIES);
            undecided += u32::from(record > ROW);
        }
        for (number, tie) in (1..).zip(ties).filter(|(number, _)| present >> number & 1 == 1) {
            let planes = &segment.data.coded(tie.column).planes;
            let starts = match tie.resume {
                [Some(first), Some(last)] if first != last => vec![(first, SIDES[0]), (last, SIDES[1])],
                [first, last] => vec![(first.or(last).unwrap_or(0), 0)],
            };
            for (from, side) in starts {
                self.tied(simd, number, side).resume(simd, planes, tie, from, &mut self.records);
            }
        }
        if present >> MANY_TIES & 1 == 1 {
            let open = self.tied(simd, MANY_TIES, 0);
            let (rows, mut positions): (Vec<_>, _) =
                (open.records.iter().map(|record| record & ROW).collect(), open.positions.iter());
            for rows in rows.chunk_by(|a, b| a / TILE_ROWS as u32 == b / TILE_ROWS as u32) {
                let mut mask = Mask::of(rows);
                evaluate(steps, segment, &mut mask);
                for (&row, &position) in rows.iter().zip(&mut positions) {
                    self.records[position as usize] = if mask.contains(row) { row } else { REJECTED };
                }
            }
        }
        if undecided > 0 {
            self.retain(
                simd,
                #[inline(always)]
                |records, _, _| (records.simd_ne(REJECTED), records & ROW),
            );
        }
        undecided as usize
    }

    /// Shows `keep` each 16 records, their positions, and all records from those on. It says which to keep, and as what.
    #[inline(always)]
    fn retain<S: Simd>(
        &mut self,
        simd: S,
        mut keep: impl FnMut(u32x16<S>, u32x16<S>, &[u32]) -> (mask32x16<S>, u32x16<S>),
    ) {
        let (padded, mut count) = (self.records.len().next_multiple_of(16), 0);
        self.records.resize(padded, REJECTED);
        self.positions.resize(padded, 0);
        let (records, positions) = (&mut self.records[..], &mut self.positions[..]);
        for at in (0..padded).step_by(16) {
            let own = u32x16::from_slice(simd, &positions[at..][..16]);
            let (chosen, kept) = keep(u32x16::from_slice(simd, &records[at..][..16]), own, &records[at..]);
            append(own, chosen, &mut positions[count..]);
            count += append(kept, chosen, &mut records[count..]);
        }
        self.records.truncate(count);
        self.positions.truncate(count);
    }

    /// The records of tie `number` that have the bits of `side`, with their indices here as positions.
    #[simd]
    fn tied<S: Simd>(&self, simd: S, number: u32, side: u32) -> Self {
        let mut tied = Self::new(&self.records, std::slice::from_ref(&(0..self.records.len())));
        tied.retain(
            simd,
            #[inline(always)]
            |records, _, _| ((records >> TIE_SHIFT).simd_eq(number) & (records & side).simd_eq(side), records),
        );
        tied
    }

    /// Carries a range test on from plane `from` until no row is tied, and marks those that fail in `verdicts`.
    #[simd]
    fn resume<S: Simd>(mut self, simd: S, planes: &Planes, tie: &Tie, from: u32, verdicts: &mut [u32]) {
        let (mut failed, mut failures) = (vec![0; self.records.len() + 16], 0);
        for plane in from..tie.range.width {
            let words: &[u32] = bytemuck::cast_slice(planes.plane(plane));
            let word_of = |record: u32| (record & ROW) as usize / 32;
            self.records.iter().take(ROWS_AHEAD).for_each(|&record| prefetch(words, word_of(record)));
            let bounds = tie.range.bits(plane).map(|bit| mask32x16::splat(simd, bit));
            self.retain(
                simd,
                #[inline(always)]
                |records, positions, rest| {
                    if let Some(later) = rest.get(ROWS_AHEAD..).and_then(<[u32]>::first_chunk::<16>) {
                        later.iter().for_each(|&record| prefetch(words, word_of(record)));
                    }
                    // The rows of lanes past the end may lie outside the plane.
                    let mut found = [0; 16];
                    for (word, &record) in found.iter_mut().zip(&rest[..16]) {
                        *word = words[word_of(record).min(words.len() - 1)];
                    }
                    let bits = ((u32x16::from_slice(simd, &found) >> (records & 31)) & 1).simd_eq(1);
                    let real = records.simd_ne(REJECTED);
                    let mut tied = [(records & SIDES[0]).simd_ne(0), (records & SIDES[1]).simd_ne(0)];
                    let outside = compare_plane(&mut tied, bounds, bits);
                    let open = real & !outside & (tied[0] | tied[1]);
                    failures += append(
                        positions,
                        real & if tie.negated { !outside & !open } else { outside },
                        &mut failed[failures..],
                    );
                    let zero = u32x16::splat(simd, 0);
                    let sides = tied[0].select(zero + SIDES[0], zero) | tied[1].select(zero + SIDES[1], zero);
                    (open, (records & ROW) | sides)
                },
            );
            if self.records.is_empty() {
                break;
            }
        }
        // Rows that are still tied equal a bound, and so are inside.
        for &position in failed[..failures].iter().chain(if tie.negated { &self.positions[..] } else { &[] }) {
            verdicts[position as usize] = REJECTED;
        }
    }
}
