//! One interface over both kinds of dataset, so that each way to start workers takes either.

use pinlane::BatchMut;

use super::{Context, Dataset, DatasetResult, StreamDataset};

/// Any [`Dataset`] or [`StreamDataset`]. The compiler works out `Kind`.
pub trait Source<Kind>: sealed::Sealed<Kind> {}

impl<Kind, D: sealed::Sealed<Kind>> Source<Kind> for D {}

mod sealed {
    use super::*;

    pub enum Indexed {}
    pub enum Streamed {}

    pub trait Sealed<Kind> {
        /// `None` for a stream.
        fn sample_count(&self) -> Option<usize>;
        fn start_epoch(&mut self, context: &mut Context) -> DatasetResult;
        /// Returns how many samples it wrote.
        fn fill_batch(
            &mut self,
            indices: &[usize],
            batch: &mut BatchMut<'_>,
            context: &mut Context,
        ) -> DatasetResult<usize>;
        fn save_state(&self) -> DatasetResult<Option<Vec<u8>>>;
        fn restore_state(&mut self, state: &[u8]) -> DatasetResult;
    }

    impl<D: Dataset> Sealed<Indexed> for D {
        fn sample_count(&self) -> Option<usize> {
            Some(self.len())
        }

        fn start_epoch(&mut self, _: &mut Context) -> DatasetResult {
            Ok(())
        }

        fn fill_batch(
            &mut self,
            indices: &[usize],
            batch: &mut BatchMut<'_>,
            context: &mut Context,
        ) -> DatasetResult<usize> {
            self.fill(indices, batch, context).map(|()| indices.len())
        }

        fn save_state(&self) -> DatasetResult<Option<Vec<u8>>> {
            self.state()
        }

        fn restore_state(&mut self, state: &[u8]) -> DatasetResult {
            self.restore(state)
        }
    }

    impl<D: StreamDataset> Sealed<Streamed> for D {
        fn sample_count(&self) -> Option<usize> {
            None
        }

        fn start_epoch(&mut self, context: &mut Context) -> DatasetResult {
            self.start(context)
        }

        fn fill_batch(
            &mut self,
            _: &[usize],
            batch: &mut BatchMut<'_>,
            context: &mut Context,
        ) -> DatasetResult<usize> {
            self.fill(batch, context)
        }

        fn save_state(&self) -> DatasetResult<Option<Vec<u8>>> {
            self.state()
        }

        fn restore_state(&mut self, state: &[u8]) -> DatasetResult {
            self.restore(state)
        }
    }
}
