//! The fused filter and aggregate operator.

use std::fmt::Formatter;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

use super::dynamic::{DynamicFilters, hinted};
use super::explain::{Facts, sql};
use super::filter::Filter;
use super::operator::{Batches, Plan, counted, debug_by_name, leaf_methods, properties};
use super::scan::BwdScanExec;
use super::translate::{AggregateCall, Centres, Expression, Function, Grouped, Scope, Translated, refuse};
use crate::cpu::Order;
use crate::program::{Aggregation, Predicate, Totals};
use crate::table::{Selection, Use, on_pool, on_pool_unless};

/// A sample may spare a variance its second pass, where it is small beside the rows and likely to meet every group.
const SAMPLED_LINES: usize = 32;
const MIN_SAMPLED_ROWS: usize = 1 << 21;
const MAX_SAMPLED_GROUPS: usize = 1 << 10;

/// The keys and aggregates of a query, over the table's columns and those of any that are joined.
#[derive(Clone)]
pub(super) struct Grouping {
    pub keys: Arc<[Expression]>,
    pub calls: Arc<[AggregateCall]>,
}

impl Grouping {
    /// The aggregates of `stock`, by `keys`. `resolve` puts their expressions in terms of the table.
    pub fn new(
        keys: Arc<[Expression]>,
        stock: &AggregateExec,
        is_partial: bool,
        resolve: impl Fn(&Expression) -> Translated<Expression>,
    ) -> Translated<Self> {
        let is_grouped = !stock.group_expr().is_true_no_grouping();
        let calls = stock.aggr_expr().iter().zip(stock.filter_expr()).map(|(stock, filter)| {
            Ok(AggregateCall {
                stock: Arc::clone(stock),
                arguments: stock.expressions().iter().map(&resolve).collect::<Translated<_>>()?,
                filter: filter.as_ref().map(&resolve).transpose()?,
                is_partial,
                is_grouped,
            })
        });
        Ok(Self { keys, calls: calls.collect::<Translated<_>>()? })
    }

    /// `rows` is about how many rows are aggregated.
    pub fn translate(&self, scope: Scope, rows: usize) -> Translated<Grouped> {
        Grouped::new(scope, &self.keys, &self.calls, rows)
    }

    /// `dynamic` and what `offered` says of the keys, for an operator that makes `schema` of `rows`.
    pub fn taking(
        &self,
        dynamic: &DynamicFilters,
        offered: &ChildPushdownResult,
        rows: &Arc<Filter>,
        schema: &Schema,
    ) -> Option<DynamicFilters> {
        let scope = Scope::of(&rows.execution.snapshot);
        dynamic.taking(offered, rows, schema, self.keys.iter().map(|key| scope.coded_column(key)))
    }

    pub fn explain(&self, facts: &mut Facts) {
        facts.list("keys", self.keys.iter().map(sql));
        facts.list("aggregates", self.calls.iter().map(|call| call.stock.name()));
    }
}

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
    grouping: Grouping,
    pub dynamic: DynamicFilters,
    /// Where all aggregates are MIN or MAX of a column, without keys: the orders whose first rows they are.
    extremes: Option<Vec<Order>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdAggregateExec);

impl BwdAggregateExec {
    /// `schema` has the keys and then the aggregates.
    pub fn new(
        filter: Arc<Filter>,
        grouped: Grouped,
        grouping: Grouping,
        dynamic: DynamicFilters,
        schema: SchemaRef,
    ) -> Self {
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
        let extremes = grouping.calls.iter().map(order).collect::<Option<_>>().filter(|_| grouping.keys.is_empty());
        Self { filter, grouped: Arc::new(grouped), grouping, dynamic, extremes, properties: properties(schema, 1) }
    }

    /// The same for all rows of `scan`, which has no leftover filters.
    pub fn of_scan(scan: &BwdScanExec, grouping: Grouping, schema: SchemaRef) -> Translated<Self> {
        let filter = &scan.filter;
        let grouped = grouping.translate(Scope::of(&filter.execution.snapshot), filter.expected_rows())?;
        if filter.execution.would_idle(&grouped.programs[0], filter.selection.rows()) {
            return refuse("it has too many groups for its rows to keep the cores busy");
        }
        Ok(Self::new(Arc::clone(filter), grouped, grouping, DynamicFilters::default(), schema))
    }

    /// The rows to aggregate. For extremes, thresholds leave only candidates.
    async fn selection(&self) -> Result<Selection> {
        let Filter { execution, predicate, selection, .. } = &*self.filter;
        if self.dynamic.are_in_use() {
            return Ok(self.filter.narrowed(self.dynamic.demands().predicate));
        }
        let mut candidates = Vec::new();
        for &order in self.extremes.iter().flatten() {
            let threshold = execution.threshold(predicate, selection, order, 1).await?;
            candidates.push(threshold.map_or(Predicate::TRUE, |threshold| threshold.reached()));
        }
        Ok(if candidates.is_empty() { selection.clone() } else { self.filter.narrowed(Predicate::any(candidates)) })
    }

