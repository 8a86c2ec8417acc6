//! Shares a selection among devices and the CPU, and falls back when a device cannot do its part.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::common::Result;
use futures::stream::{self, BoxStream, StreamExt};

use super::aggregate::BoundAggregation;
use super::pass::start_pass;
use super::{Execution, Part, Selection, Task};
use crate::cpu::TILE_ROWS;
use crate::device::{Device, DeviceError, DeviceSpan, Goal, Kind, LAUNCH_ROWS, Marking, Outcome};
use crate::program::{Step, Test};

/// Launches of one query in flight, so that the host finishes one while a device runs the next.
const LAUNCHES_AHEAD: usize = 4;
/// The same for a count, which is cut into up to this many for the sake of refinement.
pub(super) const MAX_OVERLAPPED_LAUNCHES: usize = 8;
/// Undecided rows from which it pays to refine them beside the next launch.
const UNDECIDED_PER_LAUNCH: usize = 60_000;
/// Bounds what one launch of a scan holds in host memory.
const REPORT_ROWS: usize = 1 << 26;
/// What a kernel may take at a device's guessed speed: well under any display watchdog.
const KERNEL_SECONDS: f64 = 0.1;
/// A core's guessed speed, in the unit of `Info::speed`.
const CORE_SPEED: f64 = 3.0;
/// An executor this many times slower than the best gets no work, since the guesses are rough.
const TOO_SLOW: f64 = 4.0;

#[derive(Clone)]
pub(super) enum Work {
    Count,
    /// With these columns. `few` says that few rows are expected, so that one launch may cover many.
    Report {
        columns: Arc<[usize]>,
        few: bool,
    },
    Aggregate(Arc<BoundAggregation>),
    Mark(Marking),
}

impl Work {
    /// What the CPU is said to do in place of a device, where the device would read the matching rows' values.
    fn consumption(&self) -> Option<&'static str> {
        match self {
            Self::Count | Self::Report { .. } => None,
            Self::Aggregate(_) => Some("aggregates"),
            Self::Mark(_) => Some("collects the keys"),
        }
    }
}

/// What a device made of a launch, and the tasks that are left for the host, in order.
pub(super) type Ran = (Vec<Arc<Outcome>>, Vec<Task>);

/// Parts for one executor. Until dropped, they count as that device's load.
pub(super) struct Assignment {
    device: Option<&'static Device>,
    selection: Selection,
}

impl Assignment {
    fn new(device: Option<&'static Device>, selection: Selection) -> Self {
        device.inspect(|device| _ = device.pending_rows.fetch_add(selection.rows() as u64, Ordering::Relaxed));
        Self { device, selection }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.device
            .inspect(|device| _ = device.pending_rows.fetch_sub(self.selection.rows() as u64, Ordering::Relaxed));
    }
}

/// A device or, as `None`, the CPU.
struct Executor {
    device: Option<&'static Device>,
    speed: f64,
    rows: f64,
}

/// Of the executors that are `able`, the one that would finish `rows` more rows first.
fn soonest(executors: &[Executor], rows: usize, able: impl Fn(&Executor) -> bool) -> Option<usize> {
    let able: Vec<_> = executors.iter().enumerate().filter(|(_, executor)| able(executor)).collect();
    let best = able.iter().map(|(_, executor)| executor.speed).fold(0.0, f64::max);
    let finish = |executor: &Executor| (executor.rows + rows as f64) / executor.speed;
    let fast = able.into_iter().filter(|(_, executor)| executor.speed * TOO_SLOW >= best);
    fast.min_by(|a, b| finish(a.1).total_cmp(&finish(b.1))).map(|(index, _)| index)
}

impl Execution {
    /// Cuts a selection into launches; those that report rows stay in order. `whole` is as in [`Self::select`].
    pub(super) fn launches(&self, selection: &Selection, whole: usize, work: &Work) -> Vec<Assignment> {
        let (executors, in_order) = (self.executors(whole), matches!(work, Work::Report { .. }));
        let mut assigned = self.assign(selection, executors, work);
        if !in_order {
            assigned.sort_by_key(|(device, _)| device.map(|device| device.index));
        }
        let runs = assigned.chunk_by(|a, b| a.0.map(|device| device.index) == b.0.map(|device| device.index));
        let launches = runs.flat_map(|run| {
            let (device, selection) = (run[0].0, Selection(run.iter().map(|(_, part)| part.clone()).collect()));
            let count = device.map_or(1, |device| self.launch_count(device, &selection, work));
            let selections = if count > 1 { selection.split(count) } else { vec![selection] };
            selections.into_iter().map(move |selection| Assignment::new(device, selection)).enumerate()
        });
        let mut launches: Vec<_> = launches.collect();
        if !in_order {
            // Executors take turns, so that those in flight keep all of them busy.
            launches.sort_by_key(|(turn, _)| *turn);
        }
        launches.into_iter().map(|(_, launch)| launch).collect()
    }

