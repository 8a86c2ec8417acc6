//! A started device: its context, and the threads that drive its queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, OptionFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::driver::{Argument, Driver, Queue};
use super::exit::wait_for_drivers_at_exit;
use super::jobs::{Jobs, LANES, MAX_JOBS, Series};
use super::memory::Allocation;
use super::programs::{BUILD_LIMIT, Kernels, Shape};
use super::{Device, DeviceError, Result, on_thread, polling};

const JOB_LIMIT: Duration = Duration::from_secs(60);
/// How long the caller of a device's only job keeps its thread awake. Waking it costs a tenth of a short query.
const POLL_TIME: Duration = Duration::from_millis(1);

/// What a lane gets of a small budget, at least: enough for a few tiles.
const SMALL_SCRATCH_BYTES: u64 = 256 << 10;
const MIN_SCRATCH_BYTES: u64 = 4 << 20;
const MAX_SCRATCH_BYTES: u64 = 320 << 20;

pub(super) type Starting = Shared<BoxFuture<'static, Option<Result<&'static Runtime>>>>;
type Job = Box<dyn FnOnce(&mut Lane) + Send>;

pub(super) struct Runtime {
    pub driver: Driver,
    pub kernels: Kernels,
    pub shape: Shape,
    jobs: Jobs<Job>,
    room: Semaphore,
    scratch: Mutex<Vec<Arc<Allocation>>>,
}

/// One queue, and the thread that drives it.
pub(super) struct Lane {
    pub queue: Queue,
    pub runtime: &'static Runtime,
    index: usize,
}

impl Lane {
    /// The buffer for a launch's program and results.
    pub fn scratch(&self) -> Result<Arc<Allocation>> {
        self.runtime.scratch.lock().get(self.index).cloned().ok_or(DeviceError::TooLarge(usize::MAX))
    }

    fn run(mut self) {
        loop {
            self.runtime.jobs.next(self.index)(&mut self);
        }
    }
}

impl Device {
    /// Begins to create the context, build the kernels and test them, unless that has begun.
    pub fn start(&'static self) {
        self.starting();
    }

    fn starting(&'static self) -> &'static Starting {
        self.runtime.get_or_init(|| {
            wait_for_drivers_at_exit();
            drop(on_thread("bwd-watchdog", || self.watch()));
            let start = || {
                self.watched(BUILD_LIMIT, || self.create_runtime())
                    .inspect_err(|error| self.give_up(&error.to_string()))
            };
            on_thread("bwd-start", start).boxed().shared()
        })
    }

    pub(super) async fn runtime(&'static self) -> Result<&'static Runtime> {
        self.unless_lost(self.starting().clone()).await
    }

    pub(super) fn started(&self) -> Option<&'static Runtime> {
        self.runtime.get()?.clone().now_or_never()??.ok()
    }

    /// Whether a driver call is in progress, or a build is about to make one.
    pub(super) fn is_busy(&self) -> bool {
        let builds = self.runtime.get().is_some_and(|starting| match starting.clone().now_or_never() {
            Some(outcome) => matches!(outcome, Some(Ok(runtime)) if runtime.kernels.are_building()),
            None => true,
        });
        builds || !self.health.is_idle()
    }

    pub fn is_started(&self) -> bool {
        self.started().is_some()
    }

    /// A device that fails to start, or fails its self-test, has been given up by then.
    pub async fn wait_until_started(&'static self) {
        _ = self.runtime().await;
    }

    fn create_runtime(&'static self) -> Result<&'static Runtime> {
        let (driver, shape) = (Driver::new(&self.info.id)?, Shape::of(&self.info));
        let kernels = Kernels::build(&self.info, &driver)?;
        self_test(&driver, &kernels, shape)?;
        let queues = (0..LANES).map(|_| driver.queue()).collect::<Result<Vec<_>>>()?;
        // It lives as long as the process, as the device does.
        let runtime: &Runtime = Box::leak(Box::new(Runtime {
            driver,
            kernels,
            shape,
            jobs: Jobs::new(),
            room: Semaphore::new(MAX_JOBS),
            scratch: Mutex::default(),
        }));
        for (index, queue) in queues.into_iter().enumerate() {
            drop(on_thread("bwd-device", move || Lane { queue, runtime, index }.run()));
        }
        // Again, since handlers run in reverse, and the compiler has registered its own by now.
        wait_for_drivers_at_exit();
        Ok(runtime)
    }

    /// Runs `job` on one of the device's threads. Dropping the future drops a job that has not begun.
    pub(super) async fn submit<T: Send + 'static>(
        &'static self,
        job: impl FnOnce(&mut Lane) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit_in(None, job).await
    }

    /// As [`Self::submit`], but never beside another job of `series`.
    pub(super) async fn submit_in<T: Send + 'static>(
        &'static self,
        series: Option<&Series>,
        job: impl FnOnce(&mut Lane) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let runtime = self.runtime().await?;
        self.unless_lost(async {
            let _place = OptionFuture::from(series.map(|series| series.room.acquire())).await;
            let turn = runtime.room.acquire().await.ok()?;
            let (sender, receiver) = oneshot::channel();
            runtime.jobs.push(
                series,
                Box::new(move |lane| {
                    if !sender.is_canceled() {
                        let result = self.watched(JOB_LIMIT, || {
                            let result = job(lane);
                            lane.queue.finish().and(result)
                        });
                        drop(sender.send(result));
                    }
                    drop(turn);
                }),
            );
            let started = Instant::now();
            let is_worthwhile = || started.elapsed() < POLL_TIME && runtime.room.available_permits() + 1 == MAX_JOBS;
            polling(receiver, is_worthwhile).await.ok()
        })
        .await
    }

