//! Reports of how far a load has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::prelude::SessionConfig;

/// How far the decomposition of a table has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadProgress {
    /// Rows read so far.
    pub rows: usize,
    /// All rows, where the source knows.
    pub total_rows: Option<usize>,
    /// True in the last report of a load, whether or not it succeeded.
    pub finished: bool,
}

/// Add one to a [`SessionConfig`] with `with_extension` to hear of that session's loads.
pub struct LoadObserver(Box<dyn Fn(LoadProgress) + Send + Sync>);

impl LoadObserver {
    /// `report` is called often, from several threads.
    pub fn new(report: impl Fn(LoadProgress) + Send + Sync + 'static) -> Self {
        Self(Box::new(report))
    }
}

/// Counts the rows of one load.
#[derive(Default)]
pub(in crate::plan) struct Tracker {
    observer: Option<Arc<LoadObserver>>,
    rows: AtomicUsize,
    total_rows: Option<usize>,
}

impl Tracker {
    pub fn new(config: &SessionConfig, total_rows: Option<usize>) -> Self {
        Self { observer: config.get_extension(), rows: AtomicUsize::new(0), total_rows }
    }

    pub fn add(&self, rows: usize) {
        self.report(rows, false);
    }

    fn report(&self, added: usize, finished: bool) {
        if let Some(observer) = &self.observer {
            observer.0(LoadProgress {
                rows: self.rows.fetch_add(added, Ordering::Relaxed) + added,
                total_rows: self.total_rows,
                finished,
            });
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.report(0, true);
    }
}
