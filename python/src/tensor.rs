//! A received tensor, as Python sees it.

use std::ffi::{c_int, c_void};

use pinlane::{
    DType, Device, Layout, Stream, bf16,
    dlpack::{DLDevice, DLManagedTensor, DLManagedTensorVersioned, Owned},
    f16,
};
use pyo3::{
    IntoPyObjectExt,
    basic::CompareOp,
    exceptions::{PyBufferError, PyTypeError, PyValueError},
    ffi,
    prelude::*,
    types::{PyComplex, PyInt, PyString, PyTuple},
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

/// One element of `dtype` as a Python number.
fn number<'py>(py: Python<'py>, dtype: DType, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    use bytemuck::pod_read_unaligned as read;
    let complex =
        |[real, imaginary]: [f64; 2]| Ok(PyComplex::from_doubles(py, real, imaginary).into_any());
    match dtype {
        DType::Bool => (bytes != [0]).into_bound_py_any(py),
        DType::U8 => read::<u8>(bytes).into_bound_py_any(py),
        DType::U16 => read::<u16>(bytes).into_bound_py_any(py),
        DType::U32 => read::<u32>(bytes).into_bound_py_any(py),
        DType::U64 => read::<u64>(bytes).into_bound_py_any(py),
        DType::I8 => read::<i8>(bytes).into_bound_py_any(py),
        DType::I16 => read::<i16>(bytes).into_bound_py_any(py),
        DType::I32 => read::<i32>(bytes).into_bound_py_any(py),
        DType::I64 => read::<i64>(bytes).into_bound_py_any(py),
        DType::F16 => read::<f16>(bytes).to_f64().into_bound_py_any(py),
        DType::BF16 => read::<bf16>(bytes).to_f64().into_bound_py_any(py),
        DType::F32 => read::<f32>(bytes).into_bound_py_any(py),
        DType::F64 => read::<f64>(bytes).into_bound_py_any(py),
        DType::Complex32 => complex(read::<[f16; 2]>(bytes).map(f16::to_f64)),
        DType::Complex64 => complex(read::<[f32; 2]>(bytes).map(f64::from)),
        DType::Complex128 => complex(read(bytes)),
        _ => Err(PyTypeError::new_err(format!(
            "pinlane has no arithmetic for {dtype}: convert the tensor with torch.from_dlpack"
        ))),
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

    /// Whether other processes may be reading the same memory, so that nothing may write to it.
    #[getter]
    fn is_read_only(&self) -> bool {
        self.0.is_read_only()
    }

    /// The address of the first element, on the host or on the device; 0 if it is empty.
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The only element, as a Python number.
    pub fn item<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        if self.0.layout().len() != 1 {
            return Err(PyValueError::new_err(format!(
                "a tensor of {:?} is not one number: convert it with numpy.asarray or \
                 torch.from_dlpack, or give the Receiver the option arrays=",
                self.0.layout()
            ))
            .into());
        }
        let bytes = py.detach(|| self.0.to_bytes())?;
        Ok(number(py, self.0.dtype(), &bytes)?)
    }

    fn __bool__(&self, py: Python<'_>) -> Result<bool> {
        Ok(self.item(py)?.is_truthy()?)
    }

    // Without these two, `int` and `float` would parse the tensor's bytes as text.
    fn __int__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(py.get_type::<PyInt>().call1((self.item(py)?,))?)
    }

    fn __float__(&self, py: Python<'_>) -> Result<f64> {
        Ok(self.item(py)?.extract()?)
    }

    /// Compares a tensor of one element as that number, and refuses any other.
    fn __richcmp__<'py>(
        &self,
        other: &Bound<'py, PyAny>,
        operator: CompareOp,
    ) -> Result<Bound<'py, PyAny>> {
        let py = other.py();
        if other.is_none() || other.is_instance_of::<PyString>() {
            return Ok(py.NotImplemented().into_bound(py));
        }
        Ok(self.item(py)?.rich_compare(other, operator)?)
    }

    /// By identity, as torch's tensors are hashed.
    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr()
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
        // torch ignores DLPack's read-only flag, so only a consumer that insists gets such a view.
        let is_read_only = self.0.is_read_only();
        let must_copy = is_read_only && device.is_cpu() && !(versioned && copy == Some(false));
        if target == self.__dlpack_device__() && copy != Some(true) && !must_copy {
            let flags = DLManagedTensorVersioned::READ_ONLY * u64::from(is_read_only);
            self.hand_to_stream(stream)?;
            let memory = (self.0.as_ptr(), layout, &device);
            // SAFETY: a tensor's memory lives as long as any clone of it.
            return Ok(unsafe { export(py, memory, versioned.then_some(flags), self.0.clone()) }?);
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
        buffer::refuse_shapeless_writer(slf.py(), flags)?;
        let (data, is_read_only) = (tensor.as_ptr(), tensor.is_read_only());
        // SAFETY: the object holds the tensor, which holds its memory.
        unsafe {
            buffer::export(
                view,
                flags,
                slf.as_any(),
                data,
                tensor.layout(),
                is_read_only,
            )
        }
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

/// The names of the dtypes that the installed torch can exchange with pinlane.
#[pyfunction]
pub fn torch_dtypes(py: Python<'_>) -> PyResult<Vec<&'static str>> {
    Ok(Torch::get(py)?
        .dtypes()
        .iter()
        .map(|it| it.name())
        .collect())
}
