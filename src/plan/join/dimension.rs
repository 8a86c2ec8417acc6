//! Decides which side of a hash join is scanned, and which is looked up.

use std::cell::LazyCell;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::{JoinSide, JoinType, NullEquality, Statistics};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::HashJoinExec;

use super::star::Star;
use crate::column::Layout;
use crate::plan::explain::sql;
use crate::plan::filter::Filter;
use crate::plan::input::Input;
use crate::plan::operator::{Plan, statistics};
use crate::plan::translate::{Expression, Scope, column_of, substitute};

/// A dimension is read whole, so it may have only this many rows for each that the scan yields.
const ROWS_PER_SCANNED_ROW: usize = 4;
/// The same for a decomposed one, which is indexed on its codes.
const CODED_ROWS_PER_SCANNED_ROW: usize = 64;
/// Up to this many rows, it costs little whatever the scan yields.
pub(super) const SMALL_ROWS: usize = 1 << 16;
/// Numbering a string takes one thread as long as stock's joins, on all threads, take over this many rows.
const SCANNED_ROWS_PER_STRING: usize = 64;
const FEW_STRINGS: usize = 1 << 10;
const MIN_ROW_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Inner,
    /// It keeps the rows that have no match too.
    Outer,
    Semi,
    Anti,
    /// An anti join in which NULL may equal anything.
    NotIn,
}

impl Kind {
    /// Such a join is a lookup only where the dimension's keys are unique.
    pub fn yields_columns(self) -> bool {
        matches!(self, Self::Inner | Self::Outer)
    }
}

#[derive(Clone)]
pub(super) enum Source {
    /// Rows of a decomposed table. The dimension's columns are that table's.
    Table(Arc<Filter>),
    /// Rows that the query makes, and then decomposes. The dimension's columns are the plan's, and then `key`.
    Plan { plan: Plan, statistics: Arc<Statistics>, key: Expression },
}

