//! Makes segments anew from others: in another format, merged, or with keys that all segments can share.

use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Format, Loader, Snapshot, StoredSegment, spawned};
use crate::column::SEGMENT_ROWS;

/// A segment below this is merged with a neighbour that is not much larger.
pub(super) const SMALL_SEGMENT_ROWS: usize = 1 << 19;

type Segments = Vec<Arc<StoredSegment>>;

impl Snapshot {
    /// As [`Self::new`], for segments that were loaded apart.
    ///
    /// Where a column's doubles have common decimal places in some of them only, those are made again without.
    pub async fn assemble(format: &Arc<Format>, segments: Segments) -> Result<Self> {
        let snapshot = Self::new(Arc::clone(format), segments);
        let by_bits = snapshot.columns_without_places();
        let differs = |segment: &Arc<StoredSegment>| {
            let mut coded = by_bits.iter().filter_map(|&column| segment.data.columns[column].as_coded());
            coded.any(|coded| coded.encoding.places.is_some())
        };
        if !snapshot.segments.iter().any(differs) {
            return Ok(snapshot);
        }
        let runs = snapshot.segments.iter().map(|segment| (differs(segment), vec![Arc::clone(segment)])).collect();
        Ok(Self::new(Arc::clone(format), rewrite_runs(format, runs, &by_bits).await?))
    }

    /// As [`Self::assemble`], with small neighbours merged.
    pub async fn merge(format: &Arc<Format>, mut segments: Segments) -> Result<Self> {
        let runs = small_runs(segments.clone());
        if runs.len() < segments.len() {
            let by_bits = Self::new(Arc::clone(format), segments).columns_without_places();
            segments = rewrite_runs(format, runs, &by_bits).await?;
        }
        Self::assemble(format, segments).await
    }

    fn columns_without_places(&self) -> Arc<[usize]> {
        (0..self.columns.len()).filter(|&column| self.domain(column).places.is_none()).collect()
    }
}

/// The same rows, which have the format `from`, as `loader` makes them.
pub(crate) async fn reload(
    segments: &[Arc<StoredSegment>],
    from: &Arc<Format>,
    mut loader: Loader,
) -> Result<Segments> {
    for segment in segments {
        loader.push_segment(from, segment, |_| true).await?;
    }
    loader.finish().await
}

/// All the runs' rows in order. The marked runs are loaded again, side by side, with [`Loader::by_bits`].
async fn rewrite_runs(format: &Arc<Format>, runs: Vec<(bool, Segments)>, by_bits: &Arc<[usize]>) -> Result<Segments> {
    let peers = runs.iter().filter(|(is_marked, _)| *is_marked).count().clamp(1, rayon::current_num_threads());
    let rewrite = |(is_marked, run): (bool, Segments)| async move {
        if !is_marked {
            return Ok(run);
        }
        let (loader, format) = (Loader::new(format, peers).by_bits(Arc::clone(by_bits)), Arc::clone(format));
        spawned(async move { reload(&run, &format, loader).await }).await
    };
    stream::iter(Vec::from_iter(runs.into_iter().map(rewrite))).buffered(peers).try_concat().await
}

/// Marks runs of small neighbours, as a binary counter carries, so that a row is rewritten only a few times.
fn small_runs(segments: Segments) -> Vec<(bool, Segments)> {
    let mut runs: Vec<(usize, Segments)> = Vec::new();
    for segment in segments {
        let (mut rows, mut run) = (segment.data.rows, vec![segment]);
        let merges = |before: usize, rows: usize| {
            before + rows <= SEGMENT_ROWS
                && before.min(rows) < SMALL_SEGMENT_ROWS
                && before.max(rows) <= (2 * before.min(rows)).max(1 << 12)
        };
        while let Some((before, mut earlier)) = runs.pop_if(|(before, _)| merges(*before, rows)) {
            earlier.append(&mut run);
            (rows, run) = (rows + before, earlier);
        }
        runs.push((rows, run));
    }
    runs.into_iter().map(|(_, run)| (run.len() > 1, run)).collect()
}
