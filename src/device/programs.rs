//! Builds kernels, in the shape that suits each device.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::discovery::Info;
use super::driver::{Argument, Driver, Kernel, Program};
use super::program_cache::Entry;
use super::runtime::Runtime;
use super::upload::LOCAL_CLASS_WORDS;
use super::{AggregateKernel, Device, DeviceError, Kind, Result, on_thread};
use crate::column::SEGMENT_ROWS;
use crate::cpu::MANY_TIES;
use crate::program::MAX_NESTING;

const ARITHMETIC: &str = include_str!("../../cl/arithmetic.cl");
const KEYS: &str = include_str!("../../cl/keys.cl");

pub(super) const BUILD_LIMIT: Duration = Duration::from_secs(300);
/// Built aggregate kernels kept in memory. The disk keeps more.
const MAX_KERNELS: usize = 256;
/// Builds that nobody waits for, running at a time.
const MAX_BACKGROUND_BUILDS: usize = 4;
/// Rows that a work item of `approximate` takes.
const ITEM_ROWS: usize = 128;

/// Larger groups wait longer at each barrier, and fewer of them fit a compute unit's registers.
pub(super) const MAX_GROUP_SIZE: usize = 128;
/// A few tiles for each work group spread its start-up cost, and still even out the load.
const GROUPS_PER_GPU_UNIT: usize = 128;
const GROUPS_PER_CORE: usize = 4;

/// All that is tuned for a device.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub group_size: usize,
    /// The most work groups in a launch; each takes a run of tiles.
    pub groups: usize,
    unroll_rows: bool,
}

impl Shape {
    pub fn of(info: &Info) -> Self {
        let on_gpu = info.kind != Kind::Cpu;
        Self {
            group_size: 1 << info.max_group.clamp(16, MAX_GROUP_SIZE).ilog2(),
            groups: info.units as usize * if on_gpu { GROUPS_PER_GPU_UNIT } else { GROUPS_PER_CORE },
            unroll_rows: on_gpu,
        }
    }

    pub fn tile_rows(&self) -> usize {
        self.group_size * ITEM_ROWS
    }

    fn definitions(&self) -> String {
        let each_row = if self.unroll_rows { "UNROLL" } else { "_Pragma(\"unroll 1\")" };
        // Binding opens up to four more groups than a predicate has: for NULLs, and for a set's ranges.
        let numbers = [
            ("GROUP", self.group_size),
            ("MAX_DEPTH", MAX_NESTING + 4),
            ("ROW_BITS", SEGMENT_ROWS.ilog2() as usize),
            ("ITEM_ROWS", ITEM_ROWS),
            ("LOCAL_CLASS_WORDS", LOCAL_CLASS_WORDS),
            ("MANY_TIES", MANY_TIES as usize),
        ];
        numbers.map(|(name, number)| format!("#define {name} {number}\n")).concat()
            + &format!("#define EACH_ROW {each_row}\n")
    }
}

/// Loads a program from the disk cache, or builds and caches it.
fn build(info: &Info, driver: &Driver, parts: &[&str]) -> Result<Program> {
    let options = "-cl-std=CL1.2 -w";
    let source = [&Shape::of(info).definitions(), include_str!("../../cl/common.cl")]
        .iter()
        .chain(parts)
        .copied()
        .collect::<String>();
    let entry = Entry::new(&[&info.platform, &info.name, &info.driver, options, &source]);
    if let Some(program) = entry.as_ref().and_then(Entry::read).and_then(|binary| driver.load(&binary, options).ok()) {
        return Ok(program);
    }
    let program = driver.build(&source, options)?;
    if let (Some(entry), Some(binary)) = (entry, program.binary()) {
        entry.write(&binary);
    }
    Ok(program)
}

/// Launches a kernel on no spans, since some drivers finish building at the first launch.
/// It takes three buffers, then `others`, which are all zero.
fn warm_up(info: &Info, driver: &Driver, kernel: Kernel, others: &[Argument]) -> Result<Kernel> {
    const WORDS: usize = 64;
    let (buffer, mut queue) = (driver.allocate(WORDS)?, driver.queue()?);
    queue.zero(&buffer, 0, WORDS)?;
    // SAFETY: with no spans and no groups, a kernel reads one zeroed span and writes nothing.
    unsafe {
        queue.launch(&kernel, &[&[Argument::Buffer(&buffer); 3], others].concat(), 1, Shape::of(info).group_size)
    }?;
    queue.finish().map(|()| kernel)
}

