//! A device's memory budget, and pooled host buffers for what it sends back.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::buffer::ScalarBuffer;
use parking_lot::Mutex;

use super::driver::{Buffer, Driver, Pinned};
use super::{Device, DeviceError, Kind, Result};
use crate::column::Storage;

/// The value of `bwd.device_memory`, or `u64::MAX` for the default.
static CAP: AtomicU64 = AtomicU64::new(u64::MAX);

/// Past this, results go to ordinary memory, so slow readers cannot pin much or hold others up.
const MAX_PINNED_BYTES: u64 = 1 << 30;
const MIN_PINNED_WORDS: usize = 1 << 16;

pub(crate) fn cap() -> Option<u64> {
    Some(CAP.load(Ordering::Relaxed)).filter(|&cap| cap != u64::MAX)
}

pub(crate) fn set_cap(bytes: Option<u64>) {
    CAP.store(bytes.unwrap_or(u64::MAX), Ordering::Relaxed);
}

#[derive(Default)]
pub(crate) struct Ledger {
    used: AtomicU64,
    pinned: AtomicU64,
    idle_pinned: Mutex<Vec<Pinned>>,
}

impl Ledger {
    pub fn used_bytes(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub(super) fn release_pinned(&self) {
        for buffer in std::mem::take(&mut *self.idle_pinned.lock()) {
            self.pinned.fetch_sub(size_of_val(buffer.words()) as u64, Ordering::Relaxed);
        }
    }
}

fn charge(account: &AtomicU64, bytes: u64, limit: u64) -> bool {
    account
        .try_update(Ordering::Relaxed, Ordering::Relaxed, |used| Some(used + bytes).filter(|&used| used <= limit))
        .is_ok()
}

/// Device memory that counts against the budget.
pub(super) struct Allocation {
    pub buffer: Buffer,
    charged: u64,
    device: &'static Device,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.memory.used.fetch_sub(self.charged, Ordering::Relaxed);
    }
}

impl Device {
    /// The most that replicas and scratch buffers may take together.
    pub fn budget(&self) -> u64 {
        let default = if self.info.kind == Kind::Gpu { self.info.memory / 4 * 3 } else { self.info.memory / 2 };
        cap().unwrap_or(default).min(self.info.memory)
    }

    pub(super) fn allocate(&'static self, driver: &Driver, words: usize) -> Result<Allocation> {
        let bytes = words as u64 * 4;
        if !charge(&self.memory.used, bytes, self.budget()) {
            return Err(DeviceError::OverBudget);
        }
        let buffer = driver.allocate(words).inspect_err(|_| {
            self.memory.used.fetch_sub(bytes, Ordering::Relaxed);
        })?;
        Ok(Allocation { buffer, charged: bytes, device: self })
    }

    /// Host memory as the device's own, which costs it nothing.
    pub(super) fn share(&'static self, driver: &Driver, storage: &Arc<Storage>) -> Result<Allocation> {
        Ok(Allocation { buffer: driver.share(storage)?, charged: 0, device: self })
    }

    pub(super) fn host_buffer(&'static self, driver: &Driver, words: usize) -> HostBuffer {
        let size = words.next_power_of_two().max(MIN_PINNED_WORDS);
        let reuse = || {
            let mut idle = self.memory.idle_pinned.lock();
            let fitting = idle.iter().enumerate().filter(|(_, buffer)| buffer.words().len() >= size);
            let index = fitting.min_by_key(|(_, buffer)| buffer.words().len())?.0;
            Some(idle.swap_remove(index))
        };
        let pin = || {
            charge(&self.memory.pinned, size as u64 * 4, MAX_PINNED_BYTES).then_some(())?;
            let refund = |_: &DeviceError| _ = self.memory.pinned.fetch_sub(size as u64 * 4, Ordering::Relaxed);
            driver.allocate_pinned(size).inspect_err(refund).ok()
        };
        let pinned = (self.info.kind == Kind::Gpu && words > 0).then(|| reuse().or_else(pin)).flatten();
        let plain = vec![0; if pinned.is_some() { 0 } else { words }];
        HostBuffer { pinned, plain, words, device: self }
    }
}

/// Words read from a device: in pinned memory from a pool, or else in a vector.
pub(super) struct HostBuffer {
    pinned: Option<Pinned>,
    plain: Vec<u32>,
    words: usize,
    device: &'static Device,
}

impl HostBuffer {
    /// The same memory, which returns to its pool with the last clone.
    pub fn shared(self) -> ScalarBuffer<u32> {
        datafusion::arrow::buffer::Buffer::from(bytes::Bytes::from_owner(self)).into()
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl Deref for HostBuffer {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        self.pinned.as_ref().map_or(&self.plain, |pinned| &pinned.words()[..self.words])
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u32] {
        self.pinned.as_mut().map_or(&mut self.plain, |pinned| &mut pinned.words_mut()[..self.words])
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(pinned) = self.pinned.take() {
            self.device.memory.idle_pinned.lock().push(pinned);
        }
    }
}
