"""`state_dict` and `load_state_dict`."""

import copy
import pickle
import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from . import _random
from ._epochs import History, Resumption, check_workers
from ._keepers import has_state
from ._messages import Position
from ._sampling import Draws, Sampling

VERSION = 1


class Checkpoints:
    """Refers to the loader's parts, but not to the loader, which holds its methods."""

    def __init__(self, loader: Any, history: History) -> None:
        self._history = history
        self._loaded: dict[str, Any] = {}
        self.observe(loader)

    def observe(self, loader: Any) -> None:
        """Takes note of what the user may change between epochs."""
        self._dataset, self._sampling = loader.dataset, Sampling(loader)
        self._num_workers, self._habits = loader.num_workers, self._history.habits_of(loader)

    def _identity(self) -> dict[str, Any]:
        """What a state and a loader must agree on."""
        length, sampler = None, self._sampling.index_sampler
        with suppress(TypeError, NotImplementedError):
            length = len(self._dataset)
        size = getattr(sampler, "batch_size", None)
        return {
            "iterable": isinstance(self._dataset, IterableDataset),
            "dataset_length": length,
            "batch_size": int(size) if isinstance(size, Integral) else None,
            "drop_last": bool(getattr(sampler, "drop_last", False)),
        }

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as plain data. It never waits for a worker."""
        history, sampling = self._history, self._sampling
        if history.resumption:
            return copy.deepcopy(self._loaded)
        epoch = history.latest
        persistent, has_workers = history.habits or self._habits
        position = epoch.position() if epoch else Position()
        draws = epoch.indices if epoch and isinstance(epoch.indices, Draws) else None
        names = {*sampling.own_generators, *(draws.starts if draws else ())}
        if sampling.generator is None:
            names.add("torch")
        if not (sampling.is_torchs or (draws and draws.has_begun)):
            # Which ones it draws from has yet to be seen.
            names.update(_random.GLOBALS)
        progress = None
        if epoch and draws and not epoch.finished:
            progress = {
                "delivered": position.delivered,
                "ahead": list(position.ahead),
                "next_worker": position.next_worker,
                "is_whole": draws.ends_at(position.delivered),
                "world_size": sampling.world_size,
                "shared_seed": epoch.setup.shared_seed,
                "sampler": copy.deepcopy(draws.save(position.delivered)),
            }
        workers = position.workers
        if progress is None:
            # Workers that do not persist begin each epoch with the consumer's dataset.
            keeps = persistent or not has_workers
            workers = [(0, False, state) for _, _, state in workers if keeps]
        mark = None if progress else sampling.mark()
        used = {name: it for name, it in sampling.generators.items() if name in names}
        return {
            "version": VERSION,
            **self._identity(),
            "epoch": history.next_epoch - (progress is not None),
            "progress": progress,
            "sampler": mark and pickle.loads(mark),
            "generators": _random.snapshot(used),
            "first_seed": history.first_seed,
            "base_seed": history.base_seed,
            "habits": [persistent, has_workers],
            "num_workers": int(epoch.num_workers if epoch else self._num_workers),
            "workers": [
                {"batches": batches, "ended": ended, "state": state and pickle.loads(state)}
                for batches, ended, state in workers
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` carry on from a state, and sets the generators that it holds."""
        if not isinstance(state_dict, Mapping) or state_dict.get("version") != VERSION:
            found = state_dict.get("version") if isinstance(state_dict, Mapping) else state_dict
            raise ValueError(f"the state has version {found!r}, and this pinlane reads {VERSION}")
        state, history, sampling = copy.deepcopy(dict(state_dict)), self._history, self._sampling
        for key, value in self._identity().items():
            if state.get(key) != value:
                raise ValueError(f"the state has {key}={state.get(key)}, and this loader {value}")
        try:
            resumption = _parse(state, self._dataset)
            _fit_ranks(resumption, state["progress"], sampling)
            # Tried first, so that a bad state changes nothing.
            with _random.preserved(sampling.generators):
                _random.restore(sampling.generators, state["generators"])
                if resumption.sampler:
                    _random.restore(sampling.generators, resumption.sampler["generators"])
        except (LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
            raise ValueError(f"the state is malformed: {error!r}") from error
        check_workers(resumption, state["iterable"], self._num_workers)
        if state["iterable"] and any(n and not kept for n, _, kept in resumption.start.workers):
            warnings.warn(
                "the iterable dataset has no state_dict and load_state_dict, so it will be read "
                "again up to the saved position; that is right only if it repeats itself exactly",
                stacklevel=2,
            )

        _random.restore(sampling.generators, state["generators"])
        history.sampler_may_be_spent = state["sampler"] is not None
        if history.sampler_may_be_spent:
            sampling.load(state["sampler"])
        resumption.by_lightning = _is_inside_lightning()
        history.next_epoch, history.resumption = state["epoch"], resumption
        history.first_seed, history.base_seed = state["first_seed"], state["base_seed"]
        persistent, has_workers = state["habits"]
        history.habits = (persistent, has_workers)
        self._loaded = state


def _fit_ranks(resumption: Resumption, progress: Any, sampling: Sampling) -> None:
    """With another number of ranks, only the two ends of an epoch are the same places."""
    start, saved = resumption.start, resumption.sampler
    if saved is None or _count(progress, "world_size") == sampling.world_size:
        return
    if progress["is_whole"] and not saved["at"]:
        batches = len(sampling.index_sampler)
        resumption.start = start._replace(delivered=batches)
        saved["drawn"] = batches
    elif start.delivered or start.ahead:
        raise ValueError(
            f"the state is from inside an epoch with world_size={progress['world_size']}, and this "
            f"loader has {sampling.world_size}, so samples would be lost or repeated: resume with "
            "as many ranks, or from a state taken between two epochs"
        )


def _is_inside_lightning() -> bool:
    """The Trainer leaves no mark on a loader, so only the stack tells."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(it.startswith(("lightning.pytorch.", "pytorch_lightning.")) for it in modules)


def _count(owner: Mapping[str, Any], key: Any, limit: int = 2**63) -> int:
    value = owner[key]
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"the state is malformed: {key} is {value!r}")
    return value


def _reader_state(saved: Any, dataset: Any) -> bytes | None:
    """The reverse of `Fetcher.state`."""
    if saved is None:
        return None
    if not isinstance(saved, dict) or "ended" not in saved:
        raise ValueError(f"the state is malformed: a worker's state is {saved!r}")
    if "dataset" in saved and not has_state(dataset):
        raise ValueError("the state holds a dataset's state, and this one has no load_state_dict")
    return pickle.dumps(saved)


def _parse(state: dict[str, Any], dataset: Any) -> Resumption:
    """Checks all that a later `iter()` relies on."""
    _count(state, "epoch"), _count(state, "base_seed"), state["sampler"]
    if state["first_seed"] is not None:
        _count(state, "first_seed")
    if [type(it) for it in state["habits"]] != [bool, bool]:
        raise ValueError(f"the state is malformed: habits is {state['habits']!r}")
    workers = [
        (_count(it, "batches"), bool(it["ended"]), _reader_state(it["state"], dataset))
        for it in state["workers"]
    ]
    num_workers, progress = _count(state, "num_workers"), state["progress"]
    if progress is None:
        return Resumption(Position(workers=workers), num_workers, None, None)
    sampler = {key: progress["sampler"][key] for key in Draws.SAVED}
    if not (type(sampler["exhausted"]) is type(sampler["over"]) is bool):
        raise ValueError("the state is malformed: exhausted and over must be True or False")
    if any(type(it) is not int for it in sampler["epochs"].values()):
        raise ValueError(f"the state is malformed: epochs is {sampler['epochs']!r}")
    sampler["checksum"] = [_count(sampler["checksum"], at) for at in range(3)]
    drawn = _count(sampler, "drawn")
    delivered = _count(progress, "delivered", drawn + 1)
    _count(sampler, "at", delivered + 1)
    ahead = [_count({"ahead": number}, "ahead", drawn) for number in progress["ahead"]]
    start = Position(delivered, ahead, _count(progress, "next_worker"), workers)
    return Resumption(start, num_workers, sampler, progress["shared_seed"])
