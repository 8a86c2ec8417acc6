//! Finds the rows that sort first by narrowing them down plane by plane.

use super::gather::gather_nullable;
use super::{Mask, Rows};
use crate::column::CodedColumn;

/// A sort order on one column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Order {
    pub column: usize,
    pub descending: bool,
    pub nulls_first: bool,
}

/// The codes, `None` for NULL, of the `k` rows of `mask` that sort first and of a few more.
/// The second result is how many further rows tie with the last of them.
pub(crate) fn best_codes(column: &CodedColumn, order: Order, mut mask: Mask, k: usize) -> (Vec<Option<u64>>, usize) {
    let (first_line, lines) = (mask.first_line, mask.lines.len());
    let validity = column.validity.iter().map(|validity| (validity.plane(0), !order.nulls_first));
    let planes = (0..column.planes.width()).map(|plane| (column.planes.plane(plane), order.descending));
    // `mask` holds the rows that tie for the places left.
    let (mut best, mut tied) = (Vec::new(), mask.count());
    for (plane, ones_first) in validity.chain(planes) {
        if tied <= k + 32 {
            break;
        }
        let flip = if ones_first { 0 } else { u32::MAX };
        let mut better = mask.clone();
        better.combine(&plane[first_line..][..lines], |row, bit| row & (bit ^ flip));
        let count = better.count();
        if best.len() + count >= k {
            (mask, tied) = (better, count);
        } else if count > 0 {
            better.append_to(&mut best);
            mask.combine(&better.lines, |row, taken| row & !taken);
            tied -= count;
        }
    }
    for (index, line) in mask.lines.iter().enumerate() {
        if best.len() < 2 * k + 32 {
            Mask { first_line: first_line + index, lines: vec![*line] }.append_to(&mut best);
        }
    }
    best.sort_unstable();
    (gather_nullable(column, &Rows::Listed(best)), tied.saturating_sub(k + 32))
}
