"""A seeded property: whatever befalls a loader, it gives the undisturbed batches or refuses."""

import pytest
from interrupting import END, LOADERS_CODE, Preempted, next_or_interrupt
from sources import Killer, Made, unchanged
from support import HERE, assert_same, generated, on_linux
from test_resume import SAMPLERS, seed_everything, stored
from torch.utils.data import IterableDataset, get_worker_info

from pinlane.torch import DataLoader

EPOCHS = 2


def worker_id():
    return info.id if (info := get_worker_info()) else 0


class Tally(Made):
    """A map-style dataset whose samples depend on how many each worker has read."""

    reads = 0

    def __getitem__(self, index):
        sample = self.make(index)
        self.reads += 1
        return 100 * self.reads + sample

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
        self.kind = rng.choice([Made, Made, Tally, Uneven, UnevenWithState])
        self.sampler = rng.choice([None, None, *SAMPLERS]) if issubclass(self.kind, Made) else None
        self.options = {"batch_size": rng.choice([None, 2, 3]), "stateful": True}
        self.options["seeding"] = rng.choice(["worker", "batch"])
        if issubclass(self.kind, Made) and not self.sampler:
            self.options["shuffle"] = rng.random() < 0.8
        if workers := rng.choice([0, 0, 1, 2, 3]):
            self.options |= {"num_workers": workers, "prefetch_factor": rng.randint(1, 3)}
            self.options |= {"persistent_workers": rng.random() < 0.5, "on_worker_death": "respawn"}

    def loader(self, seed, visit=unchanged):
        seed_everything(seed)
        sampler = self.sampler and SAMPLERS[self.sampler]()
        return DataLoader(self.kind(7, visit), sampler=sampler, **self.options)


def disturbed(run, rng, visit, got):
    loader, batches, checkpoints = run.loader(1, visit), None, 2
    # Interrupts land in the user's own code too, in some runs.
    code = (*LOADERS_CODE, str(HERE)) if rng.random() < 0.3 else LOADERS_CODE
    while sum(it is END for it in got) < EPOCHS:
        batches = iter(loader) if batches is None else batches
        error = rng.choice([KeyboardInterrupt, Preempted])
        try:
            got.append(
                next_or_interrupt(batches, rng.choice([10**9, rng.randrange(120)]), error, code)
            )
            batches = None if got[-1] is END else batches
        except error:
            pass
        if checkpoints and rng.random() < 0.15:
            state, checkpoints, batches = stored(loader.state_dict()), checkpoints - 1, None
            loader = run.loader(2 + checkpoints, visit)
            loader.load_state_dict(state)
            assert_same(loader.state_dict(), state)


@on_linux
@generated(60)
def test_a_disturbed_run_gives_the_same_batches_or_a_refusal(rng, tmp_path):
    run, got = Run(rng), []
    loader = run.loader(1)
    want = [step for _ in range(EPOCHS) for step in (*loader, END)]
    del loader
    deaths = rng.sample(range(14), rng.choice([0, 0, 2])) if "num_workers" in run.options else []
    try:
        disturbed(run, rng, Killer(tmp_path, *deaths), got)
    except RuntimeError as refusal:
        # Only what cannot be exact may be refused.
        is_lost_stream = run.kind is Uneven and (deaths or "num_workers" not in run.options)
        cause = "ended the sampler" if run.sampler else "iterable dataset|cannot be replayed"
        assert is_lost_stream or run.sampler, refusal
        with pytest.raises(RuntimeError, match=cause):
            raise
        want = want[: len(got)]
    assert_same(got, want, f"{run.kind.__name__}, {run.sampler}, {run.options}")
