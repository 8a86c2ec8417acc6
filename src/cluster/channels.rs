//! Connections to workers, from the coordinator and from other workers.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result, config_datafusion_err, config_err, exec_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest, GetWorkerInfoResponse,
    SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::codegen::http::{HeaderMap, HeaderValue, Request};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;
use url::{Url, form_urlencoded};

use crate::plan::debug_by_name;

/// A worker that is silent for this long is asked for a sign of life, and then given as long again.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

pub(super) const TOKEN_HEADER: &str = "authorization";
pub(super) const SETTINGS_HEADER: &str = "bwd-settings";

/// What a coordinator and its workers need to talk to each other.
#[derive(Clone, Default)]
pub struct Access {
    pub(super) token: Option<HeaderValue>,
    authority: Option<Certificate>,
}

debug_by_name!(Access);

impl Access {
    /// The secret that all of them share. It must be printable ASCII without spaces.
    pub fn with_token(self, token: &str) -> Result<Self> {
        let header = HeaderValue::from_str(&format!("Bearer {token}")).ok();
        let Some(mut header) =
            header.filter(|_| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()))
        else {
            return config_err!("a token is one or more printable ASCII characters, without spaces");
        };
        header.set_sensitive(true);
        Ok(Self { token: Some(header), ..self })
    }

    /// The PEM certificate that vouches for `https` workers, in place of the system's authorities.
    pub fn with_certificate_authority(self, pem: impl AsRef<[u8]>) -> Self {
        Self { authority: Some(Certificate::from_pem(pem)), ..self }
    }
}

pub(super) fn name_of(worker: &Url) -> &str {
    worker.as_str().trim_end_matches('/')
}

pub(super) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// One connection for each worker, which reconnects by itself.
#[derive(Clone)]
pub(super) struct Channels {
    access: Access,
    open: Arc<Mutex<HashMap<Url, BoxCloneSyncChannel>>>,
}

impl Channels {
    pub fn new(access: Access) -> Self {
        Self { access, open: Arc::default() }
    }

    fn connect(&self, worker: &Url) -> Result<BoxCloneSyncChannel, tonic::transport::Error> {
        let mut endpoint = Endpoint::from_shared(worker.to_string())?
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PATIENCE)
            .keep_alive_timeout(PATIENCE);
        if worker.scheme() == "https" {
            endpoint = endpoint.tls_config(match &self.access.authority {
                Some(authority) => ClientTlsConfig::new().ca_certificate(authority.clone()),
                None => ClientTlsConfig::new().with_native_roots(),
            })?;
        }
        let token = self.access.token.clone();
        Ok(BoxCloneSyncChannel::new(endpoint.connect_lazy().map_request(move |mut request: Request<_>| {
            token.iter().for_each(|token| _ = request.headers_mut().insert(TOKEN_HEADER, token.clone()));
            request
        })))
    }
}

#[async_trait]
impl ChannelResolver for Channels {
    async fn get_worker_client_for_url(&self, worker: &Url) -> Result<Box<dyn WorkerChannel>> {
        let mut open = self.open.lock();
        if !open.contains_key(worker) {
            let unusable =
                |error| config_datafusion_err!("cannot connect to {}: {}", name_of(worker), root_cause(&error));
            open.insert(worker.clone(), self.connect(worker).map_err(unusable)?);
        }
        Ok(Box::new(Named { inner: create_worker_client(open[worker].clone()), worker: worker.clone() }))
    }
}

/// The settings that change what a worker computes, or where.
fn settings(options: &ConfigOptions) -> Result<HeaderValue> {
    let (execution, mut pairs) = (&options.execution, form_urlencoded::Serializer::new(String::new()));
    pairs.append_pair("datafusion.execution.batch_size", &execution.batch_size.to_string());
    pairs.append_pair("datafusion.execution.enable_ansi_mode", &execution.enable_ansi_mode.to_string());
    pairs.extend_pairs(execution.time_zone.iter().map(|zone| ("datafusion.execution.time_zone", zone)));
    let ours = options.extensions.iter().filter(|(prefix, _)| *prefix == "bwd").flat_map(|(_, ours)| ours.entries());
    pairs.extend_pairs(ours.filter_map(|entry| Some((entry.key, entry.value?))));
    HeaderValue::from_str(&pairs.finish()).map_err(|error| DataFusionError::External(error.into()))
}

/// In a query's configuration, it asks for the workers' metrics.
pub(super) struct Measured;

/// Sends the session's settings along, and puts the worker's name on every error.
struct Named {
    inner: Box<dyn WorkerChannel>,
    worker: Url,
}

/// A refused token becomes a configuration error, and a lost connection one of execution.
fn blame(worker: &Url) -> impl Fn(DataFusionError) -> DataFusionError + use<> {
    let name = name_of(worker).to_owned();
    move |error| match &error {
        DataFusionError::External(external) if let Some(status) = external.downcast_ref::<Status>() => {
            let cause = status.source().map_or_else(|| status.message().to_owned(), root_cause);
            match status.code() {
                Code::Unauthenticated => config_datafusion_err!("worker {name} refuses: {cause}"),
                _ => exec_datafusion_err!("worker {name} cannot be reached: {cause}"),
            }
        }
        _ => error.context(format!("on worker {name}")),
    }
}

#[async_trait]
impl WorkerChannel for Named {
    async fn coordinator_channel(
        &mut self,
        mut headers: HeaderMap,
        plan: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        headers.insert(SETTINGS_HEADER, settings(context.session_config().options())?);
        let replies = self.inner.coordinator_channel(headers, plan, messages, metrics, context).await;
        let replies = replies.map_err(blame(&self.worker))?;
        if context.session_config().get_extension::<Measured>().is_some() {
            return Ok(replies.map_err(blame(&self.worker)).boxed());
        }
        // They hold only metrics, and a query that waited for them would end a round trip after its last row.
        tokio::spawn(replies.count());
        Ok(stream::empty().boxed())
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        task: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let partitions = self.inner.execute_task(headers, task, metrics, context).await.map_err(blame(&self.worker))?;
        Ok(partitions.into_iter().map(|batches| batches.map_err(blame(&self.worker)).boxed()).collect())
    }

    async fn get_worker_info(&mut self, request: GetWorkerInfoRequest) -> Result<GetWorkerInfoResponse> {
        self.inner.get_worker_info(request).await.map_err(blame(&self.worker))
    }
}
