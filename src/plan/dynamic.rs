//! Filters that joins and sorts above a scan or an aggregate fill in while the query runs.
//!
//! They only spare work, so whatever cannot be translated is ignored.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::{JoinSide, Result};
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr};
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPropagation};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use futures::FutureExt;
use parking_lot::Mutex;

use super::aggregate::BwdAggregateExec;
use super::explain::{Facts, sql};
use super::filter::Filter;
use super::input::table_column;
use super::join::{BwdJoinExec, BwdKeysExec};
use super::operator::Plan;
use super::scan::BwdScanExec;
use super::translate::{Expression, Scope, substitute, translate_filter};
use crate::column::Layout;
use crate::program::Predicate;

/// One that was offered to an operator of ours.
pub(super) struct DynamicFilter {
    /// Over the columns of the operator's output.
    pub expr: Expression,
    /// The rows that it narrows.
    pub rows: Arc<Filter>,
    /// For each column of the output, the table's column that it repeats.
    columns: Vec<Option<usize>>,
    /// The key sets of the join that it comes from, once they are known.
    pub keys: Mutex<Vec<Predicate>>,
    confirmed: AtomicBool,
    /// Its last state, translated once for all partitions.
    complete: OnceLock<Predicate>,
}

/// Those that one operator was offered, confirmed or not.
#[derive(Clone, Default)]
pub(super) struct DynamicFilters(Vec<Arc<DynamicFilter>>);

impl DynamicFilters {
    /// These and the ones among `offered`, if there are any, for an operator that makes `schema` of `rows`.
    /// `columns` are as in [`DynamicFilter`].
    pub fn taking(
        &self,
        offered: &ChildPushdownResult,
        rows: &Arc<Filter>,
        schema: &Schema,
        columns: impl Iterator<Item = Option<usize>> + Clone,
    ) -> Option<Self> {
        // Stock fails to find the bounds of some keys that have no codes, and to list many of a narrow dictionary.
        let has_codes = |key: &&Expression| match key.data_type(schema) {
            Ok(DataType::Dictionary(index, _)) if index.primitive_width() < Some(4) => false,
            key => key.is_ok_and(|key| Layout::of(&key).is_some()),
        };
        let repeats_a_column =
            |expr: &Expression| columns_in(expr).iter().any(|&column| columns.clone().nth(column).flatten().is_some());
        let usable = offered.parent_filters.iter().map(|offer| &offer.filter).filter(|expr| {
            expr.is::<DynamicFilterPhysicalExpr>() && expr.children().iter().all(has_codes) && repeats_a_column(expr)
        });
        let new = usable.map(|expr| {
            let (expr, rows, columns) = (Arc::clone(expr), Arc::clone(rows), columns.clone().collect());
            Arc::new(DynamicFilter {
                expr,
                rows,
                columns,
                keys: Mutex::default(),
                confirmed: AtomicBool::new(false),
                complete: OnceLock::new(),
            })
        });
        Some(Self(self.0.iter().cloned().chain(new).collect())).filter(|all| all.0.len() > self.0.len())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For `apply_expressions`: a dynamic filter is filled in only if some operator shows it there.
    pub fn visit(&self, visit: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>) -> Result<TreeNodeRecursion> {
        self.0.iter().map(|filter| &filter.expr).apply_until_stop(visit)
    }

    /// Until [`ConfirmDynamicFilters`] has confirmed one, it must not be used.
    fn confirmed(&self) -> impl Iterator<Item = &Arc<DynamicFilter>> {
        self.0.iter().filter(|filter| filter.confirmed.load(Ordering::Relaxed))
    }

    pub fn are_in_use(&self) -> bool {
        self.confirmed().next().is_some()
    }

    /// Whether they will not change any more.
    pub fn are_complete(&self) -> bool {
        self.confirmed().all(|filter| filter.is_complete())
    }

    /// What they say of the table's rows at the moment.
    pub fn predicate(&self) -> Predicate {
        Predicate::all(self.confirmed().map(|filter| filter.predicate()))
    }

    pub fn explain(&self, facts: &mut Facts) {
        facts.list("dynamic_filters", self.confirmed().map(|filter| sql(&filter.expr)));
    }
}

/// An operator's answer to an offer. It takes dynamic filters as hints, and so reports none as applied.
pub(super) fn hinted(updated_node: Option<Plan>, offered: ChildPushdownResult) -> FilterPushdownPropagation<Plan> {
    FilterPushdownPropagation { updated_node, ..FilterPushdownPropagation::all_unsupported(offered) }
}

impl DynamicFilter {
    fn stock(&self) -> Option<&DynamicFilterPhysicalExpr> {
        self.expr.downcast_ref()
    }

