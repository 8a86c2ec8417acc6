//! Runs `plain_kernel.cl`, timed as our own kernel is: from the launch until the count is on the host.

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE};
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

const GROUP_SIZE: usize = 256;

pub struct PlainColumn {
    queue: CommandQueue,
    kernel: Kernel,
    values: Buffer<i32>,
    counts: Buffer<u32>,
    rows: usize,
    groups: usize,
}

impl PlainColumn {
    pub fn new<'a>(device_name: &str, parts: impl Iterator<Item = &'a [i32]> + Clone) -> Self {
        let mut devices = get_all_devices(CL_DEVICE_TYPE_ALL).unwrap().into_iter().map(Device::new);
        let device = devices.find(|device| device.name().unwrap().trim() == device_name).unwrap();
        let context = Context::from_device(&device).unwrap();
        let program = Program::create_and_build_from_source(&context, include_str!("plain_kernel.cl"), "").unwrap();
        let queue = CommandQueue::create_default(&context, 0).unwrap();
        let (rows, groups) = (parts.clone().map(<[i32]>::len).sum(), device.max_compute_units().unwrap() as usize * 16);
        // SAFETY: no host pointers are passed, and the writes block.
        let (values, counts) = unsafe {
            let mut values = Buffer::create(&context, CL_MEM_READ_WRITE, rows, std::ptr::null_mut()).unwrap();
            parts.fold(0, |at, part| {
                queue
                    .enqueue_write_buffer(&mut values, CL_BLOCKING, at, part, &[])
                    .map(|_| at + size_of_val(part))
                    .unwrap()
            });
            (values, Buffer::create(&context, CL_MEM_READ_WRITE, groups, std::ptr::null_mut()).unwrap())
        };
        Self { kernel: Kernel::create(&program, "count_plain").unwrap(), queue, values, counts, rows, groups }
    }

    pub fn count(&self, low: i32, high: i32) -> i64 {
        let mut counts = vec![0; self.groups];
        // SAFETY: the arguments match the kernel's, it stays within both buffers, and the read blocks.
        unsafe {
            let mut launch = ExecuteKernel::new(&self.kernel);
            launch
                .set_arg(&self.values)
                .set_arg(&(self.rows as u64 / 4))
                .set_arg(&low)
                .set_arg(&(high - low))
                .set_arg(&self.counts);
            launch
                .set_global_work_size(self.groups * GROUP_SIZE)
                .set_local_work_size(GROUP_SIZE)
                .enqueue_nd_range(&self.queue)
                .unwrap();
            self.queue.enqueue_read_buffer(&self.counts, CL_BLOCKING, 0, &mut counts, &[]).unwrap();
        }
        counts.into_iter().map(i64::from).sum()
    }
}
