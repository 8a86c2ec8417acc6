//! Stock's joins, for dimensions that turn out not to suit lookups.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::ensure_coop::EnsureCooperative;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::projection_pushdown::ProjectionPushdown;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream;

use super::star::Star;
use super::{Dimension, aggregate_before_join};
use crate::plan::operator::Plan;
use crate::plan::{ConfirmDynamicFilters, SpreadScans};

/// An input that fails if it is read. A join with an empty side never reads its other one.
#[derive(Debug)]
struct Failing(SchemaRef, Arc<DataFusionError>);

impl PartitionStream for Failing {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter([Err(DataFusionError::Shared(Arc::clone(&self.1)))]);
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches))
    }
}

/// Makes `stock` ready to run on the rows that have been read of its dimensions.
pub(super) fn stock_plan(
    stock: Plan,
    star: &Star,
    mut rows: Vec<Result<Vec<RecordBatch>>>,
    config: &ConfigOptions,
) -> Result<Plan> {
    let in_memory = |node: Plan| {
        let Some(index) = star.dimensions.iter().filter_map(Dimension::plan).position(|plan| Arc::ptr_eq(plan, &node))
        else {
            return Ok(Transformed::no(node));
        };
        let source: Plan = match std::mem::replace(&mut rows[index], Ok(Vec::new())) {
            Ok(batches) => MemorySourceConfig::try_new_exec(&[batches], node.schema(), None)?,
            Err(error) => {
                let failing = Arc::new(Failing(node.schema(), Arc::new(error)));
                Arc::new(StreamingTableExec::try_new(node.schema(), vec![failing], None, [], false, None)?)
            }
        };
        Ok(Transformed::yes(source))
    };
    let rules: [&dyn PhysicalOptimizerRule; 6] = [
        &EnsureRequirements::new(),
        &ProjectionPushdown::new(),
        &EnsureCooperative::new(),
        &FilterPushdown::new_post_optimization(),
        &SpreadScans,
        &ConfirmDynamicFilters,
    ];
    let aggregate_early = |plan| Ok(aggregate_before_join(&plan).map_or(Transformed::no(plan), Transformed::yes));
    let plan = reset_plan_states(stock.transform_down(in_memory)?.data)?.transform_down(aggregate_early)?.data;
    rules.iter().try_fold(plan, |plan, rule| rule.optimize(plan, config))
}
