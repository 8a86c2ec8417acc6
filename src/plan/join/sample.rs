//! What the first rows of a dimension tell before it is decomposed.

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::{cast, filter_record_batch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{HashSet, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::column::{Codec, Encoding};
use crate::plan::operator::Plan;
use crate::plan::translate::Expression;

const SAMPLED_ROWS: usize = 512;

/// Whether `plan` lies in memory and is seen to repeat a `key` that a column with this `codec` and `domain` may have.
pub(super) fn repeats_keys(plan: &Plan, key: &Expression, (codec, domain): (&Codec, Encoding)) -> bool {
    let keys = first_rows(plan).and_then(|rows| evaluate(key, &rows));
    let mut ranks = keys.and_then(|keys| codec.codes_of(&domain, &keys).ok()).unwrap_or_default();
    ranks.sort_unstable();
    ranks.array_windows().any(|[rank, next]| rank == next)
}

/// About how many distinct strings lie among `rows`, which begin with `first`.
pub(super) fn distinct_strings(first: &ArrayRef, rows: usize) -> Result<usize> {
    let sample = cast(&first.slice(0, first.len().min(SAMPLED_ROWS)), &DataType::Utf8View)?;
    let strings = Vec::from_iter(sample.as_string_view().iter().flatten());
    let repeats = strings.len() - strings.iter().collect::<HashSet<_>>().len();
    // Each pair is equal with a chance of one in that many.
    let pairs = strings.len() * strings.len() / 2;
    Ok(pairs.checked_div(repeats).unwrap_or(rows * strings.len() / sample.len().max(1)).min(rows))
}

/// The query evaluates it again, so it must not be volatile.
fn evaluate(expr: &Expression, rows: &RecordBatch) -> Option<ArrayRef> {
    Some(expr).filter(|expr| !is_volatile(expr))?.evaluate(rows).ok()?.into_array(rows.num_rows()).ok()
}

/// Some of the rows of a plan that only filters and projects a table in memory.
fn first_rows(plan: &Plan) -> Option<RecordBatch> {
    let project = |rows: RecordBatch, columns: Option<&[usize]>| match columns {
        Some(columns) => rows.project(columns).ok(),
        None => Some(rows),
    };
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        let rows = first_rows(filter.input())?;
        let rows = filter_record_batch(&rows, evaluate(filter.predicate(), &rows)?.as_boolean_opt()?).ok()?;
        project(rows, filter.projection().as_deref())
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let rows = first_rows(projection.input())?;
        let columns = projection.expr().iter().map(|column| evaluate(&column.expr, &rows));
        RecordBatch::try_new(plan.schema(), columns.collect::<Option<_>>()?).ok()
    } else {
        let memory = plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref::<MemorySourceConfig>()?;
        let rows = memory.partitions().iter().flatten().next()?;
        project(rows.slice(0, rows.num_rows().min(SAMPLED_ROWS)), memory.projection().as_deref())
    }
}
