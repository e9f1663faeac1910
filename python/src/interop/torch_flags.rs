//! A quick proof that a torch tensor is not negated, conjugated or in need of a gradient.
//!
//! Asking torch costs more than copying a small sample. The answers follow from two words of its
//! `TensorImpl`: the dispatch keys, and the pointer to the autograd record. Their places are found
//! by experiment on the torch that is loaded. If that fails, or the words are not those of a plain
//! tensor, torch is asked.

use pyo3::{prelude::*, types::IntoPyDict};

/// torch asserts that a `TensorImpl` has no more words than this.
const MAX_WORDS: usize = 26;

/// Places are counted in words.
pub struct Places {
    /// Of the pointer to the `TensorImpl`, in the Python object.
    inner: usize,
    keys: usize,
    autograd: usize,
    plain_keys: usize,
}

/// # Safety
///
/// `start` must point to a live object of more than `place` words.
#[inline]
unsafe fn word(start: usize, place: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::with_exposed_provenance::<usize>(start)
            .add(place)
            .read()
    }
}

impl Places {
    pub fn find(torch: &Bound<'_, PyModule>) -> Option<Self> {
        let tensor_type = torch.getattr("Tensor").ok()?;
        let make = |dtype: &str| {
            let options = [("dtype", torch.getattr(dtype).ok()?)];
            let options = options.into_py_dict(torch.py()).ok()?;
            options.set_item("device", "cpu").ok()?;
            torch.call_method("empty", (2,), Some(&options)).ok()
        };
        let keys_of = |tensor: &Bound<'_, PyAny>| -> Option<usize> {
            let keys = (torch.getattr("_C").ok()?).call_method1("_dispatch_keys", (tensor,));
            keys.ok()?.call_method0("raw_repr").ok()?.extract().ok()
        };
        let plain = make("float32")?;
        let negated = make("int64")?.call_method0("_neg_view").ok()?;
        let conjugated = make("complex64")?.call_method0("conj").ok()?;
        let trained = make("float32")?;
        let probes = [&plain, &negated, &conjugated, &trained];
        if !probes.iter().all(|it| it.get_type().is(&tensor_type)) {
            return None;
        }

        let size: usize = tensor_type.getattr("__basicsize__").ok()?.extract().ok()?;
        let inner_of = |tensor: &Bound<'_, PyAny>| tensor.getattr("_cdata").ok()?.extract().ok();
        let (object, address) = (trained.as_ptr().expose_provenance(), inner_of(&trained)?);
        let plain_keys = keys_of(&plain)?;
        // SAFETY: the first search stays in the Python object. The second ends at the dispatch keys,
        // which every `TensorImpl` has, and the rest is read from before them.
        unsafe {
            let inner = (0..size / size_of::<usize>()).find(|&at| word(object, at) == address)?;
            let keys = (0..MAX_WORDS).find(|&at| word(address, at) == plain_keys)?;
            let nulls: Vec<usize> = (0..keys).filter(|&at| word(address, at) == 0).collect();
            trained.call_method0("requires_grad_").ok()?;
            let mut changed = nulls.into_iter().filter(|&at| word(address, at) != 0);
            let autograd = changed.next().filter(|_| changed.next().is_none())?;
            for probe in probes {
                let address = word(probe.as_ptr().expose_provenance(), inner);
                if address != inner_of(probe)? || word(address, keys) != keys_of(probe)? {
                    return None;
                }
            }
            let places = Self {
                inner,
                keys,
                autograd,
                plain_keys,
            };
            let is_true = places.read(&plain) == (true, true)
                && !places.read(&negated).0
                && !places.read(&conjugated).0
                && !places.read(&trained).1;
            is_true.then_some(places)
        }
    }

    /// Whether it is sure to have no lazy sign, and whether it is sure to need no gradient.
    ///
    /// # Safety
    ///
    /// `tensor` must be a `torch.Tensor`.
    #[inline]
    pub unsafe fn read(&self, tensor: &Bound<'_, PyAny>) -> (bool, bool) {
        // SAFETY: all tensors have the layout of the probes, and each owns its `TensorImpl`.
        unsafe {
            let inner = word(tensor.as_ptr().expose_provenance(), self.inner);
            (
                word(inner, self.keys) == self.plain_keys,
                word(inner, self.autograd) == 0,
            )
        }
    }
}
