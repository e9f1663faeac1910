//! A quick proof that a torch tensor is not negated, conjugated or in need of a gradient.
//!
//! Asking torch costs more than copying a small sample. The answers follow from two words of its
//! `TensorImpl`: the dispatch keys, and the pointer to the autograd record. They are read only on
//! the versions of torch that the tests cover, and only after probes have shown them to be where
//! those versions keep them. Otherwise, and for any tensor that is not plain, torch is asked.

use pyo3::{prelude::*, types::IntoPyDict};

/// Each tested release of torch, and the word of its `TensorImpl` that holds the dispatch keys.
const KEYS_WORDS: [(&str, usize); 3] = [("2.4", 22), ("2.11", 22), ("2.16", 21)];
/// The word of a `TensorImpl` that points to the autograd record, in all of those.
const AUTOGRAD_WORD: usize = 3;

/// How to find the two words from a Python tensor.
pub struct Offsets {
    /// The word of the Python object that points to the `TensorImpl`.
    inner: usize,
    /// The word of the `TensorImpl` that holds the dispatch keys.
    keys: usize,
    /// The dispatch keys of a dense host tensor with no lazy sign.
    plain_keys: usize,
}

/// `None` unless `version` is a tested release, such as `2.11.0+cpu`. A nightly build is not.
fn keys_word(version: &str) -> Option<usize> {
    let (release, patch) = version.split('+').next()?.rsplit_once('.')?;
    let (_, word) = KEYS_WORDS.iter().find(|(tested, _)| *tested == release)?;
    (patch.parse::<u32>().is_ok() && cfg!(target_pointer_width = "64")).then_some(*word)
}

/// # Safety
///
/// `start` must point to a live object of more than `index` words.
#[inline]
unsafe fn word(start: usize, index: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        std::ptr::with_exposed_provenance::<usize>(start)
            .add(index)
            .read()
    }
}

impl Offsets {
    pub fn find(torch: &Bound<'_, PyModule>) -> Option<Self> {
        let version: String = torch.getattr("__version__").ok()?.extract().ok()?;
        let keys = keys_word(&version)?;
        let tensor_type = torch.getattr("Tensor").ok()?;
        let make = |dtype: &str| {
            let options = [("dtype", torch.getattr(dtype).ok()?)];
            let options = options.into_py_dict(torch.py()).ok()?;
            options.set_item("device", "cpu").ok()?;
            torch.call_method("empty", (2,), Some(&options)).ok()
        };
        let plain = make("float32")?;
        let negated = make("int64")?.call_method0("_neg_view").ok()?;
        let conjugated = make("complex64")?.call_method0("conj").ok()?;
        let trained = make("float32")?.call_method0("requires_grad_").ok()?;
        let probes = [&plain, &negated, &conjugated, &trained];
        if !probes.iter().all(|it| it.get_type().is(&tensor_type)) {
            return None;
        }

        let size: usize = tensor_type.getattr("__basicsize__").ok()?.extract().ok()?;
        let inner_of =
            |tensor: &Bound<'_, PyAny>| tensor.getattr("_cdata").ok()?.extract::<usize>().ok();
        let (object, address) = (trained.as_ptr().expose_provenance(), inner_of(&trained)?);
        // SAFETY: the search stays inside the Python object. Each `TensorImpl` is read only after
        // torch has confirmed its address, and a tested version's holds the word `keys`.
        unsafe {
            let inner = (0..size / size_of::<usize>()).find(|&at| word(object, at) == address)?;
            let keys_of = |probe: &Bound<'_, PyAny>| {
                let address = word(probe.as_ptr().expose_provenance(), inner);
                (address == inner_of(probe)?).then(|| word(address, keys))
            };
            let plain_keys = keys_of(&plain)?;
            let adds_one_key = |probe| Some((keys_of(probe)? ^ plain_keys).is_power_of_two());
            let offsets = Self {
                inner,
                keys,
                plain_keys,
            };
            let is_true = adds_one_key(&negated)?
                && adds_one_key(&conjugated)?
                && offsets.read(&plain) == (true, true)
                && offsets.read(&trained) == (true, false);
            is_true.then_some(offsets)
        }
    }

    /// Whether a tensor is sure to have no lazy sign, and whether it is sure to need no gradient.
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
                word(inner, AUTOGRAD_WORD) == 0,
            )
        }
    }
}
