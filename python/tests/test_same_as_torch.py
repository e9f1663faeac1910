"""For the same seed: the same batches, order, worker seeds and generator state."""

import inspect
import itertools
import random
import time
import warnings

import numpy as np
import pytest
import torch
from sources import Counter, Made, Shards, draws, noisy, unchanged
from support import START_METHODS, assert_same, generated
from torch.utils import data
from torch.utils.data.datapipes.datapipe import IterDataPipe

from pinlane.torch import DataLoader

OWN_OPTIONS = {"memory_limit": 64 << 20, "on_worker_death": "respawn", "stateful": True}


def trace(cls, dataset, stops=(None, None), generator=True, make=dict, **options):
    """Every batch, and the generators' states after every step. `stops` breaks epochs short."""
    torch.manual_seed(7), np.random.seed(7), random.seed(7)
    generator = torch.Generator().manual_seed(11) if generator else None
    loader = cls(dataset, generator=generator, **make(), **options)

    def states():
        return [
            hash(it.get_state().numpy().tobytes())
            for it in (generator, torch.default_generator)
            if it
        ]

    steps = []
    for stop in stops:
        iterator = iter(loader)
        steps.append(states())
        for batch in itertools.islice(iterator, stop):
            steps.append((batch, states(), torch.rand(())))
        del iterator
        steps.append(states())
    return steps


def assert_like_torch(dataset, own=(), **options):
    assert_same(
        trace(DataLoader, dataset, **options, **dict(own)),
        trace(data.DataLoader, dataset, **options),
    )


def any_options(rng):
    options = {"batch_size": rng.choice([None, 1, 2, 3, 5]), "own": rng.choice([(), OWN_OPTIONS])}
    options["drop_last"] = options["batch_size"] is not None and rng.random() < 0.5
    if workers := rng.randint(0, 3):
        options["num_workers"], options["prefetch_factor"] = workers, rng.randint(1, 3)
        options["persistent_workers"] = rng.random() < 0.5
    return options | {"generator": rng.random() < 0.5}


@generated(20)
def test_map_style_epochs_match(rng):
    stops = [rng.choice([None, None, 0, 1, 3]) for _ in range(2)]
    dataset = Made(rng.randint(1, 24), noisy)
    assert_like_torch(dataset, shuffle=rng.random() < 0.7, stops=[*stops, None], **any_options(rng))


@generated(12)
def test_streams_of_unequal_length_match(rng):
    assert_like_torch(Shards(*(rng.randint(0, 9) for _ in range(3))), **any_options(rng))


def test_a_persistent_stream_matches_after_a_break():
    options = {"num_workers": 2, "persistent_workers": True, "batch_size": 2}
    assert_like_torch(Shards(30, 30), stops=(3, None), **options)


def test_a_break_leaves_a_stream_where_torch_does_when_seeding_by_batch():
    def slowly(index):
        time.sleep(0.01)
        return index

    options = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 4}
    assert_like_torch(Counter(20, slowly), own={"seeding": "batch"}, stops=(1, None), **options)


def test_a_generator_of_the_datasets_own_repeats_in_each_worker_as_in_torch():
    generator = np.random.default_rng(0)
    dataset = Made(4, lambda index: generator.integers(1000))
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}
    assert list(DataLoader(dataset, **options)) == [850, 850, 636, 636]


def seed_the_dataset(worker):
    data.get_worker_info().dataset.length += worker
    np.random.seed(worker + np.random.randint(100))


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_matches(method):
    options = {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    options["worker_init_fn"] = seed_the_dataset
    dataset = Made(20, noisy)
    assert_same(
        trace(DataLoader, dataset, multiprocessing_context=method, **options),
        trace(data.DataLoader, dataset, **options),
    )


class EagerSampler:
    """Draws as soon as it is iterated over, so that every `iter()` counts."""

    def __iter__(self):
        return iter(torch.randperm(12).tolist())


class LazySampler:
    """Draws at every step, so that its timing counts."""

    def __iter__(self):
        return ([int(torch.randint(12, ())), at] for at in range(9))


class RestartingSampler:
    """Is its own iterator, and starts again at every `iter()`."""

    def __iter__(self):
        self.left = list(range(5))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return [self.left.pop()]


SAMPLING = {
    "restarting": lambda: {"batch_sampler": RestartingSampler()},
    "eager": lambda: {"sampler": EagerSampler(), "batch_size": None},
    "lazy": lambda: {"batch_sampler": LazySampler()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 2, 3], 7), "batch_size": 2},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(12), 3, 1), "batch_size": 3},
    "tensor indices": lambda: {"sampler": torch.arange(9).split(2), "batch_size": None},
    "scalar tensors": lambda: {"sampler": torch.arange(5), "batch_size": 2},
    "other indices": lambda: {
        "sampler": ["a", (1, "b"), np.int64(3), 2**70, torch.ones(2), np.arange(3)],
        "batch_size": 2,
        "collate_fn": unchanged,
    },
    "no index at all": lambda: {"sampler": []},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_any_sampler_and_index_type_matches(sampling, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "stops": (2, None)}
    assert_like_torch(Made(12, noisy), make=SAMPLING[sampling], generator=False, **options)


