"""The DataLoader."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeVar

import torch
from torch.utils.data import Dataset, Sampler, dataloader

from .._channel import Backing, checked_count
from .._interrupts import note_handlers
from . import _lightning
from ._guessing import obstacle_to_guessing
from ._iterator import EpochIterator
from ._local import LocalIterator
from ._parallel import ParallelIterator
from ._profiling.report import Report
from ._session import OnWorkerDeath, Options, Seeding, Session
from ._state import Checkpoints

_T_co = TypeVar("_T_co", covariant=True)
_STATE_METHODS = ("state_dict", "load_state_dict")
_TORCH_HAS_IN_ORDER = "in_order" in inspect.signature(torch.utils.data.DataLoader).parameters


def iterate(loader: Any, session: Session) -> EpochIterator:
    """A new iterator, over any object that torch's own iterators would accept."""
    note_handlers()
    with session.history.undone_on_error():
        return (ParallelIterator if loader.num_workers else LocalIterator)(loader, session)


def _opened_on_demand(loader: Iterable[Any]) -> Iterator[Any]:
    yield from loader


class _WithOptions(str):
    """A `pin_memory_device` that carries a loader's own options to one that is rebuilt from it.

    Lightning passes only torch's arguments to a subclass that takes the rest as `**kwargs`.
    """

    options: Options

    def fill_in(self, given: Options) -> Options:
        default = Options()
        changes = {k: v for k, v in vars(given).items() if v != getattr(default, k)}
        return dataclasses.replace(self.options, **changes)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader, with batches collated straight into shared, reused, pinned memory.

    It takes all of torch's arguments, and gives the same batches for the same seed. Its own are:

    Args:
        device: the device on which batches arrive, uploaded ahead of the consumer.
        memory_limit: the most bytes of shared memory to use. By default the pool grows as needed.
        backing: `"shm"` for `/dev/shm`, `"memfd"`, or `"auto"` for whichever has room.
        on_worker_death: `"raise"`, or `"respawn"` to replace the worker and redo its batches.
        seeding: `"worker"` seeds each worker as torch does. `"batch"` seeds `random`, NumPy and
            torch for each batch, so that results depend on neither workers, deaths nor resuming.
        stateful: gives the loader `state_dict()` and `load_state_dict()`.
        fence_stream: promises that only this stream reads pinned or mapped batches, which lets
            the loader skip the pinning copy on any driver and thread.
        route: `"mapped"` lets an integrated GPU read the batches of `device` in place.
        prefetch_epochs: lets persistent workers start on the next epoch as this one runs out. It
            needs `seeding="batch"`, and changes no batch.
        snapshot_every_n_steps: torchdata's argument. It implies `stateful`, and the state is exact
            after every batch whatever its value.
    """

    state_dict: Callable[[], dict[str, Any]]
    """Only with `stateful=True`: frameworks call it unasked on any loader that has it."""
    load_state_dict: Callable[[Mapping[str, Any]], None]

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        memory_limit: int | None = None,
        backing: Backing = "auto",
        on_worker_death: OnWorkerDeath = "raise",
        seeding: Seeding = "worker",
        stateful: bool = False,
        fence_stream: Any = None,
        route: Literal["mapped"] | None = None,
        prefetch_epochs: bool = False,
        snapshot_every_n_steps: int | None = None,
    ) -> None:
        if snapshot_every_n_steps:
            checked_count("snapshot_every_n_steps", snapshot_every_n_steps)
        stateful = stateful or snapshot_every_n_steps is not None
        options = Options(
            device,
            memory_limit,
            backing,
            on_worker_death,
            seeding,
            stateful,
            fence_stream,
            route,
            prefetch_epochs,
        )
        if isinstance(pin_memory_device, _WithOptions):
            options = pin_memory_device.fill_in(options)
        if type(self) is not DataLoader and options != Options():
            pin_memory_device = _WithOptions(pin_memory_device)
            pin_memory_device.options = options
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({"in_order": in_order} if _TORCH_HAS_IN_ORDER else {}),
        )
        self.in_order = in_order
        # Frameworks rebuild a loader from the attributes named like its arguments. Only the
        # session's options count, so a subclass may use these names for itself.
        for field in dataclasses.fields(options):
            self._offer(field.name, getattr(options, field.name))
        self._adopt(Session(options))

    def _offer(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name):
            vars(self).setdefault(name, value)

    def _adopt(self, session: Session) -> None:
        self._pinlane = session
        if type(self).stats is DataLoader.stats:
            # Lightning Fabric's wrapper takes over a loader's attributes, but not its methods.
            vars(self).setdefault("stats", session.stats)
        if session.options.stateful:
            session.checkpoints = Checkpoints(self, session.history)
            for name in _STATE_METHODS:
                self._offer(name, getattr(session.checkpoints, name))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _STATE_METHODS:
                raise AttributeError(f"this DataLoader has no {name}: make it with stateful=True")
            # The second gives the first look-up's own error, such as a property's.
            return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def __len__(self) -> int:
        if "state_dict" in vars(self):
            # Lightning asks before it loads a state, and may have been imported after this loader.
            _lightning.attach()
        return super().__len__()

    def __iter__(self) -> dataloader._BaseDataLoaderIter:
        resumption = self._pinlane.history.resumption
        batches = super().__iter__()
        if resumption and resumption.is_abandoned and resumption.is_mid_epoch:
            # If Lightning reads on, it has begun the next epoch, and wants no more of this one.
            return _opened_on_demand(self)  # type: ignore[return-value]
        return batches

    def _get_iterator(self) -> EpochIterator:
        self.check_worker_number_rationality()
        if self._pinlane.options.prefetch_epochs and (cause := obstacle_to_guessing(self)):
            raise ValueError(f"this DataLoader cannot have prefetch_epochs: {cause}")
        return iterate(self, self._pinlane)

    def discard_prefetched(self) -> None:
        """Drops the next epoch's early batches. Call it after changing the files behind them."""
        self._pinlane.pool.discard_guesses()

    def stats(self) -> dict[str, Any]:
        """Counters since the loader was made: batches, routes, memory, and who waits for whom."""
        return self._pinlane.stats()

    def report(self) -> Report:
        """Where the time went, and the one change that is most likely to help. Print it."""
        return self._pinlane.report()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Not `__getstate__`: on Python 3.10, Accelerate's wrapper would take that for its own."""
        reduced: Any = super().__reduce_ex__(protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        state = {key: value for key, value in reduced[2].items() if key not in _STATE_METHODS}
        if getattr(state.get("stats"), "__self__", None) is self._pinlane:
            del state["stats"]
        state |= {"_iterator": None, "_pinlane": self._pinlane.options}
        return *reduced[:2], state, *reduced[3:]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(Session(state["_pinlane"]))


class StatefulDataLoader(DataLoader[_T_co]):
    """`DataLoader(..., stateful=True)`, under the name and with the arguments of torchdata's."""

    def __init__(self, dataset: Dataset[_T_co], *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **{**kwargs, "stateful": True})
