//! Decides which side of a hash join is scanned, and which is looked up.

use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType, NullEquality, Statistics};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::HashJoinExec;

use crate::column::Layout;
use crate::plan::input::Input;
use crate::plan::operator::{Plan, statistics};
use crate::plan::translate::{Expression, substitute};

/// A dimension is read whole, so it may have only this many rows for each that the scan yields.
const ROWS_PER_SCANNED_ROW: usize = 4;
/// Up to this many rows, it costs little whatever the scan yields.
pub(super) const SMALL_ROWS: usize = 1 << 16;
const MIN_ROW_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Inner,
    Semi,
    Anti,
    /// An anti join in which NULL may equal anything.
    NotIn,
}

/// The side of a join that is looked up.
#[derive(Clone)]
pub(in crate::plan) struct Dimension {
    pub(super) plan: Plan,
    pub(super) statistics: Arc<Statistics>,
    pub(super) kind: Kind,
    /// Over the columns that come before this dimension's.
    pub(super) key: Expression,
    /// Over the columns of `plan`.
    pub(super) own_key: Expression,
    /// Where its columns start among all. Only an inner join has any.
    pub(super) first_column: usize,
}

/// A generous guess at the rows that a plan's leaves yield, where files have no statistics.
fn rows_read(plan: &Plan) -> Option<usize> {
    if !plan.children().is_empty() {
        return plan.children().into_iter().map(rows_read).sum();
    }
    statistics(plan)?.num_rows.get_value().copied().or_else(|| {
        let files = plan.downcast_ref::<DataSourceExec>()?.data_source().downcast_ref::<FileScanConfig>()?;
        let bytes: u64 =
            files.file_groups.iter().flat_map(|group| group.iter()).map(|file| file.effective_size()).sum();
        Some(bytes as usize / MIN_ROW_BYTES)
    })
}

impl<'a> Input<'a> {
    /// The columns are the join's before its projection.
    pub(in crate::plan) fn of_join(join: &'a HashJoinExec) -> Option<Self> {
        use JoinType::*;
        let anti = if join.null_aware { Kind::NotIn } else { Kind::Anti };
        let (kind, sides): (_, &[JoinSide]) = match join.join_type {
            _ if join.null_equality != NullEquality::NullEqualsNothing => return None,
            Inner => (Kind::Inner, &[JoinSide::Left, JoinSide::Right]),
            _ if join.filter.is_some() || join.on.len() > 1 => return None,
            LeftSemi => (Kind::Semi, &[JoinSide::Left]),
            RightSemi => (Kind::Semi, &[JoinSide::Right]),
            LeftAnti => (anti, &[JoinSide::Left]),
            RightAnti => (anti, &[JoinSide::Right]),
            _ => return None,
        };
        let plan_of = |side| if side == JoinSide::Left { &join.left } else { &join.right };
        let inputs = sides.iter().filter_map(|&side| Some((Self::find(plan_of(side), true)?, side)));
        let (mut input, side) = inputs.max_by_key(|(input, _)| input.scan.filter.execution.snapshot.rows)?;
        let plan = plan_of(side.negate());

        let (statistics, scanned) = (statistics(plan)?, input.scan.filter.estimate());
        let is_small = match statistics.num_rows.get_value().copied().or_else(|| rows_read(plan)) {
            Some(rows) => rows <= SMALL_ROWS.max(scanned.saturating_mul(ROWS_PER_SCANNED_ROW)),
            // Stock would hold this side in memory too.
            None => side == JoinSide::Right,
        };
        if !is_small || plan.boundedness().is_unbounded() {
            return None;
        }

        let (schema, first_column) = (plan.schema(), input.fields.len());
        let mut pairs = Vec::new();
        for (left, right) in &join.on {
            let (key, own_key) = if side == JoinSide::Left { (left, right) } else { (right, left) };
            let layout = Layout::of(&own_key.data_type(&schema).ok()?)?;
            // A join and `=` differ on some floats.
            if matches!(layout, Layout::Float(_)) {
                return None;
            }
            pairs.push((input.resolve(key).ok()?, Arc::clone(own_key), layout.is_integer()));
        }
        // The key that is likeliest to be unique does the lookup, and the others are compared afterwards.
        let distinct = |own_key: &Expression| {
            let columns = collect_columns(own_key).into_iter();
            columns.filter_map(|column| statistics.column_statistics[column.index()].distinct_count.get_value()).max()
        };
        let best = (0..pairs.len()).rev().max_by_key(|&index| (pairs[index].2, distinct(&pairs[index].1)))?;
        let (key, own_key, _) = pairs.remove(best);
        let dimension = Dimension { plan: Arc::clone(plan), statistics, kind, key, own_key, first_column };

        if kind == Kind::Inner {
            let own_column = |column: usize| match dimension.own_key.downcast_ref::<Column>() {
                // The scanned table has the same value, and needs no lookup for it.
                Some(own_key) if own_key.index() == column => Arc::clone(&dimension.key),
                _ => Arc::new(Column::new(schema.field(column).name(), first_column + column)),
            };
            for (key, own_key, _) in pairs {
                input.filters.push(Arc::new(BinaryExpr::new(
                    key,
                    Operator::Eq,
                    substitute(&own_key, own_column).ok()?,
                )));
            }
            if let Some(filter) = &join.filter {
                let column = |column: usize| match &filter.column_indices()[column] {
                    found if found.side == side => Arc::clone(&input.columns[found.index]),
                    found => own_column(found.index),
                };
                input.filters.push(substitute(filter.expression(), column).ok()?);
            }
            let at = if side == JoinSide::Left { input.columns.len() } else { 0 };
            input.columns.splice(at..at, (0..schema.fields().len()).map(own_column));
            input.fields.extend(schema.fields().iter().cloned());
        }
        input.dimensions.push(dimension);
        Some(input)
    }
}
