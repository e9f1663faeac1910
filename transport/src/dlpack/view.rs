//! A foreign tensor's description, checked.

use std::{marker::PhantomData, slice};

use smallvec::SmallVec;

use super::{DLDataType, DLDevice, DLTensor};
use crate::{
    DType, Device, Layout, Strided,
    error::{Result, bail, error},
    limits::MAX_RANK,
};

/// A foreign tensor that stays valid for `'a`.
#[derive(Debug)]
pub struct View<'a> {
    data: *const u8,
    device: Device,
    layout: Layout,
    /// Counted in elements. `None` is C order.
    strides: Option<&'a [i64]>,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> View<'a> {
    /// Checks whatever can be checked of a description.
    ///
    /// # Safety
    ///
    /// The pointers in `tensor` must be null or address what it says, unchanged for `'a`.
    #[inline]
    pub unsafe fn of(tensor: &'a DLTensor) -> Result<Self> {
        let DLDataType { code, bits, lanes } = tensor.dtype;
        let Some(dtype) = DType::from_dlpack(code, bits).filter(|_| lanes == 1) else {
            bail!(
                Unsupported,
                "no dtype has DLPack code {code}, {bits} bits and {lanes} lanes"
            );
        };
        let Some(rank) = usize::try_from(tensor.ndim).ok().filter(|&n| n <= MAX_RANK) else {
            bail!(
                InvalidInput,
                "a tensor has {} axes, and must have 0 to {MAX_RANK}",
                tensor.ndim
            );
        };
        let axes = |first: *mut i64| match (rank, first.is_null()) {
            (0, _) => Some(&[][..]),
            (_, true) => None,
            // SAFETY: the caller promises `ndim` entries behind a pointer that is not null.
            _ => Some(unsafe { slice::from_raw_parts(first, rank) }),
        };
        let Some(sizes) = axes(tensor.shape) else {
            bail!(InvalidInput, "a tensor of {rank} axes has a null shape");
        };
        let mut shape = SmallVec::<[usize; 8]>::new();
        for &size in sizes {
            let Ok(size) = usize::try_from(size) else {
                bail!(InvalidInput, "shape {sizes:?} has a negative size");
            };
            shape.push(size);
        }
        let layout = Layout::new(dtype, shape)?;
        if tensor.data.is_null() && !layout.is_empty() {
            bail!(InvalidInput, "a tensor of {layout:?} has null data");
        }
        let is_c_order = |strides: &[i64]| {
            let mut axes = layout.shape().iter().zip(layout.strides()).zip(strides);
            layout.is_empty() || axes.all(|((&size, &c), &given)| size == 1 || given == c as i64)
        };
        Ok(Self {
            data: (tensor.data.cast::<u8>()).wrapping_add(tensor.byte_offset as usize),
            device: tensor.device.to_device()?,
            strides: axes(tensor.strides).filter(|strides| !is_c_order(strides)),
            layout,
            memory: PhantomData,
        })
    }

    /// The bytes of a host tensor that has exactly `layout`, with no view made. `None` says nothing
    /// about the tensor: [`View::of`] may still accept it.
    ///
    /// # Safety
    ///
    /// As for [`View::of`].
    #[inline]
    pub unsafe fn bytes_if(tensor: &'a DLTensor, layout: &Layout) -> Option<&'a [u8]> {
        let DLDataType { code, bits, lanes } = tensor.dtype;
        let are = |given: *mut i64, wanted: &[usize]| {
            // SAFETY: the rank is compared first, and the caller promises that many entries.
            let is = |(axis, &wanted)| unsafe { given.add(axis).read() } == wanted as i64;
            wanted.is_empty() || !given.is_null() && wanted.iter().enumerate().all(is)
        };
        let is_same = tensor.device == DLDevice::of(&Device::CPU)
            && ((code, bits), lanes) == (layout.dtype().to_dlpack(), 1)
            && usize::try_from(tensor.ndim) == Ok(layout.shape().len())
            && are(tensor.shape, layout.shape())
            && are(tensor.strides, layout.strides())
            && !tensor.data.is_null();
        let data = (tensor.data.cast::<u8>()).wrapping_add(tensor.byte_offset as usize);
        // SAFETY: a layout is dense, so these are the bytes that the caller promises.
        is_same.then(|| unsafe { slice::from_raw_parts(data, layout.byte_len()) })
    }

    /// The first element, on the host or on the device.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.data
    }

    /// Where the memory lies.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The dtype and shape, in C order: the layout of a copy.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether the elements lie in C order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.strides.is_none()
    }

    /// The layout as it lies. Fails if it has gaps, overlaps or a reversed axis.
    pub fn dense_layout(&self) -> Result<Layout> {
        let Some(given) = self.strides else {
            return Ok(self.layout.clone());
        };
        // Zero is no stride of a dense axis, and is ignored on an axis of size one.
        let strides = given.iter().map(|&step| usize::try_from(step).unwrap_or(0));
        let strides: SmallVec<[usize; 8]> = strides.collect();
        let (dtype, shape) = (self.layout.dtype(), self.layout.shape());
        Layout::with_strides(dtype, shape, &strides).map_err(|_| {
            error!(
                InvalidInput,
                "strides {given:?} of shape {shape:?} are not dense: make the tensor contiguous"
            )
        })
    }

    /// The bytes, if they lie on the host in C order.
    #[inline]
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        (self.device.is_cpu() && self.is_contiguous()).then(|| match self.layout.byte_len() {
            0 => &[][..],
            // SAFETY: `of` was promised these host bytes for `'a`, and saw that they are not null.
            len => unsafe { slice::from_raw_parts(self.data, len) },
        })
    }

    /// The elements, to copy from. Fails if they lie on a device.
    pub fn strided(&self) -> Result<Strided<'a>> {
        if !self.device.is_cpu() {
            bail!(
                InvalidInput,
                "the tensor lies on {}, not on the host",
                self.device
            );
        }
        let (dtype, shape) = (self.layout.dtype(), self.layout.shape());
        let size = dtype.size() as isize;
        let strides: Option<SmallVec<[isize; 8]>> = match self.strides {
            Some(given) => (given.iter())
                .map(|&step| isize::try_from(step).ok()?.checked_mul(size))
                .collect(),
            None => (self.layout.strides().iter())
                .map(|&step| (step as isize).checked_mul(size))
                .collect(),
        };
        let Some(strides) = strides else {
            bail!(InvalidInput, "the strides of shape {shape:?} overflow");
        };
        // SAFETY: `of` was promised every element that these strides reach, for `'a`.
        unsafe { Strided::from_raw(self.data, dtype, shape, &strides) }
    }
}
