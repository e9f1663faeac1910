//! A dataset whose samples are made once, and then read from a store.

mod concatenate;

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use pinlane::internal::{self, Audit, Heap};
use pinlane::{BatchMut, Store, Tensor, Value};

use super::{Context, Dataset, DatasetResult};
use crate::error::fault;
use concatenate::concatenate;

/// Writes cached samples into a batch.
type CollateFn = fn(&[Value<Tensor>], &mut BatchMut<'_>, &mut Context) -> DatasetResult;

const MOVE_IT: &str = "which the cache would freeze: move that part into `Cached::collate`";

/// Keeps each sample of a [`Dataset`] in a [`Store`], the first time that any process makes it.
///
/// A sample is what [`Dataset::fill`] writes for one index, so it is a batch of one. By default
/// the samples are concatenated along their first axis. To pad or augment, see
/// [`collate`](Self::collate).
///
/// ```
/// use pinlane_loader::pinlane::Store;
/// use pinlane_loader::{BatchMut, Cached, Collate, Context, Dataset, DatasetResult, Loader};
///
/// #[derive(Clone)]
/// struct Photos;
///
/// impl Dataset for Photos {
///     fn len(&self) -> usize {
///         100
///     }
///
///     fn fill(&mut self, indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
///         let decode = |&index: &usize| vec![index as u8; 3 * 8 * 8];
///         Ok(batch.stack("image", [3, 8, 8], indices.iter().map(decode))?)
///     }
/// }
///
/// # let name = &pinlane_loader::pinlane::unique_name();
/// let store = Store::open(name)?;
/// let dataset = Cached::new(Photos, store.clone());
/// let mut loader = Loader::builder().batch_size(10).shuffle(true).threads(2, dataset)?;
/// for epoch in 0..3 {
///     for batch in loader.epoch(epoch) {
///         assert_eq!(batch?.tensor("image")?.shape(), [10, 3, 8, 8]);
///     }
/// }
/// assert_eq!(store.stats().misses, 100);
/// # Ok::<(), pinlane_loader::Error>(())
/// ```
///
/// A batch fails if the dataset draws from its [`Context`], has a state, or gives two results for
/// one index, and if the store holds another dataset's samples.
#[derive(Clone, Debug)]
pub struct Cached<D, F = CollateFn> {
    dataset: D,
    store: Store,
    audit: Audit,
    collate: Option<F>,
}

impl<D: Dataset> Cached<D> {
    /// Workers that are processes, and other ranks, share the samples by opening the same name.
    pub fn new(dataset: D, store: Store) -> Self {
        let audit = Audit::new(store.clone(), RandomState::new().hash_one(()));
        Self {
            dataset,
            store,
            audit,
            collate: None,
        }
    }

    /// Makes each batch by calling `collate` with its samples, which are read-only. This is the
    /// place for padding and for random augmentation.
    pub fn collate<F>(self, collate: F) -> Cached<D, F>
    where
        F: FnMut(&[Value<Tensor>], &mut BatchMut<'_>, &mut Context) -> DatasetResult,
    {
        Cached {
            dataset: self.dataset,
            store: self.store,
            audit: self.audit,
            collate: Some(collate),
        }
    }
}

/// What `fill` writes, in ordinary memory.
fn in_private(
    fill: impl FnOnce(&mut BatchMut<'_>) -> DatasetResult,
) -> DatasetResult<Value<Tensor>> {
    let mut heap = Heap::default();
    let mut batch = internal::heap_batch(&mut heap);
    fill(&mut batch)?;
    Ok(internal::finish_heap_batch(batch)?.into_value())
}

impl<D: Dataset, F> Cached<D, F> {
    fn make(&mut self, indices: &[usize], context: &Context) -> DatasetResult<Value<Tensor>> {
        let mut lent = context.clone();
        let made = in_private(|batch| self.dataset.fill(indices, batch, &mut lent))?;
        if lent.rng.next_u64() != context.rng.clone().next_u64() {
            return Err(fault!(InvalidInput, "the dataset draws random numbers, {MOVE_IT}").into());
        }
        Ok(made)
    }

    /// Makes a sample again, as a later epoch would.
    fn check_repeats(
        &mut self,
        index: usize,
        sample: &Value<Tensor>,
        context: &Context,
    ) -> DatasetResult {
        let mut later = context.clone();
        later.epoch = later.epoch.wrapping_add(1);
        later.batch_number = later.batch_number.wrapping_add(1);
        if Audit::digest(&self.make(&[index], &later)?)? != Audit::digest(sample)? {
            let message = format!("sample {index} differs each time that it is made, {MOVE_IT}");
            return Err(fault!(InvalidInput, "{message}").into());
        }
        Ok(())
    }

    /// Checks that the dataset can be cached, and that it is the one in the store.
    fn check_dataset(&mut self, probes: &[usize], context: &Context) -> DatasetResult {
        if self.dataset.state()?.is_some() {
            return Err(fault!(InvalidInput, "the dataset has a state, {MOVE_IT}").into());
        }
        // A sample that cannot be made spoils only the batches that it is in.
        let made = |&index: &usize| Some((index, self.make(&[index], context).ok()?));
        let (indices, mut samples): (Vec<_>, Vec<_>) = probes.iter().filter_map(made).unzip();
        for (&index, sample) in indices.iter().zip(&samples) {
            self.check_repeats(index, sample, context)?;
        }
        let few = indices.len().min(context.batch_size);
        if self.collate.is_none() && few > 1 {
            let joined = in_private(|batch| concatenate(&samples[..few], batch))?;
            if Audit::digest(&joined)? != Audit::digest(&self.make(&indices[..few], context)?)? {
                let why = "a batch of the dataset is not its samples one after another";
                return Err(fault!(InvalidInput, "{why}: join them in `Cached::collate`").into());
            }
        }
        samples.push(Value::Int(self.dataset.len() as i64));
        Ok(self.audit.confirm(Audit::digest(&Value::List(samples))?)?)
    }

    /// Makes a kept sample again. If that fails, as it does once a file is gone, the kept one stands.
    fn recheck(&mut self, index: usize, kept: &Value<Tensor>, context: &Context) -> DatasetResult {
        let started = Instant::now();
        if let Ok(sample) = self.make(&[index], context)
            && Audit::digest(&sample)? != Audit::digest(kept)?
        {
            let why = "the dataset has changed, or another has the store's name, or it follows";
            return Err(fault!(
                InvalidInput,
                "sample {index} is not the one that was cached: {why} the epoch, {MOVE_IT}"
            )
            .into());
        }
        self.audit
            .pass_recheck(self.dataset.len(), started.elapsed());
        Ok(())
    }

    fn sample(&mut self, index: usize, context: &Context) -> DatasetResult<Value<Tensor>> {
        if let Some(sample) = self.store.get(index)? {
            if self.audit.wants_recheck() {
                self.recheck(index, &sample, context)?;
            }
            return Ok(sample);
        }
        let sample = self.make(&[index], context)?;
        if self.store.has_room() {
            if self.audit.wants_repeat() {
                self.check_repeats(index, &sample, context)?;
            }
            self.store.insert(index, &sample)?;
        }
        Ok(sample)
    }
}

impl<D, F> Dataset for Cached<D, F>
where
    D: Dataset,
    F: FnMut(&[Value<Tensor>], &mut BatchMut<'_>, &mut Context) -> DatasetResult,
{
    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        context: &mut Context,
    ) -> DatasetResult {
        if let Some(probes) = self.audit.probes(self.dataset.len()) {
            self.check_dataset(&probes, context)?;
        }
        let samples = indices.iter().map(|&index| self.sample(index, context));
        let samples = samples.collect::<DatasetResult<Vec<_>>>()?;
        match &mut self.collate {
            Some(collate) => collate(&samples, batch, context),
            None => concatenate(&samples, batch),
        }
    }
}
