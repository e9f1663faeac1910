//! Structs that start with their size, so that the caller's may be older or newer than ours.

use std::mem::MaybeUninit;

use pinlane::Result;

use super::{fault, null, slice};

/// No struct will come near this, so a larger size was never set.
const MAX_SIZE: usize = 4096;
const SIZE_FIELD: usize = size_of::<usize>();

/// # Safety
/// A `repr(C)` struct that starts with a `usize`, and whose fields are valid with any bits. It must
/// not end in padding, where an older caller would leave junk in a later field.
pub(crate) unsafe trait Versioned: Sized {
    const NAME: &str;
    /// The smallest size that a caller's struct may have.
    const LEAST: usize;
}

/// Implements [`Versioned`] for a struct, given its last field, and any that it cannot do without.
macro_rules! versioned {
    ($type:ident, $last:ident) => {
        versioned!($type, $last, needs = size);
    };
    ($type:ident, $last:ident, needs = $needed:ident) => {
        const _: () = {
            const fn field_size<T>(_: fn(&$type) -> &T) -> usize {
                size_of::<T>()
            }
            let end = std::mem::offset_of!($type, $last) + field_size(|it| &it.$last);
            assert!(std::mem::offset_of!($type, size) == 0 && end == size_of::<$type>());
        };
        // SAFETY: the layout is asserted above, and the fields are numbers and nullable pointers.
        unsafe impl $crate::boundary::Versioned for $type {
            const NAME: &str = stringify!($type);
            const LEAST: usize = std::mem::offset_of!($type, $needed) + size_of::<usize>();
        }
    };
}

pub(crate) use versioned;

/// # Safety
/// `start` is null, or addresses a size and as many bytes as that says.
unsafe fn size<T: Versioned>(name: &str, start: *const T) -> Result<usize> {
    if start.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's promise.
    let size = unsafe { start.cast::<usize>().read_unaligned() };
    if size < T::LEAST || size > MAX_SIZE || !size.is_multiple_of(SIZE_FIELD) {
        return Err(fault!(
            InvalidInput,
            "`{name}` says that it has {size} bytes: start it with PINLANE_INIT({})",
            T::NAME
        ));
    }
    Ok(size)
}

fn zeroed<T: Versioned>() -> T {
    // SAFETY: the trait promises that any bits are valid.
    unsafe { MaybeUninit::zeroed().assume_init() }
}

/// The caller's struct. Fields that it lacks are zero; one that we lack is an error unless it is.
///
/// # Safety
/// `start` is null, or addresses a size and as many bytes as that says.
pub(crate) unsafe fn read<T: Versioned>(name: &str, start: *const T) -> Result<T> {
    let mut ours = zeroed::<T>();
    // SAFETY: the caller's promise covers `size` bytes, and `known` fits in `ours`.
    let unknown = unsafe {
        let size = size(name, start)?;
        let (start, known) = (start.cast::<u8>(), size.min(size_of::<T>()));
        start.copy_to_nonoverlapping((&raw mut ours).cast(), known);
        slice(name, start.add(known), size - known)?
    };
    match unknown.iter().position(|&byte| byte != 0) {
        None => Ok(ours),
        Some(position) => Err(fault!(
            Unsupported,
            "`{name}` sets a field at byte {}, which pinlane {} does not have",
            size_of::<T>() + position,
            env!("CARGO_PKG_VERSION")
        )),
    }
}

/// As [`read`], where null stands for the defaults.
///
/// # Safety
/// As for [`read`].
pub(crate) unsafe fn read_or_default<T: Versioned>(name: &str, start: *const T) -> Result<T> {
    match start.is_null() {
        true => Ok(zeroed()),
        // SAFETY: the caller's promise.
        false => unsafe { read(name, start) },
    }
}

/// Fills the caller's struct, but for its size, with what `make` gives. Fields that we lack are
/// zeroed. `make` runs only once the struct is known to be good, so that its work is never lost.
///
/// # Safety
/// `start` is null, or addresses a size and as many writable bytes as that says.
pub(crate) unsafe fn write<T: Versioned>(
    name: &str,
    start: *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let size = unsafe { size(name, start) }?;
    let (ours, known) = (make()?, size.min(size_of::<T>()));
    let (from, to) = ((&raw const ours).cast::<u8>(), start.cast::<u8>());
    // SAFETY: `known` is at least the size field, and fits in both structs.
    unsafe {
        (from.add(SIZE_FIELD)).copy_to_nonoverlapping(to.add(SIZE_FIELD), known - SIZE_FIELD);
        to.add(known).write_bytes(0, size - known);
    }
    Ok(())
}
