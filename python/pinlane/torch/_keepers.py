"""The user's datasets, samplers and iterators that keep a state of their own."""

import pickle
from typing import Any

import torch


def has_state(obj: object) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


def is_same(one: Any, other: Any) -> bool:
    """Compares states by value. The pickles of equal tensors differ, by their addresses."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if pickle.dumps(one) == pickle.dumps(other):
        return True
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return isinstance(one, str | bytes) and one == other


def undo_restart(keeper: Any, iterator: Any, state: Any) -> None:
    """One that is its own iterator may have started over in `iter()`, after `state` was loaded."""
    if iterator is keeper and not is_same(keeper.state_dict(), state):
        keeper.load_state_dict(state)
