//! Variances, from a count, a sum and a sum of squares.
//!
//! Those of integers are exact. Those of floats lose digits where a group lies far from zero, so they then sum each row's
//! distance from a *centre* near its group's mean, which a sample or a first pass has found.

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

/// The slots of a program's distinct variances of floats. Nothing else reads their sums, so those can change.
pub(super) struct FloatMoments(Vec<Slots>);

/// The slot that counts some floats, and the node of their distances.
pub(super) type Distances = (usize, NodeId);

/// For each of [`FloatMoments`], each group's centre. Empty where all are at the origin.
#[derive(Default)]
pub(in crate::plan) struct Centres(Vec<Vec<f64>>);

impl Centres {
    fn get(&self, index: usize, group: usize) -> f64 {
        self.0.get(index).map_or(0.0, |centres| centres[group])
    }
}

/// Whether its square fits a word, and stock would not round it.
fn sums_exactly(int: &Int) -> bool {
    int.max <= u32::MAX.into() && int.bounds().iter().all(|bound| bound.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS)
}

impl Builder {
    /// The sums of these distances and of their squares.
    fn float_sums(&mut self, (count, distance): Distances) -> [Slot; 2] {
        let square = self.apply(Operator::FloatMultiply, distance, distance);
        [distance, square].map(|node| Slot { fold: Fold::FloatSum(node), ..self.program.slots[count] })
    }

    pub fn moments(&mut self, value: Value, rows: &Predicate, floats: &mut Vec<Distances>) -> Translated<Moments> {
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
                let distances = (self.slot(Fold::Count, &rows), self.apply(Operator::FloatSubtract, node, constant));
                Ok(Moments::Floats { index: position_or_push(floats, distances), origin })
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
    /// Adds the slots of their sums, after all others.
    pub fn new(builder: &mut Builder, floats: Vec<Distances>) -> Self {
        let slots = floats.into_iter().map(|distances| {
            let (sums, first) = (builder.float_sums(distances), builder.program.slots.len());
            builder.program.slots.extend(sums);
            [distances.0, first, first + 1]
        });
        Self(slots.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The groups' means, unless these `totals` of distances from `centres` tell every variance well enough.
    pub fn recentre(&self, centres: &Centres, totals: &Totals, groups: usize) -> Option<Centres> {
        let cancels = |slots: Slots, group: usize| {
            let (count, _, spread) = of_floats(totals, slots, group);
            count > 1 && f64::from_bits(totals.get(group, slots[2]) as u64) > MAX_CANCELLATION * spread
        };
        self.0.iter().find(|&&slots| (0..groups).any(|group| cancels(slots, group)))?;
        let means = self.0.iter().enumerate().map(|(index, &slots)| {
            (0..groups).map(|group| centres.get(index, group) + of_floats(totals, slots, group).1).collect()
        });
        Some(Centres(means.collect()))
    }

    /// `program`, with distances from `centres`.
    pub fn centred(&self, program: &Aggregation, centres: &Centres) -> Aggregation {
        let mut builder = Builder { program: program.clone() };
        for (&[count, sum, squares], centres) in self.0.iter().zip(&centres.0) {
            let centre = match program.group {
                Some(group) => builder.lookup_words(group, bytemuck::cast_slice(centres)),
                None => builder.constant(centres[0].to_bits()),
            };
            if let Fold::FloatSum(distance) = program.slots[sum].fold {
                let distance = builder.apply(Operator::FloatSubtract, distance, centre);
                [builder.program.slots[sum], builder.program.slots[squares]] = builder.float_sums((count, distance));
            }
        }
        builder.finish()
    }

    /// Stock's state of a variance: each group's count, mean and spread.
    pub fn state(&self, of: &Moments, (totals, centres): (&Totals, &Centres), groups: &[usize]) -> Vec<ArrayRef> {
        let read = |&group: &usize| match *of {
            Moments::Integers { slots, offset, scale } => {
                let (count, mean, spread) = of_integers(totals, slots, group);
                (count, offset + scale * mean, spread * scale * scale)
            }
            Moments::Floats { index, origin } => {
                let (count, mean, spread) = of_floats(totals, self.0[index], group);
                (count, origin + centres.get(index, group) + mean, spread)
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
