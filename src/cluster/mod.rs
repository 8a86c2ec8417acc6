//! Tables whose files are spread over worker processes. Needs the `cluster` feature.
//!
//! In a session that a [`Cluster`] has configured, `bwd_decompose` hands a table's files out to the
//! [`Worker`]s. Each keeps its *share* decomposed on its own devices. `datafusion-distributed` plans
//! the stages, and carries plans and rows.

mod assignment;
mod channels;
mod codec;
mod coordinator;
mod locations;
mod members;
mod planner;
mod push_down;
mod request;
mod scan;
mod share_exec;
mod shares;
mod stage;
mod table;
mod worker;

pub use channels::Access;
pub use coordinator::Cluster;
pub(crate) use coordinator::Coordinator;
pub(crate) use planner::ClusterPlanner;
pub(crate) use push_down::PushToWorkers;
pub(crate) use request::{with_worker, with_worker_column};
pub(crate) use table::SpreadTable;
pub use worker::Worker;
