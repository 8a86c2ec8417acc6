//! The distinct strings of a column, numbered as they arrive.
//!
//! A number never changes, so all segments and snapshots of a table share one dictionary. Strings that arrive together
//! are numbered in ascending order, so that a range of strings is only a few ranges of numbers.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayAccessor, AsArray, StringArray, UInt16Array};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, UInt16Type};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use super::strings::Strings;

/// More distinct strings than this are free text, which gains nothing from codes.
const MAX_STRINGS: usize = 1 << 16;
const MAX_BYTES: usize = 16 << 20;
/// Where ascending runs are shorter than this, searching each is no faster than comparing all strings.
const SHORT_RUN: usize = 16;

/// Whether this is a dictionary type with too few keys for the values of several batches.
pub(crate) fn has_narrow_keys(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(key, _) if key.primitive_width() < Some(4))
}

#[derive(Default)]
struct Entries {
    numbers: HashMap<Arc<str>, u16>,
    strings: Vec<Arc<str>>,
    /// The numbers that follow that of a greater string.
    descents: Vec<usize>,
    bytes: usize,
    overflowed: bool,
}

pub(super) struct Dictionary {
    value_type: DataType,
    capacity: usize,
    /// Not for an Arrow dictionary, whose users see the order of its values.
    sorts_new_strings: bool,
    entries: RwLock<Entries>,
    values: Mutex<Option<Arc<Strings>>>,
    ascending: Mutex<Vec<u16>>,
}

impl Dictionary {
    pub fn new(column_type: &DataType) -> Self {
        let (value_type, capacity, sorts_new_strings) = match column_type {
            DataType::Dictionary(key, values) => {
                // Any batch of ours must fit the key type.
                let key_bits = 8 * key.primitive_width().unwrap_or(1).min(4) - usize::from(key.is_signed_integer());
                (values.as_ref().clone(), MAX_STRINGS.min(1 << key_bits.min(16)), false)
            }
            _ => (column_type.clone(), MAX_STRINGS, true),
        };
        let (entries, values, ascending) = Default::default();
        Self { value_type, capacity, sorts_new_strings, entries, values, ascending }
    }

    pub fn len(&self) -> usize {
        self.entries.read().strings.len()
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
            DataType::Utf8 => self.number(array.as_string::<i32>(), |_| None),
            DataType::LargeUtf8 => self.number(array.as_string::<i64>(), |_| None),
            _ => array.as_string_view_opt().and_then(|array| self.number(array, |row| Some(array.views()[row]))),
        };
        Some(UInt16Array::new(numbers?.into(), array.nulls().cloned()))
    }

    /// The number of each string that it has already.
    pub fn find(&self, array: &dyn Array) -> Result<Vec<Option<u16>>, ArrowError> {
        let (strings, entries) = (cast(array, &DataType::Utf8View)?, self.entries.read());
        Ok(strings.as_string_view().iter().map(|string| entries.numbers.get(string?).copied()).collect())
    }

    /// Rows with the same `view` have the same string, which spares hashing and comparing it again.
    fn number<'a>(
        &self,
        strings: impl ArrayAccessor<Item = &'a str>,
        view: impl Fn(usize) -> Option<u128>,
    ) -> Option<Vec<u16>> {
        let (mut numbers, mut unknown) = (vec![0; strings.len()], Vec::new());
        let mut recent = [(u128::MAX, 0); 256];
        let (entries, nulls) = (self.entries.read(), strings.nulls());
        for (row, number) in
            numbers.iter_mut().enumerate().filter(|(row, _)| nulls.is_none_or(|nulls| nulls.is_valid(*row)))
        {
            let slot =
                |view: u128| (((view >> 64) as u64 ^ view as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as usize;
            match view(row) {
                Some(view) if recent[slot(view)].0 == view => *number = recent[slot(view)].1,
                view => match entries.numbers.get(strings.value(row)) {
                    Some(&known) => {
                        *number = known;
                        view.inspect(|&view| recent[slot(view)] = (view, known));
                    }
                    None if entries.overflowed => return None,
                    None => unknown.push((row, strings.value(row))),
                },
            }
        }
        drop(entries);
        if !unknown.is_empty() {
            self.add(unknown.iter().map(|&(_, string)| string))?;
            let entries = self.entries.read();
            for (row, string) in unknown {
                numbers[row] = *entries.numbers.get(string)?;
            }
        }
        Some(numbers)
    }

    /// `None` where they do not all fit.
    fn add<'a>(&self, strings: impl Iterator<Item = &'a str>) -> Option<()> {
        let mut seen = HashSet::new();
        // One more than the capacity shows that free text overflows, and the rest need no sorting.
        let mut distinct: Vec<_> = strings.filter(|&string| seen.insert(string)).take(self.capacity + 1).collect();
        if self.sorts_new_strings {
            distinct.sort_unstable();
        }
        let mut entries = self.entries.write();
        distinct.into_iter().try_for_each(|string| entries.insert(string, self.capacity))
    }

    /// The strings by number.
    pub fn values(&self) -> Result<Arc<Strings>, ArrowError> {
        let (entries, mut cached) = (self.entries.read(), self.values.lock());
        if let Some(values) = cached.as_ref().filter(|values| values.array.len() == entries.strings.len()) {
            return Ok(Arc::clone(values));
        }
        let values = cast(&StringArray::from_iter_values(&entries.strings), &self.value_type)?;
        Ok(Arc::clone(cached.insert(Arc::new(Strings::new(values)))))
    }

    /// The numbers, in the order of their strings.
    pub fn ascending(&self) -> Vec<u16> {
        let (entries, mut numbers) = (self.entries.read(), self.ascending.lock());
        let known = numbers.len();
        if known < entries.strings.len() {
            numbers.extend((known..entries.strings.len()).map(|number| number as u16));
            // A stable sort finds the known ones in order, and merges the rest in.
            numbers.sort_by_key(|&number| &entries.strings[usize::from(number)]);
        }
        numbers.clone()
    }

    /// The numbers of the strings that lie to `string` as `wanted`. `None` where they are in too little order to search.
    pub fn search(&self, string: &str, wanted: impl Fn(Ordering) -> bool) -> Option<Vec<Range<usize>>> {
        let Entries { strings, descents, .. } = &*self.entries.read();
        if descents.len() * SHORT_RUN > strings.len() {
            return None;
        }
        let (mut found, mut start) = (Vec::new(), 0);
        for end in descents.iter().copied().chain([strings.len()]) {
            let equal = start + strings[start..end].partition_point(|other| **other < *string);
            let greater = equal + usize::from(equal < end && *strings[equal] == *string);
            let parts =
                [(Ordering::Less, start..equal), (Ordering::Equal, equal..greater), (Ordering::Greater, greater..end)];
            found.extend(
                parts.into_iter().filter(|(order, part)| wanted(*order) && !part.is_empty()).map(|(_, part)| part),
            );
            start = end;
        }
        Some(found)
    }
}

