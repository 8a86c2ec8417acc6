//! INSERT, UPDATE, DELETE and TRUNCATE on a table in memory.
//!
//! Each builds new segments beside the old and publishes them at once, so it is all or nothing.

use std::fmt::Formatter;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::kernels::zip::zip;
use datafusion::arrow::compute::{filter_record_batch, not};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::sink::DataSink;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};
use futures::{StreamExt, TryStreamExt, stream};

use super::filter::{Filter, physical};
use super::leftover::true_rows;
use super::translate::Expression;
use super::{BwdTable, Command, Settings, count_batch, count_schema};
use crate::table::{BatchReader, Execution, Format, Loader, Selection, StoredSegment, spawned};

#[derive(Debug)]
pub(super) struct Sink(pub BwdTable);

impl DisplayAs for Sink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        f.write_str("BwdTable")
    }
}

#[async_trait]
impl DataSink for Sink {
    fn schema(&self) -> &SchemaRef {
        self.0.0.schema.inner()
    }

    async fn write_all(&self, batches: SendableRecordBatchStream, _: &Arc<TaskContext>) -> Result<u64> {
        Ok(self.0.append(batches).await? as u64)
    }
}

/// A DELETE or an UPDATE.
pub(super) struct Change {
    table: BwdTable,
    filters: Vec<Expr>,
    tests: Vec<Expression>,
    /// The new value of each assigned column. `None` deletes.
    assignments: Option<Vec<(usize, Expression)>>,
}

impl Change {
    pub fn plan(
        table: &BwdTable,
        session: &dyn Session,
        name: &'static str,
        filters: Vec<Expr>,
        assignments: Option<Vec<(String, Expr)>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if table.0.files.is_some() {
            return not_impl_err!("{name} is not supported on a table that is backed by files");
        }
        let physical = |expr: &Expr| physical(expr, &table.0.schema, session.execution_props());
        let assignment =
            |(column, value): &(String, Expr)| Ok((table.0.schema.inner().index_of(column)?, physical(value)?));
        let assignments =
            assignments.map(|assignments| assignments.iter().map(assignment).collect::<Result<_>>()).transpose()?;
        let change = Arc::new(Self {
            table: table.clone(),
            tests: filters.iter().map(physical).collect::<Result<_>>()?,
            filters,
            assignments,
        });
        Command::new(name, count_schema(), move |state| Arc::clone(&change).run(state)).plan(session, None)
    }

    async fn run(self: Arc<Self>, state: Arc<SessionState>) -> Result<RecordBatch> {
        self.table.refresh(Some(&*state)).await?;
        let (shared, threads) = (&self.table.0, state.config().target_partitions());
        let _turn = shared.writer.lock().await;
        let execution = Execution::new(&shared.table, Settings::default().with_devices("none").options(threads)).await;
        let filter = Arc::new(Filter::new(execution, &self.filters, &shared.schema, state.execution_props())?);
        let snapshot = &filter.execution.snapshot;
        let jobs = (0..snapshot.segments.len())
            .map(|segment| spawned(Arc::clone(&self).change_segment(Arc::clone(&filter), segment)));
        let mut changed = stream::iter(jobs).buffered(threads).boxed();
        let (mut segments, mut count) = (Vec::new(), 0);
        while let Some((replacements, rows)) = changed.try_next().await? {
            segments.extend(replacements);
            count += rows;
        }
        if count > 0 {
            self.table.replace_segments(&snapshot.format, segments).await?;
        }
        count_batch(count)
    }

    /// What becomes of a segment, and how many of its rows change. The codes tell most segments to be untouched.
    async fn change_segment(
        self: Arc<Self>,
        filter: Arc<Filter>,
        index: usize,
    ) -> Result<(Vec<Arc<StoredSegment>>, usize)> {
        let Filter { execution, selection, leftovers, .. } = &*filter;
        let segment = &execution.snapshot.segments[index];
        let parts =
            selection.0.binary_search_by_key(&index, |part| part.segment).map(|found| selection.0[found].clone());
        let candidates = execution.count(&Selection(parts.into_iter().collect()), 0).await?;
        if candidates == segment.data.rows && leftovers.is_empty() && self.assignments.is_none() {
            return Ok((Vec::new(), candidates));
        } else if candidates > 0
            && let rewritten @ (_, 1..) = self
                .rewrite(&execution.snapshot.format, segment, execution.options.threads.min(selection.0.len()))
                .await?
        {
            return Ok(rewritten);
        }
        Ok((vec![Arc::clone(segment)], 0))
    }

    async fn rewrite(
        &self,
        format: &Arc<Format>,
        segment: &StoredSegment,
        peers: usize,
    ) -> Result<(Vec<Arc<StoredSegment>>, usize)> {
        let (reader, mut loader, mut count) =
            (BatchReader::new(format, format.loaded_columns())?, Loader::new(format, peers), 0);
        for batch in reader.read_range(&segment.data, 0..segment.data.rows) {
            let batch = batch?;
            let mut chosen = BooleanArray::from(vec![true; batch.num_rows()]);
            for test in &self.tests {
                let passing = test.evaluate_selection(&batch, &chosen)?.into_array(batch.num_rows())?;
                chosen = (chosen.values() & &true_rows(&passing)?).into();
            }
            count += chosen.true_count();
            loader.push(self.apply(batch, &chosen)?, None).await?;
        }
        Ok((loader.finish().await?, count))
    }

    fn apply(&self, batch: RecordBatch, chosen: &BooleanArray) -> Result<RecordBatch> {
        let Some(assignments) = &self.assignments else { return Ok(filter_record_batch(&batch, &not(chosen)?)?) };
        let mut columns = batch.columns().to_vec();
        for (column, value) in assignments.iter().filter(|_| chosen.true_count() > 0) {
            let values = value.evaluate_selection(&batch, chosen)?.into_array(batch.num_rows())?;
            columns[*column] = zip(chosen, &values, batch.column(*column))?;
        }
        Ok(RecordBatch::try_new(batch.schema(), columns)?)
    }
}
