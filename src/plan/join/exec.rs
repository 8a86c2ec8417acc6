//! The operator that joins by lookups.

use std::fmt::Formatter;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::metrics::{MetricBuilder, MetricType, MetricsSet};
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, execute_stream};
use futures::future::join_all;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use super::Dimension;
use super::fallback::stock_plan;
use super::index::Failure;
use super::star::{Star, Top};
use crate::plan::dynamic::{DynamicFilters, hinted};
use crate::plan::explain::Facts;
use crate::plan::input::Input;
use crate::plan::operator::{Plan, SharedWork, debug_by_name, partition_of, properties, rows_for_device, statistics};
use crate::plan::translate::{Expression, Translated};

/// The plan that runs, and the memory of the dimensions' rows or of their indexes.
type Preparing = SharedWork<(Plan, Arc<MemoryReservation>)>;

/// Indexes a table's dimensions, and then scans or aggregates it through them in one pass.
/// Its children make the rows of the dimensions that are no decomposed tables.
/// Where their rows rule that out, as repeated keys do, stock's operators join them after all.
///
/// ```text
/// dimensions -+- key sets, tables of codes -> BwdAggregateExec or BwdScanExec
///             +- rows in memory -> stock's joins over BwdScanExec
/// ```
pub(in crate::plan) struct BwdJoinExec {
    star: Arc<Star>,
    top: Top,
    /// The operators that this stands for. The plans of their dimensions never run; the children do.
    stock: Plan,
    children: Vec<Plan>,
    preparing: OnceLock<Preparing>,
    why_stock: Arc<OnceLock<String>>,
    /// Those of `stock`. Rules ask for them many times.
    statistics: OnceLock<Option<Arc<Statistics>>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdJoinExec);

impl BwdJoinExec {
    /// Stands for `stock`, which makes `top` of `input`.
    pub fn plan(stock: &Plan, input: Input, top: Top) -> Translated<Plan> {
        let partitions = match &top {
            Top::Aggregate(..) => 1,
            Top::Rows(scan) => scan.properties().partitioning.partition_count(),
        };
        let star = Star::new(&input, top.expressions().into_iter());
        star.check(Some(&top))?;
        Ok(Arc::new(Self {
            children: star.dimensions.iter().filter_map(Dimension::plan).cloned().collect(),
            star: Arc::new(star),
            top,
            stock: Arc::clone(stock),
            preparing: OnceLock::new(),
            why_stock: Arc::default(),
            statistics: OnceLock::new(),
            properties: properties(stock.schema(), partitions),
        }))
    }

    fn renewed(&self, top: Top, children: Vec<Plan>) -> Plan {
        let (star, stock, properties) = (Arc::clone(&self.star), Arc::clone(&self.stock), Arc::clone(&self.properties));
        Arc::new(Self {
            star,
            top,
            stock,
            children,
            preparing: OnceLock::new(),
            why_stock: Arc::default(),
            statistics: self.statistics.clone(),
            properties,
        })
    }

    pub fn dynamic(&self) -> &DynamicFilters {
        match &self.top {
            Top::Aggregate(_, dynamic) => dynamic,
            Top::Rows(scan) => &scan.dynamic,
        }
    }

    fn prepare(&self, context: Arc<TaskContext>) -> Preparing {
        let (star, top, stock) = (Arc::clone(&self.star), self.top.clone(), Arc::clone(&self.stock));
        let (children, why_stock) = (self.children.clone(), Arc::clone(&self.why_stock));
        let prepare = async move {
            let memory = MemoryConsumer::new("BwdJoinExec").register(context.memory_pool());
            let rows = join_all(children.into_iter().map(|child| collect(child, &context, &memory))).await;
            let metrics = MetricBuilder::new(&star.filter.execution.metrics.set).with_type(MetricType::Summary);
            let (time, started, index_memory) =
                (metrics.subset_time("index_time", 0), Instant::now(), memory.new_empty());
            let fused = match rows.iter().map(Result::as_deref).collect::<Result<Vec<_>, _>>() {
                Ok(rows) => star.fuse(&top, &rows, stock.schema(), &index_memory).await,
                Err(_) => Err(Failure("a joined input fails, which they may not need".into())),
            };
            time.add_elapsed(started);
            match fused {
                Ok(plan) => Ok((plan, Arc::new(index_memory))),
                Err(Failure(why)) => {
                    why_stock.get_or_init(|| why);
                    Ok((stock_plan(stock, &star, rows, context.session_config().options())?, Arc::new(memory)))
                }
            }
        };
        prepare.map_err(Arc::new).boxed().shared()
    }
}

async fn collect(plan: Plan, context: &Arc<TaskContext>, memory: &MemoryReservation) -> Result<Vec<RecordBatch>> {
    let charge = |batch: Result<RecordBatch>| {
        batch.and_then(|batch| memory.try_grow(get_record_batch_memory_size(&batch)).map(|()| batch))
    };
    execute_stream(plan, Arc::clone(context))?.map(charge).try_collect().await
}

impl DisplayAs for BwdJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let (mut facts, filter) = (Facts::default(), &self.star.filter);
        match &self.top {
            Top::Aggregate(grouping, dynamic) => {
                grouping.explain(&mut facts);
                dynamic.explain(&mut facts);
            }
            Top::Rows(scan) => scan.explain_output(&mut facts),
        }
        self.star.explain(&mut facts);
        facts.place(&filter.execution, rows_for_device(filter.selection.rows(), &self.properties));
        self.why_stock.get().inspect(|why| facts.add("stock_joins", format_args!("({why})")));
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdJoinExec {
    fn name(&self) -> &str {
        "BwdJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.children.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children.len()]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(self.renewed(self.top.clone(), children))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.dynamic().visit(visit)
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Plan>> {
        let top = match &self.top {
            Top::Aggregate(grouping, dynamic) => grouping
                .taking(dynamic, &offered, &self.star.filter, &self.schema())
                .map(|dynamic| Top::Aggregate(grouping.clone(), dynamic)),
            Top::Rows(scan) => scan.taking(&offered).map(Top::Rows),
        };
        Ok(hinted(top.map(|top| self.renewed(top, self.children.clone())), offered))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let preparing = self.preparing.get_or_init(|| self.prepare(Arc::clone(&context))).clone();
        let (count, schema) = (self.properties.partitioning.partition_count(), self.schema());
        let batches = async move {
            let (plan, memory) = preparing.await.map_err(DataFusionError::Shared)?;
            // The closure holds the memory until the stream is dropped.
            partition_of(plan, partition, count, schema, context).map(|batches| batches.inspect(move |_| _ = &memory))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten_stream())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.star.filter.execution.metrics.set.clone_inner())
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        if matches!(&self.top, Top::Aggregate(grouping, _) if grouping.keys.is_empty()) {
            return Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Exact(1))));
        }
        let whole =
            self.statistics.get_or_init(|| statistics(&self.stock)).as_ref().filter(|_| args.partition().is_none());
        Ok(Arc::new(
            whole
                .map_or_else(|| Statistics::new_unknown(&self.schema()), |whole| Statistics::clone(whole).to_inexact()),
        ))
    }
}