/// The side of a join that is looked up. It hangs from the table or dimension that `key` belongs to.
#[derive(Clone)]
pub(in crate::plan) struct Dimension {
    pub(super) source: Source,
    pub(super) kind: Kind,
    /// Whether this join or one that it hangs from is an outer one.
    pub(super) is_optional: bool,
    /// Where its columns lie among all. The expressions here are over all.
    pub(super) columns: Range<usize>,
    /// Over a column that comes before this dimension's.
    pub(super) key: Expression,
    pub(super) own_key: Expression,
    /// What its rows must meet, once they are joined with the dimensions that hang from it.
    pub(super) filters: Vec<Expression>,
    pub(super) guessed_rows: usize,
    /// By its statistics, which count only for a large one.
    pub(super) seems_to_repeat_keys: bool,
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

/// How many of a dimension's strings it pays to number or to find in a dictionary, for a join with `scanned`.
pub(super) fn affordable_strings(scanned: &Filter) -> usize {
    (scanned.estimate() / SCANNED_ROWS_PER_STRING).clamp(FEW_STRINGS, SMALL_ROWS)
}

pub(super) fn is_text(field: &Field) -> bool {
    Layout::of(field.data_type()) == Some(Layout::Text)
}

/// `expr` once `by` more columns come before its own.
fn shifted(expr: &Expression, by: usize, fields: &[Arc<Field>]) -> Option<Expression> {
    substitute(expr, |column| Arc::new(Column::new(fields[column + by].name(), column + by))).ok()
}

impl<'a> Input<'a> {
    /// The columns are the join's before its projection.
    pub(in crate::plan) fn of_join(join: &'a HashJoinExec) -> Option<Self> {
        use JoinType::*;
        let anti = if join.null_aware { Kind::NotIn } else { Kind::Anti };
        let (kind, side) = match join.join_type {
            _ if join.null_equality != NullEquality::NullEqualsNothing => return None,
            Inner => (Kind::Inner, None),
            _ if join.filter.is_some() || join.on.len() > 1 => return None,
            Left => (Kind::Outer, Some(JoinSide::Left)),
            Right => (Kind::Outer, Some(JoinSide::Right)),
            LeftSemi => (Kind::Semi, Some(JoinSide::Left)),
            RightSemi => (Kind::Semi, Some(JoinSide::Right)),
            LeftAnti => (anti, Some(JoinSide::Left)),
            RightAnti => (anti, Some(JoinSide::Right)),
            _ => return None,
        };
        let [left, right] = [&join.left, &join.right].map(|plan| Self::find(plan, true));
        let (left_key, right_key) = join.on.first()?;
        let claim = |input: &Option<Self>, key| input.as_ref().map(|input| input.claim_to_be_scanned(key));
        let is_left = || claim(&left, left_key) > claim(&right, right_key);
        let side = side.unwrap_or_else(|| if is_left() { JoinSide::Left } else { JoinSide::Right });
        let (mut input, other, plan) =
            if side == JoinSide::Left { (left?, right, &join.right) } else { (right?, left, &join.left) };

        let (schema, mut pairs) = (plan.schema(), Vec::new());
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
        let statistics = LazyCell::new(|| statistics(plan));
        let distinct = |own_key: &Expression| {
            let (columns, statistics) = (collect_columns(own_key).into_iter(), (*statistics).as_ref()?);
            columns
                .filter_map(|column| statistics.column_statistics[column.index()].distinct_count.get_value().copied())
                .max()
        };
        let best = match pairs.len() {
            1 => 0,
            count => (0..count).rev().max_by_key(|&index| (pairs[index].2, distinct(&pairs[index].1)))?,
        };
        let (key, own_key, _) = pairs.remove(best);
        // It would drop rows of the dimension that it hangs from, where it must drop the scanned ones.
        if kind != Kind::Outer && input.is_optional(&key) {
            return None;
        }
        let first = input.dimensions.len();
        let mut columns = match other.filter(|other| other.can_be_indexed_by(&own_key)) {
            Some(other) => input.add_table(other, kind, Arc::clone(&key), &own_key)?,
            None => {
                // Stock would hold its left side in memory too.
                let is_held = side == JoinSide::Right;
                input.add_plan(plan, statistics.clone()?, is_held, kind, Arc::clone(&key), &own_key)?
            }
        };
        match kind {
            // The scanned side has the same value, and needs no lookup for it.
            Kind::Inner => _ = column_of(&own_key).inspect(|&column| columns[column] = key),
            Kind::Outer => input.make_optional(first),
            _ => return Some(input),
        }
        let own_column = |column: usize| Arc::clone(&columns[column]);
        for (key, own_key, _) in pairs {
            input.filters.push(Arc::new(BinaryExpr::new(key, Operator::Eq, substitute(&own_key, own_column).ok()?)));
        }
        if let Some(filter) = &join.filter {
            let column = |column: usize| match &filter.column_indices()[column] {
                found if found.side == side => Arc::clone(&input.columns[found.index]),
                found => own_column(found.index),
            };
            input.filters.push(substitute(filter.expression(), column).ok()?);
        }
        let at = if side == JoinSide::Left { input.columns.len() } else { 0 };
        input.columns.splice(at..at, columns);
        Some(input)
    }

    /// Whether an outer join may make a column of `expr` NULL.
    fn is_optional(&self, expr: &Expression) -> bool {
        let (columns, mut optional) = (collect_columns(expr), self.dimensions.iter().filter(|side| side.is_optional));
        optional.any(|dimension| columns.iter().any(|column| dimension.columns.contains(&column.index())))
    }

    /// Lets the dimensions from this one on be NULL.
    fn make_optional(&mut self, first: usize) {
        for dimension in &mut self.dimensions[first..] {
            dimension.is_optional = true;
            for field in &mut self.fields[dimension.columns.clone()] {
                Arc::make_mut(field).set_nullable(true);
            }
        }
    }

    /// The larger table is scanned. Of a table and itself, the side is looked up whose key is most like a row number.
    fn claim_to_be_scanned(&self, key: &Expression) -> (usize, u64) {
        let snapshot = &self.scan.filter.execution.snapshot;
        let column = self.resolve(key).ok().and_then(|key| Scope::of(snapshot).coded_column(&key));
        let gaps = column
            .and_then(|column| snapshot.domain(column).max_code.saturating_add(1).checked_sub(snapshot.rows as u64));
        (snapshot.rows, gaps.unwrap_or(u64::MAX))
    }

    /// Whether all of this runs on codes, and `key` is one of the table's own columns.
    fn can_be_indexed_by(&self, key: &Expression) -> bool {
        let snapshot = &self.scan.filter.execution.snapshot;
        let has_codes = |column: usize| snapshot.columns.get(column).is_none_or(|own| own.domain.is_ok());
        let is_own_key = |key: Expression| {
            collect_columns(&key).iter().all(|column| column.index() < snapshot.columns.len())
                && Scope::of(snapshot).key_column(&key).is_ok()
        };
        self.scan.filter.is_all_on_codes()
            && self.columns.iter().all(|column| column_of(column).is_some_and(has_codes))
            && self.resolve(key).is_ok_and(is_own_key)
            && (self.dimensions.is_empty() || Star::can_join(self))
    }

