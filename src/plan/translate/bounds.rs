//! Guaranteed bounds on one aggregate, from two aggregations over approximations.
//!
//! One runs on the rows that surely match, the other on all that may. Each takes every value at
//! the lower and at the upper edge of what its approximation allows.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::physical_expr::utils::collect_columns;

use super::arithmetic::Int;
use super::casts::decimal_scale;
use super::measures::{Measure, Reading};
use super::numbers::{Float, Number, Numbers, Side, Value, storage_range};
use super::{Expression, Function, Scope, Translated, refuse};
use crate::column::array_from_keys;
use crate::program::{Aggregation, Fold, Predicate, Totals};
use crate::table::Snapshot;

enum Method {
    Count,
    /// The sums of the lower and upper edges, and the bounds of any one value.
    Sum([Measure; 2], Number),
    /// The least and the greatest of the lower edges, then of the upper ones.
    Extreme {
        greatest: bool,
        edges: [[Measure; 2]; 2],
    },
}

pub(in crate::plan) struct Bounding {
    pub program: Arc<Aggregation>,
    count: usize,
    method: Method,
    data_type: DataType,
}

/// Both ends, and a remark for the user.
pub(in crate::plan) type Bounds = (Option<[ScalarValue; 2]>, Option<&'static str>);

impl Bounding {
    /// `slack` is as in [`Side`]. `data_type` is the aggregate's.
    pub fn new(
        scope: Scope,
        function: Function,
        argument: &Expression,
        data_type: &DataType,
        slack: &[u64],
    ) -> Translated<Self> {
        let mut numbers = Numbers::new(scope);
        (numbers.builder.program.groups, numbers.builder.program.approximate) = (1, true);
        let valid = numbers.validity(argument)?;
        let count = numbers.builder.slot(Fold::Count, &valid);
        let split = collect_columns(argument).iter().any(|column| slack[column.index()] > 0);
        let side = |upper| split.then_some(Side { upper, slack });
        let method = match function {
            Function::Count => Method::Count,
            Function::Sum => {
                let exact = numbers.value(argument)?.number;
                let sums = [false, true].map(|upper| {
                    let number = edge(&mut numbers, argument, exact, side(upper));
                    numbers.sum(Value { number, valid: valid.clone() }, &Predicate::TRUE)
                });
                Method::Sum(sums, exact)
            }
            Function::Min | Function::Max => {
                let mut extremes = |upper: bool| {
                    let mut extreme = |greatest| {
                        numbers.side = side(upper);
                        numbers.extreme(argument, greatest, &Predicate::TRUE, false).or_else(|_| {
                            // With all residuals unknown, the expression's own bounds still hold.
                            numbers.side = None;
                            let mut measure = numbers.extreme(argument, upper, &Predicate::TRUE, false)?;
                            match &mut measure.reading {
                                Reading::Extreme { assumed, digits, .. } if !data_type.is_floating() => {
                                    *assumed = true;
                                    digits.forget_null();
                                }
                                _ => return refuse("no bound exists for this expression of floats"),
                            }
                            Ok(measure)
                        })
                    };
                    Translated::Ok([extreme(false)?, extreme(true)?])
                };
                Method::Extreme { greatest: function == Function::Max, edges: [extremes(false)?, extremes(true)?] }
            }
            _ => return refuse("bounds are given for COUNT, SUM, MIN and MAX only"),
        };
        Ok(Self { program: numbers.finish(0)?, count, method, data_type: data_type.clone() })
    }

    pub fn bounds(&self, snapshot: &Snapshot, sure: &Totals, maybe: &Totals) -> Result<Bounds> {
        let counts = [sure, maybe].map(|totals| totals.get(0, self.count) as i128);
        let remark = (counts[0] == 0).then_some("the result may be NULL");
        Ok(match &self.method {
            Method::Count => (Some(counts.map(|count| ScalarValue::Int64(Some(count as i64)))), None),
            _ if counts[1] == 0 => (None, Some("the result is NULL")),
            Method::Sum(sums, Number::Int(int)) => match int_sum(sums, *int, [sure, maybe], counts, &self.data_type) {
                Some(ends) => {
                    // A decimal is printed cut to its precision, which a bound may exceed.
                    let scale = decimal_scale(&self.data_type).unwrap_or(0);
                    let ends = array_from_keys(&DataType::Decimal256(76, scale), ends.into_iter(), None)?;
                    (Some([ScalarValue::try_from_array(&ends, 0)?, ScalarValue::try_from_array(&ends, 1)?]), remark)
                }
                None => (None, Some("no bound exists: the sum may wrap")),
            },
            Method::Sum(sums, Number::Float(float)) => {
                match float_sum(sums, float, [sure, maybe], counts.map(|count| count as f64)) {
                    ends if ends.iter().all(|end| end.is_finite()) => (Some(ends.map(ScalarValue::from)), remark),
                    _ => (None, Some("no bound exists: the sum may be infinite or NaN")),
                }
            }
            Method::Extreme { greatest, edges } => {
                let read = |measure: &Measure, totals| {
                    ScalarValue::try_from_array(&measure.values(snapshot, totals, &[0], &self.data_type)?, 0)
                };
                let (far, near) = (usize::from(*greatest), usize::from(!*greatest));
                // A sure row shows how far the result reaches at least. Without one, any row may be the only one.
                let reached =
                    if counts[0] > 0 { read(&edges[near][far], sure)? } else { read(&edges[near][near], maybe)? };
                let limit = read(&edges[far][far], maybe)?;
                (Some(if *greatest { [reached, limit] } else { [limit, reached] }), remark)
            }
        })
    }
}

/// One edge of each row's value, or else that end of the bounds of all values.
fn edge<'a>(numbers: &mut Numbers<'a>, argument: &Expression, exact: Number, side: Option<Side<'a>>) -> Number {
    let Some(Side { upper, .. }) = side else { return exact };
    numbers.side = side;
    let value = numbers.value(argument);
    numbers.side = None;
    value.map(|value| value.number).unwrap_or_else(|_| match exact {
        Number::Int(int) => Number::Int(Int::constant(int.bounds()[usize::from(upper)])),
        Number::Float(float) => {
            let node = numbers.builder.constant(float.bounds[usize::from(upper)].to_bits());
            Number::Float(Float { node, fraction: None, ..float })
        }
    })
}

