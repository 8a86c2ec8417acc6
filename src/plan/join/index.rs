//! Indexes a table's dimensions, and rewrites what a query asks of them in terms of that table's keys.
//!
//! A test on a dimension's columns becomes the set of the keys of its rows that pass. A value
//! becomes a table by a key's position. Both are handed up from each dimension to the one it hangs from.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::common::{DataFusionError, internal_datafusion_err};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join, try_join_all};

use super::dimension::Kind;
use crate::plan::translate::{JoinedColumn, Lookup, Refusal};
use crate::program::{Comparison, KeySet, Operand, Predicate};
use crate::table::{Execution, KeyColumn, RankMap, Selection};

/// Each costs a pass over its dimension.
const MAX_TESTS: usize = 64;

/// Why stock's joins take over. They may well succeed where indexing has failed, as on less memory.
pub(super) struct Failure(pub String);

impl From<Refusal> for Failure {
    fn from(why: Refusal) -> Self {
        Self(why.to_string())
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        Self(error.strip_backtrace())
    }
}

pub(super) type Attempt<T> = Result<T, Failure>;

/// The scanned table or a dimension. Columns are counted among all tables', unless they are called local.
pub(super) struct Side {
    pub execution: Arc<Execution>,
    pub columns: Range<usize>,
    /// What its rows must meet, over its columns and those of the dimensions that hang from it.
    pub filter: Predicate,
    /// The same on its local columns alone.
    pub local_filter: Predicate,
}

/// How a dimension hangs from another side.
pub(super) struct Link {
    pub kind: Kind,
    /// The other side's column, and its rows that are not NULL there.
    pub key: usize,
    pub has_key: Predicate,
    /// Local to the dimension.
    pub own_key: KeyColumn,
    pub name: String,
}

/// The rows of a dimension that can be matched, on its local columns, and their keys.
struct Indexed {
    rows: Predicate,
    keys: Arc<KeySet>,
    /// [`Link::has_key`], on the other side's local columns.
    has_key: Predicate,
}

pub(super) struct Index<'a> {
    /// The scanned table comes first.
    sides: Vec<Side>,
    /// For each side after the first.
    links: Vec<Link>,
    indexed: Vec<OnceLock<Indexed>>,
    tests: AtomicUsize,
    memory: &'a MemoryReservation,
}

impl<'a> Index<'a> {
    pub fn new(sides: Vec<Side>, links: Vec<Link>, memory: &'a MemoryReservation) -> Self {
        Self {
            indexed: sides.iter().map(|_| OnceLock::new()).collect(),
            sides,
            links,
            tests: AtomicUsize::new(0),
            memory,
        }
    }

    fn link(&self, dimension: usize) -> &Link {
        &self.links[dimension - 1]
    }

    fn indexed(&self, dimension: usize) -> Attempt<&Indexed> {
        Ok(self.indexed[dimension]
            .get()
            .ok_or_else(|| internal_datafusion_err!("a dimension is used before it is indexed"))?)
    }

    fn owner(&self, column: usize) -> usize {
        self.sides.partition_point(|side| side.columns.end <= column)
    }

    fn local(&self, column: usize) -> usize {
        column - self.sides[self.owner(column)].columns.start
    }

    /// The dimension of `side` through which `column` is reached. `None` for one of its own.
    fn branch(&self, side: usize, column: usize) -> Option<usize> {
        let (mut owner, mut below) = (self.owner(column), None);
        while owner > side {
            (below, owner) = (Some(owner), self.owner(self.link(owner).key));
        }
        below
    }

    /// The one dimension of `side` on whose matched row alone `predicate` depends.
    fn only_branch(&self, side: usize, predicate: &Predicate) -> Option<usize> {
        let mut branches = Vec::new();
        predicate.for_each_column(&mut |column| branches.push(self.branch(side, column)));
        branches.dedup();
        if let [branch] = branches[..] { branch } else { None }
    }

