//! A predicate bound to one segment: a flat list of tests on its codes.
//!
//! An executor starts with every row and lets each step remove some. OR is written by De Morgan's
//! law, as a group of negated tests.

use std::ops::{BitAnd, BitOr, BitXor, Not};
use std::sync::Arc;

use super::{Approximation, Comparison, Computed, KeySet, Operand, Predicate, RankSet};
use crate::column::{Encoding, low_bits};

/// Up to this many ranges, testing each on the planes beats decoding the codes for a lookup.
pub(super) const MAX_RANGES: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nulls {
    None,
    Some,
    All,
}

/// What binding needs to know of one column of one segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColumnFacts {
    /// The segment's codes, with the table's ranks as their keys.
    pub ranks: Encoding,
    pub nulls: Nulls,
}

impl ColumnFacts {
    /// The scale and offset that make `offset + rank * scale` of the segment's codes, modulo 2^64.
    pub fn on_codes(&self, scale: u64, offset: u64) -> (u64, u64) {
        (self.ranks.step.wrapping_mul(scale), (self.ranks.base as u64).wrapping_mul(scale).wrapping_add(offset))
    }

    /// The least and the greatest rank in these segments.
    pub fn hull<'a>(segments: impl Iterator<Item = &'a Self>) -> Option<[u64; 2]> {
        let ends = segments.map(|facts| [facts.ranks.base as u64, facts.ranks.max_key() as u64]);
        ends.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
    }
}

/// The codes `first..=last` of a column `width` bits wide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CodeRange {
    pub first: u64,
    pub last: u64,
    pub width: u32,
}

impl CodeRange {
    /// On the plane of a column's NULLs.
    pub const NOT_NULL: Self = Self { first: 1, last: 1, width: 1 };

    /// How many leading planes can still put a row below `first`, and how many above `last`.
    pub fn deciding_planes(&self) -> [u32; 2] {
        [self.first.trailing_zeros(), self.last.trailing_ones()].map(|trailing| self.width.saturating_sub(trailing))
    }

    /// The bits of `first` and `last` in a plane.
    pub fn bits(&self, plane: u32) -> [bool; 2] {
        [self.first, self.last].map(|bound| bound >> (self.width - 1 - plane) & 1 == 1)
    }
}

/// Carries a range test through one plane, for as many rows as `T` has bits.
///
/// `tied` holds the rows that equal each bound so far, and `bounds` their bits in this plane.
/// Returns the rows that this plane puts outside the range.
#[inline(always)]
pub(crate) fn compare_plane<T>(tied: &mut [T; 2], bounds: [T; 2], plane: T) -> T
where
    T: Copy + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T> + Not<Output = T>,
{
    let outside = (tied[0] & bounds[0] & !plane) | (tied[1] & !bounds[1] & plane);
    *tied = [tied[0] & !(plane ^ bounds[0]), tied[1] & !(plane ^ bounds[1])];
    outside
}

#[derive(Clone, Debug)]
pub(crate) enum Test {
    NotNull { column: usize },
    Range { column: usize, range: CodeRange },
    Set { column: usize, set: Arc<RankSet> },
    Keys { column: usize, set: Arc<KeySet> },
    Compare(Arc<Comparison>),
    Computed(Arc<Computed>),
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// Keeps the rows that pass the test or, if negated, those that fail it.
    Keep { test: Test, negated: bool },
    /// Starts a group on the rows that are left.
    Open,
    /// Ends a group, and removes the rows that it kept.
    Close,
}

impl Step {
    /// In range tests. A test that decodes its columns costs many.
    pub fn cost(&self) -> usize {
        match self {
            Self::Keep { test: Test::Set { .. } | Test::Keys { .. } | Test::Compare(_), .. } => 10,
            Self::Keep { test: Test::Computed(computed), .. } => 4 * computed.nodes.len(),
            _ => 1,
        }
    }

    pub fn is_computed(&self) -> bool {
        matches!(self, Self::Keep { test: Test::Computed(_), .. })
    }

    /// Whether a device could rule out many rows by it.
    pub fn narrows_on_device(&self) -> bool {
        matches!(self, Self::Keep { test, .. } if !matches!(test, Test::Computed(_) | Test::NotNull { .. }))
    }
}

/// Asks for the rows that approximations alone show to match or, if `widen`, do not rule out.
#[derive(Clone, Copy)]
pub(crate) struct Rounding<'a> {
    pub widen: bool,
    pub approximations: &'a [Approximation],
}

/// The steps of `predicate` on a segment: none if its bounds accept it, `None` if they rule it out.
pub(crate) fn bind(predicate: &Predicate, facts: &[ColumnFacts], rounding: Option<Rounding>) -> Option<Vec<Step>> {
    let mut binder = Binder { facts, rounding, steps: Vec::new() };
    binder.predicate(predicate).then_some(binder.steps)
}

/// Each method appends conjuncts, or returns false where no row can pass.
struct Binder<'a> {
    facts: &'a [ColumnFacts],
    rounding: Option<Rounding<'a>>,
    steps: Vec<Step>,
}

