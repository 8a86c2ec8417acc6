//! Turns an [`Aggregation`] into the definitions that `cl/aggregate.cl` asks for.
//!
//! Only numbers and fixed names are written: no text from a query reaches the source.

use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;

use super::discovery::Info;
use super::programs::MAX_GROUP_SIZE;
use super::{DeviceError, Result};
use crate::program::{Aggregation, Fold, KeySet, Node, Totals};

/// More bit matrices than this do not fit a work item's registers.
const MAX_MATRICES: usize = 6;
/// OpenCL promises 1,024 bytes of parameters.
const MAX_CONSTANTS: usize = 100;
const MAX_SLOTS: usize = 48;
/// Copies of a local table stop here, so that several work groups share a compute unit.
const COPIED_TABLE_BYTES: usize = 24 << 10;
/// One copy for each work item that runs in lockstep.
const MAX_COPIES: usize = 32;
/// One for each work item, as 64-bit totals take several steps, which others can interrupt.
const MAX_WIDE_COPIES: usize = MAX_GROUP_SIZE;

#[derive(Clone)]
pub(super) enum Constant {
    Word(u64),
    /// Passed as its offset in the upload, as keys are.
    Table(ScalarBuffer<u32>),
    Keys(Arc<KeySet>),
}

/// How one slot lies in the device's table.
#[derive(Clone, Copy)]
struct Cell {
    first_word: usize,
    words: usize,
    /// One 64-bit word, where the others have each of their words in a separate array.
    wide: bool,
}

pub(crate) struct AggregateKernel {
    pub(super) definitions: Arc<str>,
    pub(super) constants: Vec<Constant>,
    pub(super) program: Arc<Aggregation>,
    /// The groups, rounded up to an even number.
    pub(super) entries: usize,
    pub(super) table_words: usize,
    /// Copies of the table in local memory; 0 where it does not fit.
    pub(super) copies: usize,
    cells: Vec<Cell>,
}

/// Packs the columns' planes into 32x32 bit matrices.
#[derive(Default)]
struct Matrices {
    filled: Vec<u32>,
    loads: String,
}

impl Matrices {
    /// The expression for the code of field `field`, which has at most `width` bits.
    fn code(&mut self, field: usize, width: u32) -> String {
        let low = format!("BITS({})", self.place(field, 0, width.clamp(1, 32)));
        if width <= 32 { low } else { format!("upsample(BITS({}), {low})", self.place(field, 32, width - 32)) }
    }

    /// Finds room for some of a field's planes. Returns the matrix, the first row and the number of rows.
    fn place(&mut self, field: usize, from: u32, bits: u32) -> String {
        let matrix = self.filled.iter().position(|filled| filled + bits <= 32).unwrap_or_else(|| {
            self.filled.push(0);
            self.filled.len() - 1
        });
        let at = self.filled[matrix];
        self.filled[matrix] += bits;
        self.loads += &format!(" LOAD({matrix}, {at}, {field}, {from}, {bits})");
        format!("{matrix}, {at}, {bits}")
    }
}