type Building = Shared<BoxFuture<'static, Option<Result<Arc<Kernel>>>>>;

pub(super) struct Kernels {
    pub self_test: Kernel,
    pub gather: Kernel,
    pub mark: Kernel,
    /// For predicates of ranges alone.
    pub approximate: Kernel,
    pub approximate_values: Kernel,
    /// By their definitions.
    aggregates: Mutex<HashMap<Arc<str>, Building>>,
    building: AtomicUsize,
}

impl Kernels {
    pub fn build(info: &Info, driver: &Driver) -> Result<Self> {
        const APPROXIMATE: &str = include_str!("../../cl/approximate.cl");
        let ranges = build(
            info,
            driver,
            &[
                APPROXIMATE,
                include_str!("../../cl/gather.cl"),
                include_str!("../../cl/mark.cl"),
                include_str!("../../cl/self_test.cl"),
            ],
        )?;
        let floats = if info.floats { "#define FLOATS\n" } else { "" };
        let values = build(
            info,
            driver,
            &["#define VALUE_TESTS\n", floats, ARITHMETIC, KEYS, include_str!("../../cl/values.cl"), APPROXIMATE],
        )?;
        let ready = |program: &Program, name, words| {
            warm_up(info, driver, program.kernel(name)?, &vec![Argument::Word(0); words])
        };
        Ok(Self {
            self_test: ranges.kernel("self_test")?,
            gather: ready(&ranges, "gather", 7)?,
            mark: ready(&ranges, "mark", 4)?,
            approximate: ready(&ranges, "approximate", 11)?,
            approximate_values: ready(&values, "approximate", 11)?,
            aggregates: Mutex::default(),
            building: AtomicUsize::new(0),
        })
    }

    pub fn are_building(&self) -> bool {
        self.building.load(Ordering::Relaxed) > 0
    }
}

impl Device {
    /// The built kernel. Unless `wait`, one that is not ready is declined while its build goes on.
    pub(super) async fn aggregate_kernel(
        &'static self,
        runtime: &'static Runtime,
        kernel: &AggregateKernel,
        wait: bool,
    ) -> Result<Arc<Kernel>> {
        let not_ready = || Err(DeviceError::Declined("the aggregate kernel is still being built".into()));
        let building = {
            let mut known = runtime.kernels.aggregates.lock();
            match known.get(&kernel.definitions) {
                Some(building) => building.clone(),
                None if !wait && runtime.kernels.building.load(Ordering::Relaxed) >= MAX_BACKGROUND_BUILDS => {
                    return not_ready();
                }
                None => {
                    if known.len() >= MAX_KERNELS {
                        known.clear();
                    }
                    known.entry(Arc::clone(&kernel.definitions)).or_insert(self.start_build(runtime, kernel)).clone()
                }
            }
        };
        let built = self.unless_lost(building);
        let built = if wait { built.await } else { built.now_or_never().unwrap_or_else(not_ready) };
        if let Err(DeviceError::Fault(_)) = built {
            runtime.kernels.aggregates.lock().remove(&kernel.definitions);
        }
        built
    }

    fn start_build(&'static self, runtime: &'static Runtime, kernel: &AggregateKernel) -> Building {
        const SOURCES: [&str; 4] =
            [KEYS, ARITHMETIC, include_str!("../../cl/totals.cl"), include_str!("../../cl/aggregate.cl")];
        let (definitions, constants) = (Arc::clone(&kernel.definitions), kernel.constants.len());
        runtime.kernels.building.fetch_add(1, Ordering::Relaxed);
        let build = move || {
            let built = self.watched(BUILD_LIMIT, || {
                let program = build(&self.info, &runtime.driver, &[&[&*definitions], &SOURCES[..]].concat())?;
                let arguments =
                    [vec![Argument::LocalBytes(8)], vec![Argument::Word(0); 7], vec![Argument::Wide(0); constants]];
                warm_up(&self.info, &runtime.driver, program.kernel("aggregate")?, &arguments.concat()).map(Arc::new)
            });
            runtime.kernels.building.fetch_sub(1, Ordering::Relaxed);
            built
        };
        on_thread("bwd-build", build).boxed().shared()
    }

    /// Waits for the builds that have been started.
    pub async fn finish_builds(&'static self) {
        let Some(runtime) = self.started() else { return };
        let builds: Vec<_> = runtime.kernels.aggregates.lock().values().cloned().collect();
        for building in builds {
            // A failed build has been logged and counted.
            let _ = self.unless_lost(building).await;
        }
    }
}
