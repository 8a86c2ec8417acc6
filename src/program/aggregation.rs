//! Grouped aggregates as arithmetic on 64-bit words.
//!
//! Integer arithmetic wraps. Whoever builds a program has shown from the columns' bounds that each
//! word that is summed, compared or used as an index is exact. NULLs never reach the arithmetic:
//! they are part of a slot's condition.

use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;
use rayon::prelude::*;

use super::{KeySet, Predicate};
use crate::column::{float_from_key, float_key};

/// A position in [`Aggregation::nodes`].
pub(crate) type NodeId = usize;

/// Defines each operator once: its name here, its name in `cl/arithmetic.cl`, and its meaning.
macro_rules! operators {
    ($($variant:ident $name:literal |$a:pat_param, $b:pat_param| $body:expr,)*) => {
        /// Floats travel as the bits of an `f64`. Unary operators ignore their second operand.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Operator { $($variant),* }

        impl Operator {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            #[inline(always)]
            pub fn apply(self, left: &[u64], right: &[u64], results: &mut [u64]) {
                let rows = results.iter_mut().zip(left.iter().zip(right));
                match self {
                    $(Self::$variant => for (result, (&$a, &$b)) in rows { *result = $body }),*
                }
            }
        }
    };
}

operators! {
    Add "word_add" |a, b| a.wrapping_add(b),
    Multiply "word_multiply" |a, b| a.wrapping_mul(b),
    Divide "word_divide" |a, b| a.checked_div(b).unwrap_or(0),
    Minimum "word_minimum" |a, b| a.min(b),
    And "word_and" |a, b| a & b,
    FloatAdd "float_add" |a, b| (f64::from_bits(a) + f64::from_bits(b)).to_bits(),
    FloatSubtract "float_subtract" |a, b| (f64::from_bits(a) - f64::from_bits(b)).to_bits(),
    FloatMultiply "float_multiply" |a, b| (f64::from_bits(a) * f64::from_bits(b)).to_bits(),
    FloatDivide "float_divide" |a, b| (f64::from_bits(a) / f64::from_bits(b)).to_bits(),
    FloatSqrt "float_sqrt" |a, _| f64::from_bits(a).sqrt().to_bits(),
    FloatExp "float_exp" |a, _| f64::from_bits(a).exp().to_bits(),
    FloatLn "float_ln" |a, _| f64::from_bits(a).ln().to_bits(),
    FloatLog2 "float_log2" |a, _| f64::from_bits(a).log2().to_bits(),
    FloatLog10 "float_log10" |a, _| f64::from_bits(a).log10().to_bits(),
    FloatFloor "float_floor" |a, _| f64::from_bits(a).floor().to_bits(),
    FloatCeil "float_ceil" |a, _| f64::from_bits(a).ceil().to_bits(),
    FloatRound "float_round" |a, _| f64::from_bits(a).round().to_bits(),
    FloatToSigned "float_to_signed" |a, _| f64::from_bits(a) as i64 as u64,
    FloatFromSigned "float_from_signed" |a, _| (a as i64 as f64).to_bits(),
    FloatFromUnsigned "float_from_unsigned" |a, _| (a as f64).to_bits(),
    FloatFromKey32 "float_from_key32" |a, _| float_from_key(a as i64, 4).to_bits(),
    FloatFromKey64 "float_from_key64" |a, _| float_from_key(a as i64, 8).to_bits(),
    FloatToSingle "float_to_single" |a, zero| f64::from(f64::from_bits(a | zero) as f32).to_bits(),
    FloatToKey "float_to_key" |a, _| float_key(f64::from_bits(a)) as u64,
}

impl Operator {
    pub fn is_float(self) -> bool {
        !matches!(self, Self::Add | Self::Multiply | Self::Divide | Self::Minimum | Self::And)
    }

    /// Whether libraries differ in its last digit, so that only the host's gives stock's result.
    pub fn is_inexact(self) -> bool {
        matches!(self, Self::FloatExp | Self::FloatLn | Self::FloatLog2 | Self::FloatLog10)
    }
}

/// One word for each row. A node reads only the nodes before it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Node {
    Rank { column: usize },
    Constant(u64),
    Affine { input: NodeId, scale: u64, offset: u64 },
    Apply(Operator, NodeId, NodeId),
    Lookup { input: NodeId, table: ScalarBuffer<u32> },
    Position { input: NodeId, keys: Arc<KeySet> },
    Choose { condition: usize, then: NodeId, otherwise: NodeId },
}

impl Node {
    /// The column whose ranks it is.
    pub fn column(&self) -> Option<usize> {
        if let Self::Rank { column } = self { Some(*column) } else { None }
    }

