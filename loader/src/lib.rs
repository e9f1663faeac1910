//! A parallel, prefetching data loader. Workers write each batch straight into shared memory, and
//! the consumer reads it there or finds it on its GPU.
//!
//! ```
//! use pinlane_loader::{BatchMut, Collate, Context, Dataset, DatasetResult, Loader};
//!
//! #[derive(Clone)]
//! struct Squares;
//!
//! impl Dataset for Squares {
//!     fn len(&self) -> usize {
//!         1000
//!     }
//!
//!     fn fill(&mut self, indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
//!         batch.stack("pair", [2], indices.iter().map(|&i| [i as u32, (i * i) as u32]))?;
//!         Ok(())
//!     }
//! }
//!
//! let mut loader = Loader::builder().batch_size(50).shuffle(true).threads(2, Squares)?;
//! for epoch in 0..3 {
//!     for batch in loader.epoch(epoch) {
//!         assert_eq!(batch?.tensor("pair")?.shape(), [50, 2]);
//!     }
//! }
//! # Ok::<(), pinlane_loader::Error>(())
//! ```
//!
//! For workers that are processes, see [`LoaderBuilder::processes`] and [`serve`].
//! [`FileDataset`] reads arrays from files, and [`Cached`] makes each sample of a dataset only once.

mod builder;
mod dataset;
mod engine;
mod error;
mod feed;
#[doc(hidden)]
pub mod internal;
mod loader;
mod rng;
mod sampling;
mod schedule;
mod state;
mod supervisor;
mod worker;

pub use builder::LoaderBuilder;
pub use dataset::{
    Cached, Collate, Context, Dataset, DatasetResult, FileDataset, FileField, Source, StreamDataset,
};
pub use engine::{Bottleneck, Stats};
pub use loader::{Epoch, Loader};
#[doc(no_inline)]
pub use pinlane::{self, Batch, BatchMut, Error, ErrorKind, Result};
pub use rng::Rng;
pub use sampling::{Sampler, Shard};
pub use state::State;
pub use supervisor::OnWorkerDeath;
pub use worker::{is_worker, serve, serve_with};
