//! Makes the driver fail on request. Only tests are built with it.

use std::time::Duration;

use parking_lot::Mutex;

pub(super) use super::driver::Call;
use super::{DeviceError, Result};

#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub call: Call,
    /// How many such calls succeed first.
    pub skip: usize,
    /// Whether the call never returns, instead of failing.
    pub hang: bool,
}

static ARMED: Mutex<Option<Fault>> = Mutex::new(None);

/// Sets the next fault, and returns the last one if it never struck.
pub(super) fn arm(fault: Option<Fault>) -> Option<Fault> {
    std::mem::replace(&mut ARMED.lock(), fault)
}

/// Whether a CPU device is to be treated as a GPU in the host's memory.
pub(super) fn poses_as_integrated() -> bool {
    std::env::var_os("BWD_TEST_INTEGRATED").is_some()
}

/// The watchdog's limit while a hang is armed.
pub(super) fn patience() -> Option<Duration> {
    ARMED.lock().filter(|fault| fault.hang).map(|_| Duration::from_secs(2))
}

pub(super) fn inject(call: Call) -> Result<()> {
    let struck = ARMED
        .lock()
        .take_if(|fault| fault.call == call && fault.skip.checked_sub(1).map(|skip| fault.skip = skip).is_none());
    match struck {
        None => Ok(()),
        Some(Fault { hang: false, .. }) => Err(DeviceError::Fault(format!("{call:?} failed: injected"))),
        Some(_) => loop {
            std::thread::park();
        },
    }
}
