//! Indexes a table by a join key: the set of its keys, and tables of its ranks by their positions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::common::{Result, internal_datafusion_err, resources_err};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;

use super::dispatch::Work;
use super::pool::on_pool_unless;
use super::{Execution, Selection, Task, Use};
use crate::column::{Codec, Encoding, LINE_ROWS, Recoding};
use crate::cpu::rescale;
use crate::device::Marking;
use crate::program::{ColumnFacts, KeyCollector, KeySet, Predicate};

/// Positions in a key set are 32 bits wide.
pub(crate) const MAX_KEYS: usize = u32::MAX as usize;
/// What reading one column's codes costs, in rows that are only scanned.
const COLUMN_WEIGHT: usize = 12;
/// Rows read at a time, so that their codes stay in cache.
const VECTOR_ROWS: usize = 4 * LINE_ROWS;
/// Finishing a smaller set takes less time than waking a thread.
const SMALL_SET_BYTES: usize = 256 << 10;

/// Replaces ranks by words of 32 bits.
pub(crate) type RankMap = Arc<dyn Fn(&mut [u64]) + Send + Sync>;

/// A column of one table's integers or strings, matched with a column of another.
pub(crate) struct KeyColumn {
    execution: Arc<Execution>,
    pub column: usize,
    /// Keys are given as the other column's ranks, and those that it lacks are left out.
    recoding: Recoding,
    max_key: u64,
    /// About how many rows of the other table will be tested.
    tested_rows: usize,
}

/// What threads have filled, once they have all finished.
fn reclaim<T>(shared: Arc<T>) -> Result<T> {
    Arc::into_inner(shared).ok_or_else(|| internal_datafusion_err!("a thread still holds a join's index"))
}

impl KeyColumn {
    /// `codec` and `target` are those of the other column.
    pub fn new(
        execution: Arc<Execution>,
        column: usize,
        (codec, target): (&Codec, Encoding),
        tested_rows: usize,
    ) -> Result<Self> {
        let snapshot = &execution.snapshot;
        let domain = snapshot.domain(column);
        let recoding = match snapshot.codec(column)?.strings(&domain)? {
            Some(strings) => {
                let ranks = codec.find_strings(&target, &strings)?;
                Recoding::Strings(ranks.into_iter().map(|rank| rank.unwrap_or(u64::MAX)).collect())
            }
            None => Recoding::Numbers { from: domain, to: target },
        };
        Ok(Self { execution, column, recoding, max_key: target.max_code, tested_rows })
    }

    /// The rows of `predicate` whose keys lie within the other column's bounds.
    fn selection(&self, predicate: &Predicate) -> Selection {
        let (snapshot, ranks) = (&self.execution.snapshot, self.recoding.sources());
        let within = snapshot.member(self.column, ranks.map(Into::into).into_iter().collect(), false);
        Selection::new(snapshot, &predicate.clone().and(within))
    }

    /// Calls `visit` with the keys of the tasks' rows and with their ranks in `column`, and adds up what it returns.
    async fn read(
        &self,
        tasks: Vec<Task>,
        column: Option<usize>,
        visit: impl Fn(&mut Vec<u64>, &mut [u64]) -> usize + Send + Sync + 'static,
    ) -> Result<usize> {
        let (key, recoding) = (self.column, self.recoding.clone());
        let weight = COLUMN_WEIGHT * if column.is_some() { 3 } else { 1 };
        let sums =
            self.execution.share(tasks, (weight, usize::MAX), move |Execution { snapshot, metrics, .. }, tasks| {
                let (mut keys, mut ranks, mut sum) = (Vec::new(), Vec::new(), 0);
                for task in tasks {
                    let (segment, pieces) = (snapshot.view(task.part.segment), task.pieces(snapshot, metrics));
                    let (coded, _timer) = (segment.data.coded(key), metrics.output_time.timer());
                    for piece in pieces.into_iter().flat_map(|piece| piece.split(VECTOR_ROWS, &[])) {
                        piece.gather(key, &coded.planes, &mut keys);
                        recoding.apply(&mut keys, segment.facts[key].on_codes(1, 0));
                        if let Some(column) = column {
                            piece.gather(column, &segment.data.coded(column).planes, &mut ranks);
                            rescale(&mut ranks, segment.facts[column].on_codes(1, 0));
                        }
                        sum += visit(&mut keys, &mut ranks);
                    }
                }
                sum
            });
        Ok(sums.await?.into_iter().sum())
    }

