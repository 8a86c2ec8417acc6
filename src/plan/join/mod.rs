//! Joins of a decomposed table with smaller ones, its *dimensions*.
//!
//! Where a join only filters the table or feeds an aggregate, [`BwdJoinExec`] runs it as lookups in
//! the fused pass. Under any other, [`BwdKeysExec`] tells the scan or aggregate which keys can match.

mod dimension;
mod exec;
mod fallback;
mod index;
mod keys;
mod star;

pub(super) use dimension::Dimension;
pub(super) use exec::BwdJoinExec;
pub(super) use keys::BwdKeysExec;
pub(super) use star::Top;
