"""`prefetch_epochs`: workers start on the next epoch early, and no batch changes."""

import itertools
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from sources import Counter, Made, augmented
from support import assert_same, eventually, generated, on_linux
from test_every_sample_once import Tally
from test_resume import CountsEpochs, seed_everything, stored
from torch.utils import data

from pinlane import SharedList
from pinlane.torch import Cached, DataLoader

OPTIONS = {"num_workers": 2, "persistent_workers": True, "seeding": "batch"}


def early(dataset, **options):
    return DataLoader(dataset, **{**OPTIONS, "prefetch_epochs": True, **options})


def guesses(loader):
    return loader.stats()["right_guesses"], loader.stats()["wrong_guesses"]


class Logged:
    """Notes each read in a file."""

    def __init__(self, directory, make=int):
        self.log, self.make = directory / "log", make
        self.log.touch()

    def __call__(self, index):
        with self.log.open("a") as file:
            file.write(f"{index}\n")
        return self.make(index)

    def reads(self):
        return [int(it) for it in self.log.read_text().split()]


def own():
    return torch.Generator().manual_seed(3)


SAMPLERS = {
    "sequential": lambda it: data.SequentialSampler(it),
    "global": lambda it: data.RandomSampler(it),
    "own": lambda it: data.RandomSampler(it, generator=own()),
    "with replacement": lambda it: data.RandomSampler(it, True, 13, own()),
    "subset": lambda it: data.SubsetRandomSampler(range(1, len(it))),
    "weighted": lambda it: data.WeightedRandomSampler([1.0] * len(it), 9, generator=own()),
    "distributed": lambda it: data.DistributedSampler(it, 2, 1),
    "list": lambda it: list(range(len(it)))[::-1],
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_torchs_samplers_are_guessed_right_and_made_early(sampler, tmp_path):
    dataset = Made(20, log := Logged(tmp_path))
    loader = early(dataset, batch_size=2, sampler=SAMPLERS[sampler](dataset))
    got = 0
    for epoch in range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        got += len(torch.cat(list(loader)))
        eventually(lambda reads=got + 8: len(log.reads()) == reads)
    assert guesses(loader) == (2, 0)


def run(seed, prefetch_epochs):
    """All that a script of random steps sees, of its batches and of its generators."""
    rng, dataset, seen = random.Random(seed), Made(3 + seed % 17, augmented), []
    seed_everything(seed)
    samplers = [*SAMPLERS.values(), lambda it: CountsEpochs()]
    sampler, in_order = rng.choice(samplers)(dataset), rng.random() < 0.8
    options = {"num_workers": rng.randint(1, 3), "prefetch_factor": rng.randint(1, 3)}
    options |= {"batch_size": rng.choice([None, 2, 3]), "stateful": rng.random() < 0.5}
    loader = early(dataset, sampler=sampler, prefetch_epochs=prefetch_epochs, **options)
    loader.in_order = in_order
    for epoch in range(6):
        getattr(sampler, "set_epoch", int)(rng.choice([epoch, epoch, epoch, 0, 9]))
        most = rng.choice([None, None, rng.randrange(8)]) if in_order else None
        batches = [repr(it) for it in itertools.islice(loader, most)]
        seen.append([batches if in_order else sorted(batches), torch.get_rng_state()])
        step = rng.randrange(8)
        if step == 0:
            torch.rand(1, generator=getattr(sampler, "generator", None))
        elif step == 1:
            dataset.length = max(2, dataset.length - 2)
            if isinstance(sampler, list):
                del sampler[2:]
            elif isinstance(sampler, data.DistributedSampler):
                sampler.num_samples, sampler.total_size = 1, 2
                sampler.drop_last = True
        elif step == 2 and options["stateful"]:
            loader.load_state_dict(stored(loader.state_dict()))
    return seen, getattr(sampler, "epoch", None), random.random()


@on_linux
@generated(30)
def test_whatever_the_script_does_the_batches_are_the_same(rng):
    seed = rng.randrange(10**6)
    assert_same(run(seed, True), run(seed, False))


def test_a_sampler_of_the_users_is_never_run_ahead_and_is_guessed_to_repeat():
    class Backwards:
        runs = 0

        def __iter__(self):
            self.runs += 1
            yield from range(5, -1, -1)

    loader = early(range(6), sampler=Backwards())
    assert [len(list(loader)) for _ in range(3)] == [6] * 3
    assert (loader.sampler.runs, guesses(loader)) == (3, (2, 0))


def test_guessing_pauses_while_it_is_wrong():
    loader = early(range(50), shuffle=True)
    for is_disturbed in [True] * 5 + [False] * 4:
        list(loader)
        torch.rand(int(is_disturbed))
    assert guesses(loader) == (2, 2)


def raising(index):
    raise OSError(f"sample {index} is not there")


def dying(index):
    os.kill(os.getpid(), signal.SIGKILL)


@on_linux
@pytest.mark.parametrize(("mishap", "error"), [(raising, OSError), (dying, RuntimeError)])
@pytest.mark.parametrize("outcome", ["unwanted", "passed", "lasts"])
def test_a_mishap_counts_only_when_its_batch_is_due(mishap, error, outcome, tmp_path):
    sampler = data.DistributedSampler(range(40), 5, 0)

    def indices(epoch):
        sampler.set_epoch(epoch)
        return list(sampler)

    bad = next(it for it in indices(1)[:4] if it not in indices(0))
    tried = tmp_path / "tried"

    def make(index):
        if index == bad and (outcome == "lasts" or not tried.exists()):
            tried.touch()
            mishap(index)
        return index

    loader = early(Made(40, make), batch_size=None, sampler=sampler)
    assert list(loader) == indices(0)
    eventually(tried.exists)
    epoch = next(it for it in range(2, 99) if bad not in indices(it))
    want = indices(epoch if outcome == "unwanted" else 1)
    if outcome == "lasts":
        with pytest.raises(error, match=str(bad)):
            list(loader)
    else:
        assert list(loader) == want


class Scaled:
    def __init__(self, scale, visit=int):
        self.scale, self.visit = scale, visit

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.visit(index * int(self.scale[0]))


@pytest.mark.parametrize(("size", "through_numpy"), [(1, True), (10**5, False)])
def test_a_write_to_a_shared_tensor_reaches_the_next_epoch(size, through_numpy, tmp_path):
    scale, log = torch.ones(size).share_memory_(), Logged(tmp_path)
    loader = early(Scaled(scale, log), batch_size=None)
    assert list(loader) == list(loader) == [0, 1, 2, 3, 4, 5]
    eventually(lambda: len(log.reads()) == 16)
    (scale.numpy() if through_numpy else scale)[0] = 2
    assert (list(loader), guesses(loader)) == ([0, 2, 4, 6, 8, 10], (1, 1))


@on_linux
def test_discarded_batches_are_made_again(tmp_path):
    (file := tmp_path / "data").write_text("old")
    log = Logged(tmp_path)
    loader = early(Made(4, lambda it: (file.read_text(), log(it))[0]), batch_size=None)
    assert list(loader) == ["old"] * 4
    eventually(lambda: len(log.reads()) == 8)
    file.write_text("new")
    loader.discard_prefetched()
    assert list(loader) == ["new"] * 4


def reading(value):
    return Made(4, lambda it: value.value)


def mapped(path, mode):
    np.arange(4).tofile(path / "data")
    return np.memmap(path / "data", np.int64, mode)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda _: range(4), {"seeding": "worker"}, 'needs seeding="batch"'),
        (lambda _: range(4), {"persistent_workers": False}, "needs persistent_workers"),
        (lambda _: range(4), {"persistent_workers": False, "num_workers": 0}, "num_workers above"),
        (lambda _: Counter(4), {}, "is iterable"),
        (lambda _: Tally(4, int), {}, "has a state_dict"),
        (lambda _: Scaled(multiprocessing.Array("i", 1)), {}, r"dataset\.scale \(Synchronized"),
        (lambda _: reading(multiprocessing.RawValue("i")), {}, "value.* is shared memory"),
        (lambda _: Scaled(torch.ones(1).share_memory_().numpy()), {}, r"dataset\.scale"),
        (lambda path: Scaled(mapped(path, "r+")), {}, "read-only"),
        (lambda _: Scaled([1], random.Random(1).randrange), {"num_workers": 1}, "generator"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, options, cause, tmp_path):
    with pytest.raises(ValueError, match=f"prefetch_epochs.*{cause}"):
        iter(early(make(tmp_path), **options))


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_file_that_is_mapped_privately_is_no_obstacle(mode, tmp_path):
    loader = early(mapped(tmp_path, mode), batch_size=4, num_workers=1)
    assert [it.tolist() for _ in range(2) for it in loader] == [[0, 1, 2, 3]] * 2


def test_the_global_generators_and_our_own_shared_datasets_are_no_obstacle():
    draws = [random.randint, np.random.randint, torch.default_generator]
    cached = Cached(SharedList(range(4)))
    loader = early(Made(4, lambda it: cached[it] + draws[0](0, 0)), batch_size=None, num_workers=1)
    assert (list(loader), list(loader), guesses(loader)) == ([0, 1, 2, 3], [0, 1, 2, 3], (1, 0))
