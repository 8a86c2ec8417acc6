//! Builds an aggregation's nodes, and tracks the bounds that prove their words exact.

use datafusion::arrow::buffer::ScalarBuffer;

use super::{Translated, refuse};
use crate::program::{Aggregation, Fold, Node, NodeId, Operator, Predicate, Slot};

/// An integer: `offset + scale * word`, where the node's word lies in `0..=max`.
///
/// Adding or multiplying by a constant only changes these numbers, so `sum(x)`, `avg(x)` and
/// `sum(2 * x + 1)` share one slot, and it sums as few bits as can be.
#[derive(Clone, Copy, Debug)]
pub(super) struct Int {
    /// `None` for a constant.
    pub node: Option<NodeId>,
    pub max: u64,
    pub scale: i128,
    pub offset: i128,
}

fn too_wide<T>() -> Translated<T> {
    refuse("an expression's values may span more than 64 bits")
}

impl Int {
    pub fn constant(value: i128) -> Self {
        Self { node: None, max: 0, scale: 0, offset: value }
    }

    /// The least and the greatest value. Construction has checked that they fit.
    pub fn bounds(&self) -> [i128; 2] {
        let far = self.offset + self.scale * i128::from(self.max);
        [self.offset.min(far), self.offset.max(far)]
    }

    /// Whether each word stands for another value.
    pub fn has_distinct_values(&self) -> bool {
        self.scale != 0 || self.max == 0
    }

    /// `self * factor + addend`.
    pub fn affine(self, factor: i128, addend: i128) -> Translated<Self> {
        let checked = || {
            let (scale, offset) =
                (self.scale.checked_mul(factor)?, self.offset.checked_mul(factor)?.checked_add(addend)?);
            scale.checked_mul(self.max.into())?.checked_add(offset).map(|_| Self { scale, offset, ..self })
        };
        checked().map_or_else(too_wide, Ok)
    }
}

/// An integer that is known modulo 2^64, and by its bounds unless they overflow.
pub(super) struct Modular {
    pub word: NodeId,
    pub bounds: Option<[i128; 2]>,
}

/// Where `item` is in `known`, at whose end it is put if it is new.
pub(in crate::plan) fn position_or_push<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|known| *known == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

#[derive(Clone, Default)]
pub(super) struct Builder {
    pub program: Aggregation,
}

impl Builder {
    /// `narrow` promises that the word fits 32 bits whatever the query's literals are.
    pub fn node(&mut self, node: Node, narrow: bool) -> NodeId {
        let id = position_or_push(&mut self.program.nodes, node);
        self.program.narrow.resize(self.program.nodes.len(), narrow);
        id
    }

    pub fn constant(&mut self, word: u64) -> NodeId {
        self.node(Node::Constant(word), false)
    }

    pub fn apply(&mut self, operator: Operator, left: NodeId, right: NodeId) -> NodeId {
        self.node(Node::Apply(operator, left, right), false)
    }

    pub fn affine(&mut self, input: NodeId, scale: u64, offset: u64, narrow: bool) -> NodeId {
        match self.program.nodes[input] {
            _ if (scale, offset) == (1, 0) => input,
            Node::Affine { input: inner, scale: first, offset: added } if !narrow && !self.program.narrow[input] => {
                self.affine(inner, first.wrapping_mul(scale), added.wrapping_mul(scale).wrapping_add(offset), false)
            }
            _ => self.node(Node::Affine { input, scale, offset }, narrow),
        }
    }

    pub fn lookup(&mut self, input: NodeId, table: impl Into<ScalarBuffer<u32>>) -> NodeId {
        self.node(Node::Lookup { input, table: table.into() }, true)
    }

    /// Looks up words in one table if they fit 32 bits, and else in two.
    pub fn lookup_words(&mut self, input: NodeId, words: &[u64]) -> NodeId {
        let half = |shift: u32| words.iter().map(|word| (word >> shift) as u32).collect::<ScalarBuffer<u32>>();
        match words.iter().all(|&word| word <= u32::MAX.into()) {
            true => self.lookup(input, half(0)),
            false => self.wide_lookup(input, half(0), half(32)),
        }
    }

    /// Looks up the two halves of a word.
    pub fn wide_lookup(&mut self, input: NodeId, low: ScalarBuffer<u32>, high: ScalarBuffer<u32>) -> NodeId {
        let (low, high) = (self.lookup(input, low), self.lookup(input, high));
        let high = self.affine(high, 1 << 32, 0, false);
        self.apply(Operator::Add, high, low)
    }

    /// `None` for a condition that always holds.
    pub fn condition(&mut self, predicate: &Predicate) -> Option<usize> {
        (*predicate != Predicate::TRUE).then(|| position_or_push(&mut self.program.conditions, predicate.clone()))
    }

