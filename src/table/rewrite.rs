//! Makes segments anew from others: in another format, merged, or with keys that all segments can share.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::DataFusionError;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Format, Loader, Snapshot, StoredSegment};
use crate::column::SEGMENT_ROWS;

/// A segment below this is merged with a neighbour that is not much larger.
pub(super) const SMALL_SEGMENT_ROWS: usize = 1 << 19;

type Segments = Vec<Arc<StoredSegment>>;

impl Snapshot {
    /// As [`Self::new`], for segments that were loaded apart.
    ///
    /// Where a column's doubles have common decimal places in some of them only, those are made again without.
    pub async fn assemble(format: &Arc<Format>, mut segments: Segments) -> Result<Self> {
        loop {
            let snapshot = Self::new(Arc::clone(format), segments);
            let columns = (0..snapshot.columns.len()).filter(|&column| snapshot.columns[column].domain.is_err());
            let has_places = |segment: &StoredSegment, column: usize| {
                segment.data.columns[column].as_coded().is_some_and(|coded| coded.encoding.places.is_some())
            };
            let mixed = columns.filter(|&column| snapshot.segments.iter().any(|segment| has_places(segment, column)));
            let mixed: Vec<_> = mixed.collect();
            if mixed.is_empty() {
                return Ok(snapshot);
            }
            mixed.iter().try_for_each(|&column| snapshot.codec(column).map(|codec| codec.give_up_places()))?;
            let runs = snapshot
                .segments
                .iter()
                .map(|segment| (mixed.iter().any(|&column| has_places(segment, column)), vec![Arc::clone(segment)]));
            segments = rewrite_runs(format, runs.collect()).await?;
        }
    }
}

/// The same rows in another format. `peers` is as in [`Loader::new`].
pub(crate) async fn reformat(
    segments: &[Arc<StoredSegment>],
    [from, to]: [&Arc<Format>; 2],
    peers: usize,
) -> Result<Segments> {
    let mut loader = Loader::new(to, peers);
    for segment in segments {
        loader.push_segment(from, segment, |_| true).await?;
    }
    loader.finish().await
}

/// All the runs' rows in order. The marked runs are loaded again, side by side.
async fn rewrite_runs(format: &Arc<Format>, runs: Vec<(bool, Segments)>) -> Result<Segments> {
    let peers = runs.iter().filter(|(is_marked, _)| *is_marked).count().clamp(1, rayon::current_num_threads());
    let rewrite = async |(is_marked, run): (bool, Segments), format: Arc<Format>| match is_marked {
        true => {
            let task = SpawnedTask::spawn(async move { reformat(&run, [&format; 2], peers).await });
            task.join().await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
        }
        false => Ok(run),
    };
    let jobs: Vec<_> = runs.into_iter().map(|run| rewrite(run, Arc::clone(format))).collect();
    stream::iter(jobs).buffered(peers).try_concat().await
}

/// Merges small neighbours, as a binary counter carries, so that a row is rewritten only a few times.
pub(crate) async fn merge_small(format: &Arc<Format>, segments: Segments) -> Result<Segments> {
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
    rewrite_runs(format, runs.into_iter().map(|(_, run)| (run.len() > 1, run)).collect()).await
}
