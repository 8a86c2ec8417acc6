//! `bwd worker`.

use std::io::{Write, stdout};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::{Result, TableReference};
use datafusion_bwd::cluster::Worker;

use crate::{script, session};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The address to serve on. Any but a loopback one needs a token.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7070", value_parser = resolve)]
    listen: SocketAddr,
    /// A folder or URL under which it may read; repeatable. By default, its working directory.
    #[arg(long, value_name = "LOCATION")]
    allow: Vec<String>,
    /// Serve https with this PEM certificate chain.
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

fn resolve(address: &str) -> std::io::Result<SocketAddr> {
    address.to_socket_addrs()?.next().ok_or_else(|| std::io::Error::other("it has no address"))
}

impl Options {
    pub async fn run(self, session: &session::Options) -> Result<()> {
        let context = session.stock(Arc::default())?;
        let mut worker = Worker::new(&context, session.access()?);
        for location in &self.allow {
            worker = worker.allow(location)?;
            if location.contains("://") {
                // The shell's catalog sets up a URL's store, from the environment, when asked for such a table.
                _ = context.table_provider(TableReference::bare(location.as_str())).await;
            }
        }
        let tls = self.tls_cert.zip(self.tls_key);
        if let Some((certificate, key)) = &tls {
            worker = worker.with_tls(script::read(certificate)?, script::read(key)?);
        }
        let (address, serving) = worker.listen(self.listen)?;
        writeln!(stdout(), "listening on {}://{address}", if tls.is_some() { "https" } else { "http" })?;
        serving.await
    }
}
