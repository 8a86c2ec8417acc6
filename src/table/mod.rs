//! Tables as snapshots of segments, their placement on devices, and the sharing of work.

mod aggregate;
mod allotment;
mod batches;
#[cfg(target_os = "linux")]
mod cores;
mod dispatch;
mod execution;
mod keys;
mod loader;
mod pass;
mod placement;
mod pool;
mod rewrite;
mod selection;
mod snapshot;
mod task;
mod threshold;

use std::sync::Arc;

pub(crate) use batches::BatchReader;
use execution::Metrics;
pub(crate) use execution::{Execution, Options};
pub(crate) use keys::{KeyColumn, MAX_KEYS, RankMap};
pub(crate) use loader::Loader;
use parking_lot::RwLock;
pub(crate) use pass::settle_all;
pub(crate) use placement::Use;
pub(crate) use pool::{on_pool, on_pool_unless, spawned};
pub(crate) use rewrite::reload;
use selection::Part;
pub(crate) use selection::{PART_ROWS, Selection};
pub(crate) use snapshot::{Format, Origin, Snapshot, StoredSegment};
pub(crate) use task::{Piece, Task};

/// A decomposed table. Its rows change only by swapping one snapshot for the next.
pub(crate) struct Table {
    current: RwLock<Arc<Snapshot>>,
    placement: placement::Placement,
}

impl Table {
    pub fn new(snapshot: Snapshot) -> Arc<Self> {
        let placement = placement::Placement::new(snapshot.columns.len());
        let table = Arc::new(Self { current: RwLock::new(Arc::new(snapshot)), placement });
        pass::register(&table);
        table
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.current.read())
    }

    /// Callers take turns, so that no change is lost. Replicas follow with the next query.
    pub fn publish(&self, snapshot: impl Into<Arc<Snapshot>>) {
        let snapshot = snapshot.into();
        let previous = std::mem::replace(&mut *self.current.write(), Arc::clone(&snapshot));
        pass::retire(&previous, &snapshot);
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // The replicas go first, so that the memory they free can be handed on.
        let empty = Snapshot::new(Arc::clone(&self.snapshot().format), Vec::new());
        self.publish(empty);
        self.placement.release();
    }
}
