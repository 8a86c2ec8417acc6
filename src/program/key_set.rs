//! The keys of one side of a join, as ranks of the column that they are matched with.

use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::util::bit_iterator::BitSliceIterator;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use rayon::prelude::*;

use crate::column::SIMD;

/// A bitmap's bucket has 128 ranks, in four words.
pub(super) const BUCKET_SHIFT: u32 = 7;
pub(super) const BUCKETS_PER_JOB: usize = 1 << 14;

#[derive(Clone, Debug)]
pub(crate) enum Members {
    Bits(ScalarBuffer<u32>),
    Sorted(ScalarBuffer<u64>),
}

/// Fewer than 2^32 of the ranks `0..=max`. A member's *position* is how many members lie below it.
///
/// Ranks fall into buckets by their leading bits, so a position costs one read of `starts` and
/// then a bit count or a short search. `cl/keys.cl` reads the same layout.
#[derive(Clone, Debug)]
pub(crate) struct KeySet {
    pub first: u64,
    pub last: u64,
    pub max: u64,
    pub shift: u32,
    /// The members before each bucket from that of `first` on, and then all of them.
    pub starts: ScalarBuffer<u32>,
    pub members: Members,
}

/// Sets are large and shared, so each is equal to itself alone.
impl PartialEq for KeySet {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

#[inline(always)]
fn bucket_bits(words: &[u32], bucket: usize) -> u128 {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[4 * bucket..][..4]))
}

/// Sets each of `ends` to the bits of `words` up to its bucket's end.
#[simd]
fn count_through<S: Simd>(_: S, words: &[u32], ends: &mut [u32]) {
    let mut count = 0;
    for (bucket, end) in ends.iter_mut().enumerate() {
        count += bucket_bits(words, bucket).count_ones();
        *end = count;
    }
}

impl KeySet {
    pub(super) fn of_bits(origin: u64, words: &ScalarBuffer<u32>, max: u64) -> Self {
        let (Some(start), Some(end)) =
            (words.iter().position(|&word| word != 0), words.iter().rposition(|&word| word != 0))
        else {
            return Self::of_sorted(Vec::new(), max);
        };
        let first = origin + 32 * start as u64 + u64::from(words[start].trailing_zeros());
        let last = origin + 32 * end as u64 + u64::from(words[end].ilog2());
        let words = words.slice(start / 4 * 4, (end / 4 - start / 4 + 1) * 4);

        let mut starts = vec![0; words.len() / 4 + 1];
        let jobs = starts[1..].par_chunks_mut(BUCKETS_PER_JOB).zip(words.par_chunks(4 * BUCKETS_PER_JOB));
        jobs.for_each(|(ends, words)| dispatch!(*SIMD, simd => count_through(simd, words, ends)));
        let totals = starts[1..].chunks(BUCKETS_PER_JOB).map(|ends| ends[ends.len() - 1]);
        let before: Vec<u32> = totals.scan(0, |sum, total| Some(std::mem::replace(sum, *sum + total))).collect();
        let jobs = starts[1..].par_chunks_mut(BUCKETS_PER_JOB).zip(before);
        jobs.for_each(|(ends, before)| ends.iter_mut().for_each(|end| *end += before));
        Self { first, last, max, shift: BUCKET_SHIFT, starts: starts.into(), members: Members::Bits(words) }
    }

    pub(super) fn of_sorted(keys: Vec<u64>, max: u64) -> Self {
        let (first, last) = (keys.first().copied().unwrap_or(0), keys.last().copied().unwrap_or(0));
        // Most buckets are then empty, which rules a rank out without a search.
        let shift = (last - first).bit_width().saturating_sub(keys.len().bit_width() + 2);
        let mut starts = vec![0; ((last >> shift) - (first >> shift)) as usize + 2];
        keys.iter().for_each(|key| starts[((key >> shift) - (first >> shift)) as usize + 1] += 1);
        (1..starts.len()).for_each(|bucket| starts[bucket] += starts[bucket - 1]);
        Self { first, last, max, shift, starts: starts.into(), members: Members::Sorted(keys.into()) }
    }

