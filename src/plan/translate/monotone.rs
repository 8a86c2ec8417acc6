//! Functions of one column that keep or reverse its order, so that a range of their results is a range of its ranks.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::datetime::{date_bin, date_trunc, from_unixtime, to_timestamp, to_unixtime};
use datafusion::functions::math;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, NegativeExpr};

use super::calendar::fixed_length;
use super::casts::{DAY, Effect, cast_input, effect, is_utc};
use super::{Expression, Scope, Translated, column_of, exact_key, literal, refuse};
use crate::column::{Encoding, Layout, float_from_key, scalar_key};

/// Each is checked by evaluating all those inside it.
const MAX_STEPS: usize = 16;
/// Evaluating a function on this many values costs little more than on one.
const PROBES: usize = 64;
/// Searching for more than a few values of a function pays only with this many rows for each.
const ROWS_PER_RANGE: usize = 1 << 12;
const FEW_RANGES: usize = 32;

/// What is done to a value, with constants.
#[derive(Clone, Copy)]
enum Step {
    Cast,
    /// It keeps the order or, if `descends`, reverses it. Where it overflows, it fails.
    Function {
        descends: bool,
    },
    /// `(key * factor + addend) / divisor`, which wraps where it overflows.
    Wrapping {
        factor: i128,
        addend: i128,
        divisor: i128,
    },
}

/// The number that a key of this type is or, for a float, stands for.
fn number(key: i128, data_type: &DataType) -> f64 {
    match Layout::of(data_type) {
        Some(Layout::Float(bytes)) => float_from_key(key as i64, bytes),
        _ => key as f64,
    }
}

/// Whether its clock never jumps.
fn is_steady(data_type: &DataType) -> bool {
    *data_type == DataType::Date32 || matches!(data_type, DataType::Timestamp(_, zone) if is_utc(zone))
}

impl Step {
    /// The step that `expr` takes, and from which operand.
    fn of<'a>(scope: Scope, expr: &'a Expression) -> Option<(Self, &'a Expression)> {
        if let Some(input) = cast_input(expr) {
            Some((Self::Cast, input))
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            let is_float = scope.data_type(expr).ok()?.is_floating();
            let wrapping = Self::Wrapping { factor: -1, addend: 0, divisor: 1 };
            Some((if is_float { Self::Function { descends: true } } else { wrapping }, negative.arg()))
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            let is_first = literal(binary.left()).is_some();
            let [operand, constant] =
                if is_first { [binary.right(), binary.left()] } else { [binary.left(), binary.right()] };
            let constant = literal(constant)?;
            Some((Self::of_arithmetic(&scope.data_type(operand).ok()?, *binary.op(), constant, is_first)?, operand))
        } else {
            Some((Self::Function { descends: false }, rising_argument(scope, expr.downcast_ref()?)?))
        }
    }

    /// `is_first` says that the constant stands before the operand.
    fn of_arithmetic(operand: &DataType, operator: Operator, constant: &ScalarValue, is_first: bool) -> Option<Self> {
        use Operator::{Divide, Minus, Multiply, Plus};
        if is_steady(operand) {
            let is_shift = fixed_length(constant).is_some() && (operator == Plus || (operator == Minus && !is_first));
            let is_distance = constant.data_type() == *operand && operator == Minus;
            return (is_shift || is_distance).then_some(Self::Function { descends: is_distance && is_first });
        }
        let key = scalar_key(constant)?;
        let value =
            Some(number(key, &constant.data_type())).filter(|value| value.is_finite() && operand.is_numeric())?;
        let (descends, [factor, addend, divisor]) = match (operator, is_first) {
            (Plus, _) => (false, [1, key, 1]),
            (Minus, false) => (false, [1, key.checked_neg()?, 1]),
            (Minus, true) => (true, [-1, key, 1]),
            (Multiply, _) if value != 0.0 => (value < 0.0, [key, 0, 1]),
            (Divide, false) if value != 0.0 => (value < 0.0, [1, 0, key]),
            _ => return None,
        };
        Some(if operand.is_integer() {
            Self::Wrapping { factor, addend, divisor }
        } else {
            Self::Function { descends }
        })
    }
}

