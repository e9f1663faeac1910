//! A batch's indices as a pickle. The usual list of small integers needs no pickler.

use pyo3::{
    intern,
    prelude::*,
    types::{PyBytes, PyInt, PyList},
};

// Pickle's opcodes: protocol 2, an empty list and a mark; a 32-bit integer; append all and stop.
const HEAD: &[u8] = b"\x80\x02](";
const INTEGER: u8 = b'J';
const TAIL: &[u8] = b"e.";

/// The pickle of a list of 32-bit integers, or `None` for anything else.
#[pyfunction]
pub fn pickle_indices(indices: &Bound<'_, PyAny>) -> Option<Vec<u8>> {
    let indices = indices.cast_exact::<PyList>().ok()?;
    let mut pickle = Vec::with_capacity(HEAD.len() + 5 * indices.len() + TAIL.len());
    pickle.extend_from_slice(HEAD);
    for index in indices {
        let index: i32 = index.cast_exact::<PyInt>().ok()?.extract().ok()?;
        let [a, b, c, d] = index.to_le_bytes();
        pickle.extend_from_slice(&[INTEGER, a, b, c, d]);
    }
    pickle.extend_from_slice(TAIL);
    Some(pickle)
}

/// The pickle of any indices. `write` is called for those that [`pickle_indices`] declines.
pub fn pickle_order(indices: &Bound<'_, PyAny>, write: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    match pickle_indices(indices) {
        Some(pickle) => Ok(pickle),
        None => Ok(write
            .call1((indices,))?
            .cast::<PyBytes>()?
            .as_bytes()
            .into()),
    }
}

/// `pickle.loads`, which is not called for what [`pickle_indices`] wrote.
pub fn unpickle_indices<'py>(py: Python<'py>, pickle: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let items = (pickle.strip_prefix(HEAD)).and_then(|rest| rest.strip_suffix(TAIL));
    if let Some((items, [])) = items.map(<[u8]>::as_chunks::<5>)
        && items.iter().all(|item| item[0] == INTEGER)
    {
        let indices = items.iter().map(|&[_, rest @ ..]| i32::from_le_bytes(rest));
        return Ok(PyList::new(py, indices)?.into_any());
    }
    (py.import(intern!(py, "pickle"))?).call_method1(intern!(py, "loads"), (pickle,))
}
