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

use super::translate::{Expression, literal};
use crate::column::SIMD;
use crate::cpu::divide;

/// `expr` with each remainder of a `BIGINT` by a positive constant made faster.
pub(super) fn with_fast_remainders(expr: Expression) -> Result<Expression> {
    let replace = |node: Expression| {
        Ok(Remainder::of(&node).map_or(Transformed::no(node), |fast| Transformed::yes(Arc::new(fast) as _)))
    };
    Ok(expr.transform_up(replace)?.data)
}

#[simd]
fn remainders<S: Simd>(_: S, values: &[i64], divisor: u64) -> Vec<i64> {
    let mut words: Vec<i64> = vec![0; values.len()];
    words.iter_mut().zip(values).for_each(|(word, value)| *word = value.wrapping_abs());
    divide::<true>(bytemuck::cast_slice_mut(&mut words), divisor);
    words.iter_mut().zip(values).for_each(|(word, &value)| *word = if value < 0 { -*word } else { *word });
    words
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
        const SMALL: i64 = 1 << (f64::MANTISSA_DIGITS - 1);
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
            for limit in [1 << 40, SMALL as u64 - 1, SMALL as u64, 8 * SMALL as u64, u64::MAX] {
                let within = all.iter().copied().filter(|number| number.unsigned_abs() <= limit);
                let dividends: Int64Array = within.map(Some).chain([None]).collect();
                let batch = RecordBatch::try_from_iter([("x", Arc::new(dividends) as _)]).unwrap();
                let results = |expr: &Expression| expr.evaluate(&batch).and_then(|value| value.into_array(0)).ok();
                assert_eq!(results(&ours), results(&stock), "{stock}");
            }
        }
    }
}
