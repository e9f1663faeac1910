//! torch's tensors, through DLPack's C exchange API where torch has it.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr,
};

use pinlane::{
    DType, Device, Layout, Stream,
    dlpack::{
        DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor, Owned, View,
    },
};
use pyo3::{
    exceptions::PyRuntimeError,
    ffi, intern,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyCapsule, PyDict, PyTuple},
};

use super::{
    capsule::{self, Capsule},
    torch_flags::Offsets,
};
use crate::error::Result;

/// `DLPackExchangeAPI`. A function returns 0, or sets a Python exception.
#[derive(Clone, Copy)]
#[repr(C)]
struct Exchange {
    version: DLPackVersion,
    _previous: usize,
    _allocate: usize,
    _managed_from_object: usize,
    to_object:
        unsafe extern "C" fn(*mut DLManagedTensorVersioned, *mut *mut ffi::PyObject) -> c_int,
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut DLTensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

impl Exchange {
    fn of(tensor_type: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?;
        let capsule = capsule.cast::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: the version comes first, and fixes the layout of a table that is never freed.
        unsafe {
            let major = table.cast::<DLPackVersion>().read().major;
            (major == DLPackVersion::CURRENT.major).then(|| table.cast::<Self>().read())
        }
    }
}

/// The parts of torch that the native module calls.
pub struct Torch {
    module: Py<PyModule>,
    tensor_type: Py<PyAny>,
    offsets: PyOnceLock<Option<Offsets>>,
    untyped_storage: Py<PyAny>,
    empty: Py<PyAny>,
    /// For each of `dtypes`, the keywords with which `empty` makes a host tensor.
    host_options: Vec<Py<PyDict>>,
    /// Whether this torch lets a tensor name its axes.
    has_named_axes: bool,
    exchange: Option<Exchange>,
    /// `to_dlpack`, which unlike `Tensor.__dlpack__` runs no Python code.
    to_capsule: Py<PyAny>,
    from_capsule: Py<PyAny>,
    stack: Py<PyAny>,
    /// The dtypes that this torch can exchange through DLPack.
    dtypes: Vec<DType>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// Imports torch.
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let tensor_type = module.getattr("Tensor")?;
            let to_capsule = py.import("torch.utils.dlpack")?.getattr("to_dlpack")?;
            let from_capsule = module.getattr("_C")?.getattr("_from_dlpack")?;
            let functions = module.getattr("_C")?.getattr("_VariableFunctions")?;
            let (empty, host) = (
                functions.getattr("empty")?,
                module.call_method1("device", ("cpu",))?,
            );
            let options_if_known = |dtype: DType| -> PyResult<_> {
                let options = [("dtype", &module.getattr(dtype.name())?), ("device", &host)];
                let options = options.into_py_dict(py)?;
                // Making a tensor of `complex32` warns that the dtype is experimental.
                if dtype != DType::Complex32 {
                    let tensor = empty.call((0,), Some(&options))?;
                    from_capsule.call1((to_capsule.call1((tensor,))?,))?;
                }
                Ok((dtype, options.unbind()))
            };
            let known = DType::ALL
                .iter()
                .filter_map(|&it| options_if_known(it).ok());
            let (dtypes, host_options) = known.unzip();
            Ok(Self {
                dtypes,
                host_options,
                to_capsule: to_capsule.unbind(),
                from_capsule: from_capsule.unbind(),
                stack: functions.getattr("stack")?.unbind(),
                empty: empty.unbind(),
                offsets: PyOnceLock::new(),
                untyped_storage: tensor_type.getattr("untyped_storage")?.unbind(),
                has_named_axes: tensor_type.hasattr("has_names")?,
                exchange: Exchange::of(&tensor_type),
                tensor_type: tensor_type.unbind(),
                module: module.unbind(),
            })
        })
    }

    /// As [`get`](Self::get), if the program has imported torch.
    pub fn if_imported(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        let is_imported =
            TORCH.get(py).is_some() || py.import("sys")?.getattr("modules")?.contains("torch")?;
        is_imported.then(|| Self::get(py)).transpose()
    }

    /// The dtypes that this torch can exchange through DLPack.
    pub fn dtypes(&self) -> &[DType] {
        &self.dtypes
    }

    /// Whether this torch can wrap a tensor of `dtype` on `device`.
    pub fn can_hold(&self, py: Python<'_>, dtype: DType, device: &Device) -> PyResult<bool> {
        let has_cuda = || {
            let cuda = self.module.bind(py).getattr(intern!(py, "cuda"))?;
            cuda.call_method0(intern!(py, "is_available"))?.is_truthy()
        };
        Ok(self.dtypes.contains(&dtype) && (device.is_cpu() || has_cuda()?))
    }

    /// Whether `object` is a tensor, and of no subclass.
    #[inline]
    pub fn is_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        object.get_type_ptr().cast() == self.tensor_type.as_ptr()
    }

    /// Whether any of these tensors of `dtype` is more than its bytes. DLPack tells none of this.
    pub fn any_has_flags(
        &self,
        py: Python<'_>,
        tensors: &[Bound<'_, PyAny>],
        dtype: DType,
    ) -> PyResult<bool> {
        use DType::*;
        let is_integer = matches!(dtype, Bool | U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64);
        let is_complex = matches!(dtype, Complex32 | Complex64 | Complex128);
        let offsets = (self.offsets).get_or_init(py, || Offsets::find(self.module.bind(py)));
        for tensor in tensors {
            assert!(self.is_tensor(tensor));
            // SAFETY: the assertion has shown that the object is a tensor.
            let known = offsets
                .as_ref()
                .map(|offsets| unsafe { offsets.read(tensor) });
            let (has_no_sign, needs_no_gradient) = known.unwrap_or_default();
            let says = |method| tensor.call_method0(method)?.is_truthy();
            if !has_no_sign
                && (says(intern!(py, "is_neg"))?
                    || is_complex && says(intern!(py, "is_conj"))?
                    || self.has_named_axes && says(intern!(py, "has_names"))?)
                || !(needs_no_gradient || is_integer)
                    && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether torch has DLPack's exchange API. Without it, [`read`](Self::read) takes over a
    /// microsecond.
    pub fn describes_quickly(&self) -> bool {
        self.exchange.is_some_and(|it| it.describe.is_some())
    }

    /// Has torch stack `samples` into `out`. Returns `false` if torch refuses, or would cast one.
    pub fn stack_into<'py>(
        &self,
        samples: &[Bound<'py, PyAny>],
        out: Bound<'py, PyAny>,
    ) -> PyResult<bool> {
        let py = out.py();
        let dtype = out.getattr(intern!(py, "dtype"))?;
        for sample in samples {
            if !sample.getattr(intern!(py, "dtype"))?.is(&dtype) {
                return Ok(false);
            }
        }
        let options = [(intern!(py, "out"), out)].into_py_dict(py)?;
        match (self.stack.bind(py)).call((PyTuple::new(py, samples)?,), Some(&options)) {
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// A new host tensor in torch's own memory, and the outcome of `fill`, which writes its bytes.
    pub fn make<'py, R>(
        &self,
        py: Python<'py>,
        layout: &Layout,
        fill: impl FnOnce(&mut [u8]) -> Result<R>,
    ) -> Result<(Bound<'py, PyAny>, R)> {
        let failed = || {
            let message = format!("torch did not make a host tensor of {layout:?}");
            PyRuntimeError::new_err(message)
        };
        let at = self.dtypes.iter().position(|&it| it == layout.dtype());
        let options = self.host_options[at.ok_or_else(failed)?].bind(py);
        let shape = PyTuple::new(py, layout.shape())?;
        let tensor = self.empty.bind(py).call((shape,), Some(options))?;
        if !self.is_tensor(&tensor) {
            return Err(failed().into());
        }
        let filled = self.read(&tensor, |view| {
            if layout.is_empty() || view.layout() != layout || view.as_bytes().is_none() {
                return Err(failed().into());
            }
            let (data, len) = (view.as_ptr().cast_mut(), layout.byte_len());
            // SAFETY: torch has just allocated these bytes, and nothing else refers to them.
            fill(unsafe { std::slice::from_raw_parts_mut(data, len) })
        })?;
        Ok((tensor, filled))
    }

    /// Lends a tensor's memory to `visit`, which must not let Python code run.
    #[inline]
    pub fn read<R>(
        &self,
        tensor: &Bound<'_, PyAny>,
        visit: impl FnOnce(View<'_>) -> Result<R>,
    ) -> Result<R> {
        match self.describe(tensor)? {
            // SAFETY: the description is valid during the visit.
            Some(description) => visit(unsafe { View::of(&description) }?),
            None => visit(Capsule(self.to_capsule.bind(tensor.py()).call1((tensor,))?).view()?),
        }
    }

    /// Like `read`, but only for a tensor that is `row` on the host, which is much cheaper to check.
    #[inline]
    pub fn read_like<R>(
        &self,
        tensor: &Bound<'_, PyAny>,
        row: &Layout,
        visit: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        let description = self.describe(tensor).ok()??;
        // SAFETY: the description is valid during the visit.
        unsafe { View::bytes_if(&description, row) }.map(visit)
    }

    /// Valid until the tensor is changed, which the GIL holds off. `None` if torch cannot do it.
    #[inline]
    fn describe(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<DLTensor>> {
        let Some(describe) = self.exchange.and_then(|exchange| exchange.describe) else {
            return Ok(None);
        };
        assert!(self.is_tensor(tensor));
        let mut description = MaybeUninit::uninit();
        // SAFETY: the object is a tensor. On success the description is filled.
        unsafe {
            if describe(tensor.as_ptr(), description.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            Ok(Some(description.assume_init()))
        }
    }

    /// The stream on which torch now queues work for a CUDA device.
    pub fn current_stream(&self, py: Python<'_>, device: &Device) -> PyResult<Stream> {
        let cuda = self.module.bind(py).getattr(intern!(py, "cuda"))?;
        cuda.call_method0(intern!(py, "init"))?;
        let mut handle = ptr::null_mut();
        if let Some(exchange) = self.exchange {
            let DLDevice {
                device_type,
                device_id,
            } = DLDevice::of(device);
            // SAFETY: the GIL is held, and `handle` is writable.
            if unsafe { (exchange.current_stream)(device_type, device_id, &mut handle) } != 0 {
                return Err(PyErr::fetch(py));
            }
        } else {
            let stream = cuda.call_method1("current_stream", (device.index(),))?;
            handle = stream.getattr("cuda_stream")?.extract::<usize>()? as *mut c_void;
        }
        // SAFETY: torch never destroys the streams of its pool.
        Ok(unsafe { Stream::from_raw(handle) })
    }

    /// A tensor with a storage of its own over `data`.
    ///
    /// `share_memory_()` swaps a storage's memory and runs the deleter at once, although NumPy
    /// views may still point at it. Those keep the storage, so the storage keeps `anchor`.
    ///
    /// # Safety
    ///
    /// `data` must address `layout` on `device` while either `owner` or `anchor` lives.
    pub unsafe fn wrap<'py>(
        &self,
        data: *mut u8,
        layout: &Layout,
        device: &Device,
        owner: impl Send + 'static,
        anchor: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = anchor.py();
        let tensor = if let Some(exchange) = self.exchange {
            let mut object = ptr::null_mut();
            // SAFETY: the caller vouches for the memory. torch takes the export; if it fails, it
            // does not say whether it did, so the export is left alone.
            unsafe {
                let export = Owned::export(data, layout, device, 0, owner).into_raw();
                if (exchange.to_object)(export.as_ptr(), &mut object) != 0 {
                    return Err(PyErr::fetch(py));
                }
                Bound::from_owned_ptr_or_err(py, object)?
            }
        } else {
            // SAFETY: the caller vouches for the memory.
            let export =
                unsafe { Owned::<DLManagedTensor>::export(data, layout, device, 0, owner) };
            let arguments = (capsule::wrap(py, export)?,);
            self.from_capsule.bind(py).call1(arguments)?
        };
        let storage = self.untyped_storage.bind(py).call1((&tensor,))?;
        storage.setattr(intern!(py, "_pinlane_block"), anchor)?;
        // Older torch lets the collector clear the attributes of a storage that only garbage refers
        // to in Python, although tensors still use it.
        // SAFETY: the object is alive, and a tracked one may be untracked at any time.
        unsafe {
            if ffi::PyObject_GC_IsTracked(storage.as_ptr()) != 0 {
                ffi::PyObject_GC_UnTrack(storage.as_ptr().cast());
            }
        }
        Ok(tensor)
    }
}
