//! The physical optimizer rule that lets our operators use their dynamic filters.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinSide, Result};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::aggregate::BwdAggregateExec;
use super::dynamic::{DynamicFilter, Producer, columns_in};
use super::join::{BwdJoinExec, BwdKeysExec};
use super::operator::Plan;
use super::scan::BwdScanExec;
use super::translate::column_of;

/// DataFusion hands a filter down by its columns' names, which leads it astray where two joined
/// tables share one. This rule follows each by position, and confirms those that arrive at the same
/// columns. It runs last.
#[derive(Debug)]
pub(crate) struct ConfirmDynamicFilters;

impl PhysicalOptimizerRule for ConfirmDynamicFilters {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let confirm = |plan: Plan| {
            // Its joins and sorts start afresh in each round, but its scans would keep their old filters.
            if plan.is::<RecursiveQueryExec>() {
                return Ok(Transformed::new(plan, false, TreeNodeRecursion::Jump));
            }
            // Its filter leaves out the rows of any aggregate that is no plain extreme, or has no value yet.
            if plan.downcast_ref::<AggregateExec>().is_some_and(|aggregate| aggregate.aggr_expr().len() > 1) {
                return Ok(Transformed::no(plan));
            }
            let (join, mut held) = (plan.downcast_ref::<HashJoinExec>(), Vec::new());
            for filter in plan.dynamic_expressions_produced() {
                // A join filters its right side, and the others have one input.
                if let Some(input) = plan.children().pop() {
                    find_holders(input, filter.expression_id(), &columns_in(&filter), &mut held);
                }
            }
            let producer = if plan.is::<SortExec>() { Producer::Sort } else { Producer::Other };
            held.iter().for_each(|filter| filter.confirm(producer));
            let Some(join) = join.filter(|_| !held.is_empty()) else { return Ok(Transformed::no(plan)) };
            let sides = vec![BwdKeysExec::on_build_side(join, &held)?, Arc::clone(&join.right)];
            replace_children_if_necessary(plan, sides).map(Transformed::yes)
        };
        Ok(plan.transform_down(confirm)?.data)
    }

    fn name(&self) -> &str {
        "bwd_confirm_dynamic_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Adds the copies of the filter `id` that our operators hold on what become these columns of `plan`.
fn find_holders<'a>(plan: &'a Plan, id: Option<u64>, columns: &[usize], found: &mut Vec<&'a Arc<DynamicFilter>>) {
    let held = plan.downcast_ref::<BwdScanExec>().map(|scan| &scan.dynamic);
    let held = held.or_else(|| plan.downcast_ref::<BwdAggregateExec>().map(|aggregate| &aggregate.dynamic));
    if let Some(held) = held.or_else(|| plan.downcast_ref().map(BwdJoinExec::dynamic)) {
        let is_it =
            |filter: &&Arc<DynamicFilter>| filter.expr.expression_id() == id && columns_in(&filter.expr) == columns;
        return found.extend(held.offered().filter(is_it));
    }
    for (index, child) in plan.children().into_iter().enumerate() {
        let sources: Option<Vec<_>> = columns.iter().map(|&column| source(plan, column, index)).collect();
        sources.inspect(|columns| find_holders(child, id, columns, found));
    }
}

/// The column of input `child` that `plan` passes on as `column`.
fn source(plan: &Plan, column: usize, child: usize) -> Option<usize> {
    let unprojected = |projection: Option<&[usize]>| projection.map_or(column, |projection| projection[column]);
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        column_of(&projection.expr()[column].expr)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        Some(unprojected(filter.projection().as_deref()))
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let (key, _) = aggregate.group_expr().expr().get(column)?;
        if aggregate.mode().input_mode() == AggregateInputMode::Raw { column_of(key) } else { Some(column) }
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let (_, sources) = build_join_schema(&join.left.schema(), &join.right.schema(), &join.join_type);
        let source = &sources[unprojected(join.projection.as_deref())];
        (source.side == [JoinSide::Left, JoinSide::Right][child]).then_some(source.index)
    } else {
        let is_passed_on = plan.children().len() == 1 || plan.name() == "UnionExec";
        (is_passed_on && plan.children()[child].schema().fields() == plan.schema().fields()).then_some(column)
    }
}
