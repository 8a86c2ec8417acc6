//! The physical optimizer rule that fuses aggregates and top-k sorts with the scan beneath them.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::aggregate::BwdAggregateExec;
use super::scan::BwdScanExec;
use super::top_k::{BwdTopKExec, MAX_K};
use super::translate::{AggregateCall, Expression, Refusal, Scope, Translated, refuse, substitute};
use crate::cpu::Order;

const MAX_INLINED_NODES: usize = 1 << 12;

type Plan = Arc<dyn ExecutionPlan>;

pub(super) fn table_column(schema: &Schema, column: usize) -> Expression {
    Arc::new(Column::new(schema.field(column).name(), column))
}

/// One of our scans under nothing but projections.
pub(super) struct Input<'a> {
    pub scan: &'a BwdScanExec,
    /// The topmost projection's columns, in terms of the table's.
    columns: Vec<Expression>,
}

impl<'a> Input<'a> {
    pub fn of(plan: &'a Plan) -> Option<Self> {
        if let Some(scan) = plan.downcast_ref::<BwdScanExec>() {
            let schema = &scan.filter.execution.snapshot.format.schema;
            let columns = scan.output.projection.iter().map(|&column| table_column(schema, column));
            return scan.limit.is_none().then(|| Self { scan, columns: columns.collect() });
        } else if let Some(repartition) = plan.downcast_ref::<RepartitionExec>() {
            return Self::of(repartition.input());
        }
        let projection = plan.downcast_ref::<ProjectionExec>()?;
        let input = Self::of(projection.input())?;
        let columns: Vec<_> =
            projection.expr().iter().map(|column| input.resolve(&column.expr)).collect::<Result<_>>().ok()?;
        // Chained projections can double an expression each time.
        let mut nodes = 0..MAX_INLINED_NODES;
        let too_large = columns.iter().any(|column| column.exists(|_| Ok(nodes.next().is_none())).unwrap_or(true));
        (!too_large).then_some(Self { columns, ..input })
    }

    /// An expression over this input, in terms of the table's columns.
    pub fn resolve(&self, expr: &Expression) -> Result<Expression> {
        substitute(expr, |column| Arc::clone(&self.columns[column]))
    }
}

/// It runs before `EnsureRequirements`, while the two halves of an aggregate still touch.
#[derive(Debug)]
pub(crate) struct FuseOperators;

impl PhysicalOptimizerRule for FuseOperators {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let fuse = |plan: Plan| {
            Ok(fuse_aggregate(&plan).or_else(|| fuse_top_k(&plan)).map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_up(fuse)?.data)
    }

    fn name(&self) -> &str {
        "bwd_fuse_operators"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn fuse_aggregate(plan: &Plan) -> Option<Plan> {
    let last = plan
        .downcast_ref::<AggregateExec>()
        .filter(|last| matches!(last.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned))?;
    let first = last.input().downcast_ref::<AggregateExec>().filter(|first| *first.mode() == AggregateMode::Partial)?;
    let input = Input::of(first.input())?;
    let fused = || -> Translated<_> {
        if !input.scan.filter.leftovers.is_empty() {
            return refuse("a filter is left to stock");
        } else if first.group_expr().has_grouping_set() {
            return refuse("it has grouping sets");
        } else if first.limit_options().is_some() {
            return refuse("it stops at its limit");
        }
        let keys = first.group_expr().expr().iter().map(|(key, _)| input.resolve(key)).collect::<Result<Vec<_>>>()?;
        let calls = first.aggr_expr().iter().zip(first.filter_expr()).map(|(stock, filter)| {
            Ok(AggregateCall {
                stock: Arc::clone(stock),
                arguments: stock.expressions().iter().map(|argument| input.resolve(argument)).collect::<Result<_>>()?,
                filter: filter.as_ref().map(|filter| input.resolve(filter)).transpose()?,
            })
        });
        BwdAggregateExec::new(&input.scan.filter, &keys, &calls.collect::<Result<Vec<_>>>()?, plan.schema())
    };
    fused().map(|fused| Arc::new(fused) as _).map_err(|Refusal(why)| input.scan.stock_aggregate.set(why)).ok()
}

fn fuse_top_k(plan: &Plan) -> Option<Plan> {
    let sort = plan.downcast_ref::<SortExec>()?;
    let k = sort.fetch().filter(|k| (1..=MAX_K).contains(k))?;
    let input = Input::of(sort.input()).filter(|input| input.scan.filter.leftovers.is_empty())?;
    let scope = Scope { snapshot: &input.scan.filter.execution.snapshot };
    let orders = sort.expr().iter().map_while(|key| {
        let column = scope.ordered_column(&input.resolve(&key.expr).ok()?)?;
        Some(Order { column, descending: key.options.descending, nulls_first: key.options.nulls_first })
    });
    let orders = Some(orders.collect::<Vec<_>>()).filter(|orders| !orders.is_empty())?;
    let all_keys = orders.len() == sort.expr().len();
    let top_k: Plan = Arc::new(BwdTopKExec::new(input.scan, orders, all_keys, k));
    let replace = |node: Plan| {
        Ok(if node.is::<BwdScanExec>() { Transformed::yes(Arc::clone(&top_k)) } else { Transformed::no(node) })
    };
    Some(Arc::clone(plan).transform_up(replace).ok()?.data)
}
