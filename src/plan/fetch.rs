//! Reads the columns that stay in Parquet, for the chosen rows alone.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::execution::TaskContext;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use futures::{StreamExt, TryStreamExt, stream};

use super::operator::Batches;
use super::source::{FileReader, FileRows};
use crate::table::{Format, Piece, StoredSegment};

#[derive(Clone)]
pub(super) struct Fetcher {
    files: FileReader,
    unloaded: Vec<usize>,
    /// For each column of the result, whether it is loaded.
    loaded: Arc<[bool]>,
    schema: SchemaRef,
}

/// The unloaded columns of some rows, on their way from the files.
pub(super) struct Fetching {
    fetcher: Fetcher,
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

    pub fn start(&self, segment: &StoredSegment, pieces: &[Piece], context: &Arc<TaskContext>) -> Fetching {
        let rows: Vec<u32> = pieces.iter().flat_map(|piece| piece.rows.to_list()).collect();
        let (mut rows, mut start, mut reads) = (&rows[..], 0, Vec::new());
        for origin in &segment.origins {
            let here =
                rows.split_off(..rows.partition_point(|&row| (row as usize) < start + origin.rows)).unwrap_or_default();
            if let (false, Some(FileRows(file_rows))) = (here.is_empty(), origin.file.extension()) {
                let in_file = |row: u32| origin.first_row + (row as usize - start);
                let runs = here.chunk_by(|a, b| a + 1 == *b).map(|run| in_file(run[0])..in_file(run[0]) + run.len());
                reads.push(
                    (*origin.file).clone().with_extension(ParquetRowSelection::new(
                        RowSelection::from_consecutive_ranges(runs, *file_rows),
                    )),
                );
            }
            start += origin.rows;
        }
        let (this, context) = (self.clone(), Arc::clone(context));
        let fetched = stream::iter(reads)
            .map(move |file| this.files.read_unchanged(file, &this.unloaded, &context))
            .try_flatten();
        Fetching { fetcher: self.clone(), fetched: fetched.boxed() }
    }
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
