//! Turns a table and its dimensions into one pass over that table.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use futures::future::{try_join, try_join_all};

use super::dimension::{Dimension, SMALL_ROWS, Source, affordable_strings, is_text};
use super::index::{Attempt, Failure, Index, Link, Side};
use super::sample::{distinct_strings, repeats_keys};
use crate::column::{Encoding, Layout, Places};
use crate::plan::aggregate::{BwdAggregateExec, Grouping};
use crate::plan::dynamic::DynamicFilters;
use crate::plan::explain::{Facts, sql};
use crate::plan::filter::Filter;
use crate::plan::input::Input;
use crate::plan::operator::Plan;
use crate::plan::scan::BwdScanExec;
use crate::plan::translate::{
    Expression, JoinedColumn, JoinedColumns, Lookup, MAX_RENUMBERED_RANKS, Scope, Translated, column_of,
    insert_lookups, refuse, translate_filter,
};
use crate::program::Predicate;
use crate::table::{Execution, Format, KeyColumn, Loader, Snapshot};

/// What becomes of the joined rows.
#[derive(Clone)]
pub(in crate::plan) enum Top {
    Aggregate(Grouping, DynamicFilters),
    /// Columns of the scanned table alone, as this scan yields them.
    Rows(BwdScanExec),
}

impl Top {
    /// `None` where a dimension's columns or an expression are among the input's.
    pub fn rows(input: &Input) -> Option<Self> {
        let own_columns = input.scan.filter.execution.snapshot.columns.len();
        let column = |expr: &Expression| column_of(expr).filter(|&at| at < own_columns);
        let projection = input.columns.iter().map(column).collect::<Option<_>>()?;
        input.scan.projected(projection).ok().map(Self::Rows)
    }

    pub(super) fn expressions(&self) -> Vec<&Expression> {
        let Self::Aggregate(Grouping { keys, calls }, _) = self else { return Vec::new() };
        keys.iter().chain(calls.iter().flat_map(|call| call.arguments.iter().chain(&call.filter))).collect()
    }
}

/// A scanned table and its dimensions.
#[derive(Clone)]
pub(super) struct Star {
    pub filter: Arc<Filter>,
    pub dimensions: Vec<Dimension>,
    /// The table's columns, and then each dimension's.
    schema: SchemaRef,
    filters: Vec<Expression>,
    /// The columns that anything reads.
    used: BTreeSet<usize>,
}

fn conjunction(scope: Scope, filters: &[Expression]) -> Translated<Predicate> {
    let parts = filters.iter().flat_map(split_conjunction).map(|filter| translate_filter(scope, filter));
    Ok(Predicate::all(parts.collect::<Translated<Vec<_>>>()?))
}

