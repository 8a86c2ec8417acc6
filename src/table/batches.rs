//! Chosen rows of a segment, as Arrow.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::compute::{BatchCoalescer, filter, take};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, internal_err};

use super::{Format, Piece};
use crate::column::{CodedColumn, Column, Decoder, LINE_ROWS, Line, Planes, Segment};
use crate::cpu::{self, Mask, Rows, TILE_ROWS};

thread_local! {
    /// Room for one batch's codes. A new one would have to be cleared, and loaded into the cache.
    static CODES: Cell<Vec<u64>> = const { Cell::new(Vec::new()) };
}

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

    /// All of `rows`.
    pub fn read_range<'a>(
        &'a self,
        segment: &'a Segment,
        rows: Range<usize>,
    ) -> impl Iterator<Item = Result<RecordBatch>> + 'a {
        rows.clone().step_by(TILE_ROWS).flat_map(move |start| {
            let mask = Mask::full(start..rows.end.min(start + TILE_ROWS));
            match self.read(segment, &Piece::new(Rows::Masked(mask))) {
                Ok(batches) => batches.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        })
    }

    /// One batch or, where a column stayed Arrow, one for each of its arrays, which are not copied whole.
    pub fn read(&self, segment: &Segment, piece: &Piece) -> Result<Vec<RecordBatch>> {
        self.assemble(segment, piece, false)
    }

    /// As [`Self::read`], but one batch where under half of the arrays' rows are chosen. Joining the batches later would
    /// copy the decoded columns too.
    pub fn read_joined(&self, segment: &Segment, piece: &Piece) -> Result<Vec<RecordBatch>> {
        let is_sparse = match &piece.rows {
            Rows::Masked(mask) => mask.extent().is_some_and(|extent| 2 * mask.count() < extent.len()),
            Rows::Listed(_) => true,
        };
        self.assemble(segment, piece, is_sparse)
    }

    /// The columns that have codes.
    fn decode(&self, segment: &Segment, piece: &Piece) -> Result<Vec<Option<ArrayRef>>> {
        let count = piece.rows.count();
        let mut codes = CODES.take();
        let mut decoded = Vec::with_capacity(self.columns.len());
        for &column in &self.columns {
            decoded.push(match (&segment.columns[column], &self.format.codecs[column]) {
                (Column::Coded(coded), Some(codec)) => {
                    let mut decoder = Decoder::new(codec, &coded.encoding, count);
                    if let Rows::Masked(mask) = &piece.rows {
                        cpu::decode_masked(&coded.planes, mask, &mut decoder);
                    } else {
                        piece.gather(column, &coded.planes, &mut codes);
                        decoder.push(&codes);
                    }
                    Some(decoder.finish(nulls(coded, &piece.rows, &mut codes))?)
                }
                _ => None,
            });
        }
        if codes.capacity() <= 2 * TILE_ROWS {
            CODES.set(codes);
        }
        Ok(decoded)
    }

    fn assemble(&self, segment: &Segment, piece: &Piece, join: bool) -> Result<Vec<RecordBatch>> {
        let (decoded, total) = (self.decode(segment, piece)?, piece.rows.count());
        if decoded.iter().all(Option::is_some) {
            return Ok(vec![self.batch(decoded.into_iter().flatten().collect(), total)?]);
        }
        let choices = choices(&segment.batch_ends, &piece.rows);
        let join = join && decoded.iter().any(Option::is_some);
        let (mut done, mut batches) = (0, Vec::new());
        for choices in choices.chunk_by(|_, _| join) {
            let count = choices.iter().map(|(_, choice)| choice.count()).sum();
            let arrays =
                self.columns.iter().zip(&decoded).map(|(&column, decoded)| match (decoded, &segment.columns[column]) {
                    (Some(array), _) => Ok(array.slice(done, count)),
                    (None, Column::Arrow(arrays)) => chosen(arrays, choices, count),
                    _ => internal_err!("column {column} is not loaded"),
                });
            batches.push(self.batch(arrays.collect::<Result<_>>()?, count)?);
            done += count;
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

/// Some rows of one of a segment's Arrow arrays.
enum Choice {
    Listed(UInt32Array),
    /// From this row on.
    Masked(usize, BooleanArray),
}

impl Choice {
    fn count(&self) -> usize {
        match self {
            Self::Listed(rows) => rows.len(),
            Self::Masked(_, mask) => mask.true_count(),
        }
    }

    fn apply(&self, array: &ArrayRef, can_take: bool) -> Result<ArrayRef, ArrowError> {
        match self {
            Self::Listed(rows) if !can_take => {
                let chosen = (0..array.len() as u32).map(|row| rows.values().binary_search(&row).is_ok());
                filter(array, &Vec::from_iter(chosen).into())
            }
            Self::Listed(rows) => take(array, rows, None),
            Self::Masked(first, mask) => filter(&array.slice(*first, mask.len()), mask),
        }
    }
}

/// Arrow's `take` finds no rows in lists of size zero.
fn can_take(data_type: &DataType) -> bool {
    let is_one = |field: &&Field| matches!(field.data_type(), DataType::FixedSizeList(_, 0));
    !data_type.is_nested()
        || !Schema::new([Arc::new(Field::new("", data_type.clone(), true))]).flattened_fields().iter().any(is_one)
}

/// The `count` rows that `choices` name, as one array.
fn chosen(arrays: &[ArrayRef], choices: &[(usize, Choice)], count: usize) -> Result<ArrayRef> {
    let can_take = can_take(arrays[0].data_type());
    if let [(index, choice)] = choices {
        return Ok(choice.apply(&arrays[*index], can_take)?);
    }
    // Unlike `concat`, it copies strings out of buffers that are mostly unused, which operators would count in full.
    let schema = Arc::new(Schema::new(vec![Field::new("", arrays[0].data_type().clone(), true)]));
    let mut joiner = BatchCoalescer::new(Arc::clone(&schema), count);
    for (index, choice) in choices {
        joiner
            .push_batch(RecordBatch::try_new(Arc::clone(&schema), vec![choice.apply(&arrays[*index], can_take)?])?)?;
    }
    match joiner.next_completed_batch() {
        Some(batch) => Ok(Arc::clone(batch.column(0))),
        None => internal_err!("fewer than {count} rows were chosen"),
    }
}

/// The arrays that hold any of `rows`, and which of their rows those are. `ends` are the rows where the arrays end.
fn choices(ends: &[u32], rows: &Rows) -> Vec<(usize, Choice)> {
    let array_of = |row: usize| ends.partition_point(|&end| end as usize <= row);
    let start = |array: usize| array.checked_sub(1).map_or(0, |before| ends[before]);
    let mut choices = Vec::new();
    match rows {
        Rows::Listed(list) => {
            let mut rest = &list[..];
            while let Some(array) = rest.first().map(|&first| array_of(first as usize)) {
                let here = rest.split_off(..rest.partition_point(|&row| row < ends[array])).unwrap_or_default();
                choices.push((array, Choice::Listed(here.iter().map(|row| row - start(array)).collect())));
            }
        }
        Rows::Masked(mask) => {
            let Range { start: first, end } = mask.span();
            let bits = bits_of(&mask.lines);
            for array in (array_of(first)..ends.len()).take_while(|&array| (start(array) as usize) < end) {
                let here = first.max(start(array) as usize)..end.min(ends[array] as usize);
                let chosen = BooleanArray::from(bits.slice(here.start - first, here.len()));
                choices.extend(
                    chosen.has_true().then(|| (array, Choice::Masked(here.start - start(array) as usize, chosen))),
                );
            }
        }
    }
    choices
}

fn bits_of(lines: &[Line]) -> BooleanBuffer {
    BooleanBuffer::new(Buffer::from(bytemuck::cast_slice::<_, u8>(lines)), 0, lines.len() * LINE_ROWS)
}

fn nulls(column: &CodedColumn, rows: &Rows, scratch: &mut Vec<u64>) -> Option<NullBuffer> {
    let validity: &Planes = column.validity.as_ref()?;
    let valid = match rows {
        Rows::Masked(mask) if mask.lines.iter().all(|line| *line == Line::FULL) => {
            bits_of(&validity.plane(0)[mask.first_line..][..mask.lines.len()])
        }
        _ => {
            cpu::gather(validity, rows, scratch);
            BooleanBuffer::collect_bool(scratch.len(), |row| scratch[row] != 0)
        }
    };
    Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{FixedSizeListArray, Int32Array, StructArray};

    use super::*;

    #[test]
    fn listed_rows_are_chosen_from_lists_of_size_zero() {
        let (item, values) = (Field::new_list_field(DataType::Int32, true), Int32Array::new_null(0));
        let lists = FixedSizeListArray::try_new_with_length(item.into(), 0, Arc::new(values), None, 9).unwrap();
        let (lists, numbers): (ArrayRef, ArrayRef) = (Arc::new(lists), Arc::new(Int32Array::from_iter_values(0..9)));
        let nested = StructArray::try_from(vec![("lists", Arc::clone(&lists)), ("numbers", numbers)]).unwrap();
        for array in [lists, Arc::new(nested)] {
            assert_eq!(
                &Choice::Listed(vec![4, 5].into()).apply(&array, can_take(array.data_type())).unwrap(),
                &array.slice(4, 2)
            );
        }
    }
}