    /// The keys of the rows of `predicate`, and how many rows have one.
    pub async fn key_set(&self, predicate: &Predicate, memory: &MemoryReservation) -> Result<(KeySet, usize)> {
        let (Self { execution, column, recoding, max_key, .. }, selection) = (self, self.selection(predicate));
        let (snapshot, rows) = (&execution.snapshot, selection.rows());
        let hull = ColumnFacts::hull(selection.0.iter().map(|part| &snapshot.facts(part.segment)[*column]));
        let hull = hull.and_then(|hull| recoding.targets(hull));
        let expected = selection.allowing_for_skew((rows as f64 * predicate.selectivity()) as usize);
        let collector = KeyCollector::new(hull.unwrap_or_default().into(), *max_key, expected, self.tested_rows);
        if rows >= MAX_KEYS {
            return resources_err!("a joined table has too many rows");
        } else if hull.is_none() {
            return Ok((collector.finish(Vec::new()), 0));
        }
        let bytes = collector.words.map_or(24 * expected, |words| 5 * words);
        memory.try_grow(bytes)?;
        execution.table.note_use(*column, Use::Computed);

        let work = match collector.words.zip(recoding.linear()) {
            Some((words, (scale, offset))) => {
                Work::Mark(Marking { column: *column, scale, offset: offset.wrapping_sub(collector.origin), words })
            }
            None => Work::Report { columns: [*column].into(), few: false },
        };
        let (collector, may_miss, max_key) = (Arc::new(collector), recoding.may_miss(), *max_key);
        let (mut launches, mut bitmaps, mut count) = (execution.run_unordered(&selection, rows, &work), Vec::new(), 0);
        while let Some((outcomes, tasks)) = launches.try_next().await? {
            for (bitmap, outcome) in outcomes.iter().filter_map(|outcome| Some((outcome.table.clone()?, outcome))) {
                count += outcome.sure_rows();
                bitmaps.push(bitmap);
            }
            let collector = Arc::clone(&collector);
            let add = self.read(tasks, None, move |keys, _| {
                if may_miss {
                    keys.retain(|&key| key <= max_key);
                }
                collector.add(keys);
                keys.len()
            });
            count += add.await?;
        }
        on_pool_unless(bytes <= SMALL_SET_BYTES, move || Ok((reclaim(collector)?.finish(bitmaps), count))).await
    }

    /// For each position in `keys`, what `map` makes of that row's rank in `column`, and then a zero for
    /// the keys that have no match. `keys` are those of the rows of `predicate`, and none repeats.
    pub async fn table(
        &self,
        predicate: &Predicate,
        keys: &Arc<KeySet>,
        column: usize,
        map: RankMap,
        memory: &MemoryReservation,
    ) -> Result<ScalarBuffer<u32>> {
        let (selection, count) = (self.selection(predicate), keys.count());
        memory.try_grow(4 * count)?;
        self.execution.table.note_use(column, Use::Computed);
        let table = Arc::new((0..=count).map(|_| AtomicU32::new(0)).collect::<Vec<_>>());
        let work = Work::Report { columns: [self.column, column].into(), few: false };
        let mut launches = self.execution.run_unordered(&selection, selection.rows_to_test(), &work);
        while let Some((_, tasks)) = launches.try_next().await? {
            let (table, keys, map) = (Arc::clone(&table), Arc::clone(keys), Arc::clone(&map));
            let store = self.read(tasks, Some(column), move |positions, words| {
                keys.locate(positions);
                map(words);
                for (&position, &word) in
                    positions.iter().zip(&*words).filter(|(position, _)| **position < count as u64)
                {
                    table[position as usize].store(word as u32, Ordering::Relaxed);
                }
                0
            });
            store.await?;
        }
        Ok(Vec::from_iter(reclaim(table)?.into_iter().map(AtomicU32::into_inner)).into())
    }
}
