//! Arithmetic expressions, with stock's types, wrapping and overflow.
//!
//! Whatever could make stock fail on some row is refused, so a program never has to fail.

use std::cmp::{max_by, min_by};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator as Sql;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, NegativeExpr};

use super::arithmetic::{Builder, Int, Modular};
use super::casts::{Effect, cast_input, decimal_scale, effect};
use super::monotone::Monotone;
use super::{Expression, Scope, Translated, column_of, exact_key, literal, refuse, translate_filter};
use crate::column::{Encoding, Layout, float_from_key, scalar_key};
use crate::program::{Node, NodeId, Operator, Predicate};

const MAX_NODES: usize = 512;
const MAX_DEPTH: usize = 48;
/// Rounding a smaller fraction to a double moves it by under two billionths of a step.
const MAX_SUBTRACTED: u128 = 1 << 24;

/// An integer over a power of ten.
#[derive(Clone, Copy)]
pub(super) struct Fraction {
    pub int: Int,
    pub divisor: f64,
    /// Whether zero may stand for -0.0 too.
    pub may_be_negative_zero: bool,
}

impl Fraction {
    pub fn new(int: Int, divisor: f64) -> Self {
        Self { int, divisor, may_be_negative_zero: false }
    }

    /// Whether differences of such fractions are those of their doubles, but for the last digits.
    pub fn subtracts_like_doubles(&self) -> bool {
        self.divisor == 1.0 || self.int.bounds().iter().all(|bound| bound.unsigned_abs() < MAX_SUBTRACTED)
    }

    /// The same for sums.
    pub fn sums_like_doubles(&self) -> bool {
        let [least, greatest] = self.int.bounds();
        least >= 0 || greatest <= 0 || self.subtracts_like_doubles()
    }
}

/// A float, computed as a double.
#[derive(Clone, Copy)]
pub(super) struct Float {
    pub node: NodeId,
    /// In the order that has -0.0 before +0.0. Infinite where a value may be infinite or NaN.
    pub bounds: [f64; 2],
    /// What it was rounded from, which sums exactly.
    pub fraction: Option<Fraction>,
    /// The keys of its bits, where it is decoded from those.
    pub keys: Option<Int>,
}

impl Float {
    pub fn new(node: NodeId, [least, greatest]: [f64; 2]) -> Self {
        let finite = least.is_finite() && greatest.is_finite();
        Self {
            node,
            bounds: if finite { [least, greatest] } else { [f64::NEG_INFINITY, f64::INFINITY] },
            fraction: None,
            keys: None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Int(Int),
    Float(Float),
}

impl Number {
    fn is_at_least_zero(&self) -> bool {
        match self {
            Self::Int(int) => int.bounds()[0] >= 0,
            Self::Float(float) => float.bounds[0] >= 0.0,
        }
    }
}

pub(super) struct Value {
    pub number: Number,
    /// The rows where it is not NULL. Elsewhere the number is arbitrary, but within its bounds.
    pub valid: Predicate,
}

/// Asks for a value that approximations alone show to be no less (`upper`) or no more than the real one.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub upper: bool,
    /// For each column, how many ranks its residual bits may add.
    pub slack: &'a [u64],
}

/// The keys that an integer, decimal or temporal type can store. Decimals may exceed their precision there.
pub(super) fn storage_range(data_type: &DataType) -> [i128; 2] {
    match Layout::of(data_type) {
        Some(Layout::Unsigned(bytes)) => [0, (1 << (8 * bytes)) - 1],
        Some(Layout::Signed(bytes @ ..16)) => [-1 << (8 * bytes - 1), (1 << (8 * bytes - 1)) - 1],
        _ => [i128::MIN, i128::MAX],
    }
}

fn fits(bounds: Option<[i128; 2]>, range: [i128; 2]) -> bool {
    bounds.is_some_and(|bounds| range[0] <= bounds[0] && bounds[1] <= range[1])
}

#[derive(Clone)]
pub(super) struct Numbers<'a> {
    pub scope: Scope<'a>,
    pub builder: Builder,
    pub side: Option<Side<'a>>,
    /// About how many rows are aggregated, where stock could do that instead.
    pub rows: Option<usize>,
    depth: usize,
}

