//! Reads a listing table's files one by one, through DataFusion's own readers.

use std::sync::Arc;

use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_datafusion_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::datasource::table_schema::TableSchemaBuilder;
use datafusion::execution::TaskContext;
use datafusion::object_store::{ObjectMeta, ObjectStoreExt};
use datafusion::parquet::file::metadata::PageIndexPolicy;
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt, stream};

use super::Listing;
use super::exact::ExactRanges;
use crate::plan::operator::Batches;

/// Attached to a loaded file: how many rows it has.
pub(in crate::plan) struct FileRows(pub usize);

#[derive(Clone)]
pub(in crate::plan) struct FileReader {
    /// A scan of no files.
    template: FileScanConfig,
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
        let parquet = template.file_source.downcast_ref::<ParquetSource>().cloned();
        let mut template = FileScanConfigBuilder::from(template).with_file_groups(Vec::new());
        if let Some(parquet) = parquet {
            let store = Arc::new(ExactRanges(session.runtime_env().object_store(location)?));
            let readers = CachedParquetFileReaderFactory::new(
                store,
                session.runtime_env().cache_manager.get_file_metadata_cache(),
            );
            template = template.with_source(Arc::new(parquet.with_parquet_file_reader_factory(Arc::new(readers))));
        }
        let rows = stock.and_then(|stock| stock.statistics().num_rows.get_value().copied());
        Ok((Self { template: template.build(), is_parquet: options.format.is::<ParquetFormat>() }, rows))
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

    fn name_of(&self, file: &PartitionedFile) -> String {
        format!("{}{}", self.template.object_store_url, file.path())
    }

    /// Errors name the file.
    pub fn read(&self, file: PartitionedFile, columns: &[usize], context: &Arc<TaskContext>) -> Result<Batches> {
        let path = self.name_of(&file);
        let config = FileScanConfigBuilder::from(self.template.clone())
            .with_file(file)
            .with_projection_indices(Some(columns.to_vec()))?;
        let batches = DataSourceExec::from_data_source(config.build()).execute(0, Arc::clone(context))?;
        Ok(batches.map_err(move |error| error.context(format!("cannot read the file {path}"))).boxed())
    }

    /// As [`Self::read`] for some rows of a Parquet file, but fails before it yields a row of any other version of the file.
    pub fn read_unchanged(
        &self,
        file: PartitionedFile,
        columns: &[usize],
        context: &Arc<TaskContext>,
    ) -> Result<Batches> {
        let (store, version) =
            (context.runtime_env().object_store(&self.template.object_store_url)?, Arc::new(file.object_meta.clone()));
        let name = self.name_of(&file);
        let (rows, footers) =
            (self.read(file, columns, context)?, context.runtime_env().cache_manager.get_file_metadata_cache());
        let indexed = (ExactRanges(Arc::clone(&store)), Arc::clone(&version));
        let rows = stream::once(async move {
            // Without a predicate DataFusion leaves the page index unread, and then reads whole column
            // chunks. It does use an index that is in its cache. A file without one is still read.
            let footer = DFParquetMetadata::new(&indexed.0, &indexed.1).with_file_metadata_cache(Some(footers));
            let _ = footer.with_page_index_policy(Some(PageIndexPolicy::Optional)).fetch_metadata().await;
            rows
        });
        let batches = rows.flatten().then(move |batch| {
            let (store, version, name) = (Arc::clone(&store), Arc::clone(&version), name.clone());
            async move {
                match store.head(&version.location).await {
                    Ok(now) if same_version(&now, &version) => batch,
                    _ => exec_err!("the file {name} changed while the query was reading it; run the query again"),
                }
            }
        });
        Ok(batches.boxed())
    }
}

/// Stores report modification times less exactly for one object than in a listing, so a tag counts first.
fn same_version(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    let tag = |meta: &ObjectMeta| meta.e_tag.as_deref().map(|tag| tag.trim_matches('"').to_owned());
    a.size == b.size
        && tag(a).zip(tag(b)).map_or(a.last_modified.timestamp() == b.last_modified.timestamp(), |(a, b)| a == b)
}
