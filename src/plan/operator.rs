//! What all our operators have in common.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::BaselineMetrics;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties, execute_stream};
use futures::future::{BoxFuture, Shared};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::table::Execution;

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Work that all of an operator's partitions wait for.
pub(crate) type SharedWork<T> = Shared<BoxFuture<'static, Result<T, Arc<DataFusionError>>>>;

/// Fewer rows than this are not worth a partition of their own.
pub(super) const PARTITION_ROWS: usize = 1 << 16;

pub(crate) fn partitions_for(rows: usize, threads: usize) -> usize {
    (rows / PARTITION_ROWS).clamp(1, threads.max(1))
}

/// What counts of an operator's `rows` towards `bwd.min_device_rows`. Its partitions queue for a device, while on the
/// CPU they run side by side.
pub(super) fn rows_for_device(rows: usize, properties: &PlanProperties) -> usize {
    rows.div_ceil(properties.partitioning.partition_count())
}

pub(crate) fn estimated_bytes(schema: &Schema, rows: usize) -> Precision<usize> {
    let row: usize = schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(24)).sum();
    Precision::Inexact(rows * row)
}

pub(crate) fn statistics(plan: &Plan) -> Option<Arc<Statistics>> {
    StatisticsContext::new().compute(&**plan, &StatisticsArgs::new()).ok()
}

pub(crate) fn properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let properties = PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(partitions),
        EmissionType::Incremental,
        Boundedness::Bounded,
    );
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// One of the `count` partitions of an operator that only makes the `plan` for its work when it runs.
pub(crate) fn partition_of(
    plan: Plan,
    partition: usize,
    count: usize,
    schema: SchemaRef,
    context: Arc<TaskContext>,
) -> Result<Batches> {
    let own = (partition..plan.output_partitioning().partition_count()).step_by(count);
    let streams: Vec<_> = match count {
        1 => vec![execute_stream(plan, context)?],
        _ => own.map(|partition| plan.execute(partition, Arc::clone(&context))).collect::<Result<_>>()?,
    };
    let batches = stream::select_all(streams).map(move |batch| {
        // The plan's columns may have other names, or be nullable.
        let (_, columns, rows) = batch?.into_parts();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &options)?)
    });
    Ok(batches.boxed())
}

/// Counts an operator's output in its metrics, and lets other tasks run between batches.
pub(super) fn counted(
    execution: &Execution,
    schema: SchemaRef,
    batches: Batches,
    partition: usize,
) -> SendableRecordBatchStream {
    let metrics = BaselineMetrics::new(&execution.metrics.set, partition);
    let batches = batches.inspect_ok(move |batch| {
        metrics.record_output(batch.num_rows());
        metrics.output_batches().add(1);
    });
    make_cooperative(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
}

/// The methods of an `ExecutionPlan` that has no input.
macro_rules! leaf_methods {
    () => {
        fn properties(&self) -> &std::sync::Arc<datafusion::physical_plan::PlanProperties> {
            &self.properties
        }

        fn children(&self) -> Vec<&std::sync::Arc<dyn ExecutionPlan>> {
            Vec::new()
        }

        fn with_new_children(
            self: std::sync::Arc<Self>,
            _: Vec<std::sync::Arc<dyn ExecutionPlan>>,
        ) -> Result<std::sync::Arc<dyn ExecutionPlan>> {
            Ok(self)
        }
    };
    (no expressions) => {
        leaf_methods!();

        fn apply_expressions(
            &self,
            _: &mut dyn FnMut(
                &std::sync::Arc<dyn datafusion::physical_expr::PhysicalExpr>,
            ) -> Result<datafusion::common::tree_node::TreeNodeRecursion>,
        ) -> Result<datafusion::common::tree_node::TreeNodeRecursion> {
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        }
    };
}
pub(crate) use leaf_methods;

/// Implements `Debug` by the type's name, for DataFusion's traits that ask for it.
macro_rules! debug_by_name {
    ($type:ty) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(stringify!($type))
            }
        }
    };
}
pub(crate) use debug_by_name;
