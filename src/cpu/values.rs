//! The tests that need each row's whole code: sets, keys, comparisons and arithmetic.

use fearless_simd::prelude::*;
use fearless_simd::u8x64;
use fearless_simd_macros::simd;

use super::SegmentView;
use super::gather::{decode_words, rescale};
use super::nodes::Words;
use crate::column::{LINE_ROWS, LINES_AHEAD, Line, Planes, float_key, prefetch};
use crate::program::{Class, Comparison, Computed, KeySet, RankSet};

/// With fewer rows than this left in a line, only theirs are tested.
const FEW_ROWS: usize = LINE_ROWS / 4;
/// With fewer than this, picking their bits beats decoding the line.
const VERY_FEW_ROWS: usize = 8;

/// The rows of `line` or, unless they are few, all.
#[inline(always)]
fn tested(line: &Line) -> &Line {
    if line.count() < FEW_ROWS { line } else { &Line::FULL }
}

/// The codes, rescaled by `meaning`, of the [`tested`] rows of `line`. They lie at the start of `room`.
#[inline(always)]
fn read<'a, S: Simd>(
    simd: S,
    planes: &Planes,
    (index, line): (usize, &Line),
    meaning: (u64, u64),
    room: &'a mut [u64],
) -> &'a mut [u64] {
    let line = tested(line);
    let values = &mut room[..line.count()];
    if values.len() >= VERY_FEW_ROWS {
        decode_words(simd, planes, (index, std::slice::from_ref(line)), meaning, values);
        return values;
    }
    let (mut rows, mut next) = ([0; VERY_FEW_ROWS], 0);
    line.for_each_row(|row| (rows[next], values[next], next) = (row, 0, next + 1));
    for plane in planes.slice(0..planes.width()).chunks_exact(planes.stride()) {
        prefetch(plane, index + LINES_AHEAD);
        let words = plane[index].words();
        for (value, row) in values.iter_mut().zip(&rows) {
            *value = *value << 1 | words[row / 64 % 8] >> (row % 64) & 1;
        }
    }
    rescale(values, meaning);
    values
}

/// Keeps the rows of each line that `test` flags with 1. It has a flag to set for each row that is [`read`].
#[inline(always)]
fn keep_flagged<S: Simd>(
    simd: S,
    first_line: usize,
    rows: &mut [Line],
    mut test: impl FnMut(usize, &Line, &mut [u8; LINE_ROWS]),
) {
    let mut flags = [0; LINE_ROWS];
    for (index, line) in rows.iter_mut().enumerate().filter(|(_, line)| !line.is_empty()) {
        test(first_line + index, line, &mut flags);
        if line.count() < FEW_ROWS {
            let (tested, mut next) = (std::mem::replace(line, Line::EMPTY), 0);
            tested.for_each_row(|row| {
                line.0[row / 32] |= u32::from(flags[next]) << (row % 32);
                next += 1;
            });
        } else {
            for (word, flags) in bytemuck::cast_mut::<_, [u64; 8]>(line).iter_mut().zip(flags.as_chunks::<64>().0) {
                *word &= u8x64::from_slice(simd, flags).simd_eq(1).to_bitmask();
            }
        }
    }
}

#[simd]
pub(super) fn keep_members<S: Simd>(
    simd: S,
    segment: SegmentView,
    column: usize,
    set: &RankSet,
    first_line: usize,
    rows: &mut [Line],
) {
    let (planes, ranks, table) =
        (&segment.data.coded(column).planes, segment.facts[column].on_codes(1, 0), set.table());
    let (mut room, mut buckets) = ([0; LINE_ROWS], [0u32; LINE_ROWS]);
    keep_flagged(
        simd,
        first_line,
        rows,
        #[inline(always)]
        |index, line, flags| {
            let values = read(simd, planes, (index, line), ranks, &mut room);
            buckets.iter_mut().zip(&*values).for_each(|(bucket, &value)| *bucket = table.bucket(value) as u32);
            let flags = &mut flags[..values.len()];
            table.classify(&buckets, flags);
            // The other two classes are flags already.
            if flags.iter().fold(0, |any, class| any | class) >= Class::Mixed as u8 {
                for (flag, &value) in flags.iter_mut().zip(&*values).filter(|(flag, _)| **flag == Class::Mixed as u8) {
                    *flag = set.contains(value).into();
                }
            }
        },
    );
}

