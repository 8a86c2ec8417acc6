//! The scan operator.

use std::fmt::Formatter;
use std::sync::{Arc, OnceLock};

use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{ColumnStatistics, DataFusionError, Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, stream};

use super::dynamic::{Demands, DynamicFilters, hinted};
use super::explain::Facts;
use super::filter::Filter;
use super::operator::{
    Batches, PARTITION_ROWS, debug_by_name, estimated_bytes, leaf_methods, partitions_for, properties, rows_for_device,
};
use super::row_groups;
use super::stream::Output;
use super::translate::{Expression, Refusal};
use crate::column::Layout;
use crate::table::{PART_ROWS, Selection, Snapshot};

/// Rows that are decoded whole, before a sort has any filter to offer.
const FIRST_STRETCH_ROWS: usize = 1024;

/// Selects rows on codes, and decodes the columns of those alone.
///
/// ```text
/// segment bounds -> approximate (device, or CPU) -> refine -> leftover filters -> gather -> limit
/// ```
#[derive(Clone)]
pub(super) struct BwdScanExec {
    pub filter: Arc<Filter>,
    pub output: Arc<Output>,
    pub limit: Option<usize>,
    /// Why the aggregate above it is stock's.
    pub stock_aggregate: OnceLock<Refusal>,
    pub dynamic: DynamicFilters,
    partitions: Arc<OnceLock<Result<Partitions, Arc<DataFusionError>>>>,
    statistics: Arc<OnceLock<Arc<Statistics>>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdScanExec);

/// The filter with the values of its subqueries, and each partition's share of its rows.
type Partitions = (Arc<Filter>, Vec<Selection>);

/// How many partitions it is worth to select and decode in.
pub(super) fn partition_count(filter: &Filter, output: &Output, limit: Option<usize>) -> usize {
    if filter.is_empty() && limit.is_some_and(|limit| limit <= PARTITION_ROWS) {
        return 1;
    }
    let (rows, threads) = (filter.selection.rows(), filter.execution.options.threads);
    // Wide rows are shared out sooner.
    let count =
        partitions_for(rows * output.projection.len().div_ceil(2).max(1), threads.min(rows.div_ceil(PART_ROWS)));
    // Stock's filters take far longer over a row than ours, so each batch that they get is worth a thread.
    let is_slow = !filter.leftovers.is_empty() && !output.fetches() && limit.is_none();
    let batches = if is_slow { filter.estimate_on_codes() as usize / PART_ROWS } else { 0 };
    count.max(batches.min(threads))
}

impl BwdScanExec {
    pub fn new(filter: Filter, output: Arc<Output>, limit: Option<usize>) -> Self {
        Self {
            properties: properties(Arc::clone(&output.schema), partition_count(&filter, &output, limit)),
            filter: Arc::new(filter),
            output,
            limit,
            stock_aggregate: OnceLock::new(),
            dynamic: DynamicFilters::default(),
            partitions: Arc::default(),
            statistics: Arc::default(),
        }
    }

    /// The same rows with other columns of the table.
    pub fn projected(&self, projection: Vec<usize>) -> Result<Self> {
        let output = Arc::new(self.output.projected(&self.filter, projection)?);
        let scan = Self::new(Filter::clone(&self.filter), output, self.limit);
        Ok(Self { stock_aggregate: self.stock_aggregate.clone(), ..scan })
    }

    /// The same in `count` partitions. `None` where that would read more rows, or a file's pages more often.
    pub fn spread(&self, count: usize) -> Option<Self> {
        let properties = properties(Arc::clone(&self.output.schema), count);
        (self.limit.is_none() && !self.output.fetches()).then(|| Self {
            properties,
            partitions: Arc::default(),
            ..self.clone()
        })
    }

    /// The same columns of fewer rows.
    pub fn with_filter(&self, filter: Filter) -> Self {
        Self { dynamic: self.dynamic.clone(), ..Self::new(filter, Arc::clone(&self.output), self.limit) }
    }

    /// This scan with the dynamic filters among those `offered`, if there are any.
    pub fn taking(&self, offered: &ChildPushdownResult) -> Option<Self> {
        let columns = self.output.projection.iter().copied().map(Some);
        let dynamic = self.dynamic.taking(offered, &self.filter, &self.output.schema, columns)?;
        self.limit.is_none().then(|| Self { dynamic, statistics: Arc::default(), ..self.clone() })
    }

    pub fn explain_output(&self, facts: &mut Facts) {
        facts.list("projection", self.output.schema.fields().iter().map(|field| field.name()));
        self.dynamic.explain(facts);
        self.stock_aggregate.get().inspect(|why| facts.add("stock_aggregates", format_args!("({why})")));
    }

    fn tested_rows(&self) -> usize {
        let rows = if self.dynamic.are_in_use() { self.filter.selection.rows() } else { self.filter.rows_to_test() };
        rows_for_device(rows, &self.properties)
    }

    fn has_filters(&self) -> bool {
        !self.filter.is_empty() || !self.dynamic.is_empty()
    }