    /// An expression over the output, in terms of the table's columns.
    pub fn on_table(&self, expr: &Expression) -> Option<Expression> {
        let (schema, source) =
            (&self.rows.execution.snapshot.format.schema, |column: usize| *self.columns.get(column)?);
        columns_in(expr).into_iter().try_for_each(|column| source(column).map(drop))?;
        substitute(expr, |column| table_column(schema, source(column).unwrap_or_default())).ok()
    }

    fn is_complete(&self) -> bool {
        self.stock().is_none_or(|filter| filter.wait_complete().now_or_never().is_some())
    }

    fn predicate(&self) -> Predicate {
        let keys = self.keys.lock().clone();
        if !keys.is_empty() {
            // Stock's lists of the same keys are slow to read.
            Predicate::all(keys)
        } else if self.is_complete() {
            self.complete.get_or_init(|| self.translate()).clone()
        } else {
            self.translate()
        }
    }

    fn translate(&self) -> Predicate {
        let snapshot = &self.rows.execution.snapshot;
        let current = self.stock().and_then(|filter| filter.current().ok());
        let parts = current.iter().flat_map(split_conjunction).filter_map(|part| {
            let part = self.on_table(part)?;
            // Sorts and joins treat signed zeros differently from the comparisons that they hand down.
            let is_float = |column: &Column| snapshot.format.schema.field(column.index()).data_type().is_floating();
            let has_floats = collect_columns(&part).iter().any(is_float);
            translate_filter(Scope::of(snapshot), &part).ok().filter(|_| !has_floats)
        });
        Predicate::all(parts)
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
            let (join, mut held) = (plan.downcast_ref::<HashJoinExec>(), Vec::new());
            for filter in plan.dynamic_expressions_produced() {
                // A join filters its right side, and the others have one input.
                if let Some(input) = plan.children().pop() {
                    find_holders(input, filter.expression_id(), &columns_in(&filter), &mut held);
                }
            }
            held.iter().for_each(|filter| filter.confirmed.store(true, Ordering::Relaxed));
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

/// In order of appearance.
fn columns_in(expr: &Expression) -> Vec<usize> {
    let mut columns = Vec::new();
    _ = expr.apply(|node| {
        columns.extend(node.downcast_ref::<Column>().map(Column::index));
        Ok(TreeNodeRecursion::Continue)
    });
    columns
}

/// Adds the copies of the filter `id` that our operators hold on what become these columns of `plan`.
fn find_holders<'a>(plan: &'a Plan, id: Option<u64>, columns: &[usize], found: &mut Vec<&'a Arc<DynamicFilter>>) {
    let held = plan.downcast_ref::<BwdScanExec>().map(|scan| &scan.dynamic);
    let held = held.or_else(|| plan.downcast_ref::<BwdAggregateExec>().map(|aggregate| &aggregate.dynamic));
    if let Some(held) = held.or_else(|| plan.downcast_ref().map(BwdJoinExec::dynamic)) {
        let is_it =
            |filter: &&Arc<DynamicFilter>| filter.expr.expression_id() == id && columns_in(&filter.expr) == columns;
        return found.extend(held.0.iter().filter(is_it));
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
