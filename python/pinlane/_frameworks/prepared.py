"""Putting pinlane under a loader that Accelerate has built."""

import dataclasses
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher

from ..torch import DataLoader
from ..torch._session import Session


def session_of(loader: Any) -> Session | None:
    """`None` unless pinlane serves the loader. Accelerate's wrappers claim their loader's class."""
    return loader._pinlane if isinstance(loader, DataLoader) else None


def serve(prepared: Any, session: Session) -> Any:
    """Replaces the stock loader that `prepared` is, or wraps. A wrapper is changed in place."""
    if session_of(prepared):
        return prepared
    if not isinstance(prepared, DataLoaderAdapter):
        return _rebuilt(prepared, session)
    if session.options.stateful and _fetches_for_all_ranks(prepared):
        raise ValueError(
            "a stateful loader cannot be resumed exactly while one process fetches a batch for "
            "each of the others: pass DataLoaderConfiguration(dispatch_batches=False), or "
            "split_batches=True, to the Accelerator"
        )
    prepared.base_dataloader = loader = _rebuilt(prepared.base_dataloader, session)
    if session.options.stateful:
        # With these, `save_state` and `load_state` include the loader.
        prepared.use_stateful_dataloader = True
        prepared.dl_state_dict = loader.state_dict()
    return prepared


def _fetches_for_all_ranks(prepared: Any) -> bool:
    """Then Accelerate takes the state in mid-fetch, and can correct only torchdata's for that."""
    is_dispatcher = isinstance(prepared, DataLoaderDispatcher)
    return bool(is_dispatcher and prepared.state.num_processes > 1 and not prepared.split_batches)


def _rebuilt(stock: Any, session: Session) -> DataLoader[Any]:
    """Takes over the very attributes, since Accelerate and its callers edit the samplers."""
    if type(stock) is not torch.utils.data.DataLoader:
        raise TypeError(
            f"pinlane cannot take the place of a {type(stock).__module__}."
            f"{type(stock).__qualname__}, only of torch's own DataLoader. For a subclass, call "
            "pinlane.torch.install() instead"
        )
    loader: DataLoader[Any] = DataLoader.__new__(DataLoader)
    vars(loader).update(vars(stock), **dataclasses.asdict(session.options), _iterator=None)
    loader._adopt(session)
    return loader
