//! Calendar functions of a timestamp, which are constant on each day, hour or other stretch of time.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, IntervalDayTime, IntervalMonthDayNano};
use datafusion::common::ScalarValue;
use datafusion::functions::datetime::{date_bin, date_part, date_trunc};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};

use super::casts::nanoseconds;
use super::{Expression, Scope, Translated, literal, refuse};
use crate::column::array_from_keys;

const MINUTE: i128 = 60_000_000_000;
const HOUR: i128 = 60 * MINUTE;
pub(super) const DAY: i128 = 24 * HOUR;
/// In nanoseconds. Days begin on a quarter of an hour in every zone in use.
const LENGTHS: [i128; 5] = [DAY, HOUR, 15 * MINUTE, 5 * MINUTE, MINUTE];

/// The nanoseconds in an interval without months.
pub(super) fn fixed_length(interval: &ScalarValue) -> Option<i128> {
    match *interval {
        ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano { months: 0, days, nanoseconds })) => {
            Some(i128::from(days) * DAY + i128::from(nanoseconds))
        }
        ScalarValue::IntervalDayTime(Some(IntervalDayTime { days, milliseconds })) => {
            Some(i128::from(days) * DAY + i128::from(milliseconds) * 1_000_000)
        }
        _ => None,
    }
}

/// If `expr` is a calendar function of a column, a length of time in which it changes once at most.
fn period(expr: &Expression) -> Option<i128> {
    if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        return (cast.expr().is::<Column>() && *cast.cast_type() == DataType::Date32).then_some(DAY);
    }
    let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
    let (function, [unit, input, rest @ ..]) = (call.fun().inner(), call.args()) else { return None };
    let input = input.downcast_ref::<CastExpr>().map_or(input, CastExpr::expr);
    let unit = literal(unit).filter(|_| input.is::<Column>() && rest.iter().all(|more| literal(more).is_some()))?;
    if function.is::<date_bin::DateBinFunc>() {
        return fixed_length(unit);
    } else if !function.is::<date_part::DatePartFunc>() && !function.is::<date_trunc::DateTruncFunc>() {
        return None;
    }
    match unit.try_as_str()??.to_lowercase().as_str() {
        "year" | "isoyear" | "quarter" | "month" | "week" | "day" | "dow" | "isodow" | "doy" => Some(DAY),
        "hour" => Some(HOUR),
        "minute" => Some(MINUTE),
        _ => None,
    }
}

/// The calendar functions in `expr` and their periods. None at all if it reads its column in any other way.
fn calendar_functions(expr: &Expression) -> Vec<(&Expression, i128)> {
    let (mut pending, mut found) = (vec![expr], Vec::new());
    while let Some(expr) = pending.pop() {
        match period(expr) {
            Some(period) if !found.contains(&(expr, period)) => found.push((expr, period)),
            Some(_) => {}
            None if expr.is::<Column>() => return Vec::new(),
            None => pending.extend(expr.children()),
        }
    }
    found
}

/// Equal stretches of time that cover a column, in its own unit, and what an expression is on each.
pub(super) struct Stretches {
    pub start: i128,
    pub length: i128,
    pub results: ArrayRef,
}

impl Scope<'_> {
    /// The longest stretches on which `expr` is constant, if `limit` of them cover its only column.
    pub(super) fn stretches(&self, expr: &Expression, column: usize, limit: u64) -> Translated<Stretches> {
        let (domain, data_type) = (self.domain(column)?, self.schema().field(column).data_type());
        let tick = nanoseconds(data_type).filter(|_| matches!(data_type, DataType::Timestamp(..) | DataType::Date64));
        let functions = calendar_functions(expr);
        let period = functions.iter().map(|&(_, period)| period).min().unwrap_or(0);
        let lengths = LENGTHS.into_iter().filter(|&length| length <= period);
        'lengths: for length in lengths.filter_map(|length| Some(length / tick?)) {
            let start = domain.base.div_euclid(length) * length;
            let count = (domain.max_key() - start) / length + 1;
            if count > limit.into() {
                break;
            }
            let instants = |within: i128| {
                let key = |index| (start + index as i128 * length + within).clamp(domain.base, domain.max_key());
                array_from_keys(data_type, (0..count as usize).map(key), None)
            };
            let (firsts, lasts, mut results) = (instants(0)?, instants(length - 1)?, None);
            for &(function, _) in &functions {
                let at_first = self.evaluate(function, column, firsts.clone())?;
                if at_first.logical_null_count() > 0 || at_first != self.evaluate(function, column, lasts.clone())? {
                    continue 'lengths;
                }
                results = std::ptr::eq(function, expr).then_some(at_first);
            }
            let results = results.map_or_else(|| self.evaluate(expr, column, firsts), Ok)?;
            return Ok(Stretches { start, length, results });
        }
        refuse("its column has too many possible values for its rows")
    }
}
