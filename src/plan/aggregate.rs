//! The fused filter and aggregate operator.

use std::fmt::Formatter;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

use super::explain::Facts;
use super::filter::Filter;
use super::operator::{debug_by_name, leaf_methods, properties};
use super::stream::{Batches, counted};
use super::translate::{AggregateCall, Function, Grouped, Scope};
use crate::cpu::Order;
use crate::program::{Aggregation, Predicate, Totals};
use crate::table::{Selection, Use, on_pool};

/// Filters, computes and aggregates on codes. Only totals leave a device.
///
/// ```text
/// approximate -+- sure rows ----> aggregate (device) -+-> totals -> values
///              +- undecided rows -> refine, aggregate -+
/// ```
#[derive(Clone)]
pub(super) struct BwdAggregateExec {
    filter: Arc<Filter>,
    grouped: Arc<Grouped>,
    /// Where all aggregates are MIN or MAX of a column, without keys: the orders whose first rows they are.
    extremes: Option<Vec<Order>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdAggregateExec);

/// Whether a program does no more than count the matching rows.
fn only_counts(program: &Aggregation) -> bool {
    program.group.is_none() && program.slots.len() == 1 && program.conditions.is_empty()
}

impl BwdAggregateExec {
    /// `schema` has the keys and then the aggregates.
    pub fn new(filter: Arc<Filter>, grouped: Grouped, calls: &[AggregateCall], schema: SchemaRef) -> Self {
        let scope = Scope::of(&filter.execution.snapshot);
        let order = |call: &AggregateCall| {
            let function = Function::of(call.stock.fun())
                .ok()
                .filter(|function| matches!(function, Function::Min | Function::Max) && call.filter.is_none())?;
            Some(Order {
                column: scope.ordered_column(call.arguments.first()?)?,
                descending: function == Function::Max,
                nulls_first: false,
            })
        };
        let extremes = calls.iter().map(order).collect::<Option<_>>().filter(|_| grouped.key_count() == 0);
        Self { filter, grouped: Arc::new(grouped), extremes, properties: properties(schema, 1) }
    }

    /// The rows to aggregate. For extremes, thresholds leave only candidates.
    async fn selection(&self) -> Result<Selection> {
        let Filter { execution, selection, .. } = &*self.filter;
        let mut candidates = Vec::new();
        for &order in self.extremes.iter().flatten() {
            let threshold = execution.threshold(selection, order, 1).await?;
            candidates.push(threshold.map_or(Predicate::TRUE, |threshold| threshold.reached()));
        }
        Ok(if candidates.is_empty() { selection.clone() } else { self.filter.narrowed(Predicate::any(candidates)) })
    }

    async fn run(self, batch_size: usize) -> Result<Batches> {
        let (execution, selection, mut totals) = (&self.filter.execution, self.selection().await?, Vec::new());
        for program in &self.grouped.programs {
            program.columns().for_each(|column| {
                execution.table.note_use(column, if self.extremes.is_some() { Use::Filtered } else { Use::Computed })
            });
            totals.push(if only_counts(program) {
                Totals::of_count(execution.count(&selection, self.filter.selection.rows_to_test()).await?)
            } else {
                execution.aggregate(&selection, self.filter.selection.rows(), program, Arc::default()).await?
            });
        }
        let groups = self.grouped.groups(&totals);
        let (count, threads) = (groups.len(), execution.options.threads.max(1));
        let batch = Arc::new(move |start: usize| {
            let groups = &groups[start..count.min(start + batch_size)];
            let columns = self.grouped.columns(&self.filter.execution.snapshot, &totals, groups)?;
            Ok(RecordBatch::try_new_with_options(
                self.schema(),
                columns,
                &RecordBatchOptions::new().with_row_count(Some(groups.len())),
            )?)
        });
        let starts = stream::iter((0..count).step_by(batch_size));
        if count <= batch_size {
            return Ok(starts.map(move |start| batch(start)).boxed());
        }
        let batches = starts.map(move |start| {
            let batch = Arc::clone(&batch);
            on_pool(move || batch(start))
        });
        Ok(batches.buffered(threads).boxed())
    }
}

impl DisplayAs for BwdAggregateExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        facts.aggregation(&self.schema(), self.grouped.key_count());
        self.filter.explain(&mut facts);
        let (counts, selection) =
            (self.grouped.programs.iter().all(|program| only_counts(program)), &self.filter.selection);
        facts.place(&self.filter.execution, if counts { selection.rows_to_test() } else { selection.rows() });
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdAggregateExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdAggregateExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.filter.begin()?;
        let batches = stream::once(self.clone().run(context.session_config().batch_size())).try_flatten();
        Ok(counted(&self.filter.execution, self.schema(), batches.boxed(), partition))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.filter.execution.metrics.set.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = match self.grouped.key_count() {
            0 => Precision::Exact(1),
            _ => Precision::Inexact(self.grouped.programs[0].groups.min(self.filter.estimate())),
        };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
