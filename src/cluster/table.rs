//! A table whose files are decomposed on the workers.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{SchemaRef, UInt32Type, UInt64Type};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Constraints, Result, Statistics, project_schema};
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion_proto::bytes::{Serializeable, logical_plan_to_bytes};
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::Coordinator;
use super::codec::is_portable;
use super::request::{Action, FileVersion, Request, random_id, with_worker_column};
use super::scan::BwdWorkersExec;
use super::shares::LEASE;
use crate::plan::{Facts, Listing, Plan, Split, columns_schema, debug_by_name, estimated_bytes, push_down};

/// The share of rows that a filter is thought to keep, as in DataFusion.
const SELECTIVITY: f64 = 0.2;

/// Clones share the workers' shares, which are released with the last.
#[derive(Clone)]
pub(crate) struct SpreadTable(Arc<Shared>);

debug_by_name!(SpreadTable);

struct Shared {
    coordinator: Arc<Coordinator>,
    listing: Listing,
    /// Names the table, and no more.
    identity: Request,
    split: Mutex<String>,
    sizes: Mutex<Sizes>,
    _lease: oneshot::Sender<()>,
}

/// What the workers reported last, for DataFusion's choice of joins.
#[derive(Default)]
struct Sizes {
    rows_per_byte: f64,
    widths: Vec<Option<u32>>,
}

fn bytes(files: &[FileVersion]) -> f64 {
    files.iter().map(|file| file.size).sum::<u64>().max(1) as f64
}

/// Tells the workers now and then that the table is in use, and at last that it is not.
async fn hold(coordinator: Arc<Coordinator>, identity: Request, mut dropped: oneshot::Receiver<()>) {
    let mut action = Action::Keep;
    while action == Action::Keep {
        action =
            if tokio::time::timeout(LEASE / 5, &mut dropped).await.is_ok() { Action::Release } else { Action::Keep };
        // A process that is exiting ends here, and so leaves its shares to the next.
        tokio::time::sleep(Duration::from_millis(200)).await;
        let request = Request { action: action.into(), ..identity.clone() };
        // A worker that misses this lets the lease run out, and loads again if need be.
        _ = coordinator.ask(request, with_worker_column(&columns_schema()), coordinator.control.task_ctx()).await;
    }
}

/// The same table, without the options that its session would fill in.
fn self_contained(source: &ListingTable, config: &ConfigOptions) -> Result<ListingTable> {
    let mut options = source.options().clone();
    let Some(csv) = options.format.downcast_ref::<CsvFormat>() else { return Ok(source.clone()) };
    let mut csv = csv.options().clone();
    csv.has_header.get_or_insert(config.catalog.has_header);
    csv.newlines_in_values.get_or_insert(config.catalog.newlines_in_values);
    options.format = Arc::new(CsvFormat::default().with_options(csv));
    let schema = source.schema();
    let in_files: Vec<_> = (0..schema.fields().len() - options.table_partition_cols.len()).collect();
    let table = ListingTableConfig::new_with_multi_paths(source.table_paths().clone());
    ListingTable::try_new(table.with_listing_options(options).with_schema(Arc::new(schema.project(&in_files)?)))
}

impl SpreadTable {
    /// The workers hear of it with [`Self::resplit`].
    pub fn new(
        coordinator: Arc<Coordinator>,
        source: &ListingTable,
        name: &str,
        config: &ConfigOptions,
    ) -> Result<Self> {
        let scan = LogicalPlanBuilder::scan(name, provider_as_source(Arc::new(self_contained(source, config)?)), None)?;
        let identity = Request {
            name: name.into(),
            definition: logical_plan_to_bytes(scan.plan())?,
            holder: random_id(),
            coordinator: coordinator.id,
            ..Request::default()
        };
        let (lease, dropped) = oneshot::channel();
        tokio::spawn(hold(Arc::clone(&coordinator), identity.clone(), dropped));
        let (listing, split, sizes) = (Listing::new(source, None), Mutex::default(), Mutex::default());
        Ok(Self(Arc::new(Shared { coordinator, listing, identity, split, sizes, _lease: lease })))
    }

