//! Keeps the process from running a driver's destructors while the driver is at work, which crashes it.

use std::time::Duration;

use super::discovered;

/// The watchdog ends the wait for a driver that hangs.
extern "C" fn wait_for_drivers() {
    for device in discovered().iter().flat_map(|found| &found.devices) {
        while device.is_busy() && device.health.lost().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// For an exit from any thread. Handlers run in reverse, so this precedes only the destructors registered so far.
pub(super) fn wait_for_drivers_at_exit() {
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(wait_for_drivers) };
}

/// A compiler registers more destructors while it works. Only those of the exiting thread's own variables precede them all.
#[cfg(target_os = "linux")]
mod main_thread {
    struct Waiting;

    impl Drop for Waiting {
        fn drop(&mut self) {
            super::wait_for_drivers();
        }
    }

    extern "C" fn wait_when_it_ends() {
        thread_local!(static WAITING: Waiting = const { Waiting });
        WAITING.with(|_| ());
    }

    // SAFETY: the loader calls each function in this section once, on the main thread, which may run no other code of
    // ours. This one only registers a destructor with the C library, and needs nothing that `main` sets up.
    #[used]
    #[unsafe(link_section = ".init_array")]
    static AT_START: extern "C" fn() = wait_when_it_ends;
}
