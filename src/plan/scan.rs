//! The scan operator.

use std::fmt::Formatter;
use std::sync::{Arc, OnceLock};

use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};

use super::explain::Facts;
use super::filter::Filter;
use super::operator::{debug_by_name, leaf_methods, properties};
use super::stream::Output;
use crate::table::{Selection, Snapshot};

/// Fewer rows than this are not worth a partition of their own.
const PARTITION_ROWS: usize = 1 << 16;

/// Selects rows on codes, and decodes the columns of those alone.
///
/// ```text
/// segment bounds -> approximate (device, or CPU) -> refine -> gather -> leftover filters -> limit
/// ```
#[derive(Clone)]
pub(super) struct BwdScanExec {
    pub filter: Arc<Filter>,
    pub output: Arc<Output>,
    pub limit: Option<usize>,
    /// Why the aggregate above it is stock's.
    pub stock_aggregate: OnceLock<String>,
    partitions: Arc<OnceLock<Vec<Selection>>>,
    statistics: Arc<OnceLock<Arc<Statistics>>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdScanExec);

/// How many partitions a scan of `filter` has.
pub(super) fn partition_count(filter: &Filter) -> usize {
    (filter.selection.rows() / PARTITION_ROWS).clamp(1, filter.execution.options.threads.max(1))
}

impl BwdScanExec {
    pub fn new(filter: Filter, output: Output, limit: Option<usize>) -> Self {
        let first_rows_do = filter.is_empty() && limit.is_some_and(|limit| limit <= PARTITION_ROWS);
        Self {
            properties: properties(
                Arc::clone(&output.schema),
                if first_rows_do { 1 } else { partition_count(&filter) },
            ),
            filter: Arc::new(filter),
            output: Arc::new(output),
            limit,
            stock_aggregate: OnceLock::new(),
            partitions: Arc::default(),
            statistics: Arc::default(),
        }
    }

    fn whole_statistics(&self) -> Statistics {
        let snapshot = &self.filter.execution.snapshot;
        let columns = self
            .output
            .projection
            .iter()
            .map(|&column| column_statistics(snapshot, column).unwrap_or_default())
            .collect();
        let whole = Statistics {
            num_rows: Precision::Exact(snapshot.rows),
            total_byte_size: Precision::Absent,
            column_statistics: columns,
        };
        // Exact figures would let DataFusion answer COUNT without the filter.
        let rows = self.filter.estimate().min(self.limit.unwrap_or(usize::MAX));
        let mut statistics = if self.filter.is_empty() && rows == snapshot.rows {
            whole
        } else {
            Statistics { num_rows: Precision::Inexact(rows), ..whole.to_inexact() }
        };
        let row_bytes: usize =
            self.output.schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(24)).sum();
        statistics.total_byte_size = Precision::Inexact(rows * row_bytes);
        statistics
    }
}

/// Bounds are left out: DataFusion carries them through casts that do not keep the order, and its
/// interval arithmetic fails on some.
fn column_statistics(snapshot: &Snapshot, column: usize) -> Option<ColumnStatistics> {
    let (summary, domain) = (&snapshot.columns[column], snapshot.columns[column].domain.ok()?);
    let distinct = domain.max_code.saturating_add(1).min((snapshot.rows - summary.null_count) as u64);
    let statistics = ColumnStatistics::new_unknown().with_null_count(Precision::Exact(summary.null_count));
    Some(statistics.with_distinct_count(Precision::Inexact(distinct as usize)))
}

impl DisplayAs for BwdScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        facts.list("projection", self.output.schema.fields().iter().map(|field| field.name()));
        self.filter.explain(&mut facts);
        self.limit.inspect(|limit| facts.add("limit", limit));
        facts.place(&self.filter.execution, self.filter.selection.rows_to_test());
        self.stock_aggregate.get().inspect(|why| facts.add("stock_aggregates", format_args!("({why})")));
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdScanExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdScanExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let count = self.properties.partitioning.partition_count();
        if partition >= count {
            return internal_err!("BwdScanExec has no partition {partition}");
        }
        self.filter.begin()?;
        let selection = self
            .partitions
            .get_or_init(|| self.filter.selection.split(count))
            .get(partition)
            .cloned()
            .unwrap_or_default();
        let batches = self.output.batches(&selection, self.filter.selection.rows_to_test(), false, &context);
        Ok(self.output.stream(batches, self.limit, !self.filter.is_empty(), partition, &context))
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
