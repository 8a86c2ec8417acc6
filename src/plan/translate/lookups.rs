//! Columns of joined tables, as functions of the scanned table's keys.
//!
//! Such a column is translated like any other. Afterwards [`Lookups::lower`] rewrites the tests on
//! it into tests on the key, so that the executors see the scanned table alone.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::arrow::array::{Array, ArrayRef, UInt64Array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, ScalarBuffer};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use rayon::prelude::*;

use super::{Translated, refuse};
use crate::column::{Codec, Encoding};
use crate::program::{Class, Comparison, KeySet, Operand, Predicate, filled};

const POSITIONS_PER_JOB: usize = 1 << 15;

/// A join with a key column of the scanned table, and all that its key matches.
#[derive(Clone, PartialEq)]
pub(crate) struct Root {
    pub column: usize,
    pub keys: Arc<KeySet>,
}

/// One column of a joined table. Its tables have an entry for each position in the root's keys, and
/// one more for the rows that find no match.
pub(crate) struct LookedUp {
    pub(super) root: Root,
    pub(super) codec: Codec,
    pub(super) domain: Encoding,
    /// The ranks' low words and, if they have any, their high ones.
    pub(super) words: Vec<ScalarBuffer<u32>>,
    /// 0 for NULL. `None` where no row is.
    pub(super) valid: Option<ScalarBuffer<u32>>,
}

impl LookedUp {
    /// `keys` has the rank in `root` of each row of `arrays`, no two of them the same.
    /// `None` where the values do not decompose.
    pub fn new(root: &Root, keys: &[UInt64Array], data_type: &DataType, arrays: &[ArrayRef]) -> Option<Self> {
        let codec = Codec::new(data_type)?;
        let (domain, codes) = codec.encode(arrays)?;
        let (set, count) = (&root.keys, root.keys.count());
        let table = |words_of: &(dyn Fn(usize) -> Vec<u32> + Sync)| {
            ScalarBuffer::from(filled(count + 1, |table| {
                keys.par_iter().enumerate().for_each(|(part, keys)| {
                    let words = words_of(part);
                    set.for_each_position(keys, |row, position| table[position].store(words[row], Ordering::Relaxed));
                })
            }))
        };
        let word = |word: u32| table(&|part| codes(part).iter().map(|code| (code >> (32 * word)) as u32).collect());
        let words = (0..domain.width().div_ceil(32).max(1)).map(word).collect();
        let valid = arrays.iter().any(|array| array.logical_null_count() > 0).then(|| {
            table(&|part| match arrays[part].logical_nulls() {
                Some(nulls) => nulls.iter().map(u32::from).collect(),
                None => vec![1; arrays[part].len()],
            })
        });
        Some(Self { root: root.clone(), codec, domain, words, valid })
    }

    /// Stands in for a column of about `distinct` values while a query is planned.
    pub fn guessed(root: &Root, data_type: &DataType, distinct: usize) -> Option<Self> {
        let column = Self::new(root, &[], data_type, &[])?;
        Some(Self { domain: Encoding { max_code: distinct.saturating_sub(1) as u64, ..column.domain }, ..column })
    }

    /// The same column, where it was joined with `key`, which is itself looked up.
    pub fn through(self, key: &Self) -> Self {
        let compose = |table: &ScalarBuffer<u32>| key.map(|rank| table[self.root.keys.find(rank).0]).into();
        let (words, valid) = (self.words.iter().map(compose).collect(), self.valid.as_ref().map(compose));
        Self { root: key.root.clone(), words, valid, ..self }
    }

    #[inline(always)]
    fn rank(&self, position: usize) -> u64 {
        u64::from(self.words[0][position]) | self.words.get(1).map_or(0, |high| u64::from(high[position]) << 32)
    }

    fn map<T: Send>(&self, function: impl Fn(u64) -> T + Sync) -> Vec<T> {
        let positions = (0..self.words[0].len()).into_par_iter().with_min_len(POSITIONS_PER_JOB);
        positions.map(|position| function(self.rank(position))).collect()
    }

    /// For each position, whether its rank passes `test`, or else `null`.
    fn passing(&self, null: bool, test: impl Fn(u64) -> bool + Sync) -> BooleanBuffer {
        let count = self.root.keys.count();
        // Few values are each tested once.
        let verdicts: Vec<_> = if self.domain.max_code < count as u64 / 8 {
            (0..=self.domain.max_code).map(&test).collect()
        } else {
            Vec::new()
        };
        let word = |word: usize| {
            let positions = 64 * word..count.min(64 * word + 64);
            let passing = match &self.words[..] {
                [ranks] if !verdicts.is_empty() => {
                    pack(ranks[positions.clone()].iter().map(|&rank| verdicts[rank as usize]))
                }
                _ => pack(positions.clone().map(|position| test(self.rank(position)))),
            };
            let valid =
                self.valid.as_ref().map_or(u64::MAX, |valid| pack(valid[positions].iter().map(|&valid| valid != 0)));
            if null { passing | !valid } else { passing & valid }
        };
        let words = (0..count.div_ceil(64)).into_par_iter().with_min_len(POSITIONS_PER_JOB / 64).map(word);
        BooleanBuffer::new(Buffer::from_vec(words.collect()), 0, count)
    }
}