#[simd]
pub(super) fn keep_keys<S: Simd>(
    simd: S,
    segment: SegmentView,
    column: usize,
    set: &KeySet,
    first_line: usize,
    rows: &mut [Line],
) {
    let (planes, ranks, mut room) =
        (&segment.data.coded(column).planes, segment.facts[column].on_codes(1, 0), [0; LINE_ROWS]);
    keep_flagged(
        simd,
        first_line,
        rows,
        #[inline(always)]
        |index, line, flags| set.flag_members(read(simd, planes, (index, line), ranks, &mut room), flags),
    );
}

#[simd]
pub(super) fn keep_compared<S: Simd>(
    simd: S,
    segment: SegmentView,
    comparison: &Comparison,
    first_line: usize,
    rows: &mut [Line],
) {
    let mut sides = [[0; LINE_ROWS]; 2];
    keep_flagged(
        simd,
        first_line,
        rows,
        #[inline(always)]
        |index, line, flags| {
            let mut count = 0;
            for (side, operand) in sides.iter_mut().zip(&comparison.operands) {
                let (planes, facts) = (&segment.data.coded(operand.column).planes, &segment.facts[operand.column]);
                let values = read(simd, planes, (index, line), facts.on_codes(operand.scale, operand.offset), side);
                if let Some(keys) = &operand.keys {
                    values.iter_mut().for_each(|value| *value = keys.find(*value).0 as u64);
                }
                if let Some(table) = &operand.table {
                    values.iter_mut().for_each(|value| *value = table[*value as usize].into());
                }
                if let Some(places) = operand.places {
                    let key = |value: u64| float_key(places.double(value.wrapping_add_signed(i64::MIN) as i64));
                    values.iter_mut().for_each(|value| *value = key(*value).abs_diff(i64::MIN));
                }
                if let Some(zero) = comparison.negative_zero {
                    values.iter_mut().for_each(|value| *value += u64::from(*value == zero));
                }
                count = values.len();
            }
            flag_pairs(&mut flags[..count], [&sides[0], &sides[1]], comparison.equality, |word| word);
        },
    );
}

#[simd]
pub(super) fn keep_computed<S: Simd>(
    simd: S,
    segment: SegmentView,
    computed: &Computed,
    first_line: usize,
    rows: &mut [Line],
) {
    let mut words = Words::new(&computed.nodes, computed.sides);
    keep_flagged(
        simd,
        first_line,
        rows,
        #[inline(always)]
        |index, line, flags| {
            words.compute(
                &computed.nodes,
                &[],
                tested(line).count(),
                #[inline(always)]
                |column, (scale, offset), words| {
                    let (planes, ranks) =
                        (&segment.data.coded(column).planes, segment.facts[column].on_codes(scale, offset));
                    read(simd, planes, (index, line), ranks, words);
                },
            );
            let sides = computed.sides.map(|node| &words[node]);
            match computed.floats {
                true => flag_pairs(flags, sides, computed.equality, f64::from_bits),
                false => flag_pairs(flags, sides, computed.equality, |word| word),
            }
        },
    );
}

/// Flags `left = right` or `left < right`.
#[inline(always)]
fn flag_pairs<T: PartialOrd>(flags: &mut [u8], [left, right]: [&[u64]; 2], equality: bool, value: impl Fn(u64) -> T) {
    for (flag, (&left, &right)) in flags.iter_mut().zip(left.iter().zip(right)) {
        *flag = u8::from(if equality { value(left) == value(right) } else { value(left) < value(right) });
    }
}
