//! Rows that come from memory.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use datafusion::datasource::memory::PartitionData;
use futures::{Stream, TryStreamExt};

use super::Tracker;
use crate::table::{Format, Loader, StoredSegment};

pub(in crate::plan) async fn load_stream(
    format: &Arc<Format>,
    batches: impl Stream<Item = Result<RecordBatch>>,
    tracker: &Tracker,
) -> Result<Vec<Arc<StoredSegment>>> {
    let (mut loader, mut batches) = (Loader::new(format, 1), std::pin::pin!(batches));
    while let Some(batch) = batches.try_next().await? {
        tracker.add(batch.num_rows());
        loader.push(batch, None).await?;
    }
    loader.finish().await
}

/// The partitions of a replaced [`MemTable`], and how many of each one's batches have been taken.
///
/// An INSERT that was planned before the table was replaced still writes there. So the partitions
/// are watched until nothing else refers to them.
#[derive(Default)]
pub(in crate::plan) struct LateRows(Vec<(PartitionData, usize)>);

impl LateRows {
    pub fn of(table: &MemTable) -> Self {
        Self(table.batches.iter().map(|partition| (Arc::clone(partition), 0)).collect())
    }

    /// The batches that have not been taken, and where each partition then ends.
    pub async fn peek(&self) -> (Vec<RecordBatch>, Vec<Option<usize>>) {
        let (mut batches, mut ends) = (Vec::new(), Vec::new());
        for (partition, taken) in &self.0 {
            let abandoned = Arc::strong_count(partition) == 1;
            let all = partition.read().await;
            batches.extend_from_slice(all.get(*taken..).unwrap_or_default());
            ends.push((!abandoned).then_some(all.len()));
        }
        (batches, ends)
    }

    /// Marks what [`Self::peek`] saw as taken.
    pub fn advance(&mut self, ends: Vec<Option<usize>>) {
        self.0 = self.0.drain(..).zip(ends).filter_map(|((partition, _), end)| Some((partition, end?))).collect();
    }
}
