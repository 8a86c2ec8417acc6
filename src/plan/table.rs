//! The decomposed table that users hold.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Constraints, DFSchema, DFSchemaRef, Result, plan_err};
use datafusion::datasource::MemTable;
use datafusion::datasource::listing::ListingTable;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::object_store::path::Path;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream;
use tokio::sync::Mutex;

use super::describe::describe_columns;
use super::filter::Filter;
use super::operator::debug_by_name;
use super::scan::BwdScanExec;
use super::source::{Files, LateRows, Listing, Tracker, load_stream};
use super::split::Choice;
use super::stream::Output;
use super::{Bits, Settings, Split};
use crate::device::{self, Device};
use crate::table::{Execution, Format, Loader, Snapshot, StoredSegment, Table, reload};

/// A table of bitwise-decomposed columns. Clones share its rows.
///
/// Use it on its own, as below, or register it with a session: it is a [`TableProvider`].
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// use std::sync::Arc;
///
/// use datafusion::arrow::array::{Int32Array, RecordBatch};
/// use datafusion::prelude::{col, lit};
/// use datafusion_bwd::{BwdTable, Settings};
///
/// let batch = RecordBatch::try_from_iter([("speed", Arc::new(Int32Array::from(vec![40, 95, 130])) as _)])?;
/// let table = BwdTable::from_batches(batch.schema(), [batch.clone()], &"speed=4".parse()?, Settings::default()).await?;
///
/// assert_eq!(table.count(col("speed").gt(lit(90))).await?, 2);
/// let fast = table.select(&["speed"], col("speed").gt(lit(100))).await?;
/// assert_eq!(fast[0].num_rows(), 1);
/// assert_eq!(table.to_batches().await?, [batch]);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct BwdTable(pub(super) Arc<Shared>);

debug_by_name!(BwdTable);

pub(super) struct Shared {
    pub table: Arc<Table>,
    pub schema: DFSchemaRef,
    /// `None` for a table in memory.
    pub files: Option<Files>,
    /// Held while the rows change.
    pub writer: Mutex<()>,
    late_rows: Mutex<LateRows>,
    /// For use without a session that has its own.
    pub settings: Settings,
    pub traits: Traits,
}

/// What a table keeps of the one that it replaces, beside its rows.
#[derive(Default)]
pub(super) struct Traits {
    pub constraints: Option<Constraints>,
    pub defaults: HashMap<String, Expr>,
    pub definition: Option<String>,
}

/// Starts the chosen devices, which goes on in the background while the table loads.
/// It never fails, but under `try_join` a load that fails early starts none.
async fn start_devices(settings: &Settings) -> Result<Vec<&'static Device>> {
    let devices = device::matching(&settings.devices).await.unwrap_or_default();
    devices.iter().for_each(|device| device.start());
    Ok(devices)
}

fn turned_off(bits: &[Choice]) -> Vec<bool> {
    bits.iter().map(|choice| choice.bits == Bits::Off).collect()
}

