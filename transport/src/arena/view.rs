//! The checks behind every typed view.

use crate::batch::{Element, Layout};
use crate::device::Device;
use crate::error::{Error, Result, bail, error};

#[inline]
pub(super) fn check_dtype<T: Element>(layout: &Layout) -> Result<()> {
    if layout.dtype() != T::DTYPE {
        bail!(
            InvalidInput,
            "the tensor holds {}, not {}",
            layout.dtype(),
            T::DTYPE
        );
    }
    Ok(())
}

#[inline]
pub(super) fn check_slice<T: Element>(layout: &Layout) -> Result<()> {
    check_dtype::<T>(layout)?;
    if !layout.is_contiguous() {
        bail!(
            InvalidInput,
            "a tensor of shape {:?} and strides {:?} is not in C order; use its bytes or a copy",
            layout.shape(),
            layout.strides()
        );
    }
    Ok(())
}

#[cold]
pub(super) fn not_on_host(device: &Device) -> Error {
    error!(
        InvalidInput,
        "the tensor is on {device}, where the host cannot reach it"
    )
}

/// Blocks are aligned for every element, so only an empty tensor needs care.
#[inline]
pub(super) fn cast<T: Element>(bytes: &[u8]) -> &[T] {
    bytemuck::try_cast_slice(bytes).unwrap_or_default()
}

#[inline]
pub(super) fn cast_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    bytemuck::try_cast_slice_mut(bytes).unwrap_or_default()
}
