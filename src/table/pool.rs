//! CPU work off the async runtime.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use datafusion::common::{Result, internal_datafusion_err};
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

/// Does `work` in place if it is so `brief` that waking a thread would take longer, and otherwise on the pool.
pub(super) async fn on_pool_unless<T: Send + 'static>(
    brief: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if brief { work() } else { on_pool(work).await }
}

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Awaits `work` that passes from thread to thread many times, with up to `threads` of them awake for its first moments.
/// Only one caller at a time gets that, since several keep the threads busy anyway.
pub(super) async fn awake<T>(threads: usize, work: impl Future<Output = T>) -> T {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let Ok(_turn) = TURN.try_lock() else { return work.await };
    let (cancel, started) = (CancelOnDrop(Arc::default()), Instant::now());
    let (ended, is_early) = (Arc::clone(&cancel.0), move || started.elapsed() < AWAKE_TIME);
    let stay_awake = move |thread: rayon::BroadcastContext| {
        let is_wanted = thread.index() + DRIVING_THREADS < threads.min(thread.num_threads());
        while is_wanted && is_early() && !ended.load(Ordering::Relaxed) {
            if rayon::yield_now() == Some(rayon::Yield::Idle) {
                std::thread::yield_now();
            }
        }
    };
    // The work begins first, and the pool is woken while it waits.
    futures::future::join(polling(work, is_early), async { rayon::spawn_broadcast(stay_awake) }).await.0
}

/// Lets up to `workers` threads draw from `items`; with none, the caller does the work, which must
/// be brief. Dropping the future ends the items early.
pub(super) async fn share<I, T, F>(items: Vec<I>, workers: usize, work: F) -> Result<Vec<T>>
where
    I: Send + 'static,
    T: Send + 'static,
    F: Fn(&mut dyn Iterator<Item = I>) -> T + Send + Sync + 'static,
{
    if workers == 0 {
        return Ok(vec![work(&mut items.into_iter())]);
    }
    let cancel = CancelOnDrop(Arc::default());
    let workers = workers.min(items.len()).min(rayon::current_num_threads());
    let shared = Arc::new((Mutex::new(items.into_iter()), work));
    let workers = (0..workers).map(|_| {
        let (shared, cancelled) = (Arc::clone(&shared), Arc::clone(&cancel.0));
        on_pool(move || {
            let (items, work) = &*shared;
            Ok(work(&mut std::iter::from_fn(|| {
                if cancelled.load(Ordering::Relaxed) { None } else { items.lock().next() }
            })))
        })
    });
    futures::future::try_join_all(workers.collect::<Vec<_>>()).await
}
