//! Chosen rows of a segment, as Arrow.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};

use super::{Format, Piece};
use crate::column::{CodedColumn, Column, LINE_ROWS, Line, Planes, Segment};
use crate::cpu::{self, Mask, Rows, TILE_ROWS};

/// Reads some of the loaded columns.
pub(crate) struct BatchReader {
    format: Arc<Format>,
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl BatchReader {
    pub fn new(format: &Arc<Format>, columns: Vec<usize>) -> Result<Self> {
        Ok(Self { schema: Arc::new(format.schema.project(&columns)?), format: Arc::clone(format), columns })
    }

    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// All of `rows`.
    pub fn read_range<'a>(
        &'a self,
        segment: &'a Segment,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
        let starts =
            (rows.start / LINE_ROWS * LINE_ROWS..if rows.is_empty() { 0 } else { rows.end }).step_by(TILE_ROWS);
        starts.flat_map(move |start| {
            let mut mask = Mask::full(start..rows.end.min(start + TILE_ROWS));
            mask.combine(&[Line::first(rows.start.saturating_sub(start))], |row, before| row & !before);
            match self.read(segment, &Piece::new(Rows::Masked(mask))) {
                Ok(batches) => batches.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        })
    }

    /// One batch or, where a column stayed Arrow, one for each of its arrays, which are not copied whole.
    pub fn read(&self, segment: &Segment, piece: &Piece) -> Result<Vec<RecordBatch>> {
        let count = piece.rows.count();
        let mut codes = Vec::new();
        let mut decoded = Vec::with_capacity(self.columns.len());
        for &column in &self.columns {
            decoded.push(match (&segment.columns[column], &self.format.codecs[column]) {
                (Column::Coded(coded), Some(codec)) => {
                    let nulls = nulls(coded, &piece.rows, &mut codes);
                    piece.gather(column, &coded.planes, &mut codes);
                    Some(codec.array(&coded.encoding, &codes, nulls)?)
                }
                _ => None,
            });
        }
        if decoded.iter().all(Option::is_some) {
            return Ok(vec![self.batch(decoded.into_iter().flatten().collect(), count)?]);
        }

        let (rows, mut done, mut batches) = (piece.rows.to_list(), 0, Vec::new());
        while let Some(&first) = rows.get(done) {
            let index = segment.batch_ends.partition_point(|&end| end <= first);
            let start = index.checked_sub(1).map_or(0, |before| segment.batch_ends[before]);
            let here = &rows[done..][..rows[done..].partition_point(|&row| row < segment.batch_ends[index])];
            let arrays =
                self.columns.iter().zip(&decoded).map(|(&column, decoded)| match (decoded, &segment.columns[column]) {
                    (Some(array), _) => Ok(array.slice(done, here.len())),
                    (None, Column::Arrow(arrays)) => Ok(cpu::gather_arrow(&arrays[index], start, here)?),
                    _ => internal_err!("column {column} is not loaded"),
                });
            batches.push(self.batch(arrays.collect::<Result<_>>()?, here.len())?);
            done += here.len();
        }
        Ok(batches)
    }

    fn batch(&self, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            arrays,
            &RecordBatchOptions::new().with_row_count(Some(rows)),
        )?)
    }
}

fn nulls(column: &CodedColumn, rows: &Rows, scratch: &mut Vec<u64>) -> Option<NullBuffer> {
    let validity: &Planes = column.validity.as_ref()?;
    let valid = match rows {
        Rows::Masked(mask) if mask.lines.iter().all(|line| *line == Line::FULL) => {
            let bytes: &[u8] = bytemuck::cast_slice(&validity.plane(0)[mask.first_line..][..mask.lines.len()]);
            BooleanBuffer::new(Buffer::from(bytes), 0, bytes.len() * 8)
        }
        _ => {
            cpu::gather(validity, rows, scratch);
            BooleanBuffer::collect_bool(scratch.len(), |row| scratch[row] != 0)
        }
    };
    Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0)
}
