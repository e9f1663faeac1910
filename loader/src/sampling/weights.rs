//! Draws with replacement.

use std::sync::Arc;

use pinlane::Result;

use crate::error::ensure;
use crate::rng::{Rng, mix};

/// The running sums of the samples' weights.
#[derive(Clone)]
pub(crate) struct Weights(Arc<[f64]>);

impl Weights {
    pub fn new(mut weights: Vec<f64>) -> Result<Self> {
        let mut sum = 0.0;
        for (index, weight) in weights.iter_mut().enumerate() {
            ensure!(
                weight.is_finite() && *weight >= 0.0,
                InvalidInput,
                "weight {index} is {weight}, but weights must be finite and not negative"
            );
            sum += *weight;
            *weight = sum;
        }
        ensure!(
            sum.is_normal(),
            InvalidInput,
            "the weights add up to {sum:e}, which is not a positive number to draw from"
        );
        Ok(Self(weights.into()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Tells these weights from others, for a saved state.
    pub fn fingerprint(&self) -> u64 {
        self.0.iter().fold(0, |hash, sum| mix(hash ^ sum.to_bits()))
    }

    pub fn draw(&self, mut rng: Rng) -> usize {
        let total = self.0[self.0.len() - 1];
        let point = rng.uniform() * total;
        // Rounding could lift the point to the total, which belongs to no sample.
        self.0.partition_point(|&sum| sum <= point && sum < total)
    }
}
