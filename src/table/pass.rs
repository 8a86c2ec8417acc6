//! Moves the replicas of all tables to where their wishes and the devices' budgets put them.
//!
//! Devices belong to the process, so one pass places every table. Passes run one at a time, on a
//! thread of their own; a query that finds a replica missing meanwhile runs that part on the CPU.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::common::{Result, human_readable_size, resources_err};
use futures::executor::block_on;
use parking_lot::Mutex;

use super::allotment::{Demand, allot};
use super::placement::{State, Use, Wishes};
use super::{Snapshot, StoredSegment, Table};
use crate::column::Planes;
use crate::device::{self, Device, DeviceError, Kind};

static TABLES: Mutex<Vec<Weak<Table>>> = Mutex::new(Vec::new());
/// Segments that have left their table, but that running queries may still hold, with their replicas.
static RETIRED: Mutex<Vec<Weak<StoredSegment>>> = Mutex::new(Vec::new());
/// Held during a pass.
static PASS: Mutex<()> = Mutex::new(());

/// Tries, each after twice the wait, to fit replicas into memory that launches still hold.
const DRAIN_ATTEMPTS: u32 = 9;

pub(super) fn register(table: &Arc<Table>) {
    let mut tables = TABLES.lock();
    tables.retain(|table| table.strong_count() > 0);
    tables.push(Arc::downgrade(table));
}

pub(super) fn retire(previous: &Snapshot, next: &Snapshot) {
    let kept: HashSet<_> = next.segments.iter().map(|segment| segment.id).collect();
    let mut retired = RETIRED.lock();
    retired.retain(|segment| segment.strong_count() > 0);
    retired.extend(previous.segments.iter().filter(|segment| !kept.contains(&segment.id)).map(Arc::downgrade));
}

/// The future ends when this pass has, and so all earlier ones.
pub(super) fn start_pass() -> impl Future<Output = Option<()>> {
    device::on_thread("bwd-placement", place_all)
}

/// Waits until every table's replicas are as they should be, and started builds are done.
pub(crate) async fn settle_all() {
    let devices = device::discovered().map_or(&[][..], |found| &found.devices);
    if !devices.is_empty() {
        start_pass().await;
    }
    for device in devices {
        device.finish_builds().await;
    }
}

pub(super) fn is_running() -> bool {
    PASS.is_locked()
}

impl Table {
    /// Fails where the explicit bits of `split`, for the rows of `snapshot`, do not fit beside other tables'.
    pub fn check_split(
        &self,
        snapshot: &Arc<Snapshot>,
        split: &[Option<u32>],
        devices: &[&'static Device],
    ) -> Result<()> {
        let wishes = Wishes {
            split: split.into(),
            devices: devices.iter().map(|device| device.index).collect(),
            uses: vec![0; split.len()],
            ..Wishes::default()
        };
        let tables = live_tables();
        let now: Vec<_> = tables.iter().map(|table| Member::of(table)).collect();
        let others = tables.iter().filter(|table| !std::ptr::eq(&***table, self)).map(|table| Member::of(table));
        let then: Vec<_> = others.chain([Member { snapshot: Arc::clone(snapshot), wishes }]).collect();
        for device in devices.iter().filter(|device| device.health.lost().is_none()) {
            let [now, then] = [&now, &then].map(|members| Holdings::new(device, members));
            let explicit = |plan: &Holdings| {
                plan.demands.iter().filter(|demand| demand.explicit.is_some()).map(Demand::wanted_bytes).sum::<u64>()
            };
            // Tables may have outgrown their splits already, and asking for no more is then no fault.
            if explicit(&then) + then.scratch > device.budget() && explicit(&then) > explicit(&now) {
                let [needed, budget] =
                    [explicit(&then) + then.scratch, device.budget()].map(|bytes| human_readable_size(bytes as usize));
                let name = &device.info.name;
                return resources_err!(
                    "the bits that all tables' splits name need {needed} on {name}, and bwd.device_memory allows {budget}"
                );
            }
        }
        Ok(())
    }
}

/// The tables that are on devices or should be. A pass keeps no others alive.
fn live_tables() -> Vec<Arc<Table>> {
    let tables: Vec<_> = TABLES.lock().iter().filter_map(Weak::upgrade).collect();
    let uses_devices = |state: &State| !state.devices.is_empty() || !state.placed.devices.is_empty();
    tables.into_iter().filter(|table| uses_devices(&table.placement.state.lock())).collect()
}

/// A table as one pass sees it.
struct Member {
    snapshot: Arc<Snapshot>,
    wishes: Wishes,
}

impl Member {
    fn of(table: &Table) -> Self {
        let snapshot = table.snapshot();
        Self { wishes: table.placement.wishes(&table.placement.state.lock(), &snapshot), snapshot }
    }

