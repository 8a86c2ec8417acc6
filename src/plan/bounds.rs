//! `bwd_bounds()`: what approximations alone say about a query's aggregates.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::execution::SessionState;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan};
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_plan::empty::EmptyExec;

use super::filter::Filter;
use super::input::Input;
use super::translate::{Bounding, Bounds, Expression, Function, Scope, Translated, refuse, translate_filter};
use crate::column::low_bits;
use crate::program::Predicate;
use crate::table::Selection;

const SHAPE: &str =
    "bwd_bounds takes one SELECT of aggregates over one table that this process has decomposed, without GROUP BY";

pub(crate) fn bounds_schema() -> SchemaRef {
    Arc::new(Schema::new(
        ["aggregate", "lower", "upper", "note"].map(|name| Field::new(name, DataType::Utf8, true)).to_vec(),
    ))
}

pub(crate) async fn bounds(state: &SessionState, sql: &str) -> Result<RecordBatch> {
    let plan = state.create_logical_plan(sql).await?;
    if SQLOptions::new()
        .with_allow_ddl(false)
        .with_allow_dml(false)
        .with_allow_statements(false)
        .verify_plan(&plan)
        .is_err()
    {
        return plan_err!("bwd_bounds accepts queries only");
    }
    let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
    let LogicalPlan::Projection(projection) = &plan else { return plan_err!("{SHAPE}") };
    let aggregate = match &*projection.input {
        LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => aggregate,
        _ => return plan_err!("{SHAPE}"),
    };
    let rows = state.create_physical_plan(&aggregate.input).await?;
    let input = Input::of(&rows);
    if input.is_none() && !rows.is::<EmptyExec>() {
        return plan_err!("{SHAPE}");
    }

    let mut columns: [Vec<Option<String>>; 4] = Default::default();
    for (expr, field) in projection.expr.iter().zip(projection.schema.fields()) {
        let call = expr
            .clone()
            .unalias_nested()
            .data
            .try_as_col()
            .and_then(|column| aggregate.schema.maybe_index_of_column(column));
        let (ends, note) = match call.map(|index| Call::new(state, aggregate, index)) {
            None => (None, Some("no bound exists: it is an expression, not an aggregate".into())),
            Some(call) => match call?.bounds(input.as_ref(), field.data_type()).await? {
                Ok((ends, note)) => (ends, note.map(String::from)),
                Err(why) => (None, Some(format!("no bound exists: {why}"))),
            },
        };
        let text = |end: usize| {
            ends.as_ref()
                .map(|ends| {
                    Ok::<_, datafusion::error::DataFusionError>(array_value_to_string(&ends[end].to_array()?, 0)?)
                })
                .transpose()
        };
        columns
            .iter_mut()
            .zip([Some(field.name().clone()), text(0)?, text(1)?, note])
            .for_each(|(column, value)| column.push(value));
    }
    Ok(RecordBatch::try_new(bounds_schema(), columns.map(|column| Arc::new(StringArray::from(column)) as _).to_vec())?)
}

/// One aggregate, over the columns of its input.
struct Call {
    function: Translated<Function>,
    argument: Option<Expression>,
    filter: Option<Expression>,
}

impl Call {
    fn new(state: &SessionState, aggregate: &Aggregate, index: usize) -> Result<Self> {
        let Expr::AggregateFunction(call) = aggregate.aggr_expr[index].clone().unalias_nested().data else {
            return plan_err!("{SHAPE}");
        };
        let schema = aggregate.input.schema();
        let simplifier = ExprSimplifier::new(
            SimplifyContext::builder()
                .with_schema(Arc::clone(schema))
                .with_config_options(Arc::clone(state.config_options()))
                .build(),
        );
        let physical = |expr: &Expr| state.create_physical_expr(simplifier.simplify(expr.clone())?, schema);
        Ok(Self {
            function: if call.params.distinct || call.params.args.len() != 1 {
                refuse("it takes distinct values, or several")
            } else {
                Function::of(&call.func)
            },
            argument: call.params.args.first().map(physical).transpose()?,
            filter: call.params.filter.as_deref().map(physical).transpose()?,
        })
    }

    /// `input` is `None` where the optimizer has found that no row can match.
    async fn bounds(&self, input: Option<&Input<'_>>, data_type: &DataType) -> Result<Translated<Bounds>> {
        let (function, input, argument) = match (&self.function, input, &self.argument) {
            (Err(refusal), ..) => return Ok(Err(refusal.clone())),
            (Ok(function), Some(input), Some(argument)) => (*function, input, input.resolve(argument)?),
            (Ok(Function::Count), ..) => return Ok(Ok((Some([0i64, 0].map(ScalarValue::from)), None))),
            _ => return Ok(Ok((None, Some("the result is NULL")))),
        };
        let Filter { execution, predicate, leftovers, .. } = &*input.scan.filter;
        let (snapshot, scope) = (&execution.snapshot, Scope::of(&execution.snapshot));
        input.scan.filter.begin()?;
        let approximations = execution.table.approximations(snapshot);
        let slack = |column: usize| {
            let slack = |segment: usize| {
                low_bits(approximations[segment][column].residual_bits())
                    .saturating_mul(snapshot.facts(segment)[column].ranks.step)
            };
            (0..approximations.len()).map(slack).max().unwrap_or(0)
        };
        let bounding = match Bounding::new(
            scope,
            function,
            &argument,
            data_type,
            &(0..snapshot.columns.len()).map(slack).collect::<Vec<_>>(),
        ) {
            Ok(bounding) => bounding,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let filter = self
            .filter
            .as_ref()
            .map(|filter| input.resolve(filter))
            .transpose()?
            .map_or(Ok(Predicate::TRUE), |filter| translate_filter(scope, &filter));
        // A filter that is left to stock leaves every row undecided.
        let sure = Predicate::all([
            predicate.clone(),
            Predicate::constant(leftovers.is_empty()),
            filter.clone().unwrap_or(!Predicate::TRUE),
        ]);
        let maybe = predicate.clone().and(filter.unwrap_or(Predicate::TRUE));
        let mut totals = Vec::new();
        for (predicate, widen) in [(sure, false), (maybe, true)] {
            let selection = Selection::rounded(snapshot, &predicate, &approximations, widen);
            totals.push(
                execution.aggregate(&selection, snapshot.rows, &bounding.program, Arc::clone(&approximations)).await?,
            );
        }
        bounding.bounds(snapshot, &totals[0], &totals[1]).map(Ok)
    }
}
