//! DLPack, for the C and Python bindings: its structs, lending a tensor, and reading a foreign one.

mod abi;
mod owned;
mod view;

pub use abi::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
};
pub use owned::{Managed, Owned};
pub use view::View;