    pub fn choose(&mut self, predicate: &Predicate, then: NodeId, otherwise: NodeId, narrow: bool) -> NodeId {
        self.condition(predicate)
            .map_or(then, |condition| self.node(Node::Choose { condition, then, otherwise }, narrow))
    }

    pub fn slot(&mut self, fold: Fold, predicate: &Predicate) -> usize {
        let slot = Slot { fold, condition: self.condition(predicate) };
        position_or_push(&mut self.program.slots, slot)
    }

    /// The node of an integer's word.
    pub fn raw(&mut self, int: Int) -> NodeId {
        int.node.unwrap_or_else(|| self.constant(0))
    }

    /// A node for `int - origin`, modulo 2^64.
    pub fn word(&mut self, int: Int, origin: i128) -> NodeId {
        let offset = int.offset.wrapping_sub(origin) as u64;
        match int.node {
            Some(node) => self.affine(node, int.scale as u64, offset, false),
            None => self.constant(offset),
        }
    }

    pub fn add(&mut self, left: Int, right: Int) -> Modular {
        let (a, b) = (left.bounds(), right.bounds());
        let words = (self.word(left, 0), self.word(right, 0));
        Modular {
            word: self.apply(Operator::Add, words.0, words.1),
            bounds: a[0].checked_add(b[0]).zip(a[1].checked_add(b[1])).map(Into::into),
        }
    }

    pub fn multiply(&mut self, left: Int, right: Int) -> Modular {
        let corners = left.bounds().map(|a| right.bounds().map(|b| a.checked_mul(b)));
        let corners: Option<Vec<_>> = corners.into_iter().flatten().collect();
        let bounds = corners.and_then(|corners| Some([*corners.iter().min()?, *corners.iter().max()?]));
        let words = (self.word(left, 0), self.word(right, 0));
        Modular { word: self.apply(Operator::Multiply, words.0, words.1), bounds }
    }

    /// The integer itself, which its low bits tell where its bounds are close enough.
    pub fn exact(&mut self, Modular { word, bounds }: Modular) -> Translated<Int> {
        let Some((least, max)) =
            bounds.and_then(|[least, greatest]| Some((least, u64::try_from(greatest.checked_sub(least)?).ok()?)))
        else {
            return too_wide();
        };
        Ok(Int { node: Some(self.affine(word, 1, (least as u64).wrapping_neg(), false)), max, scale: 1, offset: least })
    }

    /// The integer as a type with this range holds it, which is at most 64 bits wide.
    pub fn wrapped(&mut self, word: NodeId, [least, greatest]: [i128; 2]) -> Int {
        let max = (greatest - least) as u64;
        let (shifted, mask) = (self.affine(word, 1, (least as u64).wrapping_neg(), false), self.constant(max));
        Int { node: Some(self.apply(Operator::And, shifted, mask)), max, scale: 1, offset: least }
    }

    /// `int / divisor`, for an integer that is not negative.
    pub fn divide(&mut self, int: Int, divisor: i128) -> Translated<Int> {
        let ([least, greatest], Ok(word @ 1..)) = (int.bounds(), u64::try_from(divisor)) else {
            return refuse("it divides by no positive constant");
        };
        if least < 0 || greatest > u64::MAX.into() {
            return refuse("it divides values that may be negative");
        }
        let words = (self.word(int, 0), self.constant(word));
        let word = self.apply(Operator::Divide, words.0, words.1);
        self.exact(Modular { word, bounds: Some([least / divisor, greatest / divisor]) })
    }

    /// The program, without the nodes that nothing reads.
    pub fn finish(self) -> Aggregation {
        self.finish_with([]).0
    }

    /// The same but for the `wanted` nodes, and where those then are.
    pub fn finish_with<const N: usize>(self, mut wanted: [NodeId; N]) -> (Aggregation, [NodeId; N]) {
        let mut program = self.program;
        let mut used = vec![false; program.nodes.len()];
        program.results_mut().chain(&mut wanted).for_each(|node| used[*node] = true);
        for (index, node) in program.nodes.iter_mut().enumerate().rev() {
            if used[index] {
                node.inputs_mut().for_each(|input| used[*input] = true);
            }
        }
        let renumber = |node: &mut NodeId| *node = used[..*node].iter().filter(|&&used| used).count();
        program.nodes.iter_mut().flat_map(Node::inputs_mut).for_each(renumber);
        program.results_mut().chain(&mut wanted).for_each(renumber);
        let kept = program.nodes.into_iter().zip(program.narrow).zip(&used).filter(|(_, used)| **used);
        (program.nodes, program.narrow) = kept.map(|(node, _)| node).unzip();
        (program, wanted)
    }
}