impl BwdTable {
    /// Decomposes `batches` on all cores, and uploads the approximations to the devices of `settings`.
    pub async fn from_batches(
        schema: SchemaRef,
        batches: impl IntoIterator<Item = RecordBatch>,
        split: &Split,
        settings: Settings,
    ) -> Result<Self> {
        let batches: Vec<_> = batches.into_iter().map(Ok).collect();
        Self::from_stream(Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(batches))), split, settings).await
    }

    /// As [`Self::from_batches`], but each batch is dropped soon after it arrives.
    pub async fn from_stream(batches: SendableRecordBatchStream, split: &Split, settings: Settings) -> Result<Self> {
        let bits = split.resolve(&batches.schema())?;
        let format = Format::new(batches.schema(), turned_off(&bits), vec![true; bits.len()], None);
        let tracker = Tracker::default();
        let (devices, segments) = tokio::try_join!(start_devices(&settings), load_stream(&format, batches, &tracker))?;
        let table = Self(Arc::new(Shared::new(Snapshot::assemble(&format, segments).await?, settings)?));
        table.place(None, &bits, &devices).await.map(|()| table)
    }

    /// The decomposed form of an in-memory or file-backed table, which is left as it is.
    /// A `share` limits it to some of its files.
    pub(crate) async fn from_provider(
        source: &dyn TableProvider,
        share: Option<Vec<Path>>,
        split: &Split,
        session: &dyn Session,
    ) -> Result<Self> {
        let (schema, pool) = (source.schema(), Arc::clone(&session.runtime_env().memory_pool));
        let (bits, settings) =
            (split.resolve(&schema)?, Settings::default().in_session(session.config_options()).clone());
        let (mut files, mut late_rows) = (None, LateRows::default());
        let load = async {
            if let Some(listing) = source.downcast_ref::<ListingTable>() {
                let (opened, rows) = Files::open(Listing::new(listing, share), session).await?;
                let loaded = opened.columns_to_load(&bits, session).await?;
                let (snapshot, versions) = opened.load_all(turned_off(&bits), loaded, session, rows).await?;
                *opened.loaded.lock() = Arc::new(versions);
                files = Some(opened);
                return Ok(snapshot);
            }
            let Some(memory) = source.downcast_ref::<MemTable>() else {
                return plan_err!(
                    "it is neither in memory nor backed by files, so its changes cannot be followed; copy it with CREATE TABLE ... AS SELECT"
                );
            };
            late_rows = LateRows::of(memory);
            let (batches, ends) = late_rows.peek().await;
            late_rows.advance(ends);
            let tracker = Tracker::new(session.config(), Some(batches.iter().map(RecordBatch::num_rows).sum()));
            let format = Format::new(Arc::clone(&schema), turned_off(&bits), vec![true; bits.len()], Some(&pool));
            let segments = load_stream(&format, stream::iter(batches.into_iter().map(Ok)), &tracker).await?;
            Snapshot::assemble(&format, segments).await
        };
        let (devices, snapshot) = tokio::try_join!(start_devices(&settings), load)?;
        let defaults = schema
            .fields()
            .iter()
            .filter_map(|field| Some((field.name().clone(), source.get_column_default(field.name())?.clone())));
        let traits = Traits {
            constraints: source.constraints().cloned(),
            defaults: defaults.collect(),
            definition: source.get_table_definition().map(String::from),
        };
        let table = Self(Arc::new(Shared {
            files,
            late_rows: Mutex::new(late_rows),
            traits,
            ..Shared::new(snapshot, settings)?
        }));
        table.place(None, &bits, &devices).await.map(|()| table)
    }

    /// Changes the split. Only turning a column on or off rewrites the host's planes.
    pub async fn set_split(&self, split: &Split) -> Result<()> {
        self.resplit(split, None).await
    }

    pub(crate) async fn resplit(&self, split: &Split, session: Option<&dyn Session>) -> Result<()> {
        let bits = split.resolve(self.0.schema.inner())?;
        let devices = start_devices(
            session.map_or(&self.0.settings, |session| self.0.settings.in_session(session.config_options())),
        )
        .await?;
        let _turn = self.0.writer.lock().await;
        let (current, off) = (self.0.table.snapshot(), turned_off(&bits));
        let loaded = match self.0.files.as_ref().zip(session) {
            Some((files, session)) => files.columns_to_load(&bits, session).await?,
            None => current.format.loaded.clone(),
        };
        match (&self.0.files, session) {
            _ if (&off, &loaded) == (&current.format.off, &current.format.loaded) => {
                self.place(None, &bits, &devices).await
            }
            (Some(files), Some(session)) => {
                let (snapshot, versions) = files.load_all(off, loaded, session, Some(current.rows)).await?;
                self.place(Some(snapshot), &bits, &devices).await?;
                *files.loaded.lock() = Arc::new(versions);
                Ok(())
            }
            (Some(_), None) => {
                plan_err!("turning a column of a file-backed table on or off needs its session: call bwd_decompose")
            }
            (None, _) => {
                let format =
                    Format::new(Arc::clone(&current.format.schema), off, loaded, current.format.pool().as_ref());
                let segments = reload(&current.segments, &current.format, Loader::new(&format, 1)).await?;
                self.place(Some(Snapshot::assemble(&format, segments).await?), &bits, &devices).await
            }
        }
    }

    /// Publishes any new snapshot and the split, unless the split cannot fit.
    async fn place(&self, snapshot: Option<Snapshot>, bits: &[Choice], devices: &[&'static Device]) -> Result<()> {
        let split: Vec<_> =
            bits.iter().map(|choice| if let Bits::Leading(bits) = choice.bits { Some(bits) } else { None }).collect();
        let (table, snapshot) = (&self.0.table, snapshot.map(Arc::new));
        table.check_split(&snapshot.clone().unwrap_or_else(|| table.snapshot()), &split, devices)?;
        snapshot.into_iter().for_each(|snapshot| table.publish(snapshot));
        table.set_split(split, devices).await;
        Ok(())
    }

    /// Takes in what has changed at the source.
    pub(crate) async fn refresh(&self, session: Option<&dyn Session>) -> Result<()> {
        if let Some(session) = session {
            self.0.table.snapshot().format.follow_pool(&session.runtime_env().memory_pool);
        }
        if let (Some(files), Some(session)) = (&self.0.files, session)
            && files.have_changed(session).await?
        {
            let _turn = self.0.writer.lock().await;
            let held = Arc::clone(&files.loaded.lock());
            let (snapshot, versions) =
                files.refresh(&self.0.table.snapshot(), &held, session, Tracker::new(session.config(), None)).await?;
            self.0.table.publish(snapshot);
            *files.loaded.lock() = Arc::new(versions);
        }
        let mut late_rows = self.0.late_rows.lock().await;
        let (batches, ends) = late_rows.peek().await;
        if !batches.is_empty() {
            self.append(stream::iter(batches.into_iter().map(Ok))).await?;
        }
        late_rows.advance(ends);
        Ok(())
    }

    /// Adds all the rows or, on an error, none. Returns how many.
    pub(super) async fn append(&self, batches: impl futures::Stream<Item = Result<RecordBatch>>) -> Result<usize> {
        // The turn is taken only afterwards, since the input may be slow, or may itself need it.
        let format = Arc::clone(&self.0.table.snapshot().format);
        let mut added = load_stream(&format, batches, &Tracker::default()).await?;
        let _turn = self.0.writer.lock().await;
        let current = self.0.table.snapshot();
        if !Arc::ptr_eq(&format, &current.format) {
            added = reload(&added, &format, Loader::new(&current.format, 1)).await?;
        }
        let rows = added.iter().map(|segment| segment.data.rows).sum();
        self.replace_segments(&current.format, [current.segments.clone(), added].concat()).await.map(|()| rows)
    }

    /// The caller holds the writer's turn.
    pub(super) async fn replace_segments(&self, format: &Arc<Format>, segments: Vec<Arc<StoredSegment>>) -> Result<()> {
        self.0.table.publish(Snapshot::merge(format, segments).await?);
        Ok(())
    }

    pub(super) fn plan_scan(
        &self,
        execution: Arc<Execution>,
        projection: Vec<usize>,
        filters: &[Expr],
        limit: Option<usize>,
        props: &ExecutionProps,
    ) -> Result<BwdScanExec> {
        let filter = Filter::new(execution, filters, &self.0.schema, props)?;
        let output = Output::new(&filter, projection, self.0.files.as_ref().map(|files| &files.reader))?;
        Ok(BwdScanExec::new(filter, Arc::new(output), limit))
    }

    /// Whether both are handles of one table.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// What `bwd_columns()` shows of this table, under the given name.
    pub fn describe(&self, name: &str) -> Result<RecordBatch> {
        describe_columns(name, &self.0.table.snapshot())
    }
}

impl Shared {
    fn new(snapshot: Snapshot, settings: Settings) -> Result<Self> {
        Ok(Self {
            schema: Arc::new(DFSchema::try_from(Arc::clone(&snapshot.format.schema))?),
            table: Table::new(snapshot),
            files: None,
            writer: Mutex::default(),
            late_rows: Mutex::default(),
            settings,
            traits: Traits::default(),
        })
    }
}
