//! Variances, from a count, a sum and a sum of squares.
//!
//! Those of integers are exact. Those of floats lose digits where a group lies far from zero, so a second pass then
//! sums each row's distance from its group's mean.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::i256;

use super::arithmetic::{Builder, Int, position_or_push};
use super::numbers::{Float, Fraction, Number, Value};
use super::{Translated, refuse};
use crate::program::{Aggregation, Fold, NodeId, Operator, Predicate, Slot, Totals};

/// Squares of floats up to this large can be summed over any table.
const MAX_FLOAT: f64 = 1e140;
/// One pass is enough while the squares sum to at most this many times the squared distances from the mean.
const MAX_CANCELLATION: f64 = 256.0;

/// The slots that count some words, and sum them and their squares.
type Slots = [usize; 3];

pub(super) enum Moments {
    /// A word stands for `offset + scale * word`.
    Integers { slots: Slots, offset: f64, scale: f64 },
    /// The words are the distances of floats from `origin`. Their slots have this `index` in [`FloatMoments`].
    Floats { index: usize, origin: f64 },
}

/// The distinct slots of a program's variances of floats. A second pass has three slots for each, in their order.
#[derive(Default)]
pub(super) struct FloatMoments(Vec<Slots>);

/// Whether its square fits a word, and stock would not round it.
fn sums_exactly(int: &Int) -> bool {
    int.max <= u32::MAX.into() && int.bounds().iter().all(|bound| bound.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS)
}

impl Builder {
    /// The count, and the sums of `value - origin` and of its square.
    fn float_folds(&mut self, value: NodeId, origin: NodeId) -> [Fold; 3] {
        let distance = self.apply(Operator::FloatSubtract, value, origin);
        [Fold::Count, Fold::FloatSum(distance), Fold::FloatSum(self.apply(Operator::FloatMultiply, distance, distance))]
    }

    pub fn moments(&mut self, value: Value, rows: &Predicate, floats: &mut FloatMoments) -> Translated<Moments> {
        let rows = rows.clone().and(value.valid);
        match value.number {
            Number::Float(Float { fraction: Some(fraction @ Fraction { int, divisor, .. }), .. })
                if sums_exactly(&int) && fraction.subtracts_like_doubles() =>
            {
                let word = self.raw(int);
                let square = self.apply(Operator::Multiply, word, word);
                let slots = [Fold::Count, Fold::Sum(word), Fold::Sum(square)].map(|fold| self.slot(fold, &rows));
                let [offset, scale] = [int.offset, int.scale].map(|number| number as f64 / divisor);
                Ok(Moments::Integers { slots, offset, scale })
            }
            Number::Float(Float { node, bounds, .. }) if bounds.iter().all(|bound| bound.abs() <= MAX_FLOAT) => {
                let origin = bounds[0].max(0.0).min(bounds[1]);
                let constant = self.constant(origin.to_bits());
                let slots = self.float_folds(node, constant).map(|fold| self.slot(fold, &rows));
                Ok(Moments::Floats { index: position_or_push(&mut floats.0, slots), origin })
            }
            _ => refuse("it takes the variance of floats that may be huge, infinite or NaN"),
        }
    }
}

/// A group's count, the mean of its words, and the sum of their squared distances from that.
fn of_integers(totals: &Totals, slots: Slots, group: usize) -> (u64, f64, f64) {
    let [count, sum, squares] = slots.map(|slot| totals.get(group, slot));
    let (wide, divisor) = (|total: u128| i256::from_parts(total, 0), count.max(1) as f64);
    let (low, high) = (wide(count) * wide(squares) - wide(sum) * wide(sum)).to_parts();
    (count as u64, sum as f64 / divisor, (high as f64 * 2f64.powi(128) + low as f64) / divisor)
}

/// As [`of_integers`].
fn of_floats(totals: &Totals, slots: Slots, group: usize) -> (u64, f64, f64) {
    let [count, sum, squares] = slots.map(|slot| totals.get(group, slot) as u64);
    let [sum, squares] = [sum, squares].map(f64::from_bits);
    let mean = sum / count.max(1) as f64;
    (count, mean, (squares - sum * mean).max(0.0))
}

impl FloatMoments {
    /// Sums the floats of `program` from their groups' means, unless its `totals` tell every variance well enough.
    pub fn second_pass(&self, program: &Aggregation, totals: &Totals) -> Option<Aggregation> {
        let cancels = |slots: Slots, group: usize| {
            let (count, _, spread) = of_floats(totals, slots, group);
            count > 1 && f64::from_bits(totals.get(group, slots[2]) as u64) > MAX_CANCELLATION * spread
        };
        self.0.iter().find(|&&slots| (0..program.groups).any(|group| cancels(slots, group)))?;
        let mut builder = Builder { program: Aggregation { slots: Vec::new(), ..program.clone() } };
        for &slots in &self.0 {
            let means: Vec<_> = (0..program.groups).map(|group| of_floats(totals, slots, group).1.to_bits()).collect();
            let mean = match program.group {
                Some(group) => builder.lookup_words(group, &means),
                None => builder.constant(means[0]),
            };
            let Slot { fold, condition } = program.slots[slots[1]];
            let folds = builder.float_folds(fold.input()?, mean);
            builder.program.slots.extend(folds.map(|fold| Slot { fold, condition }));
        }
        Some(builder.finish())
    }

    /// Stock's state of a variance: each group's count, mean and spread, from the totals of one pass or of two.
    pub fn state(&self, of: &Moments, (first, second): (&Totals, Option<&Totals>), groups: &[usize]) -> Vec<ArrayRef> {
        let read = |&group: &usize| match *of {
            Moments::Integers { slots, offset, scale } => {
                let (count, mean, spread) = of_integers(first, slots, group);
                (count, offset + scale * mean, spread * scale * scale)
            }
            Moments::Floats { index, origin } => {
                let (count, mean, spread) = of_floats(first, self.0[index], group);
                let again = |second| of_floats(second, [0, 1, 2].map(|slot| 3 * index + slot), group).2;
                (count, origin + mean, second.map_or(spread, again))
            }
        };
        let (counts, means, spreads): (Vec<_>, Vec<_>, Vec<_>) = groups.iter().map(read).collect();
        vec![
            Arc::new(UInt64Array::from(counts)),
            Arc::new(Float64Array::from(means)),
            Arc::new(Float64Array::from(spreads)),
        ]
    }
}
