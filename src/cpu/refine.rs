//! Decides the rows that a device left undecided.

use super::{Mask, SegmentView, TILE_ROWS, evaluate};
use crate::column::{Planes, SEGMENT_ROWS, prefetch};
use crate::program::{CodeRange, Step, Tie, compare_plane};

/// Rows ahead whose bits are prefetched: about as many misses as a core keeps in flight.
const ROWS_AHEAD: usize = 48;

/// A row that a device listed, as `cl/approximate.cl` writes it.
///
/// ```text
/// bits 0-21 row | 22 tied with the first bound | 23 with the last | 24-26 which tie
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Record(pub u32);

impl Record {
    const ROW_BITS: u32 = SEGMENT_ROWS.ilog2();
    /// The tie of a row that matches for sure.
    const NO_TIE: u32 = 0;
    /// The tie of a row that more than one test left undecided, or a test that is no range.
    pub const MANY_TIES: u32 = 7;

    pub fn row(self) -> u32 {
        self.0 % SEGMENT_ROWS as u32
    }

    fn sides(self) -> u32 {
        self.0 >> Self::ROW_BITS & 3
    }

    fn tie(self) -> u32 {
        self.0 >> (Self::ROW_BITS + 2)
    }
}

/// Whether each of `records`, which ascend by row, passes `steps`; and how many were undecided.
/// Tie `n` in a record is `ties[n - 1]`.
///
/// Where a single range test is open, it alone decides the row, and only its residual is read.
pub(crate) fn refine(steps: &[Step], ties: &[Tie], segment: SegmentView, records: &[u32]) -> (Vec<bool>, usize) {
    let mut passes = vec![true; records.len()];
    let (mut present, mut undecided) = (0u32, 0);
    for &record in records {
        present |= 1 << Record(record).tie();
        undecided += usize::from(Record(record).tie() != Record::NO_TIE);
    }
    for (number, tie) in (1..).zip(ties).filter(|(number, _)| present >> number & 1 == 1) {
        let planes = &segment.data.coded(tie.column).planes;
        let mut resume = |from: u32, sides: &[u32]| {
            let open = select(records, |record| (record.tie() == number) & sides.contains(&record.sides()));
            resume_range(planes, tie.range, from, open, |index, inside| passes[index] = inside != tie.negated);
        };
        match tie.resume {
            [Some(first), Some(last)] if first != last => {
                resume(first, &[1]);
                resume(last, &[2]);
            }
            [first, last] => resume(first.or(last).unwrap_or(0), &[1, 2, 3]),
        }
    }
    if present >> Record::MANY_TIES & 1 == 1 {
        let open = select(records, |record| record.tie() == Record::MANY_TIES);
        for tile in open.chunk_by(|a, b| a.0.row() / TILE_ROWS as u32 == b.0.row() / TILE_ROWS as u32) {
            let mut mask = Mask::of(&tile.iter().map(|(record, _)| record.row()).collect::<Vec<_>>());
            evaluate(steps, segment, &mut mask);
            tile.iter().for_each(|&(record, index)| passes[index as usize] = mask.contains(record.row()));
        }
    }
    (passes, undecided)
}

/// The wanted records with their positions.
#[inline(always)]
fn select(records: &[u32], wanted: impl Fn(Record) -> bool) -> Vec<(Record, u32)> {
    let mut selected = vec![(Record(0), 0); records.len()];
    let mut count = 0;
    for (index, &record) in records.iter().enumerate() {
        selected[count] = (Record(record), index as u32);
        count += usize::from(wanted(Record(record)));
    }
    selected.truncate(count);
    selected
}

/// Carries a range test on from plane `from`, without branches, until no row is tied any more.
/// The last `report` for a row says whether it is inside the range.
#[inline(always)]
fn resume_range(
    planes: &Planes,
    range: CodeRange,
    from: u32,
    mut open: Vec<(Record, u32)>,
    mut report: impl FnMut(usize, bool),
) {
    for plane in from..range.width {
        // For each of the four tie states and the row's bit: the next state, and 4 if outside.
        let outcomes: [u32; 8] = std::array::from_fn(|case| {
            let mut tied = [case & 1 != 0, case & 2 != 0];
            let outside = compare_plane(&mut tied, range.bits(plane), case & 4 != 0);
            if outside { 4 } else { u32::from(tied[0]) | u32::from(tied[1]) << 1 }
        });
        let words: &[u32] = bytemuck::cast_slice(planes.plane(plane));
        open.iter().take(ROWS_AHEAD).for_each(|(record, _)| prefetch(words, record.row() as usize / 32));
        let mut kept = 0;
        for at in 0..open.len() {
            prefetch(words, open[(at + ROWS_AHEAD).min(open.len() - 1)].0.row() as usize / 32);
            let (record, index) = open[at];
            let row = record.row();
            let bit = words[row as usize / 32] >> (row % 32) & 1;
            let outcome = outcomes[(record.sides() | bit << 2) as usize];
            report(index as usize, outcome != 4);
            open[kept] = (Record(row | (outcome & 3) << Record::ROW_BITS), index);
            kept += usize::from(outcome & 3 != 0);
        }
        open.truncate(kept);
        if kept == 0 {
            break;
        }
    }
}
