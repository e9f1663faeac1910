//! Tensors that are reserved before any batch has them.

use std::ffi::{c_char, c_void};

use pinlane::{Result, TensorMut};

use super::writing::{add, pinlane_batch_mut};
use crate::boundary::{give, guard, need, release};
use crate::status::pinlane_status;

/// Room for one host tensor, which belongs to no batch yet. Any number may be reserved at once, as a
/// capture driver needs for its buffers, and they may be sent in any order.
pub struct pinlane_tensor_mut(TensorMut);

/// The body of a function that hands out what `reserve` gives.
pub(crate) fn lend_reserved(
    tensor: Option<&mut *mut pinlane_tensor_mut>,
    data: Option<&mut *mut c_void>,
    reserve: impl FnOnce() -> Result<TensorMut>,
) -> pinlane_status {
    guard(|| {
        need!(tensor, data);
        let mut reserved = reserve()?;
        *data = reserved.as_mut_ptr().cast();
        *tensor = give(pinlane_tensor_mut(reserved));
        Ok(())
    })
}

/// Adds a reserved tensor. One that another sender or publisher reserved is copied by the send.
///
/// Ownership: takes `tensor`, even if the call fails. Its address is good until the batch is sent or
/// discarded. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_insert(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    tensor: Option<Box<pinlane_tensor_mut>>,
) -> pinlane_status {
    guard(|| {
        need!(tensor);
        // SAFETY: the header asks for a C string.
        unsafe { add(batch, name, |_| Ok(tensor.0.into())) }
    })
}

/// Frees a reserved tensor that will not be sent, before or after its sender.
///
/// Ownership: takes `tensor`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_tensor_mut_free(tensor: Option<Box<pinlane_tensor_mut>>) {
    release(tensor);
}
