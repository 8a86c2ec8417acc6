//! The operator that carries out one request on a worker.

use std::fmt::Formatter;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, human_readable_size, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{FutureExt, TryFutureExt};

use super::request::{Action, Request};
use super::shares::Host;
use crate::plan::{Facts, Plan, SharedWork, debug_by_name, leaf_methods, partition_of, properties};
use crate::table::spawned;

/// Brings the worker's share of a table up to date, and then plans and runs the scan of it.
pub(super) struct BwdShareExec {
    pub request: Arc<Request>,
    planning: OnceLock<SharedWork<Plan>>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdShareExec);

impl BwdShareExec {
    pub fn new(request: Request) -> Result<Self> {
        let schema = request.schema.as_ref().ok_or_else(|| internal_datafusion_err!("a request has no schema"))?;
        let properties = properties(Arc::new(schema.try_into()?), request.partitions.max(1) as usize);
        Ok(Self { request: Arc::new(request), planning: OnceLock::new(), properties })
    }
}

impl DisplayAs for BwdShareExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let (Request { worker, name, files, .. }, mut facts) = (&*self.request, Facts::default());
        if self.request.action() == Action::Nothing {
            facts.add("files", 0);
        } else {
            facts.add("worker", worker);
            facts.add("table", name);
            let bytes = human_readable_size(files.iter().map(|file| file.size as usize).sum());
            facts.add("files", format_args!("{} ({bytes})", files.len()));
        }
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdShareExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdShareExec"
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let host = context.session_config().get_extension::<Host>();
        let host = host.ok_or_else(|| internal_datafusion_err!("BwdShareExec runs only on a worker"))?;
        let (request, schema, count) =
            (Arc::clone(&self.request), self.schema(), self.properties.partitioning.partition_count());
        let planning = self.planning.get_or_init(|| {
            // The transport keeps a dropped query's plan, where a mere future would go on holding the share's turn.
            spawned(async move { host.plan(&request).await }).map_err(Arc::new).boxed().shared()
        });
        let batches = planning
            .clone()
            .map(move |plan| partition_of(plan.map_err(DataFusionError::Shared)?, partition, count, schema, context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten_stream())))
    }

    /// Those of the operator that read the share.
    fn metrics(&self) -> Option<MetricsSet> {
        let mut metrics = None;
        _ = self.planning.get()?.peek()?.as_ref().ok()?.apply(|node| {
            metrics = node.metrics();
            Ok(TreeNodeRecursion::Continue)
        });
        metrics
    }
}
