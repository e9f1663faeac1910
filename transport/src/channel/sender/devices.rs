//! Tensors that a sender makes on a device: in a lent arena where IPC works, and otherwise in
//! memory of its own, from which a send downloads them.

use super::Sender;
use crate::arena::{Block, Budget, DevicePool, Made, TensorMut};
use crate::batch::Layout;
use crate::channel::lane::protocol::Class;
use crate::device::{Device, Gpu, Stream};
use crate::error::{ErrorKind, Result, bail, error};
use crate::wait::Wait;
use std::ffi::c_void;
use std::sync::Arc;

struct Opened {
    gpu: Arc<Gpu>,
    /// Why IPC is not used, once that is known.
    no_ipc: Option<String>,
    scratch: DevicePool,
}

/// The devices that this sender was asked to use. It is empty, and no driver is loaded, otherwise.
#[derive(Default)]
pub(super) struct Devices(Vec<Opened>);

impl Devices {
    fn open(&mut self, device: &Device) -> Result<usize> {
        if let Some(known) = self
            .0
            .iter()
            .position(|opened| opened.gpu.device() == *device)
        {
            return Ok(known);
        }
        let gpu = Gpu::open(device)?;
        self.0.push(Opened {
            no_ipc: gpu.ipc_support().err(),
            scratch: DevicePool::new(gpu.clone(), Arc::new(Budget::new("no limit", None)), None),
            gpu,
        });
        Ok(self.0.len() - 1)
    }

    /// The device of an arena that is being lent.
    pub(super) fn find(&self, class: Class) -> Result<&Arc<Gpu>> {
        let mut gpus = self.0.iter().map(|opened| &opened.gpu);
        gpus.find(|gpu| Class::Device(gpu.uuid()) == class)
            .ok_or_else(|| {
                error!(
                    Protocol,
                    "the receiver lent an arena on a device that was not asked for"
                )
            })
    }

    /// Why the tensors of a device are downloaded.
    pub(super) fn why_no_ipc(&self, gpu: &Gpu) -> &str {
        let opened = self.0.iter().find(|opened| opened.gpu.uuid() == gpu.uuid());
        let reason = opened.and_then(|opened| opened.no_ipc.as_deref());
        reason.unwrap_or("the tensor was reserved by another sender")
    }
}

impl Sender {
    /// Reserves a tensor on `device`, for work on `stream` to fill. A send waits for that stream.
    ///
    /// Where CUDA IPC is proven, the tensor lies in the receiver's memory and is never copied.
    /// Elsewhere the send downloads it, and the receiver uploads it again.
    pub fn reserve_on(
        &mut self,
        device: &Device,
        layout: Layout,
        stream: Stream,
        wait: impl Into<Wait>,
    ) -> Result<TensorMut> {
        if device.is_cpu() {
            return self.reserve(layout, wait);
        }
        self.origin.check()?;
        let index = self.devices.open(device)?;
        let block = match layout.byte_len() {
            0 => None,
            bytes => Some(self.allocate_on(index, bytes, wait.into())?),
        };
        let made = Made::OnDevice(self.devices.0[index].gpu.clone(), stream);
        Ok(TensorMut::new(layout, block, made))
    }

    fn allocate_on(&mut self, index: usize, bytes: usize, wait: Wait) -> Result<Block> {
        if self.devices.0[index].no_ipc.is_none() {
            let class = Class::Device(self.devices.0[index].gpu.uuid());
            match self.allocate(class, bytes, wait) {
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::Device) =>
                {
                    tracing::info!(%cause, "device tensors fall back to host transfer");
                    self.devices.0[index].no_ipc = Some(cause.to_string());
                }
                outcome => return outcome,
            }
        }
        let opened = &mut self.devices.0[index];
        if let Some(cause) = opened
            .no_ipc
            .as_ref()
            .filter(|_| self.connection.terms.ipc_forced)
        {
            bail!(
                Unsupported,
                "the route ipc is forced, but cannot work: {cause}"
            );
        }
        opened
            .scratch
            .take(bytes)
            .map_or_else(|| opened.scratch.grow(bytes, 0), Ok)
    }

    /// Reserves a tensor on `device` and queues a copy from `source` into it on `stream`.
    ///
    /// # Safety
    /// `source` must be the address of `layout.byte_len()` bytes on that device, which stay valid
    /// until `stream` has run the copy. A send of the tensor waits for that.
    pub unsafe fn copy_from_device(
        &mut self,
        device: &Device,
        source: *const c_void,
        layout: Layout,
        stream: Stream,
        wait: impl Into<Wait>,
    ) -> Result<TensorMut> {
        let bytes = layout.byte_len();
        if device.is_cpu() || (source.is_null() && bytes > 0) {
            bail!(
                InvalidInput,
                "cannot copy {bytes} bytes of device memory from {source:?} on {device}"
            );
        }
        let tensor = self.reserve_on(device, layout, stream, wait)?;
        if let (Made::OnDevice(gpu, _), Some(block)) = (tensor.made(), tensor.block()) {
            gpu.copy_on_device(block.address() as u64, source.addr() as u64, bytes, stream)?;
        }
        Ok(tensor)
    }
}
