//! Which files a table has at the moment.

use std::collections::HashSet;
use std::ffi::OsString;
use std::time::SystemTime;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::datasource::listing::helpers::pruned_partition_list;
use datafusion::datasource::listing::{ListingTable, PartitionedFile};
use datafusion::execution::cache::TableScopedPath;
use datafusion::object_store::path::Path;
use futures::TryStreamExt;
use parking_lot::Mutex;
use walkdir::Metadata;
use walkdir::cursor::Cursor;

pub(crate) struct Listing {
    pub table: ListingTable,
    /// On a worker, the only files that count.
    pub(in crate::plan) share: Mutex<Option<HashSet<Path>>>,
    /// Two listings at once could leave the older in DataFusion's cache.
    last: tokio::sync::Mutex<Option<Listed>>,
}

/// Local files, and the state of their folders before they were listed.
struct Listed {
    state: LocalState,
    files: Vec<PartitionedFile>,
}

/// All that a local listing depends on. Reading it takes a fraction of the time that listing does.
#[derive(PartialEq)]
struct LocalState {
    /// Each file and folder, with its size and times.
    entries: Vec<(OsString, u64, SystemTime, ChangeTime)>,
    ignores_subfolders: bool,
}

impl Listing {
    pub fn new(table: &ListingTable, share: Option<Vec<Path>>) -> Self {
        Self { table: table.clone(), share: Mutex::new(share.map(HashSet::from_iter)), last: Default::default() }
    }

    /// By path.
    pub async fn files(&self, session: &dyn Session) -> Result<Vec<PartitionedFile>> {
        let mut last = self.last.lock().await;
        self.forget_cached(session);
        let state = self.local_state(session);
        let mut files = match last.as_ref().filter(|last| Some(&last.state) == state.as_ref()) {
            Some(last) => last.files.clone(),
            None => {
                let files = self.list(session).await?;
                // A file that came in between might be gone again before the next look.
                let covers_files = |state: &LocalState| {
                    let seen: HashSet<_> = state.entries.iter().map(|(path, ..)| path).collect();
                    !files.is_empty()
                        && files.iter().all(|file| seen.contains(&local_path(file.path()).into_os_string()))
                };
                *last = state.filter(covers_files).map(|state| Listed { state, files: files.clone() });
                files
            }
        };
        self.share.lock().iter().for_each(|share| files.retain(|file| share.contains(file.path())));
        Ok(files)
    }

    fn is_local(&self) -> bool {
        self.table.table_paths().iter().all(|location| location.scheme() == "file")
    }

    async fn list(&self, session: &dyn Session) -> Result<Vec<PartitionedFile>> {
        let (options, mut files) = (self.table.options(), Vec::new());
        for location in self.table.table_paths() {
            let store = session.runtime_env().object_store(location)?;
            let (extension, partitions) = (&options.file_extension, &options.table_partition_cols);
            let listed = pruned_partition_list(session, &*store, location, &[], extension, partitions).await?;
            files.extend(listed.try_collect::<Vec<_>>().await?);
        }
        for file in files.iter_mut().filter(|_| self.is_local()) {
            let metadata = walkdir::metadata(&local_path(file.path())).ok();
            file.object_meta.version = metadata.as_ref().and_then(change_time).map(|time| format!("{time:?}"));
        }
        files.sort_by(|a, b| a.path().cmp(b.path()));
        files.dedup_by(|a, b| a.path() == b.path());
        Ok(files)
    }

    /// `None` for a remote store, and where anything cannot be read; the listing then names the cause.
    fn local_state(&self, session: &dyn Session) -> Option<LocalState> {
        let roots = self.is_local().then(|| self.table.table_paths())?.iter().map(|url| local_path(url.prefix()));
        let mut entries = Vec::new();
        for root in roots {
            let mut cursor = Cursor::builder().follow_links(true).build(root);
            while let Some(found) = cursor.next() {
                let found = found.ok()?;
                let entry = found.dir_entry();
                // Asking the open folder spares the system a walk down the whole path.
                let metadata = match found.parent() {
                    Some(folder) => folder.metadata(entry.file_name()).ok()?,
                    None => walkdir::metadata(entry.path()).ok()?,
                };
                entries.push((entry.path().into(), metadata.len(), metadata.modified().ok()?, change_time(&metadata)?));
            }
        }
        let ignores_subfolders = session.config_options().execution.listing_table_ignore_subdirectory;
        Some(LocalState { entries, ignores_subfolders })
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

#[cfg(unix)]
type ChangeTime = (i64, i64);
#[cfg(not(unix))]
type ChangeTime = SystemTime;

/// When a local file last changed. Unlike its modification time, no tool can set this back.
fn change_time(metadata: &Metadata) -> Option<ChangeTime> {
    #[cfg(unix)]
    use walkdir::os::unix::MetadataExt;
    #[cfg(unix)]
    return Some((metadata.ctime(), metadata.ctime_nsec()));
    #[cfg(not(unix))]
    metadata.created().ok()
}
