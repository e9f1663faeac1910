"""Putting torch's own DataLoader on pinlane, by replacing how it makes its iterator.

The class stays the same, so subclasses, `isinstance` and frameworks that rebuild a loader are not
affected, and neither is a loader's pickle.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import _utils, dataloader

from .._channel import Backing
from .._run import environment
from ._iterator import EpochIterator
from ._loader import iterate
from ._parallel import MAX_PREFETCH, MAX_WORKERS
from ._profiling import journal
from ._session import OnWorkerDeath, Options, Seeding, Session

_TORCH_FOLDER = os.path.dirname(torch.__file__)
# pinlane's iterators never run these, so they would bypass whoever has replaced one.
_BYPASSED = (
    (_utils.worker, "_worker_loop"),
    (_utils.fetch._IterableDatasetFetcher, "fetch"),
    (dataloader._BaseDataLoaderIter, "__next__"),
    (dataloader._SingleProcessDataLoaderIter, "__init__"),
    (dataloader._SingleProcessDataLoaderIter, "_next_data"),
    (dataloader._MultiProcessingDataLoaderIter, "__init__"),
    (dataloader._MultiProcessingDataLoaderIter, "_next_data"),
)

_options: Options | None = None
"""`None` unless pinlane is installed."""
_replaced: dict[tuple[type, str], tuple[Any, Any]] = {}
"""For each replaced method, torch's and ours."""
_sessions: dict[int, Session] = {}
"""By the loader's `id`, since a subclass need not be hashable."""
_served: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The loaders of those sessions."""


def install(
    *,
    device: torch.device | str | int | None = None,
    memory_limit: int | None = None,
    backing: Backing = "auto",
    on_worker_death: OnWorkerDeath = "raise",
    seeding: Seeding = "worker",
    prefetch_epochs: bool = False,
    report: bool | None = None,
) -> None:
    """Puts every torch DataLoader on pinlane from its next `iter()`, here and in child processes.

    The options are those of `pinlane.torch.DataLoader`. Calling it again changes them.

    Args:
        prefetch_epochs: applies only to the loaders that can have it.
        report: whether to print `reports()` to standard error at exit. By default that stays as
            it is: off, or on under `pinlane run`.
    """
    global _options
    _options = Options(
        device, memory_limit, backing, on_worker_death, seeding, prefetch_epochs=prefetch_epochs
    )
    if report is not None:
        journal.prints_at_exit = report
    _replace(dataloader.DataLoader, "_get_iterator", _get_iterator)
    _replace(dataloader._BaseDataLoaderIter, "__init__", _note_new_iterator)
    _replace(dataloader._BaseDataLoaderIter, "_reset", _note_reset)
    environment.enable(
        {
            "device": str(device) if isinstance(device, torch.device) else device,
            "memory_limit": memory_limit and int(memory_limit),
            "backing": backing,
            "on_worker_death": on_worker_death,
            "seeding": seeding,
            "prefetch_epochs": bool(prefetch_epochs),
            "report": journal.prints_at_exit,
        }
    )


def uninstall() -> None:
    """Undoes `install` from each loader's next `iter()`. Epochs that have begun go on as they are.

    Persistent workers end with their iterator, and torch starts its own.
    """
    global _options
    _options, journal.prints_at_exit = None, False
    for (owner, name), (theirs, ours) in list(_replaced.items()):
        # If someone has wrapped ours since, it stays, and passes every call on.
        if vars(owner)[name] is ours:
            setattr(owner, name, theirs)
            del _replaced[owner, name]
    for loader in list(_served.values()):
        if isinstance(getattr(loader, "_iterator", None), EpochIterator):
            loader._iterator = None
    _served.clear()
    _sessions.clear()
    environment.disable()


def _replace(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    if (owner, name) in _replaced:
        return
    theirs = vars(owner)[name]

    @functools.wraps(theirs)
    def ours(*args: Any, **kwargs: Any) -> Any:
        return replacement(theirs, *args, **kwargs) if _options else theirs(*args, **kwargs)

    _replaced[owner, name] = theirs, ours
    setattr(owner, name, ours)


def _get_iterator(theirs: Callable[[Any], Any], loader: Any) -> Any:
    if _obstacle(loader):
        return theirs(loader)
    if loader.num_workers:
        loader.check_worker_number_rationality()
    return iterate(loader, _session_of(loader))


def _session_of(loader: Any) -> Session:
    assert _options is not None
    session = _sessions.get(id(loader))
    if session is None:
        weakref.finalize(loader, _sessions.pop, id(loader), None).atexit = False
        _served[id(loader)] = loader
    if session is None or session.options != _options:
        session = _sessions[id(loader)] = Session(_options)
    return session


def _obstacle(loader: Any) -> str | None:
    """Why pinlane's iterator would not do what torch's does."""
    functions = {f"{owner.__name__}.{name}": getattr(owner, name) for owner, name in _BYPASSED}
    functions["DataLoader._get_iterator"] = _replaced[dataloader.DataLoader, "_get_iterator"][0]
    for name, function in functions.items():
        # A wrapper may have copied the name and the module, but not the code.
        file = getattr(getattr(function, "__code__", None), "co_filename", "other code")
        if not (file.startswith(_TORCH_FOLDER) or f"torch{os.sep}utils{os.sep}data" in file):
            return f"{file} has replaced torch's {name}, which pinlane would bypass"
    if loader.num_workers > MAX_WORKERS or (loader.prefetch_factor or 0) > MAX_PREFETCH:
        return f"pinlane takes at most {MAX_WORKERS} workers and a prefetch of {MAX_PREFETCH}"
    return None


def _note_new_iterator(theirs: Callable[..., None], iterator: Any, loader: Any) -> None:
    """pinlane's iterators do not run torch's constructor, so this loader stays on torch."""
    theirs(iterator, loader)
    reason = "it builds its iterator itself"
    if type(loader).__module__.startswith("fastai."):
        reason += "; call pinlane.fastai.attach(dls)"
    elif type(loader).__module__.startswith("torchdata."):
        reason += "; import StatefulDataLoader from pinlane.torch"
    journal.note_on_torch(loader, _obstacle(loader) or reason)


def _note_reset(
    theirs: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False
) -> None:
    theirs(iterator, loader, first_iter)
    if not first_iter:
        reason = "its persistent workers were started before install(), and have their own state"
        journal.note_on_torch(loader, reason)
