//! What one table wishes to have on devices, and when it asks for a pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use datafusion::common::Result;
use parking_lot::Mutex;

use super::pass::{self, start_pass};
use super::{Snapshot, StoredSegment, Table};
use crate::column::Column;
use crate::device::{self, Device};
use crate::program::Approximation;

/// How long a failed placement rests before a query tries it again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What queries do with a column.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Filtered = 1,
    Computed = 2,
}

/// What a pass is to do for a table.
#[derive(Default)]
pub(super) struct Wishes {
    pub snapshot: u64,
    pub cap: Option<u64>,
    /// For each column; `None` leaves the bits to placement.
    pub split: Arc<[Option<u32>]>,
    /// By index.
    pub devices: Vec<usize>,
    pub uses: Vec<u8>,
}

#[derive(Default)]
pub(super) struct State {
    split: Arc<[Option<u32>]>,
    pub devices: Vec<usize>,
    pub placed: Wishes,
    /// Whether some column got fewer bits than it could use, so that its use matters.
    pub constrained: bool,
    pub failure: Option<(Instant, String)>,
}

pub(super) struct Placement {
    pub state: Mutex<State>,
    uses: Vec<AtomicU8>,
    pub pass_requested: AtomicBool,
}

impl Placement {
    pub fn new(columns: usize) -> Self {
        let state = State { split: vec![None; columns].into(), ..State::default() };
        Self {
            state: Mutex::new(state),
            uses: (0..columns).map(|_| AtomicU8::new(0)).collect(),
            pass_requested: AtomicBool::new(false),
        }
    }

    /// Lets other tables have what this one held.
    pub fn release(&self) {
        if !self.state.lock().devices.is_empty() {
            drop(start_pass());
        }
    }

    /// Why a replica may be missing.
    pub fn problem(&self) -> String {
        let failure = self.state.lock().failure.clone();
        failure.map_or("the table's replicas are being moved".into(), |(_, why)| {
            format!("the table is not all on the device: {why}")
        })
    }

    pub fn wishes(&self, state: &State, snapshot: &Snapshot) -> Wishes {
        let uses = self.uses.iter().map(|uses| uses.load(Ordering::Relaxed)).collect();
        Wishes {
            snapshot: snapshot.id,
            cap: device::cap(),
            split: Arc::clone(&state.split),
            devices: state.devices.clone(),
            uses,
        }
    }
}

impl Table {
    /// Notes what a query does with a column, for the next time that memory is divided.
    pub fn note_use(&self, column: usize, what: Use) {
        if self.placement.uses[column].fetch_or(what as u8, Ordering::Relaxed) & what as u8 == 0
            && self.placement.state.lock().constrained
        {
            self.request_pass();
        }
    }

    fn request_pass(&self) {
        if !self.placement.pass_requested.swap(true, Ordering::Relaxed) {
            drop(start_pass());
        }
    }

    /// Replaces the split, and moves the replicas to just these devices.
    pub async fn set_split(&self, split: Vec<Option<u32>>, devices: &[&'static Device]) {
        let had_devices = {
            let mut state = self.placement.state.lock();
            state.split = split.into();
            !std::mem::replace(&mut state.devices, devices.iter().map(|device| device.index).collect()).is_empty()
        };
        if had_devices || !devices.is_empty() {
            start_pass().await;
        }
    }

    /// Brings the replicas on `devices` up to date, and returns those that work.
    /// Unless `insist`, it does not wait for a mere improvement.
    pub(super) async fn settle(
        &self,
        mut devices: Vec<&'static Device>,
        insist: bool,
    ) -> Result<Vec<&'static Device>, String> {
        let (moved, grown, retry) = {
            let mut state = self.placement.state.lock();
            let added: Vec<_> =
                devices.iter().map(|device| device.index).filter(|index| !state.devices.contains(index)).collect();
            state.devices.extend(added);
            let (was, cap) = (state.placed.cap, device::cap());
            let raised = was.zip(cap).is_some_and(|(was, cap)| was < cap) && !insist;
            let moved = (was != cap && !raised) || state.placed.devices != state.devices;
            let retry = state.failure.as_ref().is_some_and(|(when, _)| insist || when.elapsed() > RETRY_AFTER);
            (moved, state.placed.snapshot != self.snapshot().id, retry || raised)
        };
        // Another pass may be a long upload of some other table.
        let busy = pass::is_running() || self.placement.pass_requested.load(Ordering::Relaxed);
        if moved || (grown && !busy) || (insist && (retry || busy)) {
            start_pass().await;
        } else if grown || retry {
            self.request_pass();
        }
        let lost = devices
            .iter()
            .find_map(|device| Some(format!("{} has failed: {}", device.info.name, device.health.lost()?)));
        devices.retain(|device| device.health.lost().is_none());
        lost.filter(|_| devices.is_empty()).map_or(Ok(devices), Err)
    }

    /// What each segment's first replica knows of each column or, without one, what the split names.
    pub fn approximations(&self, snapshot: &Snapshot) -> Arc<[Vec<Approximation>]> {
        let split = Arc::clone(&self.placement.state.lock().split);
        let of_segment = |segment: &Arc<StoredSegment>| match segment.replicas().first() {
            Some(replica) => replica.columns.iter().map(|column| column.approximation.clone()).collect(),
            None => {
                let width = |column: &Column| column.as_coded().map_or(0, |coded| coded.planes.width());
                let columns = segment.data.columns.iter().zip(&*split);
                columns
                    .map(|(column, bits)| Approximation::leading_bits(bits.unwrap_or(u32::MAX), width(column)))
                    .collect()
            }
        };
        snapshot.segments.iter().map(of_segment).collect()
    }
}
