//! Stock's functions that are computed row by row: `abs`, `sqrt`, `exp`, logarithms, and those that round a double.

use std::hint::black_box;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::math;
use datafusion::physical_expr::ScalarFunctionExpr;

use super::arithmetic::{Builder, Int, Modular};
use super::numbers::{Float, Fraction, Number, Numbers, Value, storage_range};
use super::{Expression, Translated, literal, refuse};
use crate::program::Operator;

/// Doubles below this in magnitude convert to a word.
const MAX_WHOLE: f64 = (1u64 << 63) as f64;
/// More than any library's relative error.
const SLACK: f64 = 1e-14;

#[derive(Clone, Copy)]
enum Function {
    Abs,
    Sqrt,
    /// It rises, but for its last digit.
    Inexact(Operator),
    /// The value is multiplied by the factor before the operator rounds it, and divided by it afterwards.
    Rounding(Operator, f64),
}

impl Function {
    fn of(call: &ScalarFunctionExpr) -> Option<Self> {
        let function = call.fun().inner();
        Some(match call.args() {
            [_] if function.is::<math::abs::AbsFunc>() => Self::Abs,
            _ if *call.return_type() != DataType::Float64 => return None,
            [_] if *call.fun() == *math::sqrt() => Self::Sqrt,
            [_] if *call.fun() == *math::exp() => Self::Inexact(Operator::FloatExp),
            [_] if *call.fun() == *math::ln() => Self::Inexact(Operator::FloatLn),
            [_] if *call.fun() == *math::log2() => Self::Inexact(Operator::FloatLog2),
            [_] if *call.fun() == *math::log10() => Self::Inexact(Operator::FloatLog10),
            [_] if function.is::<math::floor::FloorFunc>() => Self::Rounding(Operator::FloatFloor, 1.0),
            [_] if function.is::<math::ceil::CeilFunc>() => Self::Rounding(Operator::FloatCeil, 1.0),
            _ if !function.is::<math::round::RoundFunc>() => return None,
            [_] => Self::Rounding(Operator::FloatRound, 1.0),
            [_, places] if let &ScalarValue::Int32(Some(places @ -22..=22)) = literal(places)? => {
                Self::Rounding(Operator::FloatRound, 10f64.powi(places))
            }
            _ => return None,
        })
    }
}

impl Numbers<'_> {
    /// `expr` is the `call`.
    pub fn call(&mut self, expr: &Expression, call: &ScalarFunctionExpr) -> Translated<Value> {
        let grows = |function: &Function| matches!(function, Function::Sqrt | Function::Rounding(..));
        let function = Function::of(call).filter(|function| self.side.is_none() || grows(function));
        let Some(function) = function else { return refuse("it is no arithmetic on decomposed columns") };
        // A table of stock's own results is faster, and exact on a device too.
        if let Function::Inexact(_) = function
            && let Ok(value) = self.look_up(expr)
        {
            return Ok(value);
        }
        let (Value { number, valid }, builder) = (self.value(&call.args()[0])?, &mut self.builder);
        let number = match (function, number) {
            (Function::Abs, _) => builder.absolute(number, call.return_type())?,
            (Function::Sqrt, Number::Float(float)) if float.bounds[0] >= 0.0 => {
                Number::Float(builder.rising(Operator::FloatSqrt, float, 0.0))
            }
            (Function::Inexact(operator), Number::Float(float)) => Number::Float(builder.inexact(operator, float)),
            (Function::Rounding(operator, factor), Number::Float(float)) => {
                Number::Float(builder.rounded(operator, float, factor))
            }
            _ => return refuse(format!("{} may fail on some of its values", call.name())),
        };
        Ok(Value { number, valid })
    }
}

impl Builder {
    /// Applies an operator that keeps the order of its first operand.
    fn rising(&mut self, operator: Operator, float: Float, second: f64) -> Float {
        let mut bounds = [0; 2];
        operator.apply(&float.bounds.map(f64::to_bits), &[second.to_bits(); 2], &mut bounds);
        let second = self.constant(second.to_bits());
        Float::new(self.apply(operator, float.node, second), bounds.map(f64::from_bits))
    }

    fn inexact(&mut self, operator: Operator, float: Float) -> Float {
        // A device returns the second operand where the first is invalid. The compiler has a NaN of its own.
        let mut invalid = [0];
        operator.apply(&[black_box(-1f64).to_bits()], &[0], &mut invalid);
        let Float { node, bounds: [least, greatest], .. } = self.rising(operator, float, f64::from_bits(invalid[0]));
        Float::new(node, [least - least.abs() * SLACK, greatest + greatest.abs() * SLACK])
    }

    fn rounded(&mut self, operator: Operator, float: Float, factor: f64) -> Float {
        let scaled = |this: &mut Self, by, float| if factor == 1.0 { float } else { this.rising(by, float, factor) };
        let digits = scaled(self, Operator::FloatMultiply, float);
        let whole = self.rising(operator, digits, 0.0);
        let may_be_negative_zero = whole.bounds[0].is_sign_negative() && whole.bounds[1] >= 0.0;
        let fraction = self.truncated(whole).map(|int| Fraction { int, divisor: factor, may_be_negative_zero });
        Float { fraction, ..scaled(self, Operator::FloatDivide, whole) }
    }

    /// The float without its fraction, if that fits a word.
    pub fn truncated(&mut self, Float { node, bounds, .. }: Float) -> Option<Int> {
        let bounds = bounds.iter().all(|bound| bound.abs() < MAX_WHOLE).then(|| bounds.map(|bound| bound as i128));
        let word = self.apply(Operator::FloatToSigned, node, node);
        self.exact(Modular { word, bounds }).ok()
    }

    fn absolute(&mut self, number: Number, data_type: &DataType) -> Translated<Number> {
        match number {
            Number::Float(Float { node, bounds: [least, greatest], fraction, .. }) => {
                let magnitude = self.constant(u64::MAX >> 1);
                let node = self.apply(Operator::And, node, magnitude);
                let fraction = fraction.and_then(|own| {
                    Some(Fraction::new(self.absolute_int(own.int, i64::MAX.into()).ok()?, own.divisor))
                });
                Ok(Number::Float(Float { fraction, ..Float::new(node, [0.0, greatest.max(-least)]) }))
            }
            Number::Int(int) => {
                self.absolute_int(int, storage_range(data_type)[1].min(i64::MAX.into())).map(Number::Int)
            }
        }
    }

    /// Refuses a result that may exceed `limit`.
    fn absolute_int(&mut self, int: Int, limit: i128) -> Translated<Int> {
        let [least, greatest] = int.bounds();
        if least >= 0 {
            return Ok(int);
        }
        let Some(reach) = least.checked_neg().map(|far| far.max(greatest)).filter(|&reach| reach <= limit) else {
            return refuse("its absolute value may overflow");
        };
        // Modulo 2^64, the one of a number and its negation that is not negative is the smaller.
        let (plain, negated) = (self.word(int, 0), self.word(int.affine(-1, 0)?, 0));
        let word = self.apply(Operator::Minimum, plain, negated);
        self.exact(Modular { word, bounds: Some([0, reach]) })
    }
}
