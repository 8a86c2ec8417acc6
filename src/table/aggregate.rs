//! Runs an aggregation on the devices and the CPU, and adds up their totals.

use std::sync::Arc;

use datafusion::common::Result;
use futures::TryStreamExt;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::dispatch::Work;
use super::pool::on_pool_unless;
use super::{Execution, Selection};
use crate::cpu::Aggregator;
use crate::device::{AggregateKernel, Device, DeviceError};
use crate::program::{Aggregation, Approximation, Predicate, Step, Totals, bind};

/// All threads' totals together stay below this; with many groups, fewer threads work.
const MAX_TOTALS_BYTES: usize = 1 << 30;
/// More totals than this outgrow a core's cache.
const CACHED_CELLS: usize = 1 << 18;
/// One thread then fills them about as fast as this many fill stock's hash tables.
const HASHING_THREADS: usize = 8;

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

    /// For the device with this index.
    pub fn kernel(&self, device: usize) -> Result<&Arc<AggregateKernel>, DeviceError> {
        let (_, kernel) =
            self.kernels.iter().find(|(index, _)| *index == device).ok_or(DeviceError::TooLarge(usize::MAX))?;
        kernel.as_ref().map_err(DeviceError::clone)
    }

    fn with_aggregator(&self, work: impl FnOnce(&mut Aggregator)) {
        let idle = self.idle.lock().pop();
        let mut aggregator = idle.unwrap_or_else(|| Aggregator::new(&self.program));
        work(&mut aggregator);
        self.idle.lock().push(aggregator);
    }
}

/// A thread's own totals must be worth clearing and merging.
fn threads_for(program: &Aggregation, rows: usize) -> usize {
    ((MAX_TOTALS_BYTES / size_of::<u128>()).min(rows) / program.cells()).max(1)
}

impl Execution {
    /// Whether so few threads would aggregate these rows that stock's hash tables, which use all, are faster.
    pub fn would_idle(&self, program: &Aggregation, rows: usize) -> bool {
        program.cells() > CACHED_CELLS
            && self.devices(rows).is_err()
            && threads_for(program, rows) * HASHING_THREADS < self.options.threads
    }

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
        let is_computed = selection.0.iter().any(|part| part.steps.iter().any(Step::is_computed))
            || program.conditions.iter().any(Predicate::is_computed);
        let kernel = |device: &&Device| {
            let kernel = match is_computed {
                true => Err(DeviceError::Declined("only the CPU computes one of its tests".into())),
                false => AggregateKernel::new(program, &device.info, |column| snapshot.columns[column].width),
            };
            (device.index, kernel.map(Arc::new))
        };
        let bound = Arc::new(BoundAggregation {
            program: Arc::clone(program),
            conditions: (0..snapshot.segments.len()).map(conditions).collect(),
            kernels: self.devices(whole).unwrap_or_default().iter().map(kernel).collect(),
            approximations,
            idle: Mutex::default(),
        });
        let (few_cells, threads) = (program.cells() <= Totals::JOB_CELLS, threads_for(program, selection.rows()));
        let weight = 2 * (program.nodes.len() + program.slots.len());

        let work = Work::Aggregate(Arc::clone(&bound));
        let (mut launches, mut from_devices) = (self.run_unordered(selection, whole, &work), None);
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
            for outcome in outcomes {
                if let (Some(table), Ok(kernel)) = (outcome.table.clone(), bound.kernel(outcome.device).cloned()) {
                    let (earlier, program) = (from_devices.take(), Arc::clone(program));
                    let add =
                        move || Ok(merge(Vec::from_iter(earlier.into_iter().chain([kernel.totals(&table)])), &program));
                    from_devices = Some(on_pool_unless(few_cells, add).await?);
                }
            }
        }
        let (aggregators, program) = (std::mem::take(&mut *bound.idle.lock()), Arc::clone(program));
        on_pool_unless(few_cells, move || {
            Ok(merge(aggregators.into_iter().map(Aggregator::finish).chain(from_devices).collect(), &program))
        })
        .await
    }
}

fn merge(mut others: Vec<Totals>, program: &Aggregation) -> Totals {
    let mut totals = others.pop().unwrap_or_else(|| Totals::new(program.groups, program.slots.len()));
    let size = Totals::JOB_CELLS.next_multiple_of(program.slots.len());
    let merge = |(index, cells): (usize, &mut [u128])| {
        others.iter().for_each(|other| Totals::merge(cells, &other.cells[index * size..], &program.slots))
    };
    if totals.cells.len() <= size || others.is_empty() {
        merge((0, &mut totals.cells));
    } else {
        totals.cells.par_chunks_mut(size).enumerate().for_each(merge);
    }
    totals
}