    async fn totals(&self, selection: &Selection, program: &Arc<Aggregation>) -> Result<Totals> {
        let Filter { execution, selection: whole, .. } = &*self.filter;
        program.columns().for_each(|column| {
            execution.table.note_use(column, if self.extremes.is_some() { Use::Filtered } else { Use::Computed })
        });
        match program.only_counts() {
            true => execution.count(selection, whole.rows_to_test()).await.map(Totals::of_count),
            false => execution.aggregate(selection, whole.rows_to_aggregate(), program, Arc::default()).await,
        }
    }

    /// The main program's totals, and the centres that they are from.
    async fn main_totals(&self, selection: &Selection) -> Result<(Totals, Centres)> {
        let (grouped, mut centres) = (Arc::clone(&self.grouped), Centres::default());
        let program = &self.grouped.programs[0];
        if !grouped.may_need_centres() {
            return Ok((self.totals(selection, program).await?, centres));
        }
        if selection.rows() >= MIN_SAMPLED_ROWS && program.groups <= MAX_SAMPLED_GROUPS {
            let sample = self.totals(&selection.sample(SAMPLED_LINES), program).await?;
            centres = grouped.recentre(&centres, &sample).unwrap_or(centres);
        }
        let totals = self.totals(selection, &grouped.centred(&centres)).await?;
        let check = move || Ok((grouped.recentre(&centres, &totals), (totals, centres)));
        match on_pool_unless(program.cells() <= Totals::JOB_CELLS, check).await? {
            (Some(means), _) => Ok((self.totals(selection, &self.grouped.centred(&means)).await?, means)),
            (None, first_pass) => Ok(first_pass),
        }
    }

    async fn run(self, batch_size: usize) -> Result<Batches> {
        let (execution, selection) = (&self.filter.execution, self.selection().await?);
        let (main, centres) = self.main_totals(&selection).await?;
        let mut totals = vec![main];
        for program in &self.grouped.programs[1..] {
            totals.push(self.totals(&selection, program).await?);
        }
        let (count, threads) = (self.grouped.programs[0].groups, execution.options.threads.max(1));
        let size = (count / (4 * threads)).clamp(Totals::JOB_CELLS, 8 * Totals::JOB_CELLS);
        let job = move |start: usize| {
            let batch = |groups: &[usize]| -> Result<_> {
                let columns = self.grouped.columns(&self.filter.execution.snapshot, (&totals, &centres), groups)?;
                let options = RecordBatchOptions::new().with_row_count(Some(groups.len()));
                Ok(RecordBatch::try_new_with_options(self.schema(), columns, &options)?)
            };
            let groups = self.grouped.groups(&totals, start..count.min(start + size));
            stream::iter(Vec::from_iter(groups.chunks(batch_size).map(batch)))
        };
        if count <= size {
            return Ok(job(0).boxed());
        }
        let job = Arc::new(job);
        let jobs = stream::iter((0..count).step_by(size)).map(move |start| {
            let job = Arc::clone(&job);
            on_pool(move || Ok(job(start)))
        });
        Ok(jobs.buffered(threads).try_flatten().boxed())
    }
}

impl DisplayAs for BwdAggregateExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        self.grouping.explain(&mut facts);
        self.dynamic.explain(&mut facts);
        self.filter.explain(&mut facts);
        let (counts, filter) = (self.grouped.programs.iter().all(|program| program.only_counts()), &self.filter);
        facts.place(
            &filter.execution,
            if counts { filter.rows_to_test() } else { filter.selection.rows_to_aggregate() },
        );
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdAggregateExec {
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
    ) -> Result<FilterPushdownPropagation<Plan>> {
        let dynamic = self.grouping.taking(&self.dynamic, &offered, &self.filter, &self.schema());
        Ok(hinted(dynamic.map(|dynamic| Arc::new(Self { dynamic, ..self.clone() }) as _), offered))
    }

    fn name(&self) -> &str {
        "BwdAggregateExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let this = Self { filter: self.filter.settled()?, ..self.clone() };
        this.filter.begin()?;
        let batches = stream::once(this.run(context.session_config().batch_size())).try_flatten();
        Ok(counted(&self.filter.execution, self.schema(), batches.boxed(), partition))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.filter.execution.metrics.set.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let rows = match self.grouping.keys.len() {
            0 => Precision::Exact(1),
            _ => Precision::Inexact(self.grouped.programs[0].groups.min(self.filter.estimate())),
        };
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
