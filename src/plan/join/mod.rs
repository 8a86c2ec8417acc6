//! Joins of a decomposed table with smaller ones, its *dimensions*.
//!
//! Where a join only filters the table or feeds an aggregate, [`BwdJoinExec`] runs it as lookups in
//! the fused pass. Under any other, [`BwdKeysExec`] tells the scan or aggregate which keys can match,
//! and an aggregate above the join may move beneath it.

mod dimension;
mod early;
mod exec;
mod fallback;
mod index;
mod keys;
mod sample;
mod star;

pub(super) use dimension::Dimension;
pub(super) use early::aggregate_before_join;
pub(super) use exec::BwdJoinExec;
pub(super) use keys::BwdKeysExec;
pub(super) use star::Top;
