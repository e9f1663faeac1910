//! The buffer protocol, in both directions.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    ptr, slice,
};

use pinlane::{DType, Layout, Strided};
use pyo3::{exceptions::PyBufferError, ffi, prelude::*};
use smallvec::SmallVec;

use crate::error::Result;

/// The dtypes that `struct` or NumPy has a code for.
const FORMATS: [(DType, &CStr); 14] = [
    (DType::U8, c"B"),
    (DType::F32, c"f"),
    (
        DType::I64,
        if size_of::<std::ffi::c_long>() == 8 {
            c"l"
        } else {
            c"q"
        },
    ),
    (DType::F64, c"d"),
    (DType::I32, c"i"),
    (DType::Bool, c"?"),
    (DType::F16, c"e"),
    (DType::I8, c"b"),
    (DType::I16, c"h"),
    (DType::U16, c"H"),
    (DType::U32, c"I"),
    (
        DType::U64,
        if size_of::<std::ffi::c_long>() == 8 {
            c"L"
        } else {
            c"Q"
        },
    ),
    (DType::Complex64, c"Zf"),
    (DType::Complex128, c"Zd"),
];

/// Whether the buffer protocol, and so NumPy, has this dtype.
pub fn has_format(dtype: DType) -> bool {
    FORMATS.iter().any(|(known, _)| *known == dtype)
}

/// Refuses the request by which `torch.asarray` would take a tensor for flat `float32` numbers.
///
/// torch asks for writable memory with no shape. When that fails it asks for read-only memory,
/// with the first exception still set. Other readers of plain bytes, such as `zlib`, are served.
pub fn refuse_shapeless_writer(py: Python<'_>, flags: c_int) -> PyResult<()> {
    if PyErr::take(py).is_some() || flags == ffi::PyBUF_WRITABLE {
        return Err(PyBufferError::new_err(
            "a pinlane.Tensor does not lend writable memory without its dtype and shape: use \
             torch.from_dlpack(tensor), numpy.asarray(tensor) or memoryview(tensor)",
        ));
    }
    Ok(())
}

/// The dtype of a format, and whether its bytes are in the other order.
fn parse(format: &[u8], size: usize) -> Option<(DType, bool)> {
    let big = cfg!(target_endian = "big");
    let (code, swapped) = match format {
        [b'<', code @ ..] => (code, big),
        [b'>' | b'!', code @ ..] => (code, !big),
        [b'@' | b'=', code @ ..] | code => (code, false),
    };
    // The width of these codes depends on the platform and on the prefix.
    let dtype = match (code, size) {
        (b"l" | b"q" | b"n", 8) => DType::I64,
        (b"l" | b"n", 4) => DType::I32,
        (b"L" | b"Q" | b"N", 8) => DType::U64,
        (b"L" | b"N", 4) => DType::U32,
        _ => FORMATS.iter().find(|(_, name)| name.to_bytes() == code)?.0,
    };
    (dtype.size() == size).then_some((dtype, swapped && size > 1))
}

/// An exporter's memory, for as long as it is exported.
pub struct Buffer<'a> {
    pub layout: Layout,
    data: *const u8,
    /// In bytes. `None` is C order.
    strides: Option<&'a [isize]>,
    swapped: bool,
}

impl Buffer<'_> {
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        (self.strides.is_none() && !self.swapped).then(|| match self.layout.byte_len() {
            0 => &[][..],
            // SAFETY: the exporter keeps this many contiguous bytes valid until the release.
            len => unsafe { slice::from_raw_parts(self.data, len) },
        })
    }

    pub fn strided(&self) -> pinlane::Result<Strided<'_>> {
        let in_c_order = byte_strides(&self.layout);
        let strides = self.strides.unwrap_or(&in_c_order);
        let (dtype, shape) = (self.layout.dtype(), self.layout.shape());
        // SAFETY: the exporter keeps all that its strides reach valid until the release.
        let strided = unsafe { Strided::from_raw(self.data, dtype, shape, strides) }?;
        Ok(match self.swapped {
            true => strided.byte_swapped(),
            false => strided,
        })
    }

    /// Whether torch would wrap this memory rather than raise.
    pub fn suits_torch(&self) -> bool {
        let size = self.layout.dtype().size() as isize;
        let mut strides = self.strides.unwrap_or_default().iter();
        !self.swapped && strides.all(|&step| step >= 0 && step % size == 0)
    }
}

fn byte_strides(layout: &Layout) -> SmallVec<[isize; 8]> {
    let size = layout.dtype().size();
    let strides = layout.strides().iter();
    strides.map(|&step| (step * size) as isize).collect()
}

/// Releases a buffer where it lies, since its shape may point into it.
struct Release<'a>(&'a mut ffi::Py_buffer);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        // SAFETY: `read` got this buffer, and still holds the GIL.
        unsafe { ffi::PyBuffer_Release(self.0) }
    }
}

