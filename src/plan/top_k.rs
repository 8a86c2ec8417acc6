//! The operator under `ORDER BY … LIMIT`.

use std::fmt::Formatter;
use std::sync::Arc;

use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, future, stream};
use tokio::sync::OnceCell;

use super::explain::Facts;
use super::filter::Filter;
use super::operator::{Batches, debug_by_name, leaf_methods, properties, rows_for_device};
use super::scan::{BwdScanExec, partition_count};
use super::stream::Output;
use crate::column::SEGMENT_ROWS;
use crate::cpu::Order;
use crate::program::Predicate;
use crate::table::{Selection, Use};

/// For a larger `k`, finding a threshold saves too little.
pub(super) const MAX_K: usize = 1 << 16;

/// Candidates, and how many of them are enough if not all are needed.
type Candidates = (Selection, Option<usize>);

/// Yields a few rows among which are the first `k` in some order. Stock's sort above it picks
/// those, so ties, NULLs and further keys are its own.
///
/// ```text
/// k-th best of a sample -> threshold -> scan with one more range test -> candidates
/// ```
#[derive(Clone)]
pub(super) struct BwdTopKExec {
    filter: Arc<Filter>,
    output: Arc<Output>,
    /// The leading sort keys that are plain columns.
    orders: Vec<Order>,
    /// Whether those are all of them, so that rows tied on them are interchangeable.
    all_keys: bool,
    k: usize,
    candidates: Arc<OnceCell<Vec<Candidates>>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdTopKExec);

impl BwdTopKExec {
    pub fn new(scan: &BwdScanExec, orders: Vec<Order>, all_keys: bool, k: usize) -> Self {
        let (execution, rows) = (&scan.filter.execution, scan.filter.selection.rows());
        let partitions = match execution.devices(rows) {
            // Any number of rows may tie.
            _ if !all_keys => partition_count(&scan.filter, &scan.output, None),
            Ok(_) => 1,
            Err(_) => (rows / SEGMENT_ROWS).clamp(1, execution.options.threads.max(1)),
        };
        let (filter, output) = (Arc::clone(&scan.filter), Arc::clone(&scan.output));
        Self {
            filter,
            output,
            orders,
            all_keys,
            k,
            candidates: Arc::default(),
            properties: properties(scan.schema(), partitions),
        }
    }

    fn tested_rows(&self) -> usize {
        rows_for_device(self.filter.selection.rows(), &self.properties)
    }

    async fn find_candidates(&self) -> Result<Vec<Candidates>> {
        let execution = &self.filter.execution;
        let select = |predicate: &Predicate| Selection::new(&execution.snapshot, predicate);
        // The matching rows that tie with each threshold so far.
        let (mut tied, mut selection) = (self.filter.predicate.clone(), self.filter.selection.clone());
        let mut found = Vec::new();
        for &order in &self.orders {
            execution.table.note_use(order.column, Use::Filtered);
            let threshold = match execution.threshold(&tied, &selection, order, self.k).await? {
                Some(threshold) if threshold.crowded => threshold,
                threshold => {
                    let reached = threshold.map(|threshold| select(&tied.and(threshold.reached())));
                    found.push((reached.unwrap_or(selection), None));
                    return Ok(found);
                }
            };
            // The many rows level with the threshold are thinned out by the next key.
            found.push((select(&tied.clone().and(threshold.beyond)), None));
            tied = tied.and(threshold.level);
            selection = select(&tied);
        }
        found.push((selection, self.all_keys.then_some(self.k)));
        Ok(found)
    }

    async fn run(self, partition: usize, context: Arc<TaskContext>) -> Result<Batches> {
        let candidates = self.candidates.get_or_try_init(|| self.find_candidates()).await?.clone();
        let (count, whole) = (self.properties.partitioning.partition_count(), self.tested_rows());
        let batches = stream::iter(candidates).flat_map(move |(selection, enough)| {
            let selection = selection.split(count).into_iter().nth(partition).unwrap_or_default();
            let mut missing = enough.unwrap_or(usize::MAX);
            self.output
                .batches(&selection, Arc::default(), whole, enough.is_none() && self.all_keys, &context)
                .try_take_while(move |batch| {
                    let wanted = missing > 0;
                    missing = missing.saturating_sub(batch.num_rows());
                    future::ready(Ok(wanted))
                })
        });
        Ok(batches.boxed())
    }
}

impl DisplayAs for BwdTopKExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let (mut facts, schema) = (Facts::default(), &self.filter.execution.snapshot.format.schema);
        facts.add("k", self.k);
        facts.list(
            "order",
            self.orders.iter().map(|order| {
                format!("{} {}", schema.field(order.column).name(), if order.descending { "DESC" } else { "ASC" })
            }),
        );
        facts.list("projection", self.output.schema.fields().iter().map(|field| field.name()));
        self.filter.explain(&mut facts);
        facts.place(&self.filter.execution, self.tested_rows());
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdTopKExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdTopKExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        self.filter.begin()?;
        let batches = stream::once(self.clone().run(partition, Arc::clone(&context))).try_flatten();
        Ok(self.output.stream(batches.boxed(), None, true, partition, &context))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.filter.execution.metrics.set.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema())
                .with_num_rows(Precision::Inexact(self.k.min(self.filter.estimate()))),
        ))
    }
}
