//! Decides how much of a query the workers run, and keeps each share's task on its worker.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedExec, DistributedGetterExt, DistributedLeafExec,
    DistributedMetricsFormat, RouteTasksEvent, RouteTasksEventResponse, ScaleUpLeafNodeEvent,
    ScaleUpLeafNodeEventResponse, explain_analyze,
};
use futures::TryStreamExt;

use super::channels::Measured;
use super::codec::encoded;
use super::scan::BwdWorkersExec;
use super::{Coordinator, SpreadTable};
use crate::plan::{Command, Plan};

/// Up to this many rows from each scan, the coordinator finishes a query sooner than a shuffle would.
const GATHERED_ROWS: usize = 1 << 14;

#[derive(Debug)]
pub(crate) struct ClusterPlanner {
    pub inner: Arc<dyn QueryPlanner + Send + Sync>,
    pub coordinator: Arc<Coordinator>,
}

pub(super) fn single_partition(plan: Plan) -> Plan {
    if plan.output_partitioning().partition_count() > 1 { Arc::new(CoalescePartitionsExec::new(plan)) } else { plan }
}

fn scans_spread_table(plan: &LogicalPlan) -> Result<bool> {
    let visit = plan.apply_with_subqueries(|node| {
        let is_spread = matches!(node, LogicalPlan::TableScan(scan)
            if source_as_provider(&scan.source).is_ok_and(|table| table.is::<SpreadTable>()));
        Ok(if is_spread { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(visit == TreeNodeRecursion::Stop)
}

/// Whether workers can run all of `plan`, and it has enough rows for that to pay.
fn suits_shuffles(plan: &Plan) -> Result<bool> {
    let (mut is_remote, mut is_large) = (true, false);
    plan.apply(|node| {
        match node.downcast_ref::<BwdWorkersExec>() {
            Some(scan) => is_large |= scan.rows() > GATHERED_ROWS,
            None => is_remote &= !node.children().is_empty(),
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(is_remote && is_large && encoded(plan).is_some())
}

#[async_trait]
impl QueryPlanner for ClusterPlanner {
    async fn create_physical_plan(&self, logical: &LogicalPlan, session: &dyn Session) -> Result<Plan> {
        let ask_workers = || self.coordinator.members.live();
        // They answer while the files are listed and the plan is made.
        let asked = scans_spread_table(logical)?.then(ask_workers);
        let plan = self.inner.create_physical_plan(logical, session).await?;
        if !plan.exists(|node| Ok(node.is::<BwdWorkersExec>()))? {
            return Ok(plan);
        }
        let query = Arc::clone(if plan.is::<AnalyzeExec>() { plan.children()[0] } else { &plan });
        let (shuffles, workers) = (suits_shuffles(&query)?, asked.unwrap_or_else(ask_workers).await?);
        let placed = query.transform_down(|node| {
            let scan: Plan = match node.downcast_ref::<BwdWorkersExec>().map(|scan| scan.on(Arc::clone(&workers))) {
                Some(scan) if shuffles => Arc::new(scan),
                Some(scan) => scan.gathered(1)?,
                // A stage runs only once, so scans that run in each round ask the workers by themselves.
                None if node.is::<RecursiveQueryExec>() => {
                    return Ok(Transformed::new(node, false, TreeNodeRecursion::Jump));
                }
                None => return Ok(Transformed::no(node)),
            };
            Ok(Transformed::new(scan, true, TreeNodeRecursion::Jump))
        })?;
        if !placed.transformed {
            return Ok(plan);
        }
        let staged = self.coordinator.staged(single_partition(placed.data)).await?;
        if !plan.is::<AnalyzeExec>() {
            return Ok(staged);
        }
        let schema = plan.schema();
        Command::new("EXPLAIN ANALYZE", plan.schema(), move |state| {
            analyze(Arc::clone(&staged), Arc::clone(&schema), state)
        })
        .plan(session, None)
    }
}

/// Runs `plan`, and shows each task's metrics apart, which the transport's own EXPLAIN ANALYZE adds up.
async fn analyze(mut plan: Plan, schema: SchemaRef, state: Arc<SessionState>) -> Result<RecordBatch> {
    if plan.is::<DistributedExec>() {
        plan = Arc::new(DistributedExec::new(Arc::clone(plan.children()[0])).with_metrics_collection(true));
    }
    let config = state.config().clone().with_extension(Arc::new(Measured));
    plan.execute(0, Arc::new(TaskContext::from(&*state).with_session_config(config)))?
        .try_for_each(async |_| Ok(()))
        .await?;
    let row = ["Plan with Metrics".into(), explain_analyze(plan, DistributedMetricsFormat::PerTask).await?];
    Ok(RecordBatch::try_new(schema, row.map(|text| Arc::new(StringArray::from(vec![text])) as _).into())?)
}

pub(super) fn desired_tasks(event: DesiredTaskCountEvent) -> Option<Result<DesiredTaskCountEventResponse>> {
    Some(Ok(DesiredTaskCountEventResponse::desired(event.plan.downcast_ref::<BwdWorkersExec>()?.task_count())))
}

pub(super) fn scale_up(event: ScaleUpLeafNodeEvent) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let scan = event.plan.downcast_ref::<BwdWorkersExec>()?;
    // Some joins force their stage into one task, but the shares stay where they are.
    let plan = if event.task_count == scan.task_count() { scan.shares() } else { scan.gathered(event.task_count) };
    Some(plan.map(ScaleUpLeafNodeEventResponse::new))
}

/// A stage that scans goes to the workers that hold the shares, and any other to those that are up.
pub(super) fn route(event: RouteTasksEvent) -> Option<Result<RouteTasksEventResponse>> {
    let mut holders = None;
    _ = event.plan.apply(|node| {
        let scan = node
            .downcast_ref::<DistributedLeafExec>()
            .and_then(|leaf| leaf.original().downcast_ref::<BwdWorkersExec>());
        holders = holders.take().or(scan.map(|scan| Ok(scan.workers.to_vec())));
        Ok(TreeNodeRecursion::Continue)
    });
    let workers =
        holders.unwrap_or_else(|| event.task_ctx.session_config().get_distributed_worker_resolver()?.get_urls());
    Some(
        workers
            .map(|workers| RouteTasksEventResponse::new(workers.into_iter().cycle().take(event.task_count).collect())),
    )
}