/// Lends `object`'s memory to `visit`. `None` if it exports none, or none of a dtype that we have.
pub fn read<R>(
    object: &Bound<'_, PyAny>,
    visit: impl FnOnce(Buffer<'_>) -> Result<R>,
) -> Result<Option<R>> {
    let mut slot = MaybeUninit::uninit();
    // SAFETY: the GIL is held, and the call fills the slot when it returns 0.
    let export = unsafe {
        if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
            return Ok(None);
        }
        if ffi::PyObject_GetBuffer(object.as_ptr(), slot.as_mut_ptr(), ffi::PyBUF_RECORDS_RO) != 0 {
            ffi::PyErr_Clear();
            return Ok(None);
        }
        Release(slot.assume_init_mut())
    };
    let raw = &*export.0;
    // SAFETY: an export has `ndim` sizes, as many strides or none, and a C string or no format.
    let (format, shape, strides) = unsafe {
        let axes = |first: *mut isize| {
            (!first.is_null()).then(|| slice::from_raw_parts(first, raw.ndim as usize))
        };
        let format = (!raw.format.is_null()).then(|| CStr::from_ptr(raw.format).to_bytes());
        (format, axes(raw.shape), axes(raw.strides))
    };
    let Some((dtype, swapped)) = parse(format.unwrap_or(b"B"), raw.itemsize as usize) else {
        return Ok(None);
    };
    let shape = shape.unwrap_or_default().iter().map(|&size| size as usize);
    let layout = Layout::new(dtype, shape.collect::<SmallVec<[usize; 8]>>())?;
    let buffer = Buffer {
        data: raw.buf.cast(),
        strides: strides.filter(|&given| given != &byte_strides(&layout)[..]),
        layout,
        swapped,
    };
    visit(buffer).map(Some)
}

/// Answers `__getbuffer__` with host memory.
///
/// # Safety
///
/// `view` must be the interpreter's argument, `data` must address `layout` for as long as `owner`
/// lives, and `__releasebuffer__` must call [`release`].
pub unsafe fn export(
    view: *mut ffi::Py_buffer,
    flags: c_int,
    owner: &Bound<'_, PyAny>,
    data: *mut u8,
    layout: &Layout,
    is_read_only: bool,
) -> PyResult<()> {
    let asks = |flag| flags & flag == flag;
    if is_read_only && asks(ffi::PyBUF_WRITABLE) {
        let message = "this tensor is read-only, since other processes read it too: copy it";
        return Err(PyBufferError::new_err(message));
    }
    let dtype = layout.dtype();
    let format = FORMATS.iter().find(|(known, _)| *known == dtype);
    if format.is_none() && asks(ffi::PyBUF_FORMAT) {
        let message = format!("the buffer protocol has no format for {dtype}: use DLPack");
        return Err(PyBufferError::new_err(message));
    }
    let mut span = 1;
    let is_fortran = (layout.shape().iter().zip(layout.strides())).all(|(&size, &step)| {
        let expected = span;
        span *= size;
        size == 1 || step == expected || layout.is_empty()
    });
    let suits = match () {
        () if !asks(ffi::PyBUF_STRIDES) || asks(ffi::PyBUF_C_CONTIGUOUS) => layout.is_contiguous(),
        () if asks(ffi::PyBUF_F_CONTIGUOUS) => is_fortran,
        () if asks(ffi::PyBUF_ANY_CONTIGUOUS) => is_fortran || layout.is_contiguous(),
        () => true,
    };
    if !suits {
        let message = format!("a tensor of {layout:?} is not contiguous in the order asked for");
        return Err(PyBufferError::new_err(message));
    }

    let rank = layout.shape().len();
    let shape = layout.shape().iter().map(|&size| size as isize);
    let axes: *mut Vec<isize> =
        Box::into_raw(Box::new(shape.chain(byte_strides(layout)).collect()));
    // SAFETY: `view` is writable, and `axes` holds `2 * rank` entries until `release` frees it.
    unsafe {
        let axes_from = |start, flag| match asks(flag) && rank > 0 {
            true => (*axes).as_mut_ptr().add(start),
            false => ptr::null_mut(),
        };
        let view = &mut *view;
        view.buf = match layout.is_empty() {
            true => ptr::dangling_mut::<u128>().cast(),
            false => data.cast(),
        };
        view.obj = owner.clone().into_ptr();
        view.len = layout.byte_len() as isize;
        view.itemsize = dtype.size() as isize;
        view.readonly = is_read_only.into();
        view.ndim = if asks(ffi::PyBUF_ND) {
            rank as c_int
        } else {
            1
        };
        view.format = match format {
            Some((_, name)) if asks(ffi::PyBUF_FORMAT) => name.as_ptr().cast_mut(),
            _ => ptr::null_mut(),
        };
        view.shape = axes_from(0, ffi::PyBUF_ND);
        view.strides = axes_from(rank, ffi::PyBUF_STRIDES);
        view.suboffsets = ptr::null_mut();
        view.internal = axes.cast::<c_void>();
    }
    Ok(())
}

/// Answers `__releasebuffer__`.
///
/// # Safety
///
/// [`export`] must have filled `view`, and it is released once.
pub unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `export` left this box there.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}
