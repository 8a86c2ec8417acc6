//! Folds one vector of words into totals: all into one, by masked passes for a few groups, or row by row.

use std::ops::Add;

use fearless_simd::prelude::*;

use crate::program::Fold;

#[inline(always)]
pub(super) fn scatter(fold: Fold, totals: &mut [u128], cells: &[u32], words: &[u64]) {
    for (&cell, &word) in cells.iter().zip(words) {
        let total = &mut totals[cell as usize];
        *total = fold.merge(*total, word.into());
    }
}

#[inline(always)]
pub(super) fn reduce_vector(fold: Fold, words: &[u64]) -> u128 {
    let Fold::FloatSum(_) = fold else { return reduce(fold, words.iter().copied()) };
    // The compiler may not reorder a sum of floats, so the lanes are spelled out.
    let (mut lanes, (rows, rest)) = ([0.0; 16], words.as_chunks::<16>());
    for row in rows {
        lanes.iter_mut().zip(row).for_each(|(lane, &word)| *lane += f64::from_bits(word));
    }
    reduce(fold, lanes.into_iter().map(f64::to_bits).chain(rest.iter().copied()))
}

#[inline(always)]
fn reduce(fold: Fold, words: impl Iterator<Item = u64>) -> u128 {
    let (mut low, mut high) = (0u64, 0u64);
    match fold {
        // The halves of a vector's words cannot overflow, so their sums need no carry.
        Fold::Count | Fold::Sum(_) => {
            words.for_each(|word| (low, high) = (low + (word & 0xFFFF_FFFF), high + (word >> 32)))
        }
        Fold::Max(_) => words.for_each(|word| low = low.max(word)),
        Fold::FloatSum(_) => low = words.fold(0.0, |sum, word| sum + f64::from_bits(word)).to_bits(),
    }
    u128::from(low) + (u128::from(high) << 32)
}

/// Each row's group, where there are 64 at most.
pub(super) struct FewGroups<'a> {
    wide: &'a [u64],
    narrow: &'a [u32],
    /// A bit for each group that has a row.
    present: u64,
}

impl<'a> FewGroups<'a> {
    #[inline(always)]
    pub fn new(groups: &'a [u64], scratch: &'a mut Vec<u32>) -> Self {
        let present = groups.iter().fold(0, |present, group| present | 1 << (group % 64));
        Self { wide: groups, narrow: narrowed(groups, scratch), present }
    }

    /// Folds `words` into each group's total, which are `stride` apart. Small words take narrow lanes.
    #[inline(always)]
    pub fn fold<S: Simd>(
        &self,
        simd: S,
        (fold, words): (Fold, &[u64]),
        (totals, stride): (&mut [u128], usize),
        scratch: &mut Vec<u32>,
    ) {
        let carries = if let Fold::Max(_) = fold { 0 } else { words.len().next_power_of_two().ilog2() };
        let bits = words.iter().fold(0u64, |all, word| all | word).bit_width() + carries;
        let is_narrow = bits <= 32 && !matches!(fold, Fold::FloatSum(_));
        let narrow = if is_narrow { narrowed(words, scratch) } else { &[] };
        for (group, total) in (0..64u32).zip(totals.iter_mut().step_by(stride)) {
            let (narrow, wide) = ((narrow, self.narrow, group), (words, self.wide, u64::from(group)));
            let found = match fold {
                _ if self.present >> group & 1 == 0 => continue,
                Fold::Max(_) if is_narrow => masked_pass(simd, fold, narrow, S::u32s::max),
                Fold::Max(_) => masked_pass(simd, fold, wide, S::u64s::max),
                Fold::FloatSum(_) => masked_pass(simd, fold, wide, add_floats::<S>),
                _ if is_narrow => masked_pass(simd, fold, narrow, <S::u32s as Add>::add),
                _ if bits <= 64 => masked_pass(simd, fold, wide, <S::u64s as Add>::add),
                _ => reduce(fold, members(wide)),
            };
            *total = fold.merge(*total, found);
        }
    }
}

#[inline(always)]
fn narrowed<'a>(words: &[u64], halves: &'a mut Vec<u32>) -> &'a [u32] {
    halves.resize(words.len(), 0);
    halves.iter_mut().zip(words).for_each(|(half, &word)| *half = word as u32);
    halves
}

#[inline(always)]
fn add_floats<S: Simd>(a: S::u64s, b: S::u64s) -> S::u64s {
    let [a, b]: [S::f64s; 2] = [Bytes::from_bytes(a.to_bytes()), Bytes::from_bytes(b.to_bytes())];
    Bytes::from_bytes((a + b).to_bytes())
}

/// Words, their rows' groups, and the group that is wanted.
type Pass<'a, T> = (&'a [T], &'a [T], T);

/// The wanted group's words, and zeros for the others.
#[inline(always)]
fn members<T: Copy + PartialEq + Into<u64>>((words, groups, wanted): Pass<T>) -> impl Iterator<Item = u64> {
    words.iter().zip(groups).map(move |(&word, &group)| if group == wanted { word.into() } else { 0 })
}

/// `combine` is `fold` on each lane, and does not overflow. The compiler leaves such a maximum scalar.
#[inline(always)]
fn masked_pass<S: Simd, V: SimdInt<S, Element: PartialEq + Into<u64> + From<u8>>>(
    simd: S,
    fold: Fold,
    (words, groups, wanted): Pass<V::Element>,
    combine: impl Fn(V, V) -> V,
) -> u128 {
    let (words, groups) = (words.chunks_exact(V::LEN), groups.chunks_exact(V::LEN));
    let (rest, zero) = (members((words.remainder(), groups.remainder(), wanted)), V::splat(simd, 0.into()));
    let mut lanes = zero;
    for (words, groups) in words.zip(groups) {
        lanes = combine(lanes, V::from_slice(simd, groups).simd_eq(wanted).select(V::from_slice(simd, words), zero));
    }
    fold.merge(reduce(fold, lanes.as_slice().iter().map(|&lane| lane.into())), reduce(fold, rest))
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;
    use rand::prelude::*;

    use super::*;
    use crate::column::{SIMD, low_bits};

    #[test]
    fn masked_passes_agree_with_scattering_where_sums_just_fit_or_not() {
        let mut rng = StdRng::seed_from_u64(0);
        for (bits, rows) in (0..=64).flat_map(|bits| [0, 1, 17, 512, 2048].map(|rows| (bits, rows))) {
            let words: Vec<_> =
                (0..rows).map(|_| low_bits(bits) ^ (rng.random::<u64>() & low_bits(bits / 2))).collect();
            let groups: Vec<_> = (0..rows).map(|_| if rng.random_bool(0.95) { 1 } else { 3 }).collect();
            let cells: Vec<_> = groups.iter().map(|&group| 2 * group as u32).collect();
            let floats: Vec<_> = words.iter().map(|&word| f64::from(word as u16).to_bits()).collect();
            for (fold, words) in [(Fold::Sum(0), &words), (Fold::Max(0), &words), (Fold::FloatSum(0), &floats)] {
                let ([mut found, mut expected], mut narrow) = ([[0; 8]; 2], Vec::new());
                scatter(fold, &mut expected, &cells, words);
                let groups = FewGroups::new(&groups, &mut narrow);
                dispatch!(*SIMD, simd => groups.fold(simd, (fold, words), (&mut found, 2), &mut Vec::new()));
                assert_eq!(found, expected, "{fold:?} of {rows} words of {bits} bits");
                assert_eq!(reduce_vector(fold, words), fold.merge(expected[2], expected[6]));
            }
        }
    }
}
