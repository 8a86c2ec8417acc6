//! `x % constant` without the integer division that stock does for each row.

use std::fmt::{Display, Formatter};
use std::sync::Arc;

use datafusion::arrow::array::{Array, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::cast::as_int64_array;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use strength_reduce::StrengthReducedU64;

use super::translate::{Expression, literal};
use crate::column::SIMD;

/// Integers of a smaller magnitude divide exactly as doubles.
const SMALL: i64 = 1 << 51;
/// Adding a small integer to this double adds it to its bits, which converts both ways with any vector instructions.
const BIAS: f64 = (3 * SMALL) as f64;

/// `expr` with each remainder of a `BIGINT` by a positive constant made faster.
pub(super) fn with_fast_remainders(expr: Expression) -> Result<Expression> {
    let replace = |node: Expression| {
        Ok(Remainder::of(&node).map_or(Transformed::no(node), |fast| Transformed::yes(Arc::new(fast) as _)))
    };
    Ok(expr.transform_up(replace)?.data)
}

#[simd]
fn remainders<S: Simd>(_: S, values: &[i64], divisor: u64) -> Vec<i64> {
    let mut magnitudes = divisor;
    for value in values {
        magnitudes |= value.unsigned_abs();
    }
    if magnitudes >= SMALL as u64 {
        let divisor = StrengthReducedU64::new(divisor);
        return values.iter().map(|value| (value.unsigned_abs() % divisor) as i64 * value.signum()).collect();
    }
    let (mut remainders, divisor, bias) = (values.to_vec(), divisor as f64, BIAS.to_bits() as i64);
    for value in &mut remainders {
        let dividend = f64::from_bits((*value + bias) as u64) - BIAS;
        *value = (dividend - (dividend / divisor).trunc() * divisor + BIAS).to_bits() as i64 - bias;
    }
    remainders
}

/// A dividend and its divisor.
#[derive(Debug, Eq, Hash, PartialEq)]
struct Remainder((Expression, u64));

impl Remainder {
    fn of(expr: &Expression) -> Option<Self> {
        let binary = expr.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == Operator::Modulo)?;
        // Coercion has given the dividend the same type.
        let &ScalarValue::Int64(Some(divisor @ 1..)) = literal(binary.right())? else { return None };
        Some(Self((Arc::clone(binary.left()), divisor as u64)))
    }
}

impl Display for Remainder {
    fn fmt(&self, f: &mut Formatter) -> std::fmt::Result {
        let (dividend, divisor) = &self.0;
        write!(f, "({dividend}) % {divisor}")
    }
}

impl PhysicalExpr for Remainder {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.0.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let dividends = self.0.0.evaluate(batch)?.into_array(batch.num_rows())?;
        let values = as_int64_array(&dividends)?.values();
        let remainders = dispatch!(*SIMD, simd => remainders(simd, values, self.0.1));
        Ok(ColumnarValue::Array(Arc::new(Int64Array::new(remainders.into(), dividends.nulls().cloned()))))
    }

    fn children(&self) -> Vec<&Expression> {
        vec![&self.0.0]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Expression>) -> Result<Expression> {
        Ok(Arc::new(Self((Arc::clone(&children[0]), self.0.1))))
    }

    fn fmt_sql(&self, f: &mut Formatter) -> std::fmt::Result {
        Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::physical_expr::expressions::{Column, lit};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn remainders_agree_with_stock() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut numbers = vec![i64::MIN, i64::MIN + 1, -1, 0, 1, 2, 3, 1 << 32, 1 << 62, i64::MAX];
        numbers.extend([-SMALL, 1 - SMALL, SMALL - 2, SMALL - 1, SMALL]);
        numbers.extend((0..300).map(|_| rng.random::<i64>() >> rng.random_range(0..64)));
        for &divisor in &numbers {
            let stock: Expression =
                Arc::new(BinaryExpr::new(Arc::new(Column::new("x", 0)), Operator::Modulo, lit(divisor)));
            let ours = with_fast_remainders(Arc::clone(&stock)).unwrap();
            assert_eq!(ours.downcast_ref::<Remainder>().is_some(), divisor > 0);
            // A rounded quotient would go wrong next to a multiple.
            let multiples = numbers.iter().filter_map(|&number| Some(number - number.checked_rem(divisor)?));
            let near = multiples.flat_map(|multiple| [-1, 0, 1].map(|step| multiple.saturating_add(step)));
            let all: Vec<i64> = numbers.iter().copied().chain(near).collect();
            for limit in [SMALL as u64 - 1, SMALL as u64, 8 * SMALL as u64, u64::MAX] {
                let within = all.iter().copied().filter(|number| number.unsigned_abs() <= limit);
                let dividends: Int64Array = within.map(Some).chain([None]).collect();
                let batch = RecordBatch::try_from_iter([("x", Arc::new(dividends) as _)]).unwrap();
                let results = |expr: &Expression| expr.evaluate(&batch).and_then(|value| value.into_array(0)).ok();
                assert_eq!(results(&ours), results(&stock), "{stock}");
            }
        }
    }
}