/// The argument whose order one of stock's functions keeps, where all others are constant.
fn rising_argument<'a>(scope: Scope, call: &'a ScalarFunctionExpr) -> Option<&'a Expression> {
    let mut variable = call.args().iter().enumerate().filter(|(_, argument)| literal(argument).is_none());
    let ((place, argument), None) = (variable.next()?, variable.next()) else { return None };
    let (function, data_type) = (call.fun().inner(), scope.data_type(argument).ok()?);
    let rises = match place {
        0 if data_type.is_floating() || data_type.is_decimal() => {
            function.is::<math::floor::FloorFunc>()
                || function.is::<math::ceil::CeilFunc>()
                || function.is::<math::round::RoundFunc>()
                || *call.fun() == *math::sqrt()
        }
        0 if data_type.is_integer() && is_steady(call.return_type()) => {
            function.is::<from_unixtime::FromUnixtimeFunc>()
                || function.is::<to_timestamp::ToTimestampFunc>()
                || function.is::<to_timestamp::ToTimestampSecondsFunc>()
                || function.is::<to_timestamp::ToTimestampMillisFunc>()
                || function.is::<to_timestamp::ToTimestampMicrosFunc>()
                || function.is::<to_timestamp::ToTimestampNanosFunc>()
        }
        0 => matches!(data_type, DataType::Timestamp(..)) && function.is::<to_unixtime::ToUnixtimeFunc>(),
        1 if is_steady(&data_type) => {
            function.is::<date_trunc::DateTruncFunc>()
                || (function.is::<date_bin::DateBinFunc>() && fixed_length(literal(&call.args()[0])?).is_some())
        }
        _ => false,
    };
    rises.then_some(argument)
}

/// A decomposed column inside steps that succeed on all its values, and keep or reverse their order.
pub(super) struct Monotone<'a> {
    scope: Scope<'a>,
    expr: &'a Expression,
    pub column: usize,
    pub domain: Encoding,
    pub data_type: DataType,
    /// What the steps multiply the column's keys by, where they are casts that do no more.
    pub factor: Option<i128>,
    has_functions: bool,
    descends: bool,
    /// The result's keys at the first rank and at the last.
    ends: [i128; 2],
}

impl<'a> Monotone<'a> {
    pub fn new(scope: Scope<'a>, mut expr: &'a Expression) -> Translated<Self> {
        let mut steps = Vec::new();
        while let Some((step, operand)) = Step::of(scope, expr).filter(|_| steps.len() < MAX_STEPS) {
            steps.push((step, std::mem::replace(&mut expr, operand)));
        }
        let Some(column) = column_of(expr) else { return refuse("it is no comparison of a column") };
        let (domain, data_type) = (scope.domain(column)?, scope.schema().field(column).data_type().clone());
        let ends = [domain.base, domain.max_key()].map(|key| domain.places.map_or(key, |places| places.float_key(key)));
        let plain = Self {
            scope,
            expr,
            column,
            domain,
            data_type,
            factor: Some(1),
            has_functions: false,
            descends: false,
            ends,
        };
        steps.into_iter().rev().try_fold(plain, Self::then)
    }

