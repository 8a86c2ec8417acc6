//! Runs a predicate's steps on the host's planes, one tile at a time.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, u32x16};
use fearless_simd_macros::simd;

use super::values::{keep_compared, keep_computed, keep_keys, keep_members};
use super::{Mask, SegmentView, TILE_ROWS};
use crate::column::{LINE_ROWS, Line, Planes, SIMD, prefetch};
use crate::program::{CodeRange, Step, Test, compare_plane};

const TILE_LINES: usize = TILE_ROWS / LINE_ROWS;

/// With this few lines still tied, memory latency shows, so they are prefetched further ahead.
const FEW_LINES: u32 = 24;

/// Clears the rows of `mask` that fail `steps`. Lines without rows are not read.
pub(crate) fn evaluate(steps: &[Step], segment: SegmentView, mask: &mut Mask) {
    for (tile, lines) in mask.lines.chunks_mut(TILE_LINES).enumerate() {
        dispatch!(*SIMD, simd => evaluate_tile(simd, steps, segment, mask.first_line + tile * TILE_LINES, lines));
    }
}

#[simd]
fn evaluate_tile<S: Simd>(simd: S, steps: &[Step], segment: SegmentView, first_line: usize, rows: &mut [Line]) {
    // The rows as they were before each open group, or before a negated test.
    let mut saved: Vec<Line> = Vec::new();
    for step in steps {
        let negated = matches!(step, Step::Keep { negated: true, .. });
        if negated || matches!(step, Step::Open) {
            saved.extend_from_slice(rows);
        }
        if let Step::Keep { test, .. } = step {
            match test {
                Test::NotNull { column } => {
                    if let Some(validity) = &segment.data.coded(*column).validity {
                        keep_range(simd, validity, CodeRange::NOT_NULL, first_line, rows);
                    }
                }
                Test::Range { column, range } => {
                    keep_range(simd, &segment.data.coded(*column).planes, *range, first_line, rows)
                }
                Test::Set { column, set } => keep_members(simd, segment, *column, set, first_line, rows),
                Test::Keys { column, set } => keep_keys(simd, segment, *column, set, first_line, rows),
                Test::Compare(comparison) => keep_compared(simd, segment, comparison, first_line, rows),
                Test::Computed(computed) => keep_computed(simd, segment, computed, first_line, rows),
            }
        }
        if negated || matches!(step, Step::Close) {
            let start = saved.len() - rows.len();
            for (kept, before) in rows.iter_mut().zip(&saved[start..]) {
                (load(simd, before) & !load(simd, kept)).store_slice(&mut kept.0);
            }
            saved.truncate(start);
        }
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, line: &Line) -> u32x16<S> {
    u32x16::from_slice(simd, &line.0)
}

#[inline(always)]
fn any<S: Simd>(bits: u32x16<S>) -> bool {
    bits.simd_eq(0).any_false()
}

/// Goes plane by plane, and drops a line as soon as none of its rows is tied with a bound.
#[simd]
fn keep_range<S: Simd>(simd: S, planes: &Planes, range: CodeRange, first_line: usize, rows: &mut [Line]) {
    let (none, all) = (u32x16::splat(simd, 0), u32x16::splat(simd, u32::MAX));
    let deciding = range.deciding_planes();
    let (memory, stride) = (planes.slice(0..planes.width()), planes.stride());
    let mut tied = [[none; 2]; TILE_LINES];
    let mut active = 0u64;
    for (index, line) in rows.iter().enumerate() {
        let line = load(simd, line);
        tied[index] = [if deciding[0] > 0 { line } else { none }, if deciding[1] > 0 { line } else { none }];
        if any(line) {
            active |= 1 << index;
            prefetch(memory, first_line + index);
        }
    }
    let depth = deciding[0].max(deciding[1]);
    for plane in 0..depth {
        let bits = range.bits(plane);
        let bounds = [if bits[0] { all } else { none }, if bits[1] { all } else { none }];
        let start = plane as usize * stride + first_line;
        let next = if plane + 1 < depth { stride } else { 0 };
        let further = if active.count_ones() < FEW_LINES && plane + 2 < depth { 2 * stride } else { next };
        let mut rest = std::mem::take(&mut active);
        if rest == 0 {
            break;
        }
        while rest != 0 {
            let index = rest.trailing_zeros() as usize % TILE_LINES;
            rest &= rest - 1;
            let outside = compare_plane(&mut tied[index], bounds, load(simd, &memory[start + index]));
            (load(simd, &rows[index]) & !outside).store_slice(&mut rows[index].0);
            let still_tied = any(tied[index][0] | tied[index][1]);
            active |= u64::from(still_tied) << index;
            prefetch(memory, start + index + usize::from(still_tied) * next);
            prefetch(memory, start + index + usize::from(still_tied) * further);
        }
    }
}
