//! The physical optimizer rule that fuses joins, aggregates and top-k sorts with the scan beneath them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::aggregate::{BwdAggregateExec, Grouping};
use super::dynamic::DynamicFilters;
use super::footers::answer_from_footers;
use super::grouping_sets::BwdGroupingSetsExec;
use super::input::{Input, replace_scan};
use super::join::{BwdJoinExec, Top, aggregate_before_join};
use super::operator::Plan;
use super::pending::push_into_scans;
use super::top_k::{BwdTopKExec, MAX_K};
use super::translate::{Scope, Translated, column_of, refuse};
use crate::cpu::Order;

/// It runs before `EnsureRequirements`, while the two halves of an aggregate still touch.
#[derive(Debug)]
pub(crate) struct FuseOperators;

impl PhysicalOptimizerRule for FuseOperators {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        // From the top, so that each pass takes in as much as it can.
        let fuse = |plan: Plan| {
            let ways = [fuse_aggregate, fuse_top_k, fuse_filtering_joins, aggregate_before_join];
            let fused = ways.iter().find_map(|way| way(&plan));
            Ok(fused.map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(push_into_scans(plan)?.transform_down(fuse)?.data)
    }

    fn name(&self) -> &str {
        "bwd_fuse_operators"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn fuse_aggregate(plan: &Plan) -> Option<Plan> {
    // A projection that only renames needs no operator, and each one costs every later rule some time.
    let only_renames = |projection: &&ProjectionExec| {
        let columns = projection.expr().iter().map(|column| column_of(&column.expr));
        columns.eq((0..projection.input().schema().fields().len()).map(Some))
    };
    let aggregate = plan.downcast_ref::<ProjectionExec>().filter(only_renames).map_or(plan, ProjectionExec::input);
    let last = aggregate
        .downcast_ref::<AggregateExec>()
        .filter(|last| matches!(last.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned))?;
    answer_from_footers(last.input(), plan).or_else(|| fuse_partial_aggregate(last.input(), plan))
}

/// Stands for `plan`, which finishes the aggregate that `partial` begins, or is `partial` itself.
pub(super) fn fuse_partial_aggregate(partial: &Plan, plan: &Plan) -> Option<Plan> {
    let first = partial.downcast_ref::<AggregateExec>().filter(|first| *first.mode() == AggregateMode::Partial)?;
    let input = Input::find(first.input(), true)?;
    let scan = input.scan;
    let fused = || -> Translated<Plan> {
        if !scan.filter.leftovers.is_empty() {
            return refuse("a filter is left to stock");
        } else if first.limit_options().is_some() {
            return refuse("it stops at its limit");
        } else if first.group_expr().has_grouping_set() {
            return BwdGroupingSetsExec::plan(plan, (partial, first), &input);
        }
        let keys = first.group_expr().expr().iter().map(|(key, _)| input.resolve(key)).collect::<Result<_>>()?;
        let grouping = Grouping::new(keys, first, Arc::ptr_eq(partial, plan), |expr| Ok(input.resolve(expr)?))?;
        if !input.dimensions.is_empty() {
            return BwdJoinExec::plan(plan, input, Top::Aggregate(grouping, DynamicFilters::default()));
        }
        Ok(Arc::new(BwdAggregateExec::of_scan(scan, grouping, plan.schema())?))
    };
    fused().map_err(|why| scan.stock_aggregate.set(why)).ok()
}

fn fuse_filtering_joins(plan: &Plan) -> Option<Plan> {
    let input = Input::joined(plan)?;
    let top = Top::rows(&input)?;
    BwdJoinExec::plan(plan, input, top).ok()
}

fn fuse_top_k(plan: &Plan) -> Option<Plan> {
    let sort = plan.downcast_ref::<SortExec>()?;
    let k = sort.fetch().filter(|k| (1..=MAX_K).contains(k))?;
    let input = Input::of(sort.input()).filter(|input| input.scan.filter.is_all_on_codes())?;
    let scope = Scope::of(&input.scan.filter.execution.snapshot);
    let orders = sort.expr().iter().map_while(|key| {
        let column = scope.coded_column(&input.resolve(&key.expr).ok()?)?;
        Some(Order { column, descending: key.options.descending, nulls_first: key.options.nulls_first })
    });
    let orders = Some(orders.collect::<Vec<_>>()).filter(|orders| !orders.is_empty())?;
    let all_keys = orders.len() == sort.expr().len();
    replace_scan(plan, Arc::new(BwdTopKExec::new(input.scan, orders, all_keys, k))).ok()
}