#[inline(always)]
fn pack(bits: impl Iterator<Item = bool>) -> u64 {
    bits.enumerate().fold(0, |word, (at, bit)| word | u64::from(bit) << at)
}

/// The columns of all joined tables, which follow the scanned table's own.
pub(crate) struct Lookups {
    pub schema: SchemaRef,
    /// For each column of `schema`. `None` for the table's own, and where values do not decompose.
    pub columns: Vec<Option<Arc<LookedUp>>>,
    pub roots: Vec<Root>,
}

impl Lookups {
    /// The one join on whose matched row alone `predicate` depends.
    fn root_of(&self, predicate: &Predicate) -> Option<&Root> {
        match predicate {
            Predicate::Member { column, .. } | Predicate::Keys { column, .. }
                if let Some(column) = &self.columns[*column] =>
            {
                Some(&column.root)
            }
            Predicate::Keys { set, .. } => self.roots.iter().find(|root| root.keys == *set),
            Predicate::Member { .. } | Predicate::Compare(_) => None,
            Predicate::Not(inner) => self.root_of(inner),
            Predicate::All(parts) => {
                let root = self.root_of(parts.first()?)?;
                parts[1..].iter().all(|part| self.root_of(part) == Some(root)).then_some(root)
            }
        }
    }

    /// For each position in `root`, whether a predicate that depends on it alone holds.
    fn holds(&self, root: &Root, predicate: &Predicate) -> BooleanBuffer {
        let all = || BooleanBuffer::new_set(root.keys.count());
        match predicate {
            Predicate::Member { column, set } if let Some(column) = &self.columns[*column] => {
                let table = set.table();
                column.passing(set.has_null, |rank| match table.class(table.bucket(rank) as u32) {
                    class if class == Class::Mixed as u8 => set.contains(rank),
                    class => class == Class::Inside as u8,
                })
            }
            Predicate::Keys { column, set } if let Some(column) = &self.columns[*column] => {
                column.passing(false, |rank| set.find(rank).1)
            }
            Predicate::Not(inner) => !&self.holds(root, inner),
            Predicate::All(parts) => parts.iter().fold(all(), |all, part| &all & &self.holds(root, part)),
            _ => all(),
        }
    }

    /// The same predicate on the scanned table's columns, for the rows that find a match in every root.
    pub fn lower(&self, predicate: &Predicate) -> Translated<Predicate> {
        if let Some(root) = self.root_of(predicate) {
            let holds = self.holds(root, predicate);
            let all = holds.count_set_bits() == holds.len();
            let set = if all { Arc::clone(&root.keys) } else { Arc::new(root.keys.subset(&holds)) };
            return Ok(Predicate::Keys { column: root.column, set });
        }
        Ok(match predicate {
            Predicate::Member { .. } | Predicate::Keys { .. } => predicate.clone(),
            Predicate::Not(inner) => !self.lower(inner)?,
            Predicate::Compare(comparison) => {
                let [left, right] = &comparison.operands;
                let operands = [self.lower_operand(left)?, self.lower_operand(right)?];
                Predicate::Compare(Arc::new(Comparison { operands, ..**comparison }))
            }
            Predicate::All(parts) => {
                // All tests on one joined row become one test on its key.
                let mut groups: Vec<(Option<&Root>, Vec<Predicate>)> = Vec::new();
                for part in parts {
                    let root = self.root_of(part);
                    match groups.iter_mut().find(|(other, _)| root.is_some() && *other == root) {
                        Some((_, group)) => group.push(part.clone()),
                        None => groups.push((root, vec![part.clone()])),
                    }
                }
                let lowered = groups.into_iter().map(|(_, group)| self.lower(&Predicate::all(group)));
                Predicate::all(lowered.collect::<Translated<Vec<_>>>()?)
            }
        })
    }

    fn lower_operand(&self, operand: &Operand) -> Translated<Operand> {
        let Some(column) = &self.columns[operand.column] else { return Ok(operand.clone()) };
        let scaled = |rank: u64| rank * operand.scale + operand.offset;
        if scaled(column.domain.max_code) > u32::MAX.into() {
            return refuse("it compares a joined column that spans more than 32 bits");
        }
        let table =
            column.map(|rank| operand.table.as_ref().map_or(scaled(rank) as u32, |table| table[scaled(rank) as usize]));
        let Root { column, keys } = column.root.clone();
        Ok(Operand { column, scale: 1, offset: 0, keys: Some(keys), table: Some(table.into()) })
    }
}
