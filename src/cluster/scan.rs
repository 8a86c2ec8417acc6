//! The operator that stands for all shares of a table in the coordinator's plans.

use std::fmt::Formatter;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, EmptyRecordBatchStream, ExecutionPlan, PlanProperties, displayable,
};
use datafusion_distributed::{DistributedLeafExec, NetworkCoalesceExec};
use futures::TryFutureExt;
use url::Url;

use super::Coordinator;
use super::assignment::assign;
use super::channels::name_of;
use super::members::task_count;
use super::request::Request;
use super::share_exec::BwdShareExec;
use crate::plan::{Facts, Plan, debug_by_name, leaf_methods, partitions_for, properties, statistics};

/// Becomes one [`BwdShareExec`] for each worker once it is known which are up.
#[derive(Clone)]
pub(super) struct BwdWorkersExec {
    coordinator: Arc<Coordinator>,
    /// With all of the table's files.
    request: Arc<Request>,
    /// Empty until [`Self::on`].
    pub workers: Arc<[Url]>,
    /// For EXPLAIN: what the workers do.
    facts: Facts,
    threads: usize,
    statistics: Arc<Statistics>,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdWorkersExec);

impl BwdWorkersExec {
    pub fn new(
        coordinator: &Arc<Coordinator>,
        request: Request,
        schema: SchemaRef,
        statistics: Statistics,
        threads: usize,
        facts: Facts,
    ) -> Self {
        // With one partition, the operators above would take a share for the whole.
        let partitions = partitions_for(statistics.num_rows.get_value().copied().unwrap_or(0), threads).max(2);
        Self {
            coordinator: Arc::clone(coordinator),
            request: Arc::new(request),
            workers: Arc::default(),
            facts,
            threads,
            statistics: Arc::new(statistics.to_inexact()),
            properties: properties(schema, partitions),
        }
    }

    /// For a request that yields a few rows at most.
    pub fn report(coordinator: &Arc<Coordinator>, request: Request, schema: SchemaRef) -> Self {
        Self::new(coordinator, request, Arc::clone(&schema), Statistics::new_unknown(&schema), 1, Facts::default())
    }

    pub fn is_plain(&self) -> bool {
        self.request.above.is_none() && self.request.limit.is_none()
    }

    /// This scan with `above` run over each share. `plan` is the same over the whole.
    pub fn standing_for(&self, plan: &Plan, above: Bytes) -> Self {
        let (request, mut facts) =
            (Request { above: Some(above), ..Request::clone(&self.request) }, self.facts.clone());
        facts.add("then", format_args!("({})", displayable(&**plan).one_line().to_string().trim_end()));
        let statistics = statistics(plan).map_or_else(|| Statistics::new_unknown(&plan.schema()), Arc::unwrap_or_clone);
        Self::new(&self.coordinator, request, plan.schema(), statistics, self.threads, facts)
    }

    /// A guess at how many rows all workers yield.
    pub fn rows(&self) -> usize {
        self.statistics.num_rows.get_value().copied().unwrap_or(usize::MAX)
    }

    pub fn on(&self, workers: Arc<[Url]>) -> Self {
        Self { workers, ..self.clone() }
    }

    pub fn task_count(&self) -> usize {
        task_count(self.workers.len())
    }

    /// The leaf of a stage that has [`Self::task_count`] tasks.
    pub fn shares(&self) -> Result<Plan> {
        let partitions = partitions_for(self.rows() / self.workers.len().max(1), self.threads) as u32;
        let idle = Request { schema: Some((&*self.schema()).try_into()?), partitions, ..Request::default() };
        let common =
            Request { files: Vec::new(), schema: idle.schema.clone(), partitions, ..Request::clone(&self.request) };
        let shares = assign(&self.request.files, &self.workers).into_iter().zip(&*self.workers);
        let requests =
            shares.map(|(files, worker)| Request { worker: name_of(worker).into(), files, ..common.clone() });
        let tasks = requests
            .chain([idle])
            .take(self.task_count())
            .map(|request| Ok(Arc::new(BwdShareExec::new(request)?) as Plan));
        Ok(Arc::new(DistributedLeafExec::try_new(Arc::new(self.clone()), tasks.collect::<Result<Vec<_>>>()?)?))
    }

    /// A stage of its own, whose rows go to `consumers` tasks.
    pub fn gathered(&self, consumers: usize) -> Result<Plan> {
        Ok(Arc::new(NetworkCoalesceExec::try_new(self.shares()?, self.task_count(), consumers)?))
    }
}

impl DisplayAs for BwdWorkersExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        self.facts.clone().write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdWorkersExec {
    leaf_methods!(no expressions);

    fn name(&self) -> &str {
        "BwdWorkersExec"
    }

    /// Where no planner has made a stage of it, its first partition gathers all rows.
    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        if partition > 0 {
            return Ok(Box::pin(EmptyRecordBatchStream::new(self.schema())));
        }
        let this = self.clone();
        let batches = async move { this.coordinator.alone(&this).await?.execute(0, context) };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten_stream())))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(match args.partition() {
            None => Arc::clone(&self.statistics),
            Some(_) => Arc::new(Statistics::new_unknown(&self.schema())),
        })
    }
}
