"""A seeded property: whatever befalls a loader, it gives the undisturbed batches or refuses."""

from itertools import takewhile

import pytest
from interrupting import END, LOADERS_CODE, Preempted, next_or_interrupt
from sources import Killer, Made, augmented, unchanged
from support import HERE, assert_same, generated, on_linux
from test_resume import SAMPLERS, seed_everything, stored
from torch.utils.data import IterableDataset, get_worker_info

from pinlane.torch import DataLoader

EPOCHS = 3


def worker_id():
    return info.id if (info := get_worker_info()) else 0


class Tally(Made):
    """A map-style dataset whose samples depend on how many each worker has read."""

    reads = 0

    def __getitem__(self, index):
        sample = self.make(index)
        self.reads += 1
        return self.reads, sample

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Uneven(IterableDataset):
    def __init__(self, length, visit):
        self.length, self.visit = length, visit

    def own(self):
        return range(10 * worker_id(), 10 * worker_id() + self.length - 3 * worker_id())

    def __iter__(self):
        return map(self.visit, self.own())


class UnevenWithState(Uneven):
    place = 0

    def __iter__(self):
        for index in self.own()[self.place :]:
            sample = self.visit(index)
            self.place += 1
            yield sample
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Run:
    def __init__(self, rng):
        self.kind = rng.choice([Made, Made, Made, Tally, Uneven, UnevenWithState])
        self.sampler = rng.choice([None, None, *SAMPLERS]) if issubclass(self.kind, Made) else None
        self.options = {"batch_size": rng.choice([None, 2, 3]), "stateful": True}
        self.options["seeding"] = rng.choice(["worker", "batch", "batch"])
        if issubclass(self.kind, Made) and not self.sampler:
            self.options["shuffle"] = rng.random() < 0.8
        if workers := rng.choice([0, 0, 1, 2, 3]):
            self.options |= {"num_workers": workers, "prefetch_factor": rng.randint(1, 3)}
            self.options["persistent_workers"] = persists = rng.random() < 0.6
            self.options["on_worker_death"] = rng.choice(["raise", "respawn"])
        is_seeded = self.options["seeding"] == "batch"
        self.may_guess = bool(workers and persists and is_seeded and self.kind is Made)
        # Only these draws must be the same after a death or a resume.
        self.make = augmented if is_seeded else unchanged
        self.interrupts_the_user = rng.random() < 0.3
        # A `Tally` sample depends on its worker, which only a loader in order fixes.
        if workers and self.kind is not Tally and rng.random() < 0.3:
            self.options["in_order"] = self.may_guess = False

    def loader(self, seed, visit, **options):
        seed_everything(seed)
        sampler = self.sampler and SAMPLERS[self.sampler]()
        return DataLoader(self.kind(7, visit), sampler=sampler, **self.options, **options)


def disturbed(run, rng, visit, got):
    options = {"prefetch_epochs": run.may_guess and rng.random() < 0.8}
    loader, batches, checkpoints = run.loader(1, visit, **options), None, 2
    code = (*LOADERS_CODE, str(HERE)) if run.interrupts_the_user else LOADERS_CODE
    while sum(it is END for it in got) < EPOCHS:
        batches = iter(loader) if batches is None else batches
        error, has_died = rng.choice([KeyboardInterrupt, Preempted]), False
        try:
            got.append(
                next_or_interrupt(batches, rng.choice([10**9, rng.randrange(120)]), error, code)
            )
            batches = None if got[-1] is END else batches
        except error:
            pass
        except RuntimeError as failure:
            if not (has_died := "SIGKILL" in str(failure) and "replayed" not in str(failure)):
                raise
            assert run.options["on_worker_death"] == "raise"
        if has_died or (checkpoints > 0 and rng.random() < 0.15):
            state, checkpoints, batches = stored(loader.state_dict()), checkpoints - 1, None
            loader = run.loader(9 + checkpoints, visit, **options)
            loader.load_state_dict(state)
            assert_same(loader.state_dict(), state)


def assert_same_in_any_order(got, want, path):
    """Each epoch has the wanted batches. One that a refusal has cut short has some of them."""
    rest = iter(want)
    left = list(takewhile(lambda it: it is not END, rest))
    for step in got:
        if step is END:
            assert not left, path
            left = list(takewhile(lambda it: it is not END, rest))
        else:
            assert repr(step) in map(repr, left), path
            assert_same(step, left.pop(list(map(repr, left)).index(repr(step))), path)


@on_linux
@generated(60)
def test_a_disturbed_run_gives_the_same_batches_or_a_refusal(rng, tmp_path):
    run, got = Run(rng), []
    loader = run.loader(1, run.make)
    want = [step for _ in range(EPOCHS) for step in (*loader, END)]
    del loader
    deaths = rng.sample(range(14), rng.choice([0, 0, 2])) if "num_workers" in run.options else []
    try:
        disturbed(run, rng, Killer(tmp_path, *deaths, make=run.make), got)
    except RuntimeError as refusal:
        # Only what cannot be exact may be refused.
        is_interrupted = run.interrupts_the_user and "num_workers" not in run.options
        is_lost_stream = run.kind is Uneven and (deaths or is_interrupted)
        cause = "ended the sampler" if run.sampler else "iterable dataset|cannot be replayed"
        assert is_lost_stream or (run.sampler and run.interrupts_the_user), refusal
        with pytest.raises(RuntimeError, match=cause):
            raise
    else:
        assert len(got) == len(want)
    path = f"{run.kind.__name__}, {run.sampler}, {run.options}"
    if run.options.get("in_order", True):
        assert_same(got, want[: len(got)], path)
    else:
        assert_same_in_any_order(got, want, path)
