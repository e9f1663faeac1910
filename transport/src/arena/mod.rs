//! Arenas, the block allocator and the copy kernels.

mod copy;
mod free_list;
mod strided;

pub use copy::copy_bytes;
pub(crate) use free_list::FreeList;
pub use strided::Strided;
