//! Aggregates that follow from how often each value occurs in a group: distinct counts, medians and percentiles.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::keys::Digits;
use super::numbers::{Float, Number, Numbers, Value};
use super::{AggregateCall, Function, Translated, literal, refuse};
use crate::program::{Aggregation, Fold, Predicate, Totals};
use crate::table::Snapshot;

/// A histogram this small pays whatever the rows.
const FEW_CELLS: usize = 1 << 12;
/// A larger one outgrows the cache, and is slower than stock's estimate of distinct values without groups.
const MAX_ESTIMATED_VALUES: usize = 1 << 16;

/// Stock interpolates in steps of one in this many.
const INTERPOLATION_STEPS: f64 = 1e6;

#[derive(Clone, Copy)]
enum Reading {
    DistinctCount,
    /// Stock's function of the values that occur, each taken once.
    Distinct,
    /// The same, where stock only estimates their number.
    Estimate,
    Median,
    Percentile(f64),
}

/// Reads the totals of a program that groups by the query's keys, and then by an aggregate's argument.
pub(super) struct Histogram {
    reading: Reading,
    digits: Digits,
    radix: usize,
    /// The argument's.
    data_type: DataType,
    has_keys: bool,
}

impl Reading {
    fn of(function: Function, AggregateCall { stock, arguments, is_partial, .. }: &AggregateCall) -> Option<Self> {
        Some(match (function, &arguments[..], stock.is_distinct()) {
            _ if *is_partial => return None,
            (Function::Count, [_], true) => Self::DistinctCount,
            (Function::Sum | Function::Avg | Function::ApproxDistinct, [_], true) => Self::Distinct,
            (Function::ApproxDistinct, [_], false) => Self::Estimate,
            (Function::Median, [_], false) => Self::Median,
            (Function::Percentile, [_, share], false) => {
                let &ScalarValue::Float64(Some(share @ 0.0..=1.0)) = literal(share)? else { return None };
                let descends = stock.order_bys().first().is_some_and(|order| order.options.descending);
                Self::Percentile(if descends { 1.0 - share } else { share })
            }
            _ => return None,
        })
    }

    /// Up to how many cells it beats stock on `rows` rows of `data_type`.
    fn max_cells(self, rows: usize, data_type: &DataType, has_keys: bool) -> usize {
        FEW_CELLS.max(match self {
            Self::DistinctCount | Self::Distinct => usize::MAX,
            // Strings take stock longer, and would have to be decoded for it.
            Self::Estimate if !has_keys => MAX_ESTIMATED_VALUES.min(rows / if data_type.is_string() { 16 } else { 64 }),
            _ => rows / 16,
        })
    }
}

impl Histogram {
    /// `numbers` has the query's keys and nothing else. `rows` is about how many rows pass its filters, before `filter`.
    pub fn new(
        mut numbers: Numbers,
        (function, call): (Function, &AggregateCall),
        filter: Predicate,
        rows: usize,
    ) -> Translated<(Self, Arc<Aggregation>)> {
        let Some(reading) = Reading::of(function, call) else {
            return refuse(format!("{} is not computed on codes", call.stock.name()));
        };
        let (argument, has_keys) = (&call.arguments[0], numbers.builder.program.group.is_some());
        let data_type = numbers.scope.data_type(argument)?;
        let key = match reading {
            Reading::DistinctCount | Reading::Distinct | Reading::Estimate => numbers.key(argument)?,
            Reading::Median | Reading::Percentile(_) => match numbers.value(argument)? {
                Value { number: Number::Float(Float { fraction: None, .. }), .. } => {
                    return refuse("it takes a percentile of floats with many decimal places");
                }
                value => numbers.builder.ordered_key(value, data_type.clone()),
            },
        };
        if matches!(key.digits, Digits::Doubles(fraction) if fraction.may_be_negative_zero) {
            return refuse("it tells -0.0 from +0.0");
        } else if key.digits.descend() && matches!(reading, Reading::Median | Reading::Percentile(_)) {
            return refuse("it takes a percentile of negated values");
        }
        let radix = numbers.builder.group_by(&key)?;
        if numbers.builder.program.groups > reading.max_cells(rows, &data_type, has_keys) {
            return refuse(format!("{} has too many possible values for its rows", call.stock.name()));
        }
        numbers.builder.slot(Fold::Count, &filter.and(key.valid));
        Ok((Self { reading, digits: key.digits, radix, data_type, has_keys }, numbers.finish(rows)?))
    }

