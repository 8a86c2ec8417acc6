//! Batches in, segments out, on all cores.
//!
//! Batches are narrowed as they arrive and then dropped, so only the segments in the making are
//! held beside the result.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options, concat_batches};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::common::{DFSchema, Result, exec_err};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::rewrite::SMALL_SEGMENT_ROWS;
use super::{BatchReader, Format, Origin, StoredSegment, on_pool};
use crate::column::{Lot, SEGMENT_ROWS, Segment};

/// Rows narrowed in one job.
const JOB_ROWS: usize = 1 << 17;
/// Smaller batches are joined, or each would cost more than its rows.
const TINY_BATCH_ROWS: usize = 512;
/// Narrowed rows that all loaders of a table hold together. Wide rows end their segments early.
const STAGED_BYTES: usize = 512 << 20;

pub(crate) struct Loader {
    format: Arc<Format>,
    /// Of the loaded columns.
    schema: SchemaRef,
    /// As in [`Segment::new`].
    by_bits: Arc<[usize]>,
    /// Threads that this loader may keep busy.
    threads: usize,
    /// Its share of [`STAGED_BYTES`], and what the open segment has left of that.
    allowance: usize,
    room: usize,
    batches: Vec<RecordBatch>,
    batch_rows: usize,
    segment_rows: usize,
    origins: Vec<Origin>,
    narrowing: VecDeque<BoxFuture<'static, Result<Vec<Lot>>>>,
    lots: Vec<Lot>,
    encoding: VecDeque<BoxFuture<'static, Result<StoredSegment>>>,
    segments: Vec<StoredSegment>,
}

impl Loader {
    /// `peers` is how many loaders run side by side.
    pub fn new(format: &Arc<Format>, peers: usize) -> Self {
        Self {
            format: Arc::clone(format),
            schema: Arc::new(Schema::new(
                format
                    .loaded_columns()
                    .iter()
                    .map(|&column| Arc::clone(&format.schema.fields()[column]))
                    .collect::<Vec<_>>(),
            )),
            by_bits: Arc::default(),
            threads: (rayon::current_num_threads() / peers.max(1)).max(1),
            allowance: STAGED_BYTES / peers.max(1),
            room: STAGED_BYTES / peers.max(1),
            batches: Vec::new(),
            batch_rows: 0,
            segment_rows: 0,
            origins: Vec::new(),
            narrowing: VecDeque::new(),
            lots: Vec::new(),
            encoding: VecDeque::new(),
            segments: Vec::new(),
        }
    }

    /// Makes the keys of these columns' doubles of their bits, whatever decimal places they have.
    pub(super) fn by_bits(self, columns: Arc<[usize]>) -> Self {
        Self { by_bits: columns, ..self }
    }

    /// Adds a batch of the format's loaded columns. `origin` says where its first row came from.
    pub async fn push(&mut self, batch: RecordBatch, origin: Option<&Origin>) -> Result<()> {
        let (batch, mut start) = (self.conform(batch)?, 0);
        while start < batch.num_rows() {
            let rows = (batch.num_rows() - start).min(JOB_ROWS).min(SEGMENT_ROWS - self.segment_rows);
            if let Some(origin) = origin {
                let next = Origin { first_row: origin.first_row + start, rows, ..origin.clone() };
                match self.origins.last_mut() {
                    Some(last)
                        if Arc::ptr_eq(&last.file, &next.file) && last.first_row + last.rows == next.first_row =>
                    {
                        last.rows += rows
                    }
                    _ => self.origins.push(next),
                }
            }
            self.batches.push(batch.slice(start, rows));
            (start, self.batch_rows, self.segment_rows) =
                (start + rows, self.batch_rows + rows, self.segment_rows + rows);
            if self.segment_rows == SEGMENT_ROWS || (self.room == 0 && self.segment_rows >= 2 * SMALL_SEGMENT_ROWS) {
                self.close_segment().await?;
            } else if self.batch_rows >= JOB_ROWS || self.threads == 1 && self.batch_rows >= TINY_BATCH_ROWS {
                self.narrow(self.threads - 1).await?;
            }
        }
        Ok(())
    }

