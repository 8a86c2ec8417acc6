//! Between Arrow values and integer keys, for each type that decomposes.

use std::cmp::Ordering;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt16Array, new_null_array};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::{DataType, Float64Type, i256};
use datafusion::arrow::error::ArrowError;
use datafusion::common::ScalarValue;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::chunk::{Chunk, Integer};
use super::dictionary::Dictionary;
use super::encoding::ExactDivisor;
use super::{Decoder, Encoding, SIMD};

/// How a type's values are stored. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    Signed(usize),
    Unsigned(usize),
    Float(usize),
    Boolean,
    Text,
}

impl Layout {
    /// `None` for a type that does not decompose.
    pub fn of(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Boolean => Self::Boolean,
            Utf8 | LargeUtf8 | Utf8View => Self::Text,
            Dictionary(_, values) if values.is_string() => Self::Text,
            Float32 | Float64 => Self::Float(data_type.primitive_width()?),
            Float16 | Interval(_) => return None,
            _ if data_type.is_unsigned_integer() => Self::Unsigned(data_type.primitive_width()?),
            _ => Self::Signed(data_type.primitive_width()?),
        })
    }

    /// Whether the values are stored as integers, as dates and decimals are too.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Signed(_) | Self::Unsigned(_))
    }
}

/// Runs `$body` with `$native` naming the integer type that is as wide as `$layout`'s values.
macro_rules! with_integer {
    ($layout:expr, $native:ident => $body:expr) => {
        with_integer!(@arms $layout, $native, $body,
            Layout::Unsigned(1) => u8, Layout::Unsigned(2) => u16, Layout::Unsigned(4) => u32,
            Layout::Unsigned(_) => u64, Layout::Signed(1) => i8, Layout::Signed(2) => i16,
            Layout::Signed(4) | Layout::Float(4) => i32, Layout::Signed(8) | Layout::Float(_) => i64,
            Layout::Signed(16) => i128, _ => i256)
    };
    (@arms $layout:expr, $native:ident, $body:expr, $($pattern:pat => $type:ty),*) => {
        match $layout {
            $($pattern => {
                type $native = $type;
                $body
            })*
        }
    };
}
pub(super) use with_integer;

/// Maps a float's bits to an integer in IEEE 754 total order, and back.
#[inline(always)]
pub(super) fn flip_negative<T: Integer>(bits: T) -> T {
    let word = bits.low_word() as i64;
    let magnitude = i64::MAX >> (64 - 8 * size_of::<T>().min(8));
    T::from_key((word ^ ((word >> 63) & magnitude)).into())
}

/// The key of a `Float64`.
#[inline(always)]
pub(crate) fn float_key(value: f64) -> i64 {
    flip_negative(value.to_bits() as i64)
}

/// The value of a float key; `bytes` is the size of its type.
#[inline(always)]
pub(crate) fn float_from_key(key: i64, bytes: usize) -> f64 {
    if bytes == 4 {
        f32::from_bits(flip_negative(key as i32) as u32).into()
    } else {
        f64::from_bits(flip_negative(key) as u64)
    }
}

/// The key of a scalar, clamped to `i128`. `None` for NULL, strings and other types.
pub(crate) fn scalar_key(value: &ScalarValue) -> Option<i128> {
    use ScalarValue::*;
    match *value {
        Boolean(v) => v.map(i128::from),
        Int8(v) => v.map(i128::from),
        Int16(v) => v.map(i128::from),
        Int32(v) | Date32(v) | Time32Second(v) | Time32Millisecond(v) | Decimal32(v, ..) => v.map(i128::from),
        Int64(v) | Date64(v) | Time64Microsecond(v) | Time64Nanosecond(v) | Decimal64(v, ..) => v.map(i128::from),
        TimestampSecond(v, _) | TimestampMillisecond(v, _) => v.map(i128::from),
        TimestampMicrosecond(v, _) | TimestampNanosecond(v, _) => v.map(i128::from),
        DurationSecond(v) | DurationMillisecond(v) | DurationMicrosecond(v) | DurationNanosecond(v) => {
            v.map(i128::from)
        }
        UInt8(v) => v.map(i128::from),
        UInt16(v) => v.map(i128::from),
        UInt32(v) => v.map(i128::from),
        UInt64(v) => v.map(i128::from),
        Decimal128(v, ..) => v,
        Decimal256(v, ..) => v.map(|v| v.clamp(i256::from_i128(i128::MIN), i256::from_i128(i128::MAX)).as_i128()),
        Float32(v) => v.map(|v| flip_negative(v.to_bits() as i32).into()),
        Float64(v) => v.map(|v| float_key(v).into()),
        _ => None,
    }
}

