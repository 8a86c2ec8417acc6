//! Gives an operator's batches the size that the session asks for.

use datafusion::arrow::compute::BatchCoalescer;
use datafusion::arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt, stream};

use super::operator::Batches;

/// The first `limit` rows, in batches of up to `size` rows. If `join`, those of half that or less are joined.
pub(super) fn resized(batches: Batches, schema: SchemaRef, size: usize, limit: Option<usize>, join: bool) -> Batches {
    let small = if join { size / 2 } else { 0 };
    let joiner = BatchCoalescer::new(schema, size).with_biggest_coalesce_batch_size(Some(small));
    let state = (batches, joiner, limit.unwrap_or(usize::MAX));
    let resized = stream::try_unfold(state, move |(mut batches, mut joiner, mut wanted)| async move {
        while wanted > 0 && !joiner.has_completed_batch() {
            let Some(batch) = batches.try_next().await? else {
                wanted = 0;
                break;
            };
            let rows = batch.num_rows().min(wanted);
            wanted -= rows;
            for start in (0..rows).step_by(size) {
                let length = size.min(rows - start);
                // Behind a few waiting rows, the joiner would copy every large batch that follows.
                if length > small {
                    joiner.finish_buffered_batch()?;
                }
                joiner.push_batch(batch.slice(start, length))?;
            }
        }
        if wanted == 0 {
            // This ends the work below, though batches remain to be handed out.
            batches = stream::empty().boxed();
            joiner.finish_buffered_batch()?;
        }
        Ok(joiner.next_completed_batch().map(|batch| (batch, (batches, joiner, wanted))))
    });
    resized.boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{AsArray, Int32Array, RecordBatch};
    use datafusion::arrow::datatypes::Int32Type;

    use super::*;

    #[tokio::test]
    async fn small_batches_are_joined_and_large_ones_are_not_copied() {
        let all = RecordBatch::try_from_iter([("v", Arc::new(Int32Array::from_iter_values(0..50)) as _)]).unwrap();
        let values = |batch: &RecordBatch| batch.column(0).as_primitive::<Int32Type>().values().clone();
        for (limit, join, expected) in [
            (None, true, &[3, 10, 10, 10, 10, 7][..]),
            (None, false, &[1, 2, 10, 10, 10, 10, 3, 4]),
            (Some(25), true, &[3, 10, 10, 2]),
            (Some(0), true, &[]),
        ] {
            let parts = [(0, 1), (1, 0), (1, 2), (3, 10), (13, 33), (46, 4)].map(|(at, rows)| Ok(all.slice(at, rows)));
            let batches = resized(stream::iter(parts).boxed(), all.schema(), 10, limit, join);
            let batches: Vec<_> = batches.map_ok(|batch| values(&batch)).try_collect().await.unwrap();
            assert_eq!(Vec::from_iter(batches.iter().map(|batch| batch.len())), expected);
            assert!(batches.iter().flatten().copied().eq(0..limit.unwrap_or(50) as i32));
            let mut large = batches.iter().filter(|batch| batch.len() == 10);
            assert!(large.all(|batch| batch.as_ptr() == values(&all)[batch[0] as usize..].as_ptr()));
        }
    }
}
