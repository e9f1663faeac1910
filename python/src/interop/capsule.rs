//! DLPack capsules, of both kinds and in both directions.

use std::{ffi::CStr, ptr::NonNull};

use pinlane::dlpack::{DLManagedTensor, DLManagedTensorVersioned, Managed, Owned, View};
use pyo3::{exceptions::PyTypeError, ffi, intern, prelude::*, types::PyDict};

use crate::error::Result;

/// A managed tensor that can lie in a capsule.
pub trait Kind: Managed {
    const NAME: &CStr;
}

impl Kind for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
}

impl Kind for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// The tensor in a capsule that no consumer has renamed.
///
/// # Safety
///
/// `capsule` must be an object, and the GIL held.
unsafe fn contents<M: Kind>(capsule: *mut ffi::PyObject) -> Option<NonNull<M>> {
    // SAFETY: the first call sets no exception, and then the second cannot fail.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0)
            .then(|| NonNull::new(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast()))?
    }
}

unsafe extern "C" fn destroy<M: Kind>(capsule: *mut ffi::PyObject) {
    // SAFETY: the interpreter passes the capsule, which owns its tensor until it is renamed.
    drop(unsafe { contents::<M>(capsule).map(|managed| Owned::from_raw(managed)) });
}

/// Puts a tensor in a capsule.
pub fn wrap<M: Kind>(py: Python<'_>, tensor: Owned<M>) -> PyResult<Bound<'_, PyAny>> {
    let managed = tensor.into_raw();
    // SAFETY: the name is static, and the capsule takes the tensor unless it cannot be made.
    unsafe {
        let capsule = ffi::PyCapsule_New(
            managed.as_ptr().cast(),
            M::NAME.as_ptr(),
            Some(destroy::<M>),
        );
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(Owned::from_raw(managed)))
    }
}

/// A producer's capsule. It is never consumed, so its own destructor releases the tensor.
pub struct Capsule<'py>(pub Bound<'py, PyAny>);

impl<'py> Capsule<'py> {
    /// Asks `producer` for its memory. A CUDA producer makes the legacy stream wait for it.
    pub fn of(producer: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = producer.py();
        let options = PyDict::new(py);
        let device = producer.call_method0(intern!(py, "__dlpack_device__"))?;
        if device.get_item(0)?.eq(2)? {
            options.set_item(intern!(py, "stream"), 1)?;
        }
        let export = producer.getattr(intern!(py, "__dlpack__"))?;
        let versioned = options.copy()?;
        versioned.set_item(intern!(py, "max_version"), (1, 1))?;
        match export.call((), Some(&versioned)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                export.call((), Some(&options))
            }
            capsule => capsule,
        }
        .map(Self)
    }

    pub fn view(&self) -> Result<View<'_>> {
        // SAFETY: a capsule of either name holds that struct, valid for as long as the capsule.
        unsafe {
            if let Some(managed) = contents::<DLManagedTensorVersioned>(self.0.as_ptr()) {
                return Ok(View::of(managed.as_ref().tensor()?)?);
            }
            if let Some(managed) = contents::<DLManagedTensor>(self.0.as_ptr()) {
                return Ok(View::of(managed.as_ref().tensor()?)?);
            }
        }
        let message = format!("__dlpack__ returned {:?}, not a DLPack capsule", self.0);
        Err(PyTypeError::new_err(message).into())
    }
}
