//! Tensors as `ndarray` views.

use super::{Tensor, TensorMut, view};
use crate::batch::{Element, Layout};
use crate::error::{Error, Result, error};
use ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder, ShapeError, StrideShape};

fn shape_of<T: Element>(layout: &Layout) -> Result<StrideShape<IxDyn>> {
    view::check_dtype::<T>(layout)?;
    let shape = IxDyn(layout.shape());
    // ndarray checks explicit strides against the data even when there is none.
    Ok(match layout.is_empty() {
        true => shape.into(),
        false => shape.strides(IxDyn(layout.strides())),
    })
}

fn refused(cause: ShapeError) -> Error {
    error!(InvalidInput, "ndarray cannot view the tensor: {cause}")
}

impl Tensor {
    /// An `ndarray` view of a host tensor, with no copy.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        let shape = shape_of::<T>(self.layout())?;
        ArrayViewD::from_shape(shape, view::cast(self.as_bytes()?)).map_err(refused)
    }
}

impl TensorMut {
    /// An `ndarray` view through which to fill a host tensor.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = shape_of::<T>(self.layout())?;
        ArrayViewMutD::from_shape(shape, view::cast_mut(self.as_bytes_mut()?)).map_err(refused)
    }
}