    fn executors(&self, rows: usize) -> Vec<Executor> {
        let devices = self.devices(rows).unwrap_or_default().iter().filter(|device| device.health.lost().is_none());
        let load = |device: &Device| device.pending_rows.load(Ordering::Relaxed) as f64;
        let mut executors: Vec<_> = devices
            .map(|&device| Executor { device: Some(device), speed: device.info.speed, rows: load(device) })
            .collect();
        // A CPU device runs on the very cores that would help it.
        if !self.options.require_device
            && executors
                .iter()
                .any(|executor| executor.device.is_some_and(|device| device.info.kind == Kind::IntegratedGpu))
        {
            let speed = (CORE_SPEED * self.options.threads as f64)
                .min(executors.iter().map(|executor| executor.speed).fold(0.0, f64::max));
            executors.push(Executor { device: None, speed, rows: 0.0 });
        }
        executors
    }

    fn assign(
        &self,
        selection: &Selection,
        mut executors: Vec<Executor>,
        work: &Work,
    ) -> Vec<(Option<&'static Device>, Part)> {
        let shares = if executors.len() > 1 && !matches!(work, Work::Report { .. }) {
            (selection.rows() / (8 * TILE_ROWS)).clamp(1, 4 * executors.len())
        } else {
            1
        };
        let mut assigned = Vec::with_capacity(selection.0.len());
        for share in selection.split(shares) {
            let (rows, mut chosen) = (share.rows(), None);
            for part in share.0 {
                let segment = &self.snapshot.segments[part.segment];
                let able = |executor: &Executor| executor.device.is_none_or(|device| segment.replica(device).is_some());
                // Rows that bounds accept need no device just to be handed out.
                let is_accepted = part.steps.is_empty() && work.consumption().is_none();
                if executors.is_empty() || is_accepted || part.is_for_cpu() {
                    assigned.push((None, part));
                    continue;
                }
                chosen = chosen.filter(|&index| able(&executors[index])).or_else(|| soonest(&executors, rows, able));
                // Without a replica anywhere, the first device is asked all the same, and says why it cannot.
                let executor = &mut executors[chosen.unwrap_or(0)];
                executor.rows += part.rows.len() as f64;
                assigned.push((executor.device, part));
            }
        }
        assigned
    }

    fn launch_count(&self, device: &Device, selection: &Selection, work: &Work) -> usize {
        let (rows, first) = (selection.rows(), &selection.0[0]);
        let longest = selection.0.iter().max_by_key(|part| part.steps.len()).unwrap_or(first);
        let (limit, extra_cost) = match work {
            Work::Count => (LAUNCH_ROWS, 0),
            Work::Report { few, .. } => (if *few { LAUNCH_ROWS } else { REPORT_ROWS }, 0),
            Work::Aggregate(_) => (LAUNCH_ROWS, 30),
            Work::Mark(_) => (LAUNCH_ROWS, 10),
        };
        let cost = 1 + extra_cost + longest.steps.iter().map(Step::cost).sum::<usize>();
        let limit = limit.min((device.info.speed * 1e9 * KERNEL_SECONDS) as usize / cost).max(TILE_ROWS);
        let overlapped = if matches!(work, Work::Count) {
            (self.undecided_rows(device, selection) / UNDECIDED_PER_LAUNCH).min(MAX_OVERLAPPED_LAUNCHES)
        } else {
            1
        };
        rows.div_ceil(limit).max(overlapped.min(rows / (1 << 24)))
    }

    /// A guess from the first part's range tests.
    fn undecided_rows(&self, device: &Device, selection: &Selection) -> usize {
        let (rows, first) = (selection.rows(), &selection.0[0]);
        let Some(replica) = self.snapshot.segments[first.segment].replica(device) else { return 0 };
        let undecided = |step: &Step| match step {
            Step::Keep { test: Test::Range { column, range }, .. } => {
                let approximation = &replica.columns[*column].approximation;
                approximation.relax(*range).resume.iter().flatten().count() * rows.unbounded_shr(approximation.bits)
            }
            _ => 0,
        };
        first.steps.iter().map(undecided).sum()
    }

    /// Whether the host is expected to refine a launch's rows.
    pub(super) fn needs_refining(&self, launch: &Assignment) -> bool {
        launch.device.is_some_and(|device| self.undecided_rows(device, &launch.selection) > 0)
    }

