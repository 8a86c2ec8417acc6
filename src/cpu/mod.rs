//! The executor on the host: evaluate, refine, gather and aggregate, with SIMD.

mod aggregate;
mod divide;
mod evaluate;
mod extremes;
mod folds;
mod gather;
mod lanes;
mod nodes;
mod popcount;
mod refine;
mod rows;
mod sketch;
mod values;

pub(crate) use aggregate::Aggregator;
pub(crate) use divide::divide;
pub(crate) use evaluate::evaluate;
pub(crate) use extremes::{Order, best_codes};
pub(crate) use gather::{decode_masked, gather, gather_residuals, rescale};
pub(crate) use refine::{MANY_TIES, Records};
pub(crate) use rows::{Mask, Rows, TILE_ROWS, runs_of};
pub(crate) use sketch::{sample, sketch_planes};

use crate::column::Segment;
use crate::program::ColumnFacts;

/// A segment, and how its codes map to the ranks of the snapshot that a query reads.
#[derive(Clone, Copy)]
pub(crate) struct SegmentView<'a> {
    pub data: &'a Segment,
    pub facts: &'a [ColumnFacts],
}