impl Star {
    /// `top` is what is computed of the joined rows.
    pub fn new<'a>(input: &'a Input, top: impl Iterator<Item = &'a Expression>) -> Self {
        let Input { scan, fields, dimensions, filters, .. } = input;
        let joining = dimensions
            .iter()
            .flat_map(|dimension| [&dimension.key, &dimension.own_key].into_iter().chain(&dimension.filters));
        Self {
            filter: Arc::clone(&scan.filter),
            dimensions: dimensions.clone(),
            schema: Arc::new(Schema::new(fields.clone())),
            filters: filters.clone(),
            used: top.chain(filters).chain(joining).flat_map(collect_columns).map(|column| column.index()).collect(),
        }
    }

    pub fn can_join(input: &Input) -> bool {
        Self::new(input, input.columns.iter()).check(None).is_ok()
    }

    /// Shows, from statistics, whether there is any hope of one pass.
    pub fn check(&self, top: Option<&Top>) -> Translated<()> {
        let snapshot = |dimension: &Dimension| match &dimension.source {
            Source::Table(filter) => Arc::clone(&filter.execution.snapshot),
            Source::Plan { .. } => Arc::new(Snapshot::new(self.format(dimension), Vec::new())),
        };
        let mut joined = self.columns(self.dimensions.iter().map(snapshot));
        for dimension in &self.dimensions {
            if dimension.kind.yields_columns() && (dimension.seems_to_repeat_keys || self.sees_repeats(dimension)) {
                return refuse(format!("the key {} is not unique", sql(&dimension.own_key)));
            }
            let columns = joined.columns[dimension.columns.clone()].iter_mut();
            columns.for_each(|column| *column = column.take().and_then(|column| dimension.guess(column)));
        }
        let scope = Scope::joined(&self.filter.execution.snapshot, &joined);
        for Dimension { key, own_key, filters, .. } in &self.dimensions {
            scope.key_column(key).and(scope.key_column(own_key)).and(conjunction(scope, filters))?;
        }
        conjunction(scope, &self.filters)?;
        if let Some(Top::Aggregate(grouping, _)) = top {
            grouping.translate(scope, self.filter.expected_rows())?;
        }
        Ok(())
    }

    /// Whether a sample shows a repeated key that no further join can drop, which spares trying and planning again.
    fn sees_repeats(&self, dimension: &Dimension) -> bool {
        let (scope, Source::Plan { plan, key, .. }) = (Scope::of(&self.filter.execution.snapshot), &dimension.source)
        else {
            return false;
        };
        let reads = |other: &Dimension, columns: Range<usize>| {
            collect_columns(&other.key).iter().any(|column| columns.contains(&column.index()))
        };
        reads(dimension, 0..scope.snapshot.columns.len())
            && !self.dimensions.iter().any(|other| reads(other, dimension.columns.clone()))
            && scope.key_column(&dimension.key).is_ok_and(|(column, domain)| {
                scope.codec(column).is_ok_and(|codec| repeats_keys(plan, key, (codec, domain)))
            })
    }

    /// Fails where the strings of a dimension's rows seem too many to number for this query.
    fn check_strings(&self, dimension: &Dimension, batches: &[RecordBatch]) -> Attempt<()> {
        let (rows, limit) = (batches.iter().map(RecordBatch::num_rows).sum(), affordable_strings(&self.filter));
        let Some(first) = batches.first().filter(|_| rows > limit && limit < SMALL_ROWS) else { return Ok(()) };
        for (column, array) in dimension.columns.clone().zip(first.columns()) {
            let field = self.schema.field(column);
            if self.used.contains(&column) && is_text(field) && distinct_strings(array, rows)? > limit {
                return Err(Failure(format!("{} has too many strings for so few scanned rows", field.name())));
            }
        }
        Ok(())
    }

    /// How to hold the rows of a dimension that the query makes.
    fn format(&self, dimension: &Dimension) -> Arc<Format> {
        let fields = self.schema.fields()[dimension.columns.clone()].iter();
        let schema = Schema::new(Vec::from_iter(fields.map(|field| field.as_ref().clone().with_nullable(true))));
        let loaded = dimension.columns.clone().map(|column| self.used.contains(&column)).collect();
        Format::new(Arc::new(schema), vec![false; dimension.columns.len()], loaded, None)
    }

    /// `snapshots` are each dimension's.
    fn columns(&self, snapshots: impl Iterator<Item = Arc<Snapshot>>) -> JoinedColumns {
        let mut columns = vec![None; self.schema.fields().len()];
        for (dimension, snapshot) in self.dimensions.iter().zip(snapshots) {
            for &index in self.used.range(dimension.columns.clone()) {
                let column = index - dimension.columns.start;
                let (snapshot, is_optional) = (Arc::clone(&snapshot), dimension.is_optional);
                let domain = snapshot.columns[column].domain.ok();
                columns[index] =
                    domain.map(|domain| JoinedColumn { snapshot, column, domain, ranks: None, is_optional });
            }
        }
        JoinedColumns { schema: Arc::clone(&self.schema), columns }
    }

    /// `batches` are the dimension's, if the query makes them.
    async fn open(
        &self,
        dimension: &Dimension,
        batches: &[RecordBatch],
        memory: &MemoryReservation,
    ) -> Attempt<Arc<Execution>> {
        let key = match &dimension.source {
            Source::Table(filter) => return Ok(filter.begin().map(|()| Arc::clone(&filter.execution))?),
            Source::Plan { key, .. } => key,
        };
        self.check_strings(dimension, batches)?;
        let format = self.format(dimension);
        let (mut loader, loaded) = (Loader::new(&format, 1), format.loaded_columns());
        for batch in batches {
            let keys = key.evaluate(batch)?.into_array(batch.num_rows())?;
            let columns = loaded.iter().map(|&column| Arc::clone(batch.columns().get(column).unwrap_or(&keys)));
            let named =
                columns.enumerate().map(|(index, array)| (format.schema.field(loaded[index]).name(), array, true));
            loader.push(RecordBatch::try_from_iter_with_nullable(named).map_err(DataFusionError::from)?, None).await?;
        }
        let snapshot = Snapshot::assemble(&format, loader.finish().await?).await?;
        memory.try_grow(snapshot.segments.iter().map(|segment| size_of_val(segment.data.storage.lines())).sum())?;
        Ok(Execution::on_host(snapshot, self.filter.execution.options.threads))
    }

    fn index<'a>(
        &self,
        scope: Scope,
        executions: Vec<Arc<Execution>>,
        memory: &'a MemoryReservation,
    ) -> Translated<Index<'a>> {
        let mut sides = vec![Side {
            execution: Arc::clone(&self.filter.execution),
            columns: 0..scope.snapshot.columns.len(),
            filter: conjunction(scope, &self.filters)?,
            local_filter: Predicate::TRUE,
        }];
        let mut links = Vec::new();
        for (dimension, execution) in self.dimensions.iter().zip(executions) {
            let ((key, target), (own_key, _)) =
                (scope.key_column(&dimension.key)?, scope.key_column(&dimension.own_key)?);
            let tested = sides.iter().find(|side| side.columns.contains(&key));
            let own_key = KeyColumn::new(
                Arc::clone(&execution),
                own_key - dimension.columns.start,
                (scope.codec(key)?, target),
                tested.map_or(0, |side| side.execution.snapshot.rows),
            )?;
            links.push(Link {
                kind: dimension.kind,
                key,
                has_key: scope.not_null(key),
                own_key,
                name: sql(&dimension.own_key),
            });
            let local_filter =
                if let Source::Table(filter) = &dimension.source { filter.predicate.clone() } else { Predicate::TRUE };
            let filter = conjunction(scope, &dimension.filters)?;
            sides.push(Side { execution, columns: dimension.columns.clone(), filter, local_filter });
        }
        Ok(Index::new(sides, links, memory))
    }

    /// The operator that makes `top` in one pass, and yields `schema`. `rows` are those of each dimension that the query makes.
    pub async fn fuse(
        &self,
        top: &Top,
        rows: &[&[RecordBatch]],
        schema: SchemaRef,
        memory: &MemoryReservation,
    ) -> Attempt<Plan> {
        let (snapshot, mut rows) = (&self.filter.execution.snapshot, rows.iter());
        let opening = self.dimensions.iter().map(|dimension| {
            let batches = dimension.plan().and_then(|_| rows.next());
            self.open(dimension, batches.copied().unwrap_or_default(), memory)
        });
        let executions = try_join_all(opening).await?;
        let mut joined = self.columns(executions.iter().map(|execution| Arc::clone(&execution.snapshot)));
        let index = self.index(Scope::joined(snapshot, &joined), executions, memory)?;
        let filter = self.filter.joined(index.joined_rows(0).await?)?;
        let (grouping, dynamic) = match top {
            Top::Rows(scan) => return Ok(Arc::new(scan.with_filter(filter))),
            Top::Aggregate(grouping, dynamic) => (grouping.clone(), dynamic.clone()),
        };

        // Group keys come first, since the values that occur decide the size of the table of totals.
        let mut lookups = BTreeMap::new();
        let plain_keys = grouping.keys.iter().filter_map(column_of);
        look_up(&index, plain_keys.collect(), true, &mut joined, &mut lookups).await?;
        // A table of totals also spares stock's joins, so it pays for more rows than the joins keep.
        let expected = filter.expected_rows().max(self.filter.expected_rows() / 4);
        let mut grouped = grouping.translate(Scope::joined(snapshot, &joined), expected)?;
        for program in grouped.programs.iter_mut().map(Arc::make_mut) {
            let values = look_up(&index, program.columns().collect(), false, &mut joined, &mut lookups);
            let conditions = try_join_all(program.conditions.iter().map(|condition| index.lower(0, condition)));
            ((), program.conditions) = try_join(values, conditions).await?;
            // Outer joins alone drop no rows.
            program.sparse = self.dimensions.iter().any(|dimension| !dimension.is_optional);
            insert_lookups(program, &lookups);
        }
        Ok(Arc::new(BwdAggregateExec::new(Arc::new(filter), grouped, grouping, dynamic, schema)))
    }

    pub fn explain(&self, facts: &mut Facts) {
        let lookup = |Dimension { source, kind, key, own_key, filters, .. }: &Dimension| {
            let mut facts = Facts::default();
            facts.add("on", format_args!("{} = {}", sql(key), sql(own_key)));
            facts.list("joined_filter", filters.iter().map(sql));
            if let Source::Table(filter) = source {
                filter.explain(&mut facts);
                facts.place(&filter.execution, filter.selection.rows());
            }
            format!("{kind:?}({facts})")
        };
        facts.list("lookups", self.dimensions.iter().map(lookup));
        facts.list("joined_filter", self.filters.iter().map(sql));
        self.filter.explain(facts);
    }
}

