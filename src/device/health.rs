//! Whether a device can be trusted, and the watchdog that notices when it hangs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::{Device, DeviceError, Result};

/// After this many faults in a row, a device is given up.
const MAX_FAULTS: u32 = 3;
const WATCHDOG_PERIOD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Health {
    lost: SetOnce<String>,
    faults_in_a_row: AtomicU32,
    /// How many faults there have been, and the last.
    faults: Mutex<(u64, Option<String>)>,
    /// When each driver call in progress counts as hung.
    deadlines: Mutex<Vec<Instant>>,
}

impl Health {
    /// Why the device was given up, if it was.
    pub fn lost(&self) -> Option<&str> {
        self.lost.get().map(String::as_str)
    }

    pub fn faults(&self) -> (u64, Option<String>) {
        self.faults.lock().clone()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.deadlines.lock().is_empty()
    }
}

impl Device {
    pub(super) fn give_up(&self, why: &str) {
        if self.health.lost.set(why.into()).is_ok() {
            log::error!("{} is no longer used: {why}", self.info.name);
        }
    }

    /// Makes driver calls under the eye of the watchdog, and keeps count of their faults.
    pub(super) fn watched<T>(&self, limit: Duration, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        #[cfg(test)]
        let limit = super::faults::patience().unwrap_or(limit);
        let deadline = Instant::now() + limit;
        self.health.deadlines.lock().push(deadline);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(calls));
        let result = result.unwrap_or_else(|_| Err(DeviceError::Fault("a call to the driver panicked".into())));
        let mut deadlines = self.health.deadlines.lock();
        if let Some(index) = deadlines.iter().position(|other| *other == deadline) {
            deadlines.swap_remove(index);
        }
        drop(deadlines);
        if let Err(DeviceError::Fault(why)) = &result {
            log::warn!("{}: {why}", self.info.name);
            let mut faults = self.health.faults.lock();
            *faults = (faults.0 + 1, Some(why.clone()));
            if self.health.faults_in_a_row.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_FAULTS {
                self.give_up(why);
            }
        } else {
            self.health.faults_in_a_row.store(0, Ordering::Relaxed);
        }
        result
    }

    /// The watchdog's thread.
    pub(super) fn watch(&self) {
        while self.health.lost().is_none() {
            std::thread::sleep(WATCHDOG_PERIOD);
            if self.health.deadlines.lock().iter().any(|deadline| *deadline < Instant::now()) {
                self.give_up("a call to the driver did not return");
            }
        }
    }

    /// Waits for `work`, but no longer than until the device is given up.
    pub(super) async fn unless_lost<T>(&self, work: impl Future<Output = Option<Result<T>>>) -> Result<T> {
        tokio::select! {
            biased;
            why = self.health.lost.wait() => Err(DeviceError::Fault(why.clone())),
            result = work => result.unwrap_or_else(|| Err(DeviceError::Fault("the device's thread has stopped".into()))),
        }
    }
}