    async fn request(&self, action: Action, session: &dyn Session) -> Result<Request> {
        let files =
            self.0.listing.files(session).await?.iter().map(|file| FileVersion::from(&file.object_meta)).collect();
        Ok(Request { action: action.into(), files, split: self.0.split.lock().clone(), ..self.0.identity.clone() })
    }

    /// Has every worker decompose its share with `split`.
    pub async fn resplit(&self, split: &Split, session: &dyn Session) -> Result<()> {
        let request = Request { split: split.to_string(), ..self.request(Action::Columns, session).await? };
        self.columns(request, session).await.map(|_| *self.0.split.lock() = split.to_string())
    }

    /// Every worker's rows of `bwd_columns()`.
    pub async fn describe(&self, name: &str, session: &dyn Session) -> Result<RecordBatch> {
        self.columns(Request { name: name.into(), ..self.request(Action::Columns, session).await? }, session).await
    }

    async fn columns(&self, request: Request, session: &dyn Session) -> Result<RecordBatch> {
        let (bytes, count) = (bytes(&request.files), self.schema().fields().len().max(1));
        let report = self.0.coordinator.ask(request, with_worker_column(&columns_schema()), session.task_ctx()).await?;
        let rows: u64 = report["rows"].as_primitive::<UInt64Type>().values().iter().step_by(count).sum();
        let width = |column| report["width"].as_primitive::<UInt32Type>().iter().skip(column).step_by(count).max()?;
        *self.0.sizes.lock() = Sizes { rows_per_byte: rows as f64 / bytes, widths: (0..count).map(width).collect() };
        Ok(report)
    }

    fn statistics(&self, request: &Request, schema: &SchemaRef) -> Statistics {
        let sizes = self.0.sizes.lock();
        let all_rows = sizes.rows_per_byte * bytes(&request.files);
        let rows = (all_rows * if request.filters.is_empty() { 1.0 } else { SELECTIVITY }).ceil() as usize;
        let rows = request.limit.map_or(rows, |limit| rows.min(limit as usize));
        let column = |&column: &u64| {
            let codes =
                sizes.widths.get(column as usize).copied().flatten().map_or(all_rows, |width| f64::from(width).exp2());
            ColumnStatistics::new_unknown().with_distinct_count(Precision::Inexact(codes.min(all_rows) as usize))
        };
        Statistics {
            num_rows: Precision::Inexact(rows),
            total_byte_size: estimated_bytes(schema, rows),
            column_statistics: request.projection.iter().map(column).collect(),
        }
    }
}

#[async_trait]
impl TableProvider for SpreadTable {
    fn schema(&self) -> SchemaRef {
        self.0.listing.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.0.listing.table.constraints()
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.0.listing.table.get_table_definition()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.0.listing.table.get_column_default(column)
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        push_down(filters, is_portable)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let schema = project_schema(&self.schema(), projection)?;
        let columns = projection.cloned().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let request = Request {
            projection: columns.into_iter().map(|column| column as u64).collect(),
            filters: filters.iter().map(Expr::to_bytes).collect::<Result<_>>()?,
            limit: limit.map(|limit| limit as u64),
            ..self.request(Action::Scan, session).await?
        };
        let mut facts = Facts::default();
        facts.add("table", &request.name);
        facts.add("files", request.files.len());
        facts.list("projection", schema.fields().iter().map(|field| field.name()));
        facts.list("filter", filters.iter().map(Expr::human_display));
        limit.inspect(|limit| facts.add("limit", limit));
        let (statistics, threads) = (self.statistics(&request, &schema), session.config().target_partitions());
        Ok(Arc::new(BwdWorkersExec::new(&self.0.coordinator, request, schema, statistics, threads, facts)))
    }

    async fn insert_into(&self, session: &dyn Session, input: Plan, operation: InsertOp) -> Result<Plan> {
        self.0.listing.table.insert_into(session, input, operation).await
    }
}
