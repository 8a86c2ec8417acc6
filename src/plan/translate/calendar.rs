//! Calendar functions of a timestamp, which are constant on each day, hour or other stretch of time.

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, IntervalDayTime, IntervalMonthDayNano, Time64NanosecondType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::functions::datetime::{date_bin, date_part, date_trunc};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};

use super::casts::{DAY, is_utc, nanoseconds};
use super::{Expression, Scope, Translated, literal, refuse};
use crate::column::array_from_keys;

const HOUR: i128 = DAY / 24;
const MINUTE: i128 = HOUR / 60;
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

/// A calendar function of a column.
#[derive(PartialEq)]
struct Call<'a> {
    expr: &'a Expression,
    /// The column, or a cast of it.
    input: &'a Expression,
    /// In this long a time, it changes once at most, unless the clocks do.
    period: i128,
}

impl<'a> Call<'a> {
    fn of(expr: &'a Expression) -> Option<Self> {
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let is_date = cast.expr().is::<Column>() && *cast.cast_type() == DataType::Date32;
            return is_date.then(|| Self { expr, input: cast.expr(), period: DAY });
        }
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        let (function, [unit, input, rest @ ..]) = (call.fun().inner(), call.args()) else { return None };
        let is_column = input.downcast_ref::<CastExpr>().map_or(input, CastExpr::expr).is::<Column>();
        let unit = literal(unit).filter(|_| is_column && rest.iter().all(|more| literal(more).is_some()))?;
        if function.is::<date_bin::DateBinFunc>() {
            return Some(Self { expr, input, period: fixed_length(unit)? });
        } else if !function.is::<date_part::DatePartFunc>() && !function.is::<date_trunc::DateTruncFunc>() {
            return None;
        }
        let period = match unit.try_as_str()??.to_lowercase().as_str() {
            "year" | "isoyear" | "quarter" | "month" | "week" | "day" | "dow" | "isodow" | "doy" => DAY,
            "hour" => HOUR,
            "minute" => MINUTE,
            _ => return None,
        };
        Some(Self { expr, input, period })
    }

    /// Those in `expr`. None at all if it reads its column in any other way.
    fn all_in(expr: &'a Expression) -> Vec<Self> {
        let (mut pending, mut found) = (vec![expr], Vec::new());
        while let Some(expr) = pending.pop() {
            match Self::of(expr) {
                Some(call) if !found.contains(&call) => found.push(call),
                Some(_) => {}
                None if expr.is::<Column>() => return Vec::new(),
                None => pending.extend(expr.children()),
            }
        }
        found
    }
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
        let calls = Call::all_in(expr);
        let period = calls.iter().map(|call| call.period).min().unwrap_or(0);
        let lengths = LENGTHS.into_iter().filter(|&length| length <= period);
        'lengths: for (tick, length) in lengths.filter_map(|length| tick.map(|tick| (tick, length / tick))) {
            let start = domain.base.div_euclid(length) * length;
            let count = (domain.max_key() - start) / length + 1;
            if count > limit.into() {
                break;
            }
            let keys = |within: i128| {
                let key = move |index| (start + index as i128 * length + within).clamp(domain.base, domain.max_key());
                (0..count as usize).map(key)
            };
            let firsts = array_from_keys(data_type, keys(0), None)?;
            let (lasts, mut results) = (array_from_keys(data_type, keys(length - 1), None)?, None);
            for (index, call) in calls.iter().enumerate() {
                let at_first = self.evaluate(call.expr, column, firsts.clone())?;
                let spans = keys(0).zip(keys(length - 1)).map(|(first, last)| (last - first) * tick);
                let is_new_input = calls[..index].iter().all(|earlier| earlier.input != call.input);
                if at_first.logical_null_count() > 0
                    || at_first != self.evaluate(call.expr, column, lasts.clone())?
                    || (is_new_input && self.clock_jumps(call.input, column, [&firsts, &lasts], spans)?)
                {
                    continue 'lengths;
                }
                results = std::ptr::eq(call.expr, expr).then_some(at_first);
            }
            let results = results.map_or_else(|| self.evaluate(expr, column, firsts), Ok)?;
            return Ok(Stretches { start, length, results });
        }
        match period {
            MINUTE.. => refuse("its column spans too many days, hours or minutes for its rows"),
            _ => refuse("its column has too many possible values for its rows"),
        }
    }

    /// Whether the clock of `input` shows other times between the `ends` of stretches than their `spans`, in nanoseconds.
    /// A date can then come and go again within one of them.
    fn clock_jumps(
        &self,
        input: &Expression,
        column: usize,
        ends: [&ArrayRef; 2],
        spans: impl Iterator<Item = i128>,
    ) -> Translated<bool> {
        if !matches!(self.data_type(input)?, DataType::Timestamp(_, zone) if !is_utc(&zone)) {
            return Ok(false);
        }
        let clock = |instants: &ArrayRef| {
            let times =
                cast(&self.evaluate(input, column, instants.clone())?, &DataType::Time64(TimeUnit::Nanosecond))?;
            Translated::Ok(times.as_primitive::<Time64NanosecondType>().values().clone())
        };
        let (firsts, lasts) = (clock(ends[0])?, clock(ends[1])?);
        Ok(firsts
            .iter()
            .zip(&lasts)
            .zip(spans)
            .any(|((first, last), span)| (i128::from(last - first) - span) % DAY != 0))
    }
}
