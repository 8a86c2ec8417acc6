//! Two-valued predicates over a table's ranks.
//!
//! SQL's third value is gone by this point: a predicate says which rows make a SQL expression
//! true, and NULL is a member of a set like any other value.

use std::collections::BTreeMap;
use std::ops::Not;
use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;

use super::steps::MAX_RANGES;
use super::{KeySet, Node, NodeId, RankSet};
use crate::column::Places;

/// The deepest alternation of AND and OR. It sizes a stack in the kernels.
pub(crate) const MAX_NESTING: usize = 16;

/// One side of a [`Comparison`]: an order-preserving map from a column's ranks to a common scale.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Operand {
    pub column: usize,
    pub scale: u64,
    pub offset: u64,
    /// For a column of a joined table: the position among these keys is what `table` maps.
    pub keys: Option<Arc<KeySet>>,
    /// Applied last. Strings need it, as their ranks are not in order.
    pub table: Option<ScalarBuffer<u32>>,
    /// Or else this: a key with these places becomes the key of its double's bits. Both count from `i64::MIN`.
    pub places: Option<Places>,
}

impl Operand {
    /// Maps each rank to `rank * scale + offset`, and no further.
    pub fn linear(column: usize, scale: u64, offset: u64) -> Self {
        Self { column, scale, offset, keys: None, table: None, places: None }
    }
}

/// `left < right` or `left = right`. It says nothing of NULLs, which are tested beside it.
#[derive(Debug, PartialEq)]
pub(crate) struct Comparison {
    pub operands: [Operand; 2],
    pub equality: bool,
    /// Where -0.0 lies on the common scale. It counts as +0.0, which comes next.
    pub negative_zero: Option<u64>,
}

impl Comparison {
    /// A guess at the share of rows that pass.
    pub fn share(equality: bool) -> f64 {
        if equality { 0.1 } else { 0.5 }
    }
}

/// A [`Comparison`] of two nodes' words. Only the CPU computes it; a device leaves its rows undecided.
#[derive(Debug, PartialEq)]
pub(crate) struct Computed {
    /// None of them has a condition.
    pub nodes: Vec<Node>,
    pub sides: [NodeId; 2],
    pub equality: bool,
    /// Whether the sides are finite doubles, and not unsigned integers.
    pub floats: bool,
    /// A guess at the share of rows that pass.
    pub share: f64,
}

impl Computed {
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter_map(Node::column)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Predicate {
    Member {
        column: usize,
        set: Arc<RankSet>,
    },
    /// Like a comparison, it says nothing of NULLs.
    Keys {
        column: usize,
        set: Arc<KeySet>,
    },
    Compare(Arc<Comparison>),
    Computed(Arc<Computed>),
    /// A conjunction, true when empty.
    All(Vec<Predicate>),
    Not(Box<Predicate>),
}

impl Predicate {
    pub const TRUE: Self = Self::All(Vec::new());

    pub fn constant(value: bool) -> Self {
        if value { Self::TRUE } else { !Self::TRUE }
    }

    pub fn member(column: usize, set: RankSet) -> Self {
        Self::Member { column, set: Arc::new(set) }
    }

    /// The rows whose rank in `column` is in `set`. Those with NULL there may or may not pass.
    pub fn keys(column: usize, set: Arc<KeySet>) -> Self {
        match set.ranges(MAX_RANGES) {
            Some(ranges) => Self::member(column, RankSet::new(ranges, set.max, false)),
            None => Self::Keys { column, set },
        }
    }

