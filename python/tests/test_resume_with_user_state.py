"""Resuming where the dataset, the sampler or the script has a state of its own."""

import io
import itertools
import random
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from sources import Counter, Made, augmented
from support import assert_same
from test_every_sample_once import Tally, Uneven, UnevenWithState
from test_resume import WORKERS, assert_resumes_everywhere, seed_everything, stored
from torch.utils import data

from pinlane.torch import DataLoader, StatefulDataLoader


def resumed_after(count, make, make_again=None):
    """The batches before a checkpoint, those after it, and a loader that has loaded it."""
    loader, again = make(), (make_again or make)()
    batches = iter(loader)
    head = list(itertools.islice(batches, count))
    again.load_state_dict(stored(loader.state_dict()))
    return head, list(batches), again


class KeepsTheGlobalGenerator(data.IterableDataset):
    left = None

    def __iter__(self):
        self.left = self.left or list(range(3))
        while self.left:
            yield self.left.pop(random.randrange(len(self.left))), random.getrandbits(32)

    def state_dict(self):
        return {"left": self.left, "random": random.getstate()}

    def load_state_dict(self, state):
        self.left = state["left"]
        random.setstate(state["random"])


@pytest.mark.parametrize("count", [1, 3, None])
def test_a_generator_that_a_stream_restores_is_not_seeded_again(count):
    # In a second epoch, where one worker has not delivered, and where both have, and after it.
    def make():
        return DataLoader(KeepsTheGlobalGenerator(), None, stateful=True, **WORKERS["persistent"])

    loader, again = make(), make()
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, count))
    again.load_state_dict(stored(loader.state_dict()))
    assert list(again) == (list(batches) or list(loader))


def test_a_stream_still_deals_its_shards_by_the_workers_seed():
    class Dealt(Counter):
        def __iter__(self):
            order = random.sample(range(8), 8)
            return (order[it] for it in super().__iter__())

    _, rest, again = resumed_after(
        3, lambda: DataLoader(Dealt(8), None, num_workers=1, stateful=True)
    )
    assert list(again) == rest


class Lines(data.IterableDataset):
    """Is its own iterator, and has no file until it is iterated over."""

    def __iter__(self):
        self.file = io.StringIO("0\n1\n2\n3\n")
        return self

    def __next__(self):
        if line := self.file.readline():
            return int(line)
        raise StopIteration

    def state_dict(self):
        return {"offset": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["offset"])


@pytest.mark.parametrize("role", ["dataset", "sampler"])
def test_what_is_its_own_iterator_is_opened_before_its_state_is_loaded(role):
    def make():
        parts = {"dataset": Lines()} if role == "dataset" else {"dataset": range(4), role: Lines()}
        return DataLoader(batch_size=None, stateful=True, **parts)

    assert_resumes_everywhere(make)


class Unrepeatable:
    """Only its iterator has a state."""

    class Order:
        def __init__(self):
            self.left = random.SystemRandom().sample(range(20), 20)

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    def __iter__(self):
        return self.Order()


@pytest.mark.parametrize(("size", "workers"), [(None, 0), (3, 0), (3, 2)])
@pytest.mark.parametrize("count", [1, 4])
def test_the_state_of_a_samplers_iterator_is_kept(count, size, workers):
    options = {"sampler": Unrepeatable(), "num_workers": workers, "stateful": True}
    _, rest, again = resumed_after(count, lambda: DataLoader(range(20), size, **options))
    assert_same(list(again), rest)


def test_a_state_that_moves_only_now_and_then_is_not_taken_for_the_place():
    class Buckets:
        def __init__(self):
            self.rng = random.Random(random.random())

        def __iter__(self):
            for start in range(0, 12, 4):
                yield from self.rng.sample(range(start, start + 4), 4)

        def state_dict(self):
            return {"rng": self.rng.getstate()}

        def load_state_dict(self, state):
            self.rng.setstate(state["rng"])

    assert_resumes_everywhere(lambda: DataLoader(range(12), 2, sampler=Buckets(), stateful=True))


class Large:
    """Its state is 800 kB."""

    def __init__(self, permutation):
        self.order, self.place, self.asked = permutation(100_000), 0, 0

    def __iter__(self):
        while self.place < 400:
            self.place += 1
            yield int(self.order[self.place - 1])

    def state_dict(self):
        self.asked += 1
        return {"order": self.order, "place": self.place}

    def load_state_dict(self, state):
        self.order, self.place = state["order"], state["place"]


