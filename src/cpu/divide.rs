//! Division by a constant, without the integer division that has no vector instruction.

use strength_reduce::StrengthReducedU64;

/// Smaller integers divide exactly as doubles. Adding one of them to this as a double adds it to the double's bits,
/// which converts both ways with any vector instructions.
const SMALL: u64 = 1 << 52;

/// Replaces each word by its quotient, or by its `REMAINDER`. The divisor is positive.
#[inline(always)]
pub(crate) fn divide<const REMAINDER: bool>(words: &mut [u64], divisor: u64) {
    let mut all = divisor;
    for word in &*words {
        all |= word;
    }
    if all >= SMALL {
        let divisor = StrengthReducedU64::new(divisor);
        return words.iter_mut().for_each(|word| *word = if REMAINDER { *word % divisor } else { *word / divisor });
    }
    let (divisor, bias) = (divisor as f64, SMALL as f64);
    for word in words {
        let dividend = f64::from_bits(*word | bias.to_bits()) - bias;
        let quotient = (dividend / divisor).trunc();
        *word = (bias + if REMAINDER { dividend - quotient * divisor } else { quotient }).to_bits() ^ bias.to_bits();
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn division_is_exact() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut numbers = vec![1, 2, 3, 1 << 32, SMALL - 2, SMALL - 1, SMALL, 2 * SMALL - 1, u64::MAX];
        numbers.extend((0..300).map(|_| (rng.random::<u64>() >> rng.random_range(0..64)).max(1)));
        for (&divisor, &number) in numbers.iter().flat_map(|divisor| numbers.iter().map(move |each| (divisor, each))) {
            // A rounded quotient would go wrong next to a multiple.
            for word in [-1, 0, 1].map(|step| (number - number % divisor).saturating_add_signed(step)) {
                let (mut quotient, mut remainder) = ([word], [word]);
                divide::<false>(&mut quotient, divisor);
                divide::<true>(&mut remainder, divisor);
                assert_eq!((quotient, remainder), ([word / divisor], [word % divisor]), "{word} / {divisor}");
            }
        }
    }
}
