//! What a replica knows of a code, and how bounds are relaxed to fit.

use std::sync::Arc;

use super::CodeRange;
use crate::column::low_bits;

/// A sketch replaces the leading bits only where it leaves this many times fewer rows undecided.
const SKETCH_GAIN: f64 = 4.0;
const MAX_SKETCH_BITS: u32 = 14;
/// Keeps a sketch's table far smaller than the planes that it describes.
const MIN_ROWS_PER_BUCKET: usize = 128;
const SAMPLES_PER_BUCKET: usize = 4;

/// An order-preserving map from codes to buckets. A replica holds each row's bucket number.
#[derive(Clone, Debug)]
pub(crate) struct Approximation {
    /// Planes in the replica.
    pub bits: u32,
    /// Bits in a code.
    pub width: u32,
    /// The first code of each bucket, chosen so that buckets hold equally many rows.
    /// Without it, a bucket is a code's leading bits.
    pub sketch: Option<Arc<[u64]>>,
}

/// A range test on bucket numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Relaxed {
    pub buckets: CodeRange,
    /// For each bound that cuts through its bucket, the first plane in which the bucket's codes differ.
    pub resume: [Option<u32>; 2],
}

/// What refinement needs to finish a range test that a device left undecided.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tie {
    pub column: usize,
    pub range: CodeRange,
    pub resume: [Option<u32>; 2],
    /// Whether the predicate wants the rows outside the range.
    pub negated: bool,
}

impl Approximation {
    pub fn leading_bits(bits: u32, width: u32) -> Self {
        Self { bits: bits.min(width), width, sketch: None }
    }

    /// The better approximation in `bits` bits, judged on the `count` codes that `sample(count)` draws.
    pub fn choose(bits: u32, width: u32, rows: usize, sample: impl FnOnce(usize) -> Vec<u64>) -> Self {
        let leading = Self::leading_bits(bits, width);
        let sketch_bits = bits.min(MAX_SKETCH_BITS).min((rows / MIN_ROWS_PER_BUCKET).max(1).ilog2());
        if leading.is_whole() || sketch_bits < 3 {
            return leading;
        }
        let mut sample = sample(SAMPLES_PER_BUCKET << sketch_bits);
        sample.sort_unstable();
        // The chance that a bound drawn from the data shares its bucket with a given row.
        let same_bucket = |a: &u64, b: &u64| (a ^ b) >> leading.residual_bits() == 0;
        let pairs = |rows: usize| (rows * rows.saturating_sub(1)) as f64;
        let tied: f64 = sample.chunk_by(same_bucket).map(|bucket| pairs(bucket.len())).sum();
        if tied <= pairs(sample.len()) * SKETCH_GAIN / f64::from(1 << sketch_bits) {
            return leading;
        }
        let mut edges = vec![0];
        let quantiles = (1..1usize << sketch_bits).map(|bucket| sample[(bucket * sample.len()) >> sketch_bits]);
        for run in quantiles.collect::<Vec<_>>().chunk_by(u64::eq) {
            edges.push(run[0]);
            // A frequent code gets a bucket to itself, where nothing is undecided.
            edges.extend((run.len() > 1 && run[0] < low_bits(width)).then(|| run[0] + 1));
        }
        edges.dedup();
        Self { bits: (edges.len() - 1).bit_width(), width, sketch: Some(edges.into()) }
    }

    pub fn is_whole(&self) -> bool {
        self.residual_bits() == 0
    }

    /// How many of the code's own planes the replica holds.
    pub fn code_planes(&self) -> u32 {
        if self.sketch.is_some() { 0 } else { self.bits }
    }

    /// The bits of a code that cannot be read off the replica.
    pub fn residual_bits(&self) -> u32 {
        self.width - self.code_planes()
    }

    #[inline]
    pub fn bucket(&self, code: u64) -> u64 {
        match &self.sketch {
            Some(edges) => edges.partition_point(|&edge| edge <= code) as u64 - 1,
            None => code.unbounded_shr(self.residual_bits()),
        }
    }

    /// The first and last code of a bucket.
    fn codes(&self, bucket: u64) -> [u64; 2] {
        match &self.sketch {
            Some(edges) => {
                [edges[bucket as usize], edges.get(bucket as usize + 1).map_or(low_bits(self.width), |next| next - 1)]
            }
            None => {
                let first = bucket.unbounded_shl(self.residual_bits());
                [first, first | low_bits(self.residual_bits())]
            }
        }
    }

    pub fn relax(&self, range: CodeRange) -> Relaxed {
        let (first, last) = (self.bucket(range.first), self.bucket(range.last));
        let resume = |bound: u64, bucket: u64, side: usize| {
            let codes = self.codes(bucket);
            (codes[side] != bound).then(|| self.width - (codes[0] ^ codes[1]).bit_width())
        };
        Relaxed {
            buckets: CodeRange {
                first,
                last: if range.last == low_bits(self.width) { low_bits(self.bits) } else { last },
                width: self.bits,
            },
            resume: [resume(range.first, first, 0), resume(range.last, last, 1)],
        }
    }

    /// Moves the bounds to bucket edges, outwards or inwards. `None` where nothing is left.
    pub fn round(&self, range: CodeRange, widen: bool) -> Option<CodeRange> {
        let [low, high] = [range.first, range.last].map(|bound| self.codes(self.bucket(bound)));
        let first = if widen || low[0] == range.first { low[0] } else { low[1].checked_add(1)? };
        let last = if widen || high[1] == range.last { high[1] } else { high[0].checked_sub(1)? };
        (first <= last).then_some(CodeRange { first, last, ..range })
    }
}