    /// The conjunction, with all sets of one column merged into one test.
    pub fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut sets = BTreeMap::<usize, Vec<Arc<RankSet>>>::new();
        let mut others = Vec::new();
        for part in parts.into_iter().flat_map(|part| if let Self::All(inner) = part { inner } else { vec![part] }) {
            match part {
                Self::Member { column, set } => sets.entry(column).or_default().push(set),
                other => others.push(other),
            }
        }
        let mut members: Vec<_> = sets.into_iter().map(|(column, sets)| (column, intersection(sets))).collect();
        // Later tests read nothing for rows that earlier ones have ruled out.
        members.sort_by_key(|(_, set)| set.ranges().len());
        let order = |part: &Self| match part {
            Self::Keys { .. } => part.selectivity(),
            _ if part.is_computed() => 3.0,
            _ => 2.0,
        };
        others.sort_by(|a, b| order(a).total_cmp(&order(b)));
        let mut parts: Vec<_> =
            members.into_iter().map(|(column, set)| Self::Member { column, set }).chain(others).collect();
        if parts.len() == 1 { parts.remove(0) } else { Self::All(parts) }
    }

    pub fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        !Self::all(parts.into_iter().map(Not::not))
    }

    pub fn and(self, other: Self) -> Self {
        Self::all([self, other])
    }

    pub fn or(self, other: Self) -> Self {
        Self::any([self, other])
    }

    /// A set that has this column's rank in every row that passes.
    pub fn required_set(&self, wanted: usize) -> Option<&RankSet> {
        match self {
            Self::Member { column, set } if *column == wanted => Some(set),
            Self::All(parts) => parts.iter().find_map(|part| part.required_set(wanted)),
            _ => None,
        }
    }

    /// Whether a row passes that is NULL in every column, if tests that say nothing of NULLs fail there.
    pub fn passes_nulls(&self) -> bool {
        match self {
            Self::Member { set, .. } => set.has_null,
            Self::Keys { .. } | Self::Compare(_) | Self::Computed(_) => false,
            Self::All(parts) => parts.iter().all(Self::passes_nulls),
            Self::Not(inner) => !inner.passes_nulls(),
        }
    }

    pub fn nesting(&self) -> usize {
        match self {
            Self::Member { .. } | Self::Keys { .. } | Self::Compare(_) | Self::Computed(_) => 0,
            Self::All(parts) => parts.iter().map(Self::nesting).max().unwrap_or(0),
            Self::Not(inner) => 1 + inner.nesting(),
        }
    }

    /// How many columns its tests read.
    pub fn size(&self) -> usize {
        let mut size = 0;
        self.for_each_column(&mut |_| size += 1);
        size
    }

    /// A guess at the share of rows that pass, as if ranks were uniform and columns independent.
    pub fn selectivity(&self) -> f64 {
        match self {
            Self::Member { set, .. } => set.share,
            Self::Keys { set, .. } => set.count() as f64 / (set.max as f64 + 1.0),
            Self::Compare(comparison) => Comparison::share(comparison.equality),
            Self::Computed(computed) => computed.share,
            Self::All(parts) => parts.iter().map(Self::selectivity).product(),
            Self::Not(inner) => 1.0 - inner.selectivity(),
        }
    }

    /// Whether any of its tests is [`Computed`].
    pub fn is_computed(&self) -> bool {
        let mut found = false;
        self.for_each_test(&mut |test| found |= matches!(test, Self::Computed(_)));
        found
    }

    pub fn for_each_test(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::All(parts) => parts.iter().for_each(|part| part.for_each_test(visit)),
            Self::Not(inner) => inner.for_each_test(visit),
            test => visit(test),
        }
    }

    pub fn for_each_column(&self, visit: &mut impl FnMut(usize)) {
        self.for_each_test(&mut |test| match test {
            Self::Member { column, .. } | Self::Keys { column, .. } => visit(*column),
            Self::Compare(comparison) => comparison.operands.iter().for_each(|operand| visit(operand.column)),
            Self::Computed(computed) => computed.columns().for_each(&mut *visit),
            Self::All(_) | Self::Not(_) => {}
        });
    }
}

fn intersection(mut sets: Vec<Arc<RankSet>>) -> Arc<RankSet> {
    if sets.len() == 1 { sets.remove(0) } else { Arc::new(RankSet::intersection(&sets)) }
}

impl Not for Predicate {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Member { column, set } => Self::member(column, set.complement()),
            Self::Not(inner) => *inner,
            other => Self::Not(Box::new(other)),
        }
    }
}
