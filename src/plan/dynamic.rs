//! Filters that joins and sorts above a scan fill in while the query runs.
//!
//! They only spare work, so whatever cannot be translated is ignored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::datatypes::Schema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinSide, Result};
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use futures::FutureExt;
use parking_lot::Mutex;

use super::join::{BwdJoinExec, BwdKeysExec};
use super::operator::Plan;
use super::scan::BwdScanExec;
use super::translate::{Expression, Scope, translate_filter};
use crate::column::Layout;
use crate::program::Predicate;

/// One that was offered to a scan.
pub(super) struct DynamicFilter {
    /// Over the columns of the scan's output.
    pub expr: Expression,
    /// The key sets of the join that it comes from, once they are known.
    pub keys: Mutex<Vec<Predicate>>,
    confirmed: AtomicBool,
}

impl DynamicFilter {
    /// `None` for any other filter, and for keys without codes: stock fails to find the bounds of some.
    pub fn new(expr: &Expression, schema: &Schema) -> Option<Arc<Self>> {
        let has_codes = |key: &&Expression| key.data_type(schema).is_ok_and(|key| Layout::of(&key).is_some());
        let filter = Self { expr: Arc::clone(expr), keys: Mutex::default(), confirmed: AtomicBool::new(false) };
        (expr.is::<DynamicFilterPhysicalExpr>() && expr.children().iter().all(has_codes)).then(|| Arc::new(filter))
    }

    /// Until [`ConfirmDynamicFilters`] has done so, it must not be used.
    pub fn is_confirmed(&self) -> bool {
        self.confirmed.load(Ordering::Relaxed)
    }

    fn stock(&self) -> Option<&DynamicFilterPhysicalExpr> {
        self.expr.downcast_ref()
    }

    /// Whether it will not change any more.
    pub fn is_complete(&self) -> bool {
        self.stock().is_none_or(|filter| filter.wait_complete().now_or_never().is_some())
    }

    /// What it says of the rows of `scan` at the moment.
    pub fn predicate(&self, scan: &BwdScanExec) -> Predicate {
        let snapshot = &scan.filter.execution.snapshot;
        let current = self.stock().and_then(|filter| filter.current().ok());
        let parts = current.iter().flat_map(split_conjunction).filter_map(|part| {
            let part = scan.on_table(part).ok()?;
            // Sorts and joins treat signed zeros differently from the comparisons that they hand down.
            let is_float = |column: &Column| snapshot.format.schema.field(column.index()).data_type().is_floating();
            let has_floats = collect_columns(&part).iter().any(is_float);
            translate_filter(Scope::of(snapshot), &part).ok().filter(|_| !has_floats)
        });
        Predicate::all(parts.chain(self.keys.lock().clone()))
    }
}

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
            let (join, mut scans) = (plan.downcast_ref::<HashJoinExec>(), Vec::new());
            for filter in plan.dynamic_expressions_produced() {
                // A join filters its right side, and the others have one input.
                if let Some(input) = plan.children().pop() {
                    find_holders(input, filter.expression_id(), &columns_in(&filter), &mut scans);
                }
            }
            scans.iter().for_each(|(_, filter)| filter.confirmed.store(true, Ordering::Relaxed));
            let Some(join) = join.filter(|_| !scans.is_empty()) else { return Ok(Transformed::no(plan)) };
            let sides = vec![BwdKeysExec::on_build_side(join, &scans)?, Arc::clone(&join.right)];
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

/// In order of appearance.
fn columns_in(expr: &Expression) -> Vec<usize> {
    let mut columns = Vec::new();
    _ = expr.apply(|node| {
        columns.extend(node.downcast_ref::<Column>().map(Column::index));
        Ok(TreeNodeRecursion::Continue)
    });
    columns
}

/// Adds the scans that hold the filter `id` on what become these columns of `plan`.
fn find_holders<'a>(
    plan: &'a Plan,
    id: Option<u64>,
    columns: &[usize],
    found: &mut Vec<(&'a BwdScanExec, &'a Arc<DynamicFilter>)>,
) {
    if let Some(scan) = plan.downcast_ref().or_else(|| plan.downcast_ref().and_then(BwdJoinExec::scan)) {
        let is_it =
            |filter: &&Arc<DynamicFilter>| filter.expr.expression_id() == id && columns_in(&filter.expr) == columns;
        return found.extend(scan.dynamic.iter().filter(is_it).map(|filter| (scan, filter)));
    }
    for (index, child) in plan.children().into_iter().enumerate() {
        let sources: Option<Vec<_>> = columns.iter().map(|&column| source(plan, column, index)).collect();
        sources.inspect(|columns| find_holders(child, id, columns, found));
    }
}

/// The column of input `child` that `plan` passes on as `column`.
fn source(plan: &Plan, column: usize, child: usize) -> Option<usize> {
    let plain = |expr: &Expression| expr.downcast_ref::<Column>().map(Column::index);
    let unprojected = |projection: Option<&[usize]>| projection.map_or(column, |projection| projection[column]);
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        plain(&projection.expr()[column].expr)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        Some(unprojected(filter.projection().as_deref()))
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let (key, _) = aggregate.group_expr().expr().get(column)?;
        if aggregate.mode().input_mode() == AggregateInputMode::Raw { plain(key) } else { Some(column) }
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let (_, sources) = build_join_schema(&join.left.schema(), &join.right.schema(), &join.join_type);
        let source = &sources[unprojected(join.projection.as_deref())];
        (source.side == [JoinSide::Left, JoinSide::Right][child]).then_some(source.index)
    } else {
        let is_passed_on = plan.children().len() == 1 || plan.name() == "UnionExec";
        (is_passed_on && plan.children()[child].schema().fields() == plan.schema().fields()).then_some(column)
    }
}
