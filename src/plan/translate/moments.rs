//! Variances, covariances and what follows from them, from a count and from sums of values and of their products.
//!
//! Those of integers are exact. Those of floats lose digits where a group lies far from zero, so they then sum each row's
//! distance from a *centre* near its group's mean, which a sample or a first pass has found.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::i256;

use super::arithmetic::{Builder, position_or_push};
use super::numbers::{Float, Fraction, Number, Value};
use super::{AggregateCall, Translated, refuse};
use crate::program::{Aggregation, Fold, NodeId, Operator, Predicate, Slot, Totals};

/// Squares of floats up to this large can be summed over any table.
const MAX_FLOAT: f64 = 1e140;
/// One pass is enough while the squares sum to at most this many times the squared distances from the mean.
const MAX_CANCELLATION: f64 = 256.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::plan) enum Statistic {
    /// Standard deviations too.
    Variance,
    Covariance,
    Correlation,
    Regression,
}

/// A column of stock's state, from the arguments with these numbers.
#[derive(Clone, Copy)]
enum Term {
    Zero,
    Mean(usize),
    /// The sum of the products of the distances from the means.
    Spread(usize, usize),
    Sum(usize),
    Products(usize, usize),
}

impl Statistic {
    /// Some are NULL just where an argument is constant, which must not vary by the rounding in stock's merging.
    fn merges_safely(self, call: &AggregateCall, are_whole: bool) -> bool {
        match self {
            Self::Variance | Self::Covariance => true,
            Self::Regression => are_whole,
            Self::Correlation => are_whole && call.is_grouped,
        }
    }

    /// What follows the count in stock's state.
    fn terms(self, call: &AggregateCall) -> &'static [Term] {
        use Term::*;
        match self {
            Self::Variance => &[Mean(0), Spread(0, 0)],
            Self::Covariance => &[Mean(0), Mean(1), Spread(0, 1)],
            Self::Regression => &[Mean(1), Mean(0), Spread(1, 1), Spread(0, 0), Spread(0, 1)],
            Self::Correlation if !call.is_grouped => &[Mean(0), Spread(0, 0), Mean(1), Spread(1, 1), Spread(0, 1)],
            Self::Correlation if call.is_partial => &[Sum(0), Sum(1), Products(0, 1), Products(0, 0), Products(1, 1)],
            // Where nothing is merged, sums of the distances from the means serve as well, and lose no digits.
            Self::Correlation => &[Zero, Zero, Spread(0, 1), Spread(0, 0), Spread(1, 1)],
        }
    }
}

pub(super) struct Moments {
    statistic: Statistic,
    summed: Summed,
    count: usize,
    /// Each argument's sum; a variance has its one twice. For floats, these and `products` are places in [`FloatMoments`].
    sums: [usize; 2],
    /// Of each argument with each.
    products: [[usize; 2]; 2],
}

/// What is summed for each argument.
#[derive(Clone, Copy)]
enum Summed {
    Integers([Fraction; 2]),
    /// The distances from these origins.
    Floats([f64; 2]),
}

/// A program's distinct moments of floats. They take its last slots, which nothing else reads, so those can change.
#[derive(Default)]
pub(super) struct FloatMoments {
    /// The slot that counts some floats, and the node of their distances in the unfinished program.
    distances: Vec<(usize, NodeId)>,
    /// The distances that are multiplied: each with itself, and some with others.
    products: Vec<[usize; 2]>,
    first_slot: usize,
}

/// For each distance of [`FloatMoments`], each group's centre. Empty where all are at the origin.
#[derive(Default)]
pub(in crate::plan) struct Centres(Vec<Vec<f64>>);

impl Centres {
    fn get(&self, index: usize, group: usize) -> f64 {
        self.0.get(index).map_or(0.0, |centres| centres[group])
    }
}

/// The fraction that `float` is, if its square fits a word and stock would not round it.
fn exactly(float: Float) -> Option<Fraction> {
    float.fraction.filter(|fraction @ Fraction { int, .. }| {
        int.max <= u32::MAX.into()
            && int.bounds().iter().all(|bound| bound.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS)
            && fraction.subtracts_like_doubles()
    })
}

/// What `product` makes of each of `both` with each, the lesser first.
fn products_of(both: [usize; 2], mut product: impl FnMut([usize; 2]) -> usize) -> [[usize; 2]; 2] {
    both.map(|a| both.map(|b| product([a.min(b), a.max(b)])))
}

