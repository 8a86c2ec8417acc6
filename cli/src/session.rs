//! Builds the sessions that the commands use.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_bwd::cluster::{Access, Cluster};
use datafusion_bwd::{LoadObserver, LoadProgress};
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::functions::ParquetMetadataFunc;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::pool_type::PoolType;
use indicatif::{ProgressBar, ProgressStyle};

use crate::script;
use crate::tpch::Tpch;

/// Loads of fewer rows than this are over before a bar could be read.
const LONG_LOAD_ROWS: usize = 5_000_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The folder that relative paths start from.
    #[arg(short = 'p', long, global = true)]
    data_path: Option<PathBuf>,
    /// Rows in a batch.
    #[arg(short, long, global = true)]
    batch_size: Option<NonZeroUsize>,
    /// The most host memory for queries and decomposed tables, such as 10G.
    #[arg(short, long, global = true, value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// How that memory is shared: greedy or fair.
    #[arg(long, global = true, default_value_t = PoolType::Greedy)]
    mem_pool_type: PoolType,
    /// The most disk space for spilling, such as 10G.
    #[arg(short, long, global = true, value_parser = parse_size)]
    disk_limit: Option<usize>,
    /// Decompose tables over files on these workers.
    #[arg(long, global = true, value_name = "URL,URL", value_delimiter = ',')]
    workers: Vec<String>,
    /// The secret that the workers and their shells share.
    #[arg(long, global = true, env = "BWD_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The PEM certificate that vouches for https workers, in place of the system's authorities.
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size = text.to_uppercase();
    let size = size.trim_end_matches('B');
    size.parse()
        .or_else(|_| SessionContext::parse_capacity_limit("the limit", size))
        .map_err(|_| "expected a size such as 512M or 10G".into())
}

impl Options {
    pub fn enter_data_path(&self) -> Result<()> {
        let Some(path) = &self.data_path else { return Ok(()) };
        std::env::set_current_dir(path)
            .map_err(|error| exec_datafusion_err!("cannot enter {}: {error}", path.display()))
    }

    /// A session like datafusion-cli's, without the extension.
    pub fn stock(&self, stores: Arc<InstrumentedObjectStoreRegistry>) -> Result<SessionContext> {
        let mut config =
            SessionConfig::from_env()?.with_information_schema(true).with_extension(Arc::new(progress_bar()));
        if let Some(size) = self.batch_size {
            config = config.with_batch_size(size.get());
        }
        if std::env::var_os("DATAFUSION_FORMAT_NULL").is_none() {
            config.options_mut().format.null = "NULL".into();
        }
        let mut runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores);
        if let Some(bytes) = self.memory_limit {
            runtime = runtime.with_memory_pool(match self.mem_pool_type {
                PoolType::Greedy => Arc::new(GreedyMemoryPool::new(bytes)),
                PoolType::Fair => Arc::new(FairSpillPool::new(bytes)),
            });
        }
        if let Some(bytes) = self.disk_limit {
            runtime = runtime.with_max_temp_directory_size(bytes as u64);
        }
        let context = SessionContext::new_with_config_rt(config, runtime.build_arc()?).enable_url_table();
        let catalogs = Arc::clone(context.state().catalog_list());
        context.register_catalog_list(Arc::new(DynamicObjectStoreCatalog::new(catalogs, context.state_weak_ref())));
        context.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));
        context.register_udtf("tpch", Arc::new(Tpch));
        Ok(context)
    }

    pub fn enabled(&self, stores: Arc<InstrumentedObjectStoreRegistry>) -> Result<SessionContext> {
        let context = self.stock(stores)?;
        if !self.workers.is_empty() {
            let config = Cluster::new(&self.workers, self.access()?)?.configure(context.copied_config());
            *context.state_ref().write().config_mut() = config;
        }
        datafusion_bwd::enable(&context);
        Ok(context)
    }

    pub fn access(&self) -> Result<Access> {
        let access = self.token.iter().try_fold(Access::default(), |access, token| access.with_token(token.trim()))?;
        self.tls_ca.iter().try_fold(access, |access, file| Ok(access.with_certificate_authority(script::read(file)?)))
    }
}

/// Draws long loads on standard error, if that is a terminal.
fn progress_bar() -> LoadObserver {
    let shown = Mutex::new(None::<ProgressBar>);
    LoadObserver::new(move |LoadProgress { rows, total_rows, finished, .. }| {
        let Ok(mut shown) = shown.lock() else { return };
        if finished {
            shown.take().inspect(ProgressBar::finish_and_clear);
        } else if total_rows.unwrap_or(rows) >= LONG_LOAD_ROWS {
            let bar = shown.get_or_insert_with(|| {
                let (bar, template) = match total_rows {
                    Some(total) => (
                        ProgressBar::new(total as u64),
                        "decomposing {wide_bar} {human_pos} of {human_len} rows, {eta} left",
                    ),
                    None => (ProgressBar::no_length(), "decomposing {spinner} {human_pos} rows"),
                };
                bar.with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
            });
            bar.set_position(rows as u64);
        }
    })
}
