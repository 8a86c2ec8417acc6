//! One array's keys, held compactly until its segment is full and its encoding is known.

use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, i256};
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::encoding::{Encoding, ExactDivisor, gcd};
use super::{Places, PlanesWriter, SIMD};

/// Keys stay below this in magnitude, so that their differences fit an `i128`.
const KEY_LIMIT: u128 = 1 << 126;

/// An integer type that Arrow stores.
pub(super) trait Integer: ArrowNativeType + Ord {
    fn to_key(self) -> Option<i128>;
    /// Wraps where the key does not fit.
    fn from_key(key: i128) -> Self;
    /// The lowest 64 bits, sign-extended.
    fn low_word(self) -> u64;
}

macro_rules! integers {
    ($($native:ty),*) => {$(
        impl Integer for $native {
            fn to_key(self) -> Option<i128> {
                Some(self.into())
            }
            #[inline(always)]
            fn from_key(key: i128) -> Self {
                key as Self
            }
            #[inline(always)]
            fn low_word(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64);

impl Integer for i256 {
    fn to_key(self) -> Option<i128> {
        self.to_i128()
    }
    fn from_key(key: i128) -> Self {
        Self::from_i128(key)
    }
    fn low_word(self) -> u64 {
        self.as_i128() as u64
    }
}

enum Offsets {
    U8(ScalarBuffer<u8>),
    U16(ScalarBuffer<u16>),
    U32(ScalarBuffer<u32>),
    U64(ScalarBuffer<u64>),
}

/// Runs `$body` on the buffer of whichever width `$offsets` holds.
macro_rules! with_offsets {
    ($offsets:expr, $buffer:ident => $body:expr) => {
        match $offsets {
            Offsets::U8($buffer) => $body,
            Offsets::U16($buffer) => $body,
            Offsets::U32($buffer) => $body,
            Offsets::U64($buffer) => $body,
        }
    };
}

/// A row's key is `encoding.base + (offset - bias)`, subtracting in the offsets' own width.
/// The bias lets a chunk borrow an Arrow buffer as it is.
pub(super) struct Chunk {
    offsets: Offsets,
    bias: u64,
    /// `None` where every row is NULL.
    pub encoding: Option<Encoding>,
    pub nulls: Option<NullBuffer>,
}

impl Chunk {
    /// `None` where the values span more than 64 bits.
    pub fn new<T: Integer>(values: &ScalarBuffer<T>, nulls: Option<NullBuffer>) -> Option<Self> {
        Self::of_filled(filled(values, nulls.as_ref()), nulls)
    }

    fn of_filled<T: Integer>(values: ScalarBuffer<T>, nulls: Option<NullBuffer>) -> Option<Self> {
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        if nulls.as_ref().is_some_and(|nulls| nulls.null_count() == values.len()) {
            let offsets = Offsets::U8(vec![0; values.len()].into());
            return Some(Self { offsets, bias: 0, encoding: None, nulls });
        }
        dispatch!(*SIMD, simd => narrow(simd, values, nulls))
    }

    /// `None` where the values have no [`Places`].
    pub fn of_digits(values: &ScalarBuffer<f64>, nulls: Option<NullBuffer>) -> Option<Self> {
        let (places, keys) = Places::find(&filled(values, nulls.as_ref()))?;
        let chunk = Self::of_filled(keys.into(), nulls)?;
        Some(Self { encoding: chunk.encoding.map(|encoding| Encoding { places: Some(places), ..encoding }), ..chunk })
    }

    pub fn rows(&self) -> usize {
        with_offsets!(&self.offsets, offsets => offsets.len())
    }

    pub fn bytes(&self) -> usize {
        with_offsets!(&self.offsets, offsets => offsets.inner().len())
    }

    /// The [`Encoding::union`] of all.
    pub fn common_encoding<'a>(chunks: impl IntoIterator<Item = &'a Self>) -> Option<Encoding> {
        let mut encodings = chunks.into_iter().filter_map(|chunk| chunk.encoding);
        let first = encodings.next().unwrap_or(Encoding::constant(0));
        encodings.try_fold(first, Encoding::union)
    }

    /// The rows' encoding, and their codes under it.
    pub fn codes(&self) -> (Encoding, Vec<u64>) {
        let encoding = self.encoding.unwrap_or(Encoding::constant(0));
        let step = ExactDivisor::new(encoding.step);
        let codes = with_offsets!(&self.offsets, offsets => {
            offsets.iter().map(|&raw| step.divide(unbias(raw, self.bias))).collect()
        });
        (encoding, codes)
    }

    /// Appends the rows' codes under `encoding`, a union that includes this chunk's.
    pub fn write(&self, encoding: &Encoding, writer: &mut PlanesWriter) {
        let (own_step, ranks) =
            self.encoding.map_or((1, Encoding::constant(0)), |own| (own.step, own.within(encoding)));
        with_offsets!(&self.offsets, offsets => {
            dispatch!(*SIMD, simd => write_codes(simd, offsets, self.bias, own_step, ranks, writer))
        });
    }
}

/// What lies under a NULL is arbitrary, and must not widen the codes, so it becomes another row's value.
fn filled<T: ArrowNativeType>(values: &ScalarBuffer<T>, nulls: Option<&NullBuffer>) -> ScalarBuffer<T> {
    let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) else { return values.clone() };
    let filler = nulls.valid_indices().next().map_or_default(|row| values[row]);
    let mut filled = values.to_vec();
    (!nulls.inner()).set_indices().for_each(|row| filled[row] = filler);
    filled.into()
}

#[inline(always)]
fn unbias<T: Integer>(raw: T, bias: u64) -> u64 {
    T::from_key(raw.low_word().wrapping_sub(bias).into()).low_word()
}

/// An offset divided by `step` is a code of `ranks`, whose key is written.
#[simd]
fn write_codes<S: Simd, T: Integer>(
    _: S,
    offsets: &[T],
    bias: u64,
    step: u64,
    ranks: Encoding,
    writer: &mut PlanesWriter,
) {
    let base = ranks.base as u64;
    if step == ranks.step {
        writer.extend(offsets, |raw| unbias(raw, bias).wrapping_add(base));
    } else {
        let divide = ExactDivisor::new(step).then_multiplying(ranks.step);
        writer.extend(offsets, |raw| divide(unbias(raw, bias)).wrapping_add(base));
    }
}

#[simd]
fn narrow<S: Simd, T: Integer>(_: S, values: ScalarBuffer<T>, nulls: Option<NullBuffer>) -> Option<Chunk> {
    let (mut min, mut max) = (*values.first()?, values[0]);
    for &value in values.iter() {
        (min, max) = (min.min(value), max.max(value));
    }
    let key = |value: T| value.to_key().filter(|key| key.unsigned_abs() < KEY_LIMIT);
    let base = key(min)?;
    let span = u64::try_from(key(max)? - base).ok()?;
    let step = common_step(&values, min.low_word(), span);
    let (offsets, bias) = if span <= u8::MAX.into() {
        store(values, min, Offsets::U8)
    } else if span <= u16::MAX.into() {
        store(values, min, Offsets::U16)
    } else if span <= u32::MAX.into() {
        store(values, min, Offsets::U32)
    } else {
        store(values, min, Offsets::U64)
    };
    Some(Chunk { offsets, bias, encoding: Some(Encoding { base, step, max_code: span / step, places: None }), nulls })
}

/// The greatest common divisor of the values' distances from `min`.
#[inline(always)]
fn common_step<T: Integer>(values: &[T], min: u64, span: u64) -> u64 {
    let mut step = span.max(1);
    let mut divisor = ExactDivisor::new(step);
    for block in values.chunks(64) {
        let distances = block.iter().map(|value| value.low_word().wrapping_sub(min));
        if step == 1 {
            break;
        } else if !distances.clone().fold(true, |all, distance| all & divisor.divides(distance)) {
            step = distances.fold(step, gcd);
            divisor = ExactDivisor::new(step);
        }
    }
    step
}

#[inline(always)]
fn store<T: Integer, U: Integer>(
    values: ScalarBuffer<T>,
    min: T,
    wrap: fn(ScalarBuffer<U>) -> Offsets,
) -> (Offsets, u64) {
    if size_of::<T>() == size_of::<U>() {
        return (wrap(values.into_inner().into()), min.low_word());
    }
    let mut offsets = vec![U::default(); values.len()];
    for (offset, value) in offsets.iter_mut().zip(values.iter()) {
        *offset = U::from_key(value.low_word().into());
    }
    (wrap(offsets.into()), min.low_word())
}
