//! Computes a program's nodes, a vector of words at a time.

use super::divide;
use crate::program::{Node, Operator};

/// Gives each node `count` words, in the same vectors each time.
/// `ranks` fills in those of a column, and `conditions` have all ones or zero for each row.
#[inline(always)]
pub(super) fn compute_nodes(
    nodes: &[Node],
    conditions: &[Vec<u64>],
    (all_words, count): (&mut [Vec<u64>], usize),
    mut ranks: impl FnMut(usize, &mut Vec<u64>),
) {
    for (index, node) in nodes.iter().enumerate() {
        let (inputs, [words, ..]) = all_words.split_at_mut(index) else { continue };
        words.resize(count, if let Node::Constant(value) = *node { value } else { 0 });
        match *node {
            Node::Rank { column } => ranks(column, words),
            Node::Constant(_) => {}
            Node::Affine { input, scale: 1, offset } => map(words, &inputs[input], |word| word.wrapping_add(offset)),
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

#[inline(always)]
fn map(results: &mut [u64], inputs: &[u64], function: impl Fn(u64) -> u64) {
    for (result, &input) in results.iter_mut().zip(inputs) {
        *result = function(input);
    }
}
