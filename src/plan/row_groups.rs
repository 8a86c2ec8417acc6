//! Cuts the selection of a scan that fetches from Parquet. Some writers make a single page of a row group, which both
//! sides of a cut through it would have to decompress.

use super::source::Footer;
use crate::table::{Origin, Selection, Snapshot};

/// Where row groups start, counting the selection's rows.
fn starts(snapshot: &Snapshot, selection: &Selection) -> Vec<usize> {
    let (mut starts, mut total) = (Vec::new(), 0);
    for part in &selection.0 {
        let mut in_segment = 0;
        for Origin { file, first_row, rows, .. } in &snapshot.segments[part.segment].origins {
            let groups = file.extension::<Footer>().map_or(&[][..], |footer| &footer.group_starts);
            let here = groups.iter().filter_map(|start| start.checked_sub(*first_row)).take_while(|start| start < rows);
            let here = here.map(|start| in_segment + start).filter(|start| part.rows.contains(start));
            starts.extend(here.map(|start| total + start - part.rows.start));
            in_segment += rows;
        }
        total += part.rows.len();
    }
    starts
}

/// As [`Selection::take`], but on to the start of a row group.
pub(super) fn take(snapshot: &Snapshot, selection: &mut Selection, rows: usize) -> Selection {
    selection.take(starts(snapshot, selection).into_iter().find(|&start| start >= rows).unwrap_or(usize::MAX))
}

/// As [`Selection::split`], but where a row group starts, if one does nearby.
pub(super) fn split(snapshot: &Snapshot, selection: &Selection, count: usize) -> Vec<Selection> {
    let (starts, total) = (starts(snapshot, selection), selection.rows());
    let (mut rest, share) = (selection.clone(), total.div_ceil(count));
    let cut = |index: usize| {
        let (even, done) = (index * share, total - rest.rows());
        let near = starts.iter().copied().filter(|start| index < count && start.abs_diff(even) <= share / 2);
        rest.take(near.min_by_key(|start| start.abs_diff(even)).unwrap_or(even).saturating_sub(done))
    };
    (1..=count).map(cut).collect()
}
