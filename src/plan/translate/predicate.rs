//! SQL's three-valued logic, as two-valued predicates.
//!
//! An expression is translated for one truth value at a time: the rows that make it true, or those
//! that make it false. The remaining rows make it NULL.

use std::cell::Cell;
use std::cmp::Ordering;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, InListExpr, IsNotNullExpr, IsNullExpr, NotExpr};
use rayon::prelude::*;

use super::calendar::Stretches;
use super::monotone::Monotone;
use super::{Expression, FEW_VALUES, Refusal, Scope, Translated, column_of, literal, refuse};
use crate::column::Layout;
use crate::program::{MAX_NESTING, Predicate};

const MAX_DEPTH: usize = 64;
/// Tests of tests are translated for both truth values, so nodes may be visited many times.
const MAX_VISITS: usize = 1 << 20;

/// Any function of one column is tried on each possible value, if those are this few beside the rows.
const ROWS_PER_VALUE: usize = 256;
const MAX_VALUES: usize = 1 << 20;
const VALUES_PER_THREAD: usize = 1 << 13;

/// The rows that make `expr` true.
pub(in crate::plan) fn translate_filter(scope: Scope, expr: &Expression) -> Translated<Predicate> {
    translate_filter_on(scope, expr, usize::MAX)
}

/// As [`translate_filter`], but refuses with [`Refusal::TooManyStrings`] to test more distinct strings than `rows`.
pub(in crate::plan) fn translate_filter_on(scope: Scope, expr: &Expression, rows: usize) -> Translated<Predicate> {
    let logic = Logic { scope, max_strings: rows.max(FEW_VALUES), visits: Cell::new(0) };
    let predicate = logic.rows_or_tabulated(expr, true, 0)?;
    check_nesting(&predicate).map(|()| predicate)
}

pub(in crate::plan) fn check_nesting(predicate: &Predicate) -> Translated<()> {
    if predicate.nesting() > MAX_NESTING {
        return refuse(format!("it is nested too deeply: AND and OR alternate more than {MAX_NESTING} times"));
    }
    Ok(())
}

struct Logic<'a> {
    scope: Scope<'a>,
    max_strings: usize,
    visits: Cell<usize>,
}

/// The operands of a chain of one operator, which may be too long for recursion.
fn chain(expr: &Expression, operator: Operator) -> Vec<&Expression> {
    let (mut pending, mut operands) = (vec![expr], Vec::new());
    while let Some(expr) = pending.pop() {
        match expr.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == operator) {
            Some(binary) => pending.extend([binary.right(), binary.left()]),
            None => operands.push(expr),
        }
    }
    operands
}

