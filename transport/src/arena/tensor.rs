//! The tensors that a receiver hands out.

use super::{Hold, Strided, view};
use crate::batch::{DType, Element, Layout, Leaf};
use crate::device::{Device, Gpu, Stream};
use crate::error::{Result, error};
use std::sync::Arc;
use std::{fmt, ptr};

/// A view of received data. It stays valid and unchanged for as long as it or a clone lives: on
/// any thread, after the sender dies, after the channel closes, and in a forked child.
#[derive(Clone)]
pub struct Tensor {
    layout: Layout,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    Held {
        hold: Arc<Hold>,
        offset: usize,
    },
    /// In a pinned block, which the device sees at `address`.
    Mapped {
        hold: Arc<Hold>,
        offset: usize,
        address: usize,
    },
    Empty {
        device: Device,
        pinned: bool,
    },
}

impl Tensor {
    /// The manifest's validator has checked that the layout fits the block at `offset`.
    #[inline]
    pub(crate) fn in_block(layout: Layout, hold: Arc<Hold>, offset: usize) -> Self {
        hold.count_tensor();
        let storage = Storage::Held { hold, offset };
        Self { layout, storage }
    }

    #[inline]
    pub(crate) fn empty(layout: Layout, device: Device, pinned: bool) -> Self {
        let storage = Storage::Empty { device, pinned };
        Self { layout, storage }
    }

    /// Points the tensor at the same place in a copy of its block.
    pub(crate) fn move_to(&mut self, copy: &Arc<Hold>) {
        if let Storage::Held { hold, .. } = &mut self.storage {
            copy.count_tensor();
            *hold = copy.clone();
        }
    }

    /// Makes it a device tensor in place. `address` is where the device sees its block.
    pub(crate) fn map_at(&mut self, address: usize) {
        if let Storage::Held { hold, offset } = &self.storage {
            let (hold, offset) = (hold.clone(), *offset);
            self.storage = Storage::Mapped {
                hold,
                offset,
                address,
            };
        }
    }

    /// The dtype, shape and strides.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn with_hint(mut self, hint: u8) -> Self {
        self.layout = self.layout.with_hint(hint);
        self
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

    /// Where the data lies.
    pub fn device(&self) -> Device {
        match &self.storage {
            Storage::Empty { device, .. } => device.clone(),
            _ => self.gpu().map_or(Device::CPU, |(gpu, _)| gpu.device()),
        }
    }

    /// Whether this is a host tensor in pinned memory. This asks no driver.
    pub fn is_pinned(&self) -> bool {
        match &self.storage {
            Storage::Empty { pinned, .. } => *pinned,
            Storage::Mapped { .. } => false,
            Storage::Held { hold, .. } => {
                let owner = hold.block().owner();
                owner.accelerator().is_some() && !owner.is_on_device()
            }
        }
    }

    /// Whether other processes may be reading the same memory, as with a published batch or a stored
    /// value. Nothing may write to such a tensor.
    pub fn is_read_only(&self) -> bool {
        match &self.storage {
            Storage::Held { hold, .. } | Storage::Mapped { hold, .. } => {
                hold.block().owner().is_read_only()
            }
            Storage::Empty { .. } => false,
        }
    }

    /// The block of a host tensor, and where in it the tensor starts.
    pub(crate) fn host_block(&self) -> Option<(&Arc<Hold>, usize)> {
        match &self.storage {
            Storage::Held { hold, offset } if self.gpu().is_none() => Some((hold, *offset)),
            _ => None,
        }
    }

