//! Turns a table's joins into one filter and tables of codes, once the dimensions' rows are known.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{ColumnStatistics, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use rayon::prelude::*;

use super::MAX_KEYS;
use super::dimension::{Dimension, Kind, SMALL_ROWS};
use crate::column::{Layout, codes_of};
use crate::plan::aggregate::BwdAggregateExec;
use crate::plan::explain::{Facts, sql};
use crate::plan::filter::Filter;
use crate::plan::input::Input;
use crate::plan::operator::Plan;
use crate::plan::scan::BwdScanExec;
use crate::plan::translate::{
    AggregateCall, Expression, LookedUp, Lookups, Root, Scope, Translated, refuse, translate_filter,
};
use crate::program::{KeySet, Predicate};

/// What becomes of the joined rows.
#[derive(Clone)]
pub(in crate::plan) enum Top {
    Aggregate {
        keys: Vec<Expression>,
        calls: Vec<AggregateCall>,
    },
    /// Columns of the scanned table alone, as this scan yields them.
    Rows(BwdScanExec),
}

impl Top {
    /// `None` where a dimension's columns or an expression are among the input's.
    pub fn rows(input: &Input) -> Option<Self> {
        let own_columns = input.scan.filter.execution.snapshot.columns.len();
        let column = |expr: &Expression| Some(expr.downcast_ref::<Column>()?.index()).filter(|&at| at < own_columns);
        let projection = input.columns.iter().map(column).collect::<Option<_>>()?;
        input.scan.projected(projection).ok().map(Self::Rows)
    }
}

/// A scanned table and its dimensions.
#[derive(Clone)]
pub(super) struct Star {
    pub filter: Arc<Filter>,
    pub dimensions: Vec<Dimension>,
    pub top: Top,
    /// The table's columns, and then each dimension's.
    schema: SchemaRef,
    filters: Vec<Expression>,
}

impl Star {
    pub fn new(input: Input, top: Top) -> Self {
        let Input { scan, fields, dimensions, filters, .. } = input;
        Self { filter: Arc::clone(&scan.filter), dimensions, top, schema: Arc::new(Schema::new(fields)), filters }
    }

    fn used_columns(&self) -> BTreeSet<usize> {
        let mut expressions: Vec<_> =
            self.filters.iter().chain(self.dimensions.iter().map(|dimension| &dimension.key)).collect();
        if let Top::Aggregate { keys, calls } = &self.top {
            expressions
                .extend(keys.iter().chain(calls.iter().flat_map(|call| call.arguments.iter().chain(&call.filter))));
        }
        expressions.into_iter().flat_map(collect_columns).map(|column| column.index()).collect()
    }

    /// The operator that does it all in one pass, and yields `schema`. `rows` are each dimension's.
    /// Without them it only shows, from statistics, whether there is any hope of one.
    pub fn fuse(&self, rows: Option<&[Vec<RecordBatch>]>, schema: SchemaRef) -> Translated<Plan> {
        let snapshot = &self.filter.execution.snapshot;
        let columns = vec![None; self.schema.fields().len()];
        let mut lookups = Lookups { schema: Arc::clone(&self.schema), columns, roots: Vec::new() };
        let (used, mut parts) = (self.used_columns(), Vec::new());
        for (index, dimension) in self.dimensions.iter().enumerate() {
            parts.push(self.join(dimension, rows.map(|rows| &rows[index][..]), &used, &mut lookups)?);
        }
        let scope = Scope::joined(snapshot, &lookups);
        for filter in self.filters.iter().flat_map(split_conjunction) {
            parts.push(translate_filter(scope, filter)?);
        }
        let filter = self.filter.joined(lookups.lower(&Predicate::all(parts))?)?;
        Ok(match &self.top {
            Top::Rows(scan) => Arc::new(scan.with_filter(filter)),
            Top::Aggregate { keys, calls } => {
                // A table of totals also spares stock's joins, so it pays for more rows than the joins keep.
                let expected =
                    filter.expected_rows().max(self.filter.expected_rows() / if rows.is_some() { 4 } else { 1 });
                Arc::new(BwdAggregateExec::new(Arc::new(filter), scope, expected, keys, calls, schema)?)
            }
        })
    }

