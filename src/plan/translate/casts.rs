//! Columns inside casts that keep their order.

use std::sync::Arc;

use datafusion::arrow::array::Array;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::expressions::{CastExpr, TryCastExpr};

use super::{Expression, Scope, Translated, column_of, exact_key, refuse};
use crate::column::Encoding;

/// The operand of a cast.
pub(super) fn cast_input(expr: &Expression) -> Option<&Expression> {
    expr.downcast_ref::<CastExpr>()
        .map(CastExpr::expr)
        .or_else(|| expr.downcast_ref::<TryCastExpr>().map(TryCastExpr::expr))
}

/// Digits after the point; integers have none.
pub(super) fn decimal_scale(data_type: &DataType) -> Option<i8> {
    use DataType::*;
    match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => Some(*scale),
        _ => data_type.is_integer().then_some(0),
    }
}

/// The nanoseconds that one key of a temporal type stands for.
pub(super) fn nanoseconds(data_type: &DataType) -> Option<i128> {
    use DataType::*;
    match data_type {
        Date32 => Some(86_400_000_000_000),
        Date64 => Some(1_000_000),
        Timestamp(unit, _) | Time32(unit) | Time64(unit) | Duration(unit) => Some(match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1_000,
            TimeUnit::Nanosecond => 1,
        }),
        _ => None,
    }
}

/// What a cast does to keys, where it succeeds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Multiplies(i128),
    /// It keeps their order, but may round.
    Rounds,
}

/// `None` for a cast that may change the order.
pub(super) fn effect(from: &DataType, to: &DataType) -> Option<Effect> {
    use DataType::*;
    let is_utc = |zone: &Option<Arc<str>>| matches!(zone.as_deref(), None | Some("UTC" | "+00:00" | "Etc/UTC"));
    let is_number = |data_type: &DataType| decimal_scale(data_type).is_some() || matches!(data_type, Float32 | Float64);
    if let (Some(from), Some(to)) = (decimal_scale(from), decimal_scale(to)) {
        let digits = i32::from(to) - i32::from(from);
        return if digits < 0 {
            Some(Effect::Rounds)
        } else {
            10i128.checked_pow(digits as u32).map(Effect::Multiplies)
        };
    }
    let same_clock = match (from, to) {
        _ if from == to => return Some(Effect::Multiplies(1)),
        _ if is_number(from) && is_number(to) => return Some(Effect::Rounds),
        (Date32, Int32) | (Int32, Date32) | (Date32 | Date64 | Timestamp(..) | Duration(_), Int64) => {
            return Some(Effect::Multiplies(1));
        }
        // Keys are instants in every zone, but a value without one is read as local time.
        (Timestamp(_, Some(_)), Timestamp(..)) => true,
        (Timestamp(_, zone), Date32 | Date64) | (Timestamp(_, None) | Date32 | Date64, Timestamp(_, zone)) => {
            is_utc(zone)
        }
        (Date32 | Date64, Date32 | Date64)
        | (Time32(_) | Time64(_), Time32(_) | Time64(_))
        | (Duration(_), Duration(_)) => true,
        _ => false,
    };
    let (from, to) = (nanoseconds(from).filter(|_| same_clock)?, nanoseconds(to)?);
    Some(if from >= to { Effect::Multiplies(from / to) } else { Effect::Rounds })
}

/// A decomposed column inside any number of casts that succeed on all its values and keep their order.
pub(super) struct Monotone<'a> {
    scope: Scope<'a>,
    expr: &'a Expression,
    pub column: usize,
    pub domain: Encoding,
    pub data_type: DataType,
    /// What the casts multiply the column's keys by, where they do no more.
    pub factor: Option<i128>,
}

impl<'a> Monotone<'a> {
    pub fn new(scope: Scope<'a>, expr: &'a Expression) -> Translated<Self> {
        let Some(input) = cast_input(expr) else {
            let Some(column) = column_of(expr) else {
                return refuse("it is no comparison of a column");
            };
            let data_type = scope.schema().field(column).data_type().clone();
            return Ok(Self { scope, expr, column, domain: scope.domain(column)?, data_type, factor: Some(1) });
        };
        let (inner, data_type) = (Self::new(scope, input)?, scope.data_type(expr)?);
        let Some(effect) = effect(&inner.data_type, &data_type) else {
            return refuse(format!("a cast from {} to {data_type} does not keep the order", inner.data_type));
        };
        let (ends, before) = ([0, inner.domain.max_code], inner.keys(&[0, inner.domain.max_code])?);
        let factor = if let Effect::Multiplies(factor) = effect { Some(factor) } else { None };
        let cast =
            Self { expr, data_type, factor: factor.zip(inner.factor).and_then(|(a, b)| a.checked_mul(b)), ..inner };
        // A cast that fails, saturates or wraps does so at one of the ends first.
        let after = cast.evaluate(&ends)?;
        if factor.is_some_and(|factor| {
            before.iter().zip(&after).any(|(before, &after)| before.checked_mul(factor) != Some(after))
        }) {
            return refuse("a cast overflows on some of the column's values");
        }
        Ok(cast)
    }

    pub fn is_cast_float(&self) -> bool {
        cast_input(self.expr).is_some() && self.scope.schema().field(self.column).data_type().is_floating()
    }

    fn evaluate(&self, ranks: &[u64]) -> Translated<Vec<i128>> {
        let values = self.scope.values(self.column, &ranks.iter().copied().map(Some).collect::<Vec<_>>())?;
        let values = self.scope.evaluate(self.expr, self.column, values)?;
        let key = |row| {
            exact_key(&ScalarValue::try_from_array(&values, row)?)?
                .map_or_else(|| refuse("a cast fails on some of the column's values"), Ok)
        };
        (0..values.len()).map(key).collect()
    }

    /// The keys of the casts' results at these ranks.
    pub fn keys(&self, ranks: &[u64]) -> Translated<Vec<i128>> {
        match self.factor {
            Some(factor) => Ok(ranks.iter().map(|&rank| self.domain.key(rank) * factor).collect()),
            None => self.evaluate(ranks),
        }
    }

    /// For each closed range of the result's keys that any rank falls in, the range of those ranks.
    pub fn ranks(&self, ranges: &[[i128; 2]]) -> Translated<Vec<[u64; 2]>> {
        if let Some(factor) = self.factor {
            let ceiling = |key: i128| key.div_euclid(factor) + i128::from(key.rem_euclid(factor) != 0);
            let ranks = ranges
                .iter()
                .filter_map(|&[first, last]| self.domain.codes_between(ceiling(first), last.div_euclid(factor)));
            return Ok(ranks.map(Into::into).collect());
        }
        // Bisects for all ends at once: how many ranks lie below each range, and how many not above it.
        let mut searches = vec![(0, u128::from(self.domain.max_code) + 1); 2 * ranges.len()];
        while searches.iter().any(|(low, high)| low < high) {
            let middles: Vec<_> =
                searches.iter().map(|(low, high)| ((low + high) / 2).min(self.domain.max_code.into()) as u64).collect();
            for (index, (key, (low, high))) in self.evaluate(&middles)?.into_iter().zip(&mut searches).enumerate() {
                let [first, last] = ranges[index / 2];
                match if index % 2 == 0 { key < first } else { key <= last } {
                    _ if low == high => {}
                    true => *low = u128::from(middles[index]) + 1,
                    false => *high = middles[index].into(),
                }
            }
        }
        Ok(searches
            .chunks(2)
            .filter(|ends| ends[0].0 < ends[1].0)
            .map(|ends| [ends[0].0 as u64, (ends[1].0 - 1) as u64])
            .collect())
    }
}
