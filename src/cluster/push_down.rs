//! The physical optimizer rule that moves partial aggregates and top-k sorts to the workers' scans.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::codec::encoded;
use super::scan::BwdWorkersExec;
use crate::plan::Plan;

/// Only a worker knows its share's codes, so it fuses these with the scan itself.
#[derive(Debug)]
pub(crate) struct PushToWorkers;

/// The scan under any projections, and those projections over a placeholder.
fn detach(plan: &Plan) -> Option<(&BwdWorkersExec, Plan)> {
    if let Some(scan) = plan.downcast_ref::<BwdWorkersExec>() {
        return scan.is_plain().then(|| (scan, Arc::new(EmptyExec::new(plan.schema())) as Plan));
    }
    let (scan, input) = detach(plan.downcast_ref::<ProjectionExec>()?.input())?;
    Some((scan, replace_children_if_necessary(Arc::clone(plan), vec![input]).ok()?))
}

fn push(plan: &Plan) -> Option<Plan> {
    let is_top_k = plan.is::<SortExec>() && plan.fetch().is_some();
    if !is_top_k && *plan.downcast_ref::<AggregateExec>()?.mode() != AggregateMode::Partial {
        return None;
    }
    let (scan, input) = detach(plan.children()[0])?;
    let above = encoded(&replace_children_if_necessary(Arc::clone(plan), vec![input]).ok()?)?;
    let pushed: Plan = Arc::new(scan.standing_for(plan, above));
    // The workers' first rows still have to be sorted together.
    if is_top_k { replace_children_if_necessary(Arc::clone(plan), vec![pushed]).ok() } else { Some(pushed) }
}

impl PhysicalOptimizerRule for PushToWorkers {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(|node| Ok(push(&node).map_or(Transformed::no(node), Transformed::yes)))?.data)
    }

    fn name(&self) -> &str {
        "bwd_push_to_workers"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
