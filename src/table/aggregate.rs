//! Runs an aggregation on the devices and the CPU, and adds up their totals.

use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::dispatch::{LAUNCHES_AHEAD, Work};
use super::{Execution, Selection, on_pool};
use crate::cpu::Aggregator;
use crate::device::{AggregateKernel, Device, DeviceError};
use crate::program::{Aggregation, Approximation, Step, Totals, bind};

/// All threads' totals together stay below this; with many groups, fewer threads work.
const MAX_TOTALS_BYTES: usize = 1 << 30;
/// Cells added up in one job.
const MERGE_CELLS: usize = 1 << 14;

/// An aggregation bound to a snapshot and its devices.
pub(super) struct BoundAggregation {
    program: Arc<Aggregation>,
    /// For each segment, each condition's steps.
    conditions: Vec<Vec<Option<Vec<Step>>>>,
    kernels: Vec<(usize, Result<Arc<AggregateKernel>, DeviceError>)>,
    /// For each segment, where the program is approximate.
    approximations: Arc<[Vec<Approximation>]>,
    /// Totals that no thread is adding to at the moment.
    idle: Mutex<Vec<Aggregator>>,
}

impl BoundAggregation {
    pub fn conditions(&self, segment: usize) -> &[Option<Vec<Step>>] {
        &self.conditions[segment]
    }

    pub fn kernel(&self, device: &Device) -> Result<&Arc<AggregateKernel>, DeviceError> {
        let (_, kernel) =
            self.kernels.iter().find(|(index, _)| *index == device.index).ok_or(DeviceError::TooLarge(usize::MAX))?;
        kernel.as_ref().map_err(DeviceError::clone)
    }

    fn with_aggregator(&self, work: impl FnOnce(&mut Aggregator)) {
        let idle = self.idle.lock().pop();
        let mut aggregator = idle.unwrap_or_else(|| Aggregator::new(&self.program));
        work(&mut aggregator);
        self.idle.lock().push(aggregator);
    }
}

impl Execution {
    /// The totals of the matching rows. `whole` is as in [`Self::select`]. `approximations` are each segment's, for an approximate program.
    pub async fn aggregate(
        self: &Arc<Self>,
        selection: &Selection,
        whole: usize,
        program: &Arc<Aggregation>,
        approximations: Arc<[Vec<Approximation>]>,
    ) -> Result<Totals> {
        let snapshot = &self.snapshot;
        let conditions = |segment| {
            program.conditions.iter().map(|condition| bind(condition, snapshot.facts(segment), None)).collect()
        };
        let kernel = |device: &&Device| {
            (
                device.index,
                AggregateKernel::new(program, &device.info, |column| snapshot.columns[column].width).map(Arc::new),
            )
        };
        let bound = Arc::new(BoundAggregation {
            program: Arc::clone(program),
            conditions: (0..snapshot.segments.len()).map(conditions).collect(),
            kernels: self.devices(whole).unwrap_or_default().iter().map(kernel).collect(),
            approximations,
            idle: Mutex::default(),
        });
        let cells = program.groups * program.slots.len();
        // A thread's own totals must be worth clearing and merging.
        let threads = (MAX_TOTALS_BYTES / size_of::<u128>()).min(selection.rows()) / cells;
        let weight = 2 * (program.nodes.len() + program.slots.len());

        let work = Work::Aggregate(Arc::clone(&bound));
        let launches = self.launches(selection, whole, &work).into_iter().map(|launch| self.run(launch, &work));
        let mut launches = stream::iter(launches.collect::<Vec<_>>()).buffer_unordered(LAUNCHES_AHEAD);
        while let Some((outcomes, tasks)) = launches.try_next().await? {
            if !tasks.is_empty() {
                let bound = Arc::clone(&bound);
                let aggregate = self.share(tasks, (weight, threads), move |this, tasks| {
                    for task in tasks {
                        let (segment, pieces) = (task.part.segment, task.pieces(&this.snapshot, &this.metrics));
                        let approximations = bound.approximations.get(segment).map_or(&[][..], Vec::as_slice);
                        let _timer = this.metrics.output_time.timer();
                        bound.with_aggregator(|aggregator| {
                            for piece in pieces {
                                aggregator.add(
                                    this.snapshot.view(segment),
                                    bound.conditions(segment),
                                    approximations,
                                    piece.rows,
                                );
                            }
                        });
                    }
                });
                aggregate.await?;
            }
            for outcome in outcomes.into_iter().filter(|outcome| outcome.has_totals()) {
                let bound = Arc::clone(&bound);
                by_size(cells, move || bound.with_aggregator(|aggregator| outcome.add_totals(aggregator.totals())))
                    .await?;
            }
        }
        let bound = Arc::clone(&bound);
        by_size(cells, move || merge(std::mem::take(&mut *bound.idle.lock()), &bound.program)).await
    }
}

/// Does work on few cells in place, and on many in the pool.
async fn by_size<T: Send + 'static>(cells: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    if cells <= MERGE_CELLS { Ok(work()) } else { on_pool(|| Ok(work())).await }
}

fn merge(aggregators: Vec<Aggregator>, program: &Aggregation) -> Totals {
    let mut others: Vec<_> = aggregators.into_iter().map(Aggregator::finish).collect();
    let mut totals = others.pop().unwrap_or_else(|| Totals::new(program.groups, program.slots.len()));
    let size = MERGE_CELLS.next_multiple_of(program.slots.len());
    let merge = |(index, cells): (usize, &mut [u128])| {
        others.iter().for_each(|other| Totals::merge(cells, &other.cells[index * size..], &program.slots))
    };
    if totals.cells.len() <= size {
        merge((0, &mut totals.cells));
    } else {
        totals.cells.par_chunks_mut(size).enumerate().for_each(merge);
    }
    totals
}