    fn has_room_for(&self, kind: Kind, rows: usize, per_scanned_row: usize) -> bool {
        // Where an outer join keeps all of the smaller table, the other's keys mostly repeat.
        (kind != Kind::Outer || rows <= self.scan.filter.execution.snapshot.rows)
            && rows <= SMALL_ROWS.max(self.scan.filter.estimate().saturating_mul(per_scanned_row))
    }

    /// Adds `other` as a dimension, with its own hanging from it, and returns its columns.
    fn add_table(&mut self, other: Self, kind: Kind, key: Expression, own_key: &Expression) -> Option<Vec<Expression>> {
        let (filter, own_key, first) = (&other.scan.filter, other.resolve(own_key).ok()?, self.fields.len());
        let (snapshot, rows) = (&filter.execution.snapshot, filter.estimate());
        let (column, domain) = Scope::of(snapshot).key_column(&own_key).ok()?;
        let strings = if is_text(&other.fields[column]) { domain.max_code as usize + 1 } else { 0 };
        if !self.has_room_for(kind, rows, CODED_ROWS_PER_SCANNED_ROW) || strings > affordable_strings(&self.scan.filter)
        {
            return None;
        }
        self.fields.extend(other.fields);
        let shift = |expr: &Expression| shifted(expr, first, &self.fields);
        let shift_all = |exprs: &[Expression]| exprs.iter().map(shift).collect::<Option<Vec<_>>>();
        self.dimensions.push(Dimension {
            source: Source::Table(Arc::clone(filter)),
            kind,
            is_optional: false,
            columns: first..first + snapshot.columns.len(),
            key,
            own_key: shift(&own_key)?,
            filters: shift_all(&other.filters)?,
            guessed_rows: rows,
            seems_to_repeat_keys: rows > SMALL_ROWS && rows as u64 / 2 > domain.max_code,
        });
        for dimension in other.dimensions {
            self.dimensions.push(Dimension {
                columns: first + dimension.columns.start..first + dimension.columns.end,
                key: shift(&dimension.key)?,
                own_key: shift(&dimension.own_key)?,
                filters: shift_all(&dimension.filters)?,
                ..dimension
            });
        }
        shift_all(&other.columns)
    }

    /// Adds the rows of `plan` as a dimension, and returns its columns.
    fn add_plan(
        &mut self,
        plan: &Plan,
        statistics: Arc<Statistics>,
        is_held: bool,
        kind: Kind,
        key: Expression,
        own_key: &Expression,
    ) -> Option<Vec<Expression>> {
        let rows = statistics.num_rows.get_value().copied();
        let key_field = Field::new(sql(own_key), own_key.data_type(&plan.schema()).ok()?, true);
        let is_small = |rows: usize| {
            self.has_room_for(kind, rows, ROWS_PER_SCANNED_ROW)
                && (!is_text(&key_field) || rows <= affordable_strings(&self.scan.filter))
        };
        if !rows.or_else(|| rows_read(plan)).map_or(is_held, is_small) || plan.boundedness().is_unbounded() {
            return None;
        }
        let (schema, first, rows) = (plan.schema(), self.fields.len(), rows.unwrap_or(0));
        let distinct =
            column_of(own_key).and_then(|key| statistics.column_statistics[key].distinct_count.get_value().copied());
        self.fields.extend(schema.fields().iter().cloned());
        self.fields.push(Arc::new(key_field));
        let column = |column: usize| Arc::new(Column::new(self.fields[column].name(), column)) as Expression;
        let mut columns: Vec<_> = (first..self.fields.len()).map(column).collect();
        self.dimensions.push(Dimension {
            source: Source::Plan { plan: Arc::clone(plan), statistics, key: Arc::clone(own_key) },
            kind,
            is_optional: false,
            columns: first..self.fields.len(),
            key,
            own_key: columns.pop()?,
            filters: Vec::new(),
            guessed_rows: rows,
            seems_to_repeat_keys: distinct.is_some_and(|distinct| rows > SMALL_ROWS.max(2 * distinct)),
        });
        Some(columns)
    }
}
