//! A received tensor.

use std::ffi::{c_char, c_void};

use pinlane::dlpack::{DLManagedTensorVersioned, Owned};
use pinlane::{Element, Result, Stream, Tensor};

use super::dtype::{Elements, lend_elements, pinlane_dtype};
use crate::boundary::{address, give, give_text, guard, lent, need, offer, release, slice_mut};
use crate::status::{pinlane_bool, pinlane_status};

/// A view of received data. Its first element lies on a 64-byte boundary.
#[cfg_attr(true, repr(transparent))]
pub struct pinlane_tensor(Tensor);
lent!(pinlane_tensor(Tensor));

impl Elements for Tensor {
    #[inline]
    fn slice<E: Element>(&self) -> Result<&[E]> {
        self.as_slice()
    }
}

/// The elements and their count, with no copy. The tensor must be on the host, of type `dtype` and
/// in C order.
///
/// Ownership: `*data` is borrowed from `tensor`. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_as_slice(
    tensor: Option<&pinlane_tensor>,
    dtype: pinlane_dtype,
    data: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        lend_elements(&tensor.0, dtype, data, len)
    })
}

/// The address of the first element, on the host or on a device, and the number of bytes. The
/// address is NULL if there are none. Writing through it is allowed unless the tensor is read-only.
/// `byte_len` may be NULL.
///
/// Ownership: `*data` is borrowed from `tensor`. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_as_ptr(
    tensor: Option<&pinlane_tensor>,
    data: Option<&mut *mut c_void>,
    byte_len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, data);
        *data = tensor.0.as_ptr().cast();
        offer(byte_len, tensor.0.layout().byte_len());
        Ok(())
    })
}

/// The dtype, the number of axes, and each axis's size and stride. Strides count elements, and
/// leave no gaps. Any output may be NULL.
///
/// Ownership: `*shape` and `*strides` are borrowed from `tensor`. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_layout(
    tensor: Option<&pinlane_tensor>,
    dtype: Option<&mut pinlane_dtype>,
    rank: Option<&mut usize>,
    shape: Option<&mut *const usize>,
    strides: Option<&mut *const usize>,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        let layout = tensor.0.layout();
        offer(dtype, layout.dtype() as pinlane_dtype);
        offer(rank, layout.shape().len());
        offer(shape, address(layout.shape()));
        offer(strides, address(layout.strides()));
        Ok(())
    })
}

/// Where the data lies: the device's name, such as "cpu" or "cuda:0".
///
/// Ownership: `*device` is owned; see pinlane_string_free. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_device(
    tensor: Option<&pinlane_tensor>,
    device: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, device);
        *device = give_text(&tensor.0.device().to_string());
        Ok(())
    })
}

/// Whether the data lies in pinned host memory. This asks no driver.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_is_pinned(
    tensor: Option<&pinlane_tensor>,
    is_pinned: Option<&mut pinlane_bool>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, is_pinned);
        *is_pinned = tensor.0.is_pinned().into();
        Ok(())
    })
}

/// Whether other processes may be reading the same memory, as with a published batch or a stored
/// value. Nothing may write to such a tensor.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_is_read_only(
    tensor: Option<&pinlane_tensor>,
    is_read_only: Option<&mut pinlane_bool>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, is_read_only);
        *is_read_only = tensor.0.is_read_only().into();
        Ok(())
    })
}

/// Copies the elements to the host, in C order. `byte_len` must be the tensor's. A device tensor is
/// downloaded.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_tensor_copy_to(
    tensor: Option<&pinlane_tensor>,
    into: *mut c_void,
    byte_len: usize,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        // SAFETY: the header asks for `byte_len` writable bytes.
        (tensor.0).copy_out(unsafe { slice_mut("into", into.cast(), byte_len) }?)
    })
}

/// Exports the tensor as DLPack, with no copy. Pinned memory is kDLCPU. A device tensor is ready on
/// its receiver's stream; for another, see pinlane_tensor_prepare_for.
///
/// Ownership: `*managed` is owned. Call its deleter once, on any thread, before or after everything
/// else is freed. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_to_dlpack(
    tensor: Option<&pinlane_tensor>,
    managed: Option<&mut *mut DLManagedTensorVersioned>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, managed);
        *managed = <Owned>::from(tensor.0.clone()).into_raw().as_ptr();
        Ok(())
    })
}

/// Makes `stream`, a CUstream or cudaStream_t, wait until the tensor has been uploaded. The
/// receiver's own stream already does.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_tensor_prepare_for(
    tensor: Option<&pinlane_tensor>,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        // SAFETY: the header asks for a live stream.
        tensor.0.prepare_for(unsafe { Stream::from_raw(stream) })
    })
}

/// Promises that only the streams named by this call use the tensor, so that its release is fenced
/// on them and not on the whole device.
///
/// Ownership: `stream` must outlive the receive after that release. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_tensor_used_on(
    tensor: Option<&pinlane_tensor>,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        // SAFETY: the header asks for a stream that lives this long.
        tensor.0.used_on(unsafe { Stream::from_raw(stream) });
        Ok(())
    })
}

/// Another view of the same data, which may outlive the batch and keeps no other large tensor.
///
/// Ownership: `*clone` is owned. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_clone(
    tensor: Option<&pinlane_tensor>,
    clone: Option<&mut *mut pinlane_tensor>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, clone);
        *clone = give(pinlane_tensor(tensor.0.clone()));
        Ok(())
    })
}

/// Frees a tensor that came from pinlane_tensor_clone.
///
/// Ownership: takes `tensor`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_free(tensor: Option<Box<pinlane_tensor>>) {
    release(tensor);
}
