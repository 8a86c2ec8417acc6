//! Runs an [`Aggregation`] on chosen rows, a vector of words at a time.

use std::sync::Arc;

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::folds::{FewGroups, reduce_vector, scatter};
use super::gather::{gather_words, rescale};
use super::nodes::Words;
use super::{Mask, Rows, SegmentView, evaluate, popcount};
use crate::column::{BAND_LINES, LINE_ROWS, SIMD, low_bits};
use crate::program::{Aggregation, Approximation, Fold, Step, Totals};

/// Rows computed at a time: a whole band, and enough listed ones to keep memory busy, yet all nodes' words stay in cache.
const VECTOR_ROWS: usize = BAND_LINES * LINE_ROWS;
/// The words of a count.
static ONES: [u64; VECTOR_ROWS] = [1; VECTOR_ROWS];

/// Up to this many groups, one masked pass for each beats updating totals row by row.
fn max_masked_groups() -> usize {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    if SIMD.as_avx512().is_some() {
        return 12;
    }
    8
}

/// With a few more, neighbouring rows update separate copies of the totals, or they would wait for each other.
const COPIES: usize = 4;
const MAX_COPIED_CELLS: usize = 256;

/// One thread's totals and working memory.
pub(crate) struct Aggregator {
    program: Arc<Aggregation>,
    by_popcount: bool,
    by_masked_passes: bool,
    copies: usize,
    totals: Totals,
    words: Words,
    /// For each condition and row, all ones or zero.
    conditions: Vec<Vec<u64>>,
    /// One slot's words, where its condition holds.
    masked: Vec<u64>,
    /// Where each row's totals start.
    cells: Vec<u32>,
    /// Room for the rows' groups and one slot's words, in 32 bits.
    narrow: [Vec<u32>; 2],
}

impl Aggregator {
    pub fn new(program: &Arc<Aggregation>) -> Self {
        let by_masked_passes = program.groups <= max_masked_groups();
        let copies = if !by_masked_passes && program.cells() <= MAX_COPIED_CELLS { COPIES } else { 1 };
        Self {
            program: Arc::clone(program),
            by_popcount: program.only_sums_columns() && !program.approximate,
            by_masked_passes,
            copies,
            totals: Totals::new(program.groups * copies, program.slots.len()),
            words: Words::new(
                &program.nodes,
                program.slots.iter().filter_map(|slot| slot.fold.input()).chain(program.group),
            ),
            conditions: vec![Vec::new(); program.conditions.len()],
            masked: Vec::new(),
            cells: Vec::new(),
            narrow: Default::default(),
        }
    }

    /// `conditions` are the program's, bound to the segment. `approximations` matter to an approximate program only.
    pub fn add(
        &mut self,
        segment: SegmentView,
        conditions: &[Option<Vec<Step>>],
        approximations: &[Approximation],
        mut rows: Rows,
    ) {
        if let Rows::Masked(mask) = &rows
            && self.by_popcount
        {
            return popcount::add_totals(&self.program, segment, conditions, mask, &mut self.totals.cells);
        }
        rows.suit_gathering();
        for rows in rows.split(VECTOR_ROWS, &[]) {
            for (flags, steps) in self.conditions.iter_mut().zip(conditions) {
                flag_rows(steps.as_deref(), segment, &rows, flags);
            }
            dispatch!(*SIMD, simd => self.compute(simd, segment, approximations, &rows));
            dispatch!(*SIMD, simd => self.accumulate(simd, rows.count()));
        }
    }

    #[simd]
    fn compute<S: Simd>(&mut self, simd: S, segment: SegmentView, approximations: &[Approximation], rows: &Rows) {
        self.words.compute(
            &self.program.nodes,
            &self.conditions,
            rows.count(),
            #[inline(always)]
            |column, (scale, offset), words| {
                let (planes, ranks) =
                    (&segment.data.coded(column).planes, segment.facts[column].on_codes(scale, offset));
                if !self.program.approximate {
                    return gather_words(simd, planes, rows, ranks, words);
                }
                gather_words(simd, planes, rows, (1, 0), words);
                let known = !low_bits(approximations[column].residual_bits());
                words.iter_mut().for_each(|word| *word &= known);
                rescale(words, ranks);
            },
        );
    }

