//! The distinct strings of a column, numbered in order of arrival.
//!
//! A number never changes, so all segments and snapshots of a table share one dictionary.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt16Array};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, UInt16Type};
use datafusion::arrow::error::ArrowError;
use datafusion::common::HashMap;
use parking_lot::{Mutex, RwLock};

/// More distinct strings than this are free text, which gains nothing from codes.
pub(super) const MAX_STRINGS: usize = 1 << 16;
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
struct Entries {
    numbers: HashMap<Arc<str>, u16>,
    strings: Vec<Arc<str>>,
    bytes: usize,
    overflowed: bool,
}

pub(super) struct Dictionary {
    value_type: DataType,
    capacity: usize,
    entries: RwLock<Entries>,
    values: Mutex<Option<ArrayRef>>,
}

impl Dictionary {
    pub fn new(value_type: DataType, capacity: usize) -> Self {
        Self { value_type, capacity, entries: RwLock::default(), values: Mutex::default() }
    }

    /// The number of each string, or `None` where the dictionary cannot hold them all.
    pub fn intern(&self, array: &dyn Array) -> Option<UInt16Array> {
        if let Some(keyed) = array.as_any_dictionary_opt() {
            let numbers = if keyed.values().len() <= keyed.len() {
                take(&self.intern(keyed.values())?, keyed.keys(), None).ok()?
            } else {
                return self.intern(&take(keyed.values(), keyed.keys(), None).ok()?);
            };
            return Some(numbers.as_primitive::<UInt16Type>().clone());
        }
        let numbers = match array.data_type() {
            DataType::Utf8 => self.number(array.as_string::<i32>().iter()),
            DataType::LargeUtf8 => self.number(array.as_string::<i64>().iter()),
            _ => self.number(array.as_string_view_opt()?.iter()),
        };
        Some(UInt16Array::new(numbers?.into(), array.nulls().cloned()))
    }

    fn number<'a>(&self, strings: impl ExactSizeIterator<Item = Option<&'a str>>) -> Option<Vec<u16>> {
        let mut numbers = Vec::with_capacity(strings.len());
        let mut unknown = Vec::new();
        let entries = self.entries.read();
        for (row, string) in strings.enumerate() {
            let known = string.map_or(Some(0), |string| entries.numbers.get(string).copied());
            if known.is_none() {
                if entries.overflowed {
                    return None;
                }
                unknown.extend(string.map(|string| (row, string)));
            }
            numbers.push(known.unwrap_or(0));
        }
        drop(entries);
        if !unknown.is_empty() {
            let mut entries = self.entries.write();
            for (row, string) in unknown {
                numbers[row] = entries.insert(string, self.capacity)?;
            }
        }
        Some(numbers)
    }

    /// The strings by number.
    pub fn values(&self) -> Result<ArrayRef, ArrowError> {
        let (entries, mut cached) = (self.entries.read(), self.values.lock());
        if let Some(values) = cached.as_ref().filter(|values| values.len() == entries.strings.len()) {
            return Ok(Arc::clone(values));
        }
        let values = cast(&StringArray::from_iter_values(&entries.strings), &self.value_type)?;
        Ok(Arc::clone(cached.insert(values)))
    }
}

impl Entries {
    fn insert(&mut self, string: &str, capacity: usize) -> Option<u16> {
        if let Some(&number) = self.numbers.get(string) {
            return Some(number);
        }
        self.overflowed |= self.strings.len() == capacity || self.bytes + string.len() > MAX_BYTES;
        if self.overflowed {
            return None;
        }
        let (number, string) = (self.strings.len() as u16, Arc::<str>::from(string));
        self.bytes += string.len();
        self.strings.push(Arc::clone(&string));
        self.numbers.insert(string, number);
        Some(number)
    }
}
