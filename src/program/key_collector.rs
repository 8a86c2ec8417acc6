//! Gathers a set of keys, and chooses its layout.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use datafusion::arrow::buffer::{BooleanBuffer, ScalarBuffer};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::key_set::{BUCKET_SHIFT, BUCKETS_PER_JOB, KeySet};

/// A bitmap may spend this many bits on each key. Sparser keys are listed instead.
const BITS_PER_KEY: u64 = 256;
/// It may also be as large as one plane of the rows that it will test, up to this many bits.
const MAX_SPARSE_BITS: u64 = 1 << 26;

/// Gathers a [`KeySet`] from several threads, and from devices' bitmaps.
pub(crate) struct KeyCollector {
    /// The rank of the bitmap's first bit.
    pub origin: u64,
    /// The bitmap's size. `None` where the keys are too sparse for one.
    pub words: Option<usize>,
    max: u64,
    tested_rows: usize,
    marked: OnceLock<Vec<AtomicU32>>,
    listed: Mutex<Vec<u64>>,
}

fn suits_a_bitmap(span: u64, keys: usize, tested_rows: usize) -> bool {
    span <= (keys as u64 * BITS_PER_KEY).max(MAX_SPARSE_BITS.min(tested_rows as u64))
}

impl KeyCollector {
    /// For about `keys` ranks from `first` to `last`, which will test about `tested_rows` rows.
    pub fn new([first, last]: [u64; 2], max: u64, keys: usize, tested_rows: usize) -> Self {
        let buckets = ((last >> BUCKET_SHIFT) - (first >> BUCKET_SHIFT)) as usize + 1;
        let words = suits_a_bitmap(last - first, keys, tested_rows).then_some(4 * buckets);
        let origin = first >> BUCKET_SHIFT << BUCKET_SHIFT;
        Self { origin, words, max, tested_rows, marked: OnceLock::new(), listed: Mutex::default() }
    }

    /// Ranks may repeat.
    pub fn add(&self, ranks: &[u64]) {
        let Some(words) = self.words else { return self.listed.lock().extend_from_slice(ranks) };
        let words = self.marked.get_or_init(|| (0..words).map(|_| AtomicU32::new(0)).collect());
        // Keys mostly come in order, so that one atomic write serves many.
        for run in ranks.chunk_by(|a, b| a / 32 == b / 32) {
            let bits = run.iter().fold(0, |bits, rank| bits | 1 << (rank % 32));
            let word = &words[((run[0] - self.origin) / 32) as usize];
            // Threads would fight over the words of keys that repeat.
            if word.load(Ordering::Relaxed) & bits != bits {
                word.fetch_or(bits, Ordering::Relaxed);
            }
        }
    }

    /// The ranks that were added, and those in `bitmaps`, which have this collector's origin and size.
    pub fn finish(self, mut bitmaps: Vec<ScalarBuffer<u32>>) -> KeySet {
        let marked = self.marked.into_inner().map(|words| words.into_iter().map(AtomicU32::into_inner));
        bitmaps.extend(marked.map(|words| Vec::from_iter(words).into()));
        let union = |a: ScalarBuffer<u32>, b: ScalarBuffer<u32>| {
            let words = a.par_iter().zip(&*b).with_min_len(4 * BUCKETS_PER_JOB).map(|(a, b)| a | b);
            words.collect::<Vec<_>>().into()
        };
        let Some(words) = bitmaps.into_iter().reduce(union) else {
            let mut keys = self.listed.into_inner();
            keys.par_sort_unstable();
            keys.dedup();
            return KeySet::of_sorted(keys, self.max);
        };
        let set = KeySet::of_bits(self.origin, &words, self.max);
        if suits_a_bitmap(set.last - set.first, set.count(), self.tested_rows) {
            return set;
        }
        let bits = BooleanBuffer::new(words.inner().clone(), 0, 32 * words.len());
        KeySet::of_sorted(bits.set_indices().map(|bit| self.origin + bit as u64).collect(), self.max)
    }
}
