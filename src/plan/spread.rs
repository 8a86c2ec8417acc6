//! The physical optimizer rule that gives a scan as many partitions as the operator above it wants.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::operator::Plan;
use super::scan::BwdScanExec;

/// Stock deals out a small scan's batches, which copies them and passes them between threads. The scan can cut its
/// rows into more partitions for nothing. This rule runs after `EnsureRequirements`.
#[derive(Debug)]
pub(crate) struct SpreadScans;

impl PhysicalOptimizerRule for SpreadScans {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let spread = |plan: Plan| {
            if let Some(repartition) = plan.downcast_ref::<RepartitionExec>()
                && let &Partitioning::RoundRobinBatch(count) = repartition.partitioning()
                && let Some(scan) = repartition.input().downcast_ref::<BwdScanExec>()
                && let Some(spread) = scan.spread(count)
            {
                return Ok(Transformed::yes(Arc::new(spread) as Plan));
            }
            Ok(Transformed::no(plan))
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
