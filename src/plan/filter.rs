//! A scan's filters, sorted into those that run on codes and those that stock evaluates afterwards.

use std::sync::Arc;

use datafusion::common::{DFSchema, Result, assert_or_internal_err};
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_expr::create_physical_expr;

use super::explain::{Facts, sql};
use super::leftover::Leftover;
use super::pending::Pending;
use super::translate::{Expression, Refusal, Scope, Translated, check_nesting, translate_filter_on};
use crate::program::Predicate;
use crate::table::{Execution, Selection, Snapshot};

/// Each may take a sample, and further ones hardly change a plan.
const MAX_ESTIMATED_LEFTOVERS: usize = 4;

pub(super) fn physical(expr: &Expr, schema: &DFSchema, props: &ExecutionProps) -> Result<Expression> {
    create_physical_expr(expr, schema, props, &PhysicalPlanningContext::default())
}

/// A guess at how many rows pass `predicate`, whose selection is `selection`.
fn estimate_rows(snapshot: &Snapshot, predicate: &Predicate, selection: &Selection) -> f64 {
    (snapshot.rows as f64 * predicate.selectivity()).min(selection.rows() as f64)
}

/// Refuses those that would test more distinct strings than the others are expected to leave rows.
fn translate_conjuncts(execution: &Execution, conjuncts: &[Expression]) -> Vec<Translated<Predicate>> {
    let (snapshot, scope) = (&execution.snapshot, Scope::of(&execution.snapshot));
    let rows = if conjuncts.len() > 1 && !execution.options.require_device { 0 } else { usize::MAX };
    let mut translations: Vec<_> = conjuncts.iter().map(|expr| translate_filter_on(scope, expr, rows)).collect();
    let waits = |translation: &Translated<_>| matches!(translation, Err(Refusal::TooManyStrings));
    if translations.iter().any(waits) {
        let others = Predicate::all(translations.iter().flatten().cloned());
        let selection = Selection::new(snapshot, &others);
        let rows = selection.allowing_for_skew(estimate_rows(snapshot, &others, &selection) as usize);
        for (translation, expr) in translations.iter_mut().zip(conjuncts).filter(|(early, _)| waits(early)) {
            *translation = translate_filter_on(scope, expr, rows);
        }
    }
    translations
}

/// The rows that a query wants of a table.
#[derive(Clone)]
pub(super) struct Filter {
    pub execution: Arc<Execution>,
    /// The conjuncts that `predicate` stands for: those that a device can test, and the others.
    translated: Vec<Expression>,
    computed: Vec<Expression>,
    pub predicate: Predicate,
    pub selection: Selection,
    pub leftovers: Vec<Arc<Leftover>>,
    /// Not yet part of `predicate`; see [`Self::settled`].
    pending: Vec<Pending>,
    has_joins: bool,
}

