//! Apache DataFusion operators over bitwise-decomposed columns.
//!
//! A column's leading bits live on every OpenCL device, which evaluates predicates on them. The CPU
//! refines the few undecided rows from the residual bits, so answers are exactly stock DataFusion's.
//! Without a device, SIMD code on all cores runs the same programs.
//!
//! - [`enable`] adds `bwd_decompose()` and the other SQL names to a session.
//! - [`BwdTable`] decomposes Arrow data and selects from it without SQL.
//! - With the `cluster` feature, the `cluster` module spreads tables over worker processes.

// The tests that need the driver's seam share their helpers with the integration tests.
#[cfg(test)]
extern crate self as datafusion_bwd;

/// The Rust examples in the manual are tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/library.md"))]
struct Manual;

#[cfg(feature = "cluster")]
pub mod cluster;
mod column;
mod cpu;
mod device;
mod plan;
mod program;
mod sql;
mod table;

pub use plan::{Bits, BwdTable, LoadObserver, LoadProgress, Settings, Split, missing_gpu_advice};
pub use sql::enable;