    /// How many of a group's rows have each digit.
    fn counts(&self, totals: &Totals, group: usize) -> impl Iterator<Item = u128> {
        (0..self.radix).map(move |digit| totals.get(group * self.radix + digit, 0))
    }

    fn occurring(&self, totals: &Totals, group: usize) -> impl Iterator<Item = u64> {
        self.counts(totals, group).zip(0..).filter(|&(count, _)| count > 0).map(|(_, digit)| digit)
    }

    /// The digits of the rows at and after a `share` of the way through a group, and how far beyond the first that lies.
    fn around(&self, totals: &Totals, group: usize, share: f64) -> Option<([u64; 2], f64)> {
        let place = share * self.counts(totals, group).sum::<u128>().checked_sub(1)? as f64;
        let digit_at = |place: f64| {
            let mut passed = 0;
            let found = self.counts(totals, group).position(|count| {
                passed += count;
                passed > place as u128
            });
            found.map(|digit| digit as u64)
        };
        Some(([digit_at(place.floor())?, digit_at(place.ceil())?], place.fract()))
    }

    /// The aggregate of each of `groups`.
    pub fn values(
        &self,
        stock: &Arc<AggregateFunctionExpr>,
        (snapshot, totals): (&Snapshot, &Totals),
        groups: &[usize],
    ) -> Result<ArrayRef> {
        match self.reading {
            Reading::DistinctCount => {
                let counts = groups.iter().map(|&group| self.occurring(totals, group).count() as i64);
                Ok(Arc::new(Int64Array::from_iter_values(counts)))
            }
            Reading::Distinct | Reading::Estimate => {
                self.finish_by(stock, snapshot, groups.iter().map(|&group| self.occurring(totals, group)))
            }
            Reading::Median => {
                let middle = |(digits, beyond): ([u64; 2], f64)| digits.into_iter().take(1 + usize::from(beyond > 0.0));
                let middles = groups.iter().map(|&group| self.around(totals, group, 0.5).into_iter().flat_map(middle));
                self.finish_by(stock, snapshot, middles)
            }
            Reading::Percentile(share) => self
                .interpolate(snapshot, &Vec::from_iter(groups.iter().map(|&group| self.around(totals, group, share)))),
        }
    }

    fn decode(&self, snapshot: &Snapshot, digits: &[Option<u64>]) -> Result<ArrayRef> {
        Ok(cast(&self.digits.values(snapshot, digits)?, &self.data_type)?)
    }

    /// A value between the two that [`Self::around`] has found, for each group.
    fn interpolate(&self, snapshot: &Snapshot, found: &[Option<([u64; 2], f64)>]) -> Result<ArrayRef> {
        let digits = found.iter().flat_map(|found| [0, 1].map(|side| Some(found.as_ref()?.0[side])));
        let ends = self.decode(snapshot, &Vec::from_iter(digits))?;
        let (ends, _) = ends.as_primitive::<Float64Type>().values().as_chunks();
        let between = |(found, &[lower, upper]): (&Option<(_, f64)>, &[f64; 2])| {
            let weight = (found.as_ref()?.1 * INTERPOLATION_STEPS).floor() / INTERPOLATION_STEPS;
            Some(lower + (upper - lower) * weight)
        };
        Ok(Arc::new(found.iter().zip(ends).map(between).collect::<Float64Array>()))
    }

    /// What `stock` makes of the values of some digits, for each group.
    fn finish_by(
        &self,
        stock: &Arc<AggregateFunctionExpr>,
        snapshot: &Snapshot,
        groups: impl ExactSizeIterator<Item = impl Iterator<Item = u64>>,
    ) -> Result<ArrayRef> {
        let (mut digits, mut owners, count) = (Vec::new(), Vec::new(), groups.len());
        for (owner, group) in groups.enumerate() {
            digits.extend(group.map(Some));
            owners.resize(digits.len(), owner);
        }
        let mut accumulator = self.accumulator(stock)?;
        accumulator.update_batch(&[self.decode(snapshot, &digits)?], &owners, None, count)?;
        accumulator.evaluate(EmitTo::All)
    }

    /// The kind that stock would use, as their estimates of distinct values need not agree.
    fn accumulator(&self, stock: &Arc<AggregateFunctionExpr>) -> Result<Box<dyn GroupsAccumulator>> {
        if self.has_keys && stock.groups_accumulator_supported() {
            return stock.create_groups_accumulator();
        }
        let stock = Arc::clone(stock);
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || stock.create_accumulator())))
    }
}
