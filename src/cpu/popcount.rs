//! Counts and sums of plain columns, by counting the bits of their planes.

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;

use super::{Mask, SegmentView, evaluate};
use crate::column::{Line, SIMD};
use crate::program::{Aggregation, Node, Step};

/// For a program that only sums columns. `conditions` are its own, bound to the segment.
pub(super) fn add_totals(
    program: &Aggregation,
    segment: SegmentView,
    conditions: &[Option<Vec<Step>>],
    rows: &Mask,
    totals: &mut [u128],
) {
    let passing = |steps: &Option<Vec<Step>>| {
        let mut passing = rows.clone();
        steps.as_ref().map(|steps| evaluate(steps, segment, &mut passing)).map(|()| passing)
    };
    let conditions: Vec<_> = conditions.iter().map(passing).collect();
    for (slot, total) in program.slots.iter().zip(totals) {
        let Some(rows) = slot.condition.map_or(Some(rows), |condition| conditions[condition].as_ref()) else {
            continue;
        };
        let count = rows.count() as u128;
        *total += match slot.fold.input().map(|node| &program.nodes[node]) {
            Some(&Node::Rank { column }) => {
                let (planes, ranks) = (&segment.data.coded(column).planes, segment.facts[column].ranks);
                let ones = |plane| dispatch!(*SIMD, simd => count_common(simd, &rows.lines, &planes.plane(plane)[rows.first_line..]));
                let codes = (0..planes.width()).fold(0, |sum, plane| 2 * sum + u128::from(ones(plane)));
                codes * u128::from(ranks.step) + count * ranks.base as u128
            }
            _ => count,
        };
    }
}

#[simd]
fn count_common<S: Simd>(_: S, rows: &[Line], plane: &[Line]) -> u64 {
    let mut count = 0;
    for (rows, bits) in bytemuck::cast_slice::<_, u64>(rows).iter().zip(bytemuck::cast_slice::<_, u64>(plane)) {
        count += u64::from((rows & bits).count_ones());
    }
    count
}