fn integers<T: Integer>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// The narrowest encoding of an array's values, and each row's code. `None` for strings, and beyond 64 bits.
pub(crate) fn encode(array: &dyn Array) -> Option<(Encoding, Vec<u64>)> {
    let codec = Codec::new(array.data_type()).filter(|codec| codec.layout != Layout::Text)?;
    Some(codec.chunk(array)?.codes())
}

#[simd]
fn find_codes<S: Simd, T: Integer>(_: S, values: &[T], nulls: Option<&NullBuffer>, encoding: &Encoding) -> Vec<u64> {
    let (step, keys) = (ExactDivisor::new(encoding.step), encoding.base..=encoding.max_key());
    let distance = |value: T| value.low_word().wrapping_sub(encoding.base as u64);
    let is_known = |value: T| value.to_key().is_some_and(|key| keys.contains(&key)) && step.divides(distance(value));
    let (mut codes, [mut least, mut greatest]) =
        (vec![0; values.len()], [values.first().copied().unwrap_or_default(); 2]);
    for (code, &value) in codes.iter_mut().zip(values) {
        (*code, least, greatest) = (step.divide(distance(value)), least.min(value), greatest.max(value));
    }
    if nulls.is_some() || encoding.step > 1 || !is_known(least) || !is_known(greatest) {
        let mut kept = values
            .iter()
            .enumerate()
            .map(|(row, &value)| is_known(value) && nulls.is_none_or(|nulls| nulls.is_valid(row)));
        codes.retain(|_| kept.next() == Some(true));
    }
    codes
}

/// Converts one column of a table.
pub(crate) struct Codec {
    pub(super) data_type: DataType,
    pub(super) layout: Layout,
    pub(super) dictionary: Option<Dictionary>,
}

impl Codec {
    /// `None` for a type that does not decompose.
    pub fn new(data_type: &DataType) -> Option<Self> {
        let layout = Layout::of(data_type)?;
        let dictionary = (layout == Layout::Text).then(|| Dictionary::new(data_type));
        Some(Self { data_type: data_type.clone(), layout, dictionary })
    }

    /// How many strings its dictionary has so far.
    pub(super) fn string_count(&self) -> usize {
        self.dictionary.as_ref().map_or(0, Dictionary::len)
    }

    /// `None` where the array's values need more than 64 bits, or overflow the dictionary.
    pub(super) fn chunk(&self, array: &dyn Array) -> Option<Chunk> {
        if let Some(dictionary) = &self.dictionary {
            let (_, numbers, nulls) = dictionary.intern(array)?.into_parts();
            return Chunk::new(&numbers, nulls);
        }
        let nulls = array.nulls().cloned();
        if let Some(booleans) = array.as_boolean_opt() {
            return Chunk::new(&booleans.values().iter().map(u8::from).collect(), nulls);
        } else if let Some(doubles) = array.as_primitive_opt::<Float64Type>()
            && let Some(chunk) = Chunk::of_digits(doubles.values(), nulls.clone())
        {
            return Some(chunk);
        }
        self.chunk_of_bits(array)
    }

    /// For numbers alone.
    fn chunk_of_bits(&self, array: &dyn Array) -> Option<Chunk> {
        let nulls = array.nulls().cloned();
        with_integer!(self.layout, T => {
            let values = integers::<T>(array);
            match self.layout {
                Layout::Float(_) => Chunk::new(&values.iter().map(|&bits| flip_negative(bits)).collect(), nulls),
                _ => Chunk::new(&values, nulls),
            }
        })
    }

    /// The same doubles, with keys that are made of their bits.
    pub(super) fn without_places(&self, chunk: &Chunk) -> Result<Chunk, ArrowError> {
        let again = self.chunk_of_bits(&self.unchunk(chunk)?);
        again.ok_or_else(|| ArrowError::ComputeError("doubles span more than 64 bits".into()))
    }

    pub(super) fn unchunk(&self, chunk: &Chunk) -> Result<ArrayRef, ArrowError> {
        let (encoding, codes) = chunk.codes();
        self.array(&encoding, &codes, chunk.nulls.clone())
    }