    /// Adds a dimension's `used` columns to `lookups`, and returns the rows that the join keeps.
    fn join(
        &self,
        dimension: &Dimension,
        batches: Option<&[RecordBatch]>,
        used: &BTreeSet<usize>,
        lookups: &mut Lookups,
    ) -> Translated<Predicate> {
        let scope = Scope::joined(&self.filter.execution.snapshot, lookups);
        let (column, domain) = scope.key_column(&dimension.key)?;
        let key_of = |batch: &RecordBatch| dimension.own_key.evaluate(batch)?.into_array(batch.num_rows());
        let values: Vec<ArrayRef> = batches.unwrap_or_default().par_iter().map(key_of).collect::<Result<_>>()?;
        let ranks: Vec<_> = values.par_iter().map(|values| codes_of(values, &domain)).collect();
        let count: usize = ranks.iter().map(|ranks| ranks.len() - ranks.null_count()).sum();
        if count >= MAX_KEYS {
            return refuse("a joined table has too many rows");
        }
        let keys = Arc::new(KeySet::new(&ranks, domain.max_code, self.filter.selection.rows()));
        let (root, not_null) = (Root { column, keys: Arc::clone(&keys) }, scope.not_null(column));
        let matched = Predicate::Keys { column, set: keys }.and(not_null.clone());
        match dimension.kind {
            Kind::Inner => {}
            Kind::Semi => return Ok(matched),
            Kind::Anti => return Ok(!matched),
            Kind::NotIn if values.iter().all(|values| values.is_empty()) => return Ok(Predicate::TRUE),
            Kind::NotIn if values.iter().any(|values| values.logical_null_count() > 0) => return Ok(!Predicate::TRUE),
            Kind::NotIn => return Ok((!matched).and(not_null)),
        }
        if root.keys.count() < count || (batches.is_none() && dimension.seems_to_repeat_keys()) {
            return refuse(format!("the key {} is not unique", sql(&dimension.own_key)));
        }

        let (schema, first) = (dimension.plan.schema(), dimension.first_column);
        for own in used.range(first..first + schema.fields().len()).map(|column| column - first) {
            let data_type = schema.field(own).data_type();
            let looked_up = match batches {
                Some(batches) => {
                    let arrays: Vec<_> = batches.iter().map(|batch| Arc::clone(batch.column(own))).collect();
                    LookedUp::new(&root, &ranks, data_type, &arrays)
                }
                None => dimension.guess_distinct(own).and_then(|count| LookedUp::guessed(&root, data_type, count)),
            };
            lookups.columns[first + own] = looked_up.map(|looked_up| match &lookups.columns[column] {
                Some(key) => Arc::new(looked_up.through(key)),
                None => Arc::new(looked_up),
            });
        }
        lookups.roots.extend(lookups.columns[column].is_none().then_some(root));
        Ok(matched)
    }

    pub fn explain(&self, facts: &mut Facts) {
        let lookup =
            |Dimension { kind, key, own_key, .. }: &Dimension| format!("{kind:?}({} = {})", sql(key), sql(own_key));
        facts.list("lookups", self.dimensions.iter().map(lookup));
        facts.list("joined_filter", self.filters.iter().map(sql));
        self.filter.explain(facts);
    }
}

impl Dimension {
    fn guessed_rows(&self) -> usize {
        self.statistics.num_rows.get_value().copied().unwrap_or(0)
    }

    fn known_distinct(&self, column: usize) -> Option<usize> {
        self.statistics
            .column_statistics
            .get(column)
            .and_then(|ColumnStatistics { distinct_count, .. }| distinct_count.get_value().copied())
    }

    /// Small dimensions are simply tried.
    fn seems_to_repeat_keys(&self) -> bool {
        let distinct = self.own_key.downcast_ref::<Column>().and_then(|key| self.known_distinct(key.index()));
        distinct.is_some_and(|distinct| self.guessed_rows() > SMALL_ROWS.max(2 * distinct))
    }

    /// `None` for what our own scans know to be free text.
    fn guess_distinct(&self, column: usize) -> Option<usize> {
        let is_text = Layout::of(self.plan.schema().field(column).data_type()) == Some(Layout::Text);
        let distinct = self.known_distinct(column).unwrap_or(1).min(self.guessed_rows());
        (!is_text || distinct <= SMALL_ROWS).then_some(distinct)
    }
}
