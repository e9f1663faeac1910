//! A dataset behind a store.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinlane::internal::Audit;
use pinlane::{BatchMut, ErrorKind, Result, Store, StoreOptions, Value, unique_name};
use pinlane_loader::{Cached, Collate, Context, Dataset, DatasetResult};

use crate::support::*;

const LEN: usize = 200;

type Fill = fn(&[usize], &mut BatchMut, &mut Context) -> Result<()>;

/// Counts the samples that it makes.
#[derive(Clone)]
struct Made(Fill, Arc<AtomicUsize>);

impl Dataset for Made {
    fn len(&self) -> usize {
        LEN
    }

    fn fill(&mut self, at: &[usize], batch: &mut BatchMut, context: &mut Context) -> DatasetResult {
        self.1.fetch_add(at.len(), Relaxed);
        Ok((self.0)(at, batch, context)?)
    }
}

fn made(fill: Fill) -> Made {
    Made(fill, Arc::default())
}

fn rows(indices: &[usize]) -> impl Iterator<Item = Vec<u32>> {
    indices.iter().map(|&index| vec![index as u32; index % 5])
}

fn every_kind(indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> Result<()> {
    let images = indices.iter().map(|&index| [index as u8; 3000]);
    batch.stack("image", [3, 1000], images)?;
    batch.ragged("tokens", rows(indices))?;
    let paths = indices
        .iter()
        .map(|index| Value::from(format!("{index}.jpg")));
    batch.insert("path", Vec::from_iter(paths))?;
    batch.insert("version", 3)
}

fn store(limit: usize) -> Store {
    let options = StoreOptions::new().memory_limit(limit);
    options.open(&unique_name()).unwrap()
}

/// A hash of each batch of two shuffled epochs.
fn epochs(threads: usize, dataset: impl Dataset + Clone + Send + 'static) -> Result<Vec<u64>> {
    let mut loader = builder().shuffle(true).seed(1).threads(threads, dataset)?;
    let mut digests = Vec::new();
    for epoch in 0..2 {
        for batch in loader.epoch(epoch) {
            digests.push(Audit::digest(batch?.value())?);
        }
    }
    Ok(digests)
}

#[test]
fn batches_are_the_datasets_own_and_a_second_loader_makes_only_its_checks() {
    let expected = epochs(0, made(every_kind)).unwrap();
    for threads in [0, 2] {
        let (first, second, store) = (made(every_kind), made(every_kind), store(8 << 20));
        let through = |dataset: &Made| epochs(threads, Cached::new(dataset.clone(), store.clone()));
        assert_eq!(through(&first).unwrap(), expected);
        assert_eq!((store.stats().misses, store.stats().hits), (200, 200));
        assert_eq!(through(&second).unwrap(), expected);
        assert!(second.1.load(Relaxed) <= 40 + 8);
    }
}

#[test]
fn a_dataset_that_half_fits_is_half_cached() {
    let store = store(340_000);
    let cached = Cached::new(made(every_kind), store.clone());
    assert_eq!(
        epochs(2, cached).unwrap(),
        epochs(0, made(every_kind)).unwrap()
    );
    assert!(
        (95..=105).contains(&store.stats().hits),
        "{:?}",
        store.stats()
    );
}

#[test]
fn what_the_cache_would_get_wrong_is_refused() {
    let cases: [(Fill, &str); 4] = [
        (
            |_, batch, context| batch.insert("flip", context.rng().uniform() < 1e-9),
            "draws random numbers",
        ),
        (
            |_, batch, context| batch.insert("epoch", context.epoch() as i64),
            "differs each time",
        ),
        (
            |indices, batch, _| batch.insert("count", indices.len() as i64),
            "not its samples one after another",
        ),
        (
            |indices, batch, _| batch.pad("tokens", 0, rows(indices)),
            "differ in shape",
        ),
    ];
    for (fill, words) in cases {
        let outcome = epochs(1, Cached::new(made(fill), store(1 << 20)));
        assert_error(outcome, ErrorKind::Worker, &[words, "Cached::collate"]);
    }
}

#[test]
fn a_dataset_that_changes_in_a_later_epoch_is_refused() {
    let late = made(|_, batch, context| batch.insert("is_hard", context.epoch() >= 5));
    let mut loader = builder()
        .threads(0, Cached::new(late, store(1 << 20)))
        .unwrap();
    assert!(loader.epoch(0).all(|batch| batch.is_ok()));
    let outcome = loader.epoch(5).next().unwrap().map(drop);
    assert_error(outcome, ErrorKind::Worker, &["not the one that was cached"]);
}

#[test]
fn another_dataset_is_refused_the_store() {
    let store = store(8 << 20);
    epochs(0, Cached::new(made(every_kind), store.clone())).unwrap();
    let other = made(|indices, batch, _| batch.ragged("tokens", rows(indices)));
    let outcome = epochs(0, Cached::new(other, store));
    assert_error(outcome, ErrorKind::Worker, &["other samples"]);
}

#[test]
fn collate_pads_and_draws_as_the_dataset_alone_would() {
    let alone = made(|indices, batch, context| {
        batch.pad("tokens", context.rng().next_u64() as u32, rows(indices))
    });
    let decoded = made(|indices, batch, _| batch.pad("tokens", 0, rows(indices)));
    let cached = Cached::new(decoded, store(1 << 20)).collate(|samples, batch, context| {
        let tokens = samples
            .iter()
            .filter_map(|it| it.get("tokens")?.as_tensor());
        let rows = tokens.map(|it| it.as_slice()).collect::<Result<Vec<_>>>()?;
        Ok(batch.pad("tokens", context.rng().next_u64() as u32, rows)?)
    });
    assert_eq!(epochs(2, cached).unwrap(), epochs(0, alone).unwrap());
}