    /// The scratch memory, out of the budget, that serves tables of up to `rows` rows.
    pub fn scratch_bytes(&self, rows: u64) -> u64 {
        let wanted = (rows * 16).next_power_of_two().clamp(MIN_SCRATCH_BYTES, MAX_SCRATCH_BYTES);
        let share = (self.budget() / 64).max((self.budget() / 8).min(SMALL_SCRATCH_BYTES));
        let each = wanted.min(share).min(self.info.max_buffer);
        if rows == 0 { 0 } else { each / 64 * 64 * LANES as u64 }
    }

    pub fn drop_scratch(&self) {
        // A lane that hangs may hold the lock.
        self.started()
            .and_then(|runtime| runtime.scratch.try_lock())
            .into_iter()
            .for_each(|mut scratch| scratch.clear());
    }

    /// Gives the lanes `bytes` of scratch memory between them.
    pub async fn resize_scratch(&'static self, bytes: u64) -> Result<()> {
        let (runtime, words) = (self.runtime().await?, bytes as usize / 4 / LANES);
        if runtime.scratch.lock().first().map_or(0, |scratch| scratch.buffer.words) == words {
            return Ok(());
        }
        self.submit(move |_| {
            // Held throughout, so that the other lane waits rather than finds none.
            let mut scratch = runtime.scratch.lock();
            scratch.clear();
            if words == 0 {
                self.memory.release_pinned();
                return Ok(());
            }
            *scratch =
                (0..LANES).map(|_| self.allocate(&runtime.driver, words).map(Arc::new)).collect::<Result<_>>()?;
            Ok(())
        })
        .await
    }
}

fn self_test(driver: &Driver, kernels: &Kernels, shape: Shape) -> Result<()> {
    // The first word receives the sum.
    let words: Vec<u32> = (0..1000u32).map(|index| index.wrapping_mul(0x9E37_79B9)).collect();
    let term =
        |word: u32| (word.count_ones() + word.leading_zeros()).wrapping_add((u64::from(word).pow(2) >> 29) as u32);
    let expected = words[1..].iter().fold(0u32, |sum, &word| sum.wrapping_add(term(word)));
    let (buffer, queue, mut sum) = (driver.allocate(words.len())?, driver.queue()?, [0]);
    queue.write(&buffer, 0, &words)?;
    let arguments = [Argument::Buffer(&buffer), Argument::Word(words.len() as u32 - 1)];
    // SAFETY: the kernel reads as many words after the first as it is told, and the buffer has them.
    unsafe { queue.launch(&kernels.self_test, &arguments, 2, shape.group_size) }?;
    queue.read(&buffer, 0, &mut sum)?;
    if sum == [expected] { Ok(()) } else { Err(DeviceError::Fault("the self-test gave a wrong answer".into())) }
}