impl Entries {
    fn insert(&mut self, string: &str, capacity: usize) -> Option<()> {
        if self.numbers.contains_key(string) {
            return Some(());
        }
        self.overflowed |= self.strings.len() == capacity || self.bytes + string.len() > MAX_BYTES;
        if self.overflowed {
            return None;
        }
        let (number, string) = (self.strings.len() as u16, Arc::<str>::from(string));
        if self.strings.last().is_some_and(|last| *last > string) {
            self.descents.push(number.into());
        }
        self.bytes += string.len();
        self.strings.push(Arc::clone(&string));
        self.numbers.insert(string, number);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::DictionaryArray;
    use rand::prelude::*;

    use super::*;

    #[test]
    fn new_strings_are_numbered_in_ascending_order_until_one_does_not_fit() {
        let dictionary = Dictionary { capacity: 5, ..Dictionary::new(&DataType::Utf8) };
        let numbers =
            |strings: &[&str]| Some(dictionary.intern(&StringArray::from(strings.to_vec()))?.values().to_vec());
        assert_eq!(numbers(&["d", "b", "d", "c", "b", "b", "c"]), Some(vec![2, 0, 2, 1, 0, 0, 1]));
        assert_eq!(numbers(&["e", "c", "a"]), Some(vec![4, 1, 3]));
        assert_eq!(dictionary.ascending(), [3, 0, 1, 2, 4]);
        assert_eq!(numbers(&["a", "f"]), None);
        assert_eq!(numbers(&["a", "d"]), Some(vec![3, 2]));
    }

    #[test]
    fn a_search_finds_what_comparing_each_string_finds() {
        let (mut rng, mut searches) = (StdRng::seed_from_u64(0), 0);
        let text = |number: u32| format!("{number:o}").replace('7', "é").replace('0', "");
        for _ in 0..200 {
            let dictionary = Dictionary::new(&DataType::Utf8);
            for _ in 0..rng.random_range(0..6) {
                let batch = (0..rng.random_range(0..150)).map(|_| text(rng.random_range(0..600)));
                dictionary.intern(&StringArray::from_iter_values(batch.collect::<Vec<_>>())).unwrap();
            }
            let (values, bound) = (dictionary.values().unwrap().array.clone(), text(rng.random_range(0..700)));
            for order in [Ordering::Less, Ordering::Equal, Ordering::Greater] {
                let Some(found) = dictionary.search(&bound, |other| other == order) else { continue };
                let expected = (0..values.len()).filter(|&at| values.as_string::<i32>().value(at).cmp(&bound) == order);
                assert_eq!(Vec::from_iter(found.into_iter().flatten()), Vec::from_iter(expected), "{order:?} {bound}");
                searches += 1;
            }
        }
        assert!(searches > 400, "{searches}");
    }

    #[test]
    fn an_arrow_dictionary_keeps_the_order_of_its_values() {
        let column: DictionaryArray<UInt16Type> = ["d", "b", "d", "c"].into_iter().collect();
        let dictionary = Dictionary::new(column.data_type());
        assert_eq!(dictionary.intern(&column).as_ref(), Some(column.keys()));
        assert_eq!(&dictionary.values().unwrap().array, column.values());
    }
}
