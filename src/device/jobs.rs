//! The queue from which a device's lanes take their jobs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::Semaphore;

/// With two queues, one copies while the other computes.
pub(super) const LANES: usize = 2;
/// How long a lane stays awake after a job. Waking it, with cold caches, costs a tenth of a short query.
const LINGER: Duration = Duration::from_millis(2);
/// Jobs that are running or queued. Further callers wait their turn.
pub(super) const MAX_JOBS: usize = 2 * LANES;

/// Jobs that run one after another. Short launches on two lanes wait for each other's locks
/// in the driver, and a lane that sleeps there loses its core to refinement.
pub(crate) struct Series {
    /// Leaves room for another query's job, which the idle lane can take.
    pub(super) room: Semaphore,
}

type SeriesId = usize;

impl Series {
    pub fn new() -> Self {
        Self { room: Semaphore::new(MAX_JOBS - 1) }
    }

    fn id(&self) -> SeriesId {
        std::ptr::from_ref(self).addr()
    }
}

struct State<J> {
    waiting: VecDeque<(Option<SeriesId>, J)>,
    /// What each lane is running.
    running: [Option<SeriesId>; LANES],
}

impl<J> State<J> {
    fn may_start(&self, series: Option<SeriesId>) -> bool {
        series.is_none() || !self.running.contains(&series)
    }
}

pub(super) struct Jobs<J> {
    state: Mutex<State<J>>,
    added: Condvar,
}

impl<J> Jobs<J> {
    pub fn new() -> Self {
        Self { state: Mutex::new(State { waiting: VecDeque::new(), running: [None; LANES] }), added: Condvar::new() }
    }

    pub fn push(&self, series: Option<&Series>, job: J) {
        let (series, mut state) = (series.map(Series::id), self.state.lock());
        state.waiting.push_back((series, job));
        if state.may_start(series) {
            drop(state);
            self.added.notify_one();
        }
    }

    /// Waits for the next job of `lane`, which has finished its last.
    pub fn next(&self, lane: usize) -> J {
        let (mut state, finished) = (self.state.lock(), Instant::now());
        state.running[lane] = None;
        loop {
            let first = state.waiting.iter().position(|(series, _)| state.may_start(*series));
            if let Some((series, job)) = first.and_then(|index| state.waiting.remove(index)) {
                state.running[lane] = series;
                return job;
            } else if finished.elapsed() < LINGER {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
            } else {
                self.added.wait(&mut state);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_runs_in_turn_and_lets_other_jobs_pass() {
        let (jobs, one, two) = (Jobs::new(), Series::new(), Series::new());
        for (series, job) in [(Some(&one), 'a'), (Some(&one), 'b'), (None, 'c'), (Some(&two), 'd')] {
            jobs.push(series, job);
        }
        assert_eq!([0, 1, 1, 0].map(|lane| jobs.next(lane)), ['a', 'c', 'd', 'b']);
    }
}