/// Adds those of `columns` that are joined to `lookups`. With `list_ranks`, `joined` learns which ranks occur.
async fn look_up(
    index: &Index<'_>,
    columns: BTreeSet<usize>,
    list_ranks: bool,
    joined: &mut JoinedColumns,
    lookups: &mut BTreeMap<usize, Lookup>,
) -> Attempt<()> {
    let missing = joined
        .columns
        .iter_mut()
        .enumerate()
        .filter(|(column, _)| columns.contains(column) && !lookups.contains_key(column));
    let found =
        missing.filter_map(|(column, joined)| Some((column, joined.as_mut()?))).map(async |(column, joined)| {
            let lookup;
            (lookup, joined.ranks) =
                index.lookup(column, joined, list_ranks && joined.domain.max_code < MAX_RENUMBERED_RANKS).await?;
            Attempt::Ok((column, lookup))
        });
    let found = try_join_all(found.collect::<Vec<_>>()).await?;
    lookups.extend(found);
    Ok(())
}

impl Dimension {
    /// What makes its rows, unless it is a decomposed table.
    pub(super) fn plan(&self) -> Option<&Plan> {
        if let Source::Plan { plan, .. } = &self.source { Some(plan) } else { None }
    }

    /// Stands in for a column while the query is planned. `None` for what our own scans know to be free text.
    fn guess(&self, joined: JoinedColumn) -> Option<JoinedColumn> {
        let Source::Plan { statistics, .. } = &self.source else {
            let ranks = (0..=joined.domain.max_code).take(self.guessed_rows);
            return Some(JoinedColumn {
                ranks: (joined.domain.max_code < MAX_RENUMBERED_RANKS).then(|| ranks.collect()),
                ..joined
            });
        };
        let known =
            statistics.column_statistics.get(joined.column).and_then(|column| column.distinct_count.get_value());
        let distinct = known.copied().unwrap_or(1).min(self.guessed_rows);
        let layout = Layout::of(joined.snapshot.format.schema.field(joined.column).data_type());
        let places = (layout == Some(Layout::Float(8))).then_some(Places::ZERO);
        let domain = Encoding { max_code: distinct.saturating_sub(1) as u64, places, ..joined.domain };
        (layout != Some(Layout::Text) || distinct <= SMALL_ROWS).then_some(JoinedColumn { domain, ..joined })
    }
}
