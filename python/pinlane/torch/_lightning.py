"""What Lightning's Trainer knows of a loader's position, and the loader does not.

It reads ahead of a loader that has no length, and it ends an epoch by counting, without asking for
its end. So the two methods by which its fit loop saves and loads states are wrapped, to make the
loop known to the loader for as long as they run.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ._user_state import has_state

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_METHODS = ("on_save_checkpoint", "_load_combined_loader_states")
_fit_loop: ContextVar[Any] = ContextVar("pinlane_fit_loop", default=None)


def attach() -> None:
    """Does nothing unless Lightning has been imported."""
    for package in _PACKAGES:
        loop = getattr(sys.modules.get(f"{package}.loops.fit_loop"), "_FitLoop", None)
        for name in _METHODS:
            method = getattr(loop, name, None)
            if method and not hasattr(method, "_announces_loop"):
                setattr(loop, name, _announcing(method))


def _announcing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announcing(loop: Any, *args: Any, **kwargs: Any) -> Any:
        token = _fit_loop.set(loop)
        try:
            result = method(loop, *args, **kwargs)
            if method.__name__ == _METHODS[1]:
                _load_ignored_states(loop)
            return result
        finally:
            _fit_loop.reset(token)

    vars(announcing)["_announces_loop"] = True
    return announcing


def _load_ignored_states(loop: Any) -> None:
    """Lightning ignores the states in a checkpoint from after an epoch, which hold the shuffle."""
    states = loop._combined_loader_states_to_load
    loaders = [it for it in loop._combined_loader.flattened if has_state(it)] if states else []
    if len(loaders) == len(states):
        for loader, state in zip(loaders, states, strict=True):
            if hasattr(loader, "_pinlane"):
                loader.load_state_dict(state)
        loop._combined_loader_states_to_load = []


def has_read_ahead() -> bool:
    """Whether a Trainer that is saving holds a batch that it has not trained on."""
    return bool(getattr(getattr(_fit_loop.get(), "_data_fetcher", None), "batches", None))


def is_loading() -> bool:
    """Whether the state comes from a Trainer, which calls `set_epoch` only after `iter()`."""
    return _fit_loop.get() is not None


def has_ended_epoch() -> bool:
    """Whether a Trainer that is loading had trained on the saved epoch's last batch."""
    loop = _fit_loop.get()
    return loop is not None and bool(loop.epoch_loop.batch_progress.is_last_batch)
