//! The host's share of a selection: scan a part, or finish what a device made of it.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::buffer::BooleanBuffer;

use super::{Metrics, Part, Snapshot};
use crate::column::Planes;
use crate::cpu::{self, Mask, Records, Rows, TILE_ROWS};
use crate::device::{Outcome, Tile};
use crate::program::Step;

/// The size of a task: rows to scan, or their worth in rows to refine.
const TASK_ROWS: usize = 16 * TILE_ROWS;
/// A reported row costs about as much as scanning this many.
const ROWS_PER_RECORD: usize = 64;

/// Matching rows of one segment.
pub(crate) struct Piece {
    pub rows: Rows,
    /// For listed rows whose approximations came from a device: the span, and each row's record.
    gathered: Option<(Arc<Outcome>, usize, Vec<u32>)>,
}

impl Piece {
    pub fn new(rows: Rows) -> Self {
        Self { rows, gathered: None }
    }

    /// Replaces `codes` by the rows' codes, reading only the planes that no device has sent.
    pub fn gather(&self, column: usize, planes: &Planes, codes: &mut Vec<u64>) {
        let (Some((outcome, span, positions)), Rows::Listed(rows)) = (&self.gathered, &self.rows) else {
            return cpu::gather(planes, &self.rows, codes);
        };
        let known = outcome.approximations(*span, column, positions, codes);
        cpu::gather_residuals(planes, known, rows, codes);
    }

    /// Keeps the rows whose flags are set.
    pub fn retain(&mut self, flags: &BooleanBuffer) {
        self.rows.retain(flags);
        if let Some((_, _, positions)) = &mut self.gathered {
            *positions = flags.set_indices().map(|index| positions[index]).collect();
        }
        self.rows.suit_gathering();
    }

    /// See [`Rows::split`].
    pub fn split(self, limit: usize, seams: &[u32]) -> Vec<Self> {
        let Self { mut rows, gathered } = self;
        rows.suit_gathering();
        let pieces = rows.split(limit, seams).into_iter().enumerate().map(|(index, rows)| {
            let positions = |positions: &[u32]| positions[index * limit..][..rows.count()].to_vec();
            Self {
                gathered: gathered.as_ref().map(|(outcome, span, all)| (Arc::clone(outcome), *span, positions(all))),
                rows,
            }
        });
        pieces.collect()
    }
}

enum Matches {
    Mask(Mask),
    Records(Records),
}

pub(crate) struct Task {
    pub part: Part,
    /// The device's outcome, the part's span in it, and which of the span's tiles to finish.
    approximated: Option<(Arc<Outcome>, usize, Range<usize>)>,
    /// In rows to scan.
    pub(super) cost: usize,
}

impl Task {
    pub(super) fn scanning(part: &Part) -> impl Iterator<Item = Self> {
        let weight = part.steps.iter().map(Step::cost).sum::<usize>().max(1);
        part.rows.clone().step_by(TASK_ROWS).map(move |start| {
            let rows = start..part.rows.end.min(start + TASK_ROWS);
            Self { cost: rows.len() * weight, part: Part { rows, ..part.clone() }, approximated: None }
        })
    }

    /// The tasks that finish span `span` of `outcome`. None where it reported no row.
    pub(super) fn finishing(part: &Part, outcome: &Arc<Outcome>, span: usize, tasks: &mut Vec<Self>) {
        let (mut first, mut cost) = (0, 0);
        let mut tiles = outcome.reported_rows(span).enumerate().peekable();
        while let Some((tile, rows)) = tiles.next() {
            cost += (rows * ROWS_PER_RECORD).min(TILE_ROWS);
            if cost >= TASK_ROWS || (cost > 0 && tiles.peek().is_none()) {
                tasks.push(Self {
                    part: part.clone(),
                    approximated: Some((Arc::clone(outcome), span, first..tile + 1)),
                    cost,
                });
                (first, cost) = (tile + 1, 0);
            }
        }
    }

