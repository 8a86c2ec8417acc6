//! Random predicates, expressions and aggregates over a random table.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::functions::expr_fn::{
    abs, ceil, character_length, date_bin, date_part, date_trunc, exp, floor, ln, log2, log10, round, sqrt,
    to_timestamp, to_timestamp_millis, to_unixtime, upper,
};
use datafusion::functions_aggregate::expr_fn::{
    approx_distinct, avg, bool_and, bool_or, corr, count, count_distinct, covar_samp, max, median, min,
    percentile_cont, regr_slope, stddev, sum, var_pop,
};
use datafusion::logical_expr::{ExprFunctionExt, Operator, SortExpr, binary_expr, cast, try_cast, when};
use datafusion::prelude::{Expr, col, lit, not};
use rand::prelude::*;

use super::tables::Table;

const COMPARISONS: [Operator; 8] = {
    use Operator::*;
    [Eq, NotEq, Lt, LtEq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom]
};

pub struct Queries<'a> {
    pub table: &'a Table,
    pub rng: &'a mut StdRng,
}

fn is_text(data_type: &DataType) -> bool {
    data_type.is_string() || matches!(data_type, DataType::Dictionary(..))
}

impl Queries<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    /// A column of a wanted type if there is one, else `id`.
    pub fn pick(&mut self, wanted: impl Fn(&DataType) -> bool) -> (usize, Expr, DataType) {
        let fields = self.table.schema.fields();
        let index = (1..fields.len()).filter(|&index| wanted(fields[index].data_type())).choose(self.rng).unwrap_or(0);
        (index, col(fields[index].name()), fields[index].data_type().clone())
    }

    pub fn column(&mut self) -> Expr {
        self.pick(|_| true).1
    }

    /// One of the column's values, a neighbour of one, or a zero.
    fn literal(&mut self, column: usize) -> ScalarValue {
        let value = self.table.value(self.rng, column);
        let other = match self.below(12) {
            0 => ScalarValue::new_one(&value.data_type()).and_then(|one| value.add_checked(one)),
            1 => ScalarValue::new_zero(&value.data_type()),
            2 => ScalarValue::new_zero(&value.data_type()).and_then(|zero| zero.arithmetic_negate()),
            _ => return value,
        };
        other.unwrap_or(value)
    }

    fn cast_target(&mut self, from: &DataType) -> DataType {
        use DataType::*;
        let targets = match from {
            _ if from.is_numeric() => {
                vec![Int16, Int64, UInt32, Float32, Float64, Decimal128(30, 5), Decimal128(20, 1)]
            }
            Date32 | Date64 | Timestamp(..) => vec![
                Date32,
                Int64,
                Timestamp(TimeUnit::Second, None),
                Timestamp(TimeUnit::Nanosecond, Some("UTC".into())),
            ],
            Time32(_) | Time64(_) => vec![Time32(TimeUnit::Millisecond), Time64(TimeUnit::Microsecond)],
            _ => vec![Utf8View],
        };
        targets.choose(self.rng).unwrap().clone()
    }

    fn test(&mut self) -> Expr {
        let (index, column, data_type) = self.pick(|_| true);
        let operator = COMPARISONS[self.below(COMPARISONS.len())];
        match self.below(14) {
            0 => {
                if self.rng.random() {
                    column.is_null()
                } else {
                    column.is_not_null()
                }
            }
            1 | 2 => {
                let (a, b) = (self.literal(index), self.literal(index));
                if a <= b { column.between(lit(a), lit(b)) } else { column.not_between(lit(b), lit(a)) }
            }
            3 | 4 => {
                let (length, nulls) = ([1, 3, 8, 20, 300][self.below(5)], self.rng.random_bool(0.2));
                let values: Vec<_> = (0..length)
                    .map(|_| self.literal(index))
                    .filter(|value| nulls || !value.is_null())
                    .map(lit)
                    .collect();
                if values.is_empty() { column.is_null() } else { column.in_list(values, self.rng.random()) }
            }
            5 | 6 => binary_expr(
                column,
                operator,
                self.pick(|other| *other == data_type || (other.is_numeric() && data_type.is_integer())).1,
            ),
            7 | 8 => {
                let target = self.cast_target(&data_type);
                let value = self.literal(index).cast_to(&target).unwrap_or(ScalarValue::Null);
                binary_expr(
                    if self.rng.random() { cast(column, target) } else { try_cast(column, target) },
                    operator,
                    lit(value),
                )
            }
            9 if is_text(&data_type) => {
                if self.rng.random() {
                    column.like(lit("a%1"))
                } else {
                    character_length(upper(column)).gt(lit(2))
                }
            }
            9 if data_type == DataType::Boolean => column,
            10 => binary_expr(lit(self.literal(index)), operator, column),
            _ => binary_expr(column, operator, lit(self.literal(index))),
        }
    }

    /// A comparison of arithmetic with more of it, or with a literal.
    pub fn computed_test(&mut self) -> Expr {
        let (depth, operator) = (1 + self.below(2), COMPARISONS[self.below(COMPARISONS.len())]);
        let (index, ..) = self.pick(DataType::is_numeric);
        let other = match self.below(3) {
            0 => lit(self.literal(index)),
            choice => self.number(choice - 1),
        };
        binary_expr(self.number(depth), operator, other)
    }

    pub fn predicate(&mut self, depth: usize) -> Expr {
        if depth == 0 {
            return self.test();
        }
        let inner = self.predicate(depth - 1);
        match self.below(12) {
            0..=3 => inner.and(self.predicate(depth - 1)),
            4..=7 => inner.or(self.predicate(depth - 1)),
            8 => not(inner),
            9 => [Expr::is_true, Expr::is_not_true, Expr::is_false, Expr::is_not_false, Expr::is_unknown]
                [self.below(5)](inner),
            10 if self.rng.random_bool(0.3) => inner.eq(self.test()),
            11 if self.rng.random() => inner.and(self.computed_test()),
            _ => inner,
        }
    }

    pub fn number(&mut self, depth: usize) -> Expr {
        let (index, column, data_type) = self.pick(|data_type| data_type.is_numeric());
        if depth == 0 {
            return column;
        }
        let inner = self.number(depth - 1);
        let operator = [Operator::Plus, Operator::Minus, Operator::Multiply][self.below(3)];
        match self.below(12) {
            10 => {
                let inner = cast(inner, DataType::Float64);
                match self.below(5) {
                    4 => [ln, log2, log10, exp][self.below(4)](inner),
                    0 => floor(inner),
                    1 => ceil(inner),
                    2 => round(vec![inner, lit(self.rng.random_range(-2..4))]),
                    _ => sqrt(abs(inner)),
                }
            }
            0..=2 => binary_expr(inner, operator, column),
            3 => binary_expr(lit(self.literal(index)), operator, inner),
            4 => binary_expr(inner, operator, lit(self.rng.random_range(-3..100i8))),
            5 => cast(inner, self.cast_target(&data_type)),
            6 => when(self.test(), inner).otherwise(column).unwrap(),
            7 => when(self.test(), inner).end().unwrap(),
            8 => binary_expr(inner, if self.rng.random() { Operator::Divide } else { Operator::Modulo }, lit(7i8)),
            _ => inner,
        }
    }

    /// A test of a column inside functions with constants, against what they make of some of its values.
    pub fn function_test(&mut self) -> Expr {
        let (index, column, data_type) = self.pick(|data_type| data_type.is_numeric() || data_type.is_temporal());
        let mut sides = [column, lit(self.literal(index)), lit(self.literal(index))];
        for _ in 0..=self.below(2) {
            let (choice, is_time) = (self.below(10), data_type.is_temporal());
            let constant = lit(match self.below(3) {
                _ if is_time => {
                    ScalarValue::new_interval_mdn(i32::from(choice == 0), -3, self.rng.random_range(0..1 << 47))
                }
                0 => self.literal(index),
                1 => ScalarValue::from(self.rng.random_range(-9..10i8)),
                _ => ScalarValue::from(self.rng.random_range(-2.0..9.0)),
            });
            let unit = ["year", "month", "week", "day", "hour", "second"][self.below(6)];
            let (stride, other) =
                (ScalarValue::new_interval_mdn(0, self.rng.random_range(1..9), 0), self.literal(index));
            sides = sides.map(|side| match (choice, is_time) {
                (0 | 1, _) => side + constant.clone(),
                (2, _) => side - constant.clone(),
                (3, _) => lit(other.clone()) - side,
                (4, false) => side * constant.clone(),
                (5, false) => side / constant.clone(),
                (6, false) => -side,
                (7, false) => [abs, ceil, floor, sqrt][unit.len() % 4](side),
                (8, false) => [to_timestamp, to_timestamp_millis][unit.len() % 2](vec![side]),
                (_, false) => round(vec![side, lit(unit.len() as i64 - 5)]),
                (4 | 5, true) => date_trunc(lit(unit), side),
                (6, true) => date_bin(lit(stride.clone()), side, lit(ScalarValue::TimestampNanosecond(Some(0), None))),
                (7, true) => date_part(lit(unit), side),
                (_, true) => to_unixtime(vec![side]),
            });
        }
        let [side, first, second] = sides;
        match self.below(5) {
            0 => side.in_list(vec![first.clone(), second.clone(), first, second], self.rng.random()),
            _ => binary_expr(side, COMPARISONS[self.below(COMPARISONS.len())], first),
        }
    }

    pub fn key(&mut self) -> Expr {
        match self.below(8) {
            0 => date_part(
                lit(["year", "month", "day", "hour"][self.below(4)]),
                self.pick(|data_type| matches!(data_type, DataType::Date32 | DataType::Timestamp(..))).1,
            ),
            1 => col("id") % lit(self.rng.random_range(1..5000i64)),
            2 => upper(self.pick(is_text).1),
            3 => self.pick(|data_type| data_type.primitive_width().is_none_or(|bytes| bytes < 4)).1,
            _ => self.column(),
        }
    }

    /// `bounded` keeps to what `bwd_bounds` covers.
    pub fn aggregate(&mut self, bounded: bool) -> Expr {
        let depth = self.below(3);
        let (number, any) = (self.number(depth), if self.rng.random() { self.column() } else { self.number(1) });
        let call = match self.below(if bounded { 6 } else { 8 }) {
            0 => count(lit(1i64)),
            1 => count(any),
            2 => min(any),
            3 => max(any),
            4 | 5 => sum(number),
            6 => avg(number),
            _ => count_distinct(self.key()),
        };
        self.sometimes_filtered(call)
    }

    pub fn statistic(&mut self) -> Expr {
        // Stock's variance loses digits far from zero.
        let is_small = |data_type: &DataType| data_type.is_integer() && data_type.primitive_width() < Some(4);
        let small = self.pick(is_small).1;
        let depth = self.below(2);
        let call = match self.below(8) {
            7 => [corr, covar_samp, regr_slope][self.below(3)](small, self.pick(is_small).1),
            0 => stddev(small),
            1 if self.rng.random() => var_pop(small * lit(-3)),
            1 => var_pop(small * lit(0.1) + lit(3000.0)),
            2 => median(self.number(depth)),
            3 => percentile_cont(self.number(depth).sort(self.rng.random(), false), lit(self.rng.random::<f64>())),
            4 => approx_distinct(self.key()),
            5 => bool_and(self.predicate(depth)),
            _ => bool_or(self.predicate(depth)),
        };
        self.sometimes_filtered(call)
    }

    fn sometimes_filtered(&mut self, call: Expr) -> Expr {
        if self.rng.random_bool(0.2) { call.filter(self.predicate(1)).build().unwrap() } else { call }
    }

    pub fn order(&mut self) -> SortExpr {
        self.column().sort(self.rng.random(), self.rng.random())
    }
}
