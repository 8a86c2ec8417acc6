//! Comparisons of arithmetic expressions, which no range of ranks can stand for.

use std::sync::Arc;

use datafusion::logical_expr::Operator;

use super::comparison::oriented;
use super::numbers::{Number, Numbers};
use super::{Expression, Scope, Translated, refuse};
use crate::program::{Computed, Predicate};

/// The share of rows with `left < right` or `left = right`, if their difference is uniform within its bounds.
fn share(left: [f64; 2], right: [f64; 2], equality: bool) -> f64 {
    let (least, greatest) = (left[0] - right[1], left[1] - right[0]);
    let share = if equality { 1.0 / (greatest - least + 1.0) } else { -least / (greatest - least) };
    if share.is_nan() { 0.5 } else { share.clamp(0.001, 0.999) }
}

impl Scope<'_> {
    /// As [`Self::compare`].
    pub(super) fn compare_computed(
        &self,
        sides: [&Expression; 2],
        operator: Operator,
    ) -> Translated<(Predicate, [Predicate; 2])> {
        if self.data_type(sides[0])? != self.data_type(sides[1])? {
            return refuse("its sides have different types");
        }
        let mut numbers = Numbers::new(*self);
        // How many rows are tested is not known yet, so only a few values are tabulated.
        numbers.rows = Some(0);
        let (left, right) = (numbers.value(sides[0])?, numbers.value(sides[1])?);
        let (nodes, bounds, floats) = match (left.number, right.number) {
            (Number::Int(left), Number::Int(right)) => {
                let (a, b) = (left.bounds(), right.bounds());
                let least = a[0].min(b[0]);
                if a[1].max(b[1]).abs_diff(least) > u64::MAX.into() {
                    return refuse("its sides span more than 64 bits together");
                }
                let nodes = [left, right].map(|int| numbers.builder.word(int, least));
                (nodes, [a, b].map(|bounds| bounds.map(|bound| (bound - least) as f64)), false)
            }
            (Number::Float(left), Number::Float(right))
                if left.bounds[0].is_finite() && right.bounds[0].is_finite() =>
            {
                ([left.node, right.node], [left.bounds, right.bounds], true)
            }
            _ => return refuse("it compares floats that may be infinite or NaN"),
        };
        let (program, nodes) = numbers.builder.finish_with(nodes);
        if !program.conditions.is_empty() || program.columns().any(|column| self.joined_column(column).is_some()) {
            return refuse("it computes with a CASE, or on a joined table");
        }
        let test = oriented([0, 1], operator, |[first, second], equality| {
            let (sides, share) = ([nodes[first], nodes[second]], share(bounds[first], bounds[second], equality));
            Predicate::Computed(Arc::new(Computed { nodes: program.nodes, sides, equality, floats, share }))
        });
        Ok((test, [left.valid, right.valid]))
    }
}