    /// Indexes all dimensions below `side`, and returns its rows that the joins and its filter keep.
    pub fn joined_rows(&self, side: usize) -> BoxFuture<'_, Attempt<Predicate>> {
        let rows = async move {
            let dimensions = (1..self.sides.len()).filter(|&dimension| self.owner(self.link(dimension).key) == side);
            let matched = try_join_all(dimensions.map(|dimension| self.matched_rows(dimension))).await?;
            Ok(Predicate::all(matched).and(self.lower(side, &self.sides[side].filter).await?))
        };
        rows.boxed()
    }

    /// The rows that the join with `dimension` keeps of the side that it hangs from.
    async fn matched_rows(&self, dimension: usize) -> Attempt<Predicate> {
        let (Link { kind, key, has_key, own_key, name }, Side { execution, local_filter, .. }) =
            (self.link(dimension), &self.sides[dimension]);
        let rows = self.joined_rows(dimension).await?.and(local_filter.clone());
        let (keys, count) = self.key_set(dimension, &rows).await?;
        if kind.yields_columns() && keys.count() < count {
            return Err(Failure(format!("the key {name} is not unique")));
        }
        let has_key = self.lower(self.owner(*key), has_key).await?;
        let matched = Predicate::keys(self.local(*key), Arc::clone(&keys)).and(has_key.clone());
        let Indexed { rows, has_key, .. } = self.indexed[dimension].get_or_init(|| Indexed { rows, keys, has_key });
        let any = async |predicate: Predicate| {
            let selection = Selection::new(&execution.snapshot, &predicate);
            execution.count(&selection, selection.rows_to_test()).await.map(|count| count > 0)
        };
        Ok(match kind {
            Kind::Inner | Kind::Semi => matched,
            Kind::Outer => Predicate::TRUE,
            Kind::Anti => !matched,
            Kind::NotIn
                if any(rows.clone().and(execution.snapshot.member(own_key.column, Vec::new(), true))).await? =>
            {
                !Predicate::TRUE
            }
            Kind::NotIn if count == 0 && !any(rows.clone()).await? => Predicate::TRUE,
            Kind::NotIn => (!matched).and(has_key.clone()),
        })
    }

    async fn key_set(&self, dimension: usize, rows: &Predicate) -> Attempt<(Arc<KeySet>, usize)> {
        self.sides[dimension].execution.note_filter(rows);
        let (keys, count) = self.link(dimension).own_key.key_set(rows, self.memory).await?;
        Ok((Arc::new(keys), count))
    }

    /// The same predicate on the local columns of `side`, for the rows that its joins keep.
    pub fn lower<'b>(&'b self, side: usize, predicate: &'b Predicate) -> BoxFuture<'b, Attempt<Predicate>> {
        let lowered = async move {
            if let Some(dimension) = self.only_branch(side, predicate) {
                // Rows without a match are in no set of keys, so they can only pass its negation.
                return match self.link(dimension).kind == Kind::Outer && predicate.passes_nulls() {
                    true => Ok(!self.matching(dimension, &!predicate.clone()).await?),
                    false => self.matching(dimension, predicate).await,
                };
            }
            Ok(match predicate {
                Predicate::Member { column, set } => {
                    Predicate::Member { column: self.local(*column), set: Arc::clone(set) }
                }
                Predicate::Keys { column, set } => {
                    Predicate::Keys { column: self.local(*column), set: Arc::clone(set) }
                }
                // It reads the main table alone.
                Predicate::Computed(_) => predicate.clone(),
                Predicate::Not(inner) => !self.lower(side, inner).await?,
                Predicate::Compare(comparison) => {
                    let [left, right] = comparison.operands.each_ref().map(|operand| self.lower_operand(side, operand));
                    let operands = try_join(left, right).await?.into();
                    Predicate::Compare(Arc::new(Comparison { operands, ..**comparison }))
                }
                Predicate::All(parts) => {
                    // All tests on one joined row become one test on its key.
                    let mut groups: Vec<(Option<usize>, Vec<Predicate>)> = Vec::new();
                    for part in parts {
                        let branch = self.only_branch(side, part);
                        match groups.iter_mut().find(|(other, _)| branch.is_some() && *other == branch) {
                            Some((_, group)) => group.push(part.clone()),
                            None => groups.push((branch, vec![part.clone()])),
                        }
                    }
                    let groups: Vec<_> = groups.into_iter().map(|(_, group)| Predicate::all(group)).collect();
                    Predicate::all(try_join_all(groups.iter().map(|group| self.lower(side, group))).await?)
                }
            })
        };
        lowered.boxed()
    }

    /// The rows of the side that `dimension` hangs from, among those that the join keeps, whose match passes `predicate`.
    async fn matching(&self, dimension: usize, predicate: &Predicate) -> Attempt<Predicate> {
        if self.tests.fetch_add(1, Ordering::Relaxed) >= MAX_TESTS {
            return Err(Failure(format!("it has more than {MAX_TESTS} separate tests on joined tables")));
        }
        let (Link { kind, key, .. }, Indexed { rows, has_key, .. }) = (self.link(dimension), self.indexed(dimension)?);
        let (set, _) = self.key_set(dimension, &self.lower(dimension, predicate).await?.and(rows.clone())).await?;
        let matching = Predicate::keys(self.local(*key), set);
        Ok(if *kind == Kind::Outer { matching.and(has_key.clone()) } else { matching })
    }

    async fn lower_operand(&self, side: usize, operand: &Operand) -> Attempt<Operand> {
        let (&Operand { column, scale, offset, .. }, table) = (operand, operand.table.clone());
        let Some(dimension) = self.branch(side, column) else {
            return Ok(Operand { column: self.local(column), ..operand.clone() });
        };
        let domain = self.sides[self.owner(column)].execution.snapshot.domain(self.local(column));
        if domain.max_code * scale + offset > u32::MAX.into() {
            return Err(Failure("it compares a joined column that spans more than 32 bits".into()));
        }
        let map = move |ranks: &mut [u64]| {
            for rank in ranks {
                let scaled = *rank * scale + offset;
                *rank = table.as_ref().map_or(scaled, |table| table[scaled as usize].into());
            }
        };
        let table = Some(self.table(dimension, column, Arc::new(map)).await?);
        let (column, keys) = (self.local(self.link(dimension).key), Arc::clone(&self.indexed(dimension)?.keys));
        Ok(Operand { keys: Some(keys), table, ..Operand::linear(column, 1, 0) })
    }

    /// What `map` makes of the ranks of `column`, by position in the keys of `dimension`, through which it is reached.
    fn table(&self, dimension: usize, column: usize, map: RankMap) -> BoxFuture<'_, Attempt<ScalarBuffer<u32>>> {
        let table = async move {
            let (column, map) = match self.branch(dimension, column) {
                None => (column, map),
                Some(next) => {
                    let (table, keys) = (self.table(next, column, map).await?, Arc::clone(&self.indexed(next)?.keys));
                    let follow = move |ranks: &mut [u64]| {
                        keys.locate(ranks);
                        ranks.iter_mut().for_each(|position| *position = table[*position as usize].into());
                    };
                    (self.link(next).key, Arc::new(follow) as RankMap)
                }
            };
            let Indexed { rows, keys, .. } = self.indexed(dimension)?;
            Ok(self.link(dimension).own_key.table(rows, keys, self.local(column), map, self.memory).await?)
        };
        table.boxed()
    }

    /// How the scanned table finds a joined column. With `list_ranks`, also the ranks that it may find.
    pub async fn lookup(
        &self,
        column: usize,
        joined: &JoinedColumn,
        list_ranks: bool,
    ) -> Attempt<(Lookup, Option<Vec<u64>>)> {
        let dimension =
            self.branch(0, column).ok_or_else(|| internal_datafusion_err!("column {column} is not joined"))?;
        let seen: Arc<[_]> =
            (0..=joined.domain.max_code).take_while(|_| list_ranks).map(|_| AtomicBool::new(false)).collect();
        let word = |word: u32| {
            let seen = Arc::clone(&seen);
            let map = move |ranks: &mut [u64]| {
                for rank in ranks {
                    // Writing each time would make the threads fight over the flags.
                    if let Some(flag) = seen.get(*rank as usize).filter(|flag| !flag.load(Ordering::Relaxed)) {
                        flag.store(true, Ordering::Relaxed);
                    }
                    *rank >>= 32 * word;
                }
            };
            self.table(dimension, column, Arc::new(map))
        };
        let words = try_join_all((0..joined.domain.width().div_ceil(32).max(1)).map(word)).await?;
        let ranks = (0..).zip(&*seen).filter(|(_, flag)| flag.load(Ordering::Relaxed)).map(|(rank, _)| rank);
        let (&Link { kind, key, .. }, keys) = (self.link(dimension), Arc::clone(&self.indexed(dimension)?.keys));
        let lookup = Lookup { key, keys, words, may_miss: kind == Kind::Outer };
        Ok((lookup, list_ranks.then(|| ranks.collect())))
    }
}