impl<'a> Numbers<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        Self { scope, builder: Builder::default(), side: None, rows: None, depth: 0 }
    }

    pub fn value(&mut self, expr: &Expression) -> Translated<Value> {
        if self.depth > MAX_DEPTH || self.builder.program.nodes.len() > MAX_NODES {
            return refuse("an expression is too large");
        }
        self.depth += 1;
        let value = self.compute(expr).or_else(|refusal| self.look_up(expr).map_err(|_| refusal));
        self.depth -= 1;
        value
    }

    /// Fails where only approximations may be read, and they do not tell the column's value.
    pub fn require_whole(&self, column: usize) -> Translated<()> {
        if self.side.is_some_and(|side| side.slack[column] > 0) { refuse("it needs residual bits") } else { Ok(()) }
    }

    /// A column's rank, as a word.
    pub fn rank(&mut self, column: usize) -> Translated<Int> {
        let max = self.scope.domain(column)?.max_code;
        let mut node = self.builder.node(Node::Rank { column }, max <= u32::MAX.into());
        if let Some(Side { upper: true, slack }) = self.side {
            let (headroom, slack) =
                (self.builder.affine(node, u64::MAX, max, false), self.builder.constant(slack[column]));
            let added = self.builder.apply(Operator::Minimum, headroom, slack);
            node = self.builder.apply(Operator::Add, node, added);
        }
        Ok(Int { node: Some(node), max, scale: 1, offset: 0 })
    }

    /// Translates `expr` for the opposite side, if `flip`.
    fn flipped(&mut self, expr: &Expression, flip: bool) -> Translated<Value> {
        let side = self.side;
        self.side.iter_mut().for_each(|side| side.upper ^= flip);
        let value = self.value(expr);
        self.side = side;
        value
    }

    /// As [`Self::value`], but looks up parts of `expr` only.
    pub fn compute(&mut self, expr: &Expression) -> Translated<Value> {
        let data_type = self.scope.data_type(expr)?;
        let layout = Layout::of(&data_type).filter(|layout| *layout != Layout::Text);
        let Some(layout) = layout else { return refuse(format!("there is no arithmetic on {data_type}")) };
        if let Some(column) = column_of(expr) {
            let rank = self.rank(column)?;
            let number = self.decoded(rank, &self.scope.domain(column)?, layout)?;
            Ok(Value { number, valid: self.scope.not_null(column) })
        } else if let Some(value) = literal(expr) {
            exact_key(value).map(|_| self.constant(value, layout))
        } else if let Some(input) = cast_input(expr) {
            if data_type.is_temporal() {
                // A calendar has limits of its own, which only stock's cast knows.
                Monotone::new(self.scope, expr)?;
            }
            let Value { number, valid } = self.value(input)?;
            Ok(Value { number: self.cast(number, &self.scope.data_type(input)?, &data_type)?, valid })
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            let Value { number, valid } = self.flipped(negative.arg(), true)?;
            let factor = self.constant(&ScalarValue::Float64(Some(-1.0)), Layout::Float(8)).number;
            let number = match (number, factor) {
                (Number::Float(float), Number::Float(factor)) => {
                    self.float_operation(Sql::Multiply, float, factor, &data_type)?
                }
                _ => self.int_operation(Sql::Minus, [Number::Int(Int::constant(0)), number], [&data_type; 3])?,
            };
            Ok(Value { number, valid })
        } else if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.binary(binary, &data_type)
        } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            self.case(case, layout)
        } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            self.call(expr, call)
        } else {
            refuse("it is no arithmetic on decomposed columns")
        }
    }

    /// The number that `code` stands for.
    pub fn decoded(&mut self, code: Int, encoding: &Encoding, layout: Layout) -> Translated<Number> {
        let int = code.affine(encoding.step.into(), encoding.base)?;
        Ok(match encoding.places {
            Some(places) => {
                Number::Float(self.nearest_double(Operator::FloatFromSigned, Fraction::new(int, places.divisor())))
            }
            None => self.number_of_keys(int, layout),
        })
    }

    fn number_of_keys(&mut self, keys: Int, layout: Layout) -> Number {
        let Layout::Float(bytes) = layout else { return Number::Int(keys) };
        let word = self.builder.word(keys, 0);
        let node = self.builder.apply(
            if bytes == 4 { Operator::FloatFromKey32 } else { Operator::FloatFromKey64 },
            word,
            word,
        );
        Number::Float(Float {
            keys: Some(keys),
            ..Float::new(node, keys.bounds().map(|key| float_from_key(key as i64, bytes)))
        })
    }

    fn constant(&mut self, value: &ScalarValue, layout: Layout) -> Value {
        Value {
            number: self.number_of_keys(Int::constant(scalar_key(value).unwrap_or(0)), layout),
            valid: Predicate::constant(!value.is_null()),
        }
    }

    fn cast(&mut self, number: Number, from: &DataType, to: &DataType) -> Translated<Number> {
        let unsupported = || refuse(format!("a cast from {from} to {to} is not computed on codes"));
        let int = match (number, to.is_floating()) {
            (Number::Float(float), true) => return Ok(Number::Float(self.round_to(Float { keys: None, ..float }, to))),
            (Number::Float(float), false) => {
                let int = self
                    .builder
                    .truncated(float)
                    .filter(|int| to.is_integer() && fits(Some(int.bounds()), storage_range(to)));
                return int.map(Number::Int).map_or_else(unsupported, Ok);
            }
            (Number::Int(int), _) => int,
        };
        let digits = decimal_scale(from).zip(decimal_scale(to)).map(|(from, to)| i32::from(from) - i32::from(to));
        let int = match (effect(from, to), digits) {
            (Some(Effect::Rounds), None) if to.is_floating() => {
                return self.int_to_float(int, from, to).map_or_else(unsupported, Ok);
            }
            (Some(Effect::Multiplies(factor)), _) => int.affine(factor, 0)?,
            (None, _) if *from == DataType::Boolean && to.is_integer() => int,
            (Some(Effect::Rounds), Some(digits @ ..=18)) if int.bounds()[0] >= 0 => {
                // Between decimals, halves round away from zero; towards an integer, digits are cut off.
                let divisor = 10i128.pow(digits as u32);
                self.builder.divide(
                    int.affine(1, if to.is_decimal() && from.is_decimal() { divisor / 2 } else { 0 })?,
                    divisor,
                )?
            }
            _ => return unsupported(),
        };
        let range = match to {
            DataType::Decimal32(digits, _)
            | DataType::Decimal64(digits, _)
            | DataType::Decimal128(digits, _)
            | DataType::Decimal256(digits, _) => {
                let limit = 10i128.pow((*digits).min(38).into()) - 1;
                [-limit, limit]
            }
            _ => storage_range(to),
        };
        if fits(Some(int.bounds()), range) {
            Ok(Number::Int(int))
        } else {
            refuse(format!("a cast to {to} may overflow"))
        }
    }

    fn int_to_float(&mut self, int: Int, from: &DataType, to: &DataType) -> Option<Number> {
        let (bounds, scale) = (int.bounds(), decimal_scale(from)?);
        let operator = match () {
            // Through a double, a larger integer would be rounded twice on its way to a single.
            () if *to == DataType::Float32 && !fits(Some(bounds), [-1 << 53, 1 << 53]) => return None,
            () if fits(Some(bounds), storage_range(&DataType::Int64)) => Operator::FloatFromSigned,
            () if fits(Some(bounds), storage_range(&DataType::UInt64)) => Operator::FloatFromUnsigned,
            () => return None,
        };
        let float = self.nearest_double(operator, Fraction::new(int, 10f64.powi(scale.into())));
        Some(Number::Float(self.round_to(float, to)))
    }

    /// `conversion` makes a double of the fraction's integer.
    fn nearest_double(&mut self, conversion: Operator, fraction @ Fraction { int, divisor, .. }: Fraction) -> Float {
        let word = self.builder.word(int, 0);
        let mut node = self.builder.apply(conversion, word, word);
        if divisor != 1.0 {
            let divisor = self.builder.constant(divisor.to_bits());
            node = self.builder.apply(Operator::FloatDivide, node, divisor);
        }
        Float { fraction: Some(fraction), ..Float::new(node, int.bounds().map(|key| key as f64 / divisor)) }
    }

    fn round_to(&mut self, float: Float, data_type: &DataType) -> Float {
        if *data_type != DataType::Float32 {
            return float;
        }
        let zero = self.builder.constant(0);
        Float::new(
            self.builder.apply(Operator::FloatToSingle, float.node, zero),
            float.bounds.map(|bound| f64::from(bound as f32)),
        )
    }

    fn binary(&mut self, binary: &BinaryExpr, data_type: &DataType) -> Translated<Value> {
        let operator = *binary.op();
        let (left, right) = (self.value(binary.left())?, self.flipped(binary.right(), operator == Sql::Minus)?);
        let grows = match operator {
            Sql::Plus | Sql::Minus => true,
            Sql::Multiply => left.number.is_at_least_zero() && right.number.is_at_least_zero(),
            Sql::Divide | Sql::Modulo => false,
            _ => return refuse(format!("{operator} is not computed on codes")),
        };
        if self.side.is_some() && !grows {
            return refuse("it does not grow with its columns");
        }
        let number = match (left.number, right.number) {
            (Number::Float(left), Number::Float(right)) => self.float_operation(operator, left, right, data_type)?,
            _ => {
                let types = [&self.scope.data_type(binary.left())?, &self.scope.data_type(binary.right())?, data_type];
                self.int_operation(operator, [left.number, right.number], types)?
            }
        };
        Ok(Value { number, valid: left.valid.and(right.valid) })
    }

    fn float_operation(
        &mut self,
        operator: Sql,
        left: Float,
        right: Float,
        data_type: &DataType,
    ) -> Translated<Number> {
        let (operator, apply): (_, fn(f64, f64) -> f64) = match operator {
            Sql::Plus => (Operator::FloatAdd, |a, b| a + b),
            Sql::Minus => (Operator::FloatSubtract, |a, b| a - b),
            Sql::Multiply => (Operator::FloatMultiply, |a, b| a * b),
            Sql::Divide if right.bounds[0] > 0.0 || right.bounds[1] < 0.0 => (Operator::FloatDivide, |a, b| a / b),
            Sql::Divide => (Operator::FloatDivide, |_, _| f64::NAN),
            _ => return refuse(format!("{operator} is not computed on floats")),
        };
        let mut corners = left.bounds.map(|a| right.bounds.map(|b| apply(a, b))).concat();
        corners.sort_by(f64::total_cmp);
        if operator == Operator::FloatMultiply && left.node == right.node && corners[0] <= 0.0 {
            corners[0] = 0.0;
        }
        // A double has more than twice a single's digits, so rounding twice gives the single's result.
        let float = Float::new(self.builder.apply(operator, left.node, right.node), [corners[0], corners[3]]);
        Ok(Number::Float(self.round_to(float, data_type)))
    }

    /// `types` are those of the operands and of the result.
    fn int_operation(&mut self, operator: Sql, operands: [Number; 2], types: [&DataType; 3]) -> Translated<Number> {
        let ([Number::Int(mut left), Number::Int(mut right)], [Some(left_scale), Some(right_scale), Some(scale)]) =
            (operands, types.map(decimal_scale))
        else {
            return refuse(format!("arithmetic on {} is not computed on codes", types[0]));
        };
        let range = storage_range(types[2]);
        match operator {
            Sql::Multiply if i32::from(scale) == i32::from(left_scale) + i32::from(right_scale) => {}
            Sql::Plus | Sql::Minus => {
                for (operand, own) in [(&mut left, left_scale), (&mut right, right_scale)] {
                    let factor = u32::try_from(i32::from(scale) - i32::from(own))
                        .ok()
                        .and_then(|digits| 10i128.checked_pow(digits));
                    *operand =
                        operand.affine(factor.map_or_else(|| refuse("decimal arithmetic may overflow"), Ok)?, 0)?;
                    if !fits(Some(operand.bounds()), range) {
                        return refuse("decimal arithmetic may overflow");
                    }
                }
                right = right.affine(if operator == Sql::Minus { -1 } else { 1 }, 0)?;
            }
            Sql::Divide | Sql::Modulo if types[2].is_integer() && right.node.is_none() => {
                let quotient = self.builder.divide(left, right.offset)?;
                let remainder = Modular {
                    bounds: Some([0, right.offset - 1]),
                    ..self.builder.add(left, quotient.affine(-right.offset, 0)?)
                };
                return Ok(Number::Int(if operator == Sql::Divide {
                    quotient
                } else {
                    self.builder.exact(remainder)?
                }));
            }
            _ => return refuse(format!("{operator} is not computed on {}", types[2])),
        }
        let (variable, other) = if left.node.is_some() { (left, right) } else { (right, left) };
        let folded =
            if operator == Sql::Multiply { variable.affine(other.offset, 0) } else { variable.affine(1, other.offset) };
        if let Some(int) = folded.ok().filter(|int| other.node.is_none() && fits(Some(int.bounds()), range)) {
            return Ok(Number::Int(int));
        }
        let result =
            if operator == Sql::Multiply { self.builder.multiply(left, right) } else { self.builder.add(left, right) };
        match fits(result.bounds, range) {
            true => self.builder.exact(result).map(Number::Int),
            false if types[2].is_integer() && self.side.is_none() => {
                Ok(Number::Int(self.builder.wrapped(result.word, range)))
            }
            false => refuse("its arithmetic may overflow"),
        }
    }

    fn case(&mut self, case: &CaseExpr, layout: Layout) -> Translated<Value> {
        let branch = |this: &mut Self, expr: Option<&Expression>| match expr {
            Some(expr) if !literal(expr).is_some_and(ScalarValue::is_null) => this.value(expr),
            _ => Ok(this.constant(&ScalarValue::Null, layout)),
        };
        let mut result = branch(self, case.else_expr())?;
        for (when, then) in case.when_then_expr().iter().rev() {
            let condition = match case.expr() {
                // Stock matches a float by its bits here, unlike in `=`.
                Some(base) if self.scope.data_type(base)?.is_floating() => return refuse("it is a CASE on a float"),
                Some(base) => translate_filter(
                    self.scope,
                    &(Arc::new(BinaryExpr::new(Arc::clone(base), Sql::Eq, Arc::clone(when))) as _),
                )?,
                None => translate_filter(self.scope, when)?,
            };
            let mut whole = Ok(());
            condition.for_each_column(&mut |column| whole = whole.clone().and(self.require_whole(column)));
            whole?;
            let then = branch(self, Some(then))?;
            let number = match (then.number, result.number) {
                (Number::Int(a), Number::Int(b)) => {
                    let (words, [a, b]) = ([a, b].map(|int| self.builder.word(int, 0)), [a.bounds(), b.bounds()]);
                    let word = self.builder.choose(&condition, words[0], words[1], false);
                    Number::Int(self.builder.exact(Modular { word, bounds: Some([a[0].min(b[0]), a[1].max(b[1])]) })?)
                }
                (Number::Float(a), Number::Float(b)) => {
                    let bounds = [
                        min_by(a.bounds[0], b.bounds[0], f64::total_cmp),
                        max_by(a.bounds[1], b.bounds[1], f64::total_cmp),
                    ];
                    Number::Float(Float::new(self.builder.choose(&condition, a.node, b.node, false), bounds))
                }
                _ => return refuse("the branches of a CASE have different types"),
            };
            let valid = if then.valid == result.valid {
                then.valid
            } else {
                condition.clone().and(then.valid).or((!condition).and(result.valid))
            };
            result = Value { number, valid };
        }
        Ok(result)
    }
}
