//! The executor on OpenCL devices. No other module knows OpenCL.
//!
//! Devices belong to the process. Each has a few threads of its own that make all driver calls, so
//! a caller only ever awaits a future, and may drop it at any time.

mod codegen;
mod discovery;
mod driver;
mod exit;
#[cfg(test)]
mod faults;
mod health;
mod jobs;
mod launch;
mod memory;
mod outcome;
mod program_cache;
mod programs;
mod replica;
mod runtime;
#[cfg(test)]
mod tests;
mod upload;

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::task::Poll;

pub(crate) use codegen::AggregateKernel;
pub(crate) use discovery::{Kind, discover, discovered, matching};
use futures::channel::oneshot;
pub(crate) use jobs::Series;
pub(crate) use launch::{DeviceSpan, Goal, LAUNCH_ROWS, Marking};
pub(crate) use memory::{cap, set_cap};
pub(crate) use outcome::{Outcome, Tile};
pub(crate) use replica::{Replica, replicate};

/// Why work did not run on a device.
#[derive(Clone, Debug)]
pub(crate) enum DeviceError {
    /// The work needs about this many times the scratch memory that there is.
    TooLarge(usize),
    /// The budget has no room for an allocation.
    OverBudget,
    /// The device is well, but cannot do this.
    Declined(String),
    /// The driver failed.
    Fault(String),
}

impl std::fmt::Display for DeviceError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::TooLarge(_) => f.write_str("bwd.device_memory leaves too little scratch memory for this query"),
            Self::OverBudget => f.write_str("bwd.device_memory is used up"),
            Self::Declined(why) | Self::Fault(why) => f.write_str(why),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, DeviceError>;

/// One OpenCL device.
pub(crate) struct Device {
    /// Its position among all devices found.
    pub index: usize,
    pub info: discovery::Info,
    pub health: health::Health,
    pub memory: memory::Ledger,
    /// Rows that launches have been planned for and not finished.
    pub pending_rows: AtomicU64,
    runtime: OnceLock<runtime::Starting>,
}

/// Runs `work` on a new thread. `None` if there is no thread to be had, or the work panics.
pub(crate) fn on_thread<T, F>(name: &str, work: F) -> impl Future<Output = Option<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    if let Err(error) = std::thread::Builder::new().name(name.into()).spawn(move || sender.send(work()).is_ok()) {
        log::error!("cannot start the thread {name}: {error}");
    }
    async { receiver.await.ok() }
}

/// Awaits `work` and, as long as that `is_worthwhile`, keeps this thread from sleeping. Other tasks still run on it.
pub(crate) async fn polling<T>(work: impl Future<Output = T>, is_worthwhile: impl Fn() -> bool) -> T {
    let mut work = std::pin::pin!(work);
    while is_worthwhile() {
        if let Poll::Ready(result) = futures::poll!(&mut work) {
            return result;
        }
        // The thread that does the work may have been put on this very core.
        std::thread::yield_now();
        tokio::task::yield_now().await;
    }
    work.await
}