    /// The devices like `device` that this table is for, itself included.
    fn peers(&self, device: &Device) -> Vec<&'static Device> {
        let devices = device::discovered().into_iter().flat_map(|found| &found.devices);
        devices
            .filter(|peer| {
                peer.info.kind == device.info.kind
                    && peer.health.lost().is_none()
                    && self.wishes.devices.contains(&peer.index)
            })
            .collect()
    }

    fn demands(&self, segments: &[Arc<StoredSegment>]) -> impl Iterator<Item = Demand> {
        self.snapshot.columns.iter().enumerate().map(move |(column, summary)| {
            let mut costs = vec![0; if summary.domain.is_ok() { summary.width.max(1) as usize } else { 0 }];
            for segment in segments.iter().filter(|_| summary.domain.is_ok()) {
                let (coded, plane) = (segment.data.coded(column), 4 * Planes::words_for(segment.data.rows) as u64);
                costs[..coded.planes.width() as usize].iter_mut().for_each(|cost| *cost += plane);
                // The first bit brings the NULLs and the padding with it.
                costs[0] += u64::from(coded.validity.is_some()) * plane + plane % 128;
            }
            let used = |what: Use| self.wishes.uses[column] & what as u8 != 0;
            Demand {
                costs,
                explicit: self.wishes.split[column],
                filtered: used(Use::Filtered),
                computed: used(Use::Computed),
            }
        })
    }
}

/// What one device is to hold.
struct Holdings {
    /// For each member.
    segments: Vec<Vec<Arc<StoredSegment>>>,
    /// For each member, for each column.
    demands: Vec<Demand>,
    scratch: u64,
}

impl Holdings {
    fn new(device: &Device, members: &[Member]) -> Self {
        let peers: Vec<_> = members.iter().map(|member| member.peers(device)).collect();
        let plan = |sharded: bool| {
            let segments = members.iter().zip(&peers).map(|(member, peers)| {
                let Some(own) = peers.iter().position(|peer| peer.index == device.index) else { return Vec::new() };
                let held = member
                    .snapshot
                    .segments
                    .iter()
                    .enumerate()
                    .filter(|(index, _)| !sharded || index % peers.len() == own);
                held.map(|(_, segment)| Arc::clone(segment)).collect()
            });
            let segments: Vec<Vec<_>> = segments.collect();
            let rows =
                segments.iter().map(|segments| segments.iter().map(|segment| segment.data.rows as u64).sum()).max();
            // A GPU in the host's memory reads the planes where they are.
            let copied = |segments| if device.info.kind == Kind::IntegratedGpu { &[][..] } else { segments };
            let demands = members
                .iter()
                .zip(&segments)
                .flat_map(|(member, segments)| member.demands(copied(&segments[..])))
                .collect();
            Self { demands, scratch: device.scratch_bytes(rows.unwrap_or(0)), segments }
        };
        let whole = plan(false);
        let needed = whole.scratch + whole.demands.iter().map(Demand::wanted_bytes).sum::<u64>();
        // Where full replicas do not fit, equal devices take different segments instead.
        if peers.iter().any(|peers| peers.len() > 1 && peers.iter().any(|peer| peer.budget() < needed)) {
            plan(true)
        } else {
            whole
        }
    }
}