impl Logic<'_> {
    /// As [`Self::rows`], but tries a function of one column on all its values rather than refuse or compute it.
    fn rows_or_tabulated(&self, expr: &Expression, truth: bool, depth: usize) -> Translated<Predicate> {
        let predicate = self.rows(expr, truth, depth);
        if predicate.as_ref().is_ok_and(|predicate| !predicate.is_computed()) {
            return predicate;
        }
        let limit = (self.scope.snapshot.rows / ROWS_PER_VALUE).min(MAX_VALUES) as u64;
        let tabulate = |column| match self.scope.domain(column)?.max_code < limit {
            true => self.by_dictionary(expr, column, truth),
            false => self.by_calendar(expr, column, truth, limit),
        };
        let column = self.scope.only_column(expr).filter(|&column| !self.is_always_tabulated(column));
        column.and_then(|column| tabulate(column).ok()).map_or(predicate, Ok)
    }

    fn is_always_tabulated(&self, column: usize) -> bool {
        matches!(self.scope.layout(column), Some(Layout::Text | Layout::Boolean))
    }

    /// The rows where `expr` is `truth`.
    fn rows(&self, expr: &Expression, truth: bool, depth: usize) -> Translated<Predicate> {
        if depth > MAX_DEPTH || self.visits.replace(self.visits.get() + 1) > MAX_VISITS {
            return refuse("it is nested too deeply");
        }
        let binary = expr.downcast_ref::<BinaryExpr>();
        if let Some(&operator @ (Operator::And | Operator::Or)) = binary.map(BinaryExpr::op) {
            // A function of one column is tabulated as a whole.
            let rows = if self.scope.only_column(expr).is_some() { Self::rows } else { Self::rows_or_tabulated };
            let parts = chain(expr, operator)
                .into_iter()
                .map(|part| rows(self, part, truth, depth + 1))
                .collect::<Translated<Vec<_>>>()?;
            return Ok(if (operator == Operator::And) == truth {
                Predicate::all(parts)
            } else {
                Predicate::any(parts)
            });
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            return self.rows(not.arg(), !truth, depth + 1);
        } else if let Some(value) = literal(expr) {
            return Ok(Predicate::constant(*value == ScalarValue::Boolean(Some(truth))));
        } else if let Some(column) = self.scope.only_column(expr)
            && self.is_always_tabulated(column)
        {
            return self.by_search(expr, truth).map_or_else(|| self.by_dictionary(expr, column, truth), Ok);
        }
        let oriented = |predicate: Predicate, holds: bool| if holds == truth { predicate } else { !predicate };
        if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            Ok(oriented(self.not_null(test.arg(), depth)?, false))
        } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            Ok(oriented(self.not_null(test.arg(), depth)?, true))
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            self.scope.in_list(list, truth != list.negated())
        } else if let Some(binary) = binary {
            let (equal, valid) = match binary.op() {
                _ if self.scope.data_type(binary.left())? == DataType::Boolean => {
                    self.compare_booleans(binary, depth)?
                }
                _ => self.scope.compare(binary)?,
            };
            Ok(match binary.op() {
                Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => {
                    let [left, right] = valid;
                    let same = Predicate::all([equal, left.clone(), right.clone()]).or((!left).and(!right));
                    oriented(same, *binary.op() == Operator::IsNotDistinctFrom)
                }
                _ => Predicate::all([oriented(equal, true)].into_iter().chain(valid)),
            })
        } else {
            refuse("it is no comparison of a column")
        }
    }

    fn not_null(&self, expr: &Expression, depth: usize) -> Translated<Predicate> {
        if self.scope.data_type(expr)? == DataType::Boolean {
            return Ok(self.rows(expr, true, depth + 1)?.or(self.rows(expr, false, depth + 1)?));
        }
        Ok(self.scope.not_null(Monotone::new(self.scope, expr)?.column))
    }

    /// As [`Scope::compare`], for operands that are themselves predicates. IS TRUE and its kin arrive so.
    fn compare_booleans(&self, binary: &BinaryExpr, depth: usize) -> Translated<(Predicate, [Predicate; 2])> {
        let truths =
            |side: &Expression| Translated::Ok([self.rows(side, false, depth + 1)?, self.rows(side, true, depth + 1)?]);
        let (left, right) = (truths(binary.left())?, truths(binary.right())?);
        let pairs: &[(usize, usize)] = match binary.op() {
            Operator::Eq | Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => &[(0, 0), (1, 1)],
            Operator::NotEq => &[(0, 1), (1, 0)],
            Operator::Lt => &[(0, 1)],
            Operator::Gt => &[(1, 0)],
            Operator::LtEq => &[(0, 0), (0, 1), (1, 1)],
            Operator::GtEq => &[(0, 0), (1, 0), (1, 1)],
            _ => return refuse("it is no comparison"),
        };
        let holds = Predicate::any(pairs.iter().map(|&(a, b)| left[a].clone().and(right[b].clone())));
        if holds.size() > MAX_VISITS / 16 {
            return refuse("it is nested too deeply");
        }
        Ok((holds, [left, right].map(Predicate::any)))
    }

    /// Spares a comparison of a column with a string from testing each distinct value.
    fn by_search(&self, expr: &Expression, truth: bool) -> Option<Predicate> {
        let (scope, binary) = (self.scope, expr.downcast_ref::<BinaryExpr>()?);
        let (column, string) = (column_of(binary.left())?, literal(binary.right())?.try_as_str()??);
        let holds = match binary.op() {
            Operator::Eq => Ordering::is_eq,
            Operator::NotEq => Ordering::is_ne,
            Operator::Lt => Ordering::is_lt,
            Operator::LtEq => Ordering::is_le,
            Operator::Gt => Ordering::is_gt,
            Operator::GtEq => Ordering::is_ge,
            _ => return None,
        };
        let (codec, domain) = (scope.codec(column).ok()?, scope.domain(column).ok()?);
        Some(scope.member(column, codec.search(&domain, string, |order| holds(order) == truth)?, false))
    }

    /// Evaluates `expr` once for each distinct value of its column.
    fn by_dictionary(&self, expr: &Expression, column: usize, truth: bool) -> Translated<Predicate> {
        let (scope, max) = (self.scope, self.scope.domain(column)?.max_code);
        if scope.layout(column) == Some(Layout::Text) && max >= self.max_strings as u64 {
            return Err(Refusal::TooManyStrings);
        }
        let values = scope.all_values(column)?;
        let share = if fits_any_stack(expr) { VALUES_PER_THREAD } else { values.len() };
        let holding = |first: usize| {
            let results = scope.evaluate(expr, column, values.slice(first, share.min(values.len() - first)))?;
            let holds = where_it_is(&results, truth)?;
            Ok(holds.set_slices().map(|(start, end)| [(first + start) as u64, (first + end - 1) as u64]).collect())
        };
        let shares = (0..values.len()).into_par_iter().step_by(share).map(holding);
        let mut ranges = shares.collect::<Translated<Vec<Vec<_>>>>()?.concat();
        let null = ranges.pop_if(|[_, last]| *last > max);
        ranges.extend(null.filter(|[first, _]| *first <= max).map(|[first, _]| [first, max]));
        Ok(scope.member(column, ranges, null.is_some()))
    }

    /// Evaluates calendar functions of a timestamp once for each of at most `limit` stretches of time.
    fn by_calendar(&self, expr: &Expression, column: usize, truth: bool, limit: u64) -> Translated<Predicate> {
        let (scope, domain) = (self.scope, self.scope.domain(column)?);
        let Stretches { start, length, results } = scope.stretches(expr, column, limit)?;
        let (holds, begin) = (where_it_is(&results, truth)?, |stretch: usize| start + stretch as i128 * length);
        let ranges = holds.set_slices().filter_map(|(first, end)| domain.codes_between(begin(first), begin(end) - 1));
        let null = scope.at_null(expr, column)?.map(|result| where_it_is(&result, truth)).transpose()?;
        Ok(scope.member(column, ranges.map(Into::into).collect(), null.is_some_and(|holds| holds.value(0))))
    }
}

fn where_it_is(results: &ArrayRef, truth: bool) -> Translated<BooleanBuffer> {
    let Some(results) = results.as_boolean_opt() else { return refuse("it is not boolean") };
    let holds = if truth { results.values().clone() } else { !results.values() };
    Ok(results.nulls().map_or_else(|| holds.clone(), |nulls| &holds & nulls.inner()))
}

/// Evaluation recurses, and the pool's threads may have less stack than the caller.
fn fits_any_stack(expr: &Expression) -> bool {
    let mut nodes = 0..MAX_DEPTH;
    expr.exists(|_| Ok(nodes.next().is_none())).is_ok_and(|has_more| !has_more)
}
