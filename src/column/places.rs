//! Doubles with few decimal places, such as prices, whose digits make far narrower keys than their bits do.

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::{SIMD, float_from_key, float_key};

/// Decimals with this many digits give different doubles.
const MAX_DIGITS: u32 = 15;
/// Adding a key to this as a double adds it to the double's bits, which converts with any vector instructions.
const BIAS: f64 = (3u64 << 51) as f64;
/// Values tried at a time, so that too few places fail early.
const BLOCK: usize = 64;

/// The decimal places of some doubles, held as a power of ten. A key stands for the double nearest to `key / power`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Places(u64);

impl Places {
    /// Those of whole numbers.
    pub const ZERO: Self = Self(1);
    /// Keys stay below this in magnitude.
    pub const KEY_LIMIT: i64 = 10i64.pow(MAX_DIGITS);

    /// The fewest that give back every bit of `values`, and their keys. NaN, infinities and -0.0 have none.
    pub(super) fn find(values: &[f64]) -> Option<(Self, Vec<i64>)> {
        let mut keys = vec![0; values.len()];
        let places = (0..=MAX_DIGITS).map(|places| Self(10u64.pow(places))).find(|places| {
            let mut blocks = values.chunks(BLOCK).zip(keys.chunks_mut(BLOCK));
            blocks.all(|(values, keys)| dispatch!(*SIMD, simd => find_keys(simd, values, places.divisor(), keys)))
        })?;
        Some((places, keys))
    }

    #[inline(always)]
    pub fn divisor(self) -> f64 {
        self.0 as f64
    }

    /// What a key is multiplied by to have `more` places, if they are no fewer.
    pub(super) fn factor_to(self, more: Self) -> Option<u64> {
        (more >= self).then(|| more.0 / self.0)
    }

    /// The double that `key` stands for.
    #[inline(always)]
    pub fn double(self, key: i64) -> f64 {
        (f64::from_bits(BIAS.to_bits().wrapping_add_signed(key)) - BIAS) / self.divisor()
    }

    /// Its [`float_key`].
    pub fn float_key(self, key: i128) -> i128 {
        float_key(self.double(key as i64)).into()
    }

    /// The closed range of the keys whose [`Self::float_key`] lies in the given one.
    pub fn keys_between(self, [first, last]: [i128; 2]) -> [i128; 2] {
        let reach = [-Self::KEY_LIMIT, Self::KEY_LIMIT].map(|key| self.float_key(key.into()));
        let nearest = |key: i128| (float_from_key(key.clamp(reach[0], reach[1]) as i64, 8) * self.divisor()).round();
        let [lower, upper] = [first, last].map(|key| nearest(key) as i128);
        [lower + i128::from(self.float_key(lower) < first), upper - i128::from(self.float_key(upper) > last)]
    }
}

#[simd]
fn find_keys<S: Simd>(_: S, values: &[f64], divisor: f64, keys: &mut [i64]) -> bool {
    let mut wrong_bits = 0;
    for (key, &value) in keys.iter_mut().zip(values) {
        let biased = value * divisor + BIAS;
        let digits = if (biased - BIAS).abs() < Places::KEY_LIMIT as f64 { biased - BIAS } else { 0.0 };
        *key = biased.to_bits().wrapping_sub(BIAS.to_bits()) as i64;
        wrong_bits |= (digits / divisor).to_bits() ^ value.to_bits();
    }
    wrong_bits == 0
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn parsed_decimals_come_back_whole_and_keep_their_order() {
        let mut rng = StdRng::seed_from_u64(0);
        for (places, digits) in (0..=MAX_DIGITS).flat_map(|places| (1..=15).map(move |digits| (places, digits))) {
            let greatest = 10i64.pow(digits) - 1;
            let mut keys = vec![0, greatest, -greatest];
            keys.extend((0..300).map(|_| rng.random_range(-greatest..=greatest)));
            let values: Vec<f64> = keys.iter().map(|key| format!("{key}e-{places}").parse().unwrap()).collect();
            let places = Places(10u64.pow(places));
            assert_eq!(Places::find(&values), Some((places, keys.clone())));
            assert_eq!(Vec::from_iter(keys.iter().map(|&key| places.double(key))), values);
            for key in keys.into_iter().map(i128::from) {
                let exact = places.float_key(key);
                assert_eq!(places.keys_between([exact, exact]), [key, key]);
                assert_eq!(places.keys_between([exact + 1, exact - 1]), [key + 1, key - 1]);
            }
        }
    }

    #[test]
    fn other_doubles_have_no_places() {
        for odd in [-0.0, f64::NAN, -f64::NAN, f64::INFINITY, 1.0 / 3.0, 0.1 + 0.2, 1e15, -1e300, 1e-16, 5e-324] {
            assert_eq!(Places::find(&[vec![0.0; BLOCK], vec![odd]].concat()), None, "{odd}");
        }
        assert_eq!(Places::find(&[1e14, 0.5]), None);
    }
}