fn place_all() {
    let _turn = PASS.lock();
    let tables = live_tables();
    tables.iter().for_each(|table| table.placement.pass_requested.store(false, Ordering::Relaxed));
    let members: Vec<_> = tables.iter().map(|table| Member::of(table)).collect();
    let devices = device::discovered().into_iter().flat_map(|found| &found.devices);
    let wanted = |device: &Device| members.iter().any(|member| member.wishes.devices.contains(&device.index));
    let devices: Vec<_> = devices.filter(|device| wanted(device) || device.is_started()).collect();
    devices.iter().for_each(|device| device.start());
    // A device that fails its self-test is given up here, before any plan counts on it.
    devices.iter().for_each(|device| block_on(device.wait_until_started()));

    let (mut constrained, mut failure) = (false, None);
    for device in devices {
        let plan = Holdings::new(device, &members);
        let bits = allot(&plan.demands, device.budget().saturating_sub(plan.scratch));
        constrained |= plan.demands.iter().zip(&bits).any(|(demand, &bits)| bits < demand.wanted_bits());
        failure = failure.or(place(device, &members, &plan, &bits).err());
    }
    for (table, member) in tables.iter().zip(members) {
        let mut state = table.placement.state.lock();
        (state.placed, state.constrained) = (member.wishes, constrained);
        state.failure = failure.as_ref().map(|error| (Instant::now(), error.to_string()));
    }
}

fn place(device: &'static Device, members: &[Member], plan: &Holdings, mut bits: &[u32]) -> Result<(), DeviceError> {
    let grants: Vec<_> =
        members.iter().map(|member| bits.split_off(..member.snapshot.columns.len()).unwrap_or_default()).collect();
    let evict = |keep: &dyn Fn(usize, &StoredSegment, &device::Replica) -> bool| {
        for (index, member) in members.iter().enumerate() {
            for segment in &member.snapshot.segments {
                segment
                    .replicas
                    .write()
                    .retain(|replica| replica.device.index != device.index || keep(index, segment, replica));
            }
        }
    };
    let held: HashSet<_> = plan.segments.iter().flatten().map(|segment| segment.id).collect();
    evict(&|index, segment, replica| held.contains(&segment.id) && replica.has_bits(&segment.data, grants[index]));
    if device.health.lost().is_some() {
        device.drop_scratch();
        return Ok(());
    }

    let fill = || {
        block_on(device.resize_scratch(plan.scratch))?;
        for (segments, bits) in plan.segments.iter().zip(&grants) {
            let missing: Vec<_> = segments.iter().filter(|segment| segment.replica(device).is_none()).collect();
            let data: Vec<_> = missing.iter().map(|segment| Arc::clone(&segment.data)).collect();
            device::replicate(device, &data, bits, |index, replica| {
                missing[index].replicas.write().push(Arc::new(replica))
            })?;
        }
        if device.memory.used_bytes() > device.budget() { Err(DeviceError::OverBudget) } else { Ok(()) }
    };
    let mut result = fill();
    // First launches in flight get time to let go of evicted replicas. Then the slabs, which keep
    // the room of replicas that are gone, are all packed anew.
    for attempt in 0..DRAIN_ATTEMPTS {
        let Err(DeviceError::OverBudget) = result else { break };
        let retired: Vec<_> = RETIRED.lock().iter().filter_map(Weak::upgrade).collect();
        retired.iter().for_each(|segment| segment.replicas.write().clear());
        if attempt == 2 {
            evict(&|_, _, _| false);
        }
        std::thread::sleep(Duration::from_millis(1 << attempt));
        result = fill();
    }
    result
}
