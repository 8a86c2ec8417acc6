//! Which files a table has at the moment.

use std::collections::HashSet;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::datasource::listing::helpers::pruned_partition_list;
use datafusion::datasource::listing::{ListingTable, PartitionedFile};
use datafusion::execution::cache::TableScopedPath;
use datafusion::object_store::path::Path;
use futures::TryStreamExt;
use parking_lot::Mutex;

pub(crate) struct Listing {
    pub table: ListingTable,
    /// On a worker, the only files that count.
    pub(in crate::plan) share: Mutex<Option<HashSet<Path>>>,
    /// Two listings at once could leave the older in DataFusion's cache.
    turn: tokio::sync::Mutex<()>,
}

impl Listing {
    pub fn new(table: &ListingTable, share: Option<Vec<Path>>) -> Self {
        Self { table: table.clone(), share: Mutex::new(share.map(HashSet::from_iter)), turn: Default::default() }
    }

    /// By path.
    pub async fn files(&self, session: &dyn Session) -> Result<Vec<PartitionedFile>> {
        let _turn = self.turn.lock().await;
        let (options, mut files) = (self.table.options(), Vec::new());
        self.forget_cached(session);
        for location in self.table.table_paths() {
            let store = session.runtime_env().object_store(location)?;
            let (extension, partitions) = (&options.file_extension, &options.table_partition_cols);
            let listed = pruned_partition_list(session, &*store, location, &[], extension, partitions).await?;
            files.extend(listed.try_collect::<Vec<_>>().await?);
        }
        self.share.lock().iter().for_each(|share| files.retain(|file| share.contains(file.path())));
        if self.table.table_paths().iter().all(|location| location.scheme() == "file") {
            files.iter_mut().for_each(|file| file.object_meta.version = change_time(file.path()));
        }
        files.sort_by(|a, b| a.path().cmp(b.path()));
        files.dedup_by(|a, b| a.path() == b.path());
        Ok(files)
    }

    /// Forgets a cached listing, unless it is of a remote store and the user has set how long it may be kept.
    fn forget_cached(&self, session: &dyn Session) {
        let Some(cache) = session.runtime_env().cache_manager.get_list_files_cache() else { return };
        for location in self
            .table
            .table_paths()
            .iter()
            .filter(|location| location.scheme() == "file" || cache.cache_ttl().is_none())
        {
            cache.remove(&TableScopedPath { table: location.get_table_ref().clone(), path: location.prefix().clone() });
        }
    }
}

pub(crate) fn local_path(path: &Path) -> std::path::PathBuf {
    std::path::Path::new("/").join(path.as_ref())
}

/// When a local file last changed. Unlike its modification time, no tool can set this back.
fn change_time(path: &Path) -> Option<String> {
    let metadata = std::fs::metadata(local_path(path)).ok()?;
    #[cfg(unix)]
    let time =
        (std::os::unix::fs::MetadataExt::ctime(&metadata), std::os::unix::fs::MetadataExt::ctime_nsec(&metadata));
    #[cfg(not(unix))]
    let time = metadata.created().ok()?;
    Some(format!("{time:?}"))
}
