//! An application's own use of the GPU, beside pinlane's.

use std::time::Duration;

use pinlane::{Stream, Tensor};
use sim_harness::cuda::{self, Context, Host};

/// A side stream and some device memory, as a framework would have them.
pub struct User {
    device: i32,
    pub context: Context,
    pub stream: cuda::Stream,
    pub memory: u64,
}

impl User {
    /// Makes the device's primary context current.
    pub fn start(device: u32, bytes: usize) -> cuda::Result<Self> {
        let device = device as i32;
        Ok(Self {
            device,
            context: cuda::start(device)?,
            stream: cuda::side_stream()?,
            memory: cuda::alloc(bytes.max(1))?,
        })
    }

    pub fn new(device: u32, bytes: usize) -> Self {
        Self::start(device, bytes).unwrap()
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the tests keep a `User` for longer than what they give its stream to.
        unsafe { Stream::from_raw(self.stream.0 as _) }
    }

    /// Queues a copy of a pinned or device tensor, and keeps no reference to it.
    pub fn copy_late(&self, tensor: &Tensor, offset: usize) {
        self.copy_late_on(self.stream, tensor, offset);
    }

    pub fn copy_late_on(&self, stream: cuda::Stream, tensor: &Tensor, offset: usize) {
        // The simulator is always late. A real device has to be held up.
        if !cuda::is_simulated() {
            cuda::launch(stream, || std::thread::sleep(Duration::from_millis(20))).unwrap();
        }
        let (target, len) = (self.memory + offset as u64, tensor.layout().byte_len());
        if tensor.device().is_cpu() {
            // SAFETY: that the memory outlasts the copy is the promise under test.
            unsafe { Host::from_raw(tensor.as_ptr(), len) }
                .upload(target, stream)
                .unwrap();
        } else {
            cuda::copy_on_device(target, tensor.as_ptr() as u64, len, stream).unwrap();
        }
    }

    pub fn read_own(&self, offset: usize, len: usize) -> Vec<u8> {
        cuda::read(self.memory + offset as u64, len, self.stream).unwrap()
    }

    /// Reads a device tensor on this stream, without pinlane's help.
    pub fn read(&self, tensor: &Tensor) -> pinlane::Result<Vec<u8>> {
        Ok(match tensor.layout().byte_len() {
            0 => Vec::new(),
            len => cuda::read(tensor.as_ptr() as u64, len, self.stream).unwrap(),
        })
    }
}

impl Drop for User {
    /// Some tests make these calls fail. The simulator's report shows what is then left.
    fn drop(&mut self) {
        _ = cuda::set_current(self.context);
        if cuda::synchronize(self.stream)
            .and(cuda::synchronize(cuda::Stream::LEGACY))
            .is_ok()
        {
            _ = cuda::free(self.memory);
        }
        _ = cuda::destroy_stream(self.stream);
        _ = cuda::set_current(Context(0));
        _ = cuda::release(self.device);
    }
}
