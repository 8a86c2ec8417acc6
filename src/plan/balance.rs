//! Turns long chains of AND or OR into balanced trees.
//!
//! Parsers make such a chain as deep as it is long. DataFusion's passes then take quadratic time
//! over it, and some recurse without a guard.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr};
use datafusion::optimizer::AnalyzerRule;

use super::BwdTable;

/// Shorter chains stay as they were written.
const LONG_CHAIN: usize = 64;

fn left_operand(expr: &Expr, operator: Operator) -> Option<&Expr> {
    if let Expr::BinaryExpr(binary) = expr { (binary.op == operator).then_some(&binary.left) } else { None }
}

/// The terms keep their order.
pub(super) fn balance(expr: Expr) -> Result<Transformed<Expr>> {
    expr.transform_down(|mut expr| {
        let Expr::BinaryExpr(BinaryExpr { op: operator @ (Operator::And | Operator::Or), .. }) = expr else {
            return Ok(Transformed::no(expr));
        };
        if std::iter::successors(Some(&expr), |expr| left_operand(expr, operator)).nth(LONG_CHAIN).is_none() {
            return Ok(Transformed::no(expr));
        }
        let mut terms = Vec::new();
        loop {
            match expr {
                Expr::BinaryExpr(BinaryExpr { left, op, right }) if op == operator => {
                    terms.push(*right);
                    expr = *left;
                }
                first => break terms.push(first),
            }
        }
        Ok(Transformed::yes(tree(terms.len(), &mut terms, operator)))
    })
}

/// Joins the last `count` of `terms`, which are in reverse order.
fn tree(count: usize, terms: &mut Vec<Expr>, operator: Operator) -> Expr {
    match count {
        1 => terms.pop().unwrap_or_default(),
        _ => binary_expr(tree(count.div_ceil(2), terms, operator), operator, tree(count / 2, terms, operator)),
    }
}

/// Balances the filters of plans that read a decomposed table. It runs before type coercion.
#[derive(Debug)]
pub(crate) struct BalanceFilters;

impl AnalyzerRule for BalanceFilters {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let is_ours = |node: &LogicalPlan| {
            Ok(
                matches!(node, LogicalPlan::TableScan(scan) if source_as_provider(&scan.source).is_ok_and(|table| table.is::<BwdTable>())),
            )
        };
        if !plan.exists(is_ours)? {
            return Ok(plan);
        }
        let balance_filter = |node| {
            if let LogicalPlan::Filter(_) = node { node.map_expressions(balance) } else { Ok(Transformed::no(node)) }
        };
        Ok(plan.transform_down(balance_filter)?.data)
    }

    fn name(&self) -> &str {
        "bwd_balance_filters"
    }
}
