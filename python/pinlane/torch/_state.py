"""`state_dict` and `load_state_dict`."""

import copy
import pickle
import warnings
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from torch.utils.data import IterableDataset

from .._native import Position
from . import _lightning, _random
from ._epochs import Epoch, History, Resumption, WorkerMode, check_workers
from ._recorded_draws import RecordedDraws
from ._sampling import Sampling, rank
from ._state_format import VERSION, count, parse, upgraded
from ._user_state import load_state, state_before_use


class Checkpoints:
    """Refers to the loader's parts, but not to the loader, which holds its methods."""

    def __init__(self, loader: Any, history: History) -> None:
        self._history = history
        self._seeding = "batch" if history.seeds_batches else "worker"
        self._loaded: dict[str, Any] = {}
        self.observe(loader)

    def observe(self, loader: Any) -> None:
        """Takes note of what the user may change between epochs."""
        self._dataset, self._sampling = loader.dataset, Sampling(loader)
        self._num_workers, self._mode = loader.num_workers, self._history.mode_of(loader)
        _lightning.attach()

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
        if self._history.resumption:
            return copy.deepcopy(self._loaded)
        return self.state_of(self._history.latest)

    def state_of(self, epoch: Epoch | None) -> dict[str, Any]:
        """Where one iterator stands, as plain data. It never waits for a worker."""
        history, sampling = self._history, self._sampling
        mode = history.saved_mode or self._mode
        is_under_way = epoch is not None and not epoch.progress.is_finished
        without_latest = is_under_way and _lightning.has_read_ahead()
        position = epoch.position(without_latest) if epoch else Position()
        draws = epoch.draws if epoch and isinstance(epoch.draws, RecordedDraws) else None
        progress = sampler = None
        if epoch and is_under_way:
            progress = {
                "delivered": position.delivered,
                "ahead": position.ahead,
                "next_worker": position.next_worker,
                "is_whole": bool(draws and draws.ends_at(position.delivered)),
                "shared_seed": epoch.setup.shared_seed,
                "world_size": sampling.world_size,
                "sampler": draws and copy.deepcopy(draws.save(position.delivered)),
            }
        else:
            sampler = state_before_use(sampling.stateful)
            position = mode.carry_over(position)
        return {
            "version": VERSION,
            **self._identity(),
            "sampler_kind": [sampling.kind, sampling.world_size],
            "seeding": self._seeding,
            "epoch": epoch.setup.epoch + (not is_under_way) if epoch else history.next_epoch,
            "progress": progress,
            "sampler": sampler and sampler.load(),
            "generators": self._generator_states(draws),
            "first_seed": history.first_seed,
            "base_seed": history.base_seed,
            "worker_mode": list(mode),
            "num_workers": int(epoch.num_workers if epoch else self._num_workers),
            "workers": [
                {"batches": it.batches, "ended": it.ended, "state": _plain(it.state, is_under_way)}
                for it in position.workers
            ],
        }

    def _generator_states(self, draws: RecordedDraws | None) -> dict[str, Any]:
        """Those that the loader and its sampler draw from."""
        sampling = self._sampling
        names = {*sampling.own_generators, *(draws.starts if draws else ())}
        if sampling.uses_torchs_global:
            names.add("torch")
        is_known = sampling.is_repeatable or isinstance(self._dataset, IterableDataset)
        if not (is_known or (draws and draws.drawn)):
            names.update(_random.GLOBALS)
        states = _random.snapshot({k: v for k, v in sampling.generators.items() if k in names})
        for others in (
            self._history.private_globals.states(),
            draws and draws.unrecorded_generators(),
        ):
            states.update({name: it for name, it in (others or {}).items() if name in names})
        return copy.deepcopy(states)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` carry on from a state. An empty one makes it start an epoch.

        It sets the loader's and the samplers' own generators, and none of the global ones.
        """
        history, sampling = self._history, self._sampling
        if isinstance(state_dict, Mapping) and not state_dict:
            history.resumption = history.latest = None
            return
        try:
            state = upgraded(state_dict)
            self._check_identity(state)
            resumption = parse(state, self._dataset)
            _fit_ranks(resumption, state["progress"], sampling)
            generators = _by_identity(state["generators"], sampling)
            # Tried first, so that a bad state changes nothing.
            with _random.preserved(sampling.generators):
                _random.restore(sampling.generators, generators)
                if saved := resumption.sampler:
                    saved["generators"] = _by_identity(saved["generators"], sampling)
                    _random.restore(sampling.generators, saved["generators"])
        except (LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
            raise ValueError(f"the state is malformed: {error!r}") from error
        check_workers(resumption, state["iterable"], self._num_workers)
        if state["iterable"] and any(map(_is_unverifiable, state["workers"])):
            warnings.warn(
                "the iterable dataset has no state_dict and load_state_dict, so it will be read "
                "again up to the saved position. This state is another rank's or an older "
                "release's, so it cannot show that the dataset has repeated itself",
                stacklevel=2,
            )

        history.sampler_may_be_spent = state["sampler"] is not None
        if history.sampler_may_be_spent and sampling.stateful is not None:
            with _random.preserved(_random.GLOBALS):
                load_state(sampling.stateful, copy.deepcopy(state["sampler"]))
        _random.restore(sampling.own_generators, generators)
        history.private_globals = _random.PrivateGlobals(generators)
        resumption.is_abandoned = _lightning.has_ended_epoch()
        if not _lightning.is_loading():
            # A sampler that this loader has not used yet may have been told its epoch already.
            resumption.untold_epochs = sampling.epochs(as_made=history.latest is None)
        history.next_epoch, history.resumption = state["epoch"], resumption
        history.first_seed, history.base_seed = state["first_seed"], state["base_seed"]
        history.saved_mode = WorkerMode(*state["worker_mode"])
        self._loaded = state

    def _check_identity(self, state: dict[str, Any]) -> None:
        for key, value in self._identity().items():
            if state.get(key) != value:
                raise ValueError(f"the state has {key}={state.get(key)}, and this loader {value}")
        if (seeding := state["seeding"]) not in (None, self._seeding):
            raise ValueError(
                f"the state was saved with seeding={seeding!r}, and this loader has "
                f"{self._seeding!r}, so it would make other batches: pass seeding={seeding!r}"
            )
        sampling = self._sampling
        kind, world_size = state["sampler_kind"] or (sampling.kind, 0)
        # Frameworks wrap or replace the sampler when the number of ranks changes.
        if kind != sampling.kind and world_size == sampling.world_size:
            raise ValueError(
                f"the state was saved with the sampler {kind}, and this loader has "
                f"{sampling.kind}: pass the same shuffle, sampler and batch_sampler"
            )


def _plain(state: bytes | None, is_under_way: bool) -> Any:
    """A worker's state. The checksum of a stream means nothing in another epoch."""
    plain = state and pickle.loads(state)
    return None if plain and "replay" in plain and not is_under_way else plain


def _is_unverifiable(worker: dict[str, Any]) -> bool:
    state = worker["state"] or {"replay": {}}
    return bool(worker["batches"]) and "replay" in state and state["replay"].get("rank") != rank()


def _by_identity(states: Mapping[str, Any], sampling: Sampling) -> dict[str, Any]:
    """A global generator that the loader was given as its own is still a global one."""
    named = sampling.named_generators
    return {_random.global_name(named.get(name)) or name: it for name, it in states.items()}


def _fit_ranks(resumption: Resumption, progress: Any, sampling: Sampling) -> None:
    """With another number of ranks, only the two ends of an epoch are the same places."""
    start, saved = resumption.start, resumption.sampler
    if saved is None or count(progress, "world_size") == sampling.world_size:
        return
    if progress["is_whole"] and not saved["at"]:
        saved["drawn"] = batches = len(sampling.index_sampler)
        resumption.start = Position(batches, [], start.next_worker, start.workers)
    elif start.delivered or start.ahead:
        raise ValueError(
            f"the state is from inside an epoch with world_size={progress['world_size']}, and this "
            f"loader has {sampling.world_size}, so samples would be lost or repeated: resume with "
            "as many ranks, or from a state taken between two epochs"
        )