impl Binder<'_> {
    fn predicate(&mut self, predicate: &Predicate) -> bool {
        match predicate {
            Predicate::All(parts) => parts.iter().all(|part| self.predicate(part)),
            Predicate::Not(inner) => self.negated(|this| this.predicate(inner)),
            Predicate::Compare(comparison) => self.compare(comparison),
            Predicate::Computed(computed) => {
                let assumed = computed.columns().find_map(|column| self.assumed(column));
                assumed.unwrap_or_else(|| self.keep(Test::Computed(Arc::clone(computed))))
            }
            Predicate::Keys { column, set } => self.keys(*column, set),
            Predicate::Member { column, set } => match (self.facts[*column].nulls, set.has_null) {
                (Nulls::All, has_null) => has_null,
                (Nulls::None, _) => self.set(*column, set),
                (Nulls::Some, false) => self.set(*column, set) && self.keep(Test::NotNull { column: *column }),
                (Nulls::Some, true) => self.negated(|this| {
                    this.negated(|this| this.set(*column, set)) && this.keep(Test::NotNull { column: *column })
                }),
            },
        }
    }

    fn keep(&mut self, test: Test) -> bool {
        self.steps.push(Step::Keep { test, negated: false });
        true
    }

    fn negated(&mut self, inner: impl FnOnce(&mut Self) -> bool) -> bool {
        let start = self.steps.len();
        let flip = |this: &mut Self| this.rounding.iter_mut().for_each(|rounding| rounding.widen ^= true);
        flip(self);
        let possible = inner(self);
        flip(self);
        match &mut self.steps[start..] {
            _ if !possible => self.steps.truncate(start),
            [] => return false,
            [Step::Keep { negated, .. }] => *negated ^= true,
            _ => {
                self.steps.insert(start, Step::Open);
                self.steps.push(Step::Close);
            }
        }
        true
    }

    /// What to assume of a test on a whole value, where only approximations may be used.
    fn assumed(&self, column: usize) -> Option<bool> {
        self.rounding.filter(|rounding| !rounding.approximations[column].is_whole()).map(|rounding| rounding.widen)
    }

    fn set(&mut self, column: usize, set: &Arc<RankSet>) -> bool {
        let ranks = self.facts[column].ranks;
        let (min, max) = (ranks.base as u64, ranks.max_key() as u64);
        let ranges = set.overlapping(min, max);
        let (Some(&[first, _]), Some(&[_, last])) = (ranges.first(), ranges.last()) else { return false };
        if ranges.len() > MAX_RANGES {
            self.look_up(column, [first.max(min), last.min(max)], Test::Set { column, set: Arc::clone(set) })
        } else if ranges.len() == 1 {
            self.range(column, first, last)
        } else if first <= min && last >= max {
            ranges.windows(2).all(|pair| self.negated(|this| this.range(column, pair[0][1] + 1, pair[1][0] - 1)))
        } else {
            self.negated(|this| {
                ranges.iter().all(|&[first, last]| this.negated(|this| this.range(column, first, last)))
            })
        }
    }

    fn keys(&mut self, column: usize, set: &Arc<KeySet>) -> bool {
        let ranks = self.facts[column].ranks;
        let (first, last) = (set.first.max(ranks.base as u64), set.last.min(ranks.max_key() as u64));
        match if first <= last { set.count_between(first, last) as u64 } else { 0 } {
            0 => false,
            members if members - 1 == last - first => self.range(column, first, last),
            _ => self.look_up(column, [first, last], Test::Keys { column, set: Arc::clone(set) }),
        }
    }

    /// A test that decodes the column, and that only ranks from `first` to `last` can pass.
    fn look_up(&mut self, column: usize, [first, last]: [u64; 2], test: Test) -> bool {
        let ranks = self.facts[column].ranks;
        // Worth a pass of its own only where it spares many lookups.
        let hull_is_narrow = last - first < ranks.max_code * ranks.step / 2;
        (!hull_is_narrow || self.range(column, first, last)) && self.assumed(column).unwrap_or_else(|| self.keep(test))
    }

    fn range(&mut self, column: usize, first: u64, last: u64) -> bool {
        let ranks = &self.facts[column].ranks;
        let Some((first, last)) = ranks.codes_between(first.into(), last.into()) else { return false };
        let width = ranks.width();
        // No row lies above the greatest code, and a bound of all ones needs no plane.
        let mut range = CodeRange { first, last: if last == ranks.max_code { low_bits(width) } else { last }, width };
        if let Some(rounding) = self.rounding {
            let Some(rounded) = rounding.approximations[column].round(range, rounding.widen) else { return false };
            range = rounded;
        }
        range.deciding_planes() == [0, 0] || self.keep(Test::Range { column, range })
    }

    fn compare(&mut self, comparison: &Arc<Comparison>) -> bool {
        let [left, right] = comparison.operands.each_ref().map(|operand| {
            let ranks = &self.facts[operand.column].ranks;
            [ranks.base, ranks.max_key()].map(|rank| rank as u64 * operand.scale + operand.offset)
        });
        let is_linear = |operand: &Operand| operand.table.is_none() && operand.places.is_none();
        let plain = comparison.negative_zero.is_none() && comparison.operands.iter().all(is_linear);
        if plain && (left[1] < right[0] || right[1] < left[0]) {
            return !comparison.equality && left[1] < right[0];
        }
        let assumed = comparison.operands.iter().find_map(|operand| self.assumed(operand.column));
        assumed.unwrap_or_else(|| self.keep(Test::Compare(Arc::clone(comparison))))
    }
}
