//! Sets of one column's values.

use std::sync::{Arc, OnceLock};

/// How a span of ranks lies to a set. `cl/values.cl` has the same numbers.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Class {
    Outside = 0,
    Inside = 1,
    Mixed = 2,
}

/// A [`Class`] for each run of `2^shift` ranks, which spares most rows a binary search.
#[derive(Debug)]
pub(crate) struct ClassTable {
    /// The first bucket also stands for all ranks below, and the last for all above.
    pub origin: u64,
    pub shift: u32,
    pub last_bucket: u32,
    /// Two bits for each bucket.
    pub classes: Vec<u32>,
}

impl ClassTable {
    /// Small enough for a first-level cache, or a work group's local memory.
    const USUAL_BITS: u32 = 16;
    const MAX_BITS: u32 = 22;

    fn new(set: &RankSet) -> Self {
        // The ranks after which membership changes.
        let edges_of = |&[first, last]: &[u64; 2]| [first.checked_sub(1), (last < set.max).then_some(last)];
        let mut edges = set.ranges.iter().flat_map(edges_of).flatten();
        let origin = edges.next().unwrap_or(0);
        let span = edges.next_back().unwrap_or(origin) + 1 - origin;
        let bits = (set.ranges.len() * 32).bit_width().clamp(Self::USUAL_BITS, Self::MAX_BITS);
        let shift = span.bit_width().saturating_sub(bits);
        let last_bucket = (span >> shift) as u32;
        let mut table =
            Self { origin, shift, last_bucket, classes: vec![Class::Outside as u32; last_bucket as usize / 16 + 1] };
        for &[first, last] in &set.ranges {
            table.fill(table.bucket(first), table.bucket(last), Class::Inside);
        }
        for range in set.ranges.iter().filter(|_| shift > 0) {
            for edge in edges_of(range).into_iter().flatten() {
                let bucket = table.bucket(edge);
                if bucket == table.bucket(edge + 1) {
                    table.fill(bucket, bucket, Class::Mixed);
                }
            }
        }
        table
    }

    #[inline]
    fn fill(&mut self, first: usize, last: usize, class: Class) {
        for (word, classes) in (first / 16..).zip(&mut self.classes[first / 16..=last / 16]) {
            let (before, after) = (first.saturating_sub(16 * word), (16 * word + 15).saturating_sub(last));
            let mask = (u32::MAX << (2 * before)) & (u32::MAX >> (2 * after));
            *classes = (*classes & !mask) | ((class as u32 * 0x5555_5555) & mask);
        }
    }

    /// Sets each of `classes` to that of its bucket.
    #[inline(always)]
    pub fn classify(&self, buckets: &[u32], classes: &mut [u8]) {
        // With an index that cannot be out of bounds, the loop has no branch.
        let (words, Some(last_word)) = (&self.classes[..], self.classes.len().checked_sub(1)) else { return };
        for (class, &bucket) in classes.iter_mut().zip(buckets) {
            *class = (words[(bucket as usize / 16).min(last_word)] >> (bucket % 16 * 2) & 3) as u8;
        }
    }

    #[inline(always)]
    pub fn bucket(&self, rank: u64) -> usize {
        (rank.saturating_sub(self.origin) >> self.shift).min(self.last_bucket.into()) as usize
    }
}

/// Some of the ranks `0..=max`, and possibly NULL.
#[derive(Debug)]
pub(crate) struct RankSet {
    /// Closed, ascending, and with gaps between them.
    ranges: Vec<[u64; 2]>,
    pub max: u64,
    pub has_null: bool,
    /// Of all ranks, how many it has, from 0 to 1.
    pub share: f64,
    table: OnceLock<ClassTable>,
}

impl PartialEq for RankSet {
    fn eq(&self, other: &Self) -> bool {
        self.ranges == other.ranges && self.has_null == other.has_null
    }
}

impl RankSet {
    /// The union of closed ranges in any order.
    pub fn new(mut ranges: Vec<[u64; 2]>, max: u64, has_null: bool) -> Self {
        // They mostly come in sorted runs, which a stable sort only merges.
        ranges.sort();
        ranges.dedup_by(|next, kept| {
            let touches = next[0] <= kept[1].saturating_add(1);
            if touches {
                kept[1] = kept[1].max(next[1]);
            }
            touches
        });
        let count: u128 = ranges.iter().map(|[first, last]| u128::from(last - first) + 1).sum();
        Self { share: count as f64 / (max as f64 + 1.0), ranges, max, has_null, table: OnceLock::new() }
    }

    pub fn ranges(&self) -> &[[u64; 2]] {
        &self.ranges
    }

    pub fn complement(&self) -> Self {
        Self::new(gaps(&self.ranges, self.max).collect(), self.max, !self.has_null)
    }

    /// Of one set or more, all of one column.
    pub fn intersection(sets: &[Arc<Self>]) -> Self {
        // A narrow set spares reading most of a large one.
        let first = sets.iter().filter_map(|set| Some(set.ranges.first()?[0])).max().unwrap_or(0);
        let last = sets.iter().filter_map(|set| Some(set.ranges.last()?[1])).min().unwrap_or(0);
        let lacking = sets.iter().flat_map(|set| gaps(set.overlapping(first, last), set.max)).collect();
        Self::new(lacking, sets[0].max, sets.iter().any(|set| !set.has_null)).complement()
    }

    /// The ranges that meet `first..=last`.
    #[inline]
    pub fn overlapping(&self, first: u64, last: u64) -> &[[u64; 2]] {
        let ranges = &self.ranges[self.ranges.partition_point(|range| range[1] < first)..];
        &ranges[..ranges.partition_point(|range| range[0] <= last)]
    }

    #[inline]
    pub fn contains(&self, rank: u64) -> bool {
        self.ranges.get(self.ranges.partition_point(|range| range[1] < rank)).is_some_and(|range| range[0] <= rank)
    }

    pub fn table(&self) -> &ClassTable {
        self.table.get_or_init(|| ClassTable::new(self))
    }
}

/// The ranks up to `max` that ascending ranges lack.
fn gaps(ranges: &[[u64; 2]], max: u64) -> impl Iterator<Item = [u64; 2]> {
    let firsts = [Some(0)].into_iter().chain(ranges.iter().map(|range| range[1].checked_add(1)));
    let lasts = ranges.iter().map(|range| range[0].checked_sub(1)).chain([Some(max)]);
    firsts.zip(lasts).filter_map(|(first, last)| Some([first?, last?])).filter(|[first, last]| first <= last)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn an_intersection_has_what_all_sets_have() {
        const MAX: u64 = 40;
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..3000 {
            let sets: Vec<_> = (0..rng.random_range(1..4))
                .map(|_| {
                    let ranges = (0..rng.random_range(0..8)).map(|_| {
                        let first = rng.random_range(0..=MAX);
                        [first, MAX.min(first + rng.random_range(0..9))]
                    });
                    Arc::new(RankSet::new(ranges.collect(), MAX, rng.random()))
                })
                .collect();
            let shared = (0..=MAX).filter(|&rank| sets.iter().all(|set| set.contains(rank)));
            let expected =
                RankSet::new(shared.map(|rank| [rank; 2]).collect(), MAX, sets.iter().all(|set| set.has_null));
            assert_eq!(RankSet::intersection(&sets), expected, "{sets:?}");
        }
    }
}
