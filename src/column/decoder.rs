//! Makes Arrow arrays of keys and of codes.

use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow_select::dictionary::garbage_collect_dictionary;
use datafusion::arrow::array::{
    ArrayData, ArrayRef, BooleanArray, DictionaryArray, UInt16Array, make_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, i256};
use datafusion::arrow::error::ArrowError;
use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::chunk::Integer;
use super::codec::{flip_negative, with_integer};
use super::planes::prefetch_for_writing;
use super::{Codec, Encoding, LINE_ROWS, Layout, Places, SIMD, has_narrow_keys};

/// An array's values so far, with a byte for each boolean and a number for each string.
struct Values {
    layout: Layout,
    places: Option<Places>,
    /// Allocated for the integers of `layout`, so aligned for them and a whole number of them long.
    bytes: MutableBuffer,
}

impl Values {
    fn new(layout: Layout, places: Option<Places>, rows: usize) -> Self {
        let layout = match layout {
            Layout::Boolean => Layout::Unsigned(1),
            Layout::Text => Layout::Unsigned(2),
            layout => layout,
        };
        Self { layout, places, bytes: with_integer!(layout, T => Vec::<T>::with_capacity(rows).into()) }
    }

    fn extend(&mut self, keys: impl ExactSizeIterator<Item = i128>) {
        with_integer!(self.layout, T => dispatch!(*SIMD, simd => append::<_, T>(simd, self, keys)));
    }

    /// For any type but strings.
    fn finish(self, data_type: &DataType, nulls: Option<NullBuffer>) -> Result<ArrayRef, ArrowError> {
        let Self { layout, bytes, .. } = self;
        let rows = bytes.len() / with_integer!(layout, T => size_of::<T>());
        if *data_type == DataType::Boolean {
            return Ok(Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(rows, |row| bytes[row] != 0), nulls)));
        }
        Ok(make_array(ArrayData::builder(data_type.clone()).len(rows).add_buffer(bytes.into()).nulls(nulls).build()?))
    }
}

/// `T` is the integer of `values`' layout.
#[simd]
fn append<S: Simd, T: Integer>(_: S, values: &mut Values, keys: impl ExactSizeIterator<Item = i128>) {
    let Values { layout, places, bytes } = values;
    bytes.reserve(keys.len() * size_of::<T>());
    let (start, room) = (bytes.len() / size_of::<T>(), (bytes.capacity() - bytes.len()) / size_of::<T>());
    // SAFETY: these bytes lie within the allocation, which is aligned for `T`, and nothing else refers to them.
    let spare = unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast::<MaybeUninit<T>>().add(start), room) };
    // A large result lies in memory that no cache holds. Asking a line's rows ahead lets it arrive during decoding.
    let asked = if start == 0 { 0 } else { room.min(LINE_ROWS) };
    prefetch_for_writing(&spare[asked..room.min(keys.len() + LINE_ROWS)]);
    let mut end = start;
    // `extend` would be compiled on its own, without the vector instructions.
    for (value, key) in spare.iter_mut().zip(keys) {
        value.write(T::from_key(key));
        end += 1;
    }
    // SAFETY: the loop has written the values from `start` to `end`.
    unsafe { bytes.set_len(end * size_of::<T>()) };
    if let Some(places) = *places {
        bytes.typed_data_mut()[start..].iter_mut().for_each(|key| *key = places.double(*key).to_bits() as i64);
    } else if let Layout::Float(_) = layout {
        bytes.typed_data_mut::<T>()[start..].iter_mut().for_each(|value| *value = flip_negative(*value));
    }
}

/// An array of any type but strings from its keys, which wrap where the type is too narrow.
pub(crate) fn array_from_keys(
    data_type: &DataType,
    keys: impl ExactSizeIterator<Item = i128>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    let Some(layout) = Layout::of(data_type).filter(|&layout| layout != Layout::Text) else {
        return Err(ArrowError::InvalidArgumentError(format!("{data_type} has no keys")));
    };
    let mut values = Values::new(layout, None, keys.len());
    values.extend(keys);
    values.finish(data_type, nulls)
}

/// Takes a column's codes a few at a time, while they are in the first-level cache, and gives their values.
pub(crate) struct Decoder<'a> {
    codec: &'a Codec,
    encoding: Encoding,
    values: Values,
}

impl<'a> Decoder<'a> {
    pub fn new(codec: &'a Codec, encoding: &Encoding, rows: usize) -> Self {
        Self { codec, encoding: *encoding, values: Values::new(codec.layout, encoding.places, rows) }
    }

    pub fn push(&mut self, codes: &[impl Copy + Into<u64>]) {
        let (Encoding { base, step, .. }, codes) = (self.encoding, codes.iter().map(|&code| code.into()));
        match step {
            // The compiler does not vectorise a sum of 128 bits that is then cut to 8 or 16.
            _ if with_integer!(self.values.layout, T => size_of::<T>()) <= size_of::<u32>() => {
                let key = move |code: u64| (base as u32).wrapping_add((code as u32).wrapping_mul(step as u32));
                self.values.extend(codes.map(move |code| key(code).into()))
            }
            1 => self.values.extend(codes.map(move |code: u64| base + i128::from(code))),
            _ => self.values.extend(codes.map(move |code: u64| base + i128::from(code.wrapping_mul(step)))),
        }
    }

    pub fn finish(self, nulls: Option<NullBuffer>) -> Result<ArrayRef, ArrowError> {
        let Codec { data_type, dictionary, .. } = self.codec;
        let Some(dictionary) = dictionary else { return self.values.finish(data_type, nulls) };
        let (numbers, strings) = (UInt16Array::new(self.values.bytes.into(), nulls), dictionary.values()?);
        if strings.array.is_empty() {
            return Ok(new_null_array(data_type, numbers.len()));
        }
        let DataType::Dictionary(..) = data_type else { return strings.take(&numbers) };
        let mut keyed = DictionaryArray::try_new(numbers, Arc::clone(&strings.array))?;
        // A cast above us converts unused values too, so they are dropped. With narrow keys, though,
        // batches must share their values, or joining them could overflow the keys.
        if !has_narrow_keys(data_type) {
            keyed = garbage_collect_dictionary(&keyed)?;
        }
        cast(&keyed, data_type)
    }
}