/// An undecided row adds its value or nothing. So the undecided rows add no less than their negative
/// values do, which is bounded both by their number and by their sum; and likewise upwards.
fn int_sum(
    sums: &[Measure; 2],
    int: Int,
    [sure, maybe]: [&Totals; 2],
    counts: [i128; 2],
    data_type: &DataType,
) -> Option<[i128; 2]> {
    let [least, greatest] = int.bounds();
    least.checked_abs()?.max(greatest).checked_mul(4 * counts[1])?;
    let (down, up) = (least.min(0) * (counts[1] - counts[0]), greatest.max(0) * (counts[1] - counts[0]));
    let [(low, low_rest), (high, high_rest)] =
        sums.each_ref().map(|sum| (sum.sum(sure, 0), sum.sum(maybe, 0) - sum.sum(sure, 0)));
    let (ends, range) = ([low + down.max(low_rest - up), high + up.min(high_rest - down)], storage_range(data_type));
    (range[0] <= ends[0] && ends[1] <= range[1]).then_some(ends)
}

/// As [`int_sum`], widened by what rounding can do to a sum in any order.
fn float_sum(sums: &[Measure; 2], float: &Float, [sure, maybe]: [&Totals; 2], counts: [f64; 2]) -> [f64; 2] {
    let [least, greatest] = float.bounds;
    let (down, up) = (least.min(0.0) * (counts[1] - counts[0]), greatest.max(0.0) * (counts[1] - counts[0]));
    let [(low, low_rest), (high, high_rest)] =
        sums.each_ref().map(|sum| (sum.float_sum(sure, 0), sum.float_sum(maybe, 0) - sum.float_sum(sure, 0)));
    let rounding = 4.0 * f64::EPSILON * counts[1] * counts[1] * least.abs().max(greatest.abs());
    [low + down.max(low_rest - up) - rounding, high + up.min(high_rest - down) + rounding]
}
