//! Turns a selection into a stream of batches.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};

use super::fetch::Fetcher;
use super::filter::Filter;
use super::leftover::{Hints, Leftover};
use super::operator::{Batches, counted};
use super::resize::resized;
use super::source::FileReader;
use crate::column::{Segment, has_narrow_keys};
use crate::cpu::TILE_ROWS;
use crate::table::{BatchReader, Execution, Piece, Selection, Task};

/// Tokio's own budget counts batches, and a selective scan may work for long without making one.
const YIELD_AFTER: Duration = Duration::from_millis(2);

/// The same items, with pauses in which a dropped query ends and other tasks run.
fn yielding<T>(items: impl Stream<Item = T>) -> impl Stream<Item = T> {
    let mut resumed = Instant::now();
    items.then(move |item| {
        let is_due = resumed.elapsed() > YIELD_AFTER;
        if is_due {
            resumed = Instant::now();
        }
        async move {
            if is_due {
                tokio::task::yield_now().await;
            }
            item
        }
    })
}

/// Makes the batches of a scan.
pub(super) struct Output {
    execution: Arc<Execution>,
    pub schema: SchemaRef,
    /// The table's column for each of the output's.
    pub projection: Vec<usize>,
    /// Reads the projection and then the columns that only `late_filters` need.
    reader: BatchReader,
    fetcher: Option<Arc<Fetcher>>,
    /// Leftover filters that run before the projection is decoded.
    early_filters: Vec<Arc<Leftover>>,
    /// Those of a scan that fetches from files, which is told all its rows beforehand. Each has its columns' places.
    late_filters: Vec<(Vec<usize>, Arc<Leftover>)>,
    /// What `early_filters` and `reader` read.
    host_columns: Vec<usize>,
    /// Not where a column's arrays each have their own dictionary, whose keys could overflow.
    can_join: bool,
    files: Option<FileReader>,
    empty: OnceLock<RecordBatch>,
}

impl Output {
    pub fn new(filter: &Filter, projection: Vec<usize>, files: Option<&FileReader>) -> Result<Self> {
        let format = &filter.execution.snapshot.format;
        let mut columns = projection.clone();
        for &column in filter.leftovers.iter().flat_map(|leftover| &leftover.columns) {
            columns.extend((!columns.contains(&column)).then_some(column));
        }
        let (mut fetcher, mut early_filters, mut late_filters) = (None, filter.leftovers.clone(), Vec::new());
        if let Some(files) = files.filter(|_| columns.iter().any(|&column| !format.loaded[column])) {
            fetcher = Some(Arc::new(Fetcher::new(files, format, &columns)?));
            let place = |column: &usize| columns.iter().position(|other| other == column);
            let placed = |leftover: Arc<Leftover>| (leftover.columns.iter().filter_map(place).collect(), leftover);
            late_filters = early_filters.drain(..).map(placed).collect();
        } else {
            columns.truncate(projection.len());
        }
        columns.retain(|&column| format.loaded[column]);
        let host_columns =
            early_filters.iter().flat_map(|leftover| &leftover.columns).chain(&columns).copied().collect();
        let uncoded = projection.iter().filter(|&&column| filter.execution.snapshot.columns[column].domain.is_err());
        let uncoded = format.schema.project(&Vec::from_iter(uncoded.copied()))?;
        let can_join = !uncoded.flattened_fields().iter().any(|field| has_narrow_keys(field.data_type()));
        Ok(Self {
            execution: Arc::clone(&filter.execution),
            schema: Arc::new(format.schema.project(&projection)?),
            projection,
            reader: BatchReader::new(format, columns)?,
            fetcher,
            early_filters,
            late_filters,
            host_columns,
            can_join,
            files: files.cloned(),
            empty: OnceLock::new(),
        })
    }

    /// The same rows with other columns.
    pub fn projected(&self, filter: &Filter, projection: Vec<usize>) -> Result<Self> {
        Self::new(filter, projection, self.files.as_ref())
    }

    pub fn fetches(&self) -> bool {
        self.fetcher.is_some()
    }

