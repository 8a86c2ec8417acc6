//! Expressions with few values: group keys, and functions that are computed by table lookup.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, Float64Array, UInt16Array, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::{HashMap, Result};

use super::arithmetic::{Builder, Int};
use super::calendar::Stretches;
use super::casts::cast_input;
use super::numbers::{Float, Fraction, Number, Numbers, Value};
use super::{Expression, FEW_VALUES, JoinedColumn, MAX_RENUMBERED_RANKS, Translated, column_of, refuse};
use crate::column::{Layout, Places, array_from_keys, encode};
use crate::program::{NodeId, Operator, Predicate};
use crate::table::Snapshot;

/// Evaluating a function on this many values is always cheap, and on more only beside a large table.
const SMALL_TABLE: u64 = 1 << 16;
const LARGE_TABLE: u64 = 1 << 22;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Numbering {
    /// NULL comes first.
    Ascending,
    Any,
}

impl Numbering {
    /// What one thread spends on a string, in rows that stock aggregates meanwhile.
    fn cost(self) -> usize {
        if self == Self::Ascending { 64 } else { 8 }
    }
}

/// Numbers the distinct values. Returns each row's number and the values.
pub(super) fn ordinals(values: &ArrayRef, numbering: Numbering) -> Translated<(Vec<u32>, ArrayRef)> {
    let rows = RowConverter::new(vec![SortField::new(values.data_type().clone())])?
        .convert_columns(std::slice::from_ref(values))?;
    let (mut known, mut distinct) = (HashMap::with_capacity(values.len()), Vec::new());
    let numbers = rows.iter().zip(0..).map(|(row, index)| {
        *known.entry(row.data()).or_insert_with(|| {
            distinct.push((row.data(), index));
            distinct.len() as u32 - 1
        })
    });
    let mut numbers: Vec<u32> = numbers.collect();
    if numbering == Numbering::Ascending {
        distinct.sort_unstable();
        let positions = positions(distinct.iter().map(|&(_, index)| numbers[index as usize]));
        numbers.iter_mut().for_each(|number| *number = positions[*number as usize]);
    }
    let firsts = UInt32Array::from_iter_values(distinct.into_iter().map(|(_, index)| index));
    Ok((numbers, take(values, &firsts, None)?))
}

/// Where each number stands in this permutation.
fn positions(permutation: impl ExactSizeIterator<Item = u32>) -> Vec<u32> {
    let mut positions = vec![0; permutation.len()];
    permutation.zip(0..).for_each(|(number, position)| positions[number as usize] = position);
    positions
}

/// What the digits of a [`Key`] stand for.
#[derive(Clone)]
pub(super) enum Digits {
    Ranks { column: usize },
    Integers { data_type: DataType, int: Int },
    Doubles(Fraction),
    Listed(ArrayRef),
    Strings { by_rank: ArrayRef, ranks: Arc<[u16]> },
}

impl Digits {
    /// Whether greater digits stand for lesser values, where they are in any order.
    pub fn descend(&self) -> bool {
        matches!(self, Self::Integers { int, .. } | Self::Doubles(Fraction { int, .. }) if int.scale < 0)
    }

    /// Lets the digit of NULL, which is the least, stand for the least real value.
    pub fn forget_null(&mut self) {
        if let Self::Listed(values) = self
            && values.len() > 1
            && values.logical_null_count() > 0
            && let Ok(shifted) =
                take(values, &UInt32Array::from_iter_values((0..values.len() as u32).map(|digit| digit.max(1))), None)
        {
            *values = shifted;
        }
    }

    /// `None` gives NULL.
    pub fn values(&self, snapshot: &Snapshot, digits: &[Option<u64>]) -> Result<ArrayRef> {
        match self {
            Self::Ranks { column } => snapshot.values(*column, digits),
            Self::Listed(values) => Ok(take(
                values,
                &digits.iter().map(|digit| digit.map(|digit| digit as u32)).collect::<UInt32Array>(),
                None,
            )?),
            Self::Strings { by_rank, ranks } => {
                let ranks: UInt16Array = digits.iter().map(|digit| digit.map(|digit| ranks[digit as usize])).collect();
                Ok(take(by_rank, &ranks, None)?)
            }
            Self::Doubles(Fraction { int, divisor, .. }) => {
                let double = |digit: u64| (int.offset + int.scale * i128::from(digit)) as f64 / divisor;
                Ok(Arc::new(digits.iter().map(|digit| digit.map(double)).collect::<Float64Array>()))
            }
            Self::Integers { data_type, int } => {
                let keys = digits.iter().map(|digit| int.offset + int.scale * i128::from(digit.unwrap_or(0)));
                Ok(array_from_keys(
                    data_type,
                    keys,
                    digits.contains(&None).then(|| digits.iter().map(Option::is_some).collect()),
                )?)
            }
        }
    }
}

