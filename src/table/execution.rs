//! One query on one table: where it may run, and what it reports.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, Time};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::dispatch::{MAX_OVERLAPPED_LAUNCHES, Work};
use super::pool::{Crew, awake};
use super::{Selection, Snapshot, Table, Task, Use};
use crate::device::{self, Device, Series};
use crate::program::Predicate;

/// Work up to this many rows to scan is done in place: waking a thread would take longer.
const INLINE_ROWS: usize = 1 << 19;

/// The settings that execution follows.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub devices: String,
    pub min_device_rows: usize,
    pub require_device: bool,
    pub threads: usize,
}

pub(crate) struct Metrics {
    pub set: ExecutionPlanMetricsSet,
    pub device_rows: Count,
    pub cpu_rows: Count,
    pub refined_rows: Count,
    pub pruned_rows: Count,
    pub bytes_copied: Count,
    pub fallbacks: Count,
    pub device_time: Time,
    pub copy_time: Time,
    pub refine_time: Time,
    pub cpu_scan_time: Time,
    /// Turning chosen rows into batches or totals.
    pub output_time: Time,
    /// The devices that did work, by index and name.
    pub devices: Mutex<BTreeSet<(usize, &'static str)>>,
    /// Why work that was meant for a device went to the CPU.
    pub detours: Mutex<BTreeSet<String>>,
}

impl Metrics {
    fn new() -> Self {
        let set = ExecutionPlanMetricsSet::new();
        let metric = || MetricBuilder::new(&set).with_type(MetricType::Summary);
        Self {
            device_rows: metric().global_counter("device_rows"),
            cpu_rows: metric().global_counter("cpu_rows"),
            refined_rows: metric().global_counter("refined_rows"),
            pruned_rows: metric().global_counter("pruned_rows"),
            bytes_copied: metric().global_counter("bytes_copied"),
            fallbacks: metric().global_counter("fallbacks"),
            device_time: metric().subset_time("device_time", 0),
            copy_time: metric().subset_time("copy_time", 0),
            refine_time: metric().subset_time("refine_time", 0),
            cpu_scan_time: metric().subset_time("cpu_scan_time", 0),
            output_time: metric().subset_time("output_time", 0),
            devices: Mutex::default(),
            detours: Mutex::default(),
            set,
        }
    }
}

pub(crate) struct Execution {
    pub table: Arc<Table>,
    pub snapshot: Arc<Snapshot>,
    pub options: Options,
    pub metrics: Metrics,
    /// The launches that count rows, by their device's index.
    pub(super) counts: Vec<Series>,
    /// The devices that hold the table's replicas, or why there are none.
    devices: Result<Vec<&'static Device>, String>,
}

impl Execution {
    /// Takes a snapshot, and brings its replicas up to date.
    pub async fn new(table: &Arc<Table>, options: Options) -> Arc<Self> {
        let snapshot = table.snapshot();
        let devices = match device::matching(&options.devices).await {
            Ok(_) if snapshot.rows < options.min_device_rows => Err(too_small(&options)),
            Ok(devices) => table.settle(devices, options.require_device).await,
            Err(why) => Err(why),
        };
        let counts = device::discovered().into_iter().flat_map(|found| &found.devices).map(|_| Series::new()).collect();
        Arc::new(Self { table: Arc::clone(table), snapshot, options, metrics: Metrics::new(), counts, devices })
    }

    /// For rows that are read once, and so not worth an upload.
    pub fn on_host(snapshot: Snapshot, threads: usize) -> Arc<Self> {
        let options = Options { devices: "none".into(), min_device_rows: 0, require_device: false, threads };
        let (table, devices) = (Table::new(snapshot), Err("its rows are made by this query".into()));
        Arc::new(Self {
            snapshot: table.snapshot(),
            table,
            options,
            metrics: Metrics::new(),
            counts: Vec::new(),
            devices,
        })
    }

    /// The devices for work on this many rows, or why it stays on the CPU.
    pub fn devices(&self, rows: usize) -> Result<&[&'static Device], String> {
        match &self.devices {
            Ok(_) if rows < self.options.min_device_rows && !self.options.require_device => {
                Err(too_small(&self.options))
            }
            devices => devices.as_deref().map_err(String::clone),
        }
    }

