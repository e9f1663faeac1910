//! Datasets with no length.

use loader_tests::{Mishap, Spec};
use pinlane::ErrorKind;
use pinlane_loader::{BatchMut, Context, DatasetResult, Shard, StreamDataset};

use crate::support::*;

#[test]
fn workers_take_turns_until_each_has_ended() {
    for workers in [Workers::Threads(3), Workers::Processes(3)] {
        let mut loader = start(builder().batch_size(2), workers, &Spec::stream(13));
        assert_eq!(loader.batches_per_epoch(), None);
        for _ in 0..2 {
            let expected = [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11, 12];
            assert_eq!(indices(&rest_of_epoch(&mut loader)), expected);
        }
    }
}

#[test]
fn a_stream_that_takes_its_part_is_read_once_by_all_ranks_and_workers() {
    for (workers, in_order) in EACH_KIND
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        for len in [0, 1, 50] {
            let of_rank = |rank| {
                let builder = builder()
                    .in_order(in_order)
                    .shard(Shard::new(rank, 2).unwrap());
                indices(&rest_of_epoch(&mut start(
                    builder,
                    workers,
                    &Spec::stream(len),
                )))
            };
            assert_eq!(sorted([of_rank(0), of_rank(1)].concat()), all(len));
        }
    }
}

#[test]
fn drop_last_drops_each_workers_short_batch() {
    let mut loader = start(
        builder().drop_last(true),
        Workers::Threads(2),
        &Spec::stream(15),
    );
    assert_eq!(
        indices(&rest_of_epoch(&mut loader)),
        [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14]
    );
}

#[test]
fn a_stream_goes_on_after_an_error() {
    let mut loader = start(
        builder(),
        Workers::Threads(1),
        &Spec::stream(8).with(1, Mishap::Fail),
    );
    assert_error(
        loader.next_batch(),
        ErrorKind::Worker,
        &["worker 0", "sample 1 is corrupt"],
    );
    assert_eq!(indices(&rest_of_epoch(&mut loader)), [4, 5, 6, 7]);
}

/// Fails to start with the first random number that it is given.
#[derive(Clone)]
struct Unreachable;

impl StreamDataset for Unreachable {
    fn start(&mut self, context: &mut Context) -> DatasetResult {
        Err(format!("drew {}", context.rng().next_u64()).into())
    }

    fn fill(&mut self, _: &mut BatchMut, _: &mut Context) -> DatasetResult<usize> {
        unreachable!("it was never started")
    }
}

#[test]
fn a_stream_that_cannot_start_says_so_once_for_each_worker_and_all_drew_the_same() {
    let mut loader = builder().threads(2, Unreachable).unwrap();
    let mut draws = |epoch| -> Vec<String> {
        let draw = |item: pinlane::Result<_>| {
            let message = item.unwrap_err().to_string();
            assert!(message.contains("cannot start epoch"), "{message}");
            message.split_once("drew").unwrap().1.into()
        };
        loader.epoch(epoch).map(draw).collect()
    };
    let (first, second) = (draws(0), draws(1));
    assert!(first.len() == 2 && first[0] == first[1] && first[0] != second[0]);
}

/// Cannot say where it stands after its second batch or its end, and cannot go back to anywhere.
#[derive(Clone)]
struct Forgetful(u8);

impl StreamDataset for Forgetful {
    fn start(&mut self, _: &mut Context) -> DatasetResult {
        self.0 = 0;
        Ok(())
    }

    fn fill(&mut self, _: &mut BatchMut, _: &mut Context) -> DatasetResult<usize> {
        self.0 += 1;
        Ok(usize::from(self.0 < 4))
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        match self.0 {
            2 | 4.. => Err("ftell failed".into()),
            at => Ok(Some(vec![at])),
        }
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        Err(format!("cannot seek to {state:?}").into())
    }
}

#[test]
fn a_failed_state_keeps_the_last_and_a_failed_restore_is_no_bad_batch() {
    for threads in [0, 1] {
        let mut loader = builder().threads(threads, Forgetful(0)).unwrap();
        let outcomes: Vec<bool> = loader.epoch(0).take(9).map(|it| it.is_ok()).collect();
        assert_eq!(outcomes, [true, false, true]);
        loader.next_batch().unwrap();
        assert_error(loader.next_batch(), ErrorKind::Worker, &["ftell failed"]);
        loader.load_state(&loader.state().unwrap()).unwrap();
        let phrases = ["cannot take up epoch 1", "cannot seek to [1]"];
        assert_error(loader.next_batch(), ErrorKind::InvalidData, &phrases);
    }
}

#[test]
fn a_stream_cannot_be_padded() {
    let padded = try_start(builder().pad_shards(true), Workers::None, &Spec::stream(9));
    assert_error(padded, ErrorKind::InvalidInput, &["pad_shards", "stream"]);
}

#[derive(Clone)]
struct Hopeless;

impl StreamDataset for Hopeless {
    fn start(&mut self, _: &mut Context) -> DatasetResult {
        Ok(())
    }

    fn fill(&mut self, _: &mut BatchMut, _: &mut Context) -> DatasetResult<usize> {
        Err("the bucket is gone".into())
    }
}

#[test]
fn a_stream_that_always_fails_says_so_and_ends() {
    for threads in [0, 1] {
        let mut loader = builder().threads(threads, Hopeless).unwrap();
        let mut items: Vec<_> = loader.epoch(0).take(1000).collect();
        let phrases = ["100 times in a row", "the bucket is gone"];
        assert_error(items.pop().unwrap(), ErrorKind::InvalidData, &phrases);
        assert_eq!(items.len(), 99);
        assert!(loader.next_batch().unwrap().is_none());
    }
}
