//! Adding containers and ragged tensors to a batch.

use std::ffi::c_char;

use pinlane::Result;

use super::draft::Container;
use super::writing::pinlane_batch_mut;
use crate::boundary::{guard, need, optional_text, text};
use crate::status::pinlane_status;

/// # Safety
/// `name` is null or a C string.
unsafe fn begin(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    container: Container,
) -> Result<()> {
    need!(batch);
    // SAFETY: the caller's promise.
    let name = unsafe { optional_text("name", name) }?;
    batch.draft()?.begin(name, container)
}

/// Begins a map. Containers may lie 128 deep.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_map(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { begin(batch, name, Container::Map) })
}

/// Begins a list.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_list(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { begin(batch, name, Container::List) })
}

/// Begins a list that Python sees as a tuple.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_tuple(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { begin(batch, name, Container::Tuple) })
}

/// Begins a tagged value, which takes exactly one item.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_tagged(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    tag: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for C strings.
    guard(|| unsafe { begin(batch, name, Container::Tagged(text("tag", tag)?.into())) })
}

/// Begins a PINLANE_RAGGED_NESTED tensor. It takes two tensors: the values, then the int64 offsets.
/// Fill the offsets before it ends; the values may be filled later.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_nested(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    rows: usize,
    cols: usize,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { begin(batch, name, Container::Nested { rows, cols }) })
}

/// Begins a PINLANE_RAGGED_EMBEDDING tensor, which is filled as a nested one is.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_begin_embedding(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { begin(batch, name, Container::Embedding) })
}

/// Ends the innermost container. If a ragged tensor's offsets are refused, they can be mended and
/// this call repeated.
///
/// Ownership: the addresses of its tensors stay good. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_batch_mut_end(batch: Option<&mut pinlane_batch_mut>) -> pinlane_status {
    guard(|| {
        need!(batch);
        batch.draft()?.end()
    })
}
