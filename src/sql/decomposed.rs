//! A decomposed table, in this process or on a cluster's workers.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
#[cfg(feature = "cluster")]
use datafusion::datasource::listing::ListingTable;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionConfig;

#[cfg(feature = "cluster")]
use crate::cluster::{Coordinator, SpreadTable, with_worker, with_worker_column};
use crate::plan::{BwdTable, Split, describe_devices};

#[derive(Clone, Debug)]
pub(super) enum Decomposed {
    Here(BwdTable),
    #[cfg(feature = "cluster")]
    Spread(SpreadTable),
}

#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
impl Decomposed {
    pub fn of(table: &Arc<dyn TableProvider>) -> Option<Self> {
        #[cfg(feature = "cluster")]
        if let Some(table) = table.downcast_ref::<SpreadTable>() {
            return Some(Self::Spread(table.clone()));
        }
        table.downcast_ref().cloned().map(Self::Here)
    }

    pub async fn new(source: &dyn TableProvider, name: &str, split: &Split, state: &SessionState) -> Result<Self> {
        #[cfg(feature = "cluster")]
        if let Some((coordinator, files)) = Coordinator::of(state.config()).zip(source.downcast_ref::<ListingTable>()) {
            let table = SpreadTable::new(coordinator, files, name, state.config_options())?;
            return table.resplit(split, state).await.map(|()| Self::Spread(table));
        }
        BwdTable::from_provider(source, None, split, state).await.map(Self::Here)
    }

    pub fn provider(&self) -> Arc<dyn TableProvider> {
        match self.clone() {
            Self::Here(table) => Arc::new(table),
            #[cfg(feature = "cluster")]
            Self::Spread(table) => Arc::new(table),
        }
    }

    /// Takes in what has changed at the source. Workers do so with each request.
    pub async fn refresh(&self, state: Option<&SessionState>) -> Result<()> {
        match self {
            Self::Here(table) => table.refresh(state.map(|state| state as _)).await,
            #[cfg(feature = "cluster")]
            Self::Spread(_) => Ok(()),
        }
    }

    pub async fn resplit(&self, split: &Split, state: &SessionState) -> Result<()> {
        self.refresh(Some(state)).await?;
        match self {
            Self::Here(table) => table.resplit(split, Some(state)).await,
            #[cfg(feature = "cluster")]
            Self::Spread(table) => table.resplit(split, state).await,
        }
    }

    /// Its rows of `bwd_columns()`.
    pub async fn describe(&self, name: &str, state: &SessionState) -> Result<RecordBatch> {
        match self {
            Self::Here(table) => local_report(table.describe(name)?, state.config()),
            #[cfg(feature = "cluster")]
            Self::Spread(table) => table.describe(name, state).await,
        }
    }
}

/// On a cluster, a report says which worker each row is about.
#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
pub(super) fn report_schema(schema: SchemaRef, config: &SessionConfig) -> SchemaRef {
    #[cfg(feature = "cluster")]
    if Coordinator::of(config).is_some() {
        return with_worker_column(&schema);
    }
    schema
}

#[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
fn local_report(report: RecordBatch, config: &SessionConfig) -> Result<RecordBatch> {
    #[cfg(feature = "cluster")]
    if Coordinator::of(config).is_some() {
        return with_worker(&report, None);
    }
    Ok(report)
}

/// The rows of `bwd_devices()`.
pub(super) async fn all_devices(state: Arc<SessionState>) -> Result<RecordBatch> {
    let own = local_report(describe_devices(state.config_options()).await?, state.config())?;
    #[cfg(feature = "cluster")]
    if let Some(coordinator) = Coordinator::of(state.config()) {
        let remote = coordinator.devices(state.task_ctx()).await?;
        return Ok(datafusion::arrow::compute::concat_batches(&own.schema(), [&own, &remote])?);
    }
    Ok(own)
}