impl Builder {
    pub fn moments(
        &mut self,
        (statistic, call): (Statistic, &AggregateCall),
        arguments: Vec<Value>,
        rows: Predicate,
        floats: &mut FloatMoments,
    ) -> Translated<Moments> {
        let numbers = [arguments.first(), arguments.last()].map(|value| value.map(|value| value.number));
        let [Some(Number::Float(first)), Some(Number::Float(last))] = numbers else {
            return refuse("its arguments are no floats");
        };
        let rows = arguments.into_iter().fold(rows, |rows, value| rows.and(value.valid));
        let count = self.slot(Fold::Count, &rows);
        let fractions = exactly(first).zip(exactly(last)).map(<[_; 2]>::from);
        let are_whole = fractions.is_some_and(|both| both.iter().all(|fraction| fraction.divisor == 1.0));
        if call.is_partial && !statistic.merges_safely(call, are_whole) {
            return refuse("merging its states would round their means");
        }
        if let Some(fractions) = fractions {
            let words = fractions.map(|fraction| self.raw(fraction.int));
            let sums = words.map(|word| self.slot(Fold::Sum(word), &rows));
            let products = products_of(words, |[a, b]| {
                let product = self.apply(Operator::Multiply, a, b);
                self.slot(Fold::Sum(product), &rows)
            });
            return Ok(Moments { statistic, summed: Summed::Integers(fractions), count, sums, products });
        } else if !first.bounds.iter().chain(&last.bounds).all(|bound| bound.abs() <= MAX_FLOAT) {
            return refuse("it takes the variance of floats that may be huge, infinite or NaN");
        }
        let origins = [first, last].map(|Float { bounds, .. }| bounds[0].max(0.0).min(bounds[1]));
        let sums = [(first, origins[0]), (last, origins[1])].map(|(float, origin)| {
            let origin = self.constant(origin.to_bits());
            position_or_push(&mut floats.distances, (count, self.apply(Operator::FloatSubtract, float.node, origin)))
        });
        let products = products_of(sums, |pair| position_or_push(&mut floats.products, pair));
        Ok(Moments { statistic, summed: Summed::Floats(origins), count, sums, products })
    }
}

/// The [`Term::Spread`] of two integers, from their count, their sums and the sum of their products.
fn exact_spread(totals: [u128; 4]) -> f64 {
    let [count, first, second, products] = totals.map(|total| i256::from_parts(total, 0));
    let scaled = count * products - first * second;
    let (low, high) = scaled.wrapping_abs().to_parts();
    let magnitude = (high as f64 * 2f64.powi(128) + low as f64) / totals[0].max(1) as f64;
    if scaled.is_negative() { -magnitude } else { magnitude }
}

impl FloatMoments {
    pub fn is_empty(&self) -> bool {
        self.distances.is_empty()
    }

    /// Adds its slots, after all others.
    pub fn add_slots(&mut self, builder: &mut Builder) {
        self.first_slot = builder.program.slots.len();
        self.set_slots(builder, &Vec::from_iter(self.distances.iter().map(|&(_, node)| node)));
    }

    /// `nodes` are those of the distances.
    fn set_slots(&self, builder: &mut Builder, nodes: &[NodeId]) {
        let products =
            self.products.iter().map(|&[a, b]| (a, builder.apply(Operator::FloatMultiply, nodes[a], nodes[b])));
        let summed = Vec::from_iter(nodes.iter().copied().enumerate().chain(products));
        let slots = &mut builder.program.slots;
        slots.truncate(self.first_slot);
        for (distance, node) in summed {
            slots.push(Slot { fold: Fold::FloatSum(node), ..slots[self.distances[distance].0] });
        }
    }

    fn sum(&self, totals: &Totals, distance: usize, group: usize) -> f64 {
        f64::from_bits(totals.get(group, self.first_slot + distance) as u64)
    }

    fn sum_of_products(&self, totals: &Totals, product: usize, group: usize) -> f64 {
        self.sum(totals, self.distances.len() + product, group)
    }

    fn mean(&self, totals: &Totals, distance: usize, group: usize) -> f64 {
        self.sum(totals, distance, group) / totals.get(group, self.distances[distance].0).max(1) as u64 as f64
    }

    fn spread(&self, totals: &Totals, product: usize, group: usize) -> f64 {
        let [a, b] = self.products[product];
        self.sum_of_products(totals, product, group) - self.sum(totals, a, group) * self.mean(totals, b, group)
    }