/// An expression whose values are numbered from 0 to `max`, where `valid` holds.
#[derive(Clone)]
pub(super) struct Key {
    pub node: NodeId,
    pub max: u64,
    pub valid: Predicate,
    pub digits: Digits,
}

impl Builder {
    /// Numbers the values of a number of `data_type` in their order, or in its reverse.
    pub fn ordered_key(&mut self, Value { number, valid }: Value, data_type: DataType) -> Key {
        let (int, digits) = match number {
            Number::Float(Float { fraction: Some(fraction), .. }) => (fraction.int, Digits::Doubles(fraction)),
            Number::Int(int) | Number::Float(Float { keys: Some(int), .. }) => {
                (int, Digits::Integers { data_type, int })
            }
            Number::Float(Float { node, .. }) => {
                let key = self.apply(Operator::FloatToKey, node, node);
                let int = self.wrapped(key, [i64::MIN.into(), i64::MAX.into()]);
                (int, Digits::Integers { data_type: DataType::Float64, int })
            }
        };
        Key { node: self.raw(int), max: int.max, valid, digits }
    }
}

/// A function's results, and the node that picks each row's.
struct Table {
    index: NodeId,
    results: ArrayRef,
    valid: Predicate,
}

impl Numbers<'_> {
    /// Numbers the values of `expr` in any order.
    pub fn key(&mut self, expr: &Expression) -> Translated<Key> {
        let data_type = self.scope.data_type(expr)?;
        if data_type.is_floating() {
            return self.double_key(expr);
        } else if data_type.is_nested() {
            return refuse(format!("keys of type {data_type} are not grouped on codes"));
        } else if let Some(column) = column_of(expr) {
            let (rank, valid) = (self.rank(column)?, self.scope.not_null(column));
            let key = Key { node: self.builder.raw(rank), max: rank.max, valid, digits: Digits::Ranks { column } };
            return match self.scope.joined_column(column) {
                None => Ok(key),
                Some(joined) if rank.max < MAX_RENUMBERED_RANKS => self.renumbered(key, joined),
                Some(JoinedColumn { domain, .. }) => Ok(Key {
                    digits: Digits::Integers { data_type, int: rank.affine(domain.step.into(), domain.base)? },
                    ..key
                }),
            };
        }
        // A table comes first, since it numbers only the values that occur.
        self.tabulated_key(expr, Numbering::Any).or_else(|refusal| match self.value(expr) {
            Ok(value @ Value { number: Number::Int(int), .. }) if int.has_distinct_values() => {
                Ok(self.builder.ordered_key(value, data_type))
            }
            _ => Err(refusal),
        })
    }

    /// Only doubles with few decimal places are keys. Stock groups -0.0 as +0.0 too.
    fn double_key(&mut self, expr: &Expression) -> Translated<Key> {
        let is_key = |value: &Value| {
            matches!(value.number, Number::Float(Float { fraction: Some(Fraction { int, .. }), .. })
                if int.has_distinct_values() && int.bounds().iter().all(|key| key.abs() < Places::KEY_LIMIT.into()))
        };
        let value = self.compute(expr).ok().filter(is_key).or_else(|| self.look_up(expr).ok().filter(is_key));
        let Some(value) = value else { return refuse("only doubles with few decimal places are grouped on codes") };
        Ok(self.builder.ordered_key(value, DataType::Float64))
    }

    /// Numbers just the ranks that a joined column's rows have, which its table's filter may have made few.
    fn renumbered(&mut self, key: Key, joined: &JoinedColumn) -> Translated<Key> {
        let ranks: Vec<_> = match &joined.ranks {
            Some(ranks) if ranks.is_empty() => vec![Some(0)],
            Some(ranks) => ranks.iter().copied().map(Some).collect(),
            None => (0..=key.max).map(Some).collect(),
        };
        let mut numbers = vec![0; key.max as usize + 1];
        ranks.iter().flatten().zip(0..).for_each(|(&rank, number)| numbers[rank as usize] = number);
        let digits = Digits::Listed(joined.snapshot.values(joined.column, &ranks)?);
        Ok(Key { node: self.builder.lookup(key.node, numbers), max: ranks.len() as u64 - 1, digits, ..key })
    }

    /// Numbers the values of an expression of a string type in ascending order.
    pub fn string_key(&mut self, expr: &Expression) -> Translated<Key> {
        // A cast from one string type to another keeps the order, and cannot fail.
        let plain = cast_input(expr).filter(|_| self.scope.data_type(expr).is_ok_and(|to| to.is_string()));
        if let Some(column) = column_of(plain.unwrap_or(expr)) {
            let (domain, codec) = (self.scope.domain(column)?, self.scope.codec(column)?);
            if let Some(by_rank) = codec.strings(&domain)? {
                self.require_whole(column)?;
                let (rank, ranks) = (self.rank(column)?, codec.ascending_codes(&domain));
                let input = self.builder.raw(rank);
                return Ok(Key {
                    node: self.builder.lookup(input, positions(ranks.iter().map(|&rank| rank.into()))),
                    max: rank.max,
                    valid: self.scope.not_null(column),
                    digits: Digits::Strings { by_rank, ranks: ranks.into() },
                });
            }
        }
        self.tabulated_key(expr, Numbering::Ascending)
    }

    /// How many values of a column it pays to evaluate a function on. One thread does that, where stock has many for
    /// the rows, and is quicker with those of numbers than of strings.
    fn affordable_values(&self, column: usize, numbering: Numbering) -> u64 {
        let cost = numbering.cost() * if self.scope.layout(column) == Some(Layout::Text) { 1 } else { 4 };
        self.rows.map_or(u64::MAX, |rows| FEW_VALUES.max(rows / cost) as u64)
    }

    /// Numbers the values of a function of one column.
    fn tabulated_key(&mut self, expr: &Expression, numbering: Numbering) -> Translated<Key> {
        let Table { index, results, valid } = self.table(expr, numbering)?;
        let (numbers, values) = ordinals(&results, numbering)?;
        Ok(Key {
            node: self.builder.lookup(index, numbers),
            max: values.len() as u64 - 1,
            valid,
            digits: Digits::Listed(values),
        })
    }

    /// The rows where a function of one column is not NULL.
    pub fn tabulated_validity(&mut self, expr: &Expression) -> Translated<Predicate> {
        self.table(expr, Numbering::Any).map(|table| table.valid)
    }

    /// A function of one column, whose results are coded like a column of their own.
    pub(super) fn look_up(&mut self, expr: &Expression) -> Translated<Value> {
        let Some(layout) = Layout::of(&self.scope.data_type(expr)?).filter(|&layout| layout != Layout::Text) else {
            return refuse("it is no number");
        };
        let Table { index, results, valid } = self.table(expr, Numbering::Any)?;
        let Some((encoding, codes)) = encode(&results) else { return refuse("its values span more than 64 bits") };
        let node = self.builder.lookup_words(index, &codes);
        let code = Int { node: Some(node), max: encoding.max_code, scale: 1, offset: 0 };
        Ok(Value { number: self.decoded(code, &encoding, layout)?, valid })
    }

    fn table(&mut self, expr: &Expression, numbering: Numbering) -> Translated<Table> {
        let Some(column) = self.scope.only_column(expr) else {
            return refuse("it is no function of one decomposed column");
        };
        let (scope, limit) = (self.scope, (self.scope.snapshot.rows as u64 / 256).clamp(SMALL_TABLE, LARGE_TABLE));
        self.require_whole(column)?;
        let rank = self.rank(column)?;
        let affordable = self.affordable_values(column, numbering);
        if rank.max >= limit.min(affordable) {
            return self.calendar_table(expr, column, rank, (4 * limit).min(affordable));
        }
        let results = self.scope.tabulate(expr, column)?;
        let (nulls, ranks) = (results.logical_nulls(), rank.max as usize + 1);
        let valid = nulls.filter(|nulls| nulls.null_count() > 0).map_or(Predicate::TRUE, |nulls| {
            let ranges =
                nulls.slice(0, ranks).valid_slices().map(|(start, end)| [start as u64, end as u64 - 1]).collect();
            scope.member(column, ranges, nulls.len() > ranks && nulls.is_valid(ranks))
        });
        let (rank, null) = (self.builder.raw(rank), self.builder.constant(ranks as u64));
        Ok(Table { index: self.builder.choose(&scope.not_null(column), rank, null, true), results, valid })
    }

    /// A calendar function of a timestamp, with one result for each stretch of time on which it is constant.
    /// Refuses other functions, and more than `limit` stretches.
    fn calendar_table(&mut self, expr: &Expression, column: usize, rank: Int, limit: u64) -> Translated<Table> {
        let Stretches { start, length, results } = self.scope.stretches(expr, column, limit)?;
        let keeps_null = self.scope.at_null(expr, column)?.is_none_or(|result| result.logical_null_count() == 1);
        if !keeps_null || results.logical_null_count() > 0 {
            return refuse("it is not NULL just where its timestamp is");
        }
        let domain = self.scope.domain(column)?;
        let stretch = self.builder.divide(rank.affine(domain.step.into(), domain.base - start)?, length)?;
        Ok(Table { index: self.builder.raw(stretch), results, valid: self.scope.not_null(column) })
    }
}
