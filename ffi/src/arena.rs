//! Arenas that stand alone, with no channel.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use pinlane::dlpack::{DLManagedTensorVersioned, Owned};
use pinlane::{Arena, Device};

use crate::batch::{layout, pinlane_dtype};
use crate::boundary::{
    fault, give, give_text, guard, need, offer, release, slice, slice_mut, text,
};
use crate::status::pinlane_status;

/// Named shared memory with no header, which other libraries can open too. The name lasts as long
/// as the creator's handle and its exports; the memory, as long as any handle or export.
pub struct pinlane_arena(Arc<Arena>);

/// Creates `len` zeroed bytes. Every page is reserved now, so no later access can fault.
///
/// Ownership: `*arena` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_arena_create(
    name: *const c_char,
    len: usize,
    arena: Option<&mut *mut pinlane_arena>,
) -> pinlane_status {
    guard(|| {
        need!(arena);
        // SAFETY: the header asks for a C string.
        let created = Arena::create(unsafe { text("name", name) }?, len)?;
        *arena = give(pinlane_arena(created.into()));
        Ok(())
    })
}

/// Opens an arena of this user's, or any shared memory that another library made under `name`.
///
/// Ownership: `*arena` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_arena_open(
    name: *const c_char,
    arena: Option<&mut *mut pinlane_arena>,
) -> pinlane_status {
    guard(|| {
        need!(arena);
        // SAFETY: the header asks for a C string.
        let opened = Arena::open(unsafe { text("name", name) }?)?;
        *arena = give(pinlane_arena(opened.into()));
        Ok(())
    })
}

/// The first byte, aligned to a page, and the number of bytes. Either output may be NULL.
///
/// Ownership: `*data` is borrowed from `arena`. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_arena_as_ptr(
    arena: Option<&pinlane_arena>,
    data: Option<&mut *mut c_void>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(arena);
        offer(data, arena.0.as_ptr().cast());
        offer(len, arena.0.len());
        Ok(())
    })
}

/// The name under which other libraries find the arena: the given one without its slash, or a hash
/// if that is longer than 30 bytes or not plain ASCII.
///
/// Ownership: `*name` is owned; see pinlane_string_free. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_arena_os_name(
    arena: Option<&pinlane_arena>,
    name: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(arena, name);
        *name = give_text(arena.0.os_name());
        Ok(())
    })
}

/// Copies `len` bytes out, starting at `offset`, if they lie inside the arena.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_arena_read(
    arena: Option<&pinlane_arena>,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> pinlane_status {
    guard(|| {
        need!(arena);
        // SAFETY: the header asks for `len` writable bytes.
        (arena.0).read(offset, unsafe { slice_mut("into", into.cast(), len) }?)
    })
}

/// Copies `len` bytes in, starting at `offset`, if they fit.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_arena_write(
    arena: Option<&pinlane_arena>,
    offset: usize,
    source: *const c_void,
    len: usize,
) -> pinlane_status {
    guard(|| {
        need!(arena);
        // SAFETY: the header asks for `len` bytes.
        (arena.0).write(offset, unsafe { slice("source", source.cast(), len) }?)
    })
}

/// Exports the bytes at `offset` as a DLPack tensor in C order, with no copy. It must lie inside
/// the arena, at a multiple of its element's size.
///
/// Ownership: `*managed` is owned, and keeps the arena mapped. Call its deleter once, on any thread.
/// Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_arena_to_dlpack(
    arena: Option<&pinlane_arena>,
    offset: usize,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    managed: Option<&mut *mut DLManagedTensorVersioned>,
) -> pinlane_status {
    guard(|| {
        need!(arena, managed);
        // SAFETY: the header asks for `rank` sizes.
        let (arena, layout) = (&arena.0, unsafe { layout(dtype, rank, shape) }?);
        let (len, align) = (arena.len(), layout.dtype().size());
        if offset > len || layout.byte_len() > len - offset || !offset.is_multiple_of(align) {
            return Err(fault!(
                InvalidInput,
                "{layout:?} at offset {offset} is not aligned, or not inside an arena of {len} bytes"
            ));
        }
        let data = arena.as_ptr().wrapping_add(offset);
        // SAFETY: the bytes lie inside the arena, which the clone keeps mapped.
        let owned = unsafe { Owned::export(data, &layout, &Device::CPU, 0, arena.clone()) };
        *managed = owned.into_raw().as_ptr();
        Ok(())
    })
}

/// Frees an arena's handle.
///
/// Ownership: takes `arena`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_arena_free(arena: Option<Box<pinlane_arena>>) {
    release(arena);
}

/// Removes the names that this user's killed processes left behind, as binding a channel and
/// creating an arena do too. `removed` gets their number, and may be NULL.
///
/// Ownership: none. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_clean(removed: Option<&mut usize>) -> pinlane_status {
    guard(|| {
        offer(removed, pinlane::clean()?.len());
        Ok(())
    })
}
