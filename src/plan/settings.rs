//! The `bwd.*` settings.

use std::any::Any;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::{Result, config_datafusion_err, config_err};

use crate::device;
use crate::table::Options;

/// The `bwd.*` settings of a session, or of a table that is used without one.
///
/// ```
/// use datafusion::prelude::SessionConfig;
/// use datafusion_bwd::Settings;
///
/// let config = SessionConfig::new().with_option_extension(Settings::default().with_devices("all"));
/// ```
#[derive(Clone, Debug)]
pub struct Settings {
    pub(super) devices: String,
    min_device_rows: usize,
    require_device: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { devices: "auto".into(), min_device_rows: 1 << 20, require_device: false }
    }
}

impl Settings {
    /// `bwd.devices`: `auto` (the GPUs), `all` (CPU OpenCL devices too), `none`, or part of a name.
    pub fn with_devices(self, devices: impl Into<String>) -> Self {
        Self { devices: devices.into(), ..self }
    }

    /// `bwd.min_device_rows`: smaller scans stay on the CPU.
    pub fn with_min_device_rows(self, min_device_rows: usize) -> Self {
        Self { min_device_rows, ..self }
    }

    /// `bwd.require_device`: fails a query whose filter would not run on a device.
    pub fn with_require_device(self, require_device: bool) -> Self {
        Self { require_device, ..self }
    }

    /// `bwd.device_memory`: caps the bytes on each device, for the whole process. `None` is the default.
    pub fn set_device_memory(bytes: Option<u64>) {
        device::set_cap(bytes);
    }

    /// A session's settings, or `self` where it has none.
    pub(super) fn in_session<'a>(&'a self, config: &'a ConfigOptions) -> &'a Self {
        config.extensions.get().unwrap_or(self)
    }

    pub(super) fn options(&self, threads: usize) -> Options {
        Options {
            devices: self.devices.clone(),
            min_device_rows: self.min_device_rows,
            require_device: self.require_device,
            threads,
        }
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "bwd";
}

impl ExtensionOptions for Settings {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid = |expected: &str| config_datafusion_err!("bwd.{key} must be {expected}, not '{value}'");
        let text = value.trim().to_lowercase();
        match key {
            "devices" if text.is_empty() => return Err(invalid("'auto', 'all', 'none' or part of a device's name")),
            "devices" => self.devices = value.into(),
            "min_device_rows" => self.min_device_rows = text.parse().map_err(|_| invalid("a number of rows"))?,
            "require_device" => self.require_device = text.parse().map_err(|_| invalid("true or false"))?,
            "device_memory" if text == "auto" => Self::set_device_memory(None),
            "device_memory" => Self::set_device_memory(Some(
                parse_size(&text).ok_or_else(|| invalid("'auto' or a size such as '512M' or '2G'"))?,
            )),
            _ => {
                return config_err!(
                    "there is no setting bwd.{key}; there are bwd.devices, bwd.device_memory, bwd.min_device_rows and bwd.require_device"
                );
            }
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entries = [
            (
                "devices",
                self.devices.clone(),
                "The OpenCL devices to use: 'auto' (the GPUs), 'all', 'none', or part of a name",
            ),
            (
                "device_memory",
                device::cap().map_or("auto".into(), |bytes| bytes.to_string()),
                "The most memory to use on each device, for the whole process",
            ),
            ("min_device_rows", self.min_device_rows.to_string(), "Smaller scans stay on the CPU"),
            ("require_device", self.require_device.to_string(), "Fail a query whose filter would not run on a device"),
        ];
        entries
            .into_iter()
            .map(|(key, value, description)| ConfigEntry { key: format!("bwd.{key}"), value: Some(value), description })
            .collect()
    }
}

/// Bytes, with an optional unit in powers of 1,024.
fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| matches!(unit.strip_prefix(prefix), Some("" | "b" | "ib")))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (0.0..1e18).contains(&bytes).then_some(bytes as u64)
}
