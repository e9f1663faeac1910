"""fastai, whose DataLoader is not torch's, and builds torch's private iterators itself.

A loader is attached by an attribute, so it keeps its class and pickles. Importing this module
makes fastai look for that attribute; a loader without it goes fastai's own way.
"""

import functools
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.context import BaseContext
from typing import Any, NoReturn, TypeVar

import torch

from ._frameworks.versions import require

require("fastai")

from fastai.data import core, load

from ._channel import Backing
from ._frameworks import culprits
from .torch._loader import iterate
from .torch._session import Options, Session

__all__ = ["attach"]

_Loaders = TypeVar("_Loaders")
# The hooks that fastai calls only in the consumer. `after_batch` is where device state lives.
_CONSUMER_HOOKS = ("before_iter", "after_batch", "after_iter")
# Ours, and the dataset's iterator, which an unfinished epoch without workers leaves behind.
_CONSUMER_STATE = ("_pinlane", "stats", "it")


def attach(
    dls: _Loaders,
    *,
    multiprocessing_context: str | BaseContext | None = None,
    device: torch.device | str | int | None = None,
    memory_limit: int | None = None,
    backing: Backing = "auto",
) -> _Loaders:
    """Moves a `DataLoaders`, or one fastai `DataLoader`, onto pinlane, and returns it.

    Each loader gains `stats()`. What `new()` makes of it is attached too, and shares its arenas and
    counters. `Learner.export` writes stock loaders.

    Args:
        multiprocessing_context: how workers are started. By default, as `multiprocessing` does.
        device: a CUDA device to which batches are uploaded ahead of the consumer.
        memory_limit: the most bytes of shared memory for each loader.
        backing: `"shm"` for `/dev/shm`, `"memfd"`, or `"auto"` for whichever has room.
    """
    options = Options(device, memory_limit, backing)
    if isinstance(multiprocessing_context, BaseContext):
        multiprocessing_context = multiprocessing_context.get_start_method()
    if multiprocessing_context not in (None, *(methods := multiprocessing.get_all_start_methods())):
        raise ValueError(
            f"multiprocessing_context must be one of {methods}, not {multiprocessing_context!r}"
        )
    loaders = dls.loaders if isinstance(dls, core.DataLoaders) else [dls]
    for loader in loaders:
        if not isinstance(loader, load.DataLoader):
            raise TypeError(
                f"attach takes fastai's loaders, not a {type(loader).__module__}."
                f"{type(loader).__qualname__}. In the place of torch's DataLoader, use "
                "pinlane.torch.DataLoader, which needs no attaching"
            )
    for loader in loaders:
        _Attachment(Session(options), multiprocessing_context).put_on(loader)
    return dls


class _Attachment:
    """Unpickling one imports this module, which is all that a new process needs."""

    def __init__(self, session: Session, start_method: str | None) -> None:
        self.session, self.start_method = session, start_method

    def put_on(self, loader: Any) -> None:
        vars(loader).update(_pinlane=self, stats=self.session.stats)

    def sibling(self) -> "_Attachment":
        return _Attachment(self.session.sibling(), self.start_method)


def _layers(loader: Any) -> list[Any]:
    """The loader, and the one that it wraps if it is a `DistributedDL`."""
    inner = vars(loader).get("dl")
    return [loader, *_layers(inner)] if isinstance(inner, load.DataLoader) else [loader]


def _attachment_of(loader: Any) -> _Attachment | None:
    """By `vars`, since a loader passes unknown attributes on to its dataset."""
    return next(filter(None, (vars(it).get("_pinlane") for it in _layers(loader))), None)


class _Settings:
    """What fastai shows to torch's iterators, with our start method."""

    # fastai makes a new iterator for each epoch, whatever it was asked.
    persistent_workers = False

    def __init__(self, fake: Any, start_method: str | None) -> None:
        self._fake = fake
        self.multiprocessing_context = multiprocessing.get_context(start_method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fake, name)


def _batches(fake: Any, attachment: _Attachment) -> Iterator[Any]:
    if not fake.num_workers:
        yield from iterate(fake, attachment.session)
        return
    settings = _Settings(fake, attachment.start_method)
    is_forked = settings.multiprocessing_context.get_start_method() == "fork"
    with nullcontext() if is_forked else _pickling(fake.d):
        iterator: Any = iterate(settings, attachment.session)
    try:
        with _naming_device_state(fake.d) if is_forked else nullcontext():
            yield from iterator
    finally:
        # fastai's loop cannot go on after an error, whose traceback would keep the workers.
        iterator._shutdown_workers()


@contextmanager
def _pickling(loader: Any) -> Iterator[None]:
    with _without_consumer_parts(loader):
        try:
            yield
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            if path := culprits.unpicklable({"dl": loader}):
                error.args = (
                    f"{error}. The cause is {path}. Create it in the worker, on first use or in "
                    "the loader's wif; define functions at the top of a module; or move the "
                    "transform to after_batch, which stays in the consumer",
                )
            raise


@contextmanager
def _naming_device_state(loader: Any) -> Iterator[None]:
    """It does no harm until a forked worker uses it, so it is sought only after a failure."""
    try:
        yield
    except RuntimeError as error:
        with _without_consumer_parts(loader):
            state = culprits.device_state({"dl": loader})
        if state:
            error.args = (
                f"{error}\n{state}, which a forked worker cannot use. Keep it on the host, move "
                'its transform to after_batch, or attach with multiprocessing_context="spawn".',
            )
        raise


@contextmanager
def _without_consumer_parts(loader: Any) -> Iterator[None]:
    """fastai sends a worker the whole loader, which its parts refer back to. So no copy will do."""
    kept = []
    for layer in _layers(loader):
        attributes = vars(layer)
        names = attributes.keys() & {*_CONSUMER_HOOKS, *_CONSUMER_STATE}
        kept.append((attributes, {name: attributes.pop(name) for name in names}))
        attributes.update(
            {name: functools.partial(_left_behind, name) for name in names & {*_CONSUMER_HOOKS}}
        )
    try:
        yield
    finally:
        for attributes, parts in kept:
            attributes.update(parts)


def _left_behind(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} stays in the consumer, and a spawned worker cannot call it")


def _open(stock: Callable[[Any], Iterator[Any]], fake: Any) -> Iterator[Any]:
    attachment = _attachment_of(fake.d)
    return _batches(fake, attachment) if attachment else stock(fake)


def _install() -> None:
    stock_new, stock_new_empty = load.DataLoader.new, core.DataLoaders.new_empty

    @functools.wraps(stock_new)
    def new(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = stock_new(self, *args, **kwargs)
        if attachment := _attachment_of(self):
            attachment.sibling().put_on(loader)
        return loader

    @functools.wraps(stock_new_empty)
    def new_empty(self: Any) -> Any:
        # This is what `Learner.export` writes, and it must load where pinlane is not installed.
        dls = stock_new_empty(self)
        for loader in dls.loaders:
            if "_pinlane" in vars(loader):
                del loader._pinlane, loader.stats
        return dls

    load.DataLoader.new, core.DataLoaders.new_empty = new, new_empty
    load._loaders = tuple(functools.partial(_open, stock) for stock in load._loaders)


_install()