    pub fn inputs(&self) -> Vec<NodeId> {
        self.clone().inputs_mut().map(|input| *input).collect()
    }

    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut NodeId> {
        let inputs = match self {
            Self::Rank { .. } | Self::Constant(_) => [None, None],
            Self::Affine { input, .. } | Self::Lookup { input, .. } | Self::Position { input, .. } => {
                [Some(input), None]
            }
            Self::Apply(_, a, b) | Self::Choose { then: a, otherwise: b, .. } => [Some(a), Some(b)],
        };
        inputs.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fold {
    Count,
    Sum(NodeId),
    /// A minimum is the maximum of the mirrored word.
    Max(NodeId),
    FloatSum(NodeId),
}

impl Fold {
    pub fn input(mut self) -> Option<NodeId> {
        self.input_mut().copied()
    }

    fn input_mut(&mut self) -> Option<&mut NodeId> {
        match self {
            Self::Count => None,
            Self::Sum(node) | Self::Max(node) | Self::FloatSum(node) => Some(node),
        }
    }

    /// Combines two totals. Zero is neutral for every fold.
    #[inline(always)]
    pub fn merge(self, a: u128, b: u128) -> u128 {
        match self {
            Self::Count | Self::Sum(_) => a.wrapping_add(b),
            Self::Max(_) => a.max(b),
            Self::FloatSum(_) => (f64::from_bits(a as u64) + f64::from_bits(b as u64)).to_bits().into(),
        }
    }
}

/// One total in each group, over the rows that meet a condition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Slot {
    pub fold: Fold,
    pub condition: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Aggregation {
    pub nodes: Vec<Node>,
    /// For each node, whether it is known to fit 32 bits whatever the query's literals are.
    pub narrow: Vec<bool>,
    pub conditions: Vec<Predicate>,
    pub slots: Vec<Slot>,
    /// Each row's group, below `groups`. `None` puts all rows in group 0.
    pub group: Option<NodeId>,
    pub groups: usize,
    /// Reads every residual bit as zero.
    pub approximate: bool,
    /// Expects few of a word's rows to match, as after joins.
    pub sparse: bool,
}

impl Aggregation {
    /// The size of its [`Totals`].
    pub fn cells(&self) -> usize {
        self.groups * self.slots.len()
    }

    /// Counts the rows of each rank of `column`, which are below `null`, and as group `null` those not `valid`.
    pub fn histogram(column: usize, null: u64, valid: Predicate) -> Self {
        Self {
            nodes: vec![
                Node::Rank { column },
                Node::Constant(null),
                Node::Choose { condition: 0, then: 0, otherwise: 1 },
            ],
            narrow: vec![true; 3],
            conditions: vec![valid],
            slots: vec![Slot { fold: Fold::Count, condition: None }],
            group: Some(2),
            groups: null as usize + 1,
            ..Self::default()
        }
    }

    /// Whether it does no more than count the matching rows.
    pub fn only_counts(&self) -> bool {
        self.group.is_none() && self.slots.len() == 1 && self.conditions.is_empty()
    }

    /// Whether it only counts rows and sums plain columns, in one group, which counting the planes' bits can do.
    pub fn only_sums_columns(&self) -> bool {
        self.group.is_none()
            && self.nodes.iter().all(|node| matches!(node, Node::Rank { .. }))
            && self.slots.iter().all(|slot| matches!(slot.fold, Fold::Count | Fold::Sum(_)))
    }

    /// Whether the last digit of an inexact operator could change more than the last digits of a sum of floats.
    pub fn needs_stocks_digits(&self) -> bool {
        let mut is_inexact: Vec<bool> = Vec::new();
        for node in &self.nodes {
            let reads_inexact = node.inputs().iter().any(|&input| is_inexact[input]);
            is_inexact.push(match node {
                Node::Apply(Operator::FloatMultiply | Operator::FloatDivide, ..) => reads_inexact,
                _ if reads_inexact => return true,
                _ => matches!(node, Node::Apply(operator, ..) if operator.is_inexact()),
            });
        }
        // Other folds and the group read a float only through further nodes.
        false
    }

    /// The nodes that slots fold, and that of the group.
    pub fn results_mut(&mut self) -> impl Iterator<Item = &mut NodeId> {
        self.slots.iter_mut().filter_map(|slot| slot.fold.input_mut()).chain(&mut self.group)
    }

    /// The columns whose ranks are read, in node order.
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.nodes.iter().filter_map(Node::column)
    }
}

/// The partial or final result of an [`Aggregation`]: for each group, a total for each slot.
pub(crate) struct Totals {
    pub cells: Vec<u128>,
    slots: usize,
}

impl Totals {
    /// Cells that are worth a job of their own.
    pub const JOB_CELLS: usize = 1 << 14;

    pub fn new(groups: usize, slots: usize) -> Self {
        Self { cells: vec![0; groups * slots], slots }
    }

    /// `total` is given a group and a slot. Many are computed on all cores.
    pub fn from_fn(groups: usize, slots: usize, total: impl Fn(usize, usize) -> u128 + Sync) -> Self {
        // Dividing 32-bit numbers is several times faster.
        let cell = |cell: u32| total((cell / slots as u32) as usize, (cell % slots as u32) as usize);
        let cells = (0..(groups * slots) as u32).into_par_iter().with_min_len(Self::JOB_CELLS).map(cell);
        Self { cells: cells.collect(), slots }
    }

    /// One group with one count.
    pub fn of_count(rows: usize) -> Self {
        Self { cells: vec![rows as u128], slots: 1 }
    }

    pub fn get(&self, group: usize, slot: usize) -> u128 {
        self.cells[group * self.slots + slot]
    }

    /// Adds in the cells of other totals of the same slots.
    pub fn merge(cells: &mut [u128], others: &[u128], slots: &[Slot]) {
        for ((cell, &other), slot) in cells.iter_mut().zip(others).zip(slots.iter().cycle()) {
            *cell = slot.fold.merge(*cell, other);
        }
    }
}
