//! GROUP BY and its aggregates: the programs that compute them, and the way from totals to values.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, UInt64Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::functions_aggregate::{average, count, min_max, sum};
use datafusion::logical_expr::{AggregateUDF, EmitTo};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;

use super::arithmetic::{Builder, Int};
use super::keys::{Digits, Key};
use super::numbers::{Number, Numbers, Value};
use super::{Expression, Scope, Translated, check_nesting, literal, refuse, translate_filter};
use crate::column::{Layout, array_from_keys};
use crate::program::{Aggregation, Fold, Node, Operator, Predicate, Totals};
use crate::table::Snapshot;

/// A dense table of totals is worth it up to this many cells, and up to a few for each row.
const MAX_CELLS: usize = 1 << 25;
const SMALL_CELLS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::plan) enum Function {
    Count,
    Sum,
    Avg,
    Min,
    Max,
}

impl Function {
    /// By type, since a user may register another function under the same name.
    pub fn of(function: &AggregateUDF) -> Translated<Self> {
        match function.inner() {
            inner if inner.is::<count::Count>() => Ok(Self::Count),
            inner if inner.is::<sum::Sum>() => Ok(Self::Sum),
            inner if inner.is::<average::Avg>() => Ok(Self::Avg),
            inner if inner.is::<min_max::Min>() => Ok(Self::Min),
            inner if inner.is::<min_max::Max>() => Ok(Self::Max),
            _ => refuse(format!("{} is not computed on codes", function.name())),
        }
    }
}

