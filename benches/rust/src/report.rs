//! Medians with their spread, as Markdown tables.

use std::fmt;

/// One figure from each round.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        let count = self.0.len();
        (self.0[(count - 1) / 2] + self.0[count / 2]) / 2.0
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut samples = Self::default();
        values.into_iter().for_each(|value| samples.add(value));
        samples
    }
}

/// Three significant digits, or all those before the point.
pub fn short(value: f64) -> String {
    let decimals = [100.0, 10.0]
        .iter()
        .take_while(|&&bound| value < bound)
        .count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (low, high) = (self.0[0], self.0[self.0.len() - 1]);
        write!(
            f,
            "{} ({}-{})",
            short(self.median()),
            short(low),
            short(high)
        )
    }
}

pub fn start_table(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |", columns.join(" | "));
    println!("|---|{}", "--:|".repeat(columns.len() - 1));
}

/// Runs each contender once a round, so that a slow spell of the machine hits them all alike.
pub fn interleave<C, T>(
    rounds: usize,
    contenders: &[C],
    mut run: impl FnMut(&C) -> crate::Result<T>,
) -> crate::Result<Vec<Vec<T>>> {
    let mut results: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            results[index].push(run(&contenders[index])?);
        }
    }
    Ok(results)
}
