//! Work on other threads: CPU work off the async runtime, and tasks on it.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use futures::channel::oneshot;
use parking_lot::Mutex;

use crate::device::polling;

/// The longest that threads are kept awake for one piece of work.
const AWAKE_TIME: Duration = Duration::from_millis(3);
/// A query's own thread and a device's two, which need cores too.
const DRIVING_THREADS: usize = 3;

/// Starts `work` on the thread pool at once.
pub(crate) fn on_pool<T, F>(work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    rayon::spawn(move || {
        if !sender.is_canceled()
            && let Ok(result) = catch_unwind(AssertUnwindSafe(work))
        {
            drop(sender.send(result));
        }
    });
    async { receiver.await.map_err(|_| internal_datafusion_err!("a bwd worker thread panicked"))? }
}

/// Starts `work` as a task of the async runtime at once. Dropping the future cancels it.
pub(crate) fn spawned<T, F>(work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let task = SpawnedTask::spawn(work);
    async { task.await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))? }
}

/// Does `work` in place if it is so `brief` that waking a thread would take longer, and otherwise on the pool.
pub(crate) async fn on_pool_unless<T: Send + 'static>(
    brief: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if brief { work() } else { on_pool(work).await }
}

/// Awaits `work` that passes from thread to thread many times, with up to `threads` of them awake for its first moments.
/// Only one caller at a time gets that, since several keep the threads busy anyway.
pub(super) async fn awake<T>(threads: usize, work: impl Future<Output = T>) -> T {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let spinning = threads.min(rayon::current_num_threads()).saturating_sub(DRIVING_THREADS);
    let Some(turn) = TURN.try_lock().ok().filter(|_| spinning > 0) else { return work.await };
    let (waiting, started) = (Arc::new(()), Instant::now());
    let (caller, is_early) = (Arc::downgrade(&waiting), move || started.elapsed() < AWAKE_TIME);
    let stay_awake = move |thread: rayon::BroadcastContext| {
        let _turn = &turn;
        while thread.index() < spinning && is_early() && caller.strong_count() > 0 {
            if rayon::yield_now() == Some(rayon::Yield::Idle) {
                std::thread::yield_now();
            }
        }
    };
    // The work begins first, and the pool is woken while it waits.
    futures::future::join(polling(work, is_early), async { rayon::spawn_broadcast(stay_awake) }).await.0
}

struct Queue<I> {
    items: VecDeque<I>,
    /// Threads that will look for another item.
    drawing: usize,
}

/// Threads that draw items from one queue and do the same work on them. Dropping it ends the items early.
pub(super) struct Crew<I, F>(Arc<(Mutex<Queue<I>>, F)>);

impl<I, T, F> Crew<I, F>
where
    I: Send + 'static,
    T: Send + 'static,
    F: Fn(&mut dyn Iterator<Item = I>) -> T + Send + Sync + 'static,
{
    pub fn new(work: F) -> Self {
        Self(Arc::new((Mutex::new(Queue { items: VecDeque::new(), drawing: 0 }), work)))
    }

    /// Adds `items` and up to `workers` threads, while fewer than `limit` are at work, and returns what those threads make.
    /// Threads from earlier calls may take these items too. With no workers the caller does them, which must be brief.
    pub async fn add(&self, items: Vec<I>, workers: usize, limit: usize) -> Result<Vec<T>> {
        let (queue, work) = &*self.0;
        if workers == 0 {
            return Ok(vec![work(&mut items.into_iter())]);
        }
        let added = {
            let mut queue = queue.lock();
            queue.items.extend(items);
            let room = limit.clamp(1, rayon::current_num_threads()).saturating_sub(queue.drawing);
            let added = workers.min(queue.items.len()).min(room);
            queue.drawing += added;
            added
        };
        let workers = (0..added).map(|_| {
            let shared = Arc::clone(&self.0);
            on_pool(move || {
                #[cfg(target_os = "linux")]
                let _core = (added > 1).then(super::cores::Core::claim);
                let (queue, work) = &*shared;
                let draw = || {
                    let mut queue = queue.lock();
                    let item = queue.items.pop_front();
                    queue.drawing -= usize::from(item.is_none());
                    item
                };
                Ok(work(&mut std::iter::from_fn(draw).fuse()))
            })
        });
        futures::future::try_join_all(workers.collect::<Vec<_>>()).await
    }
}

impl<I, F> Drop for Crew<I, F> {
    fn drop(&mut self) {
        self.0.0.lock().items.clear();
    }
}
