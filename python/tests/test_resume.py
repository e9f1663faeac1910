"""`state_dict` and `load_state_dict`."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from sources import Counter, Gate, Made, augmented, unchanged
from support import assert_same, in_new_process
from torch.utils import data

from pinlane.torch import DataLoader

END = "end of an epoch"


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def steps(loader, epochs):
    for _ in range(epochs):
        yield from loader
        yield END


def seed_everything(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def assert_resumes_everywhere(make, make_again=None, every=1):
    """Saves before the first step and after each one of two epochs, and runs to the third's end."""
    seed_everything(1)
    loader = make()
    states, run = [loader.state_dict()], []
    for step in steps(loader, 3):
        run.append(step)
        states.append(loader.state_dict())
    del loader
    second_end = [at for at, step in enumerate(run) if step is END][1]
    for at in range(0, second_end + 2, every):
        seed_everything(2)
        loader = (make_again or make)()
        loader.load_state_dict(stored(states[at]))
        assert_same(loader.state_dict(), states[at])
        epochs = sum(step is END for step in run[at:])
        assert_same(list(steps(loader, epochs)), run[at:], f"after {at} steps")


WORKERS = {
    "none": {},
    "one": {"num_workers": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [("none", "none"), ("one", "persistent"), ("persistent", "none"), ("none", "persistent")],
)
def test_a_resumed_run_is_the_same_whatever_the_workers(before, after, has_generator):
    def make(workers):
        generator = torch.Generator().manual_seed(random.getrandbits(32)) if has_generator else None
        options = {"shuffle": True, "generator": generator, "seeding": "batch", **WORKERS[workers]}
        return DataLoader(Made(11, augmented), 2, stateful=True, **options)

    assert_resumes_everywhere(lambda: make(before), lambda: make(after))


class Placed:
    """Keeps its own order and place. It starts over when it ends, or else when iterated again."""

    def __init__(self, resets_at_end):
        self.rng, self.resets_at_end = random.Random(random.random()), resets_at_end
        self.order, self.place, self.loaded = [], 0, False

    def __iter__(self):
        if not (self.order and (self.loaded or self.resets_at_end)):
            self.order, self.place = self.rng.sample(range(7), 7), 0
        self.loaded = False
        while self.place < 7:
            self.place += 1
            yield self.order[self.place - 1]
        if self.resets_at_end:
            self.order, self.place = [], 0

    def state_dict(self):
        return {"order": self.order, "place": self.place, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.order, self.place, self.loaded = state["order"], state["place"], True
        self.rng.setstate(state["rng"])


class CountsEpochs:
    """Has a state that says nothing of its place."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from random.Random(self.epoch).sample(range(7), 7)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class KeepsGenerator:
    """Its state is a new tensor each time, and says nothing of its place."""

    def __init__(self):
        self.rng = torch.Generator().manual_seed(random.getrandbits(32))

    def __iter__(self):
        yield from torch.randperm(7, generator=self.rng).tolist()

    def state_dict(self):
        return {"rng": self.rng.get_state()}

    def load_state_dict(self, state):
        self.rng.set_state(state["rng"])


class OwnIterator(data.IterableDataset):
    """Starts over in `iter()`."""

    place = 0

    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == 5:
            raise StopIteration
        self.place += 1
        return self.place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class FromGlobals:
    def __iter__(self):
        return iter([*np.random.permutation(4).tolist(), *random.sample(range(4, 7), 3)])


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        return (int(self.rng.integers(7)) for _ in range(7))


SAMPLERS = {
    "resets at its end": lambda: Placed(True),
    "resets when iterated": lambda: Placed(False),
    "counts epochs": CountsEpochs,
    "own generator": OwnGenerator,
    "generator as its state": KeepsGenerator,
    "with replacement": lambda: data.RandomSampler(range(7), replacement=True),
}


@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_any_sampler_resumes(sampler, size, workers):
    assert_resumes_everywhere(
        lambda: DataLoader(
            range(7), size, sampler=SAMPLERS[sampler](), stateful=True, **WORKERS[workers]
        ),
        every=3 if workers != "none" and size is None else 1,
    )


def test_a_sampler_that_draws_from_the_global_generators_resumes():
    assert_resumes_everywhere(lambda: DataLoader(range(7), 2, sampler=FromGlobals(), stateful=True))


@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("size", [None, 2])
def test_a_sampler_that_is_its_own_iterator_resumes(size, workers):
    # Without `drop_last`, torch would start it over for every batch.
    options = {"stateful": True, "drop_last": bool(size), **WORKERS[workers]}
    assert_resumes_everywhere(lambda: DataLoader(range(7), size, sampler=OwnIterator(), **options))


def test_a_sampler_that_advances_its_own_epoch_resumes_in_the_right_one():
    class Advancing:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            order = random.Random(self.epoch).sample(range(8), 8)
            self.epoch += 1
            return (order[at : at + 2] for at in range(0, 8, 2))

    loader, resumed = (DataLoader(range(8), batch_sampler=Advancing(), stateful=True) for _ in "ab")
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same([list(resumed), list(resumed)], [list(batches), list(loader)])


def test_a_stream_may_have_no_state_before_its_first_batch():
    class Late(Counter):
        def __init__(self):
            pass

        def __iter__(self):
            self.place = self.epoch = 0
            yield 7

    assert list(DataLoader(Late(), None, stateful=True)) == [7]


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    class Buckets:
        def __iter__(self):
            for start in range(0, 24, 8):
                yield from random.sample(range(start, start + 8), 8)

    random.seed(1)
    loader = DataLoader(range(24), 2, sampler=Buckets(), stateful=True)
    for _ in itertools.islice(loader, 6):
        random.random()
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="did not repeat the indices"):
        iter(loader)


@pytest.mark.parametrize("kind", [Made, Counter])
def test_a_batch_that_is_being_made_is_not_counted(kind):
    states = []

    def preempted(index):
        if index == 5:
            states.append(loader.state_dict())
            raise KeyboardInterrupt
        return index

    loader = DataLoader(kind(8, preempted), 2, stateful=True)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    for state in (*states, loader.state_dict()):
        resumed = DataLoader(kind(8, unchanged), 2, stateful=True)
        resumed.load_state_dict(state)
        assert torch.cat(list(resumed)).tolist() == [4, 5, 6, 7]


def test_numpy_integers_as_options_give_a_plain_state():
    loader = DataLoader(range(4), 2, num_workers=np.int64(1), stateful=True)
    next(iter(loader))
    loader.load_state_dict(stored(loader.state_dict()))
    assert [batch.tolist() for batch in loader] == [[2, 3]]


def test_a_resumed_stream_does_not_replay_its_first_epochs_draws():
    def make():
        stream = Counter(8, lambda index: 10_000 * random.getrandbits(40))
        return DataLoader(stream, None, stateful=True, **WORKERS["persistent"])

    loader, resumed = make(), make()
    first = set(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    rest = {it - 1000 for it in resumed}
    assert len(rest) == 7 and not rest & first


class WithStatefulIterator(data.IterableDataset):
    class Iterator:
        place = 0

        def __next__(self):
            self.place += 1
            if self.place > 5:
                raise StopIteration
            return self.place

        def state_dict(self):
            return self.place

        def load_state_dict(self, place):
            self.place = place

    def __iter__(self):
        return self.Iterator()


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "make",
    [lambda: Counter(9), WithStatefulIterator, OwnIterator],
    ids=["dataset", "iterator", "both in one"],
)
def test_a_stream_with_state_resumes(make, workers):
    assert_resumes_everywhere(lambda: DataLoader(make(), 2, stateful=True, **WORKERS[workers]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_without_state_is_read_again(workers):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(augmented, range(5))

    assert_resumes_everywhere(
        lambda: DataLoader(Stream(), 2, num_workers=workers, seeding="batch", stateful=True),
        every=2,
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Made, Counter])
def test_skipped_samples_are_not_read(kind, workers):
    loader = DataLoader(kind(20, unchanged), 2, num_workers=workers, stateful=True)
    seen = torch.cat(list(itertools.islice(loader, 6))).tolist()
    again = DataLoader(
        kind(20, lambda it: it // (it not in seen)), 2, num_workers=workers, stateful=True
    )
    again.load_state_dict(loader.state_dict())
    assert sorted(seen + torch.cat(list(again)).tolist()) == list(range(20))


@pytest.mark.parametrize("workers", [0, 3])
def test_the_state_never_waits_and_counts_what_came_out_of_order(workers, tmp_path):
    gate = Gate(tmp_path, 0)
    loader = DataLoader(Made(20, gate), None, num_workers=2, in_order=False, stateful=True)
    batches = iter(loader)
    seen = [next(batches) for _ in range(5)]
    state = stored(loader.state_dict())
    gate.open()
    again = DataLoader(range(20), None, num_workers=workers, stateful=True)
    again.load_state_dict(state)
    assert 0 not in seen
    assert list(again) == [it for it in range(20) if it not in seen]


def shuffled(length=30, **options):
    options = {"batch_size": 4, "shuffle": True, "stateful": True, **options}
    return DataLoader(Made(length, augmented), **options)


def test_a_run_can_be_resumed_at_every_step_in_turn():
    torch.manual_seed(3)
    want = list(steps(shuffled(seeding="batch", **WORKERS["persistent"]), 2))
    torch.manual_seed(3)
    loader, got = shuffled(seeding="batch", **WORKERS["persistent"]), []
    for _ in want:
        got.append(next(iter(loader), END))
        loader.load_state_dict(stored(loader.state_dict()))
    assert_same(got, want)


def test_workers_of_a_resumed_run_get_fresh_seeds():
    loader = shuffled(num_workers=1)
    batches = list(itertools.islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    batches += loader
    assert sorted(torch.cat([indices for indices, _ in batches]).tolist()) == list(range(30))
    assert torch.cat([draws[0] for _, draws in batches]).unique().numel() == 30


def finish_from(path):
    loader = shuffled(seeding="batch", num_workers=1)
    loader.load_state_dict(torch.load(path, weights_only=True))
    torch.save(list(steps(loader, 2)), path)


def test_a_new_process_resumes_from_a_file(tmp_path):
    loader, path = shuffled(seeding="batch", num_workers=2), str(tmp_path / "state")
    run = steps(loader, 2)
    next(run), next(run)
    torch.save(loader.state_dict(), path)
    in_new_process(finish_from, path)
    assert_same(torch.load(path, weights_only=True), list(run))


def test_only_a_stateful_loader_has_the_methods():
    assert not hasattr(DataLoader(range(3)), "state_dict")
    assert not hasattr(DataLoader(range(3)), "load_state_dict")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 31}, "dataset_length=30, and this loader 31"),
        ({"batch_size": 5}, "batch_size=4, and this loader 5"),
        ({"drop_last": True}, "drop_last"),
    ],
)
def test_the_state_of_another_loader_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        shuffled(**change).load_state_dict(shuffled().state_dict())


class Sharding(data.DistributedSampler):
    """A subclass, as Lightning's wrapper is."""


def sharded(world_size, **options):
    sampler = Sharding(range(24), world_size, 0, shuffle=False)
    return DataLoader(range(24), 2, sampler=sampler, stateful=True, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("world_size", [1, 4])
def test_other_ranks_resume_only_at_the_ends_of_an_epoch(world_size, workers):
    loader, epoch = sharded(2, num_workers=workers), list(sharded(world_size))
    batches = iter(loader)
    states = [loader.state_dict(), *(loader.state_dict() for _ in batches), loader.state_dict()]
    first, *inside, last, between = states
    for state, rest in [(first, epoch), (last, []), (between, epoch)]:
        resumed = sharded(world_size)
        resumed.load_state_dict(stored(state))
        assert_same([list(resumed), list(resumed)], [rest, epoch])
    assert len(inside) == 5
    for state in inside:
        with pytest.raises(ValueError, match=f"world_size=2, and this loader has {world_size}"):
            sharded(world_size).load_state_dict(state)


def test_an_unknown_version_is_refused():
    with pytest.raises(ValueError, match="version 3"):
        shuffled().load_state_dict(shuffled().state_dict() | {"version": 3})


def test_a_stream_does_not_resume_with_other_workers():
    loader = DataLoader(Counter(9), stateful=True)
    next(iter(loader))
    with pytest.raises(ValueError, match="num_workers=0"):
        DataLoader(Counter(9), num_workers=2, stateful=True).load_state_dict(loader.state_dict())


def test_a_datasets_state_is_refused_by_one_that_keeps_none():
    loader = DataLoader(Counter(9), stateful=True)
    next(iter(loader))
    with pytest.raises(ValueError, match="no load_state_dict"):
        DataLoader(WithStatefulIterator(), stateful=True).load_state_dict(loader.state_dict())


def paths_in(state, prefix=()):
    for key, value in state.items() if isinstance(state, dict) else enumerate(state[:3]):
        yield (*prefix, key)
        if isinstance(value, dict | list):
            yield from paths_in(value, (*prefix, key))


@pytest.mark.parametrize("damage", [None, -1, 5, 2**70, 0.5, "x", [], [7], {"x": 1}, KeyError])
def test_a_damaged_state_is_refused_or_harmless(damage):
    loader = shuffled(seeding="batch")
    next(iter(loader))
    for *parents, key in paths_in(loader.state_dict()):
        load_damaged(loader.state_dict(), parents, key, damage)


def load_damaged(state, parents, key, damage):
    owner, loader = state, shuffled(seeding="batch")
    for parent in parents:
        owner = owner[parent]
    if damage is KeyError:
        del owner[key]
    else:
        owner[key] = damage
    try:
        loader.load_state_dict(state)
    except ValueError:
        assert len(list(loader)) == 8
        return
    try:
        assert len(list(loader)) <= 8
    except ValueError:
        # Only drawing the indices again could show it.
        loader.load_state_dict({})
        assert len(list(loader)) == 8
