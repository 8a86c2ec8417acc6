//! The map between keys and dense unsigned codes.

use std::sync::Arc;

use super::Places;

/// A word with its lowest `bits` bits set.
pub(crate) fn low_bits(bits: u32) -> u64 {
    u64::MAX.unbounded_shr(u64::BITS - bits)
}

pub(super) fn gcd(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// `key = base + code * step` for codes up to `max_code`. The keys span less than 2^64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Encoding {
    pub base: i128,
    pub step: u64,
    pub max_code: u64,
    /// For doubles whose keys are their digits.
    pub places: Option<Places>,
}

impl Encoding {
    /// The encoding of one key alone.
    pub const fn constant(key: i128) -> Self {
        Self { base: key, step: 1, max_code: 0, places: None }
    }

    /// The same codes for the same values, where keys have these `places`. `None` where the values have no such keys.
    pub fn with_places(self, places: Option<Places>) -> Option<Self> {
        // Zero has the same key with any places, and with none.
        if self.places == places || (self.base, self.max_code) == (0, 0) {
            return Some(Self { places, ..self });
        }
        let factor = self.places?.factor_to(places?)?;
        let [base, last] = [self.base, self.max_key()].map(|key| key * i128::from(factor));
        let fits = base.abs().max(last.abs()) < Places::KEY_LIMIT.into();
        fits.then(|| Self { base, step: self.step * factor, places, ..self })
    }

    /// Both, with keys that compare like their values.
    pub fn aligned(both: [Self; 2]) -> Option<[Self; 2]> {
        let places = both[0].places.max(both[1].places);
        Some([both[0].with_places(places)?, both[1].with_places(places)?])
    }

    /// The narrowest encoding that holds the values of both, if they can be [`Self::aligned`] and 64 bits are enough.
    pub fn union(self, other: Self) -> Option<Self> {
        let both @ [this, other] = Self::aligned([self, other])?;
        let base = this.base.min(other.base);
        let span = u64::try_from(this.max_key().max(other.max_key()).checked_sub(base)?).ok()?;
        let steps = both.map(|part| if part.max_code == 0 { 0 } else { part.step });
        let step = gcd(gcd(steps[0], steps[1]), this.base.abs_diff(other.base) as u64).max(1);
        Some(Self { base, step, max_code: span / step, ..this })
    }

    pub fn width(&self) -> u32 {
        self.max_code.bit_width()
    }

    pub fn key(&self, code: u64) -> i128 {
        self.base + i128::from(code * self.step)
    }

    pub fn max_key(&self) -> i128 {
        self.key(self.max_code)
    }

    pub fn code(&self, key: i128) -> Option<u64> {
        self.codes_between(key, key).map(|(code, _)| code)
    }

    /// The first and last code whose key lies in `first..=last`, if there is any.
    pub fn codes_between(&self, first: i128, last: i128) -> Option<(u64, u64)> {
        let (first, last) = (first.max(self.base), last.min(self.max_key()));
        if first > last {
            return None;
        }
        let (first, last) = ((first - self.base) as u64, (last - self.base) as u64);
        if self.step == 1 {
            return Some((first, last));
        }
        Some((first.div_ceil(self.step), last / self.step)).filter(|(first, last)| first <= last)
    }

    /// This encoding with the codes of `wider` as its keys. `wider` is a union that includes it.
    pub fn within(&self, wider: &Self) -> Self {
        let Self { base, step, max_code, .. } = self.with_places(wider.places).unwrap_or(*self);
        let base = (base - wider.base) as u64 / wider.step;
        Self { base: base.into(), step: (step / wider.step).max(1), max_code, places: None }
    }
}

/// Turns the codes of one column into those that the same values have in another.
#[derive(Clone)]
pub(crate) enum Recoding {
    Numbers {
        from: Encoding,
        to: Encoding,
    },
    /// For each code: the other's, or `u64::MAX`.
    Strings(Arc<[u64]>),
}

impl Recoding {
    /// The first and the last code whose value lies within the other's bounds.
    pub fn sources(&self) -> Option<(u64, u64)> {
        match self {
            Self::Numbers { from, to } => from.codes_between(to.base, to.max_key()),
            Self::Strings(table) => Some((0, table.len().checked_sub(1)? as u64)),
        }
    }

    /// The least and the greatest of the other's codes that the codes `first..=last` may get.
    pub fn targets(&self, [first, last]: [u64; 2]) -> Option<(u64, u64)> {
        match self {
            Self::Numbers { from, to } => to.codes_between(from.key(first), from.key(last)),
            Self::Strings(table) => {
                let found = table[first as usize..=last as usize].iter().copied().filter(|&code| code != u64::MAX);
                found.clone().min().zip(found.max())
            }
        }
    }

    /// Whether the other may lack one of the [`Self::sources`], which then gets more than its greatest code.
    pub fn may_miss(&self) -> bool {
        !matches!(self, Self::Numbers { to, .. } if to.step == 1)
    }

    /// Recodes `offset + scale * word`, which is one of the [`Self::sources`], for each word.
    #[inline(always)]
    pub fn apply(&self, words: &mut [u64], (scale, offset): (u64, u64)) {
        let (from, to) = match self {
            Self::Numbers { from, to } => (from, to),
            Self::Strings(table) => {
                return words.iter_mut().for_each(|word| *word = table[(offset + scale * *word) as usize]);
            }
        };
        let (step, shift) = (from.step.wrapping_mul(scale), (from.key(offset) - to.base) as u64);
        if (step, to.step) == (1, 1) {
            return words.iter_mut().for_each(|word| *word = word.wrapping_add(shift));
        }
        let divisor = ExactDivisor::new(to.step);
        words.iter_mut().for_each(|word| *word = divisor.divide(word.wrapping_mul(step).wrapping_add(shift)));
    }

    /// The same as a scale and an offset, modulo 2^64, where no number falls between the other's steps.
    pub fn linear(&self) -> Option<(u64, u64)> {
        let Self::Numbers { from, to } = self else { return None };
        let (distance, step) = (from.base - to.base, to.step);
        (from.step.is_multiple_of(step) && distance % i128::from(step) == 0)
            .then(|| (from.step / step, (distance / i128::from(step)) as u64))
    }
}

/// Division by a constant that is known to divide, at the cost of one multiplication.
#[derive(Clone, Copy)]
pub(super) struct ExactDivisor {
    shift: u32,
    inverse: u64,
    max_quotient: u64,
}

impl ExactDivisor {
    pub fn new(divisor: u64) -> Self {
        let shift = divisor.trailing_zeros();
        let odd = divisor >> shift;
        // Each Newton step doubles the correct bits of the inverse modulo 2^64, from three.
        let inverse = (0..5).fold(odd, |x, _| x.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(x))));
        Self { shift, inverse, max_quotient: u64::MAX / divisor }
    }

    #[inline(always)]
    pub fn divide(&self, multiple: u64) -> u64 {
        multiple.wrapping_mul(self.inverse).rotate_right(self.shift)
    }

    /// Divides a multiple, and multiplies the quotient by `factor` in the same multiplication.
    #[inline(always)]
    pub fn then_multiplying(self, factor: u64) -> impl Fn(u64) -> u64 + Copy {
        let factor = factor.wrapping_mul(self.inverse);
        move |multiple| (multiple >> self.shift).wrapping_mul(factor)
    }

    #[inline(always)]
    pub fn divides(&self, value: u64) -> bool {
        self.divide(value) <= self.max_quotient
    }
}
