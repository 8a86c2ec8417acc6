//! The narrow seam to the driver: allocate, upload, build, launch and read.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;
use opencl3::command_queue::{CommandQueue, enqueue_fill_buffer, enqueue_write_buffer};
use opencl3::context::Context;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::memory::{
    CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_ONLY, CL_MEM_READ_WRITE, CL_MEM_USE_HOST_PTR, ClMem,
};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};
use parking_lot::Mutex;

use super::{DeviceError, Result};
use crate::column::Storage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Allocate,
    Upload,
    Build,
    Launch,
    Read,
}

fn call<T, E: Into<ClError>>(kind: Call, body: impl FnOnce() -> std::result::Result<T, E>) -> Result<T> {
    #[cfg(test)]
    super::faults::inject(kind)?;
    body().map_err(|error| DeviceError::Fault(format!("{kind:?} failed: {}", error.into())))
}

pub(super) struct Buffer {
    memory: opencl3::memory::Buffer<u32>,
    pub words: usize,
    /// The host memory that the buffer lies in. It is dropped after the buffer is released.
    _shared: Option<Arc<Storage>>,
}

pub(super) struct Program(opencl3::program::Program);

impl Program {
    pub fn binary(&self) -> Option<Vec<u8>> {
        self.0.get_binaries().ok()?.pop().filter(|binary| !binary.is_empty())
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        call(Call::Build, || opencl3::kernel::Kernel::create(&self.0, name)).map(|kernel| Kernel(Mutex::new(kernel)))
    }
}

/// Arguments are part of a kernel's state, so setting them and launching happen under one lock.
pub(super) struct Kernel(Mutex<opencl3::kernel::Kernel>);

#[derive(Clone, Copy)]
pub(super) enum Argument<'a> {
    Buffer(&'a Buffer),
    Word(u32),
    Wide(u64),
    LocalBytes(usize),
}

pub(super) struct Driver(Context);

impl Driver {
    pub fn new(device: &opencl3::device::Device) -> Result<Self> {
        call(Call::Allocate, || Context::from_device(device)).map(Self)
    }

    pub fn queue(&self) -> Result<Queue> {
        let queue = call(Call::Allocate, || CommandQueue::create_default(&self.0, 0))?;
        Ok(Queue { queue, uploading: Vec::new() })
    }

    fn create(&self, flags: u64, words: usize) -> Result<Buffer> {
        // SAFETY: no host pointer is passed. Empty buffers are refused, hence the one word.
        let memory = call(Call::Allocate, || unsafe {
            opencl3::memory::Buffer::create(&self.0, flags, words.max(1), null_mut())
        })?;
        Ok(Buffer { memory, words, _shared: None })
    }

    pub fn allocate(&self, words: usize) -> Result<Buffer> {
        self.create(CL_MEM_READ_WRITE, words)
    }

    /// A buffer that lies in `storage` itself, for kernels to read.
    pub fn share(&self, storage: &Arc<Storage>) -> Result<Buffer> {
        let words: &[u32] = bytemuck::cast_slice(storage.lines());
        if words.is_empty() {
            return self.allocate(0);
        }
        // SAFETY: the buffer keeps the memory alive, and being read-only it is never written through.
        let memory = call(Call::Allocate, || unsafe {
            opencl3::memory::Buffer::create(
                &self.0,
                CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR,
                words.len(),
                words.as_ptr().cast_mut().cast(),
            )
        })?;
        Ok(Buffer { memory, words: words.len(), _shared: Some(Arc::clone(storage)) })
    }

    pub fn allocate_pinned(&self, words: usize) -> Result<Pinned> {
        let (buffer, queue) = (self.create(CL_MEM_ALLOC_HOST_PTR, words)?, self.queue()?);
        let mut address = null_mut();
        // SAFETY: the region is the whole buffer, and the call blocks until it is mapped.
        call(Call::Allocate, || unsafe {
            queue.queue.enqueue_map_buffer(
                &buffer.memory,
                CL_BLOCKING,
                CL_MAP_READ | CL_MAP_WRITE,
                0,
                words * 4,
                &mut address,
                &[],
            )
        })?;
        // SAFETY: the mapping is `words` words long. This initialises it for the slices made later.
        unsafe { address.cast::<u32>().write_bytes(0, words) };
        Ok(Pinned { buffer, queue, address })
    }

    pub fn build(&self, source: &str, options: &str) -> Result<Program> {
        let mut program = call(Call::Build, || opencl3::program::Program::create_from_source(&self.0, source))?;
        match call(Call::Build, || program.build(self.0.devices(), options)) {
            Ok(()) => Ok(Program(program)),
            Err(error) => Err(DeviceError::Fault(format!(
                "{error} {}",
                program.get_build_log(self.0.default_device()).unwrap_or_default()
            ))),
        }
    }

