//! The ownership of a managed tensor, ours or a foreign one.

use std::{
    mem::ManuallyDrop,
    panic::{self, AssertUnwindSafe},
    ptr::{self, NonNull},
};

use smallvec::SmallVec;

use super::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor, View,
};
use crate::{
    Device, Layout, Tensor,
    error::{Result, bail},
};

type Deleter<M> = unsafe extern "C" fn(*mut M);

mod sealed {
    /// [`Owned`](super::Owned) trusts what a managed tensor says about itself.
    pub trait Sealed {}
    impl Sealed for super::DLManagedTensor {}
    impl Sealed for super::DLManagedTensorVersioned {}
}

/// Either form of managed tensor: [`DLManagedTensorVersioned`] or the older [`DLManagedTensor`].
pub trait Managed: sealed::Sealed + Sized {
    /// Builds a managed tensor. The older form has no room for `flags`.
    fn new(tensor: DLTensor, flags: u64, deleter: Deleter<Self>) -> Self;

    /// The deleter, which every version keeps in the same place.
    fn deleter(&self) -> Option<Deleter<Self>>;

    /// The description of the tensor. Fails if its major version is not 1.
    fn tensor(&self) -> Result<&DLTensor>;
}

impl Managed for DLManagedTensor {
    fn new(dl_tensor: DLTensor, _flags: u64, deleter: Deleter<Self>) -> Self {
        Self {
            dl_tensor,
            manager_ctx: ptr::null_mut(),
            deleter: Some(deleter),
        }
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }

    fn tensor(&self) -> Result<&DLTensor> {
        Ok(&self.dl_tensor)
    }
}

impl Managed for DLManagedTensorVersioned {
    fn new(dl_tensor: DLTensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self {
            version: DLPackVersion::CURRENT,
            manager_ctx: ptr::null_mut(),
            deleter: Some(deleter),
            flags,
            dl_tensor,
        }
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }

    fn tensor(&self) -> Result<&DLTensor> {
        let DLPackVersion { major, minor } = self.version;
        if major != DLPackVersion::CURRENT.major {
            bail!(
                Unsupported,
                "the tensor is of DLPack {major}.{minor}, and pinlane reads version 1"
            );
        }
        Ok(&self.dl_tensor)
    }
}

/// A managed tensor whose deleter runs on drop.
#[derive(Debug)]
pub struct Owned<M: Managed = DLManagedTensorVersioned>(NonNull<M>);

// SAFETY: DLPack lets any thread read a managed tensor and call its deleter.
unsafe impl<M: Managed> Send for Owned<M> {}

/// The one allocation behind an export. The deleter gets the address of `managed`, which is its own.
#[repr(C)]
struct Export<M, O> {
    managed: M,
    /// The shape, then the strides.
    axes: SmallVec<[i64; 8]>,
    owner: O,
}

unsafe extern "C" fn delete<M, O>(managed: *mut M) {
    if !managed.is_null() {
        // SAFETY: `export` pairs this function with a boxed `Export<M, O>`, and it is called once.
        let export = unsafe { Box::from_raw(managed.cast::<Export<M, O>>()) };
        // A deleter has no way to report a failure, and must not unwind into C.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(export)));
    }
}

impl<M: Managed> Owned<M> {
    /// Describes the memory at `data`, and keeps `owner` until the deleter runs.
    ///
    /// # Safety
    ///
    /// `data` must address `layout.byte_len()` bytes on `device` for as long as `owner` lives.
    #[inline]
    pub unsafe fn export<O: Send + 'static>(
        data: *mut u8,
        layout: &Layout,
        device: &Device,
        flags: u64,
        owner: O,
    ) -> Self {
        let rank = layout.shape().len();
        let (code, bits) = layout.dtype().to_dlpack();
        // A layout spans at most `isize::MAX` bytes, so its sizes and strides fit.
        let axes = layout.shape().iter().chain(layout.strides());
        let axes = axes.map(|&axis| axis as i64).collect();

        let export = Box::into_raw(Box::<Export<M, O>>::new_uninit()).cast::<Export<M, O>>();
        // SAFETY: the allocation is ours and never moves, and all three fields are written here.
        unsafe {
            (&raw mut (*export).owner).write(owner);
            (&raw mut (*export).axes).write(axes);
            let shape = (*export).axes.as_mut_ptr();
            let tensor = DLTensor {
                data: match layout.is_empty() {
                    true => ptr::null_mut(),
                    false => data.cast(),
                },
                device: DLDevice::of(device),
                ndim: rank as i32,
                dtype: DLDataType {
                    code,
                    bits,
                    lanes: 1,
                },
                shape,
                strides: shape.add(rank),
                byte_offset: 0,
            };
            (&raw mut (*export).managed).write(M::new(tensor, flags, delete::<M, O>));
            Self(NonNull::new_unchecked(export.cast()))
        }
    }

    /// Takes over a foreign tensor.
    ///
    /// # Safety
    ///
    /// `managed` must be as DLPack requires, and nobody else may call its deleter.
    pub unsafe fn from_raw(managed: NonNull<M>) -> Self {
        Self(managed)
    }

    /// Hands the tensor to a consumer, who must call its deleter.
    pub fn into_raw(self) -> NonNull<M> {
        ManuallyDrop::new(self).0
    }

    /// Checks the description, and lends the memory that it describes.
    pub fn view(&self) -> Result<View<'_>> {
        // SAFETY: the struct and all that it points to stay valid until its deleter runs.
        unsafe { View::of(self.0.as_ref().tensor()?) }
    }
}

