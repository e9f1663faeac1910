//! A batch on its way out, which can stop at any wait and go on later.

use std::mem;

use pinlane::{TensorMut, Value};
use pyo3::prelude::*;

use crate::{
    error::Result,
    guarded::{Deadline, Guarded},
    outlet::{Outlet, Sends},
    tree::{self, Source},
};

/// An object that is being sent. Dropping it sends nothing, and hands its reservations back.
#[pyclass(module = "pinlane._native")]
pub struct Outgoing {
    /// The object's arrays, in the order of the tree.
    sources: Vec<Source>,
    /// For each array so far, whether it is a reservation's own block rather than a copy.
    is_taken: Vec<bool>,
    stage: Stage,
}

enum Stage {
    /// The tree without its arrays, and those of them that are in shared memory so far.
    Copying(Value<()>, Vec<TensorMut>),
    Ready(Value<TensorMut>),
    Over,
}

impl Outgoing {
    /// Copies what is left to copy, and calls `post`. After a timeout it can be called again.
    pub fn advance(
        &mut self,
        py: Python<'_>,
        sender: &Guarded<impl Sends>,
        deadline: Deadline,
        post: impl FnOnce(&mut Value<TensorMut>) -> Result<()>,
    ) -> Result<()> {
        if let Stage::Copying(shape, tensors) = &mut self.stage {
            let mut outlet = Outlet::new(py, sender, deadline);
            for index in tensors.len()..self.sources.len() {
                let (source, later) = (&self.sources[index], &self.sources[index + 1..]);
                // A reservation that appears twice is copied the first time.
                let is_last = |_: &_| !later.iter().any(|it| it.owner().is(source.owner()));
                let taken = (source.reservation(py).filter(is_last)).and_then(|it| it.take());
                let is_taken = taken.is_some();
                tensors.push(taken.map_or_else(|| outlet.copy(source), Ok)?);
                self.is_taken.push(is_taken);
            }
            let mut tensors = mem::take(tensors).into_iter();
            let next = |()| tensors.next().expect("each array has its tensor");
            self.stage = Stage::Ready(mem::take(shape).map(next));
        }
        if let Stage::Ready(value) = &mut self.stage {
            post(value)?;
            self.stage = Stage::Over;
            for source in self.sources.drain(..) {
                source.reservation(py).inspect(|it| it.finish());
            }
        }
        Ok(())
    }
}

#[pymethods]
impl Outgoing {
    #[new]
    pub fn new(object: &Bound<'_, PyAny>, packer: &Bound<'_, PyAny>) -> Result<Self> {
        let mut sources = Vec::new();
        let shape = tree::to_value(object, packer)?.map(|source| sources.push(source));
        Ok(Self {
            stage: Stage::Copying(shape, Vec::with_capacity(sources.len())),
            is_taken: Vec::with_capacity(sources.len()),
            sources,
        })
    }

    /// Frees the copies and hands the reservations back, unless the batch has been sent.
    fn cancel(&mut self, py: Python<'_>) {
        let mut tensors = Vec::new();
        match mem::replace(&mut self.stage, Stage::Over) {
            Stage::Copying(_, copied) => tensors = copied,
            Stage::Ready(value) => drop(value.map(|tensor| tensors.push(tensor))),
            Stage::Over => {}
        }
        // The tensors go first, since a device copy reads its source until it is dropped.
        for ((tensor, source), &is_taken) in
            (tensors.into_iter().zip(&self.sources)).zip(&self.is_taken)
        {
            if let Some(reservation) = source.reservation(py).filter(|_| is_taken) {
                reservation.restore(tensor);
            }
        }
        self.sources.clear();
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Over) {
            Python::attach(|py| self.cancel(py));
        }
    }
}
