//! Other processors have no kernel, and always take the plain copy.

use super::Kernel;

pub(super) fn kernels() -> impl Iterator<Item = Kernel> {
    std::iter::empty()
}

pub(super) fn fence() {}

pub(crate) fn prefetch(_address: usize) {}

pub(crate) fn prefetch_for_write(_address: usize) {}
