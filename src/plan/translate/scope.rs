//! The columns that expressions are translated for.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::expressions::Column;

use super::casts::cast_input;
use super::monotone::Monotone;
use super::{Expression, JoinedColumn, JoinedColumns, Translated, column_of, literal, refuse, substitute};
use crate::column::{Codec, Encoding, Layout};
use crate::program::{Predicate, RankSet};
use crate::table::Snapshot;

/// A table's columns, and then those of any tables joined with it.
#[derive(Clone, Copy)]
pub(in crate::plan) struct Scope<'a> {
    pub snapshot: &'a Snapshot,
    joined: Option<&'a JoinedColumns>,
}

impl<'a> Scope<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, joined: None }
    }

    pub fn joined(snapshot: &'a Snapshot, joined: &'a JoinedColumns) -> Self {
        Self { snapshot, joined: Some(joined) }
    }

    pub(super) fn joined_column(&self, column: usize) -> Option<&'a JoinedColumn> {
        self.joined?.columns[column].as_ref()
    }

    /// The table that a decomposed column belongs to, and its index there.
    fn home(&self, column: usize) -> (&'a Snapshot, usize) {
        self.joined_column(column).map_or((self.snapshot, column), |joined| (&joined.snapshot, joined.column))
    }

    pub(super) fn schema(&self) -> &Schema {
        self.joined.map_or(&self.snapshot.format.schema, |joined| &joined.schema)
    }

    pub(super) fn data_type(&self, expr: &Expression) -> Translated<DataType> {
        Ok(expr.data_type(self.schema())?)
    }

    pub(super) fn layout(&self, column: usize) -> Option<Layout> {
        Layout::of(self.schema().field(column).data_type())
    }

    pub(super) fn domain(&self, column: usize) -> Translated<Encoding> {
        let domain = match self.snapshot.columns.get(column) {
            Some(own) => own.domain,
            None => self.joined_column(column).map(|column| column.domain).ok_or("its values have no codes"),
        };
        domain.or_else(|why| refuse(format!("{} is not decomposed: {why}", self.schema().field(column).name())))
    }

    fn has_nulls(&self, column: usize) -> bool {
        let (snapshot, own) = self.home(column);
        snapshot.columns.get(own).is_some_and(|own| own.null_count > 0)
            || self.joined_column(column).is_some_and(|joined| joined.is_optional)
    }

    /// The rows whose rank in a decomposed column lies in one of these closed ranges or, if `null`, is NULL.
    pub(super) fn member(&self, column: usize, ranges: Vec<[u64; 2]>, null: bool) -> Predicate {
        match self.joined_column(column) {
            Some(joined) => Predicate::member(column, RankSet::new(ranges, joined.domain.max_code, null)),
            None => self.snapshot.member(column, ranges, null),
        }
    }

    pub fn not_null(&self, column: usize) -> Predicate {
        if self.has_nulls(column) { !self.member(column, Vec::new(), true) } else { Predicate::TRUE }
    }

    pub fn codec(&self, column: usize) -> Translated<&'a Codec> {
        let (snapshot, column) = self.home(column);
        Ok(snapshot.codec(column)?)
    }

    /// The values that these ranks of a decomposed column stand for; `None` gives NULL.
    pub(super) fn values(&self, column: usize, ranks: &[Option<u64>]) -> Translated<ArrayRef> {
        let (snapshot, column) = self.home(column);
        Ok(snapshot.values(column, ranks)?)
    }

    /// Whether `expr` is a decomposed column, inside anything that keeps or reverses its order.
    pub fn is_monotone(&self, expr: &Expression) -> bool {
        Monotone::new(*self, expr).is_ok()
    }

    /// The column whose integers or strings a join key is, and the encoding that gives their ranks.
    pub fn key_column(&self, expr: &Expression) -> Translated<(usize, Encoding)> {
        let mut casts = std::iter::successors(Some(expr), |expr| cast_input(expr));
        if let Some(column) = casts.clone().last().and_then(column_of) {
            let layout = |expr: &Expression| Layout::of(&self.data_type(expr).ok()?);
            let keeps_integers = || {
                [layout(expr), self.layout(column)].iter().all(|layout| layout.is_some_and(Layout::is_integer))
                    && Monotone::new(*self, expr).is_ok_and(|key| key.factor == Some(1))
            };
            let domain = self.domain(column)?;
            if casts.all(|expr| layout(expr) == Some(Layout::Text)) || keeps_integers() {
                return Ok((column, domain));
            }
        }
        refuse("a join key is no column of integers or strings")
    }

    /// The table's own column that `expr` is, if it is decomposed.
    pub fn coded_column(&self, expr: &Expression) -> Option<usize> {
        let column = column_of(expr)?;
        self.snapshot.columns.get(column)?.domain.is_ok().then_some(column)
    }

    /// The same, if its ranks are in the order of its values.
    pub fn ordered_column(&self, expr: &Expression) -> Option<usize> {
        self.coded_column(expr).filter(|&column| self.layout(column) != Some(Layout::Text))
    }

    /// The column that `expr` is a deterministic function of, if there is just one.
    pub(super) fn only_column(&self, expr: &Expression) -> Option<usize> {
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
    pub(super) fn evaluate(&self, expr: &Expression, column: usize, values: ArrayRef) -> Translated<ArrayRef> {
        let field: Field = self.schema().field(column).clone().with_nullable(true);
        let input: Expression = Arc::new(Column::new(field.name(), 0));
        let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![values])?;
        Ok(substitute(expr, |_| Arc::clone(&input))?.evaluate(&batch)?.into_array(batch.num_rows())?)
    }

    /// What `expr` is where its only column is NULL. `None` if no row is.
    pub(super) fn at_null(&self, expr: &Expression, column: usize) -> Translated<Option<ArrayRef>> {
        self.has_nulls(column).then(|| self.evaluate(expr, column, self.values(column, &[None])?)).transpose()
    }

    /// The value of each rank of a column and then, if it has NULLs, NULL.
    pub(super) fn all_values(&self, column: usize) -> Translated<ArrayRef> {
        let domain = self.domain(column)?;
        Ok(self.codec(column)?.all_values(&domain, self.has_nulls(column))?)
    }

    /// The value of `expr` at each of [`Self::all_values`] of its only column.
    pub(super) fn tabulate(&self, expr: &Expression, column: usize) -> Translated<ArrayRef> {
        self.evaluate(expr, column, self.all_values(column)?)
    }
}