impl AggregateKernel {
    /// `width` gives the most bits that a column's codes have in any segment.
    pub fn new(program: &Arc<Aggregation>, info: &Info, width: impl Fn(usize) -> u32) -> Result<Self> {
        let (mut matrices, mut constants, mut compute, mut fields) =
            (Matrices::default(), Vec::new(), String::new(), 0..);
        let by_planes = program.only_sums_columns() && !program.narrow.contains(&false);
        // Each node is a field of its own then.
        let places = program.columns().enumerate().filter(|_| by_planes);
        let places: Vec<_> = places.map(|(field, column)| matrices.place(field, 0, width(column).max(1))).collect();
        for (index, node) in program.nodes.iter().enumerate().filter(|_| !by_planes) {
            let kind = if program.narrow[index] { "uint" } else { "ulong" };
            let mut constant = |value| {
                constants.push(value);
                format!("({kind})k{}", constants.len() - 1)
            };
            let value = match *node {
                Node::Rank { column } => {
                    let field = fields.next().unwrap_or_default();
                    format!("RANK({kind}, {field}, {})", matrices.code(field, width(column)))
                }
                Node::Constant(word) => constant(Constant::Word(word)),
                Node::Affine { input, scale, offset } => {
                    format!("v{input} * {} + {}", constant(Constant::Word(scale)), constant(Constant::Word(offset)))
                }
                Node::Apply(operator, left, right) => format!("{}(v{left}, v{right})", operator.name()),
                Node::Lookup { input, ref table } => {
                    format!("LOOKUP({}, v{input})", constant(Constant::Table(table.clone())))
                }
                Node::Position { input, ref keys } => {
                    format!("position_of(program, {}, v{input})", constant(Constant::Keys(Arc::clone(keys))))
                }
                Node::Choose { condition, then, otherwise } => format!("HOLDS({condition}) ? v{then} : v{otherwise}"),
            };
            compute += &format!(" const {kind} v{index} = {value};");
        }

        let (mut cells, mut slots, mut words) = (Vec::new(), String::new(), 0);
        for (index, slot) in program.slots.iter().enumerate() {
            // A launch has fewer than 2^32 rows, so a sum needs one word more than its input.
            let (kind, size, wide) = match slot.fold {
                Fold::Count => ("SUM32", 1, false),
                Fold::Sum(input) if program.narrow[input] => ("SUM64", 2, false),
                Fold::Sum(_) => ("SUM96", 3, false),
                Fold::Max(input) if program.narrow[input] => ("MAX32", 1, false),
                Fold::Max(_) => ("MAX64", 2, true),
                Fold::FloatSum(_) => ("FLOAT_SUM", 2, true),
            };
            let value = if by_planes {
                let rows = slot.condition.map_or("rows".into(), |condition| format!("rows & conditions[{condition}]"));
                slot.fold
                    .input()
                    .map_or(format!("popcount({rows})"), |input| format!("SUM_OF({}, {input}, {rows})", places[input]))
            } else {
                let value = slot.fold.input().map_or("1".into(), |input| format!("v{input}"));
                slot.condition.map_or(value.clone(), |condition| format!("HOLDS({condition}) ? {value} : 0"))
            };
            slots += &format!(" X({index}, {kind}, {words}, {value})");
            cells.push(Cell { first_word: words, words: size, wide });
            words += size;
        }

        let floats = program.nodes.iter().any(|node| matches!(node, Node::Apply(operator, ..) if operator.is_float()))
            || program.slots.iter().any(|slot| matches!(slot.fold, Fold::FloatSum(_)));
        let wide_atomics = cells.iter().any(|cell| cell.wide);
        let declined = [
            (floats && !info.floats, "the device lacks exact floating-point arithmetic"),
            (program.needs_stocks_digits(), "a logarithm or exponential must match stock's to the last digit"),
            (wide_atomics && !info.wide_atomics, "the device lacks 64-bit atomics"),
            (matrices.filled.len() > MAX_MATRICES, "the aggregates read more than 192 bits of each row"),
            (
                constants.len() > MAX_CONSTANTS || cells.len() > MAX_SLOTS,
                "there are too many aggregates for one kernel",
            ),
        ];
        if let Some((_, why)) = declined.iter().find(|(applies, _)| *applies) {
            return Err(DeviceError::Declined((*why).into()));
        }

        let entries = program.groups.next_multiple_of(2);
        let table_bytes = entries * words * 4;
        let copies = match program.group {
            // The compiler needs a little local memory of its own.
            _ if table_bytes as u64 + 1024 > info.local_memory.min(64 << 10) => 0,
            None => 1,
            Some(_) => {
                let most = if wide_atomics { MAX_WIDE_COPIES } else { MAX_COPIES };
                1 << (COPIED_TABLE_BYTES.min(info.local_memory as usize / 2) / table_bytes).clamp(1, most).ilog2()
            }
        };
        let group = program.group.map_or("0".into(), |group| format!("v{group}"));
        let parameters: String = (0..constants.len()).map(|index| format!(", ulong k{index}")).collect();
        let mut definitions = format!(
            "#define CONSTANTS {parameters}\n#define MATRICES {}\n#define LOAD_MATRICES {}\n#define CONDITIONS {}\n\
             #define COMPUTE {compute} const uint group = {group};\n#define SLOTS(X) {slots}\n#define TABLE_WORDS {words}\n",
            matrices.filled.len(),
            matrices.loads,
            program.conditions.len(),
        );
        let switches = [
            ("BY_PLANES", by_planes),
            ("SPARSE", program.sparse),
            ("LOCAL_TABLE", copies > 0),
            ("FLOATS", floats),
            ("WIDE_ATOMICS", wide_atomics),
            ("PTX_FLOAT_SUMS", floats && info.ptx_float_sums),
        ];
        for (name, _) in switches.iter().filter(|(_, on)| *on) {
            definitions += &format!("#define {name}\n");
        }
        Ok(Self {
            definitions: definitions.into(),
            constants,
            program: Arc::clone(program),
            entries,
            table_words: entries * words,
            copies,
            cells,
        })
    }

    /// The totals in the table that a launch filled.
    pub fn totals(&self, table: &[u32]) -> Totals {
        Totals::from_fn(self.program.groups, self.cells.len(), |group, slot| {
            let Cell { first_word, words, wide } = self.cells[slot];
            let (start, step) = if wide { (2 * group, 1) } else { (group, self.entries) };
            let word =
                |index: usize| u128::from(table[first_word * self.entries + start + index * step]) << (32 * index);
            (0..words).map(word).sum()
        })
    }
}
