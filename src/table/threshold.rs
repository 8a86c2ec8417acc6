//! Finds a rank that the first `k` matching rows in some order all reach.
//!
//! The CPU looks at a few promising segments. The k-th best row among them bounds the k-th best of
//! all, and an ordinary filter on that bound then leaves few candidates.

use std::sync::Arc;

use datafusion::common::Result;

use super::{Execution, Selection, Snapshot, Task};
use crate::column::Layout;
use crate::cpu::{self, Mask, Order};
use crate::program::{Aggregation, Nulls, Predicate, RankSet};

/// About this many candidates cost less to sort than a better threshold costs to find.
const CANDIDATES: usize = 1 << 12;
const MIN_SAMPLE_ROWS: usize = 1 << 20;
/// What finding the best rows costs, in rows that are only scanned. Ties make it read every plane.
const NARROWING_WEIGHT: usize = 4;
/// At most this many strings are counted one by one, in a cheap pass each, before all are counted at once.
const MAX_PROBES: usize = 8;

/// A value in a sort order.
pub(crate) struct Threshold {
    /// The rows that sort before it.
    pub beyond: Predicate,
    /// The rows that tie with it.
    pub level: Predicate,
    /// Whether very many rows seem to tie with it.
    pub crowded: bool,
}

/// Sorts first rows first.
fn sort_key(order: Order, rank: Option<u64>) -> (bool, u64) {
    (rank.is_none() != order.nulls_first, rank.map_or(0, |rank| if order.descending { !rank } else { rank }))
}

impl Threshold {
    /// `None` is the rank of NULL.
    fn at(snapshot: &Snapshot, order: Order, rank: Option<u64>, crowded: bool) -> Self {
        let Order { column, descending, nulls_first } = order;
        let max = snapshot.domain(column).max_code;
        let range = match rank {
            None => (!nulls_first).then_some([0, max]),
            Some(rank) if descending => (rank < max).then(|| [rank + 1, max]),
            Some(rank) => (rank > 0).then(|| [0, rank - 1]),
        };
        let beyond = snapshot.member(column, range.into_iter().collect(), nulls_first && rank.is_some());
        Self { beyond, level: having(snapshot, column, &[rank]), crowded }
    }

    /// The rows that sort before it or tie with it.
    pub fn reached(self) -> Predicate {
        self.beyond.or(self.level)
    }
}

fn having(snapshot: &Snapshot, column: usize, ranks: &[Option<u64>]) -> Predicate {
    snapshot.member(column, ranks.iter().flatten().map(|&rank| [rank; 2]).collect(), ranks.contains(&None))
}

/// The ranks of a string column that `predicate` does not plainly rule out, in this order.
fn possible_strings(snapshot: &Snapshot, predicate: &Predicate, order: Order) -> Result<Vec<Option<u64>>> {
    let (domain, set) = (snapshot.domain(order.column), predicate.required_set(order.column));
    let mut possible = vec![set.is_none(); domain.max_code as usize + 1];
    for &[first, last] in set.map_or_default(RankSet::ranges) {
        possible[first as usize..=last as usize].fill(true);
    }
    let ascending = snapshot.codec(order.column)?.ascending_codes(&domain);
    let mut ranks: Vec<_> =
        ascending.into_iter().filter(|&rank| possible[usize::from(rank)]).map(|rank| Some(rank.into())).collect();
    if order.descending {
        ranks.reverse();
    }
    if snapshot.columns[order.column].null_count > 0 && set.is_none_or(|set| set.has_null) {
        ranks.insert(if order.nulls_first { 0 } else { ranks.len() }, None);
    }
    Ok(ranks)
}

