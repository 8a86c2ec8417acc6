//! Reads the columns that stay in Parquet, for the chosen rows alone.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::execution::TaskContext;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt, stream};

use super::leftover::Leftover;
use super::operator::Batches;
use super::source::FileReader;
use crate::table::{Format, Origin, Piece, StoredSegment};

pub(super) struct Fetcher {
    files: FileReader,
    unloaded: Vec<usize>,
    /// For each column of the result, whether it is loaded.
    loaded: Vec<bool>,
    schema: SchemaRef,
}

/// The unloaded columns of some rows, on their way from the files.
pub(super) struct Fetching {
    fetcher: Arc<Fetcher>,
    fetched: Batches,
}

impl Fetcher {
    pub fn new(files: &FileReader, format: &Format, columns: &[usize]) -> Result<Self> {
        Ok(Self {
            files: files.clone(),
            unloaded: columns.iter().copied().filter(|&column| !format.loaded[column]).collect(),
            loaded: columns.iter().map(|&column| format.loaded[column]).collect(),
            schema: Arc::new(format.schema.project(columns)?),
        })
    }

    /// Drops the rows that the files' own indexes rule out for `filters`, and counts them in `pruned`.
    pub async fn prune(
        &self,
        segment: &StoredSegment,
        pieces: Vec<Piece>,
        filters: &[&Arc<Leftover>],
        pruned: &Count,
        context: &Arc<TaskContext>,
    ) -> Vec<Piece> {
        let useful = filters.iter().filter(|filter| filter.pruning.is_some()).map(|filter| Arc::clone(&filter.expr));
        let Some(filter) = conjunction_opt(useful) else { return pieces };
        let (mut reads, mut possible) = (reads(segment, &pieces), Vec::new());
        for pruning in filters.iter().filter_map(|filter| filter.pruning.as_ref()) {
            let mut kept = self.files.may_match(reads.iter().map(|read| &*read.file), pruning).into_iter();
            reads.retain(|_| kept.next() != Some(false));
        }
        for read @ Read { in_file, in_segment, .. } in &reads {
            let runs = self.files.possible_rows(read.selected(), Arc::clone(&filter), context).await;
            possible.extend(moved(&runs.unwrap_or_else(|| vec![in_file.clone()]), in_file, *in_segment));
        }
        if possible.is_empty() {
            pruned.add(pieces.iter().map(|piece| piece.rows.count()).sum());
            return Vec::new();
        }
        let within = |mut piece: Piece| {
            let is_whole = |run: &Range<usize>| {
                moved(&possible, run, 0).map(|part| part.len()).sum::<usize>()
                    == run.len().min(segment.data.rows - run.start)
            };
            if piece.rows.cover().iter().all(is_whole) {
                return Some(piece);
            }
            let mut flags = BooleanBufferBuilder::new(piece.rows.count());
            for run in piece.rows.runs() {
                let start = flags.len();
                for kept in moved(&possible, &run, start) {
                    flags.append_n(kept.start - flags.len(), false);
                    flags.append_n(kept.len(), true);
                }
                flags.append_n(start + run.len() - flags.len(), false);
            }
            let flags = flags.finish();
            pruned.add(flags.len() - flags.count_set_bits());
            piece.retain(&flags);
            flags.has_true().then_some(piece)
        };
        pieces.into_iter().filter_map(within).collect()
    }

    pub fn start(self: &Arc<Self>, segment: &StoredSegment, pieces: &[Piece], context: &Arc<TaskContext>) -> Fetching {
        let (this, context) = (Arc::clone(self), Arc::clone(context));
        let fetched = stream::iter(reads(segment, pieces)).then(move |read| {
            let (this, context) = (Arc::clone(&this), Arc::clone(&context));
            async move { this.files.read_unchanged(read.selected(), &this.unloaded, &context).await }
        });
        let mut flags = BooleanBufferBuilder::new(0);
        pieces.iter().for_each(|piece| piece.rows.flag_in_cover(&mut flags));
        let (flags, mut done) = (flags.finish(), 0);
        let chosen = fetched.try_flatten().map(move |batch| {
            let batch = batch?;
            done += batch.num_rows();
            if done > flags.len() {
                return exec_err!("a Parquet file has more rows than when it was decomposed");
            }
            Ok(filter_record_batch(&batch, &flags.slice(done - batch.num_rows(), batch.num_rows()).into())?)
        });
        Fetching { fetcher: Arc::clone(self), fetched: chosen.boxed() }
    }
}

