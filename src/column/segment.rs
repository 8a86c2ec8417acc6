//! Segments: immutable runs of a table's rows, column by column.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::error::ArrowError;
use rayon::prelude::*;

use super::chunk::Chunk;
use super::{Codec, Encoding, Planes, PlanesWriter};

/// The most rows in a segment. Row numbers within one fit 22 bits.
pub(crate) const SEGMENT_ROWS: usize = 1 << 22;

/// One column of one segment, decomposed.
pub(crate) struct CodedColumn {
    pub encoding: Encoding,
    /// A NULL row holds the code of some other row.
    pub planes: Planes,
    /// One plane, set where the row is not NULL. `None` where no row is.
    pub validity: Option<Planes>,
    pub null_count: usize,
}

/// One column of one segment.
pub(crate) enum Column {
    Coded(CodedColumn),
    /// The source's own arrays, one for each of [`Segment::batch_ends`].
    Arrow(Vec<ArrayRef>),
    /// Left in the source file, and fetched for the rows that a query chooses.
    Unloaded,
}

impl Column {
    pub fn host_bytes(&self) -> usize {
        match self {
            Self::Coded(column) => column.planes.bytes() + column.validity.as_ref().map_or(0, Planes::bytes),
            Self::Arrow(arrays) => {
                let bytes = |array: &ArrayRef| {
                    array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size())
                };
                arrays.iter().map(bytes).sum()
            }
            Self::Unloaded => 0,
        }
    }
}

enum Staged {
    Chunk(Chunk),
    Arrow(ArrayRef),
    Unloaded,
}

/// One non-empty batch on its way into a segment.
pub(crate) struct Lot {
    pub rows: usize,
    columns: Vec<Staged>,
}

impl Lot {
    /// `batch` holds the table's columns for which `loaded` is true.
    pub fn new(batch: &RecordBatch, codecs: &[Option<Codec>], loaded: &[bool]) -> Self {
        let mut arrays = batch.columns().iter();
        let stage = |(codec, &loaded): (&Option<Codec>, &bool)| {
            let Some(array) = loaded.then(|| arrays.next()).flatten() else { return Staged::Unloaded };
            codec
                .as_ref()
                .and_then(|codec| codec.chunk(array))
                .map_or_else(|| Staged::Arrow(Arc::clone(array)), Staged::Chunk)
        };
        Self { rows: batch.num_rows(), columns: codecs.iter().zip(loaded).map(stage).collect() }
    }
}

/// Up to [`SEGMENT_ROWS`] rows.
pub(crate) struct Segment {
    pub rows: usize,
    pub columns: Vec<Column>,
    /// Where the source's batches ended.
    pub batch_ends: Vec<u32>,
}

impl Segment {
    pub fn new(lots: &[Lot], codecs: &[Option<Codec>]) -> Result<Self, ArrowError> {
        let mut rows = 0;
        let batch_ends = lots.iter().map(|lot| {
            rows += lot.rows;
            rows as u32
        });
        let batch_ends = batch_ends.collect();
        let columns = codecs.par_iter().enumerate().map(|(index, codec)| {
            let parts: Vec<_> = lots.iter().map(|lot| &lot.columns[index]).collect();
            match encode(&parts, rows) {
                Some(coded) => Ok(Column::Coded(coded)),
                None => keep_as_arrow(&parts, codec.as_ref()),
            }
        });
        Ok(Self { rows, columns: columns.collect::<Result<_, _>>()?, batch_ends })
    }

    /// A column that the caller knows to be decomposed, as programs name no others.
    pub fn coded(&self, column: usize) -> &CodedColumn {
        match &self.columns[column] {
            Column::Coded(coded) => coded,
            _ => unreachable!("column {column} is not decomposed"),
        }
    }
}

fn encode(parts: &[&Staged], rows: usize) -> Option<CodedColumn> {
    let chunks = parts.iter().map(|part| if let Staged::Chunk(chunk) = part { Some(chunk) } else { None });
    let chunks: Vec<&Chunk> = chunks.collect::<Option<_>>()?;
    let mut encodings = chunks.iter().filter_map(|chunk| chunk.encoding);
    let first = encodings.next().unwrap_or(Encoding::constant(0));
    let encoding = encodings.try_fold(first, Encoding::union)?;
    let mut writer = PlanesWriter::new(rows, encoding.width());
    chunks.iter().for_each(|chunk| chunk.write(&encoding, &mut writer));

    let null_count = chunks.iter().filter_map(|chunk| chunk.nulls.as_ref()).map(|nulls| nulls.null_count()).sum();
    let validity = (null_count > 0).then(|| {
        let mut valid = BooleanBufferBuilder::new(rows);
        for chunk in &chunks {
            match &chunk.nulls {
                Some(nulls) => valid.append_buffer(nulls.inner()),
                None => valid.append_n(chunk.rows(), true),
            }
        }
        Planes::from_bitmap(rows, valid.as_slice())
    });
    Some(CodedColumn { encoding, planes: writer.finish(), validity, null_count })
}

fn keep_as_arrow(parts: &[&Staged], codec: Option<&Codec>) -> Result<Column, ArrowError> {
    let mut arrays = Vec::with_capacity(parts.len());
    for part in parts {
        arrays.push(match (part, codec) {
            (Staged::Arrow(array), _) => Arc::clone(array),
            (Staged::Chunk(chunk), Some(codec)) => {
                let base = chunk.encoding.map_or(0, |encoding| encoding.base);
                codec.array(&Encoding::constant(base), &chunk.offsets(), chunk.nulls.clone())?
            }
            _ => return Ok(Column::Unloaded),
        });
    }
    Ok(Column::Arrow(arrays))
}
