//! Reads a listing table's files one by one, through DataFusion's own readers.

use std::sync::Arc;

use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, exec_datafusion_err, internal_datafusion_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::datasource::table_schema::TableSchemaBuilder;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::ObjectMeta;
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt};

use super::Listing;
use super::checked::CheckedStore;
use crate::plan::operator::Batches;

#[derive(Clone)]
pub(in crate::plan) struct FileReader {
    /// A scan of no files.
    pub(super) template: FileScanConfig,
    pub is_parquet: bool,
}

fn scan_config(plan: &Arc<dyn ExecutionPlan>) -> Option<&FileScanConfig> {
    plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref()
}

impl FileReader {
    /// Arrow files come in two layouts, and `first_file` tells which. Also returns the table's rows, where its files' statistics tell.
    pub async fn new(
        listing: &Listing,
        first_file: Option<PartitionedFile>,
        session: &dyn Session,
    ) -> Result<(Self, Option<usize>)> {
        let (is_share, listing) = (listing.share.lock().is_some(), &listing.table);
        let (options, schema) = (listing.options(), listing.schema());
        let (file_fields, partition_fields) =
            schema.fields().split_at(schema.fields().len() - options.table_partition_cols.len());
        let file_schema = Arc::new(schema.project(&(0..file_fields.len()).collect::<Vec<_>>())?);
        let source = options.format.file_source(
            TableSchemaBuilder::from(&file_schema).with_table_partition_cols(partition_fields.to_vec()).build(),
        );
        let location =
            listing.table_paths().first().ok_or_else(|| exec_datafusion_err!("the table has no location"))?;
        // Only stock's own scan shows how the table adapts its files' schemas. A bad file is reported when it is read.
        // It may open any of the files, which a worker must not.
        let stock = if is_share { None } else { listing.scan(session, None, &[], None).await.ok() };
        let stock = stock.as_ref().and_then(scan_config);
        let config = FileScanConfigBuilder::new(location.object_store(), source)
            .with_expr_adapter(stock.and_then(|stock| stock.expr_adapter_factory.clone()));
        let is_empty = first_file.is_none();
        let config = config.with_file_group(first_file.into_iter().collect()).build();
        let template = match options.format.create_physical_plan(session, config.clone()).await {
            Err(_) if is_empty => config,
            plan => {
                scan_config(&plan?).ok_or_else(|| internal_datafusion_err!("the format does not scan files"))?.clone()
            }
        };
        let template = FileScanConfigBuilder::from(template).with_file_groups(Vec::new()).build();
        let rows = stock.and_then(|stock| stock.statistics().num_rows.get_value().copied());
        let reader = Self { template, is_parquet: options.format.is::<ParquetFormat>() };
        Ok((reader.checking(None, session.runtime_env())?, rows))
    }

    /// Cuts `files` into about equal shares, in order. Large files are cut into byte ranges where their format allows.
    pub fn shares(&self, files: Vec<PartitionedFile>, session: &dyn Session) -> Result<Vec<Vec<PartitionedFile>>> {
        let (count, files) = (session.config().target_partitions(), FileGroup::new(files));
        let config = FileScanConfigBuilder::from(self.template.clone()).with_file_group(files.clone()).build();
        let cut = config.repartitioned(count, session.config_options().optimizer.repartition_file_min_size, None)?;
        let groups = cut
            .and_then(|cut| Some(cut.downcast_ref::<FileScanConfig>()?.file_groups.clone()))
            .unwrap_or_else(|| files.split_files(count));
        Ok(groups.into_iter().map(FileGroup::into_inner).collect())
    }

    /// Errors name the file.
    pub fn read(&self, file: PartitionedFile, columns: &[usize], context: &Arc<TaskContext>) -> Result<Batches> {
        let path = format!("{}{}", self.template.object_store_url, file.path());
        let config = FileScanConfigBuilder::from(self.template.clone())
            .with_file(file)
            .with_projection_indices(Some(columns.to_vec()))?;
        let batches = DataSourceExec::from_data_source(config.build()).execute(0, Arc::clone(context))?;
        Ok(batches.map_err(move |error| error.context(format!("cannot read the file {path}"))).boxed())
    }

    pub(super) fn store(&self, version: Option<&ObjectMeta>, runtime: &RuntimeEnv) -> Result<CheckedStore> {
        Ok(CheckedStore { store: runtime.object_store(&self.template.object_store_url)?, version: version.cloned() })
    }

    /// A reader of Parquet files that fails rather than panics on one that was replaced, and reads only `version`, if given.
    pub(super) fn checking(mut self, version: Option<&ObjectMeta>, runtime: &RuntimeEnv) -> Result<Self> {
        if let Some(parquet) = self.template.file_source.downcast_ref::<ParquetSource>().cloned() {
            let (store, footers) = (self.store(version, runtime)?, runtime.cache_manager.get_file_metadata_cache());
            let readers = CachedParquetFileReaderFactory::new(Arc::new(store), footers);
            self.template.file_source = Arc::new(parquet.with_parquet_file_reader_factory(Arc::new(readers)));
        }
        Ok(self)
    }
}