/// The chosen rows of a segment that come from one stretch of a file.
struct Read {
    file: Arc<PartitionedFile>,
    file_rows: usize,
    /// The cover of those rows in the file. Parquet is slow to pick many short runs.
    runs: Vec<Range<usize>>,
    /// The whole stretch, and where it starts in the segment.
    in_file: Range<usize>,
    in_segment: usize,
}

impl Read {
    /// The file with the runs selected.
    fn selected(&self) -> PartitionedFile {
        let rows = RowSelection::from_consecutive_ranges(self.runs.iter().cloned(), self.file_rows);
        PartitionedFile::clone(&self.file).with_extension(ParquetRowSelection::new(rows))
    }
}

fn reads(segment: &StoredSegment, pieces: &[Piece]) -> Vec<Read> {
    let chosen: Vec<_> = pieces.iter().flat_map(|piece| piece.rows.cover()).collect();
    let mut end = 0;
    let read = |origin: &Origin| {
        let (in_segment, in_file) = (end, origin.first_row..origin.first_row + origin.rows);
        end += origin.rows;
        let runs = Vec::from_iter(moved(&chosen, &(in_segment..end), in_file.start));
        (!runs.is_empty()).then(|| Read {
            file: Arc::clone(&origin.file),
            file_rows: origin.file_rows,
            runs,
            in_file,
            in_segment,
        })
    };
    segment.origins.iter().filter_map(read).collect()
}

/// The parts of the ascending `runs` that lie in `window`, numbered as if it began at `start`.
fn moved<'a>(
    runs: &'a [Range<usize>],
    window: &Range<usize>,
    start: usize,
) -> impl Iterator<Item = Range<usize>> + use<'a> {
    let (low, high) = (window.start, window.end);
    let inside = runs[runs.partition_point(|run| run.end <= low)..].iter().take_while(move |run| run.start < high);
    inside.map(move |run| start + run.start.max(low) - low..start + run.end.min(high) - low)
}

impl Fetching {
    /// Puts the fetched columns beside the loaded ones of the same rows.
    pub fn join(self, loaded: Batches) -> Batches {
        let empty = RecordBatch::new_empty(Arc::clone(&self.fetcher.schema));
        let state = ([loaded, self.fetched], [empty.clone(), empty], self.fetcher);
        let batches = stream::try_unfold(state, |(mut inputs, mut rests, fetcher)| async move {
            for (side, (input, rest)) in inputs.iter_mut().zip(&mut rests).enumerate() {
                while rest.num_rows() == 0 {
                    match input.try_next().await? {
                        Some(batch) => *rest = batch,
                        None if side == 0 => return Ok(None),
                        None => return exec_err!("a Parquet file has fewer rows than when it was decomposed"),
                    }
                }
            }
            let rows = rests[0].num_rows().min(rests[1].num_rows());
            let mut sides = rests.each_ref().map(|rest| rest.columns().iter());
            let columns = fetcher
                .loaded
                .iter()
                .filter_map(|&loaded| sides[usize::from(!loaded)].next())
                .map(|array| array.slice(0, rows));
            let batch = RecordBatch::try_new(Arc::clone(&fetcher.schema), columns.collect())?;
            Ok(Some((batch, (inputs, rests.map(|rest| rest.slice(rows, rest.num_rows() - rows)), fetcher))))
        });
        batches.boxed()
    }
}