/// One aggregate of a query, over the table's columns.
#[derive(Clone)]
pub(in crate::plan) struct AggregateCall {
    pub stock: Arc<AggregateFunctionExpr>,
    pub arguments: Vec<Expression>,
    pub filter: Option<Expression>,
    /// Whether it yields stock's state for a final aggregate, rather than its value.
    pub is_partial: bool,
}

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
        int: Int,
    },
    FloatSum {
        slot: usize,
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
    /// An integer sum, modulo 2^128.
    pub fn sum(&self, totals: &Totals, group: usize) -> i128 {
        let Reading::Sum { slot, int } = self.reading else { return 0 };
        int.offset
            .wrapping_mul(totals.get(group, self.count) as i128)
            .wrapping_add(int.scale.wrapping_mul(totals.get(group, slot) as i128))
    }

    pub fn float_sum(&self, totals: &Totals, group: usize) -> f64 {
        match self.reading {
            Reading::FloatSum { slot } => f64::from_bits(totals.get(group, slot) as u64),
            _ => self.sum(totals, group) as f64,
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
        let reading = match number {
            Number::Int(int) | Number::Float(super::numbers::Float { integer: Some(int), .. }) => {
                Reading::Sum { slot: int.node.map_or(count, |node| self.builder.slot(Fold::Sum(node), &rows)), int }
            }
            Number::Float(float) => Reading::FloatSum { slot: self.builder.slot(Fold::FloatSum(float.node), &rows) },
        };
        Measure { count, reading }
    }

    /// In a group, stock's result for infinities and NaN depends on the order of the rows.
    pub fn extreme(
        &mut self,
        expr: &Expression,
        greatest: bool,
        rows: &Predicate,
        grouped: bool,
    ) -> Translated<Measure> {
        let mut data_type = self.scope.data_type(expr)?;
        let (key, descending) = if Layout::of(&data_type) == Some(Layout::Text) {
            (self.string_key(expr)?, false)
        } else {
            let Value { number, valid } = self.value(expr)?;
            let int = match number {
                Number::Int(int) => int,
                Number::Float(float) if !float.bounds[0].is_finite() && (grouped || float.keys.is_none()) => {
                    return refuse("it orders floats that may be infinite or NaN");
                }
                Number::Float(float) => float.keys.unwrap_or_else(|| {
                    data_type = DataType::Float64;
                    let key = self.builder.apply(Operator::FloatToKey, float.node, float.node);
                    self.builder.wrapped(key, [i64::MIN.into(), i64::MAX.into()])
                }),
            };
            (
                Key { node: self.builder.raw(int), max: int.max, valid, digits: Digits::Integers { data_type, int } },
                int.scale < 0,
            )
        };
        let (rows, mirrored) = (rows.clone().and(key.valid), greatest == descending);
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

impl Builder {
    /// Appends a digit to each row's group number: the key's or, for NULL, one more than its greatest.
    fn group_by(&mut self, key: &Key) -> Translated<usize> {
        let radix = u128::from(key.max) + 1 + u128::from(key.valid != Predicate::TRUE);
        let groups = radix.saturating_mul(self.program.groups as u128);
        if groups > MAX_CELLS as u128 {
            return refuse("its keys have too many possible values for a dense table");
        }
        let null = self.constant(key.max + 1);
        let digit = self.choose(&key.valid, key.node, null, true);
        self.program.group = Some(self.program.group.map_or(digit, |group| {
            let shifted = self.affine(group, radix as u64, 0, true);
            self.node(Node::Apply(Operator::Add, shifted, digit), true)
        }));
        self.program.groups = groups as usize;
        Ok(radix as usize)
    }
}

impl Numbers<'_> {
    /// The program, if it is within the limits for about `rows` rows.
    pub fn finish(self, rows: usize) -> Translated<Arc<Aggregation>> {
        let program = self.builder.finish();
        if program.cells() > (4 * rows).clamp(SMALL_CELLS, MAX_CELLS) {
            return refuse("its keys have too many possible values for a dense table");
        }
        program.conditions.iter().try_for_each(check_nesting)?;
        Ok(Arc::new(program))
    }
}

enum Output {
    Plain(Measure),
    Average {
        measure: Measure,
        is_partial: bool,
    },
    /// Another program also groups by the argument, which has `radix` digits.
    Distinct {
        program: usize,
        radix: usize,
    },
}

/// A whole aggregation. The first slot of each program counts its rows.
pub(in crate::plan) struct Grouped {
    /// The first is the main one.
    pub programs: Vec<Arc<Aggregation>>,
    keys: Vec<(Key, usize)>,
    outputs: Vec<(Output, Arc<AggregateFunctionExpr>)>,
}

impl Grouped {
    /// `rows` is about how many rows the scan yields.
    pub fn new(scope: Scope, keys: &[Expression], calls: &[AggregateCall], rows: usize) -> Translated<Self> {
        let mut numbers = Numbers::new(scope);
        (numbers.builder.program.groups, numbers.rows) = (1, Some(rows));
        let keys = keys
            .iter()
            .map(|expr| numbers.key(expr).and_then(|key| Ok((key.clone(), numbers.builder.group_by(&key)?))));
        let keys = keys.collect::<Translated<Vec<_>>>()?;
        let with_keys = numbers.clone();
        numbers.builder.slot(Fold::Count, &Predicate::TRUE);

        let (mut programs, mut outputs) = (Vec::new(), Vec::new());
        for &AggregateCall { ref stock, ref arguments, ref filter, is_partial } in calls {
            let filter = filter.as_ref().map_or(Ok(Predicate::TRUE), |filter| translate_filter(scope, filter))?;
            let output = match (Function::of(stock.fun())?, &arguments[..], stock.is_distinct()) {
                (Function::Count, _, false) => {
                    let valid =
                        arguments.iter().map(|argument| numbers.validity(argument)).collect::<Translated<Vec<_>>>()?;
                    Output::Plain(Measure {
                        count: numbers.builder.slot(Fold::Count, &filter.and(Predicate::all(valid))),
                        reading: Reading::Count,
                    })
                }
                (Function::Count, [argument], true) if !is_partial => {
                    let mut numbers = with_keys.clone();
                    let key = numbers.key(argument)?;
                    let radix = numbers.builder.group_by(&key)?;
                    numbers.builder.slot(Fold::Count, &filter.and(key.valid));
                    programs.push(numbers.finish(rows)?);
                    Output::Distinct { program: programs.len(), radix }
                }
                (function @ (Function::Min | Function::Max), [argument], _) => {
                    Output::Plain(numbers.extreme(argument, function == Function::Max, &filter, !keys.is_empty())?)
                }
                (function, [argument], false) => {
                    let value = numbers.value(argument)?;
                    // Sums are kept modulo 2^128, which is stock's own result for narrower types only.
                    let is_wide =
                        stock.state_fields()?.iter().any(|field| matches!(field.data_type(), DataType::Decimal256(..)));
                    if matches!(value.number, Number::Int(int) if is_wide && int.bounds().iter().any(|bound| bound.checked_mul(scope.snapshot.rows as i128).is_none()))
                    {
                        return refuse("a sum may exceed 128 bits");
                    }
                    let measure = numbers.sum(value, &filter);
                    if function == Function::Sum {
                        Output::Plain(measure)
                    } else {
                        Output::Average { measure, is_partial }
                    }
                }
                _ => return refuse(format!("{} is not computed on codes", stock.name())),
            };
            outputs.push((output, Arc::clone(stock)));
        }
        programs.insert(0, numbers.finish(rows)?);
        Ok(Self { programs, keys, outputs })
    }

    /// Those of `candidates` that have rows. Without keys, the one group is there regardless.
    pub fn groups(&self, totals: &[Totals], candidates: Range<usize>) -> Vec<usize> {
        let (mut groups, mut count) = (vec![0; candidates.len()], 0);
        // A branch here would often be mispredicted.
        for group in candidates {
            groups[count] = group;
            count += usize::from(self.keys.is_empty() | (totals[0].get(group, 0) > 0));
        }
        groups.truncate(count);
        groups
    }

    /// The keys and then the aggregates of `groups`, from the totals of each program.
    pub fn columns(&self, snapshot: &Snapshot, totals: &[Totals], groups: &[usize]) -> Result<Vec<ArrayRef>> {
        let (mut columns, mut stride) = (Vec::new(), self.programs[0].groups);
        for (key, radix) in &self.keys {
            stride /= radix;
            // Dividing 32-bit numbers is several times faster.
            let digits: Vec<_> = groups
                .iter()
                .map(|&group| {
                    Some(u64::from(group as u32 / stride as u32 % *radix as u32)).filter(|&digit| digit <= key.max)
                })
                .collect();
            columns.push(key.digits.values(snapshot, &digits)?);
        }
        for (output, stock) in &self.outputs {
            columns.push(match output {
                Output::Plain(measure) => measure.values(snapshot, &totals[0], groups, stock.field().data_type())?,
                Output::Average { measure, is_partial } => {
                    let counts = groups
                        .iter()
                        .map(|&group| Some(totals[0].get(group, measure.count) as u64).filter(|&count| count > 0))
                        .collect::<UInt64Array>();
                    let sums = measure.values(snapshot, &totals[0], groups, stock.state_fields()?[1].data_type())?;
                    if *is_partial {
                        columns.extend([Arc::new(counts), sums]);
                        continue;
                    }
                    // Stock divides, so that scale, rounding and overflow are its own.
                    let mut averages = stock.create_groups_accumulator()?;
                    averages.merge_batch(
                        &[Arc::new(counts), sums],
                        &(0..groups.len()).collect::<Vec<_>>(),
                        groups.len(),
                    )?;
                    averages.evaluate(EmitTo::All)?
                }
                Output::Distinct { program, radix } => {
                    let distinct = |group: &usize| {
                        (0..*radix).filter(|digit| totals[*program].get(group * radix + digit, 0) > 0).count() as i64
                    };
                    Arc::new(Int64Array::from_iter_values(groups.iter().map(distinct)))
                }
            });
        }
        Ok(columns)
    }
}