@pytest.mark.parametrize("count", [5, 90])
@pytest.mark.parametrize("make", [np.random.permutation, torch.randperm], ids=["numpy", "torch"])
def test_a_large_sampler_state_is_seldom_taken_and_resumes_all_the_same(count, make):
    loader, again = (DataLoader(range(10**5), 4, sampler=Large(make), stateful=True) for _ in "ab")
    tracemalloc.start()
    batches = iter(loader)
    list(itertools.islice(batches, count))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 800_000 and loader.sampler.asked <= 3 + count // 12
    again.load_state_dict(loader.state_dict())
    assert_same(list(again), list(batches))


def shuffled(**options):
    return DataLoader(range(12), 2, shuffle=True, stateful=True, **options)


@pytest.mark.parametrize("generator", [None, torch.default_generator])
def test_loading_and_iterating_leave_the_global_generators_alone(generator):
    _, rest, again = resumed_after(2, lambda: shuffled(generator=generator))
    state = again.state_dict()
    seed_everything(9)
    want = augmented(0)
    seed_everything(9)
    again.load_state_dict(state)
    assert_same(list(again), rest)
    list(again)
    assert augmented(0) == want


@pytest.mark.parametrize("restores", ["before loading", "after loading", "after iter"])
def test_later_epochs_follow_where_the_script_restores_the_generator(restores):
    def train(batches):
        return [(batch, torch.rand(())) for batch in batches]

    loader, again = shuffled(), shuffled()
    batches = iter(loader)
    train(itertools.islice(batches, 2))
    state, generator = loader.state_dict(), torch.get_rng_state()
    want = [train(batches), train(loader)]
    torch.manual_seed(9)
    for step in ("before loading", "load", "after loading", "iter", "after iter"):
        if step == restores:
            torch.set_rng_state(generator)
        elif step == "load":
            again.load_state_dict(state)
        elif step == "iter":
            batches = iter(again)
    assert_same([train(batches), train(again)], want)


@pytest.mark.parametrize("workers", [1, 4])
def test_a_map_style_state_is_not_shared_out_among_other_workers(workers):
    def make(count):
        return lambda: DataLoader(Tally(8, int), None, num_workers=count, stateful=True)

    with pytest.raises(ValueError, match=f"num_workers=2.*num_workers={workers}"):
        resumed_after(4, make(2), make(workers))


def test_a_map_style_dataset_with_state_keeps_its_turns_when_seeding_by_batch():
    loader = DataLoader(Tally(60, int), None, num_workers=2, seeding="batch")
    assert list(loader) == [[index // 2 + 1, index] for index in range(60)]


def test_the_state_of_another_kind_of_sampler_is_refused():
    with pytest.raises(ValueError, match="RandomSampler, and this loader has SequentialSampler"):
        resumed_after(2, shuffled, lambda: DataLoader(range(12), 2, stateful=True))


def test_the_state_of_a_sampler_with_other_arguments_is_refused():
    def make(seed):
        sampler = data.DistributedSampler(range(12), 1, 0, seed=seed)
        return lambda: DataLoader(range(12), 2, sampler=sampler, stateful=True)

    *_, again = resumed_after(2, make(0), make(1))
    with pytest.raises(ValueError, match="did not repeat the indices"):
        iter(again)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_itself_is_refused(workers):
    stream = Uneven(6, lambda index: random.SystemRandom().getrandbits(60))
    *_, again = resumed_after(2, lambda: DataLoader(stream, 2, num_workers=workers, stateful=True))
    with pytest.raises(ValueError, match="did not repeat the 2 batches"):
        list(again)


def test_a_stream_that_shuffles_by_a_persistent_workers_generator_is_replayed():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            yield from random.sample(range(9), 9)

    def make():
        return DataLoader(Shuffled(), None, num_workers=1, persistent_workers=True, stateful=True)

    loader = make()
    list(loader)
    _, rest, again = resumed_after(4, lambda: loader, make)
    assert list(again) == rest


def test_a_stream_with_uneven_shards_is_not_overcounted():
    class Sized(UnevenWithState):
        def __len__(self):
            return 4 + 1

    def make():
        return DataLoader(Sized(4, int), None, num_workers=2, stateful=True)

    _, rest, again = resumed_after(4, make)
    assert len(again) == 5
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Length of")
        batches = iter(again)
        assert (batches._num_yielded, list(batches)) == (4, rest)


def test_a_torchdata_user_switches_by_the_import():
    def make():
        return StatefulDataLoader(Made(6, int), None, snapshot_every_n_steps=4)

    loader, again = make(), make()
    loader.load_state_dict({})
    batches = iter(loader)
    assert next(batches) == 0
    again.load_state_dict(batches.state_dict())
    assert list(again) == [1, 2, 3, 4, 5]
    for key in ("_snapshot", "_num_yielded"):
        with pytest.raises(ValueError, match="written by torchdata"):
            again.load_state_dict({key: 1, "_iterator_finished": False})
