//! The tensors that a sender fills.

use super::{Block, Hold, Strided, Tensor, copy_bytes, view};
use crate::batch::{DType, Element, Layout, Leaf, Value};
use crate::device::{Device, Gpu, Stream};
use crate::error::{Result, bail};
use std::sync::Arc;
use std::{fmt, ptr};

/// Room for one tensor, to be filled in place and then sent. Dropping it frees the room.
///
/// It starts with whatever an earlier batch left there, so write every element.
pub struct TensorMut {
    layout: Layout,
    /// Absent if the tensor is empty.
    block: Option<Block>,
    made: Made,
}

/// Where user code fills a tensor.
pub(crate) enum Made {
    OnHost,
    /// By work on this stream.
    OnDevice(Arc<Gpu>, Stream),
    /// On this device, but it has since been downloaded.
    Downloaded(Arc<Gpu>),
}

impl TensorMut {
    /// `block` must be at least as long as the layout.
    #[inline]
    pub(crate) fn new(layout: Layout, block: Option<Block>, made: Made) -> Self {
        Self {
            layout,
            block,
            made,
        }
    }

    #[inline]
    pub(crate) fn block(&self) -> Option<&Block> {
        self.block.as_ref()
    }

    #[inline]
    pub(crate) fn made(&self) -> &Made {
        &self.made
    }

    /// Takes the block away, for a tensor on which no device work is pending.
    #[inline]
    pub(crate) fn take_block(&mut self) -> Option<Block> {
        self.block.take()
    }

    /// Copies the tensor into a host block, and frees the one that it had.
    pub(crate) fn move_into(&mut self, block: Block) -> Result<()> {
        let mut moved = Self::new(self.layout.clone(), Some(block), Made::OnHost);
        let bytes = moved.as_bytes_mut()?;
        match &self.made {
            Made::OnDevice(gpu, stream) => gpu.download(bytes, self.device_address(0), *stream)?,
            _ => copy_bytes(bytes, self.as_bytes()?, self.layout.byte_len()),
        }
        if let Made::OnDevice(gpu, _) | Made::Downloaded(gpu) = &self.made {
            moved.made = Made::Downloaded(gpu.clone());
        }
        *self = moved;
        Ok(())
    }

    /// Turns a finished host tensor into a received one, with no channel between.
    pub(crate) fn freeze(mut self) -> Result<Tensor> {
        self.as_bytes()?;
        let layout = self.layout.clone();
        Ok(match self.block.take() {
            Some(block) => Tensor::in_block(layout, Hold::internal(block), 0),
            None => Tensor::empty(layout, Device::CPU, false),
        })
    }

    /// The dtype, shape and strides.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Reads the same bytes under another layout, which must be of the same size.
    pub fn set_layout(&mut self, layout: Layout) -> Result<()> {
        if layout.byte_len() != self.layout.byte_len() {
            bail!(
                InvalidInput,
                "{layout:?} has not as many bytes as {:?}",
                self.layout
            );
        }
        self.layout = layout;
        Ok(())
    }

    /// Where the data lies.
    pub fn device(&self) -> Device {
        match &self.made {
            Made::OnDevice(gpu, _) => gpu.device(),
            _ => Device::CPU,
        }
    }

    /// The elements. The tensor must be on the host, of this type and in C order.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        view::check_slice::<T>(&self.layout)?;
        self.as_bytes_mut().map(view::cast_mut)
    }

    /// The bytes as they lie in memory. The tensor must be on the host.
    #[inline(always)]
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_on_host()?;
        let bytes = self.block.as_mut().and_then(Block::bytes_mut);
        Ok(&mut bytes.unwrap_or_default()[..self.layout.byte_len()])
    }

    /// The bytes written so far. The tensor must be on the host.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.check_on_host()?;
        let bytes = self.block.as_ref().and_then(Block::bytes);
        Ok(&bytes.unwrap_or_default()[..self.layout.byte_len()])
    }

    #[inline]
    fn check_on_host(&self) -> Result<()> {
        if let Made::OnDevice(gpu, _) = &self.made {
            return Err(view::not_on_host(&gpu.device()));
        }
        self.block
            .as_ref()
            .map_or(Ok(()), |block| block.origin().check())
    }

    /// The address of the first element, on the host or on [`device`](Self::device); null if there
    /// is none. It is good until the tensor is dropped or passed to a send.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        ptr::with_exposed_provenance(self.block.as_ref().map_or(0, Block::address))
    }

    /// As [`as_ptr`](Self::as_ptr), for writing.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// Waits for the work that has been queued on a device tensor's stream.
    pub fn synchronize(&self) -> Result<()> {
        match &self.made {
            Made::OnDevice(gpu, stream) => gpu.synchronize(*stream),
            _ => Ok(()),
        }
    }

    fn device_address(&self, offset: usize) -> u64 {
        (self.as_ptr().addr() + offset) as u64
    }

    /// Fills a tensor in C order from a view of the same dtype and shape.
    pub fn copy_from(&mut self, source: &Strided<'_>) -> Result<()> {
        if source.layout() != &self.layout {
            bail!(
                InvalidInput,
                "cannot fill {:?} from {:?}",
                self.layout,
                source.layout()
            );
        }
        if let Made::OnDevice(..) = self.made {
            let mut bytes = vec![0; source.byte_len()];
            source.copy_to(&mut bytes, 0)?;
            return self.write_at(0, &bytes);
        }
        source.copy_to(self.as_bytes_mut()?, source.byte_len())
    }

    /// Copies `bytes` to `offset` bytes into the tensor, on the host or on a device. For a large
    /// tensor this is faster than a copy through a slice, since it bypasses the cache.
    #[inline]
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let total = self.layout.byte_len();
        if offset > total || bytes.len() > total - offset {
            bail!(
                InvalidInput,
                "{} bytes at offset {offset} do not fit a tensor of {total} bytes",
                bytes.len()
            );
        }
        match &self.made {
            _ if bytes.is_empty() => {}
            Made::OnDevice(gpu, stream) => {
                gpu.synchronize(*stream)?;
                gpu.write(self.device_address(offset), bytes)?;
            }
            _ => copy_bytes(
                &mut self.as_bytes_mut()?[offset..][..bytes.len()],
                bytes,
                total,
            ),
        }
        Ok(())
    }
}

impl Drop for TensorMut {
    #[inline]
    fn drop(&mut self) {
        // Work that still writes the block must not meet its next user.
        if let Made::OnDevice(gpu, stream) = &self.made
            && let Some(block) = self.block.take()
            && block.origin().is_here()
            && gpu.synchronize(*stream).is_err()
        {
            // Its arena must stay as well.
            std::mem::forget(block);
        }
    }
}

impl Leaf for TensorMut {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    fn host_bytes(&self) -> Option<&[u8]> {
        self.as_bytes().ok()
    }
}

impl From<TensorMut> for Value<TensorMut> {
    #[inline]
    fn from(tensor: TensorMut) -> Self {
        Self::Tensor(tensor)
    }
}

impl fmt::Debug for TensorMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({:?} on {})", self.layout, self.device())
    }
}
