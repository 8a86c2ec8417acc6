//! GROUP BY and its aggregates: the programs that compute them, and the way from totals to values.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt64Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::functions_aggregate::covariance::{CovariancePopulation, CovarianceSample};
use datafusion::functions_aggregate::variance::{VariancePopulation, VarianceSample};
use datafusion::functions_aggregate::{
    approx_distinct, average, bool_and_or, correlation, count, median, min_max, percentile_cont, regr, stddev, sum,
};
use datafusion::logical_expr::{AggregateUDF, EmitTo};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::arithmetic::{Builder, position_or_push};
use super::histogram::Histogram;
use super::keys::Key;
use super::measures::{Measure, Reading};
use super::moments::{Centres, FloatMoments, Moments, Statistic};
use super::numbers::{Number, Numbers};
use super::{Expression, Scope, Translated, check_nesting, refuse, translate_filter};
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
    /// `bool_and` and `bool_or`.
    All,
    Any,
    Moments(Statistic),
    Median,
    Percentile,
    ApproxDistinct,
}

impl Function {
    /// By type, since a user may register another function under the same name.
    pub fn of(function: &AggregateUDF) -> Translated<Self> {
        let moments = |statistic| Ok(Self::Moments(statistic));
        match function.inner() {
            inner if inner.is::<count::Count>() => Ok(Self::Count),
            inner if inner.is::<sum::Sum>() => Ok(Self::Sum),
            inner if inner.is::<average::Avg>() => Ok(Self::Avg),
            inner if inner.is::<min_max::Min>() => Ok(Self::Min),
            inner if inner.is::<min_max::Max>() => Ok(Self::Max),
            inner if inner.is::<bool_and_or::BoolAnd>() => Ok(Self::All),
            inner if inner.is::<bool_and_or::BoolOr>() => Ok(Self::Any),
            inner if inner.is::<VarianceSample>() || inner.is::<VariancePopulation>() => moments(Statistic::Variance),
            inner if inner.is::<stddev::Stddev>() || inner.is::<stddev::StddevPop>() => moments(Statistic::Variance),
            inner if inner.is::<CovarianceSample>() || inner.is::<CovariancePopulation>() => {
                moments(Statistic::Covariance)
            }
            inner if inner.is::<correlation::Correlation>() => moments(Statistic::Correlation),
            inner if inner.is::<regr::Regr>() => moments(Statistic::Regression),
            inner if inner.is::<median::Median>() => Ok(Self::Median),
            inner if inner.is::<percentile_cont::PercentileCont>() => Ok(Self::Percentile),
            inner if inner.is::<approx_distinct::ApproxDistinct>() => Ok(Self::ApproxDistinct),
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
    /// Whether stock's aggregate has keys, which decides its accumulator and so its state.
    pub is_grouped: bool,
}

impl AggregateCall {
    /// What it yields for groups with this state. Stock finishes them, so that scale, rounding and overflow are its own.
    fn columns(&self, state: Vec<ArrayRef>) -> Result<Vec<ArrayRef>> {
        if self.is_partial {
            return Ok(state);
        }
        let (stock, groups) = (Arc::clone(&self.stock), Vec::from_iter(0..state[0].len()));
        let mut accumulator = match self.is_grouped && stock.groups_accumulator_supported() {
            true => stock.create_groups_accumulator()?,
            false => Box::new(GroupsAccumulatorAdapter::new(move || stock.create_accumulator())),
        };
        accumulator.merge_batch(&state, &groups, groups.len())?;
        Ok(vec![accumulator.evaluate(EmitTo::All)?])
    }
}

impl Builder {
    /// Appends a digit to each row's group number: the key's or, for NULL, one more than its greatest.
    pub fn group_by(&mut self, key: &Key) -> Translated<usize> {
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
    Average(Measure),
    Moments(Moments),
    /// It reads the totals of the program with this number.
    Histogram(Histogram, usize),
}

/// A whole aggregation. The first slot of each program counts its rows.
pub(in crate::plan) struct Grouped {
    /// The first is the main one.
    pub programs: Vec<Arc<Aggregation>>,
    keys: Vec<(Key, usize)>,
    outputs: Vec<(Output, AggregateCall)>,
    floats: FloatMoments,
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

        let (mut programs, mut outputs, mut floats) = (Vec::new(), Vec::new(), FloatMoments::default());
        for call @ AggregateCall { stock, arguments, filter, .. } in calls {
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
                (function @ (Function::Min | Function::Max), [argument], _) => {
                    Output::Plain(numbers.extreme(argument, function == Function::Max, &filter, !keys.is_empty())?)
                }
                (function @ (Function::All | Function::Any), [argument], _) => {
                    Output::Plain(numbers.truth(argument, function == Function::Any, &filter)?)
                }
                (Function::Moments(statistic), _, false) => {
                    let values = arguments.iter().map(|argument| numbers.value(argument)).collect::<Translated<_>>()?;
                    Output::Moments(numbers.builder.moments((statistic, call), values, filter, &mut floats)?)
                }
                (function @ (Function::Sum | Function::Avg), [argument], false) => {
                    let value = numbers.value(argument)?;
                    // Sums are kept modulo 2^128, which is stock's own result for narrower types only.
                    let is_wide =
                        stock.state_fields()?.iter().any(|field| matches!(field.data_type(), DataType::Decimal256(..)));
                    if matches!(value.number, Number::Int(int) if is_wide && int.bounds().iter().any(|bound| bound.checked_mul(scope.snapshot.rows as i128).is_none()))
                    {
                        return refuse("a sum may exceed 128 bits");
                    }
                    let measure = numbers.sum(value, &filter);
                    if function == Function::Sum { Output::Plain(measure) } else { Output::Average(measure) }
                }
                (function, ..) => {
                    let (histogram, program) = Histogram::new(with_keys.clone(), (function, call), filter, rows)?;
                    Output::Histogram(histogram, 1 + position_or_push(&mut programs, program))
                }
            };
            outputs.push((output, call.clone()));
        }
        floats.add_slots(&mut numbers.builder);
        programs.insert(0, numbers.finish(rows)?);
        Ok(Self { programs, keys, outputs, floats })
    }

    /// Whether it has variances of floats, which may need [`Centres`].
    pub fn may_need_centres(&self) -> bool {
        !self.floats.is_empty()
    }

    /// Better centres, if the main program's `totals` with these ask for them.
    pub fn recentre(&self, centres: &Centres, totals: &Totals) -> Option<Centres> {
        self.floats.recentre(centres, totals, self.programs[0].groups)
    }

    /// The main program, with these centres.
    pub fn centred(&self, centres: &Centres) -> Arc<Aggregation> {
        Arc::new(self.floats.centred(&self.programs[0], centres))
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
    pub fn columns(
        &self,
        snapshot: &Snapshot,
        (totals, centres): (&[Totals], &Centres),
        groups: &[usize],
    ) -> Result<Vec<ArrayRef>> {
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
        for (output, call @ AggregateCall { stock, .. }) in &self.outputs {
            let main = &totals[0];
            match output {
                Output::Plain(measure) => {
                    columns.push(measure.values(snapshot, main, groups, stock.field().data_type())?)
                }
                Output::Average(measure) => {
                    let counts = groups
                        .iter()
                        .map(|&group| Some(main.get(group, measure.count) as u64).filter(|&count| count > 0))
                        .collect::<UInt64Array>();
                    let sums = measure.values(snapshot, main, groups, stock.state_fields()?[1].data_type())?;
                    columns.extend(call.columns(vec![Arc::new(counts), sums])?);
                }
                Output::Moments(moments) => {
                    columns.extend(call.columns(self.floats.state((call, moments), (main, centres), groups))?);
                }
                Output::Histogram(histogram, program) => {
                    columns.push(histogram.values(stock, (snapshot, &totals[*program]), groups)?);
                }
            }
        }
        Ok(columns)
    }
}