    pub fn count(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    /// A part of this set that finds the same as it for the ranks in `reach`.
    pub fn window(&self, reach: [u64; 2]) -> Self {
        let Members::Bits(words) = &self.members else { return self.clone() };
        let [low, high] = reach.map(|rank| rank.clamp(self.first, self.last) >> BUCKET_SHIFT);
        let (skipped, buckets) = ((low - (self.first >> BUCKET_SHIFT)) as usize, (high - low) as usize + 1);
        Self {
            first: self.first.max(low << BUCKET_SHIFT),
            last: self.last.min(high << BUCKET_SHIFT | 127),
            starts: self.starts.slice(skipped, buckets + 1),
            members: Members::Bits(words.slice(4 * skipped, 4 * buckets)),
            ..*self
        }
    }

    /// The position that `rank` has or would have, and whether it is a member.
    #[inline(always)]
    pub fn find(&self, rank: u64) -> (usize, bool) {
        if rank < self.first || rank > self.last {
            return (if rank < self.first { 0 } else { self.count() }, false);
        }
        let bucket = ((rank >> self.shift) - (self.first >> self.shift)) as usize;
        let start = self.starts[bucket] as usize;
        match &self.members {
            Members::Bits(words) => {
                let up_to_rank = bucket_bits(words, bucket) << (127 - rank % 128);
                (start + (up_to_rank << 1).count_ones() as usize, up_to_rank >> 127 == 1)
            }
            Members::Sorted(keys) => match keys[start..self.starts[bucket + 1] as usize].binary_search(&rank) {
                Ok(index) => (start + index, true),
                Err(index) => (start + index, false),
            },
        }
    }

    /// Replaces each rank by its position if it is a member, and by the number of members if not.
    pub fn locate(&self, ranks: &mut [u64]) {
        dispatch!(*SIMD, simd => self.locate_with(simd, ranks));
    }

    #[simd]
    fn locate_with<S: Simd>(&self, _: S, ranks: &mut [u64]) {
        let count = self.count() as u64;
        if self.is_a_range() {
            return ranks.iter_mut().for_each(|rank| *rank = rank.wrapping_sub(self.first).min(count));
        }
        for rank in ranks {
            let (position, found) = self.find(*rank);
            *rank = if found { position as u64 } else { count };
        }
    }

    /// Whether every rank from `first` to `last` is a member.
    pub fn is_a_range(&self) -> bool {
        self.last - self.first < self.count() as u64
    }

    /// Its members as closed ranges, in ascending order, unless they make more than `limit`.
    pub fn ranges(&self, limit: usize) -> Option<Vec<[u64; 2]>> {
        let ranges: Vec<_> = match &self.members {
            _ if self.is_a_range() => vec![[self.first, self.last]],
            Members::Sorted(keys) => {
                keys.chunk_by(|a, b| b - a == 1).map(|run| [run[0], run[run.len() - 1]]).take(limit + 1).collect()
            }
            Members::Bits(words) => {
                let origin = self.first >> BUCKET_SHIFT << BUCKET_SHIFT;
                let runs = BitSliceIterator::new(bytemuck::cast_slice(words), 0, 32 * words.len());
                runs.map(|(start, end)| [start, end - 1].map(|bit| origin + bit as u64)).take(limit + 1).collect()
            }
        };
        (ranges.len() <= limit).then_some(ranges)
    }

    /// Sets each flag to whether its rank is a member.
    #[inline(always)]
    pub fn flag_members(&self, ranks: &[u64], flags: &mut [u8]) {
        let rows = flags.iter_mut().zip(ranks);
        let Members::Bits(words) = &self.members else {
            return rows.for_each(|(flag, &rank)| *flag = self.find(rank).1.into());
        };
        let (words, first_word, last_word) = (&words[..], (self.first >> BUCKET_SHIFT) * 4, words.len() as u64 - 1);
        for (flag, &rank) in rows {
            let word = (rank / 32).wrapping_sub(first_word);
            *flag = (words[word.min(last_word) as usize] >> (rank % 32)) as u8 & u8::from(word <= last_word);
        }
    }

    /// How many members lie in `first..=last`.
    pub fn count_between(&self, first: u64, last: u64) -> usize {
        let (end, found) = self.find(last);
        end + usize::from(found) - self.find(first).0
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::program::{KeyCollector, RankSet};

    #[test]
    fn both_layouts_agree_with_a_sorted_list() {
        let (mut rng, mut bitmaps) = (StdRng::seed_from_u64(0), 0);
        for _ in 0..300 {
            let span = u64::MAX >> rng.random_range(0..64u32).max(rng.random_range(0..64));
            let base = [0, (u64::MAX - span) / 3, u64::MAX - span][rng.random_range(0..3)];
            let count = [0, 1, 2, 40, 900][rng.random_range(0..5)];
            let mut keys: Vec<u64> = (0..count).map(|_| base + rng.random_range(0..=span)).collect();
            let tested_rows = [0, 1 << 23][rng.random_range(0..2)];
            let collector = KeyCollector::new([base, base + span], u64::MAX, rng.random_range(0..2000), tested_rows);
            keys.chunks(77).for_each(|part| collector.add(part));
            let set = collector.finish(Vec::new());
            bitmaps += usize::from(matches!(set.members, Members::Bits(_)));
            keys.sort_unstable();
            keys.dedup();
            let ranges = RankSet::new(keys.iter().map(|&key| [key; 2]).collect(), u64::MAX, false).ranges().to_vec();
            assert_eq!(set.ranges(30), Some(ranges).filter(|ranges| ranges.len() <= 30));
            let near = keys.iter().flat_map(|key| [key.wrapping_sub(1), *key, key.wrapping_add(33)]);
            let probes: Vec<_> = near.chain([0, u64::MAX]).collect();
            let (mut flags, mut located) = (vec![0; probes.len()], probes.clone());
            set.flag_members(&probes, &mut flags);
            set.locate(&mut located);
            for ((&probe, flag), located) in probes.iter().zip(flags).zip(located) {
                let (position, found) = (keys.partition_point(|&key| key < probe), keys.contains(&probe));
                assert_eq!((set.find(probe), flag == 1), ((position, found), found));
                assert_eq!(set.window([probe, probe.saturating_add(200)]).find(probe), (position, found));
                assert_eq!(located as usize, if found { position } else { keys.len() });
            }
        }
        assert!((50..250).contains(&bitmaps));
    }
}
