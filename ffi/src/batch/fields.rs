//! Adding tensors and plain values to a batch.

use std::ffi::{c_char, c_void};
use std::ptr;

use pinlane::dlpack::{DLManagedTensorVersioned, Managed, View};
use pinlane::{Layout, Result, Stream, Strided, TensorMut, Value};

use super::dtype::{layout, pinlane_dtype};
use super::writing::{add, pinlane_batch_mut};
use crate::boundary::{fault, guard, need, owned_slice, slice, text};
use crate::status::{pinlane_bool, pinlane_status};

/// The body of a function that adds a tensor for its caller to fill.
///
/// # Safety
/// `name` is null or a C string.
#[inline(always)]
unsafe fn add_room<'a, 'b>(
    batch: Option<&mut pinlane_batch_mut<'a, 'b>>,
    name: *const c_char,
    data: Option<&mut *mut c_void>,
    reserve: impl FnOnce(&mut pinlane_batch_mut<'a, 'b>) -> Result<TensorMut>,
) -> Result<()> {
    need!(data);
    let mut address = ptr::null_mut();
    let make = |batch: &mut _| {
        let mut tensor = reserve(batch)?;
        address = tensor.as_mut_ptr();
        Ok(tensor.into())
    };
    // SAFETY: the caller's promise.
    unsafe { add(batch, name, make) }?;
    *data = address.cast();
    Ok(())
}

fn copy(batch: &mut pinlane_batch_mut, source: &Strided<'_>) -> Result<Value<TensorMut>> {
    let mut tensor = batch.reserve(source.layout().clone())?;
    tensor.copy_from(source)?;
    Ok(tensor.into())
}

/// Adds a host tensor in C order, and gives its address to fill, from any number of threads. It
/// starts with arbitrary values, on a 64-byte boundary. The address is NULL if it has no elements.
///
/// Ownership: `*data` is borrowed until the batch is sent or discarded, or its dataset's callback
/// returns. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_tensor(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    data: Option<&mut *mut c_void>,
) -> pinlane_status {
    // SAFETY: the header asks for a C string and `rank` sizes.
    guard(|| unsafe {
        add_room(batch, name, data, |it| {
            it.reserve(layout(dtype, rank, shape)?)
        })
    })
}

/// As pinlane_batch_mut_tensor, on `device`, such as "cuda:0" or "cpu", for work on `stream` to
/// fill. `strides` count elements and leave no gaps, as for channels last; NULL is C order.
///
/// Where CUDA IPC is proven, the tensor lies in the receiver's memory and is never copied. Elsewhere
/// the send downloads it, and the receiver uploads it again.
///
/// Ownership: as pinlane_batch_mut_tensor; `stream`, a CUstream or cudaStream_t, must last until
/// the batch has been sent or discarded. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_tensor_on(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    device: *const c_char,
    stream: *mut c_void,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    strides: *const usize,
    data: Option<&mut *mut c_void>,
) -> pinlane_status {
    // SAFETY: the header asks for C strings, a live stream, and `rank` sizes and strides.
    guard(|| unsafe {
        add_room(batch, name, data, |batch| {
            let mut layout = layout(dtype, rank, shape)?;
            if !strides.is_null() {
                let strides = slice("strides", strides, rank)?;
                layout = Layout::with_strides(layout.dtype(), layout.shape(), strides)?;
            }
            let device = text("device", device)?.parse()?;
            batch.reserve_on(&device, layout, Stream::from_raw(stream))
        })
    })
}

/// Adds a copy of a host array in C order. A large one is copied past the cache.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_copy(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    source: *const c_void,
) -> pinlane_status {
    // SAFETY: the header asks for a C string, `rank` sizes, and the elements that they count.
    guard(|| unsafe {
        add(batch, name, |batch| {
            let layout = layout(dtype, rank, shape)?;
            let bytes = slice("source", source.cast(), layout.byte_len())?;
            let mut tensor = batch.reserve(layout)?;
            tensor.write_at(0, bytes)?;
            Ok(tensor.into())
        })
    })
}

/// Adds a copy of a DLPack tensor, and returns when the copy is complete. A host tensor may have any
/// strides, and arrives in C order. A CUDA tensor must have no gaps, keeps its strides, and is
/// copied on its device, after the work on `stream`.
///
/// Ownership: `source` stays the caller's, and its deleter is not called. `stream` must last until
/// the batch has been sent or discarded. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_copy_dlpack(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    source: Option<&DLManagedTensorVersioned>,
    stream: *mut c_void,
) -> pinlane_status {
    // SAFETY: the header asks for a C string, a live stream and a valid tensor, which outlasts the
    // copy because this waits for it.
    guard(|| unsafe {
        add(batch, name, |batch| {
            need!(source);
            let view = View::of(source.tensor()?)?;
            if view.device().is_cpu() {
                return copy(batch, &view.strided()?);
            }
            let (sender, wait) = batch.channel()?;
            let (from, layout) = (view.as_ptr().cast(), view.dense_layout()?);
            let stream = Stream::from_raw(stream);
            let tensor = sender.copy_from_device(view.device(), from, layout, stream, wait)?;
            tensor.synchronize()?;
            Ok(tensor.into())
        })
    })
}

/// Adds nothing, as a value.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_none(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { add(batch, name, |_| Ok(Value::None)) })
}

/// Adds a boolean.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_bool(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    flag: pinlane_bool,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { add(batch, name, |_| Ok(Value::Bool(flag != 0))) })
}

/// Adds an integer.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_int(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    number: i64,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { add(batch, name, |_| Ok(Value::Int(number))) })
}

/// Adds a floating-point number.
///
/// Ownership: none. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_float(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    number: f64,
) -> pinlane_status {
    // SAFETY: the header asks for a C string.
    guard(|| unsafe { add(batch, name, |_| Ok(Value::Float(number))) })
}

/// A copy of bytes that will travel in the manifest.
///
/// # Safety
/// `start` is null or addresses `len` bytes.
unsafe fn inline_bytes(
    batch: &mut pinlane_batch_mut,
    name: &str,
    start: *const u8,
    len: usize,
) -> Result<Vec<u8>> {
    let too_long = |cause| fault!(InvalidInput, "`{name}` has {len} bytes: {cause}");
    batch.draft()?.check_room_for(len).map_err(too_long)?;
    // SAFETY: the caller's promise.
    unsafe { owned_slice(name, start, len) }
}

/// Adds `len` bytes of text.
///
/// Ownership: `text` is copied. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_str(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    text: *const c_char,
    len: usize,
) -> pinlane_status {
    let not_utf8 = |error| fault!(InvalidInput, "`text` is not UTF-8: {error}");
    // SAFETY: the header asks for a C string and `len` bytes.
    guard(|| unsafe {
        add(batch, name, |batch| {
            let text = String::from_utf8(inline_bytes(batch, "text", text.cast(), len)?);
            text.map(Value::Str).map_err(not_utf8)
        })
    })
}

/// Adds `len` bytes, which travel in the manifest. Large data belongs in a tensor.
///
/// Ownership: `data` is copied. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_batch_mut_bytes(
    batch: Option<&mut pinlane_batch_mut>,
    name: *const c_char,
    data: *const c_void,
    len: usize,
) -> pinlane_status {
    // SAFETY: the header asks for a C string and `len` bytes.
    guard(|| unsafe {
        add(batch, name, |batch| {
            inline_bytes(batch, "data", data.cast(), len).map(Value::Bytes)
        })
    })
}
