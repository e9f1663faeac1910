//! A foreign array, whichever protocol it speaks.

use pinlane::{Device, Error, ErrorKind, Layout, Strided, copy_bytes, dlpack::View};

use super::buffer::Buffer;

/// A foreign array that is being read.
pub enum Array<'a> {
    Dlpack(View<'a>),
    Buffer(Buffer<'a>),
}

impl Array<'_> {
    /// The dtype and shape, in C order.
    #[inline]
    pub fn layout(&self) -> &Layout {
        match self {
            Self::Dlpack(view) => view.layout(),
            Self::Buffer(buffer) => &buffer.layout,
        }
    }

    #[inline]
    pub fn is_on_host(&self) -> bool {
        match self {
            Self::Dlpack(view) => view.device().is_cpu(),
            Self::Buffer(_) => true,
        }
    }

    /// The bytes, if they lie on the host in C order.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Dlpack(view) => view.as_bytes(),
            Self::Buffer(buffer) => buffer.as_bytes(),
        }
    }

    /// The elements of a host array, to copy from.
    pub fn strided(&self) -> pinlane::Result<Strided<'_>> {
        match self {
            Self::Dlpack(view) => view.strided(),
            Self::Buffer(buffer) => buffer.strided(),
        }
    }

    /// Copies a host array, in C order, into its `part` of a tensor of `total` bytes.
    #[inline]
    pub fn copy_to(&self, part: &mut [u8], total: usize) -> pinlane::Result<()> {
        match self.as_bytes().filter(|bytes| bytes.len() == part.len()) {
            Some(bytes) => copy_bytes(part, bytes, total),
            None => self.strided()?.copy_to(part, total)?,
        }
        Ok(())
    }

    /// The description of an array on a device, for a copy that runs without the GIL.
    pub fn on_device(&self) -> pinlane::Result<(Device, usize, Layout)> {
        match self {
            Self::Dlpack(view) if !view.device().is_cpu() => {
                let address = view.as_ptr() as usize;
                Ok((view.device().clone(), address, view.dense_layout()?))
            }
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                "an array left its device while it was sent",
            )),
        }
    }
}
