//! The keys of one side of a join, as ranks of the column that they are matched with.

use std::sync::atomic::{AtomicU32, Ordering};

use datafusion::arrow::array::{Array, UInt64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use rayon::prelude::*;

use crate::column::{SIMD, bits_for};

/// A bitmap may spend this many bits on each key. Sparser keys are listed instead.
const BITS_PER_KEY: u64 = 256;
/// It may also be as large as one plane of the rows that it will test, up to this many bits.
const MAX_SPARSE_BITS: u64 = 1 << 26;
const WORDS_PER_JOB: usize = 1 << 12;

#[derive(Debug)]
pub(crate) enum Members {
    /// One word for each bucket of 32 ranks.
    Bits(Vec<u32>),
    Sorted(Vec<u64>),
}

/// Fewer than 2^32 of the ranks `0..=max`. A member's *position* is how many members lie below it.
///
/// Ranks fall into buckets by their leading bits, so a position costs one read of `starts` and
/// then a bit count or a short search. `cl/keys.cl` reads the same layout.
#[derive(Debug)]
pub(crate) struct KeySet {
    pub first: u64,
    pub last: u64,
    pub max: u64,
    pub shift: u32,
    /// The members before each bucket from that of `first` on, and then all of them.
    pub starts: Vec<u32>,
    pub members: Members,
}

/// Sets are large and shared, so each is equal to itself alone.
impl PartialEq for KeySet {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

fn for_each_rank(ranks: &UInt64Array, mut visit: impl FnMut(u64)) {
    match ranks.nulls() {
        None => ranks.values().iter().for_each(|&rank| visit(rank)),
        Some(nulls) => nulls.valid_indices().for_each(|row| visit(ranks.value(row))),
    }
}

/// Zeros that several threads fill.
pub(crate) fn filled(words: usize, fill: impl FnOnce(&[AtomicU32])) -> Vec<u32> {
    let words: Vec<_> = (0..words).map(|_| AtomicU32::new(0)).collect();
    fill(&words);
    words.into_iter().map(AtomicU32::into_inner).collect()
}

#[simd]
fn count_before<S: Simd>(_: S, words: &[u32]) -> Vec<u32> {
    let (mut starts, mut count) = (vec![0; words.len() + 1], 0);
    for (start, word) in starts[1..].iter_mut().zip(words) {
        count += word.count_ones();
        *start = count;
    }
    starts
}

impl KeySet {
    /// The ranks in `parts` but for NULLs, which may repeat. `rows` is how many rows the set will test.
    pub fn new(parts: &[UInt64Array], max: u64, rows: usize) -> Self {
        let hull = |ranks: &UInt64Array| {
            let (mut first, mut last) = (u64::MAX, 0);
            for_each_rank(ranks, |rank| (first, last) = (first.min(rank), last.max(rank)));
            (first, last)
        };
        let (first, last) = parts.par_iter().map(hull).reduce(|| (u64::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        let count: usize = parts.iter().map(|ranks| ranks.len() - ranks.null_count()).sum();
        if count == 0 || last - first > (count as u64 * BITS_PER_KEY).max(MAX_SPARSE_BITS.min(rows as u64)) {
            let mut keys = Vec::with_capacity(count);
            parts.iter().for_each(|ranks| for_each_rank(ranks, |rank| keys.push(rank)));
            keys.par_sort_unstable();
            keys.dedup();
            return Self::of_sorted(keys, max);
        }
        let words = filled((last / 32 - first / 32 + 1) as usize, |words| {
            parts.par_iter().for_each(|ranks| {
                // Keys mostly come in order, so that one atomic write serves many.
                let (mut index, mut bits) = (0, 0);
                for_each_rank(ranks, |rank| {
                    let next = (rank / 32 - first / 32) as usize;
                    if next != index {
                        words[index].fetch_or(bits, Ordering::Relaxed);
                        (index, bits) = (next, 0);
                    }
                    bits |= 1 << (rank % 32);
                });
                words[index].fetch_or(bits, Ordering::Relaxed);
            });
        });
        Self::of_bits(first / 32, words, max)
    }

    fn of_bits(first_word: u64, mut words: Vec<u32>, max: u64) -> Self {
        let (Some(start), Some(end)) =
            (words.iter().position(|&word| word != 0), words.iter().rposition(|&word| word != 0))
        else {
            return Self::of_sorted(Vec::new(), max);
        };
        let first = (first_word + start as u64) * 32 + u64::from(words[start].trailing_zeros());
        let last = (first_word + end as u64) * 32 + u64::from(words[end].ilog2());
        words.truncate(end + 1);
        words.drain(..start);
        let starts = dispatch!(*SIMD, simd => count_before(simd, &words));
        Self { first, last, max, shift: 5, starts, members: Members::Bits(words) }
    }

    fn of_sorted(keys: Vec<u64>, max: u64) -> Self {
        let (first, last) = (keys.first().copied().unwrap_or(0), keys.last().copied().unwrap_or(0));
        // Most buckets are then empty, which rules a rank out without a search.
        let shift = bits_for(last - first).saturating_sub(bits_for(keys.len() as u64) + 2);
        let mut starts = vec![0; ((last >> shift) - (first >> shift)) as usize + 2];
        keys.iter().for_each(|key| starts[((key >> shift) - (first >> shift)) as usize + 1] += 1);
        (1..starts.len()).for_each(|bucket| starts[bucket] += starts[bucket - 1]);
        Self { first, last, max, shift, starts, members: Members::Sorted(keys) }
    }

    pub fn count(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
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
                let (word, bit) = (words[bucket], 1u32 << (rank % 32));
                (start + (word & (bit - 1)).count_ones() as usize, word & bit != 0)
            }
            Members::Sorted(keys) => match keys[start..self.starts[bucket + 1] as usize].binary_search(&rank) {
                Ok(index) => (start + index, true),
                Err(index) => (start + index, false),
            },
        }
    }

    /// Calls `visit` with each row of `ranks` that is not NULL, and its position.
    pub fn for_each_position(&self, ranks: &UInt64Array, visit: impl FnMut(usize, usize)) {
        dispatch!(*SIMD, simd => self.visit_positions(simd, ranks, visit));
    }

    #[simd]
    fn visit_positions<S: Simd>(&self, _: S, ranks: &UInt64Array, mut visit: impl FnMut(usize, usize)) {
        for (row, &rank) in ranks.values().iter().enumerate() {
            if ranks.is_valid(row) {
                visit(row, self.find(rank).0);
            }
        }
    }

    /// Sets each flag to whether its rank is a member.
    #[inline(always)]
    pub fn flag_members(&self, ranks: &[u64], flags: &mut [u8]) {
        let rows = flags.iter_mut().zip(ranks);
        let Members::Bits(words) = &self.members else {
            return rows.for_each(|(flag, &rank)| *flag = self.find(rank).1.into());
        };
        let (first_word, last_word) = (self.first / 32, words.len() as u64 - 1);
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

    /// The members whose positions are set in `kept`.
    pub fn subset(&self, kept: &BooleanBuffer) -> Self {
        match &self.members {
            Members::Sorted(keys) => Self::of_sorted(kept.set_indices().map(|at| keys[at]).collect(), self.max),
            Members::Bits(words) => {
                let thin_out = |(&word, &start): (&u32, &u32)| {
                    let (mut rest, mut left, mut position) = (word, 0, start as usize);
                    while rest != 0 {
                        left |= (rest & rest.wrapping_neg()) * u32::from(kept.value(position));
                        (rest, position) = (rest & (rest - 1), position + 1);
                    }
                    left
                };
                let words = words.par_iter().zip(&self.starts).with_min_len(WORDS_PER_JOB).map(thin_out);
                Self::of_bits(self.first / 32, words.collect(), self.max)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn both_layouts_agree_with_a_sorted_list() {
        let (mut rng, mut bitmaps) = (StdRng::seed_from_u64(0), 0);
        for _ in 0..300 {
            let span = u64::MAX >> rng.random_range(0..64u32).max(rng.random_range(0..64));
            let base = [0, (u64::MAX - span) / 3, u64::MAX - span][rng.random_range(0..3)];
            let count = [0, 1, 2, 40, 900][rng.random_range(0..5)];
            let mut keys: Vec<u64> = (0..count).map(|_| base + rng.random_range(0..=span)).collect();
            let parts: Vec<UInt64Array> =
                keys.chunks(77).map(|part| part.iter().copied().map(Some).chain([None]).collect()).collect();
            let whole = KeySet::new(&parts, u64::MAX, 0);
            bitmaps += usize::from(matches!(whole.members, Members::Bits(_)));
            keys.sort_unstable();
            keys.dedup();
            let near = keys.iter().flat_map(|key| [key.wrapping_sub(1), *key, key.wrapping_add(33)]);
            let probes: Vec<_> = near.chain([0, u64::MAX]).collect();
            let kept: BooleanBuffer = keys.iter().map(|_| rng.random::<bool>()).collect();
            let fewer = (whole.subset(&kept), kept.set_indices().map(|position| keys[position]).collect());
            for (set, keys) in [(whole, keys), fewer] {
                let mut flags = vec![0; probes.len()];
                set.flag_members(&probes, &mut flags);
                for (probe, flag) in probes.iter().zip(flags) {
                    let expected = (keys.partition_point(|key| key < probe), keys.contains(probe));
                    assert_eq!((set.find(*probe), flag == 1), (expected, expected.1));
                }
            }
        }
        assert!((50..250).contains(&bitmaps));
    }
}