    /// Reads the dynamic filters when first polled and, while they may change, again before each further stretch of rows.
    fn following_dynamic_filters(self, mut selection: Selection, context: Arc<TaskContext>) -> Batches {
        // A sort's filter improves quickly at first, and then ever more slowly.
        let mut lengths = std::iter::successors(Some(FIRST_STRETCH_ROWS), |rows| rows.checked_mul(4));
        let batches = std::iter::from_fn(move || {
            let rows = lengths.next().filter(|_| !self.dynamic.are_complete()).unwrap_or(usize::MAX);
            let (filter, snapshot) = (&self.filter, &self.filter.execution.snapshot);
            let stretch = if self.output.fetches() {
                row_groups::take(snapshot, &mut selection, rows)
            } else {
                selection.take(rows)
            };
            stretch.0.first()?;
            let Demands { predicate, hints } = self.dynamic.demands();
            let predicate = filter.predicate.clone().and(predicate);
            Some(self.output.batches(
                &stretch.rebound(snapshot, &predicate),
                hints,
                self.tested_rows(),
                false,
                &context,
            ))
        });
        stream::iter(batches).flatten().boxed()
    }

    fn whole_statistics(&self) -> Statistics {
        let snapshot = &self.filter.execution.snapshot;
        let columns = self.output.projection.iter().map(|&column| column_statistics(snapshot, column)).collect();
        let whole = Statistics {
            num_rows: Precision::Exact(snapshot.rows),
            total_byte_size: Precision::Absent,
            column_statistics: columns,
        };
        // Exact figures would let DataFusion answer COUNT without the filter.
        let rows = self.filter.estimate().min(self.limit.unwrap_or(usize::MAX));
        let mut statistics = if !self.has_filters() && rows == snapshot.rows {
            whole
        } else {
            Statistics { num_rows: Precision::Inexact(rows), ..whole.to_inexact() }
        };
        statistics.total_byte_size = estimated_bytes(&self.output.schema, rows);
        statistics
    }
}

/// Bounds are left out: DataFusion carries them through casts that do not keep the order, and its
/// interval arithmetic fails on some.
fn column_statistics(snapshot: &Snapshot, column: usize) -> ColumnStatistics {
    let (summary, format) = (&snapshot.columns[column], &snapshot.format);
    let is_text = Layout::of(format.schema.field(column).data_type()) == Some(Layout::Text);
    let distinct_count = match summary.domain {
        Ok(domain) => Precision::Inexact(
            domain.max_code.saturating_add(1).min((snapshot.rows - summary.null_count) as u64) as usize,
        ),
        Err(_) if is_text && !format.off[column] => Precision::Inexact(snapshot.rows),
        Err(_) => Precision::Absent,
    };
    let null_count = if format.loaded[column] { Precision::Exact(summary.null_count) } else { Precision::Absent };
    ColumnStatistics { null_count, distinct_count, ..ColumnStatistics::new_unknown() }
}

impl DisplayAs for BwdScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        self.explain_output(&mut facts);
        self.filter.explain(&mut facts);
        self.limit.inspect(|limit| facts.add("limit", limit));
        facts.place(&self.filter.execution, self.tested_rows());
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdScanExec {
    leaf_methods!();

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.dynamic.visit(visit)
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        Ok(hinted(self.taking(&offered).map(|scan| Arc::new(scan) as _), offered))
    }

    fn name(&self) -> &str {
        "BwdScanExec"
    }

    /// Its subqueries may have other values in the next run.
    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { partitions: Arc::default(), ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let count = self.properties.partitioning.partition_count();
        if partition >= count {
            return internal_err!("BwdScanExec has no partition {partition}");
        }
        let split = |filter: Arc<Filter>| {
            let selections = match self.output.fetches() {
                true => row_groups::split(&filter.execution.snapshot, &filter.selection, count),
                false => filter.selection.split(count),
            };
            (filter, selections)
        };
        let partitions = self.partitions.get_or_init(|| self.filter.settled().map(split).map_err(Arc::new));
        let (filter, selections) = partitions.as_ref().map_err(DataFusionError::from)?;
        if !Arc::ptr_eq(filter, &self.filter) {
            return Self { filter: Arc::clone(filter), ..self.clone() }.execute(partition, context);
        }
        self.filter.begin()?;
        let mut selection = selections.get(partition).cloned().unwrap_or_default();
        if let Some(limit) = self.limit.filter(|_| self.filter.is_empty()) {
            selection = selection.take(limit);
        }
        let batches = match self.dynamic.are_in_use() {
            false => self.output.batches(&selection, Arc::default(), self.tested_rows(), false, &context),
            true => self.clone().following_dynamic_filters(selection, Arc::clone(&context)),
        };
        // A sort tightens its filter only once it is handed the few rows that pass, so those do not wait for more.
        let join = !self.filter.is_empty() || self.dynamic.any_besides_sorts();
        Ok(self.output.stream(batches, self.limit, join, partition, &context))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.filter.execution.metrics.set.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let whole = self.statistics.get_or_init(|| Arc::new(self.whole_statistics()));
        let count = self.properties.partitioning.partition_count();
        if args.partition().is_none() || count == 1 {
            return Ok(Arc::clone(whole));
        }
        let share = Statistics::clone(whole).to_inexact();
        Ok(Arc::new(Statistics {
            num_rows: share.num_rows.map(|rows| rows / count),
            total_byte_size: share.total_byte_size.map(|bytes| bytes / count),
            ..share
        }))
    }
}
