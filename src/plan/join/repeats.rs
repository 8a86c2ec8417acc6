//! Finds repeated keys while a query is planned, among the first rows of a dimension that lies in memory.

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::HashSet;
use datafusion::common::hash_utils::{RandomState, with_hashes};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;

use crate::plan::operator::Plan;
use crate::plan::translate::Expression;

const SAMPLED_ROWS: usize = 512;

/// False where it cannot tell.
pub(super) fn repeats_keys(plan: &Plan, key: &Expression) -> bool {
    let repeats = || {
        let keys = evaluate(key, &first_rows(plan)?)?;
        let (nulls, mut seen) = (keys.logical_nulls(), HashSet::with_capacity(keys.len()));
        let mut valid = (0..keys.len()).filter(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
        with_hashes([&keys], &RandomState::default(), |hashes| Ok(valid.any(|row| !seen.insert(hashes[row])))).ok()
    };
    repeats() == Some(true)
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
