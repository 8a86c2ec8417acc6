//! Filters that joins and sorts above a scan or an aggregate fill in while the query runs.
//!
//! They only spare work, so whatever of a join's cannot be translated is ignored.

use std::cell::LazyCell;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeIterator, TreeNodeRecursion};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPropagation};
use futures::FutureExt;
use parking_lot::Mutex;

use super::explain::{Facts, sql};
use super::filter::Filter;
use super::input::table_column;
use super::leftover::{Hints, Leftover};
use super::operator::Plan;
use super::translate::{Expression, Scope, column_of, substitute, translate_filter_on};
use crate::column::{Layout, has_narrow_keys};
use crate::program::Predicate;

/// With fewer rows, testing each distinct string costs more than the operator above spends on the rows.
const ROWS_PER_STRING: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Producer {
    Sort,
    Other,
}

#[derive(Clone)]
pub(super) struct Demands {
    pub predicate: Predicate,
    /// What sorts ask beyond that.
    pub hints: Hints,
}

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
    /// What fills it in, once that is confirmed.
    producer: OnceLock<Producer>,
    /// Its last state, translated once for all partitions.
    complete: OnceLock<Demands>,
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
        let has_codes = |key: &&Expression| {
            key.data_type(schema).is_ok_and(|key| Layout::of(&key).is_some() && !has_narrow_keys(&key))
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
                producer: OnceLock::new(),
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

    pub fn offered(&self) -> impl Iterator<Item = &Arc<DynamicFilter>> {
        self.0.iter()
    }

    /// Until [`super::ConfirmDynamicFilters`] has confirmed one, it must not be used.
    fn confirmed(&self) -> impl Iterator<Item = &Arc<DynamicFilter>> {
        self.0.iter().filter(|filter| filter.producer.get().is_some())
    }

    pub fn are_in_use(&self) -> bool {
        self.confirmed().next().is_some()
    }

    pub fn any_besides_sorts(&self) -> bool {
        self.confirmed().any(|filter| filter.producer.get() != Some(&Producer::Sort))
    }

    /// Whether they will not change any more.
    pub fn are_complete(&self) -> bool {
        self.confirmed().all(|filter| filter.is_complete())
    }

    /// What they say of the table's rows at the moment.
    pub fn demands(&self) -> Demands {
        let (predicates, hints): (Vec<_>, Vec<_>) =
            self.confirmed().map(|filter| filter.demands()).map(|one| (one.predicate, one.hints)).unzip();
        Demands { predicate: Predicate::all(predicates), hints: hints.concat().into() }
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
    pub fn confirm(&self, producer: Producer) {
        self.producer.get_or_init(|| producer);
    }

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

    fn demands(&self) -> Demands {
        let keys = self.keys.lock().clone();
        if !keys.is_empty() {
            // Stock's lists of the same keys are slow to read.
            Demands { predicate: Predicate::all(keys), hints: Hints::default() }
        } else if self.is_complete() {
            self.complete.get_or_init(|| self.translate()).clone()
        } else {
            self.translate()
        }
    }

    fn translate(&self) -> Demands {
        let snapshot = &self.rows.execution.snapshot;
        let current = self.stock().and_then(|filter| filter.current().ok());
        // Sorts and joins treat signed zeros differently from the comparisons that they hand down.
        let is_float = |node: &Expression| Ok(node.data_type(&snapshot.format.schema)?.is_floating());
        let parts = current.iter().flat_map(split_conjunction).filter_map(|part| self.on_table(part));
        let max_strings = LazyCell::new(|| self.rows.expected_rows() / ROWS_PER_STRING);
        let (mut predicates, mut hints) = (Vec::new(), Vec::new());
        for part in parts.filter(|part| matches!(part.exists(is_float), Ok(false))) {
            match translate_filter_on(Scope::of(snapshot), &part, *max_strings) {
                Ok(predicate) => predicates.push(predicate),
                Err(why) if self.producer.get() == Some(&Producer::Sort) && !is_volatile(&part) => {
                    hints.extend(Leftover::new(part, why, &snapshot.format).map(Arc::new));
                }
                Err(_) => {}
            }
        }
        Demands { predicate: Predicate::all(predicates), hints: hints.into() }
    }
}

/// In order of appearance.
pub(super) fn columns_in(expr: &Expression) -> Vec<usize> {
    let mut columns = Vec::new();
    _ = expr.apply(|node| {
        columns.extend(column_of(node));
        Ok(TreeNodeRecursion::Continue)
    });
    columns
}