impl Filter {
    pub fn new(execution: Arc<Execution>, filters: &[Expr], schema: &DFSchema, props: &ExecutionProps) -> Result<Self> {
        let conjuncts = filters.iter().flat_map(split_conjunction).map(|logical| physical(logical, schema, props));
        let conjuncts = conjuncts.collect::<Result<Vec<_>>>()?;
        let (mut translated, mut computed, mut parts, mut leftovers) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (translation, expr) in translate_conjuncts(&execution, &conjuncts).into_iter().zip(conjuncts) {
            match translation {
                Ok(predicate) => {
                    if predicate.is_computed() { &mut computed } else { &mut translated }.push(expr);
                    parts.push(predicate);
                }
                Err(why) => leftovers.push(Arc::new(Leftover::new(expr, why, &execution.snapshot.format)?)),
            }
        }
        let predicate = Predicate::all(parts);
        let selection = Selection::new(&execution.snapshot, &predicate);
        Ok(Self {
            execution,
            translated,
            computed,
            predicate,
            selection,
            leftovers,
            pending: Vec::new(),
            has_joins: false,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.translated.is_empty() && self.computed.is_empty() && self.is_all_on_codes() && !self.has_joins
    }

    /// Whether `predicate` is the whole of it.
    pub fn is_all_on_codes(&self) -> bool {
        self.leftovers.is_empty() && self.pending.is_empty()
    }

    /// This filter and comparisons with subqueries.
    pub fn awaiting(&self, more: Vec<Pending>) -> Self {
        Self { pending: [self.pending.clone(), more].concat(), ..self.clone() }
    }

    /// The same with the values of its subqueries, which have run before any operator beneath them does.
    pub fn settled(self: &Arc<Self>) -> Result<Arc<Self>> {
        if self.pending.is_empty() {
            return Ok(Arc::clone(self));
        }
        let mut settled = Self { pending: Vec::new(), ..Self::clone(self) };
        for pending in &self.pending {
            // Without rows, stock does not evaluate the value either, which may fail.
            if settled.selection.rows() > 0 {
                settled.predicate = settled.predicate.and(pending.predicate(Scope::of(&self.execution.snapshot))?);
                settled.selection = Selection::new(&self.execution.snapshot, &settled.predicate);
            }
            settled.translated.push(pending.expr());
        }
        Ok(Arc::new(settled))
    }

    /// As [`Selection::rows_to_test`], or all that a subquery may leave open.
    pub fn rows_to_test(&self) -> usize {
        if self.pending.is_empty() { self.selection.rows_to_test() } else { self.selection.rows() }
    }

    /// This filter and what the table's joins ask of its rows.
    pub fn joined(&self, joins: Predicate) -> Translated<Self> {
        check_nesting(&joins)?;
        let predicate = self.predicate.clone().and(joins);
        let selection = Selection::new(&self.execution.snapshot, &predicate);
        Ok(Self { predicate, selection, has_joins: true, ..self.clone() })
    }

    /// The rows that also meet `more`.
    pub fn narrowed(&self, more: Predicate) -> Selection {
        Selection::new(&self.execution.snapshot, &self.predicate.clone().and(more))
    }

    /// A guess at how many rows pass all but the leftover filters.
    pub fn estimate_on_codes(&self) -> f64 {
        let pending: f64 = self.pending.iter().map(Pending::share).product();
        estimate_rows(&self.execution.snapshot, &self.predicate, &self.selection) * pending
    }

    /// A guess at how many rows pass.
    pub fn estimate(&self) -> usize {
        let shares = self
            .leftovers
            .iter()
            .take(MAX_ESTIMATED_LEFTOVERS)
            .map(|leftover| leftover.share(&self.execution.snapshot, &self.selection));
        (self.estimate_on_codes() * shares.product::<f64>()).ceil() as usize
    }

    /// As [`Self::estimate`], but allowing for skew.
    pub fn expected_rows(&self) -> usize {
        self.selection.allowing_for_skew(self.estimate())
    }

    /// Called when execution starts: enforces `bwd.require_device`, and tells placement of the columns.
    pub fn begin(&self) -> Result<()> {
        assert_or_internal_err!(self.pending.is_empty(), "a filter lacks the values of its subqueries");
        self.execution.note_filter(&self.predicate);
        if self.is_empty() || !self.execution.options.require_device {
            return Ok(());
        }
        let why = match (self.execution.devices(usize::MAX), &self.leftovers[..], &self.computed[..]) {
            (Err(why), ..) => why,
            _ if self.has_joins || !self.translated.is_empty() => return Ok(()),
            (_, [first, ..], _) => format!("{} is left to stock, as {}", sql(&first.expr), first.why),
            (_, _, [first, ..]) => format!("{} is computed on the CPU", sql(first)),
            _ => return Ok(()),
        };
        self.execution.allow_cpu(&why)
    }

    pub fn explain(&self, facts: &mut Facts) {
        let pending = self.pending.iter().map(|pending| sql(&pending.expr()));
        facts.list("filter", self.translated.iter().map(sql).chain(pending));
        facts.list("computed_on_cpu", self.computed.iter().map(sql));
        facts.list(
            "left_to_stock",
            self.leftovers.iter().map(|leftover| format!("{} ({})", sql(&leftover.expr), leftover.why)),
        );
        facts.add("segments", format_args!("{} of {}", self.selection.0.len(), self.execution.snapshot.segments.len()));
    }
}
