//! Reads a listing table's files one by one, through DataFusion's own readers.

use std::ops::Range;
use std::sync::Arc;

use datafusion::catalog::{Session, TableProvider};
use datafusion::common::cast::as_int64_array;
use datafusion::common::{Result, Statistics, exec_datafusion_err, exec_err, internal_datafusion_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::datasource::table_schema::TableSchemaBuilder;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::functions::core::file_row_index;
use datafusion::object_store::{ObjectMeta, ObjectStoreExt};
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaData};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt};

use super::Listing;
use super::exact::ExactRanges;
use crate::cpu::runs_of;
use crate::plan::operator::Batches;
use crate::plan::translate::Expression;

/// Attached to a loaded file: how many rows it has.
pub(in crate::plan) struct FileRows(pub usize);

/// Attached to a loaded file that keeps some columns: what its footer says.
pub(in crate::plan) struct FileStatistics(pub Statistics);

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

    fn name_of(&self, file: &ObjectMeta) -> String {
        format!("{}{}", self.template.object_store_url, file.location)
    }

    /// Errors name the file.
    pub fn read(&self, file: PartitionedFile, columns: &[usize], context: &Arc<TaskContext>) -> Result<Batches> {
        let path = self.name_of(&file.object_meta);
        let config = FileScanConfigBuilder::from(self.template.clone())
            .with_file(file)
            .with_projection_indices(Some(columns.to_vec()))?;
        let batches = DataSourceExec::from_data_source(config.build()).execute(0, Arc::clone(context))?;
        Ok(batches.map_err(move |error| error.context(format!("cannot read the file {path}"))).boxed())
    }

    async fn footer(
        &self,
        file: &PartitionedFile,
        index: PageIndexPolicy,
        runtime: &RuntimeEnv,
    ) -> Result<Arc<ParquetMetaData>> {
        let store = ExactRanges(runtime.object_store(&self.template.object_store_url)?);
        DFParquetMetadata::new(&store, &file.object_meta)
            .with_file_metadata_cache(Some(runtime.cache_manager.get_file_metadata_cache()))
            .with_page_index_policy(Some(index))
            .fetch_metadata()
            .await
    }

    /// What a Parquet file's footer says of its columns, if the session collects that.
    pub async fn statistics(&self, file: &PartitionedFile, context: &TaskContext) -> Option<FileStatistics> {
        context.session_config().collect_statistics().then_some(())?;
        let footer = self.footer(file, PageIndexPolicy::Skip, &context.runtime_env()).await.ok()?;
        DFParquetMetadata::statistics_from_parquet_metadata(&footer, self.template.file_schema())
            .ok()
            .map(FileStatistics)
    }

    async fn check_unchanged(&self, version: &ObjectMeta, context: &TaskContext) -> Result<()> {
        match context.runtime_env().object_store(&self.template.object_store_url)?.head(&version.location).await {
            Ok(now) if same_version(&now, version) => Ok(()),
            _ => exec_err!(
                "the file {} changed while the query was reading it; run the query again",
                self.name_of(version)
            ),
        }
    }

    /// As [`Self::read`] for some rows of a Parquet file, but fails before it yields a row of any other version of the file.
    pub async fn read_unchanged(
        self: Arc<Self>,
        file: PartitionedFile,
        columns: &[usize],
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        // Without a predicate DataFusion leaves the page index unread, and then reads whole column
        // chunks. It does use an index that is in its cache. A file without one is still read.
        _ = self.footer(&file, PageIndexPolicy::Optional, &context.runtime_env()).await;
        let version = Arc::new(file.object_meta.clone());
        let batches = self.read(file, columns, &context)?.then(move |batch| {
            let (this, version, context) = (Arc::clone(&self), Arc::clone(&version), Arc::clone(&context));
            async move { this.check_unchanged(&version, &context).await.and(batch) }
        });
        Ok(batches.boxed())
    }

    /// The selected rows of a Parquet file that its statistics, page index and Bloom filters do not rule out for
    /// `filter`, in order. No column is read. `None` where that cannot be told.
    pub async fn possible_rows(
        &self,
        file: PartitionedFile,
        filter: Expression,
        context: &Arc<TaskContext>,
    ) -> Option<Vec<Range<usize>>> {
        let footer = self.footer(&file, PageIndexPolicy::Optional, &context.runtime_env()).await.ok()?;
        // The reader finds a row's number from these, which not every writer fills in.
        let mut ordinals = footer.row_groups().iter().map(|group| group.ordinal().map(i64::from)).zip(0..);
        ordinals.all(|(ordinal, place)| ordinal == Some(place)).then_some(())?;

        let source = self.template.file_source.downcast_ref::<ParquetSource>()?;
        let source = source.with_predicate(filter).with_pushdown_filters(false);
        let version = file.object_meta.clone();
        let config = FileScanConfigBuilder::from(self.template.clone()).with_source(Arc::new(source)).with_file(file);
        let options = Arc::clone(context.session_config().options());
        let number =
            ScalarFunctionExpr::try_new(file_row_index(), Vec::new(), self.template.file_schema(), options).ok()?;
        let numbers = ProjectionExprs::new([ProjectionExpr::new(Arc::new(number), "row")]);
        let scan = DataSourceExec::new(config.build().try_swapping_with_projection(&numbers).ok()??);
        let (mut batches, mut runs) = (scan.execute(0, Arc::clone(context)).ok()?, Vec::new());
        while let Some(batch) = batches.try_next().await.ok()? {
            runs.extend(runs_of(as_int64_array(batch.column(0)).ok()?.values(), |row| row as usize));
        }
        self.check_unchanged(&version, context).await.ok()?;
        runs.is_sorted_by_key(|run| run.start).then_some(runs)
    }
}

/// Stores report modification times less exactly for one object than in a listing, so a tag counts first.
fn same_version(a: &ObjectMeta, b: &ObjectMeta) -> bool {
    let tag = |meta: &ObjectMeta| meta.e_tag.as_deref().map(|tag| tag.trim_matches('"').to_owned());
    a.size == b.size
        && tag(a).zip(tag(b)).map_or(a.last_modified.timestamp() == b.last_modified.timestamp(), |(a, b)| a == b)
}