    /// `expr` takes `step` from this.
    fn then(self, (step, expr): (Step, &'a Expression)) -> Translated<Self> {
        let (data_type, before) = (self.scope.data_type(expr)?, self.ends);
        let (mut factor, mut exact) = (None, None);
        let reverses = match step {
            Step::Cast => {
                match effect(&self.data_type, &data_type) {
                    Some(Effect::Multiplies(own)) => {
                        factor = self.factor.and_then(|inner| inner.checked_mul(own));
                        exact = Some(before.map(|key| key.checked_mul(own)));
                    }
                    Some(Effect::Rounds) => {}
                    None => {
                        return refuse(format!(
                            "a cast from {} to {data_type} does not keep the order",
                            self.data_type
                        ));
                    }
                }
                false
            }
            // Rounding down wraps within a day of the least timestamp.
            Step::Function { .. }
                if self.data_type.is_temporal() && before.iter().any(|key| key - DAY < i64::MIN.into()) =>
            {
                return refuse("it may overflow on some of the column's values");
            }
            Step::Function { descends } => descends,
            Step::Wrapping { factor, addend, divisor } => {
                exact = Some(before.map(|key| key.checked_mul(factor)?.checked_add(addend)?.checked_div(divisor)));
                factor < 0 || divisor < 0
            }
        };
        let has_functions = self.has_functions || !matches!(step, Step::Cast);
        let next = Self { expr, data_type, factor, has_functions, descends: self.descends != reverses, ..self };
        // A step that fails, saturates, wraps or makes NaN does so at one of the ends first.
        let keys = next.evaluate(&[0, next.domain.max_code])?;
        let ends = [keys[0], keys[1]];
        if exact.is_some_and(|exact| exact != ends.map(Some)) {
            return refuse("it overflows on some of the column's values");
        } else if !matches!(step, Step::Cast) && ends.iter().any(|&key| number(key, &next.data_type).is_nan()) {
            return refuse("it computes with NaN");
        }
        Ok(Self { ends, ..next })
    }

    pub fn is_cast_float(&self) -> bool {
        cast_input(self.expr).is_some() && self.scope.schema().field(self.column).data_type().is_floating()
    }

    /// The keys of the results at these ranks.
    fn evaluate(&self, ranks: &[u64]) -> Translated<Vec<i128>> {
        let values = self.scope.values(self.column, &ranks.iter().copied().map(Some).collect::<Vec<_>>())?;
        let values = self.scope.evaluate(self.expr, self.column, values)?;
        let key = |row| {
            exact_key(&ScalarValue::try_from_array(&values, row)?)?
                .map_or_else(|| refuse("it is NULL for some of the column's values"), Ok)
        };
        (0..values.len()).map(key).collect()
    }

    /// For each closed range of the result's keys that any rank falls in, the range of those ranks.
    pub fn ranks(&self, ranges: &[[i128; 2]]) -> Translated<Vec<[u64; 2]>> {
        if let Some(factor) = self.factor {
            let ceiling = |key: i128| key.div_euclid(factor) + i128::from(key.rem_euclid(factor) != 0);
            let ranks = ranges
                .iter()
                .map(|&range| self.domain.places.map_or(range, |places| places.keys_between(range)))
                .filter_map(|[first, last]| self.domain.codes_between(ceiling(first), last.div_euclid(factor)));
            return Ok(ranks.map(Into::into).collect());
        }
        if self.has_functions && ranges.len() > FEW_RANGES.max(self.scope.snapshot.rows / ROWS_PER_RANGE) {
            return refuse("its list is too long for its rows");
        }
        // Two searches for each range: how many ranks come before it, and how many not after it.
        let is_counted = |search: usize, key: i128| {
            let [first, last] = ranges[search / 2];
            let (is_before, is_after) =
                if self.descends { (key > last, key < first) } else { (key < first, key > last) };
            if search.is_multiple_of(2) { is_before } else { !is_after }
        };
        let counts = self.search(2 * ranges.len(), is_counted)?;
        let found = counts.as_chunks().0.iter().filter(|[before, through]| before < through);
        Ok(found.map(|&[before, through]| [before as u64, (through - 1) as u64]).collect())
    }

    /// For each of `count` searches, how many ranks from the first on have a result that `is_counted`.
    fn search(&self, count: usize, is_counted: impl Fn(usize, i128) -> bool) -> Translated<Vec<u128>> {
        let max = u128::from(self.domain.max_code);
        let start = |search| match self.ends.map(|key| is_counted(search, key)) {
            [false, _] => 0..0,
            [_, true] => max + 1..max + 1,
            _ => 1..max,
        };
        let mut spans: Vec<_> = (0..count).map(start).collect();
        loop {
            let open: Vec<_> = (0..count).filter(|&search| !spans[search].is_empty()).collect();
            let Some(each) = PROBES.checked_div(open.len()).map(|each| each.max(1)) else {
                return Ok(spans.into_iter().map(|span| span.start).collect());
            };
            let probes = open.iter().map(|&search| &spans[search]).flat_map(|span| {
                (1..=each as u128).map(|step| (span.start + (span.end - span.start) * step / (each as u128 + 1)) as u64)
            });
            let probes: Vec<_> = probes.collect();
            let keys = self.evaluate(&probes)?;
            for (&search, (probes, keys)) in open.iter().zip(probes.chunks(each).zip(keys.chunks(each))) {
                let (counted, rest) = probes.split_at(keys.partition_point(|&key| is_counted(search, key)));
                counted.last().inspect(|&&rank| spans[search].start = u128::from(rank) + 1);
                rest.first().inspect(|&&rank| spans[search].end = rank.into());
            }
        }
    }
}
