//! Segments: immutable runs of a table's rows, column by column.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::error::ArrowError;
use rayon::prelude::*;

use super::chunk::Chunk;
use super::{Codec, Encoding, Layout, Line, Planes, PlanesWriter, Storage};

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
    pub fn as_coded(&self) -> Option<&CodedColumn> {
        if let Self::Coded(coded) = self { Some(coded) } else { None }
    }

    /// Zero where the column is not loaded.
    pub fn null_count(&self) -> usize {
        match self {
            Self::Coded(column) => column.null_count,
            Self::Arrow(arrays) => arrays.iter().map(|array| array.logical_null_count()).sum(),
            Self::Unloaded => 0,
        }
    }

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
    /// With the source's array where that looks like free text, which later batches may keep from being decomposed.
    /// Made again from the dictionary, its strings would lie in another order than its rows, and be slow to read.
    Chunk(Chunk, Option<ArrayRef>),
    Arrow(ArrayRef),
    Unloaded,
}

/// One non-empty batch on its way into a segment.
pub(crate) struct Lot {
    rows: usize,
    columns: Vec<Staged>,
}

impl Lot {
    /// `batch` holds the table's columns for which `loaded` is true.
    pub fn new(batch: &RecordBatch, codecs: &[Option<Codec>], loaded: &[bool]) -> Self {
        let mut arrays = batch.columns().iter();
        let stage = |(codec, &loaded): (&Option<Codec>, &bool)| {
            let Some(array) = loaded.then(|| arrays.next()).flatten() else { return Staged::Unloaded };
            let Some(codec) = codec else { return Staged::Arrow(Arc::clone(array)) };
            let known = codec.string_count();
            let Some(chunk) = codec.chunk(array) else { return Staged::Arrow(Arc::clone(array)) };
            let is_mostly_new = 2 * (codec.string_count() - known) > array.len();
            Staged::Chunk(chunk, is_mostly_new.then(|| Arc::clone(array)))
        };
        Self { rows: batch.num_rows(), columns: codecs.iter().zip(loaded).map(stage).collect() }
    }

    /// The memory that is freed once the segment is made.
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|column| if let Staged::Chunk(chunk, _) = column { chunk.bytes() } else { 0 }).sum()
    }
}

/// Up to [`SEGMENT_ROWS`] rows.
pub(crate) struct Segment {
    pub rows: usize,
    pub columns: Vec<Column>,
    /// Where the source's batches ended.
    pub batch_ends: Vec<u32>,
    /// All planes of all columns, in one piece that a GPU in the same memory can read in place.
    pub storage: Arc<Storage>,
}

impl Segment {
    /// Doubles keep their decimal places where all lots have some in common, except in the columns `by_bits`.
    pub fn new(mut lots: Vec<Lot>, codecs: &[Option<Codec>], by_bits: &[usize]) -> Result<Self, ArrowError> {
        for (column, codec) in codecs.iter().enumerate() {
            let Some(codec) = codec.as_ref().filter(|codec| codec.layout == Layout::Float(8)) else { continue };
            let staged = lots.iter_mut().map(|lot| &mut lot.columns[column]);
            let chunks = staged.filter_map(|part| if let Staged::Chunk(chunk, _) = part { Some(chunk) } else { None });
            let chunks: Vec<_> = chunks.collect();
            if by_bits.contains(&column) || Chunk::common_encoding(chunks.iter().map(|chunk| &**chunk)).is_none() {
                for chunk in chunks.into_iter().filter(|chunk| chunk.encoding.is_some_and(|own| own.places.is_some())) {
                    *chunk = codec.without_places(chunk)?;
                }
            }
        }
        let mut rows = 0;
        let batch_ends = lots.iter().map(|lot| {
            rows += lot.rows;
            rows as u32
        });
        let batch_ends = batch_ends.collect();
        let parts = |column: usize| lots.iter().map(|lot| &lot.columns[column]).collect::<Vec<_>>();
        let plans: Vec<_> = (0..codecs.len()).map(|column| PendingColumn::new(&parts(column), rows)).collect();
        let mut storage = Storage::new(plans.iter().flatten().map(PendingColumn::lines).sum());
        let mut free = storage.lines_mut();
        let jobs: Vec<_> =
            plans.iter().flatten().filter_map(|plan| Some((plan, free.split_off_mut(..plan.lines())?))).collect();
        jobs.into_par_iter().for_each(|(plan, lines)| plan.write(lines));

        let (storage, mut first_line) = (Arc::new(storage), 0);
        let columns = plans.iter().zip(codecs).enumerate().map(|(column, (plan, codec))| {
            let Some(plan @ &PendingColumn { encoding, null_count, .. }) = plan.as_ref() else {
                return keep_as_arrow(&parts(column), codec.as_ref());
            };
            let planes = Planes::new(&storage, first_line, rows, encoding.width());
            first_line += plan.lines();
            let validity = (null_count > 0).then(|| Planes::new(&storage, first_line - planes.stride(), rows, 1));
            Ok(Column::Coded(CodedColumn { encoding, planes, validity, null_count }))
        });
        Ok(Self { rows, columns: columns.collect::<Result<_, _>>()?, batch_ends, storage })
    }

