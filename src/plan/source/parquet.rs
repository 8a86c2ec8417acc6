//! Reads from a Parquet file that keeps some of a loaded table's columns.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::cast::as_int64_array;
use datafusion::common::pruning::{PrunableStatistics, PruningStatistics};
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::TaskContext;
use datafusion::functions::core::file_row_index;
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaData};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_optimizer::pruning::PruningPredicate;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;

use super::FileReader;
use crate::cpu::runs_of;
use crate::plan::operator::Batches;
use crate::plan::translate::Expression;

/// Attached to such a file when it is loaded.
pub(in crate::plan) struct Footer {
    /// `None` unless the session collects them.
    pub statistics: Option<Arc<Statistics>>,
    /// The first row of each row group.
    pub group_starts: Vec<usize>,
    /// The reader finds a row's number from its group's ordinal, which not every writer fills in.
    has_ordinals: bool,
}

impl FileReader {
    async fn metadata(
        &self,
        file: &PartitionedFile,
        index: PageIndexPolicy,
        context: &TaskContext,
    ) -> Result<Arc<ParquetMetaData>> {
        let runtime = context.runtime_env();
        DFParquetMetadata::new(&self.store(Some(&file.object_meta), &runtime)?, &file.object_meta)
            .with_file_metadata_cache(Some(runtime.cache_manager.get_file_metadata_cache()))
            .with_page_index_policy(Some(index))
            .fetch_metadata()
            .await
    }

    pub(super) async fn footer(&self, file: &PartitionedFile, context: &TaskContext) -> Option<Footer> {
        let metadata = self.metadata(file, PageIndexPolicy::Skip, context).await.ok()?;
        let statistics =
            || DFParquetMetadata::statistics_from_parquet_metadata(&metadata, self.template.file_schema()).ok();
        let groups = metadata.row_groups().iter();
        let starts =
            groups.clone().scan(0, |end, group| Some(std::mem::replace(end, *end + group.num_rows() as usize)));
        Some(Footer {
            statistics: context.session_config().collect_statistics().then(statistics).flatten().map(Arc::new),
            group_starts: starts.collect(),
            has_ordinals: groups.zip(0..).all(|(group, place)| group.ordinal().map(i64::from) == Some(place)),
        })
    }

    /// As [`Self::read`], but fails rather than yield a row of any other version of the file.
    pub async fn read_unchanged(
        &self,
        file: PartitionedFile,
        columns: &[usize],
        context: &Arc<TaskContext>,
    ) -> Result<Batches> {
        // Without a predicate DataFusion leaves the page index unread, and then reads whole column
        // chunks. It does use an index that is in its cache. A file without one is still read.
        _ = self.metadata(&file, PageIndexPolicy::Optional, context).await;
        self.clone().checking(Some(&file.object_meta), &context.runtime_env())?.read(file, columns, context)
    }

    /// Whether each file's statistics allow a row that passes. No file is opened.
    pub fn may_match<'a>(
        &self,
        files: impl Iterator<Item = &'a PartitionedFile>,
        filter: &PruningPredicate,
    ) -> Vec<bool> {
        let schema = self.template.file_schema();
        let statistics = files.map(|file| {
            let known = file.extension::<Footer>().and_then(|footer| footer.statistics.clone());
            known.unwrap_or_else(|| Arc::new(Statistics::new_unknown(schema)))
        });
        let files = PrunableStatistics::new(statistics.collect(), Arc::clone(schema));
        filter.prune(&files).unwrap_or_else(|_| vec![true; files.num_containers()])
    }

    /// The selected rows of a file that its statistics, page index and Bloom filters do not rule out for `filter`, in
    /// order. No column is read. `None` where that cannot be told.
    pub async fn possible_rows(
        &self,
        file: PartitionedFile,
        filter: Expression,
        context: &Arc<TaskContext>,
    ) -> Option<Vec<Range<usize>>> {
        file.extension::<Footer>().filter(|footer| footer.has_ordinals)?;
        let template = self.clone().checking(Some(&file.object_meta), &context.runtime_env()).ok()?.template;
        let source =
            template.file_source.downcast_ref::<ParquetSource>()?.with_predicate(filter).with_pushdown_filters(false);
        let options = Arc::clone(context.session_config().options());
        let number = ScalarFunctionExpr::try_new(file_row_index(), Vec::new(), template.file_schema(), options).ok()?;
        let numbers = ProjectionExprs::new([ProjectionExpr::new(Arc::new(number), "row")]);
        let config = FileScanConfigBuilder::from(template).with_source(Arc::new(source)).with_file(file).build();
        let scan = DataSourceExec::new(config.try_swapping_with_projection(&numbers).ok()??);
        let (mut batches, mut runs) = (scan.execute(0, Arc::clone(context)).ok()?, Vec::new());
        while let Some(batch) = batches.try_next().await.ok()? {
            runs.extend(runs_of(as_int64_array(batch.column(0)).ok()?.values(), |row| row as usize));
        }
        runs.is_sorted_by_key(|run| run.start).then_some(runs)
    }
}
