//! Finds the devices of all platforms, once in a process.

use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_FP_DENORM};
use opencl3::error_codes::ClError;
use opencl3::platform::{Platform, get_platforms};

use super::{Device, on_thread};

/// What opencl3 reports where the OpenCL library cannot be loaded.
const NO_LIBRARY: i32 = -2000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Gpu,
    /// A GPU that works in the host's memory.
    IntegratedGpu,
    Cpu,
}

pub(crate) struct Info {
    pub(super) id: opencl3::device::Device,
    pub name: String,
    pub platform: String,
    pub driver: String,
    pub kind: Kind,
    pub memory: u64,
    pub(super) max_buffer: u64,
    pub(super) local_memory: u64,
    pub(super) units: u32,
    pub(super) max_group: usize,
    /// Doubles, and singles that keep their subnormals, so that results equal the host's.
    pub(super) floats: bool,
    pub(super) wide_atomics: bool,
    /// Whether its compiler takes NVIDIA's assembly, and that has an atomic sum of doubles.
    pub(super) ptx_float_sums: bool,
    /// A rough guess in billions of rows a second, to share work by.
    pub speed: f64,
}

pub(crate) struct Found {
    pub devices: Vec<Device>,
    /// Where there is no GPU: the likely cause, and what to do.
    pub advice: Option<String>,
}

const SEARCH_LIMIT: Duration = Duration::from_secs(10);

static FOUND: OnceLock<Found> = OnceLock::new();

/// The devices, if something has looked for them already.
pub(crate) fn discovered() -> Option<&'static Found> {
    FOUND.get()
}

/// Makes a caller that gives up wait for the search. A process that exits while a driver is being loaded crashes, and
/// an exit handler comes too late, since the driver's destructors are registered after it and so run before it.
struct SearchGuard(mpsc::Receiver<()>);

impl Drop for SearchGuard {
    fn drop(&mut self) {
        _ = self.0.recv_timeout(SEARCH_LIMIT);
    }
}

pub(crate) async fn discover() -> &'static Found {
    if FOUND.get().is_none() {
        let (searching, ended) = mpsc::channel();
        let _guard = SearchGuard(ended);
        on_thread("bwd-discovery", move || {
            FOUND.get_or_init(search);
            drop(searching);
        })
        .await;
    }
    FOUND.get_or_init(|| Found { devices: Vec::new(), advice: Some("looking for OpenCL devices failed".into()) })
}

/// The devices that a value of `bwd.devices` asks for, or why there are none.
pub(crate) async fn matching(choice: &str) -> Result<Vec<&'static Device>, String> {
    let choice = choice.trim().to_lowercase();
    if choice == "none" {
        return Err("bwd.devices is 'none'".into());
    }
    let found = discover().await;
    let devices: Vec<_> = found.devices.iter().filter(|device| device.matches(&choice)).collect();
    match &found.advice {
        _ if !devices.is_empty() => Ok(devices),
        Some(advice) if choice == "auto" || found.devices.is_empty() => Err(advice.clone()),
        _ => Err(format!("no device's name contains '{choice}' (bwd.devices)")),
    }
}

impl Device {
    fn matches(&self, choice: &str) -> bool {
        match choice {
            "auto" => self.info.kind != Kind::Cpu,
            "all" => true,
            part => [&self.info.name, &self.info.platform].iter().any(|name| name.to_lowercase().contains(part)),
        }
    }
}

fn search() -> Found {
    let platforms = get_platforms();
    let mut devices = Vec::new();
    for platform in platforms.iter().flatten() {
        for id in platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default() {
            match describe(platform, opencl3::device::Device::new(id)) {
                Ok(info) => devices.push(Device {
                    index: devices.len(),
                    info,
                    health: Default::default(),
                    memory: Default::default(),
                    pending_rows: Default::default(),
                    runtime: OnceLock::new(),
                }),
                Err(error) => log::warn!("an OpenCL device does not describe itself: {error}"),
            }
        }
    }
    let advice = devices
        .iter()
        .all(|device| device.info.kind == Kind::Cpu)
        .then(|| advise(platforms.err(), !devices.is_empty()));
    Found { devices, advice }
}

fn describe(platform: &Platform, id: opencl3::device::Device) -> Result<Info, ClError> {
    let kind = match id.dev_type()? & CL_DEVICE_TYPE_CPU {
        0 if id.host_unified_memory().unwrap_or(false) => Kind::IntegratedGpu,
        0 => Kind::Gpu,
        #[cfg(test)]
        _ if super::faults::poses_as_integrated() => Kind::IntegratedGpu,
        _ => Kind::Cpu,
    };
    let (units, extensions) = (id.max_compute_units()?.max(1), id.extensions()?);
    Ok(Info {
        id,
        name: id.name()?.trim().into(),
        platform: platform.name()?,
        driver: id.driver_version()?,
        kind,
        memory: id.global_mem_size()?,
        max_buffer: id.max_mem_alloc_size()?,
        local_memory: id.local_mem_size()?,
        units,
        max_group: id.max_work_group_size()?,
        floats: extensions.contains("cl_khr_fp64") && id.single_fp_config()? & CL_FP_DENORM != 0,
        wide_atomics: extensions.contains("cl_khr_int64_base_atomics"),
        ptx_float_sums: platform.name()? == "NVIDIA CUDA"
            && id.compute_capability_major_nv().is_ok_and(|major| major >= 6),
        speed: match kind {
            Kind::Gpu => f64::from(units) * 10.0,
            Kind::IntegratedGpu => 40.0,
            Kind::Cpu => f64::from(units) * 0.5,
        },
    })
}

fn advise(error: Option<ClError>, has_cpu_device: bool) -> String {
    let cause = if error.is_some_and(|error| error.0 == NO_LIBRARY) {
        "the OpenCL loader is not installed. Install it (ocl-icd-libopencl1 on Debian and Ubuntu) and the GPU's driver"
    } else if Path::new("/dev/nvidiactl").exists() {
        "an NVIDIA GPU is present, but its OpenCL driver is not registered, as is usual in a container. \
         Write libnvidia-opencl.so.1 into /etc/OpenCL/vendors/nvidia.icd"
    } else if Path::new("/dev/kfd").exists() || Path::new("/dev/dri").exists() {
        "a GPU seems present, but no OpenCL driver offers it. Install one (rocm-opencl, intel-opencl-icd or \
         mesa-opencl-icd), and check that this user is in the render group"
    } else {
        "no OpenCL driver offers one. Install the GPU's driver or, in a container, pass the GPU in"
    };
    let cpu = if has_cpu_device { ". SET bwd.devices = 'all' uses the CPU OpenCL device" } else { "" };
    format!("no GPU was found: {cause}{cpu}")
}
