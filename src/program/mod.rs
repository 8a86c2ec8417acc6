//! What to compute, as plain data that both executors run.
//!
//! Programs speak of *ranks*: a column's codes under the one encoding that covers the whole table.
//! Binding turns them into the codes of one segment, and relaxing into a replica's approximations.

mod aggregation;
mod approximation;
mod key_collector;
mod key_set;
mod predicate;
mod rank_set;
mod steps;

pub(crate) use aggregation::{Aggregation, Fold, Node, NodeId, Operator, Slot, Totals};
pub(crate) use approximation::{Approximation, Relaxed, Tie};
pub(crate) use key_collector::KeyCollector;
pub(crate) use key_set::{KeySet, Members};
pub(crate) use predicate::{Comparison, Computed, MAX_NESTING, Operand, Predicate};
pub(crate) use rank_set::{Class, RankSet};
pub(crate) use steps::{CodeRange, ColumnFacts, Nulls, Rounding, Step, Test, bind, compare_plane};
