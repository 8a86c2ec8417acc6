//! Aggregates a table before one of stock's joins, which then has a row for each group to match.
//!
//! ```text
//! table -> join -> partial aggregate     becomes     BwdAggregateExec, by the join's keys too -> join
//! ```
//!
//! The join repeats or drops a group's state just as it would the group's rows, and the final aggregate merges them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, FieldRef, Schema};
use datafusion::common::{JoinSide, JoinType, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;

use crate::plan::aggregate::{BwdAggregateExec, Grouping};
use crate::plan::explain::sql;
use crate::plan::input::{Input, inlined, table_column};
use crate::plan::operator::{Plan, statistics};
use crate::plan::translate::{Expression, position_or_push, refuse, substitute};

/// A group costs about as much as this many rows in a join.
const ROWS_PER_GROUP: usize = 8;

/// A partial aggregate of a join's rows.
struct Joined<'a> {
    partial: &'a AggregateExec,
    join: &'a HashJoinExec,
    /// The aggregate's input, over the columns of both sides.
    columns: Vec<Expression>,
}

/// Stands for `plan`, if that is a partial aggregate of one side's columns, and that side a scan with far fewer groups than rows.
pub(in crate::plan) fn aggregate_before_join(plan: &Plan) -> Option<Plan> {
    let partial = plan.downcast_ref::<AggregateExec>().filter(|partial| {
        *partial.mode() == AggregateMode::Partial
            && partial.limit_options().is_none()
            && !partial.group_expr().has_grouping_set()
    })?;
    let (join, columns) = join_beneath(partial.input())?;
    let joined = Joined { partial, join, columns };
    match join.join_type {
        _ if join.filter.is_some() || join.fetch().is_some() => None,
        JoinType::Inner => joined.aggregating(JoinSide::Right).or_else(|| joined.aggregating(JoinSide::Left)),
        JoinType::Left => joined.aggregating(JoinSide::Left),
        JoinType::Right => joined.aggregating(JoinSide::Right),
        _ => None,
    }
}

/// Also gives the columns of `plan`, over those of the join's sides.
fn join_beneath(plan: &Plan) -> Option<(&HashJoinExec, Vec<Expression>)> {
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        let source = |column: usize| join.projection.as_ref().map_or(column, |projection| projection[column]);
        let columns = (0..plan.schema().fields().len()).map(|column| table_column(join.join_schema(), source(column)));
        return Some((join, columns.collect()));
    }
    let projection = plan.downcast_ref::<ProjectionExec>()?;
    let (join, inner) = join_beneath(projection.input())?;
    Some((join, inlined(projection, &inner)?))
}

impl Joined<'_> {
    /// An expression of the aggregate, if it reads only `side`, once the columns of that start at `first`.
    fn on_side(&self, expr: &Expression, side: JoinSide, first: usize) -> Option<Expression> {
        let (fields, seam) = (self.join.join_schema().fields(), self.join.left.schema().fields().len());
        let own = if side == JoinSide::Left { 0..seam } else { seam..fields.len() };
        let expr = substitute(expr, |column| Arc::clone(&self.columns[column])).ok()?;
        if is_volatile(&expr) || collect_columns(&expr).iter().any(|column| !own.contains(&column.index())) {
            return None;
        }
        substitute(&expr, |column| Arc::new(Column::new(fields[column].name(), first + column - own.start))).ok()
    }

    /// The same states, from a join with the groups of `side`.
    fn aggregating(&self, side: JoinSide) -> Option<Plan> {
        let (Self { partial, join, .. }, is_left) = (self, side == JoinSide::Left);
        let (stock_keys, schema) = (partial.group_expr().expr(), partial.schema());
        let mut keys =
            Vec::from_iter(join.on.iter().map(|(left, right)| Arc::clone(if is_left { left } else { right })));
        let place = |(key, _): &(Expression, _)| {
            let own = self.on_side(key, side, 0).filter(|key| !collect_columns(key).is_empty())?;
            Some(position_or_push(&mut keys, own))
        };
        let places: Vec<_> = stock_keys.iter().map(place).collect();
        let states = &schema.fields()[stock_keys.len()..];
        let width = keys.len() + states.len();
        let (own_first, other_first) = if is_left { (0, width) } else { (join.left.schema().fields().len(), 0) };
        let groups = self.groups(side, &keys, states)?;

        let rejoined = self.rejoined(side, groups).ok()?;
        let own_column = |column: usize| Some(table_column(&rejoined.schema(), own_first + column));
        let output_keys = stock_keys
            .iter()
            .zip(places)
            .map(|((key, _), place)| place.map_or_else(|| self.on_side(key, side.negate(), other_first), own_column));
        let columns: Vec<_> = output_keys.chain((keys.len()..width).map(own_column)).collect::<Option<_>>()?;
        let names = schema.fields().iter().map(|field| field.name().clone());
        Some(Arc::new(ProjectionExec::try_new(columns.into_iter().zip(names), rejoined).ok()?))
    }

    /// The aggregates' `states` for the rows of `side`, by `keys` over its columns.
    fn groups(&self, side: JoinSide, keys: &[Expression], states: &[FieldRef]) -> Option<Plan> {
        let rows = if side == JoinSide::Left { &self.join.left } else { &self.join.right };
        let input = Input::of(rows).filter(|input| input.scan.filter.leftovers.is_empty())?;
        let field = |key: &Expression| Some(Arc::new(Field::new(sql(key), key.data_type(&rows.schema()).ok()?, true)));
        let fields: Vec<_> = keys.iter().map(field).collect::<Option<_>>()?;
        // A join tells -0.0 from +0.0.
        if fields[..self.join.on.len()].iter().any(|field| field.data_type().is_floating()) {
            return None;
        }
        let keys = keys.iter().map(|key| input.resolve(key)).collect::<Result<_>>().ok()?;
        let resolve = |expr: &Expression| match self.on_side(expr, side, 0) {
            Some(own) => Ok(input.resolve(&own)?),
            None => refuse("it reads the other side"),
        };
        let grouping = Grouping::new(keys, self.partial, true, resolve).ok()?;
        let schema = Arc::new(Schema::new([&fields[..], states].concat()));
        let groups: Plan = Arc::new(BwdAggregateExec::of_scan(input.scan, grouping, schema).ok()?);
        let count = |plan: &Plan| statistics(plan)?.num_rows.get_value().copied();
        let least_rows = count(&groups)?.saturating_mul(ROWS_PER_GROUP);
        (least_rows <= input.scan.filter.estimate() && least_rows <= count(self.partial.input())?).then_some(groups)
    }

    /// The join, with `groups` for `side`. Their first columns are its keys.
    fn rejoined(&self, side: JoinSide, groups: Plan) -> Result<Plan> {
        let (join, schema) = (self.join, groups.schema());
        let (mut on, [mut left, mut right]) = (join.on.clone(), [&join.left, &join.right].map(Arc::clone));
        for (column, (left, right)) in on.iter_mut().enumerate() {
            *if side == JoinSide::Left { left } else { right } = table_column(&schema, column);
        }
        *if side == JoinSide::Left { &mut left } else { &mut right } = groups;
        let builder = HashJoinExecBuilder::new(left, right, on, join.join_type);
        builder.with_partition_mode(join.mode).with_null_equality(join.null_equality).build_exec()
    }
}
