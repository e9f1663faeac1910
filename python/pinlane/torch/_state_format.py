"""Reading a saved state: its versions, and all the checks that a later `iter()` relies on."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

from .._native import Position, WorkerPosition
from ._epochs import Resumption
from ._user_state import has_state

VERSION = 2
_TORCHDATA_KEYS = {"_snapshot", "_num_yielded", "_sampler_iter_yielded", "_iterator_finished"}


def upgraded(state_dict: Any) -> dict[str, Any]:
    """A copy of a state of any release, in the current version."""
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"the state must be what state_dict() returned, not {state_dict!r:.80}")
    version = state_dict.get("version")
    if version is None and state_dict.keys() & _TORCHDATA_KEYS:
        raise ValueError(
            "the state was written by torchdata's StatefulDataLoader, and pinlane cannot resume "
            "from it. Finish that epoch with torchdata, or load {} to start a new one"
        )
    if version is None:
        raise ValueError(
            f"this is not a loader's state: its keys are {list(state_dict)!r:.120}. Pass what "
            "loader.state_dict() returned, which may be one entry of your checkpoint"
        )
    if version not in (1, VERSION):
        raise ValueError(
            f"the state has version {version!r}, and this pinlane reads 1 to {VERSION}"
        )
    state = copy.deepcopy(dict(state_dict))
    return _from_version_1(state) if version == 1 else state


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    state.update(version=2, sampler_kind=None, seeding=None, worker_mode=state.pop("habits"))
    if (progress := state["progress"]) and state["iterable"]:
        progress["sampler"] = None
    elif progress:
        saved = progress["sampler"]
        saved.update(iterator=None, moves=[bool(saved["at"]), False], checksum_at=0)
        # It was kept only for samplers that were drawn from the start, and were not torch's.
        if saved["at"] or not saved["checksum"][2]:
            saved["checksum"][2] = None
    return state


def count(owner: Any, key: Any, limit: int = 2**62) -> int:
    value = owner[key]
    if type(value) is not int or not 0 <= value < limit:
        raise ValueError(f"the state is malformed: {key} is {value!r}")
    return value


def _check_flags(owner: Mapping[str, Any], key: str) -> None:
    if [type(it) for it in owner[key]] != [bool, bool]:
        raise ValueError(f"the state is malformed: {key} is {owner[key]!r}")


def _reader_state(saved: Any, dataset: Any) -> bytes | None:
    """The reverse of a fetcher's `state`."""
    if saved is None:
        return None
    if not isinstance(saved, dict) or "ended" not in saved:
        raise ValueError(f"the state is malformed: a worker's state is {saved!r}")
    if "dataset" in saved and not has_state(dataset):
        raise ValueError("the state holds a dataset's state, and this one has no load_state_dict")
    return pickle.dumps(saved)


def parse(state: dict[str, Any], dataset: Any) -> Resumption:
    count(state, "epoch"), count(state, "base_seed", 2**63), state["sampler"]
    if state["first_seed"] is not None:
        count(state, "first_seed", 2**63)
    _check_flags(state, "worker_mode")
    workers = [
        WorkerPosition(count(it, "batches"), bool(it["ended"]), _reader_state(it["state"], dataset))
        for it in state["workers"]
    ]
    num_workers, progress = count(state, "num_workers"), state["progress"]
    if progress is None:
        return Resumption(Position(workers=workers), num_workers, is_mid_epoch=False)
    sampler = None if state["iterable"] else _parse_sampler(progress["sampler"])
    drawn = sampler["drawn"] if sampler else 2**61
    delivered = count(progress, "delivered", drawn + 1)
    if sampler:
        count(sampler, "at", delivered + 1)
    ahead = [count({"ahead": number}, "ahead", drawn) for number in progress["ahead"]]
    start = Position(delivered, ahead, count(progress, "next_worker"), workers)
    return Resumption(start, num_workers, True, sampler, progress["shared_seed"])


def _parse_sampler(saved: Mapping[str, Any]) -> dict[str, Any]:
    sampler = dict(saved)
    sampler["state"], sampler["iterator"], sampler["generators"]
    count(sampler, "drawn"), count(sampler, "checksum_at", 2**32)
    _check_flags(sampler, "moves")
    if not (type(sampler["exhausted"]) is type(sampler["over"]) is bool):
        raise ValueError("the state is malformed: exhausted and over must be True or False")
    if any(type(it) is not int for it in sampler["epochs"].values()):
        raise ValueError(f"the state is malformed: epochs is {sampler['epochs']!r}")
    rank, world_size, checksum = sampler["checksum"]
    sampler["checksum"] = [rank, world_size, checksum]
    return sampler