    /// Whether any of `columns` stayed Arrow.
    pub fn has_arrays(&self, columns: &[usize]) -> bool {
        columns.iter().any(|&column| matches!(self.columns[column], Column::Arrow(_)))
    }

    /// A column that the caller knows to be decomposed, as programs name no others.
    pub fn coded(&self, column: usize) -> &CodedColumn {
        match &self.columns[column] {
            Column::Coded(coded) => coded,
            _ => unreachable!("column {column} is not decomposed"),
        }
    }
}

/// A column that is about to be decomposed.
struct PendingColumn<'a> {
    chunks: Vec<&'a Chunk>,
    rows: usize,
    encoding: Encoding,
    null_count: usize,
}

impl<'a> PendingColumn<'a> {
    /// `None` where the parts have no common encoding.
    fn new(parts: &[&'a Staged], rows: usize) -> Option<Self> {
        let chunks = parts.iter().map(|part| if let Staged::Chunk(chunk, _) = part { Some(chunk) } else { None });
        let chunks: Vec<&Chunk> = chunks.collect::<Option<_>>()?;
        let encoding = Chunk::common_encoding(chunks.iter().copied())?;
        let null_count = chunks.iter().filter_map(|chunk| chunk.nulls.as_ref()).map(|nulls| nulls.null_count()).sum();
        Some(Self { chunks, rows, encoding, null_count })
    }

    /// The size of the codes' planes and then, if there are NULLs, of their plane.
    fn lines(&self) -> usize {
        (self.encoding.width() as usize + usize::from(self.null_count > 0)) * Planes::stride_for(self.rows)
    }

    fn write(&self, lines: &mut [Line]) {
        let (planes, validity) = lines.split_at_mut(self.encoding.width() as usize * Planes::stride_for(self.rows));
        let mut writer = PlanesWriter::new(planes, self.rows);
        self.chunks.iter().for_each(|chunk| chunk.write(&self.encoding, &mut writer));
        writer.finish();
        if self.null_count > 0 {
            let mut valid = BooleanBufferBuilder::new(self.rows);
            for chunk in &self.chunks {
                match &chunk.nulls {
                    Some(nulls) => valid.append_buffer(nulls.inner()),
                    None => valid.append_n(chunk.rows(), true),
                }
            }
            bytemuck::cast_slice_mut(validity)[..valid.as_slice().len()].copy_from_slice(valid.as_slice());
        }
    }
}

fn keep_as_arrow(parts: &[&Staged], codec: Option<&Codec>) -> Result<Column, ArrowError> {
    let mut arrays = Vec::with_capacity(parts.len());
    for part in parts {
        arrays.push(match (part, codec) {
            (Staged::Arrow(array) | Staged::Chunk(_, Some(array)), _) => Arc::clone(array),
            (Staged::Chunk(chunk, None), Some(codec)) => codec.unchunk(chunk)?,
            _ => return Ok(Column::Unloaded),
        });
    }
    Ok(Column::Arrow(arrays))
}
