//! Device tensors as cudarc takes them.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::{Made, Tensor, TensorMut, view};
use crate::batch::{Element, Layout};
use crate::device::{Device, Stream};
use crate::error::{Result, bail};

/// A device tensor's elements, for cudarc's copies, its libraries and kernel launches.
///
/// Launch on the stream that the view was made for. Its other uses are ordered on any stream.
#[derive(Debug)]
pub struct CudarcView<'a, T, const WRITABLE: bool = false> {
    address: CUdeviceptr,
    len: usize,
    stream: &'a Arc<CudaStream>,
    tensor: PhantomData<&'a [T]>,
}

impl Stream {
    /// The handle of a cudarc stream.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw): `stream` must outlive whatever the result is given to.
    pub unsafe fn from_cudarc(stream: &CudaStream) -> Self {
        // SAFETY: the caller keeps the stream alive.
        unsafe { Self::from_raw(stream.cu_stream().cast()) }
    }
}

impl Tensor {
    /// Views a tensor in C order that lies on the device of `stream`, and makes `stream` wait for
    /// its upload. Work on the view may still be queued when the tensor is dropped.
    pub fn cudarc_view<'a, T: Element>(
        &'a self,
        stream: &'a Arc<CudaStream>,
    ) -> Result<CudarcView<'a, T>> {
        let view = CudarcView::new(self.layout(), &self.device(), self.as_ptr(), stream)?;
        // SAFETY: the handle is used only during this call.
        self.prepare_for(unsafe { Stream::from_cudarc(stream) })?;
        Ok(view)
    }
}

impl TensorMut {
    /// Views a tensor in C order for writing. `stream` must be the one that it was reserved for.
    pub fn cudarc_view_mut<'a, T: Element>(
        &'a mut self,
        stream: &'a Arc<CudaStream>,
    ) -> Result<CudarcView<'a, T, true>> {
        if let Made::OnDevice(_, reserved) = self.made()
            && reserved.as_raw() != stream.cu_stream().cast()
        {
            bail!(
                InvalidInput,
                "the tensor was reserved for the stream {:p}, so a send would not wait for {:p}",
                reserved.as_raw(),
                stream.cu_stream()
            );
        }
        CudarcView::new(self.layout(), &self.device(), self.as_ptr(), stream)
    }
}

impl<'a, T: Element, const WRITABLE: bool> CudarcView<'a, T, WRITABLE> {
    fn new(
        layout: &Layout,
        device: &Device,
        start: *const u8,
        stream: &'a Arc<CudaStream>,
    ) -> Result<Self> {
        view::check_slice::<T>(layout)?;
        let wanted = Device::cuda(stream.context().ordinal() as u32);
        if *device != wanted {
            bail!(
                InvalidInput,
                "the tensor is on {device}, but the stream is on {wanted}"
            );
        }
        Ok(Self {
            address: start.addr() as CUdeviceptr,
            len: layout.len(),
            stream,
            tensor: PhantomData,
        })
    }

    /// Puts `stream` after the view's own. Returns whether they differ.
    fn order(&self, stream: &CudaStream) -> bool {
        let differs = stream != &**self.stream;
        if differs {
            stream.context().record_err(stream.join(self.stream));
        }
        differs
    }
}

impl<T, const WRITABLE: bool> DeviceSlice<T> for CudarcView<'_, T, WRITABLE> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T: Element> DevicePtr<T> for CudarcView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.order(stream);
        (self.address, SyncOnDrop::Sync(None))
    }
}

impl<T: Element> DevicePtrMut<T> for CudarcView<'_, T, true> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // A send waits for the view's own stream only.
        let other = self.order(stream).then_some(stream);
        (self.address, SyncOnDrop::Sync(other))
    }
}

// SAFETY: the argument is the device address, which lives as long as the borrow of the view.
unsafe impl<'a, 'b: 'a, T, const WRITABLE: bool> PushKernelArg<&'b CudarcView<'_, T, WRITABLE>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, view: &'b CudarcView<'_, T, WRITABLE>) -> &mut Self {
        self.arg(&view.address)
    }
}
