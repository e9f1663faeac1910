//! A received batch.

use std::ffi::c_char;

use pinlane::Batch;

use super::{ragged::pinlane_ragged, tensor::pinlane_tensor, value::pinlane_value};
use crate::boundary::{Lent, guard, need, release, text, versioned, write};
use crate::device::{pinlane_route, route_code};
use crate::status::{pinlane_bool, pinlane_status};

/// A received batch. It stays valid and unchanged until it is freed: after its sender dies, after
/// its receiver or loader is freed, and in a forked child.
pub struct pinlane_batch(pub(crate) Batch);

/// Where a batch came from, and how.
#[repr(C)]
pub struct pinlane_batch_info {
    /// The size of this struct.
    pub size: usize,
    /// Its lane, counted from 1 in the order of joining; 0 if it was made without a channel.
    pub lane: u64,
    /// The bytes in all its tensors.
    pub byte_len: usize,
    /// How it reached the consumer.
    pub route: pinlane_route,
    /// Whether its sender made it on a device and had to download it.
    pub was_downloaded: pinlane_bool,
}
versioned!(pinlane_batch_info, was_downloaded);

/// The root of the batch's tree.
///
/// Ownership: `*value` is borrowed from `batch`. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_batch_value(
    batch: Option<&pinlane_batch>,
    value: Option<&mut *const pinlane_value>,
) -> pinlane_status {
    guard(|| {
        need!(batch, value);
        *value = Lent::lend(batch.0.value());
        Ok(())
    })
}

/// The field `name`, which must be a tensor.
///
/// Ownership: `*tensor` is borrowed from `batch`. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_tensor(
    batch: Option<&pinlane_batch>,
    name: *const c_char,
    tensor: Option<&mut *const pinlane_tensor>,
) -> pinlane_status {
    guard(|| {
        need!(batch, tensor);
        // SAFETY: the header asks for a C string.
        *tensor = Lent::lend(batch.0.tensor(unsafe { text("name", name) }?)?);
        Ok(())
    })
}

/// The field `name`, which must be a ragged tensor.
///
/// Ownership: `*ragged` is borrowed from `batch`. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_ragged(
    batch: Option<&pinlane_batch>,
    name: *const c_char,
    ragged: Option<&mut *const pinlane_ragged>,
) -> pinlane_status {
    guard(|| {
        need!(batch, ragged);
        // SAFETY: the header asks for a C string.
        *ragged = Lent::lend(batch.0.ragged(unsafe { text("name", name) }?)?);
        Ok(())
    })
}

/// Fills `info`.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_get_info(
    batch: Option<&pinlane_batch>,
    info: *mut pinlane_batch_info,
) -> pinlane_status {
    guard(|| {
        need!(batch);
        let ours = pinlane_batch_info {
            size: 0,
            lane: batch.0.lane().get(),
            byte_len: batch.0.byte_len(),
            route: route_code(batch.0.route()),
            was_downloaded: batch.0.was_downloaded().into(),
        };
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("info", info, || Ok(ours)) }
    })
}

/// Frees a batch. Its tensors that were cloned or exported stay valid. It never waits for a peer.
///
/// Ownership: takes `batch`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_batch_free(batch: Option<Box<pinlane_batch>>) {
    release(batch);
}