class Rewinding:
    """Is its own iterator, and rewinds when it ends, so one call too many starts it again."""

    calls = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.calls += 1
        if self.calls % 4 == 0:
            raise StopIteration
        return [self.calls % 4]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_sampler_that_has_ended_is_asked_no_more_often_than_by_torch(persistent):
    def run(cls):
        options = {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": persistent}
        loader = cls(range(4), batch_sampler=Rewinding(), **options)
        return [(list(itertools.islice(loader, 9)), loader.batch_sampler.calls) for _ in range(2)]

    assert_same(run(DataLoader), run(data.DataLoader))


class Batched(Made):
    def __getitems__(self, indices):
        return self.make(indices)


@pytest.mark.parametrize("shape", [list, tuple])
def test_getitems_is_used(shape):
    dataset = Batched(7, lambda indices: shape((-it, str(it), draws()) for it in indices))
    assert_like_torch(dataset, batch_size=3, num_workers=2)


class Numbers(IterDataPipe):
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_datapipes_are_shuffled_and_sharded_alike(workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "batch_size": 3}
    assert_like_torch(Numbers().shuffle().sharding_filter(), **options)


def test_a_stream_is_never_sharded_unasked():
    class Three(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

        def __len__(self):
            return 3

    loader = DataLoader(Three(), batch_size=None, num_workers=2)
    assert len(loader) == 3
    with pytest.warns(UserWarning, match="was reported to be 3"):
        assert list(loader) == [0, 0, 1, 1, 2, 2]


def test_flags_and_counts_may_be_of_any_type_that_torch_takes():
    options = {"num_workers": np.int64(2), "prefetch_factor": np.int8(1), "timeout": np.float32(99)}
    if "in_order" in inspect.signature(data.DataLoader).parameters:
        options["in_order"] = 1
    assert_like_torch(range(5), persistent_workers=1, pin_memory=0, **options)


def test_iterators_of_one_loader_run_side_by_side():
    loader = DataLoader(range(10), batch_size=2, num_workers=2)
    pairs = list(zip(loader, loader, strict=True))
    assert_same(pairs, [(it, it) for it in torch.arange(10).split(2)])
    assert loader.stats()["batches"] == 10


def test_it_has_every_argument_and_attribute_of_torchs():
    ours, theirs = (inspect.signature(cls).parameters for cls in (DataLoader, data.DataLoader))
    describe = [[(it.name, it.kind, it.default) for it in of.values()] for of in (ours, theirs)]
    assert describe[0][: len(theirs)] == describe[1]
    loader = DataLoader(range(4), num_workers=1)
    assert isinstance(loader, data.DataLoader)
    assert vars(loader).keys() >= vars(data.DataLoader(range(4), num_workers=1)).keys()
    assert len(iter(loader)) == len(loader) == 4


@pytest.mark.skipif(
    getattr(torch, "accelerator", torch.cuda).is_available(),
    reason="this machine has an accelerator",
)
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_without_an_accelerator_warns_as_torch_does(workers):
    outcomes = []
    for cls in (DataLoader, data.DataLoader):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            batches = list(cls(range(4), 2, num_workers=workers, pin_memory=True))
        outcomes.append((batches, [str(it.message) for it in caught]))
    (ours, our_warnings), (theirs, their_warnings) = outcomes
    assert_same(ours, theirs)
    assert len(our_warnings) == 1 and "no accelerator" in our_warnings[0]
    # The oldest torch gives no warning.
    assert torch.__version__ < "2.5" or our_warnings == their_warnings


def test_the_profiler_sees_each_step():
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(range(3)))
    assert sum(it.name.startswith("enumerate(DataLoader)") for it in profile.function_events) == 4
