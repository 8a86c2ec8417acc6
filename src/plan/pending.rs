//! Comparisons with scalar subqueries, whose values are known only once the query runs.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Literal};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};

use super::dynamic::columns_in;
use super::input::{Input, replace_scan};
use super::operator::Plan;
use super::translate::{Expression, Scope, translate_filter};
use crate::program::{Comparison, Predicate};

/// `side operator value`, which translates whatever the value turns out to be.
#[derive(Clone)]
pub(super) struct Pending {
    /// Over the table's columns.
    side: Expression,
    operator: Operator,
    value: Expression,
}

fn has_subquery(expr: &Expression) -> bool {
    expr.exists(|node| Ok(node.is::<ScalarSubqueryExpr>())).unwrap_or(false)
}

/// Whether it fails by overflow at most. Other filters may be there to guard a division, say.
fn needs_no_guard(value: &Expression) -> bool {
    let may_fail = |node: &Expression| {
        Ok(match (node.downcast_ref::<BinaryExpr>(), node.downcast_ref::<CastExpr>()) {
            (Some(binary), _) => !matches!(binary.op(), Operator::Plus | Operator::Minus | Operator::Multiply),
            (_, Some(cast)) => cast.expr().data_type(&Schema::empty())?.is_string(),
            _ => !node.children().is_empty(),
        })
    };
    matches!(value.exists(may_fail), Ok(false))
}

impl Pending {
    /// `is_alone` says that the rows have no other filter.
    fn of(scope: Scope, expr: &Expression, is_alone: bool) -> Option<Self> {
        let binary = expr.downcast_ref::<BinaryExpr>().filter(|_| !is_volatile(expr))?;
        let (left, operator, right) = (Arc::clone(binary.left()), *binary.op(), Arc::clone(binary.right()));
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        let this = match operator {
            Eq | NotEq | Lt | LtEq | Gt | GtEq if has_subquery(&right) => Self { side: left, operator, value: right },
            Eq | NotEq | Lt | LtEq | Gt | GtEq => Self { side: right, operator: operator.swap()?, value: left },
            _ => return None,
        };
        let is_constant = has_subquery(&this.value) && columns_in(&this.value).is_empty();
        if !is_constant || !scope.is_monotone(&this.side) || !(is_alone || needs_no_guard(&this.value)) {
            return None;
        }
        // Only NaN can keep such a side from translating.
        let data_type = this.value.data_type(&Schema::empty()).ok()?;
        let probe = match data_type.is_floating() {
            true => ScalarValue::from(f64::NAN).cast_to(&data_type),
            false => ScalarValue::new_default(&data_type),
        };
        let predicate = translate_filter(scope, &this.with(Arc::new(Literal::new(probe.ok()?)))).ok()?;
        (!predicate.is_computed()).then_some(this)
    }

    fn with(&self, value: Expression) -> Expression {
        Arc::new(BinaryExpr::new(Arc::clone(&self.side), self.operator, value))
    }

    pub fn expr(&self) -> Expression {
        self.with(Arc::clone(&self.value))
    }

    /// A guess at the share of rows that pass.
    pub fn share(&self) -> f64 {
        Comparison::share(self.operator == Operator::Eq)
    }

    /// The rows that pass, once the subqueries have run.
    pub fn predicate(&self, scope: Scope) -> Result<Predicate> {
        let one_row = RecordBatch::try_new_with_options(
            Arc::new(Schema::empty()),
            Vec::new(),
            &RecordBatchOptions::new().with_row_count(Some(1)),
        )?;
        let value = match self.value.evaluate(&one_row)? {
            ColumnarValue::Scalar(value) => value,
            ColumnarValue::Array(array) => ScalarValue::try_from_array(&array, 0)?,
        };
        translate_filter(scope, &self.with(Arc::new(Literal::new(value))))
            .map_err(|why| internal_datafusion_err!("a comparison with a subquery does not translate: {why}"))
    }
}

/// Moves such comparisons out of stock's filters, into the scans beneath them.
pub(super) fn push_into_scans(plan: Plan) -> Result<Plan> {
    let push = |plan: Plan| {
        let filter = plan.downcast_ref::<FilterExec>();
        let filter = filter.filter(|filter| filter.fetch().is_none() && filter.projection().is_none());
        let Some((filter, input)) = filter.and_then(|filter| Some((filter, Input::of(filter.input())?))) else {
            return Ok(Transformed::no(plan));
        };
        let (scope, mut pending, mut rest) = (Scope::of(&input.scan.filter.execution.snapshot), Vec::new(), Vec::new());
        let conjuncts = split_conjunction(filter.predicate());
        let is_alone = conjuncts.len() == 1 && input.scan.filter.is_empty();
        for conjunct in conjuncts {
            match Pending::of(scope, &input.resolve(conjunct)?, is_alone) {
                Some(comparison) => pending.push(comparison),
                None => rest.push(Arc::clone(conjunct)),
            }
        }
        if pending.is_empty() {
            return Ok(Transformed::no(plan));
        }
        let scan = input.scan.with_filter(input.scan.filter.awaiting(pending));
        let rows = replace_scan(filter.input(), Arc::new(scan))?;
        Ok(Transformed::yes(match conjunction_opt(rest) {
            Some(rest) => Arc::new(FilterExecBuilder::from(filter).with_input(rows).with_predicate(rest).build()?),
            None => rows,
        }))
    };
    Ok(plan.transform_up(push)?.data)
}
