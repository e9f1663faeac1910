//! Datasets that misbehave on request, and a check of every byte that they deliver.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use pinlane::{Batch, BatchMut, Value};
use pinlane_loader::{Collate, Context, Dataset, DatasetResult, StreamDataset};
use serde::{Deserialize, Serialize};
use test_support::eventually;

/// What happens at a sample.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Mishap {
    /// The dataset returns an error.
    Fail,
    /// The dataset panics.
    Panic,
    /// The process exits with this code, with the batch half written.
    Exit(i32),
    /// The process is killed, likewise.
    Kill,
    /// The process makes a bad memory access, likewise.
    Crash,
    /// The dataset waits until this file exists.
    WaitFor(PathBuf),
}

/// A dataset, in a form that fits on a worker's command line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spec {
    /// Samples in all.
    pub len: usize,
    /// Bytes in a sample.
    pub width: usize,
    /// Whether it is served as a [`Counter`] and not as [`Numbers`].
    pub is_stream: bool,
    /// Whether it has `state` and `restore`.
    pub is_stateful: bool,
    /// Samples that go wrong.
    pub mishaps: Vec<(usize, Mishap)>,
    /// If set, each mishap happens once among all processes, and leaves a file here.
    pub once: Option<PathBuf>,
    /// If set, each sample's index is appended to a file in this directory before it is read.
    pub log: Option<PathBuf>,
}

fn byte_of(index: usize, at: usize) -> u8 {
    (index * 31 + at % 251) as u8
}

impl Spec {
    /// An indexed dataset.
    pub fn numbers(len: usize) -> Self {
        Self {
            len,
            width: 24,
            ..Self::default()
        }
    }

    /// A stream that shards itself.
    pub fn stream(len: usize) -> Self {
        Self {
            is_stream: true,
            ..Self::numbers(len)
        }
    }

    /// The same, with a state.
    pub fn stateful(mut self) -> Self {
        self.is_stateful = true;
        self
    }

    /// The same, with one more mishap.
    pub fn with(mut self, index: usize, mishap: Mishap) -> Self {
        self.mishaps.push((index, mishap));
        self
    }

    /// The same, with each mishap happening once.
    pub fn once(mut self, directory: &Path) -> Self {
        self.once = Some(directory.into());
        self
    }

    /// The same, with a log of the samples read.
    pub fn logged(mut self, directory: &Path) -> Self {
        self.log = Some(directory.into());
        self
    }

    fn visit(&self, index: usize) -> DatasetResult {
        if let Some(log) = &self.log {
            // A file for each worker: under Wine, one append may overwrite another.
            std::fs::create_dir_all(log)?;
            let own = log.join(format!(
                "{}-{:?}",
                std::process::id(),
                std::thread::current().id()
            ));
            let mut log = OpenOptions::new().create(true).append(true).open(own)?;
            log.write_all(format!("{index}\n").as_bytes())?;
        }
        let Some((_, mishap)) = self.mishaps.iter().find(|mishap| mishap.0 == index) else {
            return Ok(());
        };
        let mark = self.once.as_ref().map(|at| at.join(format!("at-{index}")));
        if mark.is_some_and(|mark| File::create_new(mark).is_err()) {
            return Ok(());
        }
        match mishap {
            Mishap::Fail => return Err(format!("sample {index} is corrupt").into()),
            Mishap::Panic => panic!("sample {index} is cursed"),
            Mishap::Exit(code) => std::process::exit(*code),
            Mishap::Kill => test_support::process::kill(std::process::id()),
            Mishap::Crash => test_support::process::crash(),
            Mishap::WaitFor(gate) => eventually(|| gate.exists()),
        }
        Ok(())
    }

    fn write(
        &self,
        indices: &[usize],
        memory: u64,
        batch: &mut BatchMut,
        context: &mut Context,
    ) -> DatasetResult {
        let data = batch.tensor::<u8>("data", [indices.len(), self.width])?;
        for (&index, sample) in indices.iter().zip(data.chunks_mut(self.width)) {
            self.visit(index)?;
            (0..sample.len()).for_each(|at| sample[at] = byte_of(index, at));
        }
        batch.stack("index", [], indices.iter().map(|&index| [index as u64]))?;
        batch.insert("noise", context.rng().next_u64() as i64)?;
        batch.insert("memory", if self.is_stateful { memory as i64 } else { 0 })?;
        batch.insert("pid", std::process::id())?;
        Ok(())
    }

    fn state(&self, word: u64) -> Option<Vec<u8>> {
        self.is_stateful.then(|| word.to_le_bytes().into())
    }
}

/// An indexed dataset. Its state is a hash of all that this instance has read.
#[derive(Clone)]
pub struct Numbers(pub Spec, pub u64);

impl Dataset for Numbers {
    fn len(&self) -> usize {
        self.0.len
    }

    fn fill(&mut self, at: &[usize], batch: &mut BatchMut, context: &mut Context) -> DatasetResult {
        let absorb =
            |hash: u64, &index: &usize| hash.wrapping_mul(31).wrapping_add(index as u64 + 1);
        self.1 = at.iter().fold(self.1, absorb);
        self.0.write(at, self.1, batch, context)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(self.0.state(self.1))
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        self.1 = u64::from_le_bytes(state.try_into()?);
        Ok(())
    }
}

/// A stream of the indices in its part. Its state is the next of them.
#[derive(Clone)]
pub struct Counter(pub Spec, pub u64);

impl StreamDataset for Counter {
    fn start(&mut self, context: &mut Context) -> DatasetResult {
        self.1 = context.part().0 as u64;
        Ok(())
    }

    fn fill(&mut self, batch: &mut BatchMut, context: &mut Context) -> DatasetResult<usize> {
        let step = context.part().1;
        let rest = (self.1 as usize..self.0.len).step_by(step);
        let indices: Vec<usize> = rest.take(context.batch_size()).collect();
        self.1 += (indices.len() * step) as u64;
        self.0.write(&indices, self.1, batch, context)?;
        Ok(indices.len())
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(self.0.state(self.1))
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        self.1 = u64::from_le_bytes(state.try_into()?);
        Ok(())
    }
}

/// All of a batch that must not depend on who made it, or when.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seen {
    /// Its samples.
    pub indices: Vec<usize>,
    /// Its first random number.
    pub noise: i64,
    /// The dataset's state after it.
    pub memory: i64,
}

/// A batch's number field.
pub fn number(batch: &Batch, name: &str) -> i64 {
    batch.value().get(name).and_then(Value::as_int).unwrap()
}

impl Seen {
    /// Reads a batch on the host or a device, and checks every byte of its data.
    pub fn of(batch: &Batch) -> Self {
        let indices = batch.tensor("index").unwrap().to_vec::<u64>().unwrap();
        let indices: Vec<usize> = indices.into_iter().map(|index| index as usize).collect();
        let data = batch.tensor("data").unwrap();
        let sample = |&index: &usize| (0..data.shape()[1]).map(move |at| byte_of(index, at));
        let expected = indices.iter().flat_map(sample);
        assert!(expected.eq(data.to_vec::<u8>().unwrap()), "{indices:?}");
        Self {
            indices,
            noise: number(batch, "noise"),
            memory: number(batch, "memory"),
        }
    }
}
