//! Variances, from exact sums of integers and of their squares.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::i256;

use super::arithmetic::Int;
use super::casts::decimal_scale;
use super::numbers::Numbers;
use super::{Expression, Translated, refuse};
use crate::program::{Fold, Operator, Predicate, Totals};

/// The slots that count the words of `int`, and sum them and their squares.
pub(super) struct Moments {
    slots: [usize; 3],
    int: Int,
    /// What `int` is divided by, where it stands for a decimal.
    divisor: f64,
}

impl Numbers<'_> {
    pub fn moments(&mut self, expr: &Expression, rows: &Predicate) -> Translated<Moments> {
        let (int, valid, data_type) = self.before_cast_to_double(expr)?;
        // Stock would round larger ones first, which can change their variance altogether.
        if int.max > u32::MAX.into() || int.bounds().iter().any(|bound| bound.unsigned_abs() > 1 << 53) {
            return refuse("its values span more than 32 bits, or do not fit a double");
        }
        let (word, rows) = (self.builder.raw(int), rows.clone().and(valid));
        let square = self.builder.apply(Operator::Multiply, word, word);
        let slots = [Fold::Count, Fold::Sum(word), Fold::Sum(square)].map(|fold| self.builder.slot(fold, &rows));
        Ok(Moments { slots, int, divisor: 10f64.powi(decimal_scale(&data_type).unwrap_or(0).into()) })
    }
}

impl Moments {
    /// Stock's state: each group's count, its mean, and the sum of its squared distances from that.
    pub fn state(&self, totals: &Totals, groups: &[usize]) -> Vec<ArrayRef> {
        let (offset, scale) = (self.int.offset as f64 / self.divisor, self.int.scale as f64 / self.divisor);
        let state = |&group: &usize| {
            let [count, sum, squares] = self.slots.map(|slot| totals.get(group, slot));
            let wide = |total: u128| i256::from_parts(total, 0);
            // In doubles, this difference would lose most of its digits.
            let (low, high) = (wide(count) * wide(squares) - wide(sum) * wide(sum)).to_parts();
            let (spread, rows) = (high as f64 * 2f64.powi(128) + low as f64, count.max(1) as f64);
            (count as u64, offset + scale * (sum as f64 / rows), spread / rows * scale * scale)
        };
        let (counts, means, squares): (Vec<_>, Vec<_>, Vec<_>) = groups.iter().map(state).collect();
        vec![
            Arc::new(UInt64Array::from(counts)),
            Arc::new(Float64Array::from(means)),
            Arc::new(Float64Array::from(squares)),
        ]
    }
}
