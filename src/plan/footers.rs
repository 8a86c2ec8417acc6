//! Answers aggregates from Parquet footers, where stock does and a scan would have to read the files.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Statistics;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::StatisticsArgs;
use datafusion::physical_plan::aggregates::AggregateExec;

use super::input::Input;
use super::operator::Plan;
use super::source::Footer;
use crate::table::Snapshot;

/// Stands for `plan`, which finishes the aggregate that `partial` begins.
///
/// The footers are no part of the scan's statistics, since DataFusion carries bounds through casts into wrong answers.
pub(super) fn answer_from_footers(partial: &Plan, plan: &Plan) -> Option<Plan> {
    let partial = partial.downcast_ref::<AggregateExec>()?;
    if !partial.group_expr().is_empty() || partial.filter_expr().iter().any(Option::is_some) {
        return None;
    }
    let input = Input::of(partial.input()).filter(|input| input.scan.filter.is_empty())?;
    let (snapshot, projection) = (&input.scan.filter.execution.snapshot, &input.scan.output.projection);
    if projection.iter().all(|&column| snapshot.format.loaded[column]) {
        return None;
    }
    let (statistics, schema) = (&merged_footers(snapshot, projection)?, plan.schema());
    let answers = partial.aggr_expr().iter().zip(schema.fields()).map(|(call, field)| {
        let exprs: Vec<_> = call.expressions().iter().map(|expr| input.resolve(expr).ok()).collect::<Option<_>>()?;
        let (return_type, is_distinct) = (field.data_type(), call.is_distinct());
        call.fun()
            .value_from_stats(&StatisticsArgs { statistics, return_type, is_distinct, exprs: &exprs })?
            .to_array()
            .ok()
    });
    let row = RecordBatch::try_new(Arc::clone(&schema), answers.collect::<Option<_>>()?).ok()?;
    Some(MemorySourceConfig::try_new_exec(&[vec![row]], schema, None).ok()?)
}

/// Over all of the table's columns, but known for `columns` only.
fn merged_footers(snapshot: &Snapshot, columns: &[usize]) -> Option<Statistics> {
    let files = snapshot.segments.iter().flat_map(|segment| &segment.origins).filter(|origin| origin.first_row == 0);
    let footers = files.map(|origin| {
        let footer = origin.file.extension::<Footer>()?.statistics.as_deref()?;
        let column_statistics = columns.iter().map(|&column| footer.column_statistics.get(column).cloned());
        Some(Statistics { column_statistics: column_statistics.collect::<Option<_>>()?, ..*footer })
    });
    let schema = &snapshot.format.schema;
    let merged =
        Statistics::try_merge_iter(&footers.collect::<Option<Vec<_>>>()?, &schema.project(columns).ok()?).ok()?;
    let mut whole = Statistics::new_unknown(schema).with_num_rows(merged.num_rows);
    columns.iter().zip(merged.column_statistics).for_each(|(&column, known)| whole.column_statistics[column] = known);
    (merged.num_rows.get_value() == Some(&snapshot.rows)).then_some(whole)
}
