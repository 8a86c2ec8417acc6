//! `x % constant` by multiplication, where stock divides once for each row.

use std::fmt::{Display, Formatter};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Int64Type, Schema};
use datafusion::common::cast::as_int64_array;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use strength_reduce::StrengthReducedU64;

use super::translate::{Expression, literal};

/// `expr` with each remainder of a `BIGINT` by a positive constant made faster.
pub(super) fn with_fast_remainders(expr: Expression) -> Result<Expression> {
    let replace = |node: Expression| {
        Ok(Remainder::of(&node).map_or(Transformed::no(node), |fast| Transformed::yes(Arc::new(fast) as _)))
    };
    Ok(expr.transform_up(replace)?.data)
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
        let (dividends, divisor) =
            (self.0.0.evaluate(batch)?.into_array(batch.num_rows())?, StrengthReducedU64::new(self.0.1));
        let remainder = |value: i64| (value.unsigned_abs() % divisor) as i64 * value.signum();
        Ok(ColumnarValue::Array(Arc::new(as_int64_array(&dividends)?.unary::<_, Int64Type>(remainder))))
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
    use datafusion::arrow::array::Int64Array;
    use datafusion::physical_expr::expressions::{Column, lit};
    use rand::prelude::*;

    use super::*;

    #[test]
    fn remainders_agree_with_stock() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut numbers = vec![i64::MIN, i64::MIN + 1, -1, 0, 1, 2, 3, 1 << 32, 1 << 62, i64::MAX];
        numbers.extend((0..300).map(|_| rng.random::<i64>() >> rng.random_range(0..64)));
        let dividends: Int64Array = numbers.iter().copied().map(Some).chain([None]).collect();
        let batch = RecordBatch::try_from_iter([("x", Arc::new(dividends) as _)]).unwrap();
        let results = |expr: &Expression| expr.evaluate(&batch).and_then(|value| value.into_array(0)).ok();
        for divisor in numbers {
            let stock: Expression =
                Arc::new(BinaryExpr::new(Arc::new(Column::new("x", 0)), Operator::Modulo, lit(divisor)));
            let ours = with_fast_remainders(Arc::clone(&stock)).unwrap();
            assert_eq!(ours.downcast_ref::<Remainder>().is_some(), divisor > 0);
            assert_eq!(results(&ours), results(&stock), "{stock}");
        }
    }
}