    /// Runs `work` on a selection, and yields each launch's results as it ends.
    pub(super) fn run_unordered<'a>(
        &'a self,
        selection: &Selection,
        whole: usize,
        work: &'a Work,
    ) -> BoxStream<'a, Result<Ran>> {
        let launches = self.launches(selection, whole, work).into_iter().map(|launch| self.run(launch, work));
        stream::iter(launches.collect::<Vec<_>>()).buffer_unordered(LAUNCHES_AHEAD).boxed()
    }

    pub(super) async fn run(&self, launch: Assignment, work: &Work) -> Result<Ran> {
        let (mut outcomes, mut tasks) = (Vec::new(), Vec::new());
        let Some(device) = launch.device else {
            return Ok((outcomes, launch.selection.0.iter().flat_map(Task::scanning).collect()));
        };
        let mut pending = vec![(launch.selection.clone(), work.clone())];
        while let Some((selection, work)) = pending.pop() {
            let error = match self.approximate(device, &selection, &work).await {
                Ok(outcome) => {
                    let outcome = Arc::new(outcome);
                    self.record(device, &selection, &outcome);
                    selection
                        .0
                        .iter()
                        .enumerate()
                        .for_each(|(span, part)| Task::finishing(part, &outcome, span, &mut tasks));
                    outcomes.push(outcome);
                    continue;
                }
                Err(error) => error,
            };
            if let DeviceError::TooLarge(times @ ..usize::MAX) = error {
                let smaller = selection.split(times + times / 4 + 1);
                if smaller.len() > 1 {
                    pending.extend(smaller.into_iter().rev().map(|selection| (selection, work.clone())));
                    continue;
                }
            }
            if let (Some(doing), DeviceError::Declined(_) | DeviceError::TooLarge(_)) = (work.consumption(), &error) {
                // The device can still choose the rows for the CPU.
                self.metrics.detours.lock().insert(format!("the CPU {doing}, as {error}"));
                let (accepted, open): (Vec<_>, Vec<_>) =
                    selection.0.into_iter().partition(|part| part.steps.is_empty());
                tasks.extend(accepted.iter().flat_map(Task::scanning));
                pending.extend(
                    (!open.is_empty()).then(|| (Selection(open), Work::Report { columns: [].into(), few: false })),
                );
                continue;
            }
            let why = format!("{}: {error}", device.info.name);
            if selection.rows_to_test() > 0 {
                self.allow_cpu(&why)?;
            }
            log::info!("falling back to the CPU from {why}");
            self.metrics.fallbacks.add(1);
            self.metrics.detours.lock().insert(why);
            tasks.extend(selection.0.iter().flat_map(Task::scanning));
        }
        Ok((outcomes, tasks))
    }

    async fn approximate(
        &self,
        device: &'static Device,
        selection: &Selection,
        work: &Work,
    ) -> Result<Outcome, DeviceError> {
        let (goal, aggregation) = match work {
            Work::Count => (Goal::Count(&self.counts[device.index]), None),
            Work::Mark(marking) => (Goal::Mark(*marking), None),
            Work::Report { columns, .. } => (Goal::Report(columns), None),
            Work::Aggregate(bound) => (
                Goal::Aggregate { kernel: bound.kernel(device.index)?, wait_for_build: self.options.require_device },
                Some(bound),
            ),
        };
        let spans = || {
            let spans = selection.0.iter().map(|part| {
                Some(DeviceSpan {
                    replica: self.snapshot.segments[part.segment].replica(device)?,
                    facts: self.snapshot.facts(part.segment),
                    rows: part.rows.clone(),
                    steps: &part.steps,
                    conditions: aggregation.map_or(&[], |bound| bound.conditions(part.segment)),
                })
            });
            spans.collect::<Option<Vec<_>>>()
        };
        let mut found = spans();
        if found.is_none() && self.options.require_device {
            // This very query's first use of a column may have set the replicas moving.
            start_pass().await;
            found = spans();
        }
        match found {
            Some(spans) => device.approximate(&spans, goal).await,
            None => Err(DeviceError::Declined(self.table.placement.problem())),
        }
    }

    fn record(&self, device: &'static Device, selection: &Selection, outcome: &Outcome) {
        self.metrics.devices.lock().insert((device.index, &device.info.name));
        self.metrics.device_rows.add(selection.rows());
        self.metrics.bytes_copied.add(outcome.bytes_copied);
        self.metrics.device_time.add_duration(outcome.device_time);
        self.metrics.copy_time.add_duration(outcome.copy_time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn executors(speeds_and_loads: &[(f64, f64)]) -> Vec<Executor> {
        speeds_and_loads.iter().map(|&(speed, rows)| Executor { device: None, speed, rows }).collect()
    }

    #[test]
    fn work_goes_to_the_least_busy_of_equals() {
        assert_eq!(soonest(&executors(&[(10.0, 500.0), (10.0, 100.0)]), 50, |_| true), Some(1));
    }

    #[test]
    fn a_slow_executor_works_only_where_no_fast_one_can() {
        let both = executors(&[(1000.0, 1e9), (10.0, 0.0)]);
        assert_eq!(soonest(&both, 50, |_| true), Some(0));
        assert_eq!(soonest(&both, 50, |executor| executor.speed < 100.0), Some(1));
    }
}
