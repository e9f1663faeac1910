//! Reading other libraries' arrays, and lending them ours. The unsafe code of the module lies here.

mod array;
pub mod buffer;
pub mod capsule;
mod torch;
mod torch_flags;

pub use array::Array;
pub use torch::Torch;
