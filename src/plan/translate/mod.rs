//! All translation of DataFusion's expressions into programs.
//!
//! The expressions are physical ones over the table's whole schema. Where their meaning is subtle,
//! stock evaluates them on a few values, and the program is built from what it answers.

mod aggregates;
mod arithmetic;
mod bounds;
mod casts;
mod comparison;
mod keys;
mod numbers;
mod predicate;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};

pub(crate) use aggregates::{AggregateCall, Function, Grouped};
pub(crate) use bounds::{Bounding, Bounds};
pub(crate) use predicate::translate_filter;

use crate::column::{Encoding, Layout, scalar_key};
use crate::table::Snapshot;

pub(crate) type Expression = Arc<dyn PhysicalExpr>;

/// Why an expression is left to stock.
#[derive(Clone, Debug)]
pub(crate) struct Refusal(pub String);

pub(crate) type Translated<T> = Result<T, Refusal>;

pub(crate) fn refuse<T>(why: impl Into<String>) -> Translated<T> {
    Err(Refusal(why.into()))
}

impl From<DataFusionError> for Refusal {
    fn from(_: DataFusionError) -> Self {
        Self("it fails on some of the column's values".into())
    }
}

impl From<ArrowError> for Refusal {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

fn literal(expr: &Expression) -> Option<&ScalarValue> {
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
pub(crate) fn substitute(
    expr: &Expression,
    column: impl Fn(usize) -> Expression,
) -> datafusion::common::Result<Expression> {
    let replace = |node: Expression| {
        Ok(node
            .downcast_ref::<Column>()
            .map(|found| column(found.index()))
            .map_or(Transformed::no(node), Transformed::yes))
    };
    Ok(Arc::clone(expr).transform_up(replace)?.data)
}

/// The table that expressions are translated for.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub snapshot: &'a Snapshot,
}

impl Scope<'_> {
    fn schema(&self) -> &Schema {
        &self.snapshot.format.schema
    }

    fn data_type(&self, expr: &Expression) -> Translated<DataType> {
        Ok(expr.data_type(self.schema())?)
    }

    fn layout(&self, column: usize) -> Option<Layout> {
        Layout::of(self.schema().field(column).data_type())
    }

    fn domain(&self, column: usize) -> Translated<Encoding> {
        self.snapshot.columns[column]
            .domain
            .or_else(|why| refuse(format!("{} is not decomposed: {why}", self.schema().field(column).name())))
    }

    /// The column that `expr` is, if its ranks are in the order of its values.
    pub fn ordered_column(&self, expr: &Expression) -> Option<usize> {
        let column = expr.downcast_ref::<Column>()?.index();
        (self.domain(column).is_ok() && self.layout(column) != Some(Layout::Text)).then_some(column)
    }

    /// The column that `expr` is a deterministic function of, if there is just one.
    fn only_column(&self, expr: &Expression) -> Option<usize> {
        let mut found = None;
        let visit = expr.apply(|node| {
            let pure = match node.downcast_ref::<Column>() {
                Some(column) => *found.get_or_insert(column.index()) == column.index(),
                // Other leaves, such as subqueries, have values that are not known yet.
                None => !node.is_volatile_node() && (literal(node).is_some() || !node.children().is_empty()),
            };
            Ok(if pure { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
        });
        found.filter(|_| matches!(visit, Ok(TreeNodeRecursion::Continue)))
    }

    /// What stock makes of `expr` where its only column has these values.
    fn evaluate(&self, expr: &Expression, column: usize, values: ArrayRef) -> Translated<ArrayRef> {
        let field: Field = self.schema().field(column).clone().with_nullable(true);
        let input: Expression = Arc::new(Column::new(field.name(), 0));
        let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![values])?;
        Ok(substitute(expr, |_| Arc::clone(&input))?.evaluate(&batch)?.into_array(batch.num_rows())?)
    }

    /// The value of `expr` at each rank of its only column and then, if the column has NULLs, at NULL.
    fn tabulate(&self, expr: &Expression, column: usize) -> Translated<ArrayRef> {
        let null = (self.snapshot.columns[column].null_count > 0).then_some(None);
        let ranks: Vec<_> = (0..=self.domain(column)?.max_code).map(Some).chain(null).collect();
        self.evaluate(expr, column, self.snapshot.values(column, &ranks)?)
    }
}