    #[simd]
    fn accumulate<S: Simd>(&mut self, simd: S, count: usize) {
        let Aggregation { slots, group, groups, .. } = &*self.program;
        let [narrow_groups, scratch] = &mut self.narrow;
        let few_groups = group.filter(|_| self.by_masked_passes).map(
            #[inline(always)]
            |group| FewGroups::new(&self.words[group], narrow_groups),
        );
        if let (Some(group), None) = (*group, &few_groups) {
            self.cells.resize(count, 0);
            let (stride, last_copy) = (slots.len() as u32, self.copies as u32 - 1);
            for ((cell, &group), row) in self.cells.iter_mut().zip(&self.words[group]).zip(0u32..) {
                *cell = ((row & last_copy) * *groups as u32 + group as u32) * stride;
            }
        }
        for (index, slot) in slots.iter().enumerate() {
            // A row that fails the condition contributes zero, which every fold ignores.
            let words = match (slot.fold.input(), slot.condition) {
                (Some(input), None) => &self.words[input],
                (None, None) => &ONES[..count],
                (input, Some(condition)) => {
                    let words = input.map_or(&ONES[..count], |input| &self.words[input]);
                    self.masked.resize(count, 0);
                    for ((masked, word), flag) in self.masked.iter_mut().zip(words).zip(&self.conditions[condition]) {
                        *masked = word & flag;
                    }
                    &self.masked
                }
            };
            let totals = &mut self.totals.cells[index..];
            match (group, slot.fold) {
                (None, Fold::Count) if slot.condition.is_none() => totals[0] += count as u128,
                (None, fold) => totals[0] = fold.merge(totals[0], reduce_vector(fold, words)),
                (_, fold) if let Some(groups) = &few_groups => {
                    groups.fold(simd, (fold, words), (totals, slots.len()), scratch)
                }
                // Spelled out so that each loop is compiled for its own fold.
                (_, Fold::Count | Fold::Sum(_)) => scatter(Fold::Count, totals, &self.cells, words),
                (_, Fold::Max(input)) => scatter(Fold::Max(input), totals, &self.cells, words),
                (_, Fold::FloatSum(input)) => scatter(Fold::FloatSum(input), totals, &self.cells, words),
            }
        }
    }

    pub fn finish(mut self) -> Totals {
        let size = self.totals.cells.len() / self.copies;
        let (first, copies) = self.totals.cells.split_at_mut(size);
        copies.chunks(size).for_each(|copy| Totals::merge(first, copy, &self.program.slots));
        self.totals.cells.truncate(size);
        self.totals
    }
}

/// Replaces `flags` by all ones for each of `rows` that passes `steps`, and zero for the others.
fn flag_rows(steps: Option<&[Step]>, segment: SegmentView, rows: &Rows, flags: &mut Vec<u64>) {
    flags.clear();
    let Some(steps @ [_, ..]) = steps else {
        return flags.resize(rows.count(), if steps.is_some() { u64::MAX } else { 0 });
    };
    let mut passing = match rows {
        Rows::Masked(mask) => mask.clone(),
        Rows::Listed(list) => Mask::of(list),
    };
    evaluate(steps, segment, &mut passing);
    match rows {
        Rows::Listed(list) => flags.extend(list.iter().map(|&row| u64::from(passing.contains(row)).wrapping_neg())),
        Rows::Masked(mask) => dispatch!(*SIMD, simd => spread_flags(simd, mask, &passing, flags)),
    }
}

#[simd]
fn spread_flags<S: Simd>(_: S, rows: &Mask, passing: &Mask, flags: &mut Vec<u64>) {
    let [rows, passing]: [&[u64]; 2] = [rows, passing].map(|mask| bytemuck::cast_slice(&mask.lines));
    for (&(mut rest), &passing) in rows.iter().zip(passing) {
        let flag = |row: u32| (passing >> row & 1).wrapping_neg();
        if rest == u64::MAX {
            flags.extend((0..64).map(flag));
        } else {
            flags.extend((0..rest.count_ones()).map(|_| {
                let row = rest.trailing_zeros();
                rest &= rest - 1;
                flag(row)
            }));
        }
    }
}
