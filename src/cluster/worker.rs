//! The server that holds shares of tables, and runs stages of queries.

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::{Result, config_datafusion_err, config_err, exec_datafusion_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedConfig, DistributedExt, WorkerQueryContext, WorkerSessionBuilder};
use parking_lot::Mutex;
use tonic::codegen::http::HeaderValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};
use url::form_urlencoded;

use super::channels::{Access, Channels, PATIENCE, SETTINGS_HEADER, TOKEN_HEADER, root_cause};
use super::codec::Codec;
use super::locations::Locations;
use super::members::version;
use super::shares::{Host, LEASE, Shares};
use super::stage::prepare;
use crate::device;
use crate::plan::Settings;

/// One process of a [`Cluster`](super::Cluster). It reads files for whoever reaches it with the token.
pub struct Worker {
    session: SessionState,
    access: Access,
    identity: Option<Identity>,
    locations: Locations,
}

impl Worker {
    /// It takes its functions, object stores, memory pool and number of threads from `context`.
    pub fn new(context: &SessionContext, access: Access) -> Self {
        Self { session: context.state(), access, identity: None, locations: Locations::default() }
    }

    /// Lets it read under a path or URL. Without any, it reads under the working directory.
    pub fn allow(mut self, location: &str) -> Result<Self> {
        self.locations.add(location).map(|()| self)
    }

    /// Serves `https` with this PEM certificate chain and private key.
    pub fn with_tls(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(certificate, key)), ..self }
    }

    /// Binds `address`, which must be a loopback one unless there is a token. Returns the address
    /// with its port, and a future that serves until it is dropped. Call it within a Tokio runtime.
    pub fn listen(mut self, address: SocketAddr) -> Result<(SocketAddr, impl Future<Output = Result<()>> + Send)> {
        if !address.ip().is_loopback() && self.access.token.is_none() {
            return config_err!(
                "a worker reads files for whoever reaches it, so it needs a token to listen on {address}"
            );
        } else if self.locations.is_empty() {
            self.locations.add(".")?;
        }
        // Pings find a coordinator that has vanished, and so end its queries.
        let mut server = Server::builder().http2_keepalive_interval(Some(PATIENCE));
        if let Some(identity) = self.identity {
            let unusable = |error| config_datafusion_err!("cannot use the certificate and key: {}", root_cause(&error));
            server = server.tls_config(ServerTlsConfig::new().identity(identity)).map_err(unusable)?;
        }
        let incoming =
            TcpIncoming::bind(address).map_err(|error| exec_datafusion_err!("cannot listen on {address}: {error}"))?;
        let address = incoming.local_addr()?;

        let (shares, token) = (Arc::new(Shares::new(self.locations)), self.access.token.clone());
        let runtime = Arc::clone(self.session.runtime_env());
        let sessions = Sessions::new(self.session, Arc::clone(&shares), Channels::new(self.access));
        let service = datafusion_distributed::Worker::from_session_builder(sessions)
            .with_runtime_env(runtime)
            .with_version(version());
        let service =
            InterceptedService::new(service.into_worker_server(), move |request| admit(token.as_ref(), request));
        let serving = server.serve_with_incoming(service, incoming.with_nodelay(Some(true)));
        let serve = async move {
            tokio::pin!(serving);
            loop {
                match tokio::time::timeout(LEASE / 5, &mut serving).await {
                    Ok(ended) => return ended.map_err(|error| exec_datafusion_err!("{}", root_cause(&error))),
                    Err(_) => shares.drop_forgotten(),
                }
            }
        };
        Ok((address, serve))
    }
}

fn admit(token: Option<&HeaderValue>, request: Request<()>) -> Result<Request<()>, Status> {
    let given = request.metadata().get(TOKEN_HEADER).map_or(&[][..], |given| given.as_bytes());
    // These hashes compare in constant time.
    match token {
        Some(token) if blake3::hash(token.as_bytes()) != blake3::hash(given) => {
            Err(Status::unauthenticated("the token is wrong or missing"))
        }
        _ => Ok(request),
    }
}

/// Makes the session of each task: the worker's own, with the coordinator's settings.
struct Sessions {
    own: SessionState,
    own_device_memory: Option<u64>,
    shares: Arc<Shares>,
    channels: Channels,
    /// For the settings that came last.
    latest: Mutex<Option<(Vec<u8>, Arc<Host>)>>,
}

impl Sessions {
    fn new(mut own: SessionState, shares: Arc<Shares>, channels: Channels) -> Self {
        let options = own.config_mut().options_mut();
        // A worker lists at least what the coordinator does.
        options.execution.listing_table_ignore_subdirectory = false;
        options.extensions.insert(Settings::default());
        Self { own, own_device_memory: device::cap(), shares, channels, latest: Mutex::default() }
    }

    fn host(&self, settings: &[u8]) -> Result<Arc<Host>> {
        let mut latest = self.latest.lock();
        if let Some((_, host)) = latest.as_ref().filter(|(known, _)| known == settings) {
            return Ok(Arc::clone(host));
        }
        let mut session = self.own.clone();
        for (key, value) in form_urlencoded::parse(settings) {
            match (&*key, &*value) {
                ("bwd.device_memory", "auto") => device::set_cap(self.own_device_memory),
                _ => session.config_mut().options_mut().set(&key, &value)?,
            }
        }
        // Some functions keep a copy of the time zone.
        let functions = self.own.scalar_functions().values();
        let updated: Vec<_> =
            functions.filter_map(|function| function.inner().with_updated_config(session.config_options())).collect();
        updated.into_iter().try_for_each(|function| session.register_udf(Arc::new(function)).map(drop))?;
        let host = Arc::new(Host { shares: Arc::clone(&self.shares), session });
        *latest = Some((settings.into(), Arc::clone(&host)));
        Ok(host)
    }
}

#[async_trait]
impl WorkerSessionBuilder for Sessions {
    async fn build_session_state(&self, mut task: WorkerQueryContext) -> Result<SessionState> {
        let host = self.host(task.headers.get(SETTINGS_HEADER).map_or(&[], HeaderValue::as_bytes))?;
        let (mut session, mut config) = (host.session.clone(), task.builder.config().take().unwrap_or_default());
        let distributed = DistributedConfig::from_session_config(&config)?.clone();
        *config.options_mut() = (**session.config().options()).clone();
        config.options_mut().extensions.insert(distributed);
        *session.config_mut() = config
            .with_extension(host)
            .with_distributed_user_codec(Codec)
            .with_distributed_channel_resolver(self.channels.clone())
            .with_distributed_worker_plan_rewrite_handler(prepare);
        Ok(session)
    }
}