    /// Cuts the task into at most `count`, of whole tiles.
    pub(super) fn split(self, count: usize) -> Vec<Self> {
        let (Self { part, approximated, .. }, cost) = (&self, self.cost / count);
        let cut = |range: &Range<usize>, unit: usize| {
            let (end, size) = (range.end, range.len().div_ceil(count).next_multiple_of(unit));
            range.clone().step_by(size).map(move |start| start..end.min(start + size))
        };
        match approximated {
            None => cut(&part.rows, TILE_ROWS)
                .map(|rows| Self { part: Part { rows, ..part.clone() }, approximated: None, cost })
                .collect(),
            Some((outcome, span, tiles)) => cut(tiles, 1)
                .map(|tiles| Self { part: part.clone(), approximated: Some((Arc::clone(outcome), *span, tiles)), cost })
                .collect(),
        }
    }

    /// The matching rows that no device has accounted for, in order.
    pub fn pieces(&self, snapshot: &Snapshot, metrics: &Metrics) -> Vec<Piece> {
        let (mut pieces, mut masked) = (Vec::new(), Vec::new());
        self.run(snapshot, metrics, |matches| match matches {
            Matches::Mask(mask) => Rows::append(&mut masked, mask),
            Matches::Records(Records { records: rows, positions }) => {
                pieces.extend(masked.drain(..).map(Piece::new));
                let gathered =
                    self.approximated.as_ref().map(|(outcome, span, _)| (Arc::clone(outcome), *span, positions));
                pieces.extend((!rows.is_empty()).then_some(Piece { rows: Rows::Listed(rows), gathered }));
            }
        });
        pieces.extend(masked.into_iter().map(Piece::new));
        pieces
    }

    /// How many rows [`Self::pieces`] has.
    pub(super) fn count(&self, snapshot: &Snapshot, metrics: &Metrics) -> usize {
        let mut count = 0;
        self.run(snapshot, metrics, |matches| match matches {
            Matches::Mask(mask) => count += mask.count(),
            Matches::Records(refined) => count += refined.records.len(),
        });
        count
    }

    fn run(&self, snapshot: &Snapshot, metrics: &Metrics, mut found: impl FnMut(Matches)) {
        let (Part { rows, steps, .. }, segment) = (&self.part, snapshot.view(self.part.segment));
        let Some((outcome, span, tiles)) = &self.approximated else {
            let _timer = metrics.cpu_scan_time.timer();
            metrics.cpu_rows.add(rows.len());
            for start in rows.clone().step_by(TILE_ROWS) {
                let mut mask = Mask::full(start..rows.end.min(start + TILE_ROWS));
                cpu::evaluate(steps, segment, &mut mask);
                found(Matches::Mask(mask));
            }
            return;
        };

        let _timer = metrics.refine_time.timer();
        // Neighbouring tiles are refined together, so that their cache misses overlap.
        let mut neighbours = Vec::with_capacity(tiles.len());
        for tile in tiles.clone().map(|tile| Some(outcome.tile(*span, tile))).chain([None]) {
            if let Some(Tile::Listed(positions)) = tile {
                neighbours.push(positions);
                continue;
            }
            let mut records = Records::new(outcome.records(), &neighbours);
            neighbours.clear();
            if !records.records.is_empty() {
                metrics.refined_rows.add(records.refine(steps, outcome.ties(*span), segment));
                found(Matches::Records(records));
            }
            if let Some(Tile::Dense { mut listed, undecided }) = tile {
                if let Some(mut undecided) = undecided {
                    metrics.refined_rows.add(undecided.count());
                    listed.combine(&undecided.lines, |listed, undecided| listed & !undecided);
                    cpu::evaluate(steps, segment, &mut undecided);
                    listed.combine(&undecided.lines, |sure, passed| sure | passed);
                }
                found(Matches::Mask(listed));
            }
        }
    }
}
