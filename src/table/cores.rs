//! Keeps threads that start together on separate cores.
//!
//! Linux often wakes several of them on one core, and takes longer to part them than a short query lasts.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

static CLAIMED: [AtomicBool; CpuSet::MAX_CPU] = [const { AtomicBool::new(false) }; CpuSet::MAX_CPU];

/// A core that other threads of this process move away from, until this is dropped.
pub(super) struct Core(usize);

impl Core {
    /// Claims the calling thread's core, or moves it to an unclaimed one. The thread is not left pinned.
    pub fn claim() -> Option<Self> {
        let current = sched_getcpu();
        if let Some(core) = Self::try_claim(current) {
            // Any thread that is queued on this core gets the moment that it needs to move.
            std::thread::yield_now();
            return Some(core);
        }
        let allowed = sched_getaffinity(None).ok()?;
        let others = (1..CpuSet::MAX_CPU).map(|step| (current + step) % CpuSet::MAX_CPU);
        let core = others.filter(|&core| allowed.is_set(core)).find_map(Self::try_claim)?;
        let mut only = CpuSet::new();
        only.set(core.0);
        sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &allowed)).ok()?;
        Some(core)
    }

    fn try_claim(core: usize) -> Option<Self> {
        (!CLAIMED.get(core)?.swap(true, Relaxed)).then(|| Self(core))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        CLAIMED[self.0].store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_claims_each_allowed_core_once_and_stays_free_to_move() {
        let allowed = sched_getaffinity(None).unwrap();
        let mut expected: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        // Other tests may hold a core for a moment.
        let attempts = (0..1000).filter_map(|_| {
            Core::claim().or_else(|| {
                std::thread::sleep(std::time::Duration::from_millis(10));
                None
            })
        });
        let claims: Vec<Core> = attempts.take(expected.len()).collect();
        expected.retain(|&core| claims.iter().all(|claim| claim.0 != core));
        assert!(expected.is_empty(), "unclaimed: {expected:?}");
        assert!(Core::claim().is_none());
        assert_eq!(sched_getaffinity(None).unwrap(), allowed);
    }
}
