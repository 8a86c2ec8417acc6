//! Counts, sums, truths and extremes: the slots that each takes, and the way from their totals to values.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{Column, NotExpr};

use super::keys::Digits;
use super::numbers::{Float, Fraction, Number, Numbers, Value};
use super::{Expression, Translated, literal, refuse, translate_filter};
use crate::column::{Layout, array_from_keys};
use crate::program::{Fold, Predicate, Totals};
use crate::table::Snapshot;

/// Reads one value for each group out of the totals.
#[derive(Clone)]
pub(super) struct Measure {
    /// The slot that counts the rows that contribute.
    pub count: usize,
    pub reading: Reading,
}

#[derive(Clone)]
pub(super) enum Reading {
    Count,
    Sum {
        slot: usize,
        fraction: Fraction,
    },
    FloatSum {
        slot: usize,
    },
    /// `decisive` if the slot has counted any row, and else its opposite.
    Truth {
        slot: usize,
        decisive: bool,
    },
    /// The slot holds a digit or, if mirrored, its distance from `max`. If `assumed`, it is read as `max`.
    Extreme {
        slot: usize,
        assumed: bool,
        mirrored: bool,
        max: u64,
        digits: Digits,
    },
}

impl Measure {
    /// A sum of integers, modulo 2^128. Zero where it is no such sum.
    pub fn sum(&self, totals: &Totals, group: usize) -> i128 {
        let Reading::Sum { slot, fraction: Fraction { int, .. } } = self.reading else { return 0 };
        int.offset
            .wrapping_mul(totals.get(group, self.count) as i128)
            .wrapping_add(int.scale.wrapping_mul(totals.get(group, slot) as i128))
    }

    /// Zero where it is no sum.
    pub fn float_sum(&self, totals: &Totals, group: usize) -> f64 {
        match self.reading {
            Reading::FloatSum { slot } => f64::from_bits(totals.get(group, slot) as u64),
            Reading::Sum { fraction, .. } => self.sum(totals, group) as f64 / fraction.divisor,
            _ => 0.0,
        }
    }

    pub fn values(
        &self,
        snapshot: &Snapshot,
        totals: &Totals,
        groups: &[usize],
        data_type: &DataType,
    ) -> Result<ArrayRef> {
        let counts = groups.iter().map(|&group| totals.get(group, self.count));
        let nulls = || {
            Some(counts.clone().map(|count| count > 0).collect::<NullBuffer>()).filter(|nulls| nulls.null_count() > 0)
        };
        Ok(match &self.reading {
            Reading::Count => Arc::new(Int64Array::from_iter_values(counts.map(|count| count as i64))),
            Reading::Truth { slot, decisive } => Arc::new(BooleanArray::new(
                groups.iter().map(|&group| (totals.get(group, *slot) > 0) == *decisive).collect(),
                nulls(),
            )),
            Reading::Extreme { slot, assumed, mirrored, max, digits } => {
                let digit = |group: usize| {
                    Some(if *assumed { *max } else { totals.get(group, *slot) as u64 })
                        .map(|word| if *mirrored { max - word } else { word })
                };
                let found: Vec<_> =
                    groups.iter().zip(counts).map(|(&group, count)| digit(group).filter(|_| count > 0)).collect();
                cast(&digits.values(snapshot, &found)?, data_type)?
            }
            _ if data_type.is_floating() => Arc::new(Float64Array::new(
                groups.iter().map(|&group| self.float_sum(totals, group)).collect(),
                nulls(),
            )),
            _ => array_from_keys(data_type, groups.iter().map(|&group| self.sum(totals, group)), nulls())?,
        })
    }
}

impl Numbers<'_> {
    /// The rows where `expr` is not NULL.
    pub fn validity(&mut self, expr: &Expression) -> Translated<Predicate> {
        match (expr.downcast_ref::<Column>(), literal(expr)) {
            (Some(column), _) if !self.scope.schema().field(column.index()).is_nullable() => Ok(Predicate::TRUE),
            (Some(column), _) => self.scope.domain(column.index()).map(|_| self.scope.not_null(column.index())),
            (_, Some(value)) => Ok(Predicate::constant(!value.is_null())),
            _ => self
                .value(expr)
                .map(|value| value.valid)
                .or_else(|refusal| self.tabulated_validity(expr).map_err(|_| refusal)),
        }
    }

    pub fn sum(&mut self, Value { number, valid }: Value, rows: &Predicate) -> Measure {
        let rows = rows.clone().and(valid);
        let count = self.builder.slot(Fold::Count, &rows);
        let mut exactly = |fraction: Fraction| {
            let slot = fraction.int.node.map_or(count, |node| self.builder.slot(Fold::Sum(node), &rows));
            Reading::Sum { slot, fraction }
        };
        let reading = match number {
            Number::Int(int) => exactly(Fraction::new(int, 1.0)),
            Number::Float(Float { fraction: Some(fraction), .. }) if fraction.sums_like_doubles() => exactly(fraction),
            Number::Float(float) => Reading::FloatSum { slot: self.builder.slot(Fold::FloatSum(float.node), &rows) },
        };
        Measure { count, reading }
    }

    /// `bool_or` if `decisive`, and else `bool_and`.
    pub fn truth(&mut self, expr: &Expression, decisive: bool, rows: &Predicate) -> Translated<Measure> {
        let negated: Expression = Arc::new(NotExpr::new(Arc::clone(expr)));
        let truths = [translate_filter(self.scope, &negated)?, translate_filter(self.scope, expr)?];
        let mut count = |counted: Predicate| self.builder.slot(Fold::Count, &rows.clone().and(counted));
        let slot = count(truths[usize::from(decisive)].clone());
        Ok(Measure { count: count(Predicate::any(truths)), reading: Reading::Truth { slot, decisive } })
    }

    /// In a group, stock's result for infinities and NaN depends on the order of the rows.
    pub fn extreme(
        &mut self,
        expr: &Expression,
        greatest: bool,
        rows: &Predicate,
        grouped: bool,
    ) -> Translated<Measure> {
        let data_type = self.scope.data_type(expr)?;
        let key = if Layout::of(&data_type) == Some(Layout::Text) {
            self.string_key(expr)?
        } else {
            let mut value = self.value(expr)?;
            if let Number::Float(float) = &mut value.number {
                if !float.bounds[0].is_finite() && (grouped || float.keys.is_none()) {
                    return refuse("it orders floats that may be infinite or NaN");
                }
                float.fraction.take_if(|fraction| fraction.may_be_negative_zero);
            }
            self.builder.ordered_key(value, data_type)
        };
        let (rows, mirrored) = (rows.clone().and(key.valid), greatest == key.digits.descend());
        let node = if mirrored {
            self.builder.affine(key.node, u64::MAX, key.max, self.builder.program.narrow[key.node])
        } else {
            key.node
        };
        let reading = Reading::Extreme {
            slot: self.builder.slot(Fold::Max(node), &rows),
            assumed: false,
            mirrored,
            max: key.max,
            digits: key.digits,
        };
        Ok(Measure { count: self.builder.slot(Fold::Count, &rows), reading })
    }
}