    /// Tells placement of the columns that a device could test.
    pub fn note_filter(&self, predicate: &Predicate) {
        predicate.for_each_test(&mut |test| {
            if !test.is_computed() {
                test.for_each_column(&mut |column| self.table.note_use(column, Use::Filtered));
            }
        });
    }

    /// Fails where `bwd.require_device` is set.
    pub fn allow_cpu(&self, why: &str) -> Result<()> {
        if self.options.require_device {
            return exec_err!("bwd.require_device is set, but the filter would not run on a device: {why}");
        }
        Ok(())
    }

    /// Lets the right number of threads, at most `limit`, draw from `tasks`.
    /// A row of theirs costs `weight` times as much as one that is only scanned.
    pub(super) async fn share<T: Send + 'static>(
        self: &Arc<Self>,
        tasks: Vec<Task>,
        (weight, limit): (usize, usize),
        work: impl Fn(&Self, &mut dyn Iterator<Item = Task>) -> T + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let (this, (tasks, workers)) = (Arc::clone(self), self.portion(tasks, weight, limit));
        Crew::new(move |tasks| work(&this, tasks)).add(tasks, workers, workers).await
    }

    /// How many threads, at most `limit`, the tasks are worth, and the tasks cut to suit them.
    fn portion(&self, tasks: Vec<Task>, weight: usize, limit: usize) -> (Vec<Task>, usize) {
        let cost: usize = tasks.iter().map(|task| task.cost * weight).sum();
        let workers =
            if cost <= INLINE_ROWS { 0 } else { (cost / INLINE_ROWS).min(self.options.threads).min(limit).max(1) };
        let parts = (2 * workers).div_ceil(tasks.len().max(1));
        if workers > 1 && parts > 1 {
            return (tasks.into_iter().flat_map(|task| task.split(parts)).collect(), workers);
        }
        (tasks, workers)
    }

    /// How many rows match. `whole` is as in [`Self::select`].
    pub async fn count(self: &Arc<Self>, selection: &Selection, whole: usize) -> Result<usize> {
        let open = Selection(selection.0.iter().filter(|part| !part.steps.is_empty()).cloned().collect());
        let (this, launches) = (Arc::clone(self), self.launches(&open, whole, &Work::Count));
        let crew = &Crew::new(move |tasks: &mut dyn Iterator<Item = Task>| {
            tasks.map(|task| task.count(&this.snapshot, &this.metrics)).sum::<usize>()
        });
        let is_overlapped = launches.len() > 1 && launches.iter().any(|launch| self.needs_refining(launch));
        let threads = self.options.threads;
        let launches = launches.into_iter().map(|launch| {
            async move {
                let (outcomes, tasks) = self.run(launch, &Work::Count).await?;
                let (tasks, workers) = self.portion(tasks, 1, threads);
                let rest = crew.add(tasks, workers, threads).await?;
                Ok(outcomes.iter().map(|outcome| outcome.sure_rows()).chain(rest).sum::<usize>())
            }
            .boxed()
        });
        let counts = stream::iter(launches.collect::<Vec<_>>()).buffer_unordered(MAX_OVERLAPPED_LAUNCHES);
        let total = counts.try_fold(selection.rows() - open.rows(), |total, count| async move { Ok(total + count) });
        if is_overlapped { awake(threads, total).await } else { total.await }
    }

    /// The tasks that yield the matching rows, in order, a launch at a time. Devices send
    /// `columns` along. `whole` is how many of the query's rows count towards `bwd.min_device_rows`.
    /// `few` promises few matches, so that large launches need little memory.
    pub fn select(
        self: &Arc<Self>,
        selection: &Selection,
        whole: usize,
        columns: &[usize],
        few: bool,
    ) -> stream::BoxStream<'static, Result<Vec<Task>>> {
        let (this, work) = (Arc::clone(self), Work::Report { columns: columns.into(), few });
        let launches = self.launches(selection, whole, &work).into_iter().map(move |launch| {
            let (this, work) = (Arc::clone(&this), work.clone());
            async move { Ok(this.run(launch, &work).await?.1) }
        });
        stream::iter(launches).buffered(2).boxed()
    }
}

fn too_small(options: &Options) -> String {
    format!("the scan has too few rows for bwd.min_device_rows ({})", options.min_device_rows)
}
