//! A filter that stock evaluates, on the rows that the others keep.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::concat;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::fragments::Fragments;
use super::remainder::with_fast_remainders;
use super::translate::{Expression, Refusal, substitute};
use crate::column::Segment;
use crate::cpu::{Mask, Rows};
use crate::table::{BatchReader, Format, Piece, Selection, Snapshot};

/// The share of rows that is taken to pass, where no sample says better.
const GUESSED_SHARE: f64 = 0.2;
/// On fewer rows, a bad guess costs less than a sample does.
const MIN_SAMPLED_ROWS: usize = 1 << 17;
const SAMPLED_LINES: usize = 4;
/// Where this share of a stretch's rows is chosen, testing the others too costs less than leaving them out.
const DENSE_SHARE: f64 = 0.75;

/// Filters that a scan may apply, to spare reading other columns, but need not.
pub(super) type Hints = Arc<[Arc<Leftover>]>;

pub(super) struct Leftover {
    /// Over all of the table's columns.
    pub expr: Expression,
    pub why: Refusal,
    /// Those that it reads, in order.
    pub columns: Vec<usize>,
    /// Where one of them stays in Parquet, and statistics or Bloom filters could rule out rows.
    pub pruning: Option<Arc<PruningPredicate>>,
    /// The same over `columns` alone, and their reader.
    narrowed: Expression,
    reader: BatchReader,
    fragments: Option<Fragments>,
    share: OnceLock<f64>,
}

impl Leftover {
    pub fn new(expr: Expression, why: Refusal, format: &Arc<Format>) -> Result<Self> {
        let columns = Vec::from_iter(collect_columns(&expr).iter().map(Column::index).collect::<BTreeSet<_>>());
        let position = |column| columns.partition_point(|&other| other < column);
        let narrowed =
            substitute(&expr, |column| Arc::new(Column::new(format.schema.field(column).name(), position(column))))?;
        let (narrowed, reader) = (with_fast_remainders(narrowed)?, BatchReader::new(format, columns.clone())?);
        let pruning =
            || PruningPredicateBuilder::new().with_file_schema(Arc::clone(&format.schema)).build(Arc::clone(&expr));
        let pruning = columns.iter().any(|&column| !format.loaded[column]).then(pruning).flatten();
        let (fragments, share) = (Fragments::of(&expr), OnceLock::new());
        Ok(Self { fragments, expr, why, columns, pruning, narrowed, reader, share })
    }

    /// A flag for each row of a batch of its columns.
    pub fn test(&self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        true_rows(&match self.fragments.as_ref().and_then(|fragments| fragments.test(batch.column(0))) {
            Some(results) => Arc::new(results),
            None => evaluate_sparingly(&self.narrowed, batch)?,
        })
    }

    /// Keeps the rows of `piece` that pass, or leaves it as it is and fails.
    pub fn narrow(&self, segment: &Segment, piece: &mut Piece) -> Result<()> {
        let count = piece.rows.count();
        if let Rows::Masked(mask) = &mut piece.rows
            && let Some(extent) = mask.extent().filter(|extent| count as f64 >= DENSE_SHARE * extent.len() as f64)
            // An error may be of a row that is not chosen.
            && let Ok(flags) = self.passing(segment, &Piece::new(Rows::Masked(Mask::full(extent.clone()))))
        {
            mask.intersect(extent.start, &flags);
            piece.rows.suit_gathering();
        } else if count > 0 {
            piece.retain(&self.passing(segment, piece)?);
        }
        Ok(())
    }

    /// A flag for each row of `piece`. Fails unless its columns are loaded.
    fn passing(&self, segment: &Segment, piece: &Piece) -> Result<BooleanBuffer> {
        let mut flags = BooleanBufferBuilder::new(piece.rows.count());
        for batch in self.reader.read(segment, piece)? {
            flags.append_buffer(&self.test(&batch)?);
        }
        Ok(flags.finish())
    }

    /// About what share of a selection's rows pass. It decides which side of a join is held in memory.
    pub fn share(&self, snapshot: &Snapshot, selection: &Selection) -> f64 {
        let sample = || {
            let (mut passing, mut seen) = (0, 0);
            for part in selection.sample(SAMPLED_LINES).0 {
                let rows = Rows::Masked(Mask::full(part.rows));
                let flags = self.passing(&snapshot.segments[part.segment].data, &Piece::new(rows)).ok()?;
                (passing, seen) = (passing + flags.count_set_bits(), seen + flags.len());
            }
            Some((passing + 1) as f64 / (seen + 1) as f64)
        };
        let is_worthwhile = || selection.rows() >= MIN_SAMPLED_ROWS && !is_volatile(&self.expr);
        *self.share.get_or_init(|| is_worthwhile().then(sample).flatten().unwrap_or(GUESSED_SHARE))
    }
}

/// Stock skips the right side of AND and OR where a batch's left side allows it, so whether it fails
/// depends on how rows fall into batches. This fails only if the filter does on a row by itself.
fn evaluate_sparingly(filter: &Expression, batch: &RecordBatch) -> Result<ArrayRef> {
    let (rows, half) = (batch.num_rows(), batch.num_rows() / 2);
    match filter.evaluate(batch) {
        Err(_) if rows > 1 => {
            let first = evaluate_sparingly(filter, &batch.slice(0, half))?;
            Ok(concat(&[&first, &evaluate_sparingly(filter, &batch.slice(half, rows - half))?])?)
        }
        result => result?.into_array(rows),
    }
}

/// Where a filter's results are true, and so not NULL.
pub(super) fn true_rows(results: &ArrayRef) -> Result<BooleanBuffer> {
    let results = as_boolean_array(results)?;
    Ok(results.nulls().map_or(results.values().clone(), |nulls| results.values() & nulls.inner()))
}
