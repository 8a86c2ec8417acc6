//! Which of a cluster's workers are up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use datafusion::common::{DataFusionError, Result, config_err, exec_datafusion_err, exec_err};
use datafusion_distributed::{ChannelResolver, GetWorkerInfoRequest, WorkerResolver};
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::timeout;
use url::Url;

use super::channels::{Channels, PATIENCE, name_of};

/// Plans are encoded by one release and decoded by the same.
pub(super) fn version() -> String {
    format!("bwd {} on DataFusion {}", env!("CARGO_PKG_VERSION"), datafusion::DATAFUSION_VERSION)
}

/// How long a query waits for a worker that was down. If it answers later, it joins the next query.
const RETURN_WAIT: Duration = Duration::from_millis(20);

struct Member {
    url: Url,
    is_up: AtomicBool,
}

#[derive(Clone)]
pub(super) struct Members {
    members: Vec<Arc<Member>>,
    pub channels: Channels,
}

impl Member {
    async fn probe(self: Arc<Self>, channels: Channels) -> Result<()> {
        let info = async {
            channels.get_worker_client_for_url(&self.url).await?.get_worker_info(GetWorkerInfoRequest {}).await
        };
        let result = match timeout(PATIENCE, info).await.unwrap_or_else(|_| Err(self.silence())) {
            Ok(info) if info.version != version() => {
                config_err!("worker {} runs {}, and this is {}", name_of(&self.url), info.version, version())
            }
            result => result.map(drop),
        };
        let outage = result.as_ref().err().filter(|error| is_outage(error));
        if let (true, Some(error)) = (self.is_up.swap(outage.is_none(), Ordering::Relaxed), outage) {
            log::warn!("{}", error.message());
        }
        result
    }

    fn silence(&self) -> DataFusionError {
        exec_datafusion_err!("worker {} does not answer", name_of(&self.url))
    }
}

/// A wrong token or version is the user's to mend, not something to route around.
fn is_outage(error: &DataFusionError) -> bool {
    !matches!(error, DataFusionError::Configuration(_))
}

impl Members {
    pub fn new(urls: Vec<Url>, channels: Channels) -> Self {
        Self { members: urls.into_iter().map(|url| Arc::new(Member { url, is_up: true.into() })).collect(), channels }
    }

    /// Asks all workers at once, before it is polled. Yields those that answer.
    pub fn live(&self) -> impl Future<Output = Result<Arc<[Url]>>> {
        let probes = self.members.iter().map(|member| {
            let wait = if member.is_up.load(Ordering::Relaxed) { 2 * PATIENCE } else { RETURN_WAIT };
            timeout(wait, tokio::spawn(Arc::clone(member).probe(self.channels.clone()))).map(|answer| match answer {
                Ok(Ok(result)) => result.map(|()| member.url.clone()),
                _ => Err(member.silence()),
            })
        });
        join_all(probes).map(without_outages)
    }
}

fn without_outages(answers: Vec<Result<Url>>) -> Result<Arc<[Url]>> {
    let (mut live, mut outages) = (Vec::new(), Vec::new());
    for answer in answers {
        match answer {
            Ok(url) => live.push(url),
            Err(error) if is_outage(&error) => outages.push(error.message().into_owned()),
            Err(error) => return Err(error),
        }
    }
    if live.is_empty() {
        return exec_err!(
            "no worker is up: {}. One that serves TLS needs an https URL, others http",
            outages.join("; ")
        );
    }
    Ok(live.into())
}

/// A stage has a task for each worker, but at least two: a lone task would run on the coordinator.
pub(super) fn task_count(workers: usize) -> usize {
    workers.max(2)
}

impl WorkerResolver for Members {
    fn get_urls(&self) -> Result<Vec<Url>> {
        let up = self.members.iter().filter(|member| member.is_up.load(Ordering::Relaxed));
        let urls: Vec<_> = up.map(|member| member.url.clone()).collect();
        Ok(urls.iter().cycle().take(task_count(urls.len())).cloned().collect())
    }
}
