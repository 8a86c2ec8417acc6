//! Computes a program's nodes, a vector of words at a time.

use std::ops::Index;

use super::divide;
use crate::program::{Node, NodeId, Operator};

/// Each node's words, in the same vectors each time.
pub(super) struct Words {
    vectors: Vec<Vec<u64>>,
    /// The ranks that one affine node alone reads. That node decodes them itself, which spares a pass.
    is_inlined: Vec<bool>,
}

impl Index<NodeId> for Words {
    type Output = [u64];

    #[inline(always)]
    fn index(&self, node: NodeId) -> &[u64] {
        &self.vectors[node]
    }
}

impl Words {
    /// Only the words of `results` may be read.
    pub fn new(nodes: &[Node], results: impl IntoIterator<Item = NodeId>) -> Self {
        let (mut readers, mut is_inlined) = (vec![0; nodes.len()], vec![false; nodes.len()]);
        nodes.iter().flat_map(Node::inputs).chain(results).for_each(|node| readers[node] += 1);
        for node in nodes {
            if let Node::Affine { input, .. } = *node {
                is_inlined[input] = readers[input] == 1 && nodes[input].column().is_some();
            }
        }
        Self { vectors: vec![Vec::new(); nodes.len()], is_inlined }
    }

    /// Gives each node `count` words. `conditions` have all ones or zero for each row.
    /// `read` fills in a column's ranks, times a scale and plus an offset.
    #[inline(always)]
    pub fn compute(
        &mut self,
        nodes: &[Node],
        conditions: &[Vec<u64>],
        count: usize,
        mut read: impl FnMut(usize, (u64, u64), &mut [u64]),
    ) {
        for (index, node) in nodes.iter().enumerate().filter(|&(index, _)| !self.is_inlined[index]) {
            let (inputs, [words, ..]) = self.vectors.split_at_mut(index) else { continue };
            words.resize(count, if let Node::Constant(value) = *node { value } else { 0 });
            match *node {
                Node::Rank { column } => read(column, (1, 0), words),
                Node::Affine { input, scale, offset }
                    if self.is_inlined[input]
                        && let Node::Rank { column } = nodes[input] =>
                {
                    read(column, (scale, offset), words)
                }
                Node::Constant(_) => {}
                Node::Affine { input, scale: 1, offset } => {
                    map(words, &inputs[input], |word| word.wrapping_add(offset))
                }
                Node::Affine { input, scale, offset } => {
                    map(words, &inputs[input], |word| word.wrapping_mul(scale).wrapping_add(offset))
                }
                Node::Apply(Operator::Divide, left, right) if let Node::Constant(divisor @ 1..) = nodes[right] => {
                    words.copy_from_slice(&inputs[left]);
                    divide::<false>(words, divisor);
                }
                Node::Apply(operator, left, right) => operator.apply(&inputs[left], &inputs[right], words),
                Node::Lookup { input, ref table } => map(words, &inputs[input], |word| table[word as usize].into()),
                Node::Position { input, ref keys } => map(words, &inputs[input], |word| keys.find(word).0 as u64),
                Node::Choose { condition, then, otherwise } => {
                    let choices = inputs[then].iter().zip(&inputs[otherwise]);
                    for ((word, flag), (then, otherwise)) in words.iter_mut().zip(&conditions[condition]).zip(choices) {
                        *word = (then & flag) | (otherwise & !flag);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn map(results: &mut [u64], inputs: &[u64], function: impl Fn(u64) -> u64) {
    for (result, &input) in results.iter_mut().zip(inputs) {
        *result = function(input);
    }
}