    /// The elements, with no copy. The tensor must be on the host, of this type and in C order.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        view::check_slice::<T>(&self.layout)?;
        self.as_bytes().map(view::cast)
    }

    /// The bytes as they lie in memory. The tensor must be on the host.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.host_bytes()
            .ok_or_else(|| view::not_on_host(&self.device()))
    }

    /// A copy of the elements in C order. A device tensor is downloaded.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        view::check_dtype::<T>(&self.layout)?;
        let mut elements = zeroed(self.layout.len())?;
        self.copy_out(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// As [`to_vec`](Self::to_vec), for any dtype.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.layout.byte_len())?;
        self.copy_out(&mut bytes)?;
        Ok(bytes)
    }

    /// As [`to_bytes`](Self::to_bytes), into the caller's memory, which must be of the same size.
    pub fn copy_out(&self, into: &mut [u8]) -> Result<()> {
        if into.len() != self.layout.byte_len() {
            let (layout, len) = (&self.layout, into.len());
            return Err(error!(InvalidInput, "{layout:?} has not {len} bytes"));
        }
        match self.gpu() {
            _ if into.is_empty() => Ok(()),
            None => self.gather(self.as_bytes()?, into),
            Some(_) if self.layout.is_contiguous() => self.copy_raw(into),
            Some(_) => {
                let mut downloaded = zeroed(into.len())?;
                self.copy_raw(&mut downloaded)?;
                self.gather(&downloaded, into)
            }
        }
    }

    /// Copies the bytes as they lie in memory, into a slice of the same size.
    pub(crate) fn copy_raw(&self, into: &mut [u8]) -> Result<()> {
        let (address, stream) = (self.as_ptr().addr() as u64, Stream::default());
        self.prepare_for(stream)?;
        match self.gpu() {
            _ if into.is_empty() => {}
            None => super::copy_bytes(into, self.as_bytes()?, self.layout.byte_len()),
            Some((gpu, _)) => gpu.download(into, address, stream)?,
        }
        Ok(())
    }

    fn gather(&self, bytes: &[u8], into: &mut [u8]) -> Result<()> {
        let in_bytes = |&stride: &usize| (stride * self.dtype().size()) as isize;
        let strides: Vec<isize> = self.layout.strides().iter().map(in_bytes).collect();
        Strided::new(bytes, self.dtype(), self.shape(), &strides, 0)?.copy_to(into, 0)
    }

    /// The address of the first element, on the host or on [`device`](Self::device); null if there
    /// is none. Unless the tensor [is read-only](Self::is_read_only), writing through it is allowed,
    /// and shows in every clone.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.storage {
            Storage::Held { hold, offset } => {
                ptr::with_exposed_provenance_mut(hold.block().address() + offset)
            }
            Storage::Mapped {
                address, offset, ..
            } => ptr::with_exposed_provenance_mut(address + offset),
            Storage::Empty { .. } => ptr::null_mut(),
        }
    }

    /// Makes `stream` wait until the tensor has been uploaded. The receiver's own stream
    /// ([`Receiver::set_stream`](crate::Receiver::set_stream)) already does.
    pub fn prepare_for(&self, stream: Stream) -> Result<()> {
        match self.gpu() {
            Some((
                gpu,
                Hold {
                    upload: Some(event),
                    ..
                },
            )) => gpu.wait_event(stream, event),
            _ => Ok(()),
        }
    }

    /// Promises that only the streams named by this call use the tensor, so that its release is
    /// fenced on them and not on the whole device. They must outlive the receive after that release.
    pub fn used_on(&self, stream: Stream) {
        if let Storage::Held { hold, offset } | Storage::Mapped { hold, offset, .. } = &self.storage
        {
            hold.name_stream(*offset, stream);
        }
    }

    fn gpu(&self) -> Option<(&Arc<Gpu>, &Hold)> {
        let hold = match &self.storage {
            Storage::Held { hold, .. } if hold.block().owner().is_on_device() => hold,
            Storage::Mapped { hold, .. } => hold,
            _ => return None,
        };
        Some((hold.block().owner().accelerator()?.gpu()?, hold))
    }
}

fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        error!(
            OutOfMemory,
            "cannot allocate {} bytes",
            len * size_of::<T>()
        )
    })
}

impl Leaf for Tensor {
    #[inline]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline(always)]
    fn host_bytes(&self) -> Option<&[u8]> {
        match &self.storage {
            Storage::Held { hold, offset } => hold
                .block()
                .bytes()?
                .get(*offset..offset + self.layout.byte_len()),
            Storage::Mapped { .. } => None,
            Storage::Empty { device, .. } => device.is_cpu().then_some(&[]),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?} on {})", self.layout, self.device())
    }
}