    /// Checks a batch against the schema. DataFusion lets equivalent types, such as kinds of string, stand for each other.
    fn conform(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let same_types = |(array, field): (&ArrayRef, &FieldRef)| {
            array.data_type() == field.data_type() && (field.is_nullable() || array.null_count() == 0)
        };
        let fields = self.schema.fields();
        if batch.num_columns() == fields.len() && batch.columns().iter().zip(fields).all(same_types) {
            return Ok(batch);
        }
        let equivalent = |(array, field): (&ArrayRef, &FieldRef)| {
            DFSchema::datatype_is_logically_equal(array.data_type(), field.data_type())
        };
        if batch.num_columns() != fields.len() || !batch.columns().iter().zip(fields).all(equivalent) {
            return exec_err!("a batch has the columns ({}), but the table has ({})", batch.schema(), self.schema);
        }
        let options = CastOptions { safe: false, ..CastOptions::default() };
        let columns = batch
            .columns()
            .iter()
            .zip(fields)
            .map(|(array, field)| cast_with_options(array, field.data_type(), &options));
        Ok(RecordBatch::try_new(Arc::clone(&self.schema), columns.collect::<Result<_, _>>()?)?)
    }

    /// Adds these rows of a segment again.
    async fn push_rows(
        &mut self,
        format: &Arc<Format>,
        segment: &StoredSegment,
        rows: Range<usize>,
        origin: Option<&Origin>,
    ) -> Result<()> {
        let reader = BatchReader::new(format, self.format.loaded_columns())?;
        let mut origin = origin.cloned();
        for batch in reader.read_range(&segment.data, rows) {
            let batch = batch?;
            let rows = batch.num_rows();
            self.push(batch, origin.as_ref()).await?;
            origin.iter_mut().for_each(|origin| origin.first_row += rows);
        }
        Ok(())
    }

    /// Adds a segment's rows again, but for those of the files that `keep` rejects.
    pub async fn push_segment(
        &mut self,
        format: &Arc<Format>,
        segment: &StoredSegment,
        keep: impl Fn(&Origin) -> bool,
    ) -> Result<()> {
        let mut start = 0;
        for origin in &segment.origins {
            if keep(origin) {
                self.push_rows(format, segment, start..start + origin.rows, Some(origin)).await?;
            }
            start += origin.rows;
        }
        self.push_rows(format, segment, start..segment.data.rows, None).await
    }

    /// Narrows the waiting batches, and leaves at most `ahead` such jobs running.
    async fn narrow(&mut self, ahead: usize) -> Result<()> {
        let (batches, format) = (std::mem::take(&mut self.batches), Arc::clone(&self.format));
        let job = move || {
            Ok(join_tiny(batches)?.iter().map(|batch| Lot::new(batch, &format.codecs, &format.loaded)).collect())
        };
        self.batch_rows = 0;
        // The last job, or the only one, runs here, while its batches are still in this core's cache.
        self.narrowing.push_back(if ahead == 0 { futures::future::ready(job()).boxed() } else { on_pool(job).boxed() });
        for job in self.narrowing.drain(..self.narrowing.len().saturating_sub(ahead)) {
            let lots = job.await?;
            self.room = self.room.saturating_sub(lots.iter().map(Lot::bytes).sum());
            self.lots.extend(lots);
        }
        Ok(())
    }

    async fn close_segment(&mut self) -> Result<()> {
        self.narrow(0).await?;
        self.room = self.allowance;
        if std::mem::take(&mut self.segment_rows) > 0 {
            let (lots, origins, format) =
                (std::mem::take(&mut self.lots), std::mem::take(&mut self.origins), Arc::clone(&self.format));
            let by_bits = Arc::clone(&self.by_bits);
            let job = move || StoredSegment::new(Segment::new(lots, &format.codecs, &by_bits)?, origins, &format);
            self.encoding.push_back(on_pool(job).boxed());
        }
        // A segment's columns are encoded side by side, so a wide table needs few segments in flight.
        let ahead = (self.threads - 1).div_ceil(self.format.codecs.len().max(1));
        for job in self.encoding.drain(..self.encoding.len().saturating_sub(ahead)) {
            self.segments.push(job.await?);
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<Vec<Arc<StoredSegment>>> {
        Ok(self.finish_unshared().await?.into_iter().map(Arc::new).collect())
    }

    pub async fn finish_unshared(mut self) -> Result<Vec<StoredSegment>> {
        self.close_segment().await?;
        for job in self.encoding {
            self.segments.push(job.await?);
        }
        Ok(self.segments)
    }
}

fn join_tiny(batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    // Joined dictionaries could overflow their key type.
    let joins = |batch: &RecordBatch| {
        batch.num_rows() < TINY_BATCH_ROWS
            && !batch.columns().iter().any(|column| matches!(column.data_type(), DataType::Dictionary(..)))
    };
    let runs = batches.chunk_by(|a, b| joins(a) && joins(b) && a.schema_ref() == b.schema_ref());
    runs.map(|run| Ok(if let [one] = run { one.clone() } else { concat_batches(run[0].schema_ref(), run)? })).collect()
}
