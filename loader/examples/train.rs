//! A training loop over a custom dataset: `cargo run --release --example train [CHECKPOINT]`.
//!
//! It fits a linear model to batches that worker processes make. Given a file, it saves the model
//! and the loader's state there as it goes. Kill it and run it again: it ends with the same weights.

use std::{env, fs, io};

use pinlane_loader::{Batch, BatchMut, Collate, Context, Dataset, DatasetResult, Rng};
use pinlane_loader::{Loader, OnWorkerDeath, State, is_worker, serve_with};

const TRUTH: [f32; 4] = [2.0, -1.0, 0.5, 3.0];
const EPOCHS: u64 = 5;

type Features = [f32; TRUTH.len()];

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Points whose targets are a linear function of their features.
struct Points(Vec<Features>);

impl Points {
    fn generate(count: usize) -> Self {
        let mut rng = Rng::new(1);
        let point = |_| std::array::from_fn(|_| rng.uniform() as f32 - 0.5);
        Self((0..count).map(point).collect())
    }
}

impl Dataset for Points {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut,
        context: &mut Context,
    ) -> DatasetResult {
        // Copy samples that exist already...
        batch.stack("x", [TRUTH.len()], indices.iter().map(|&i| &self.0[i]))?;
        // ...or compute them in place. The noise is the same whichever worker makes this batch.
        let targets = batch.tensor::<f32>("y", [indices.len()])?;
        for (target, &i) in targets.iter_mut().zip(indices) {
            let noise = (context.rng().uniform() as f32 - 0.5) * 0.1;
            *target = dot(&self.0[i], &TRUTH) + noise;
        }
        Ok(())
    }
}

/// One step of gradient descent. Returns the mean squared error before it.
fn step(weights: &mut Features, batch: &Batch) -> DatasetResult<f32> {
    let (x, y) = (
        batch.tensor("x")?.as_slice()?,
        batch.tensor("y")?.as_slice::<f32>()?,
    );
    let (before, count, mut loss) = (*weights, y.len() as f32, 0.0);
    for (features, target) in x.chunks(TRUTH.len()).zip(y) {
        let error = dot(features, &before) - target;
        loss += error * error / count;
        for (weight, feature) in weights.iter_mut().zip(features) {
            *weight -= 0.02 * error * feature / count;
        }
    }
    Ok(loss)
}

fn main() -> DatasetResult {
    // The workers are this same program, and go no further than this.
    if is_worker() {
        serve_with(|| Ok(Points::generate(100_000)))?;
    }
    let mut loader = Loader::builder()
        .batch_size(64)
        .shuffle(true)
        .seed(7)
        .on_worker_death(OnWorkerDeath::Respawn)
        .processes(2)?;

    let mut weights = Features::default();
    let checkpoint = env::args().nth(1);
    match checkpoint.as_ref().map(fs::read) {
        Some(Ok(saved)) => {
            let state: State;
            (weights, state) = serde_json::from_slice(&saved)?;
            loader.load_state(&state)?;
        }
        Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }

    for epoch in loader.current_epoch()..EPOCHS {
        let (mut batches, mut steps) = (loader.epoch(epoch), 0);
        while let Some(batch) = batches.next() {
            let loss = step(&mut weights, &batch?)?;
            steps += 1;
            if steps % 500 == 0 {
                println!("epoch {epoch}: loss {loss:.5}");
                if let Some(path) = &checkpoint {
                    let (state, draft) = (batches.loader().state()?, format!("{path}.new"));
                    fs::write(&draft, serde_json::to_vec(&(weights, state))?)?;
                    fs::rename(draft, path)?;
                }
            }
        }
    }
    println!("weights {weights:?}, truly {TRUTH:?}");
    if let Some(bottleneck) = loader.stats().bottleneck() {
        println!("bottleneck: {bottleneck}");
    }
    Ok(())
}