impl Execution {
    /// `selection` is that of `predicate`. `None` where so few rows match that they can all be candidates.
    pub async fn threshold(
        self: &Arc<Self>,
        predicate: &Predicate,
        selection: &Selection,
        order: Order,
        k: usize,
    ) -> Result<Option<Threshold>> {
        if Layout::of(self.snapshot.format.schema.field(order.column).data_type()) == Some(Layout::Text) {
            return self.string_threshold(predicate, selection, order, k).await;
        }
        let best = |segment: usize| {
            let facts = self.snapshot.facts(segment)[order.column];
            let rank = if order.descending { facts.ranks.max_key() } else { facts.ranks.base } as u64;
            (facts.nulls == Nulls::None || facts.nulls == Nulls::Some && !order.nulls_first).then_some(rank)
        };
        let mut parts = selection.0.clone();
        parts.sort_by_key(|part| sort_key(order, best(part.segment)));
        // Each segment that the filter accepts whole has a row at its own bound.
        let by_bounds = parts.iter().filter(|part| part.steps.is_empty()).nth(k - 1).map(|part| best(part.segment));

        let total = selection.rows();
        let mut wanted =
            if by_bounds.is_some() { 0 } else { total / CANDIDATES.max(16 * k).div_ceil(k) }.max(MIN_SAMPLE_ROWS);
        let (mut parts, mut ranks, mut seen) = (parts.iter().peekable(), Vec::new(), 0);
        loop {
            // A segment is taken whole, since its best rows may all lie at its end.
            let (mut round, first_round) = (Vec::<Task>::new(), seen == 0);
            while let Some(part) = parts.next_if(|_| seen < wanted) {
                seen += part.rows.len();
                round.extend(Task::scanning(part));
            }
            ranks.extend(
                self.share(round, (NARROWING_WEIGHT, usize::MAX), move |this, tasks| this.best_ranks(tasks, order, k))
                    .await?
                    .into_iter()
                    .flatten(),
            );
            ranks.sort_unstable_by_key(|&(rank, _)| sort_key(order, rank));
            if ranks.len() >= k {
                break;
            } else if parts.peek().is_none() || (first_round && self.count(selection, total).await? <= 64 * CANDIDATES)
            {
                return Ok(None);
            }
            wanted = 4 * seen;
        }
        let rank = by_bounds.into_iter().chain([ranks[k - 1].0]).min_by_key(|&rank| sort_key(order, rank)).flatten();
        let tied: usize = ranks.iter().filter(|(other, _)| *other == rank).map(|(_, weight)| weight).sum();
        Ok(Some(Threshold::at(&self.snapshot, order, rank, tied > 8 && tied * (total / seen) > 16 * CANDIDATES)))
    }

    /// As [`Self::threshold`] for strings, whose ranks are not in order, so that each one's rows are counted.
    async fn string_threshold(
        self: &Arc<Self>,
        predicate: &Predicate,
        selection: &Selection,
        order: Order,
        k: usize,
    ) -> Result<Option<Threshold>> {
        let (snapshot, column, whole) = (&self.snapshot, order.column, selection.rows());
        let ranks = possible_strings(snapshot, predicate, order)?;
        // The rows of each of the first ranks.
        let mut rows = Vec::new();
        let is_known = |rows: &[usize]| rows.iter().sum::<usize>() >= k || rows.len() == ranks.len();

        let expected = snapshot.rows as f64 * predicate.selectivity() / ranks.len() as f64;
        let probes = if expected * MAX_PROBES as f64 >= k as f64 { MAX_PROBES } else { 0 };
        while !is_known(&rows) && rows.len() < probes && !rows.ends_with(&[0, 0]) {
            let probe = predicate.clone().and(having(snapshot, column, &ranks[rows.len()..=rows.len()]));
            rows.push(self.count(&selection.rebound(snapshot, &probe), whole).await?);
        }
        if !is_known(&rows) {
            let null = snapshot.domain(column).max_code + 1;
            let program = Aggregation::histogram(column, null, !having(snapshot, column, &[None]));
            let counts = self.aggregate(selection, whole, &Arc::new(program), Arc::default()).await?;
            rows = ranks.iter().map(|rank| counts.get(rank.unwrap_or(null) as usize, 0) as usize).collect();
        }

        let (mut before, mut seen) = (Vec::new(), 0);
        for (rank, rows) in ranks.into_iter().zip(rows).filter(|&(_, rows)| rows > 0) {
            seen += rows;
            if seen >= k {
                let (beyond, level) = (having(snapshot, column, &before), having(snapshot, column, &[rank]));
                return Ok(Some(Threshold { beyond, level, crowded: rows > 16 * CANDIDATES }));
            }
            before.push(rank);
        }
        Ok(None)
    }

    /// The ranks of each task's best rows, each with the number of rows that it stands for.
    fn best_ranks(&self, tasks: &mut dyn Iterator<Item = Task>, order: Order, k: usize) -> Vec<(Option<u64>, usize)> {
        let _timer = self.metrics.cpu_scan_time.timer();
        let mut ranks = Vec::new();
        for Task { part, .. } in tasks {
            let segment = self.snapshot.view(part.segment);
            let mut mask = Mask::full(part.rows.clone());
            cpu::evaluate(&part.steps, segment, &mut mask);
            let (codes, more_ties) = cpu::best_codes(segment.data.coded(order.column), order, mask, k);
            let mut found: Vec<_> = codes
                .into_iter()
                .map(|code| (code.map(|code| segment.facts[order.column].ranks.key(code) as u64), 1))
                .collect();
            found
                .iter_mut()
                .max_by_key(|(rank, _)| sort_key(order, *rank))
                .into_iter()
                .for_each(|(_, weight)| *weight += more_ties);
            ranks.append(&mut found);
        }
        ranks
    }
}
