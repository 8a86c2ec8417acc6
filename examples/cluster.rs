//! Spreads a folder of Parquet files over two workers, here in the same process, and queries it.
//!
//! `cargo run --release --features cluster --example cluster`

use datafusion::error::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_bwd::cluster::{Access, Cluster, Worker};

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let location = format!("{}/", folder.path().display());
    let access = Access::default().with_token("a-secret-of-your-own")?;

    let mut addresses = Vec::new();
    for _ in 0..2 {
        let worker = Worker::new(&SessionContext::new(), access.clone()).allow(&location)?;
        let (address, serving) = worker.listen(([127, 0, 0, 1], 0).into())?;
        tokio::spawn(serving);
        addresses.push(address.to_string());
    }

    let cluster = Cluster::new(addresses, access)?;
    let context = SessionContext::new_with_config(cluster.configure(SessionConfig::new()));
    datafusion_bwd::enable(&context);

    let readings = context.sql("SELECT value AS id, value * 7919 % 1000 AS level FROM range(100000)").await?;
    readings.write_parquet(&location, Default::default(), None).await?;
    context.register_parquet("readings", &location, Default::default()).await?;
    context.sql("SELECT worker, column_name, rows FROM bwd_decompose('readings')").await?.show().await?;

    assert_eq!(context.sql("SELECT id FROM readings WHERE level < 10").await?.count().await?, 1000);
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
