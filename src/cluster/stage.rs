//! What a worker does to a stage's plan before it runs it.

use std::fmt::Formatter;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{
    BroadcastExec, NetworkBoundaryExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
};
use futures::StreamExt;

use super::share_exec::BwdShareExec;
use crate::plan::Plan;

pub(super) fn prepare(event: WorkerPlanRewriteEvent) -> Result<WorkerPlanRewriteEventResponse> {
    check_operators(&event.plan)?;
    report_panics(event.plan).map(WorkerPlanRewriteEventResponse::new)
}

/// A worker writes no files, and reads them only through its shares, whose locations it checks.
pub(super) fn check_operators(plan: &Plan) -> Result<()> {
    let check = |node: &Plan| {
        let is_harmless_leaf = node.is::<BwdShareExec>() || node.is::<EmptyExec>() || node.is_network_boundary();
        if node.is::<DataSinkExec>() || (node.children().is_empty() && !is_harmless_leaf) {
            return exec_err!("a worker does not run {}", node.name());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(check).map(drop)
}

fn report_panics(plan: Plan) -> Result<Plan> {
    // The transport replaces an exchange at the top, and has to recognise it.
    if plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>() {
        let input = report_panics(Arc::clone(plan.children()[0]))?;
        return replace_children_if_necessary(plan, vec![input]);
    }
    Ok(Arc::new(PanicsAsErrors(plan)))
}

/// The transport takes a panic for the end of the rows, which would give a partial answer.
/// This takes its operator's place in the tree, so that metrics still line up with the coordinator's plan.
#[derive(Debug)]
struct PanicsAsErrors(Plan);

impl DisplayAs for PanicsAsErrors {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        self.0.fmt_as(format, f)
    }
}

impl ExecutionPlan for PanicsAsErrors {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.0.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(replace_children_if_necessary(Arc::clone(&self.0), children)?)))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = AssertUnwindSafe(self.0.execute(partition, context)?).catch_unwind();
        let batches = batches.map(|batch| batch.unwrap_or_else(|_| internal_err!("an operator panicked")));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.0.metrics()
    }
}
