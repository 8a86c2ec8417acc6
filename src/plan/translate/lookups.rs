//! Columns of joined tables.
//!
//! Such a column is translated like any other. Afterwards its tests become tests on the scanned
//! table's key, and its ranks become lookups by that key, so that the executors see one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::SchemaRef;

use super::arithmetic::Builder;
use crate::column::Encoding;
use crate::program::{Aggregation, KeySet, Node, NodeId, Operator};
use crate::table::Snapshot;

/// Up to this many possible values, a joined column's groups are numbered by those that occur.
pub(in crate::plan) const MAX_RENUMBERED_RANKS: u64 = 1 << 16;

/// One decomposed column of a joined table.
#[derive(Clone)]
pub(in crate::plan) struct JoinedColumn {
    pub snapshot: Arc<Snapshot>,
    pub column: usize,
    pub domain: Encoding,
    /// In order, and at least those that joined rows have. `None` stands for all.
    pub ranks: Option<Vec<u64>>,
    /// Whether an outer join makes it NULL in rows without a match.
    pub is_optional: bool,
}

/// The scanned table's columns, and then those of all joined tables.
pub(in crate::plan) struct JoinedColumns {
    pub schema: SchemaRef,
    /// `None` for the scanned table's own, and where values do not decompose.
    pub columns: Vec<Option<JoinedColumn>>,
}

/// How to find a joined column's rank from a key of the scanned table.
pub(in crate::plan) struct Lookup {
    pub key: usize,
    pub keys: Arc<KeySet>,
    /// By position in `keys`: the ranks' low words and, if they have any, their high ones.
    pub words: Vec<ScalarBuffer<u32>>,
    /// Whether rows are looked up whose key is none of `keys`. They find an arbitrary rank.
    pub may_miss: bool,
}

impl Builder {
    fn look_up(&mut self, Lookup { key, keys, words, may_miss }: &Lookup) -> NodeId {
        let input = self.node(Node::Rank { column: *key }, keys.max <= u32::MAX.into());
        let position = match (keys.is_a_range(), may_miss) {
            (true, false) => self.affine(input, 1, keys.first.wrapping_neg(), true),
            (true, true) => {
                let distance = self.affine(input, 1, keys.first.wrapping_neg(), false);
                let end = self.constant(keys.count() as u64);
                self.node(Node::Apply(Operator::Minimum, distance, end), true)
            }
            (false, _) => self.node(Node::Position { input, keys: Arc::clone(keys) }, true),
        };
        match words.get(1) {
            Some(high) => self.wide_lookup(position, words[0].clone(), high.clone()),
            None => self.lookup(position, words[0].clone()),
        }
    }
}

/// Makes the program's nodes read the scanned table alone, given the `lookups` of its joined columns.
pub(in crate::plan) fn insert_lookups(program: &mut Aggregation, lookups: &BTreeMap<usize, Lookup>) {
    let (mut builder, mut ids) = (Builder::default(), Vec::new());
    for (mut node, &narrow) in program.nodes.drain(..).zip(&program.narrow) {
        node.inputs_mut().for_each(|input| *input = ids[*input]);
        ids.push(match node {
            Node::Rank { column } if let Some(lookup) = lookups.get(&column) => builder.look_up(lookup),
            _ => builder.node(node, narrow),
        });
    }
    (program.nodes, program.narrow) = (builder.program.nodes, builder.program.narrow);
    program.results_mut().for_each(|node| *node = ids[*node]);
}
