//! All translation of DataFusion's expressions into programs.
//!
//! The expressions are physical ones over a [`Scope`]'s whole schema. Where their meaning is subtle,
//! stock evaluates them on a few values, and the program is built from what it answers.

mod aggregates;
mod arithmetic;
mod bounds;
mod calendar;
mod casts;
mod comparison;
mod computed;
mod functions;
mod histogram;
mod keys;
mod lookups;
mod measures;
mod moments;
mod monotone;
mod numbers;
mod predicate;
mod scope;

use std::fmt::{Display, Formatter};
use std::sync::Arc;

pub(in crate::plan) use aggregates::{AggregateCall, Function, Grouped};
pub(in crate::plan) use arithmetic::position_or_push;
pub(in crate::plan) use bounds::{Bounding, Bounds};
use datafusion::arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
pub(in crate::plan) use lookups::{JoinedColumn, JoinedColumns, Lookup, MAX_RENUMBERED_RANKS, insert_lookups};
pub(in crate::plan) use moments::Centres;
pub(in crate::plan) use predicate::{check_nesting, translate_filter, translate_filter_on};
pub(in crate::plan) use scope::Scope;

use crate::column::scalar_key;

pub(in crate::plan) type Expression = Arc<dyn PhysicalExpr>;

/// Evaluating a function on this many values is always cheap.
const FEW_VALUES: usize = 1 << 11;

/// Why an expression is left to stock.
#[derive(Clone, Debug)]
pub(in crate::plan) enum Refusal {
    /// It would translate for more rows.
    TooManyStrings,
    Other(String),
}

impl Display for Refusal {
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::TooManyStrings => "its column has too many strings for so few rows",
            Self::Other(why) => why,
        })
    }
}

pub(in crate::plan) type Translated<T> = Result<T, Refusal>;

pub(in crate::plan) fn refuse<T>(why: impl Into<String>) -> Translated<T> {
    Err(Refusal::Other(why.into()))
}

impl From<DataFusionError> for Refusal {
    fn from(_: DataFusionError) -> Self {
        Self::Other("it fails on some of the column's values".into())
    }
}

impl From<ArrowError> for Refusal {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

/// The index of the column that `expr` is.
pub(in crate::plan) fn column_of(expr: &Expression) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

pub(in crate::plan) fn literal(expr: &Expression) -> Option<&ScalarValue> {
    expr.downcast_ref::<Literal>().map(Literal::value)
}

/// The key of a scalar; `None` for NULL.
fn exact_key(value: &ScalarValue) -> Translated<Option<i128>> {
    match scalar_key(value) {
        Some(i128::MIN | i128::MAX) => refuse("it has a decimal of more than 128 bits"),
        key => Ok(key),
    }
}

/// Replaces each column of `expr` by the expression at its index.
pub(in crate::plan) fn substitute(
    expr: &Expression,
    column: impl Fn(usize) -> Expression,
) -> datafusion::common::Result<Expression> {
    let replace = |node: Expression| Ok(column_of(&node).map(&column).map_or(Transformed::no(node), Transformed::yes));
    Ok(Arc::clone(expr).transform_up(replace)?.data)
}