/// Exports a received tensor. For one on a device, first call [`Tensor::prepare_for`] with the
/// stream of the library that will read it.
impl<M: Managed> From<Tensor> for Owned<M> {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        let (data, layout, device) = (tensor.as_ptr(), tensor.layout().clone(), tensor.device());
        let flags = DLManagedTensorVersioned::READ_ONLY * u64::from(tensor.is_read_only());
        // SAFETY: a tensor's memory lives as long as the tensor.
        unsafe { Self::export(data, &layout, &device, flags, tensor) }
    }
}

impl<M: Managed> Drop for Owned<M> {
    fn drop(&mut self) {
        // SAFETY: the struct is valid, and this is the one call of its deleter.
        unsafe {
            if let Some(deleter) = self.0.as_ref().deleter() {
                deleter(self.0.as_ptr());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{DType, ErrorKind};

    fn export<M: Managed>(owner: &Arc<[u16; 6]>, layout: &Layout) -> Owned<M> {
        let data = owner.as_ptr().cast_mut().cast();
        // SAFETY: every layout below covers at most the owner's six elements.
        unsafe { Owned::export(data, layout, &Device::CPU, 0, Arc::clone(owner)) }
    }

    fn reads_back<M: Managed>() {
        let owner = Arc::new([0, 1, 2, 3, 4, 5]);
        let transposed = Layout::with_strides(DType::U16, [3, 2], &[1, 3]).unwrap();
        let tensor = export::<M>(&owner, &transposed);
        let view = tensor.view().unwrap();
        assert_eq!(view.dense_layout().unwrap(), transposed);
        let mut copy = [0_u16; 6];
        let bytes = bytemuck::cast_slice_mut(&mut copy);
        view.strided().unwrap().copy_to(bytes, 12).unwrap();
        assert_eq!(copy, [0, 3, 1, 4, 2, 5]);
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(view);
        drop(tensor);
        assert_eq!(Arc::strong_count(&owner), 1);
    }

    #[test]
    fn an_export_reads_back_and_keeps_its_owner_until_deleted() {
        reads_back::<DLManagedTensor>();
        reads_back::<DLManagedTensorVersioned>();
    }

    #[test]
    fn a_bad_description_is_refused_and_still_deleted() {
        type Spoil = fn(&mut DLManagedTensorVersioned);
        let cases: [(Spoil, ErrorKind); 6] = [
            (|t| t.version.major = 2, ErrorKind::Unsupported),
            (|t| t.dl_tensor.ndim = -1, ErrorKind::InvalidInput),
            (|t| t.dl_tensor.dtype.lanes = 2, ErrorKind::Unsupported),
            (
                |t| t.dl_tensor.device.device_type = 8,
                ErrorKind::Unsupported,
            ),
            (
                |t| t.dl_tensor.shape = ptr::null_mut(),
                ErrorKind::InvalidInput,
            ),
            (
                |t| t.dl_tensor.data = ptr::null_mut(),
                ErrorKind::InvalidInput,
            ),
        ];
        let owner = Arc::new([0; 6]);
        for (spoil, kind) in cases {
            let mut tensor = export(&owner, &Layout::of::<u16>([6]).unwrap());
            // SAFETY: the export is ours alone.
            spoil(unsafe { tensor.0.as_mut() });
            assert_eq!(tensor.view().unwrap_err().kind(), kind);
            drop(tensor);
            assert_eq!(Arc::strong_count(&owner), 1);
        }
    }
}
