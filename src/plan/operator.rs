//! What all our operators have in common.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{DataFusionError, Statistics};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::{ExecutionPlan, Partitioning, PlanProperties};
use futures::future::{BoxFuture, Shared};

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

/// Work that all of an operator's partitions wait for.
pub(crate) type SharedWork<T> = Shared<BoxFuture<'static, Result<T, Arc<DataFusionError>>>>;

/// Fewer rows than this are not worth a partition of their own.
pub(super) const PARTITION_ROWS: usize = 1 << 16;

pub(crate) fn partitions_for(rows: usize, threads: usize) -> usize {
    (rows / PARTITION_ROWS).clamp(1, threads.max(1))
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