    /// The values that these codes stand for; `None` gives NULL.
    pub fn values(&self, encoding: &Encoding, codes: &[Option<u64>]) -> Result<ArrayRef, ArrowError> {
        let nulls = codes.contains(&None).then(|| codes.iter().map(Option::is_some).collect());
        self.array(encoding, &codes.iter().map(|code| code.unwrap_or(0)).collect::<Vec<_>>(), nulls)
    }

    /// The value of each code in turn and then, if `null`, NULL.
    pub fn all_values(&self, encoding: &Encoding, null: bool) -> Result<ArrayRef, ArrowError> {
        match self.strings(encoding)?.filter(|strings| *strings.data_type() == self.data_type) {
            Some(strings) if null => concat(&[&strings, &new_null_array(&self.data_type, 1)]),
            Some(strings) => Ok(strings),
            None => {
                let codes: Vec<_> = (0..=encoding.max_code).map(Some).chain(null.then_some(None)).collect();
                self.values(encoding, &codes)
            }
        }
    }

    /// The string of each code in turn, never as an Arrow dictionary. `None` where the column lacks those.
    pub fn strings(&self, encoding: &Encoding) -> Result<Option<ArrayRef>, ArrowError> {
        let values = self.dictionary.as_ref().map(Dictionary::values).transpose()?;
        let values = values.as_ref().map(|strings| &strings.array);
        let Some(values) = values.filter(|values| encoding.max_key() < values.len() as i128) else { return Ok(None) };
        if encoding.step == 1 {
            return Ok(Some(values.slice(encoding.base as usize, encoding.max_code as usize + 1)));
        }
        let numbers = UInt16Array::from_iter_values((0..=encoding.max_code).map(|code| encoding.key(code) as u16));
        take(values, &numbers, None).map(Some)
    }

    /// The codes of strings, or of values that are stored as integers, less NULLs and those that `encoding` lacks.
    pub fn codes_of(&self, encoding: &Encoding, array: &dyn Array) -> Result<Vec<u64>, ArrowError> {
        Ok(match Layout::of(array.data_type()).filter(|layout| layout.is_integer()) {
            Some(layout) => with_integer!(layout, T => {
                dispatch!(*SIMD, simd => find_codes(simd, &integers::<T>(array), array.nulls(), encoding))
            }),
            None => self.find_strings(encoding, array)?.into_iter().flatten().collect(),
        })
    }

    /// Each string's code, where it has one.
    pub fn find_strings(&self, encoding: &Encoding, array: &dyn Array) -> Result<Vec<Option<u64>>, ArrowError> {
        let Some(dictionary) = &self.dictionary else {
            return Err(ArrowError::InvalidArgumentError(format!("{} has no strings", self.data_type)));
        };
        Ok(dictionary.find(array)?.into_iter().map(|number| encoding.code(number?.into())).collect())
    }

    /// The codes of [`Self::strings`], in the order of those.
    pub fn ascending_codes(&self, encoding: &Encoding) -> Vec<u16> {
        let mut numbers = self.dictionary.as_ref().map_or_default(Dictionary::ascending);
        if *encoding == (Encoding { max_code: numbers.len().saturating_sub(1) as u64, ..Encoding::constant(0) }) {
            return numbers;
        }
        numbers.retain_mut(|number| encoding.code((*number).into()).map(|code| *number = code as u16).is_some());
        numbers
    }

    /// [`Dictionary::search`], for closed ranges of codes.
    pub fn search(
        &self,
        encoding: &Encoding,
        string: &str,
        wanted: impl Fn(Ordering) -> bool,
    ) -> Option<Vec<[u64; 2]>> {
        let found = self.dictionary.as_ref()?.search(string, wanted)?.into_iter();
        let codes = found.filter_map(|numbers| encoding.codes_between(numbers.start as i128, numbers.end as i128 - 1));
        Some(codes.map(Into::into).collect())
    }

    /// The values of `codes`.
    pub fn array(&self, encoding: &Encoding, codes: &[u64], nulls: Option<NullBuffer>) -> Result<ArrayRef, ArrowError> {
        let mut decoder = Decoder::new(self, encoding, codes.len());
        decoder.push(codes);
        decoder.finish(nulls)
    }
}
