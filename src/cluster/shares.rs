//! The shares of tables that a worker holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, exec_err, internal_datafusion_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::object_store::path::Path;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion_proto::bytes::{Serializeable, logical_plan_from_bytes, physical_plan_from_bytes};
use parking_lot::Mutex;

use super::locations::Locations;
use super::request::{Action, FileVersion, Request, with_worker};
use super::stage::check_operators;
use crate::plan::{BwdTable, Plan, describe_devices, fuse_on_share};
use crate::table::settle_all;

/// A share is dropped once no coordinator has mentioned it for this long.
pub(super) const LEASE: Duration = Duration::from_secs(300);

struct Loaded {
    table: BwdTable,
    source: Arc<dyn TableProvider>,
    split: String,
    files: Vec<FileVersion>,
}

struct Share {
    holder: u64,
    coordinator: u64,
    mentioned: Instant,
    /// Held from the check of the files until a query has its snapshot.
    loaded: Arc<tokio::sync::Mutex<Option<Loaded>>>,
}

pub(super) struct Shares {
    locations: Locations,
    /// By their tables' definitions.
    held: Mutex<HashMap<Bytes, Share>>,
}

impl Shares {
    pub fn new(locations: Locations) -> Self {
        Self { locations, held: Mutex::default() }
    }

    pub fn drop_forgotten(&self) {
        self.held.lock().retain(|_, share| share.mentioned.elapsed() < LEASE || Arc::strong_count(&share.loaded) > 1);
    }
}

/// A worker's shares, and the session in which a coordinator's requests run.
pub(super) struct Host {
    pub shares: Arc<Shares>,
    pub session: SessionState,
}

fn report(batch: &RecordBatch, request: &Request) -> Result<Plan> {
    let batch = with_worker(batch, Some(&request.worker))?;
    Ok(MemorySourceConfig::try_new_exec(&[vec![batch.clone()]], batch.schema(), None)?)
}

impl Host {
    pub async fn plan(&self, request: &Request) -> Result<Plan> {
        let held = &self.shares.held;
        match request.action() {
            Action::Scan => return self.scan(request).await,
            Action::Columns => {
                let table = self.with_table(request, async |table| Ok(table.clone())).await?;
                settle_all().await;
                return report(&table.describe(&request.name)?, request);
            }
            Action::Devices => return report(&describe_devices(self.session.config_options()).await?, request),
            Action::Keep => {
                held.lock().get_mut(&request.definition).into_iter().for_each(|share| share.mentioned = Instant::now())
            }
            Action::Release => held.lock().retain(|_, share| share.holder != request.holder),
            Action::Nothing => {}
        }
        Ok(Arc::new(EmptyExec::new(Arc::new(Schema::empty()))))
    }

    async fn scan(&self, request: &Request) -> Result<Plan> {
        let context = self.session.task_ctx();
        let filters = request.filters.iter().map(|filter| Expr::from_bytes_with_ctx(filter, &context));
        let filters = filters.collect::<Result<Vec<_>>>()?;
        let projection = request.projection.iter().map(|&column| column as usize).collect();
        let limit = request.limit.map(|limit| limit as usize);
        let scan = self
            .with_table(request, async |table| table.scan_as_loaded(&self.session, projection, &filters, limit).await)
            .await?;
        let Some(above) = &request.above else { return Ok(scan) };
        let attach = |node: Plan| {
            Ok(if node.children().is_empty() { Transformed::yes(Arc::clone(&scan)) } else { Transformed::no(node) })
        };
        let above = physical_plan_from_bytes(above, &context)?;
        check_operators(&above)?;
        fuse_on_share(above.transform_up(attach)?.data, self.session.config_options())
    }

    /// Calls `work` while the share has just the request's files and split.
    async fn with_table<T>(&self, request: &Request, work: impl AsyncFnOnce(&BwdTable) -> Result<T>) -> Result<T> {
        let turn = {
            let (mut held, Request { holder, coordinator, definition, .. }) = (self.shares.held.lock(), request);
            let loaded = held.remove(definition).map_or_default(|share| share.loaded);
            held.insert(
                definition.clone(),
                Share {
                    holder: *holder,
                    coordinator: *coordinator,
                    mentioned: Instant::now(),
                    loaded: Arc::clone(&loaded),
                },
            );
            loaded
        };
        let mut turn = turn.lock().await;
        let table = match self.update(&mut turn, request).await {
            Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
                // Their coordinators may be gone. One that is not makes the worker load them again.
                self.shares.held.lock().retain(|_, share| share.coordinator == request.coordinator);
                self.update(&mut turn, request).await?
            }
            table => table?,
        };
        work(&table).await
    }

    async fn update(&self, turn: &mut Option<Loaded>, request: &Request) -> Result<BwdTable> {
        // How files are read is learnt from the first, so a share that had none starts anew.
        turn.take_if(|loaded| loaded.files.is_empty() && !request.files.is_empty());
        let loaded = match turn {
            Some(loaded) => loaded,
            empty => empty.insert(self.load(request).await?),
        };
        if loaded.files != request.files {
            loaded.table.follow_share(self.allowed_paths(&*loaded.source, &request.files)?, &self.session).await?;
            loaded.files = versions(&loaded.table);
            check_current(&loaded.files, &request.files)?;
        }
        if loaded.split != request.split {
            loaded.table.resplit(&request.split.parse()?, Some(&self.session as &dyn Session)).await?;
            (loaded.split, loaded.files) = (request.split.clone(), versions(&loaded.table));
            check_current(&loaded.files, &request.files)?;
        }
        Ok(loaded.table.clone())
    }

    async fn load(&self, request: &Request) -> Result<Loaded> {
        let LogicalPlan::TableScan(scan) = logical_plan_from_bytes(&request.definition, &self.session.task_ctx())?
        else {
            return exec_err!("a worker holds only tables over files");
        };
        let source = source_as_provider(&scan.source)?;
        let paths = self.allowed_paths(&*source, &request.files)?;
        let table = BwdTable::from_provider(&*source, Some(paths), &request.split.parse()?, &self.session).await?;
        Ok(Loaded { files: versions(&table), table, source, split: request.split.clone() })
    }

    fn allowed_paths(&self, source: &dyn TableProvider, files: &[FileVersion]) -> Result<Vec<Path>> {
        let listing =
            source.downcast_ref::<ListingTable>().ok_or_else(|| internal_datafusion_err!("a table has no files"))?;
        let paths = files.iter().map(|file| Path::parse(&file.path)).collect::<Result<Vec<_>, _>>()?;
        for (index, location) in listing.table_paths().iter().enumerate() {
            // All files are read from the first location's store. A link among them may lead elsewhere.
            let mut paths = [location.prefix()].into_iter().chain(paths.iter().filter(|_| index == 0));
            paths.try_for_each(|path| self.shares.locations.check(&location.object_store(), path))?;
        }
        Ok(paths)
    }
}

fn versions(table: &BwdTable) -> Vec<FileVersion> {
    table.loaded_files().iter().map(FileVersion::from).collect()
}

/// A file may have changed again since the coordinator listed it, but none may be missing or older.
fn check_current(loaded: &[FileVersion], wanted: &[FileVersion]) -> Result<()> {
    let modified: HashMap<_, _> = loaded.iter().map(|file| (&file.path, file.modified)).collect();
    match wanted.iter().find(|file| modified.get(&file.path).is_none_or(|&modified| modified < file.modified)) {
        Some(file) => exec_err!("the file {} is missing here, or older than where the query was planned", file.path),
        None => Ok(()),
    }
}