    /// The matching rows of `selection`, in order, but for some that fail `hints`. `whole` and `few` are as in
    /// [`Execution::select`].
    pub fn batches(
        self: &Arc<Self>,
        selection: &Selection,
        hints: Hints,
        whole: usize,
        few: bool,
        context: &Arc<TaskContext>,
    ) -> Batches {
        let (this, context) = (Arc::clone(self), Arc::clone(context));
        // Fetching opens a file's pages once for all of a segment's rows.
        let together = self.fetches();
        let groups = self.execution.select(selection, whole, &self.host_columns, few).map_ok(move |tasks| {
            let mut groups: Vec<Vec<Task>> = Vec::new();
            for task in tasks {
                match groups.last_mut().filter(|group| together && group[0].part.segment == task.part.segment) {
                    Some(group) => group.push(task),
                    None => groups.push(vec![task]),
                }
            }
            stream::iter(groups).map(Result::<_>::Ok)
        });
        let read = move |tasks| Arc::clone(&this).read(tasks, Arc::clone(&hints), Arc::clone(&context)).map(Ok);
        let batches = yielding(groups.try_flatten()).and_then(read);
        let this = Arc::clone(self);
        yielding(batches.try_flatten()).map(move |batch| this.finish(batch?)).boxed()
    }

    /// The rows of some tasks of one segment.
    async fn read(self: Arc<Self>, tasks: Vec<Task>, hints: Hints, context: Arc<TaskContext>) -> Batches {
        let Execution { snapshot, metrics, .. } = &*self.execution;
        let segment = Arc::clone(&snapshot.segments[tasks[0].part.segment]);
        let mut pieces: Vec<_> = tasks.iter().flat_map(|task| task.pieces(snapshot, metrics)).collect();
        let mut fetching = None;
        if let Some(fetcher) = &self.fetcher {
            let filters = Vec::from_iter(self.late_filters.iter().map(|(_, filter)| filter).chain(&*hints));
            pieces = fetcher.prune(&segment, pieces, &filters, &metrics.pruned_rows, &context).await;
            fetching = Some(fetcher.start(&segment, &pieces, &context));
        }
        let (this, batch_size) = (Arc::clone(&self), context.session_config().batch_size());
        let limit = batch_size.max(TILE_ROWS / 4);
        let (source, reads_arrays) = (Arc::clone(&segment), segment.data.has_arrays(&self.host_columns));
        // Arrays that stayed Arrow are then handed out whole.
        let cut = move |piece: Piece| piece.split(limit, if reads_arrays { &source.data.batch_ends } else { &[] });
        let batches = pieces.into_iter().flat_map(cut).map(move |piece| {
            let _timer = this.execution.metrics.output_time.timer();
            this.decode(&segment.data, piece, &hints, batch_size).map(|batches| stream::iter(batches).map(Ok))
        });
        let batches = stream::iter(batches).try_flatten().boxed();
        match fetching {
            Some(fetching) => fetching.join(batches),
            None => batches,
        }
    }

    /// Leftover filters run one at a time, so that a later one can skip the rows that an earlier one drops.
    fn decode(
        &self,
        segment: &Segment,
        mut piece: Piece,
        hints: &[Arc<Leftover>],
        batch_size: usize,
    ) -> Result<Vec<RecordBatch>> {
        for filter in &self.early_filters {
            filter.narrow(segment, &mut piece)?;
        }
        // A hint pays only if it spares other columns, and fetched rows must all find their loaded ones.
        for hint in hints.iter().filter(|hint| !self.fetches() && self.projection.len() > hint.columns.len()) {
            // It may fail on a row that never reaches its sort.
            _ = hint.narrow(segment, &mut piece);
        }
        if piece.rows.count() == 0 {
            return Ok(vec![self.no_rows()]);
        }
        let join = self.can_join && piece.rows.count() <= batch_size;
        if join { self.reader.read_joined(segment, &piece) } else { self.reader.read(segment, &piece) }
    }

    /// Even without rows, a batch lets a dropped query end.
    fn no_rows(&self) -> RecordBatch {
        self.empty.get_or_init(|| RecordBatch::new_empty(Arc::clone(&self.schema))).clone()
    }

    fn finish(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for (index, (places, leftover)) in self.late_filters.iter().enumerate() {
            let passing = leftover.test(&batch.project(places)?)?;
            if index + 1 == self.late_filters.len() {
                batch = batch.project(&(0..self.projection.len()).collect::<Vec<_>>())?;
            }
            batch = filter_record_batch(&batch, &passing.into())?;
            if batch.num_rows() == 0 {
                return Ok(self.no_rows());
            }
        }
        Ok(batch)
    }

    /// An operator's output: `batches` cut to the batch size and to `limit`, small ones joined if `join`.
    pub fn stream(
        &self,
        batches: Batches,
        limit: Option<usize>,
        join: bool,
        partition: usize,
        context: &TaskContext,
    ) -> SendableRecordBatchStream {
        let size = context.session_config().batch_size();
        let batches = resized(batches, Arc::clone(&self.schema), size, limit, join && self.can_join);
        counted(&self.execution, Arc::clone(&self.schema), batches, partition)
    }
}