    pub fn load(&self, binary: &[u8], options: &str) -> Result<Program> {
        call(Call::Build, || opencl3::program::Program::create_and_build_from_binary(&self.0, &[binary], options))
            .map(Program)
    }
}

/// Host memory that a device writes at the full speed of its bus.
pub(super) struct Pinned {
    buffer: Buffer,
    queue: Queue,
    address: *mut c_void,
}

// SAFETY: the mapping is plain memory that this value owns, reached only through `&self` and `&mut self`.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn words(&self) -> &[u32] {
        // SAFETY: mapped, aligned and initialised for this length until `drop`.
        unsafe { std::slice::from_raw_parts(self.address.cast(), self.buffer.words) }
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        // SAFETY: as in `words`, and `&mut self` makes the slice unique.
        unsafe { std::slice::from_raw_parts_mut(self.address.cast(), self.buffer.words) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `address` is this buffer's mapping, and no slice of it outlives `self`.
        let _ = unsafe { self.queue.queue.enqueue_unmap_mem_object(self.buffer.memory.get(), self.address, &[]) };
    }
}

/// An in-order command queue.
pub(super) struct Queue {
    queue: CommandQueue,
    /// What uploads that did not block may still be reading.
    uploading: Vec<ScalarBuffer<u32>>,
}

impl Queue {
    /// # Safety
    /// Unless `blocking`, `words` must stay alive and unchanged until the queue has been drained.
    unsafe fn enqueue_write(&self, buffer: &Buffer, at: usize, words: &[u32], blocking: u32) -> Result<()> {
        if words.is_empty() {
            return Ok(());
        }
        // SAFETY: the driver checks the region against the buffer; the caller keeps `words` alive.
        let event = call(Call::Upload, || unsafe {
            enqueue_write_buffer(
                self.queue.get(),
                buffer.memory.get(),
                blocking,
                at * 4,
                size_of_val(words),
                words.as_ptr().cast(),
                0,
                null(),
            )
        });
        event.map(|event| drop(Event::new(event)))
    }

    pub fn write(&self, buffer: &Buffer, at: usize, words: &[u32]) -> Result<()> {
        // SAFETY: the call blocks.
        unsafe { self.enqueue_write(buffer, at, words, CL_BLOCKING) }
    }

    pub fn write_later(&mut self, buffer: &Buffer, at: usize, words: ScalarBuffer<u32>) -> Result<()> {
        // SAFETY: the words are immutable and stay in place, and only `finish` drops this hold on them.
        let result = unsafe { self.enqueue_write(buffer, at, &words, CL_NON_BLOCKING) };
        self.uploading.push(words);
        result
    }

    pub fn zero(&self, buffer: &Buffer, at: usize, words: usize) -> Result<()> {
        // SAFETY: the driver copies the pattern during the call, and checks the region.
        let event = call(Call::Upload, || unsafe {
            enqueue_fill_buffer(
                self.queue.get(),
                buffer.memory.get(),
                [0u32].as_ptr().cast(),
                4,
                at * 4,
                words * 4,
                0,
                null(),
            )
        });
        event.map(|event| drop(Event::new(event)))
    }

    /// # Safety
    /// The arguments must match the kernel's parameters, and keep it inside its buffers.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        arguments: &[Argument],
        groups: usize,
        group_size: usize,
    ) -> Result<()> {
        let kernel = kernel.0.lock();
        // SAFETY: the caller vouches for the arguments, and the sizes outlive the call.
        let event = call(Call::Launch, || unsafe {
            for (index, argument) in (0..).zip(arguments) {
                match argument {
                    Argument::Buffer(buffer) => kernel.set_arg(index, &buffer.memory.get()),
                    Argument::Word(word) => kernel.set_arg(index, word),
                    Argument::Wide(wide) => kernel.set_arg(index, wide),
                    Argument::LocalBytes(bytes) => kernel.set_arg_local_buffer(index, *bytes),
                }?;
            }
            self.queue.enqueue_nd_range_kernel(kernel.get(), 1, null(), &(groups * group_size), &group_size, &[])
        });
        event.map(drop)
    }

    pub fn read(&self, buffer: &Buffer, at: usize, words: &mut [u32]) -> Result<()> {
        if words.is_empty() {
            return Ok(());
        }
        // SAFETY: the call blocks, and the driver checks the region against the buffer.
        call(Call::Read, || unsafe { self.queue.enqueue_read_buffer(&buffer.memory, CL_BLOCKING, at * 4, words, &[]) })
            .map(drop)
    }

    pub fn finish(&mut self) -> Result<()> {
        let finished = call(Call::Read, || self.queue.finish());
        if finished.is_ok() {
            self.uploading.clear();
        }
        finished
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.finish().is_err() {
            // The driver may still read them.
            std::mem::forget(std::mem::take(&mut self.uploading));
        }
    }
}
