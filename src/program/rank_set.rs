//! Sets of one column's values.

use std::sync::OnceLock;

use crate::column::bits_for;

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
        let edges =
            set.ranges.iter().flat_map(|&[first, last]| [first.checked_sub(1), (last < set.max).then_some(last)]);
        let edges: Vec<u64> = edges.flatten().collect();
        let origin = edges.first().copied().unwrap_or(0);
        let span = edges.last().map_or(0, |last| last + 1 - origin);
        let bits = bits_for(edges.len() as u64 * 16).clamp(Self::USUAL_BITS, Self::MAX_BITS);
        let shift = bits_for(span).saturating_sub(bits);
        let table = Self { origin, shift, last_bucket: (span >> shift) as u32, classes: Vec::new() };
        let mut classes = vec![Class::Outside; table.last_bucket as usize + 1];
        for &[first, last] in &set.ranges {
            let buckets = table.bucket(first)..=table.bucket(last);
            classes[buckets].fill(Class::Inside);
        }
        for edge in edges {
            let bucket = table.bucket(edge);
            if bucket == table.bucket(edge + 1) {
                classes[bucket] = Class::Mixed;
            }
        }
        let pack = |classes: &[Class]| classes.iter().rev().fold(0, |word, &class| word << 2 | class as u32);
        Self { classes: classes.chunks(16).map(pack).collect(), ..table }
    }

    #[inline(always)]
    pub fn class(&self, bucket: u32) -> u8 {
        (self.classes[bucket as usize / 16] >> (bucket % 16 * 2) & 3) as u8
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
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next[0] <= kept[1].saturating_add(1);
            if touches {
                kept[1] = kept[1].max(next[1]);
            }
            touches
        });
        Self { ranges, max, has_null, table: OnceLock::new() }
    }

    pub fn ranges(&self) -> &[[u64; 2]] {
        &self.ranges
    }

    /// The ranks that the set lacks.
    pub fn gaps(&self) -> impl Iterator<Item = [u64; 2]> {
        let firsts = [Some(0)].into_iter().chain(self.ranges.iter().map(|range| range[1].checked_add(1)));
        let lasts = self.ranges.iter().map(|range| range[0].checked_sub(1)).chain([Some(self.max)]);
        firsts.zip(lasts).filter_map(|(first, last)| Some([first?, last?])).filter(|[first, last]| first <= last)
    }

    pub fn complement(&self) -> Self {
        Self::new(self.gaps().collect(), self.max, !self.has_null)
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