    /// Squares that underflow tell nothing.
    fn is_constant(&self, totals: &Totals, square: usize, group: usize) -> bool {
        self.sum_of_products(totals, square, group) > 0.0 && self.spread(totals, square, group) <= 0.0
    }

    /// The groups' means, unless these `totals` of distances from `centres` tell every variance well enough.
    pub fn recentre(&self, centres: &Centres, totals: &Totals, groups: usize) -> Option<Centres> {
        let cancels = |product: usize, group: usize| {
            let ([a, b], squares) = (self.products[product], self.sum_of_products(totals, product, group));
            a == b
                && totals.get(group, self.distances[a].0) > 1
                && squares > MAX_CANCELLATION * self.spread(totals, product, group).max(0.0)
        };
        (0..self.products.len()).find(|&product| (0..groups).any(|group| cancels(product, group)))?;
        let means = (0..self.distances.len()).map(|index| {
            (0..groups).map(|group| centres.get(index, group) + self.mean(totals, index, group)).collect()
        });
        Some(Centres(means.collect()))
    }

    /// `program`, with distances from `centres`.
    pub fn centred(&self, program: &Aggregation, centres: &Centres) -> Aggregation {
        let mut builder = Builder { program: program.clone() };
        let distances = program.slots[self.first_slot..].iter().filter_map(|slot| slot.fold.input());
        let centred = Vec::from_iter(distances.zip(&centres.0).map(|(distance, centres)| {
            let centre = match program.group {
                Some(group) => builder.lookup_words(group, bytemuck::cast_slice(centres)),
                None => builder.constant(centres[0].to_bits()),
            };
            builder.apply(Operator::FloatSubtract, distance, centre)
        }));
        if !centred.is_empty() {
            self.set_slots(&mut builder, &centred);
        }
        builder.finish()
    }

    /// Stock's state of `call`, whose moments these are.
    pub fn state(
        &self,
        (call, moments): (&AggregateCall, &Moments),
        (totals, centres): (&Totals, &Centres),
        groups: &[usize],
    ) -> Vec<ArrayRef> {
        let &Moments { statistic, summed, count, sums, products } = moments;
        let rows = |group: usize| totals.get(group, count) as u64;
        let mean = |side: usize, group: usize| match summed {
            Summed::Integers(fractions) => {
                let (Fraction { int, divisor, .. }, rows) = (fractions[side], rows(group));
                let sum = int.offset * i128::from(rows) + int.scale * totals.get(group, sums[side]) as i128;
                sum as f64 / rows.max(1) as f64 / divisor
            }
            Summed::Floats(origins) => {
                origins[side] + centres.get(sums[side], group) + self.mean(totals, sums[side], group)
            }
        };
        let spread = |a: usize, b: usize, group: usize| match summed {
            Summed::Integers(fractions) => {
                let slots = [count, sums[a], sums[b], products[a][b]];
                let scales = [a, b].map(|side| fractions[side].int.scale as f64 / fractions[side].divisor);
                // Stock's is never -0.0.
                exact_spread(slots.map(|slot| totals.get(group, slot))) * scales[0] * scales[1] + 0.0
            }
            // Rounding must not make a constant vary with the other side, or a variance negative.
            _ if [a, b].iter().any(|&side| self.is_constant(totals, products[side][side], group)) => 0.0,
            _ if products[a][b] == products[a][a] => self.spread(totals, products[a][b], group).max(0.0),
            _ => self.spread(totals, products[a][b], group),
        };
        let sum = |side: usize, group: usize| rows(group) as f64 * mean(side, group);
        let value = |term: Term, group: usize| match term {
            Term::Zero => 0.0,
            Term::Mean(side) => mean(side, group),
            Term::Spread(a, b) => spread(a, b, group),
            Term::Sum(side) => sum(side, group),
            // Stock subtracts this very product again.
            Term::Products(a, b) => spread(a, b, group) + sum(a, group) * (sum(b, group) / rows(group).max(1) as f64),
        };
        let counts: ArrayRef = Arc::new(UInt64Array::from_iter_values(groups.iter().map(|&group| rows(group))));
        let column = |&term: &Term| -> ArrayRef {
            Arc::new(Float64Array::from_iter_values(groups.iter().map(|&group| value(term, group))))
        };
        [counts].into_iter().chain(statistic.terms(call).iter().map(column)).collect()
    }
}
