//! Variances, from a count, a sum and a sum of squares.
//!
//! Those of integers are exact. Those of floats lose digits where a group lies far from zero, so a second pass then
//! sums each row's distance from its group's mean.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::i256;

use super::arithmetic::{Builder, Int};
use super::casts::decimal_scale;
use super::numbers::{Number, Numbers, Value};
use super::{Expression, Translated, refuse};
use crate::program::{Aggregation, Fold, NodeId, Operator, Predicate, Slot, Totals};

/// Squares of floats up to this large can be summed over any table.
const MAX_FLOAT: f64 = 1e140;
/// One pass is enough while the squares sum to at most this many times the squared distances from the mean.
const MAX_CANCELLATION: f64 = 256.0;

/// The slots that count some words, and sum them and their squares. A word stands for `offset + scale * word`.
pub(super) struct Moments {
    slots: [usize; 3],
    are_floats: bool,
    offset: f64,
    scale: f64,
}

/// Whether its square fits a word, and stock would not round it.
fn sums_exactly(int: &Int) -> bool {
    int.max <= u32::MAX.into() && int.bounds().iter().all(|bound| bound.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS)
}

impl Builder {
    /// The sums of `value - origin` and of its square.
    fn float_sums(&mut self, value: NodeId, origin: NodeId) -> [Fold; 2] {
        let distance = self.apply(Operator::FloatSubtract, value, origin);
        [distance, self.apply(Operator::FloatMultiply, distance, distance)].map(Fold::FloatSum)
    }
}

impl Numbers<'_> {
    pub fn moments(&mut self, expr: &Expression, rows: &Predicate) -> Translated<Moments> {
        if let Ok((int, valid, data_type)) = self.before_cast_to_double(expr)
            && sums_exactly(&int)
        {
            let (word, rows) = (self.builder.raw(int), rows.clone().and(valid));
            let square = self.builder.apply(Operator::Multiply, word, word);
            let slots = [Fold::Count, Fold::Sum(word), Fold::Sum(square)].map(|fold| self.builder.slot(fold, &rows));
            let divisor = 10f64.powi(decimal_scale(&data_type).unwrap_or(0).into());
            let [offset, scale] = [int.offset, int.scale].map(|number| number as f64 / divisor);
            return Ok(Moments { slots, are_floats: false, offset, scale });
        }
        let Value { number, valid } = self.value(expr)?;
        let float = match number {
            Number::Float(float) if float.bounds.iter().all(|bound| bound.abs() <= MAX_FLOAT) => float,
            _ => return refuse("it takes the variance of floats that may be huge, infinite or NaN"),
        };
        let (builder, rows) = (&mut self.builder, rows.clone().and(valid));
        let offset = float.bounds[0].max(0.0).min(float.bounds[1]);
        let (count, origin) = (builder.slot(Fold::Count, &rows), builder.constant(offset.to_bits()));
        // A second pass changes these slots, so no other variance may share them.
        let (first, condition) = (builder.program.slots.len(), builder.condition(&rows));
        let sums = builder.float_sums(float.node, origin);
        builder.program.slots.extend(sums.map(|fold| Slot { fold, condition }));
        Ok(Moments { slots: [count, first, first + 1], are_floats: true, offset, scale: 1.0 })
    }
}

/// `program` with the floats of `all` taken from their groups' means, unless its `totals` tell every variance well enough.
pub(super) fn second_pass<'a>(
    all: impl Iterator<Item = &'a Moments> + Clone,
    program: &Aggregation,
    totals: &Totals,
) -> Option<Aggregation> {
    let floats = all.filter(|moments| moments.are_floats);
    floats.clone().find(|moments| (0..program.groups).any(|group| moments.cancels(totals, group)))?;
    let mut builder = Builder { program: program.clone() };
    for moments @ &Moments { slots: [_, sum, squares], .. } in floats {
        let means = (0..program.groups).map(|group| moments.mean(totals, group).to_bits());
        let mean = match program.group {
            Some(group) => {
                let [low, high] = [0, 32].map(|shift| means.clone().map(|mean| (mean >> shift) as u32).collect());
                builder.wide_lookup(group, low, high)
            }
            None => builder.constant(moments.mean(totals, 0).to_bits()),
        };
        let [first, second] = builder.float_sums(program.slots[sum].fold.input()?, mean);
        (builder.program.slots[sum].fold, builder.program.slots[squares].fold) = (first, second);
    }
    Some(builder.finish())
}

impl Moments {
    /// The mean of a group's words.
    fn mean(&self, totals: &Totals, group: usize) -> f64 {
        let [count, sum, _] = self.slots.map(|slot| totals.get(group, slot));
        (if self.are_floats { f64::from_bits(sum as u64) } else { sum as f64 }) / count.max(1) as f64
    }

    /// The sum of their squared distances from it.
    fn spread(&self, totals: &Totals, group: usize) -> f64 {
        let [count, sum, squares] = self.slots.map(|slot| totals.get(group, slot));
        if self.are_floats {
            let [sum, squares] = [sum, squares].map(|total| f64::from_bits(total as u64));
            return (squares - sum * self.mean(totals, group)).max(0.0);
        }
        let wide = |total: u128| i256::from_parts(total, 0);
        let (low, high) = (wide(count) * wide(squares) - wide(sum) * wide(sum)).to_parts();
        (high as f64 * 2f64.powi(128) + low as f64) / count.max(1) as f64
    }

    /// Whether that sum of floats has lost too many digits.
    fn cancels(&self, totals: &Totals, group: usize) -> bool {
        let [count, _, squares] = self.slots.map(|slot| totals.get(group, slot));
        count > 1 && f64::from_bits(squares as u64) > MAX_CANCELLATION * self.spread(totals, group)
    }

    /// Stock's state: each group's count, mean and spread. `last` are the totals of the second pass, or else the `first`.
    pub fn state(&self, [first, last]: [&Totals; 2], groups: &[usize]) -> Vec<ArrayRef> {
        let counts = groups.iter().map(|&group| first.get(group, self.slots[0]) as u64);
        let means = groups.iter().map(|&group| self.offset + self.scale * self.mean(first, group));
        let spreads = groups.iter().map(|&group| self.spread(last, group) * self.scale * self.scale);
        vec![
            Arc::new(UInt64Array::from_iter_values(counts)),
            Arc::new(Float64Array::from_iter_values(means)),
            Arc::new(Float64Array::from_iter_values(spreads)),
        ]
    }
}
