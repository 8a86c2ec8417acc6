//! Decomposes a Parquet file in a DataFusion session, and queries it.
//!
//! ```sh
//! cargo run --release --example trips
//! ```

use datafusion::error::Result;
use datafusion::prelude::SessionContext;

#[tokio::main]
async fn main() -> Result<()> {
    let context = SessionContext::new();
    datafusion_bwd::enable(&context);

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("trips.parquet").display().to_string();
    let trips = "SELECT value AS id, 260000 + value * 7919 % 16384 AS lon, 5030000 + value * 104729 % 16381 AS lat, \
                 250 + value % 4000 AS fare FROM range(5000000)";
    context.sql(trips).await?.write_parquet(&path, Default::default(), None).await?;
    context.register_parquet("trips", &path, Default::default()).await?;

    context.sql("SELECT * FROM bwd_decompose('trips', 'lon=12, lat=12')").await?.show().await?;
    let query = "SELECT id, fare FROM trips WHERE lon BETWEEN 268288 AND 270228 AND lat > 5040222";
    context.sql(query).await?.show_limit(5).await?;
    context.sql(&format!("EXPLAIN ANALYZE {query}")).await?.show().await
}
