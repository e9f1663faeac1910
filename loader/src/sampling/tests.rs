use super::*;

fn drawn(mut sampling: Sampling, len: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let sequence = sampling.draw(len, seed, epoch).unwrap();
    (0..sequence.count).map(|at| sequence.at(at)).collect()
}

fn weighted(weights: &[f64], draws: usize) -> Sampling {
    let weights = Weights::new(weights.to_vec()).unwrap();
    Sampling::Weighted { weights, draws }
}

/// Each rank's batches of the sequence `0..count`.
fn dealt(count: usize, world_size: usize, mut batching: Batching) -> Vec<Vec<Vec<usize>>> {
    let sequence = Sampling::Sequential.draw(count, 0, 0).unwrap();
    let batches_of = |rank| {
        batching.shard = Shard::new(rank, world_size).unwrap();
        let batch = |number| batching.indices(&sequence, number).collect();
        (0..batching.batches(count)).map(batch).collect()
    };
    (0..world_size).map(batches_of).collect()
}

/// Saved states depend on these. The expected values come from `tests/loader/fixtures/seeding.py`,
/// which follows the description in the docs.
#[test]
fn seeds_give_the_same_numbers_in_every_release() {
    assert_eq!(Rng::new(0).next_u64(), 0xe220_a839_7b1d_cdaf);
    assert_eq!(
        drawn(Sampling::Shuffle, 10, 7, 3),
        [9, 0, 4, 2, 7, 5, 6, 1, 3, 8]
    );
    let mut sampling = Sampling::Shuffle;
    let long = sampling.draw(2_000_000_011, 7, 3).unwrap();
    assert_eq!(
        [0, 1, 2_000_000_010].map(|at| long.at(at)),
        [682175900, 267698713, 71380328]
    );
    assert_eq!(
        drawn(weighted(&[1.0, 0.0, 2.5, 0.5], 10), 4, 7, 3),
        [2, 2, 0, 0, 2, 2, 0, 0, 2, 2]
    );
    assert_eq!(crate::engine::batch_seed(7, 3, 5), 10460332836624062022);
}

#[test]
fn a_shuffle_has_each_index_once() {
    for len in (0..40).chain([255, 256, 257, 511, 513, 10_000]) {
        let mut indices = drawn(Sampling::Shuffle, len, len as u64, 0);
        indices.sort_unstable();
        assert!(indices.into_iter().eq(0..len), "{len}");
    }
}

#[test]
fn all_orders_of_a_small_dataset_are_equally_likely() {
    let mut counts = std::collections::HashMap::new();
    for epoch in 0..4800 {
        *counts
            .entry(drawn(Sampling::Shuffle, 4, 1, epoch))
            .or_insert(0.0) += 1.0;
    }
    let chi_square: f64 = counts
        .values()
        .map(|n: &f64| (n - 200.0).powi(2) / 200.0)
        .sum();
    // With 23 degrees of freedom, one fair run in a thousand exceeds 49.7.
    assert!(counts.len() == 24 && chi_square < 49.7, "{chi_square}");
}

#[test]
fn neighbours_in_a_shuffle_are_unrelated() {
    let indices = drawn(Sampling::Shuffle, 20_000, 5, 0);
    let gaps = indices.windows(2).map(|pair| pair[0].abs_diff(pair[1]));
    // Two independent places are a third of the length apart on average.
    let mean = gaps.sum::<usize>() / indices.len();
    assert!((6_500..6_830).contains(&mean), "{mean}");
}

#[test]
fn draws_follow_the_weights_and_never_take_a_zero() {
    let indices = drawn(weighted(&[0.0, 1.0, 0.0, 3.0, 0.0], 8000), 5, 0, 0);
    let count = |index| indices.iter().filter(|&&drawn| drawn == index).count();
    assert_eq!(count(1) + count(3), 8000);
    assert!((1850..2150).contains(&count(1)), "{}", count(1));
}

#[test]
fn weights_that_cannot_be_drawn_from_are_refused() {
    let (nan, most) = (f64::NAN, f64::MAX);
    for weights in [&[][..], &[0.0], &[1.0, -1.0], &[nan], &[most, most]] {
        assert!(Weights::new(weights.to_vec()).is_err(), "{weights:?}");
    }
}

#[test]
fn ranks_share_an_epoch_as_the_options_say() {
    for (count, world_size, batch_size) in (0..14).flat_map(|count| {
        [(1, 1), (1, 4), (3, 2), (4, 3), (20, 1)].map(|(world, size)| (count, world, size))
    }) {
        let deal = |drop_last, pad_shards| {
            let shard = Shard::default();
            let batching = Batching {
                batch_size,
                drop_last,
                shard,
                pad_shards,
            };
            let ranks = dealt(count, world_size, batching);
            let shares: Vec<usize> = ranks.iter().map(|rank| rank.concat().len()).collect();
            let mut all = ranks.concat().concat();
            all.sort_unstable();
            (all, shares.iter().all(|&share| share == shares[0]))
        };
        assert!(deal(false, false).0.into_iter().eq(0..count));

        let (full, is_even) = deal(true, false);
        assert!(
            is_even
                && full
                    .into_iter()
                    .eq(0..count - count % (world_size * batch_size))
        );

        let (mut padded, is_even) = deal(false, true);
        assert!(is_even && padded.len() == count.next_multiple_of(world_size));
        padded.dedup();
        assert!(padded.into_iter().eq(0..count));
    }
}
