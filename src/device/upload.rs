//! Writes a launch's program in the layout that the kernels read. The structs mirror those in `cl/`.

use bytemuck::{Pod, Zeroable};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::ArrowNativeType;
use datafusion::common::HashMap;

use super::{DeviceSpan, Replica};
use crate::column::low_bits;
use crate::cpu::MANY_TIES;
use crate::program::{CodeRange, ColumnFacts, Comparison, KeySet, Members, Operand, RankSet, Relaxed, Step, Test, Tie};

/// The largest class table that a work group keeps in local memory.
pub(super) const LOCAL_CLASS_WORDS: usize = 4096;
/// A table of this size gets a write of its own, straight from where it lies.
const LARGE_TABLE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Span {
    pub first_tile: u32,
    pub first_row: u32,
    pub end_row: u32,
    pub stride: u32,
    pub steps_at: u32,
    pub step_count: u32,
    pub fields_at: u32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Field {
    scale: u64,
    offset: u64,
    slack: u64,
    planes_at: u32,
    count: u32,
}

impl Field {
    /// At most `limit` of a column's leading planes, where a code means `offset + code * scale`.
    pub fn leading(replica: &Replica, column: usize, limit: u32, (scale, offset): (u64, u64)) -> Self {
        let column = &replica.columns[column];
        let count = column.approximation.code_planes().min(limit);
        let unread = column.approximation.width - count;
        Self {
            scale: scale.unbounded_shl(unread),
            offset,
            slack: low_bits(unread).saturating_mul(scale),
            planes_at: column.planes_at,
            count,
        }
    }

    /// The planes that hold word `word` of a column's approximation, counted from the low end.
    pub fn word(replica: &Replica, column: usize, word: u32) -> Self {
        let column = &replica.columns[column];
        let end = column.approximation.code_planes().saturating_sub(32 * word);
        let count = end.min(32);
        Self { planes_at: column.planes_at + (end - count) * replica.stride, count, ..Self::zeroed() }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SetDetails {
    coarse: Field,
    fine: Field,
    origin: u64,
    shift: u32,
    last_bucket: u32,
    classes_at: u32,
    ranges_at: u32,
    range_count: u32,
    keys_at: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Keys {
    first: u64,
    last: u64,
    shift: u32,
    count: u32,
    starts_at: u32,
    members_at: u32,
    is_sorted: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ComparisonDetails {
    sides: [Field; 2],
    keys_at: [u32; 2],
    tables_at: [u32; 2],
    divisors: [u64; 2],
    negative_zero: u64,
    has_negative_zero: u32,
    equality: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Instruction {
    kind: u32,
    flags: u32,
    at: u32,
    count: u32,
    first: u64,
    last: u64,
}

impl Instruction {
    const RANGE: u32 = 0;
    const SET: u32 = 1;
    const COMPARISON: u32 = 2;
    const UNKNOWN: u32 = 3;
    const OPEN: u32 = 4;
    const CLOSE: u32 = 5;

    const NEGATED: u32 = 1;
    /// The last bound's flag follows the first's in both.
    const TEST_FIRST: u32 = 2;
    const FIRST_UNDECIDED: u32 = 8;
    const TIE_SHIFT: u32 = 5;

    fn of(kind: u32, at: u32) -> Self {
        Self { kind, at, ..Self::default() }
    }

    fn range(at: u32, Relaxed { buckets, resume }: Relaxed, tie: u32) -> Self {
        let mut instruction = Self { flags: tie << Self::TIE_SHIFT, ..Self::of(Self::RANGE, at) };
        for (side, deciding) in buckets.deciding_planes().into_iter().enumerate() {
            let undecided = resume[side].is_some();
            instruction.count = instruction.count.max(if undecided { buckets.width } else { deciding });
            instruction.flags |= (u32::from(undecided || deciding > 0) * Self::TEST_FIRST
                + u32::from(undecided) * Self::FIRST_UNDECIDED)
                << side;
        }
        let leading =
            |bound: u64| bound.unbounded_shr(buckets.width - instruction.count).unbounded_shl(64 - instruction.count);
        Self { first: leading(buckets.first), last: leading(buckets.last), ..instruction }
    }
}

/// The words to upload, and what they ask of the kernel.
#[derive(Default)]
pub(super) struct Written {
    /// Each with its offset.
    pub pieces: Vec<(usize, ScalarBuffer<u32>)>,
    /// How many of the words all spans share.
    pub shared_words: usize,
    pub has_value_tests: bool,
}

pub(super) struct Upload<'a> {
    spans: &'a [DeviceSpan<'a>],
    written: Written,
    /// The stretches between large tables, each with its offset. The last is still growing.
    stretches: Vec<(usize, Vec<u32>)>,
    /// Tables that several segments share, by their address on the host and their size.
    tables: HashMap<(usize, usize), u32>,
    /// By the arguments of [`Self::keys`].
    key_sets: HashMap<(usize, Option<usize>, bool), u32>,
    instructions: Vec<Instruction>,
}

/// One span's steps in an [`Upload`].
pub(super) struct Encoded {
    pub at: u32,
    pub count: u32,
    pub ties: Vec<Tie>,
    /// Whether no row can be left undecided.
    pub exact: bool,
}

impl<'a> Upload<'a> {
    pub fn new(spans: &'a [DeviceSpan]) -> Self {
        Self {
            spans,
            written: Written::default(),
            // Offset 0 stands for no table. The first two words name the class table for local memory.
            stretches: vec![(0, vec![0; 4])],
            tables: HashMap::default(),
            key_sets: HashMap::default(),
            instructions: Vec::new(),
        }
    }

    pub fn finish(mut self) -> Written {
        self.written.pieces.extend(self.stretches.into_iter().map(|(at, words)| (at, words.into())));
        self.written
    }

    /// Appends `items`, aligned for any type of the kernels, and returns their offset.
    pub fn push<T: Pod>(&mut self, items: &[T]) -> u32 {
        let (bytes, last) = (bytemuck::cast_slice::<T, u8>(items), self.stretches.len() - 1);
        let (start, words) = &mut self.stretches[last];
        let at = words.len();
        words.resize(at + bytes.len().div_ceil(16) * 4, 0);
        bytemuck::cast_slice_mut(&mut words[at..])[..bytes.len()].copy_from_slice(bytes);
        (*start + at) as u32
    }

    /// The offset of `items`, which outlive the upload. `append` runs only if they are new.
    fn once<T>(&mut self, items: &[T], append: impl FnOnce(&mut Self) -> u32) -> u32 {
        let identity = (items.as_ptr().addr(), size_of_val(items));
        self.tables.get(&identity).copied().unwrap_or_else(|| {
            let at = append(self);
            self.tables.insert(identity, at);
            self.written.shared_words += size_of_val(items) / 4;
            at
        })
    }

    fn push_once<T: Pod>(&mut self, items: &[T]) -> u32 {
        self.once(items, |this| this.push(items))
    }

    /// As [`Self::push_once`], without copying a large table of words or wider items.
    pub fn table<T: Pod + ArrowNativeType>(&mut self, items: &ScalarBuffer<T>) -> u32 {
        if items.inner().len() < LARGE_TABLE_BYTES {
            return self.push_once(items);
        }
        self.once(items, |this| {
            let (start, words) = &this.stretches[this.stretches.len() - 1];
            let (at, table) = (start + words.len(), ScalarBuffer::from(items.inner().clone()));
            this.stretches.push((at + table.len().next_multiple_of(4), Vec::new()));
            this.written.pieces.push((at, table));
            at as u32
        })
    }

    /// Appends a set of keys, as far as the spans' ranks in `column` reach. A bitmap that is only tested needs no `positions`.
    pub fn keys(&mut self, set: &KeySet, column: Option<usize>, positions: bool) -> u32 {
        let identity = (std::ptr::from_ref(set).addr(), column, positions);
        if let Some(&at) = self.key_sets.get(&identity) {
            return at;
        }
        let reach = column.and_then(|column| ColumnFacts::hull(self.spans.iter().map(|span| &span.facts[column])));
        let set = set.window(reach.unwrap_or([0, u64::MAX]));
        let (members_at, is_sorted) = match &set.members {
            Members::Bits(words) => (self.table(words), false),
            Members::Sorted(keys) => (self.table(keys), true),
        };
        let starts_at = if positions || is_sorted { self.table(&set.starts) } else { 0 };
        let (KeySet { first, last, shift, .. }, count, is_sorted) = (&set, set.count() as u32, is_sorted.into());
        let keys =
            Keys { first: *first, last: *last, shift: *shift, count, starts_at, members_at, is_sorted, unused: 0 };
        let at = self.push(&[keys]);
        self.key_sets.insert(identity, at);
        at
    }

    /// Relaxes `steps` to the span's replica. `None` stands for steps that no row passes.
    pub fn steps(&mut self, span: &DeviceSpan, steps: Option<&[Step]>) -> Encoded {
        let mut encoded = Encoded { at: 0, count: 0, ties: Vec::new(), exact: true };
        let mut instructions = std::mem::take(&mut self.instructions);
        instructions.clear();
        // Each enclosing group negates a test once more.
        let mut in_odd_group = false;
        for step in steps.unwrap_or(&[Step::Open, Step::Close]) {
            in_odd_group ^= matches!(step, Step::Open | Step::Close);
            let (mut instruction, negated) = match step {
                Step::Open => (Instruction::of(Instruction::OPEN, 0), false),
                Step::Close => (Instruction::of(Instruction::CLOSE, 0), true),
                Step::Keep { test, negated } => {
                    (self.test(span, test, *negated != in_odd_group, &mut encoded), *negated)
                }
            };
            instruction.flags |= u32::from(negated) * Instruction::NEGATED;
            encoded.exact &= instruction.kind != Instruction::UNKNOWN;
            instructions.push(instruction);
        }
        (encoded.at, encoded.count) = (self.push(&instructions), instructions.len() as u32);
        self.instructions = instructions;
        encoded
    }

    fn test(&mut self, span: &DeviceSpan, test: &Test, negated: bool, encoded: &mut Encoded) -> Instruction {
        let details = match *test {
            Test::NotNull { column } => {
                let ones = Relaxed { buckets: CodeRange::NOT_NULL, resume: [None; 2] };
                span.replica.columns[column].validity_at.map(|at| Instruction::range(at, ones, 0))
            }
            Test::Range { column, range } => {
                let held = &span.replica.columns[column];
                let (relaxed, tie) = (held.approximation.relax(range), encoded.ties.len() as u32 + 1);
                if relaxed.resume != [None; 2] {
                    encoded.exact = false;
                    encoded.ties.extend((tie < MANY_TIES).then_some(Tie {
                        column,
                        range,
                        resume: relaxed.resume,
                        negated,
                    }));
                }
                Some(Instruction::range(held.planes_at, relaxed, tie))
            }
            Test::Set { column, ref set } => {
                self.look_up(span, column, encoded, |upload, details| upload.describe_set(set, details))
            }
            Test::Keys { column, ref set } => self.look_up(span, column, encoded, |upload, details| {
                details.keys_at = upload.keys(set, Some(column), details.coarse.slack > 0);
            }),
            Test::Compare(ref comparison) => self.comparison(span, comparison, encoded),
            Test::Computed(_) => None,
        };
        details.unwrap_or(Instruction::of(Instruction::UNKNOWN, 0))
    }

    /// A test of each row's rank against the set that `describe` adds.
    fn look_up(
        &mut self,
        span: &DeviceSpan,
        column: usize,
        encoded: &mut Encoded,
        describe: impl FnOnce(&mut Self, &mut SetDetails),
    ) -> Option<Instruction> {
        let [coarse, fine] =
            [32, 64].map(|limit| Field::leading(&span.replica, column, limit, span.facts[column].on_codes(1, 0)));
        if fine.count == 0 {
            return None;
        }
        encoded.exact &= fine.slack == 0;
        self.written.has_value_tests = true;
        let mut details = SetDetails { coarse, fine, ..Zeroable::zeroed() };
        describe(self, &mut details);
        Some(Instruction::of(Instruction::SET, self.push(&[details])))
    }

    fn describe_set(&mut self, set: &RankSet, details: &mut SetDetails) {
        let table = set.table();
        (details.origin, details.shift, details.last_bucket) = (table.origin, table.shift, table.last_bucket);
        details.classes_at = self.push_once(&table.classes);
        (details.ranges_at, details.range_count) = (self.push_once(set.ranges()), set.ranges().len() as u32);
        let head = &mut self.stretches[0].1;
        if head[0] == 0 && table.classes.len() <= LOCAL_CLASS_WORDS {
            (head[0], head[1]) = (details.classes_at, table.classes.len() as u32);
        }
    }

    fn comparison(&mut self, span: &DeviceSpan, comparison: &Comparison, encoded: &mut Encoded) -> Option<Instruction> {
        let any = |has: fn(&Operand) -> bool| comparison.operands.iter().any(has);
        if any(|side| side.places.is_some()) && (any(|side| side.keys.is_some()) || !span.replica.device.info.floats) {
            return None;
        }
        let mut details = ComparisonDetails {
            negative_zero: comparison.negative_zero.unwrap_or(0),
            has_negative_zero: comparison.negative_zero.is_some().into(),
            equality: comparison.equality.into(),
            ..Zeroable::zeroed()
        };
        for (side, operand) in comparison.operands.iter().enumerate() {
            let meaning = span.facts[operand.column].on_codes(operand.scale, operand.offset);
            let field = Field::leading(&span.replica, operand.column, 32, meaning);
            if field.slack > 0 && (field.count == 0 || operand.table.is_some()) {
                return None;
            }
            encoded.exact &= field.slack == 0;
            details.sides[side] = field;
            details.divisors[side] = operand.places.map_or(0, |places| places.divisor().to_bits());
            details.keys_at[side] = operand.keys.as_ref().map_or(0, |keys| self.keys(keys, Some(operand.column), true));
            details.tables_at[side] = operand.table.as_ref().map_or(0, |table| self.table(table));
        }
        self.written.has_value_tests = true;
        Some(Instruction::of(Instruction::COMPARISON, self.push(&[details])))
    }
}
