//! Text, arrays and handles as pointers.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use pinlane::{Error, Result};

use super::fault;

#[cold]
pub(crate) fn null(name: &str) -> Error {
    fault!(InvalidInput, "`{name}` is NULL")
}

/// The argument `name`, which must be there.
///
/// # Safety
/// `start` is null, or a C string that is unchanged for `'a`.
#[inline]
pub(crate) unsafe fn text<'a>(name: &str, start: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(name, start) }?.ok_or_else(|| null(name))
}

/// The argument `name`, which may be null.
///
/// # Safety
/// As for [`text`].
#[inline]
pub(crate) unsafe fn optional_text<'a>(
    name: &str,
    start: *const c_char,
) -> Result<Option<&'a str>> {
    if start.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(start) };
    if text.to_bytes().is_ascii() {
        // SAFETY: ASCII is UTF-8, and much quicker to recognise in a short name.
        return Ok(Some(unsafe { str::from_utf8_unchecked(text.to_bytes()) }));
    }
    let not_utf8 = |_| fault!(InvalidInput, "`{name}` is not UTF-8: {text:?}");
    text.to_str().map(Some).map_err(not_utf8)
}

/// A list of texts that ends in null, as `argv` does.
///
/// # Safety
/// `list` is null, or such a list, unchanged for `'a`.
pub(crate) unsafe fn texts<'a>(name: &str, list: *const *const c_char) -> Result<Vec<&'a str>> {
    array(name, list, 1)?;
    // SAFETY: the caller's promise, since nothing after the first null is read.
    let entry = |index| unsafe { optional_text(name, *list.add(index)) }.transpose();
    (0..).map_while(entry).collect()
}

/// Checks what can be checked of an array, and gives an empty one an address.
#[inline]
fn array<T>(name: &str, start: *const T, len: usize) -> Result<*const T> {
    match len {
        0 => Ok(ptr::dangling()),
        _ if start.is_null() => Err(null(name)),
        _ if !start.is_aligned() => Err(fault!(InvalidInput, "`{name}` is not aligned")),
        _ if len > isize::MAX as usize / size_of::<T>() => {
            Err(fault!(InvalidInput, "`{name}` cannot have {len} elements"))
        }
        _ => Ok(start),
    }
}

/// # Safety
/// `start` is null, or addresses `len` elements that are unchanged for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(name: &str, start: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: `array` has checked all but the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(array(name, start, len)?, len) })
}

/// # Safety
/// `start` is null, or addresses `len` elements that nothing else uses for `'a`.
pub(crate) unsafe fn slice_mut<'a, T>(
    name: &str,
    start: *mut T,
    len: usize,
) -> Result<&'a mut [T]> {
    // SAFETY: `array` has checked all but the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(array(name, start, len)?.cast_mut(), len) })
}

/// A copy of an array. Lack of memory is an error, where `to_vec` would abort the host.
///
/// # Safety
/// As for [`slice`].
pub(crate) unsafe fn owned_slice<T: Copy>(
    name: &str,
    start: *const T,
    len: usize,
) -> Result<Vec<T>> {
    array(name, start, len)?;
    let mut copy = Vec::new();
    copy.try_reserve_exact(len)
        .map_err(|_| fault!(OutOfMemory, "no memory for the {len} elements of `{name}`"))?;
    // SAFETY: the caller's promise.
    copy.extend_from_slice(unsafe { slice(name, start, len) }?);
    Ok(copy)
}

/// Where C finds an array. Rust gives an empty one a small number for an address, which C may not
/// pass to `memcpy`, and on which Go's runtime aborts.
#[inline]
pub(crate) fn address<T, U>(items: &[T]) -> *const U {
    #[repr(align(64))]
    struct Aligned(#[expect(dead_code, reason = "only its address is used")] u8);
    static NOTHING: Aligned = Aligned(0);
    match items.is_empty() {
        true => ptr::from_ref(&NOTHING).cast(),
        false => items.as_ptr().cast(),
    }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Hands over a handle. Its free function takes it back as a `Box`.
#[inline]
pub(crate) fn give<T>(handle: T) -> *mut T {
    Box::into_raw(Box::new(handle))
}

/// Hands over text for `pinlane_string_free`.
pub(crate) fn give_text(text: &str) -> *mut c_char {
    c_string(text).into_raw()
}

/// A handle that is only another name for part of a batch, so that lending it allocates nothing.
///
/// # Safety
/// `Self` is `repr(transparent)` over `Inner`.
pub(crate) unsafe trait Lent: Sized {
    type Inner;

    #[inline]
    fn lend(inner: &Self::Inner) -> *const Self {
        ptr::from_ref(inner).cast()
    }
}

/// Implements [`Lent`]. The handles hide their `repr` in a `cfg_attr`, so that they stay opaque in C.
macro_rules! lent {
    ($handle:ident($inner:ty)) => {
        const _: fn($inner) -> $handle = $handle;
        const _: () = assert!(size_of::<$handle>() == size_of::<$inner>());
        // SAFETY: its one field is of this type and fills it.
        unsafe impl $crate::boundary::Lent for $handle {
            type Inner = $inner;
        }
    };
}

pub(crate) use lent;
