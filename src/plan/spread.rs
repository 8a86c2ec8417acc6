//! The physical optimizer rule that gives a scan as many partitions as the operator above it wants.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};

use super::operator::Plan;
use super::scan::BwdScanExec;
use crate::table::PART_ROWS;

/// Stock deals out a small scan's batches, which copies them and passes them between threads. The scan can cut its
/// rows into more partitions for nothing. This rule runs after `EnsureRequirements`.
#[derive(Debug)]
pub(crate) struct SpreadScans;

impl PhysicalOptimizerRule for SpreadScans {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let spread = |plan: Plan| {
            let Some(repartition) = plan.downcast_ref::<RepartitionExec>() else { return Ok(Transformed::no(plan)) };
            let Some(scan) = repartition.input().downcast_ref::<BwdScanExec>() else {
                return Ok(Transformed::no(plan));
            };
            let spread = match *repartition.partitioning() {
                Partitioning::RoundRobinBatch(count) => scan.spread(count).map(|spread| Arc::new(spread) as Plan),
                // Each input is hashed by a thread of its own, and a batch is worth one.
                Partitioning::Hash(_, count) => Some(count.min(scan.filter.estimate() / PART_ROWS))
                    .filter(|&count| count > scan.properties().partitioning.partition_count())
                    .and_then(|count| scan.spread(count))
                    .map(|spread| replace_children_if_necessary(Arc::clone(&plan), vec![Arc::new(spread)]))
                    .transpose()?,
                _ => None,
            };
            Ok(spread.map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_down(spread)?.data)
    }

    fn name(&self) -> &str {
        "bwd_spread_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
