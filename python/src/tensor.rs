//! A received tensor, as Python sees it.

use std::ffi::{c_int, c_void};

use pinlane::{
    Device, Layout, Stream,
    dlpack::{DLDevice, DLManagedTensor, DLManagedTensorVersioned, Owned},
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError, PyValueError},
    ffi,
    prelude::*,
    types::PyTuple,
};

use crate::{
    error::Result,
    interop::{Torch, buffer, capsule},
};

/// A tensor in an arena. It stays valid for as long as it, or any view of it, lives.
#[pyclass(frozen, module = "pinlane")]
pub struct Tensor(pub pinlane::Tensor);

impl Tensor {
    /// Keeps DLPack's contract: the consumer's stream waits for whatever still fills the tensor.
    fn hand_to_stream(&self, stream: Option<isize>) -> Result<()> {
        let handle = match (self.0.device().is_cpu(), stream) {
            (true, None) | (_, Some(-1)) => return Ok(()),
            (false, None) => 1,
            (false, Some(handle @ 1..)) => handle,
            (_, Some(handle)) => {
                let device = self.0.device();
                let message = format!("stream={handle} is not allowed for a tensor on {device}");
                return Err(PyValueError::new_err(message).into());
            }
        };
        // SAFETY: DLPack's consumer vouches for the stream that it names.
        let stream = unsafe { Stream::from_raw(handle as *mut c_void) };
        Ok(self.0.prepare_for(stream)?)
    }
}

/// A capsule of the kind asked for.
///
/// # Safety
///
/// As for [`Owned::export`].
unsafe fn export<'py>(
    py: Python<'py>,
    (data, layout, device): (*mut u8, &Layout, &Device),
    flags: Option<u64>,
    owner: impl Send + 'static,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match flags {
            Some(flags) => capsule::wrap::<DLManagedTensorVersioned>(
                py,
                Owned::export(data, layout, device, flags, owner),
            ),
            None => {
                capsule::wrap::<DLManagedTensor>(py, Owned::export(data, layout, device, 0, owner))
            }
        }
    }
}

#[pymethods]
impl Tensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The step along each axis, counted in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.layout().strides())
    }

    /// The type of the elements, such as `"float32"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    /// `"cpu"` or `"cuda:N"`.
    #[getter]
    fn device(&self) -> String {
        self.0.device().to_string()
    }

    /// The number of bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.layout().byte_len()
    }

    /// Whether it lies in an arena that is registered with a device.
    #[getter]
    fn is_pinned(&self) -> bool {
        self.0.is_pinned()
    }

    /// The address of the first element, on the host or on the device; 0 if it is empty.
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// NumPy asks for this only after the buffer protocol has failed, and would hide the failure.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let memory = pyo3::types::PyMemoryView::from(slf.as_any())
            .map_err(|cause| PyTypeError::new_err(cause.value(slf.py()).to_string()))?;
        let convert = if copy == Some(true) {
            "array"
        } else {
            "asarray"
        };
        (slf.py().import("numpy")?).call_method1(convert, (memory, dtype))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = DLDevice::of(&self.0.device());
        (device.device_type, device.device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        const HOST: (i32, i32) = (1, 0);
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        let (layout, device) = (self.0.layout(), self.0.device());
        let target = dl_device.unwrap_or(self.__dlpack_device__());
        if target == self.__dlpack_device__() && copy != Some(true) {
            self.hand_to_stream(stream)?;
            let memory = (self.0.as_ptr(), layout, &device);
            // SAFETY: a tensor's memory lives as long as any clone of it.
            return Ok(unsafe { export(py, memory, versioned.then_some(0), self.0.clone()) }?);
        }
        if target != HOST || copy == Some(false) {
            return Err(PyBufferError::new_err(format!(
                "a tensor on {device} cannot be given to DLPack device {target:?} with \
                 copy={copy:?}: only a copy to the host is offered"
            ))
            .into());
        }
        let layout = &Layout::new(layout.dtype(), layout.shape())?;
        // The widest element, for its alignment.
        let mut words = vec![0_u128; layout.byte_len().div_ceil(16)];
        bytemuck::cast_slice_mut(&mut words)[..layout.byte_len()]
            .copy_from_slice(&py.detach(|| self.0.to_bytes())?);
        let memory = (words.as_mut_ptr().cast(), layout, &Device::CPU);
        let flags = versioned.then_some(DLManagedTensorVersioned::IS_COPIED);
        // SAFETY: the vector holds the bytes, and moving it does not move them.
        Ok(unsafe { export(py, memory, flags, words) }?)
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let tensor = &slf.get().0;
        let device = tensor.device();
        if !device.is_cpu() {
            let message = format!("a tensor on {device} has no host buffer: use DLPack");
            return Err(PyBufferError::new_err(message));
        }
        // SAFETY: the object holds the tensor, which holds its memory.
        unsafe { buffer::export(view, flags, slf.as_any(), tensor.as_ptr(), tensor.layout()) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: the interpreter releases once what `__getbuffer__` filled.
        unsafe { buffer::release(view) }
    }

    fn __repr__(&self) -> String {
        format!(
            "<pinlane.Tensor {:?} on {}>",
            self.0.layout(),
            self.0.device()
        )
    }
}

/// The same memory as a torch tensor, for torch's current stream.
#[pyfunction]
pub fn to_torch<'py>(tensor: &Bound<'py, Tensor>) -> Result<Bound<'py, PyAny>> {
    let torch = Torch::get(tensor.py())?;
    let inner = &tensor.get().0;
    let device = inner.device();
    if device.is_cuda() {
        inner.prepare_for(torch.current_stream(tensor.py(), &device)?)?;
    }
    let (data, layout) = (inner.as_ptr(), inner.layout());
    // SAFETY: the owner and the anchor each hold a clone, and so the memory.
    Ok(unsafe { torch.wrap(data, layout, &device, inner.clone(), tensor.as_any()) }?)
}
