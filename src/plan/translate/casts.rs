//! What casts do to keys.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::physical_expr::expressions::{CastExpr, TryCastExpr};

use super::Expression;

/// In nanoseconds.
pub(super) const DAY: i128 = 86_400_000_000_000;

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
        Date32 => Some(DAY),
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

/// Timestamps without a zone count too.
pub(super) fn is_utc(zone: &Option<Arc<str>>) -> bool {
    matches!(zone.as_deref(), None | Some("UTC" | "+00:00" | "Etc/UTC"))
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
