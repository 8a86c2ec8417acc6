//! A cluster as the sessions that query it see it.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::{Result, config_datafusion_err, config_err, internal_datafusion_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{DistributedExt, SessionStateBuilderExt};
use url::Url;

use super::channels::{Access, Channels};
use super::codec::Codec;
use super::members::Members;
use super::planner::{desired_tasks, route, scale_up, single_partition};
use super::request::{Action, Request, random_id, with_worker_column};
use super::scan::BwdWorkersExec;
use crate::plan::{Plan, debug_by_name, devices_schema};

/// The workers that a session spreads its file-backed tables over.
///
/// ```
/// use datafusion::prelude::{SessionConfig, SessionContext};
/// use datafusion_bwd::cluster::{Access, Cluster};
///
/// let cluster = Cluster::new(["127.0.0.1:7001", "127.0.0.1:7002"], Access::default())?;
/// let context = SessionContext::new_with_config(cluster.configure(SessionConfig::new()));
/// datafusion_bwd::enable(&context);
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cluster(Arc<Coordinator>);

pub(crate) struct Coordinator {
    pub(super) id: u64,
    pub(super) members: Members,
    /// Plans the stages of all sessions, and sends what belongs to none.
    pub(super) control: SessionState,
}

debug_by_name!(Coordinator);

fn parse(worker: &str) -> Result<Url> {
    let worker = worker.trim();
    let url = if worker.contains("://") { Url::parse(worker) } else { Url::parse(&format!("http://{worker}")) };
    let is_plain =
        |url: &Url| matches!(url.scheme(), "http" | "https") && url.path() == "/" && url.username().is_empty();
    url.ok().filter(is_plain).ok_or_else(|| {
        config_datafusion_err!("a worker is HOST:PORT, http://HOST:PORT or https://HOST:PORT, not '{worker}'")
    })
}

fn connected(config: SessionConfig, members: &Members) -> SessionConfig {
    config
        .with_distributed_worker_resolver(members.clone())
        .with_distributed_channel_resolver(members.channels.clone())
        .with_distributed_user_codec(Codec)
        .with_distributed_route_tasks_handler(route)
}

impl Cluster {
    /// Each worker is `HOST:PORT` or a URL, under which the other workers reach it too. None is contacted yet.
    pub fn new(workers: impl IntoIterator<Item = impl AsRef<str>>, access: Access) -> Result<Self> {
        let mut urls = workers.into_iter().map(|worker| parse(worker.as_ref())).collect::<Result<Vec<_>>>()?;
        urls.sort();
        urls.dedup();
        if urls.is_empty() {
            return config_err!("a cluster needs at least one worker");
        }
        let members = Members::new(urls, Channels::new(access));
        let config = connected(SessionConfig::new(), &members)
            .with_distributed_desired_task_count_handler(desired_tasks)
            .with_distributed_scale_up_leaf_node_handler(scale_up)
            .with_distributed_metrics_collection(false)?
            // It would give a union's inputs only some of the workers each.
            .with_distributed_children_isolator_unions(false)?;
        Ok(Self(Arc::new(Coordinator {
            id: random_id(),
            members,
            control: SessionStateBuilder::new().with_config(config).build(),
        })))
    }

    /// Adds the workers to the configuration of a session, on which to call [`enable`](crate::enable).
    pub fn configure(&self, config: SessionConfig) -> SessionConfig {
        connected(config, &self.0.members).with_extension(Arc::clone(&self.0))
    }
}

/// Hands a finished plan to a planner that expects to ask another for it.
#[derive(Debug)]
struct Planned(Plan);

#[async_trait]
impl QueryPlanner for Planned {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &dyn Session) -> Result<Plan> {
        Ok(Arc::clone(&self.0))
    }
}

impl Coordinator {
    pub(crate) fn of(config: &SessionConfig) -> Option<Arc<Self>> {
        config.get_extension()
    }

    /// Cuts `plan` into stages: at its network operators or, if it has none, at its exchanges.
    pub(super) async fn staged(&self, plan: Plan) -> Result<Plan> {
        let mut builder =
            SessionStateBuilder::new().with_query_planner(Arc::new(Planned(plan))).with_distributed_planner();
        let planner =
            builder.query_planner().take().ok_or_else(|| internal_datafusion_err!("no distributed planner"))?;
        planner.create_physical_plan(&LogicalPlan::default(), &self.control).await
    }

    /// A plan that runs `scan` by itself on the workers that are up.
    pub(super) async fn alone(&self, scan: &BwdWorkersExec) -> Result<Plan> {
        self.staged(single_partition(scan.on(self.members.live().await?).gathered(1)?)).await
    }

    /// All workers' replies to `request`, whose files are divided among them.
    pub(super) async fn ask(
        self: &Arc<Self>,
        request: Request,
        schema: SchemaRef,
        context: Arc<TaskContext>,
    ) -> Result<RecordBatch> {
        let plan = self.alone(&BwdWorkersExec::report(self, request, Arc::clone(&schema))).await?;
        let mut replies = collect(plan, context).await?;
        replies.sort_by_cached_key(|reply| {
            datafusion::arrow::util::display::array_value_to_string(reply.column(reply.num_columns() - 1), 0).ok()
        });
        Ok(concat_batches(&schema, &replies)?)
    }

    /// The workers' rows of `bwd_devices()`.
    pub(crate) async fn devices(self: &Arc<Self>, context: Arc<TaskContext>) -> Result<RecordBatch> {
        let request = Request { action: Action::Devices.into(), ..Request::default() };
        self.ask(request, with_worker_column(&devices_schema()), context).await
    }
}
