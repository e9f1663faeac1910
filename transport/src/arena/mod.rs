//! Arenas, their blocks, the tensors that view them, the allocator and the copy kernels.

mod accelerator;
mod block;
mod budget;
mod cleanup;
mod copy;
#[cfg(feature = "cudarc-0_19")]
mod cudarc_view;
mod device_pool;
mod free_list;
mod heap;
mod hold;
mod named;
#[cfg(feature = "ndarray-0_17")]
mod ndarray_view;
mod release_queue;
mod strided;
mod tensor;
mod tensor_mut;
mod view;

pub use cleanup::release_deferred;
pub use copy::copy_bytes;
#[cfg(feature = "cudarc-0_19")]
pub use cudarc_view::CudarcView;
pub use heap::Heap;
pub use named::{Arena, clean};
pub use strided::Strided;
pub use tensor::Tensor;
pub use tensor_mut::TensorMut;

pub(crate) use accelerator::Accelerator;
pub(crate) use block::{Block, BlockOwner, LARGE_ALIGN, SMALL_ALIGN, Span};
pub(crate) use budget::Budget;
pub(crate) use cleanup::{Cleanup, release_when_idle, take_deferred};
pub(crate) use copy::{prefetch, prefetch_for_write};
pub(crate) use device_pool::{DEVICE_GRANULE, DevicePool};
pub(crate) use free_list::FreeList;
pub(crate) use hold::Hold;
pub(crate) use release_queue::{PendingRelease, ReleaseQueue};
pub(crate) use tensor_mut::Made;
