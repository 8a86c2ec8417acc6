//! A predicate bound to the segments of a snapshot.

use std::ops::Range;
use std::sync::Arc;

use super::Snapshot;
use crate::column::LINE_ROWS;
use crate::program::{Approximation, Predicate, Rounding, Step, bind};

/// Whole lines, and a batch of the usual size.
pub(crate) const PART_ROWS: usize = 16 * LINE_ROWS;

/// Consecutive rows of one segment, and the steps that they have to pass.
#[derive(Clone)]
pub(crate) struct Part {
    pub segment: usize,
    pub rows: Range<usize>,
    /// Empty where the segment's bounds accept every row.
    pub steps: Arc<[Step]>,
}

impl Part {
    /// Whether a device would leave about all its rows undecided.
    pub(super) fn is_for_cpu(&self) -> bool {
        self.steps.iter().any(Step::is_computed) && !self.steps.iter().any(Step::narrows_on_device)
    }

    /// Cuts off the first `rows` rows and on to a multiple of [`PART_ROWS`] or, if they are fewer, of a line.
    fn take(&mut self, rows: usize) -> Self {
        let unit = if rows < PART_ROWS { LINE_ROWS } else { PART_ROWS };
        let middle = self.rows.end.min((self.rows.start + rows).next_multiple_of(unit));
        let start = std::mem::replace(&mut self.rows.start, middle);
        Self { rows: start..middle, ..self.clone() }
    }
}

/// The parts of a table that may hold matching rows, in the table's order.
#[derive(Clone, Default)]
pub(crate) struct Selection(pub Vec<Part>);

impl Selection {
    pub fn new(snapshot: &Snapshot, predicate: &Predicate) -> Self {
        Self::bind(snapshot, |segment| bind(predicate, snapshot.facts(segment), None))
    }

    /// The rows that these approximations of each segment show to match or, if `widen`, do not rule out.
    pub fn rounded(
        snapshot: &Snapshot,
        predicate: &Predicate,
        approximations: &[Vec<Approximation>],
        widen: bool,
    ) -> Self {
        Self::bind(snapshot, |segment| {
            bind(predicate, snapshot.facts(segment), Some(Rounding { widen, approximations: &approximations[segment] }))
        })
    }

    fn bind(snapshot: &Snapshot, steps: impl Fn(usize) -> Option<Vec<Step>>) -> Self {
        let parts = snapshot.segments.iter().enumerate().filter_map(|(segment, stored)| {
            Some(Part { segment, steps: steps(segment)?.into(), rows: 0..stored.data.rows })
        });
        Self(parts.collect())
    }

    /// The same rows under a stricter predicate.
    pub fn rebound(&self, snapshot: &Snapshot, predicate: &Predicate) -> Self {
        let rebind = |part: &Part| {
            Some(Part { steps: bind(predicate, snapshot.facts(part.segment), None)?.into(), ..part.clone() })
        };
        Self(self.0.iter().filter_map(rebind).collect())
    }

    pub fn rows(&self) -> usize {
        self.rows_in(|_| true)
    }

    fn rows_in(&self, counts: impl Fn(&Part) -> bool) -> usize {
        self.0.iter().filter(|part| counts(part)).map(|part| part.rows.len()).sum()
    }

    /// An estimate of its matching rows, raised to allow for skew, which makes estimates far too low.
    pub fn allowing_for_skew(&self, estimate: usize) -> usize {
        estimate.max(self.rows() / 32)
    }

    /// The rows that a device could help to aggregate.
    pub fn rows_to_aggregate(&self) -> usize {
        self.rows_in(|part| !part.is_for_cpu())
    }

    /// Those of them that segment bounds leave open.
    pub fn rows_to_test(&self) -> usize {
        self.rows_in(|part| !part.steps.is_empty() && !part.is_for_cpu())
    }

    /// Cuts off about the first `rows` rows.
    pub fn take(&mut self, mut rows: usize) -> Self {
        let mut head = Vec::new();
        for part in &mut self.0 {
            if rows == 0 {
                break;
            }
            head.push(part.take(rows.min(part.rows.len())));
            rows = rows.saturating_sub(head[head.len() - 1].rows.len());
        }
        self.0.drain(..self.0.iter().take_while(|part| part.rows.is_empty()).count());
        Self(head)
    }

    /// At most this many lines, evenly spread.
    pub fn sample(&self, lines: usize) -> Self {
        Self(self.split(lines).iter_mut().flat_map(|stretch| stretch.take(LINE_ROWS).0).collect())
    }

    /// Cuts the selection into at most `count` of about equal size.
    pub fn split(&self, count: usize) -> Vec<Self> {
        let size = self.rows().div_ceil(count.max(1)).max(PART_ROWS);
        let mut rest = self.clone();
        let mut selections = vec![rest.take(size)];
        while !rest.0.is_empty() {
            selections.push(rest.take(size));
        }
        selections
    }
}
