//! Spells out a dictionary's strings, row by row.

use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, GenericStringArray, OffsetSizeTrait, UInt16Array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::error::ArrowError;

use super::prefetch;

/// A short string, and its length in the last byte. Copying all of it takes one load, and no call of `memcpy`.
type Slot = [u8; SLOT];
const SLOT: usize = 16;
/// Stands for a string that does not fit a slot.
const LONG: Slot = [u8::MAX; SLOT];
/// Rows ahead whose slots are asked for: a full dictionary outgrows the second-level cache.
const AHEAD: usize = 24;

/// The strings of a dictionary, by number. None is NULL.
pub(super) struct Strings {
    pub array: ArrayRef,
    slots: OnceLock<Vec<Slot>>,
}

impl Strings {
    pub fn new(array: ArrayRef) -> Self {
        Self { array, slots: OnceLock::new() }
    }

    /// As Arrow's `take`.
    pub fn take(&self, numbers: &UInt16Array) -> Result<ArrayRef, ArrowError> {
        match self.array.data_type() {
            DataType::Utf8 => self.take_contiguous::<i32>(numbers),
            DataType::LargeUtf8 => self.take_contiguous::<i64>(numbers),
            _ => take(&self.array, numbers, None),
        }
    }

    fn take_contiguous<O: OffsetSizeTrait>(&self, numbers: &UInt16Array) -> Result<ArrayRef, ArrowError> {
        let strings = self.array.as_string::<O>();
        let usual_length = strings.value_data().len() / strings.len().max(1) + 1;
        if usual_length >= SLOT {
            return take(strings, numbers, None);
        }
        let slots = &self.slots.get_or_init(|| strings.iter().flatten().map(slot).collect())[..];
        let (mut bytes, mut offsets) =
            (vec![0; numbers.len() * usual_length + SLOT], vec![O::zero(); numbers.len() + 1]);
        let (values, nulls, mut end) = (&numbers.values()[..], numbers.nulls(), 0);
        for (row, (&number, offset)) in values.iter().zip(&mut offsets[1..]).enumerate() {
            if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
                values.get(row + AHEAD).inspect(|&&later| prefetch(slots, later.into()));
                let slot = &slots[usize::from(number)];
                end += match (bytes.get_mut(end..end + SLOT), usize::from(slot[SLOT - 1])) {
                    (Some(room), length @ ..SLOT) => {
                        room.copy_from_slice(slot);
                        length
                    }
                    _ => write_growing(&mut bytes, end, strings.value(number.into()), O::MAX_OFFSET)?,
                };
            }
            *offset = O::usize_as(end);
        }
        O::from_usize(end).ok_or(ArrowError::OffsetOverflowError(end))?;
        bytes.truncate(end);
        // SAFETY: the offsets start at zero, fit `O`, and each row's lies one whole string or nothing after the last.
        // So they ascend, and cut `bytes` into valid UTF-8. The rows are those of the NULL buffer.
        Ok(Arc::new(unsafe {
            let offsets = OffsetBuffer::new_unchecked(offsets.into());
            GenericStringArray::new_unchecked(offsets, bytes.into(), nulls.cloned())
        }))
    }
}

fn slot(string: &str) -> Slot {
    let mut slot = LONG;
    if string.len() < SLOT {
        slot[..string.len()].copy_from_slice(string.as_bytes());
        slot[SLOT - 1] = string.len() as u8;
    }
    slot
}

/// Writes `string` from `start` on, unless it would pass `limit`, and returns its length.
#[cold]
fn write_growing(bytes: &mut Vec<u8>, start: usize, string: &str, limit: usize) -> Result<usize, ArrowError> {
    let end = start + string.len();
    if end > limit {
        return Err(ArrowError::OffsetOverflowError(end));
    } else if end + SLOT > bytes.len() {
        bytes.resize(end + end / 4 + SLOT, 0);
    }
    bytes[start..end].copy_from_slice(string.as_bytes());
    Ok(string.len())
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringArray;
    use datafusion::arrow::compute::cast;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn strings_of_any_length_are_taken_as_arrow_takes_them() {
        let mut rng = StdRng::seed_from_u64(0);
        for case in 0..300 {
            let (count, longest) = (rng.random_range(1..40), [1, 6, 20, 70][case % 4]);
            let mut string = || -> String {
                (0..rng.random_range(0..longest)).map(|_| ['a', 'b', 'c', 'é'][rng.random_range(0..4)]).collect()
            };
            let strings = StringArray::from_iter_values((0..count).map(|_| string()));
            let strings = cast(&strings, &[DataType::Utf8, DataType::LargeUtf8, DataType::Utf8View][case % 3]).unwrap();
            let numbers: UInt16Array =
                (0..case).map(|row| (case % 5 > 0 || row % 3 > 0).then(|| rng.random_range(0..count))).collect();
            let taken = Strings::new(Arc::clone(&strings)).take(&numbers).unwrap();
            taken.to_data().validate_full().unwrap();
            assert_eq!(&taken, &take(&strings, &numbers, None).unwrap());
        }
    }
}
