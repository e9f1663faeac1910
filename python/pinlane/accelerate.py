"""Hugging Face Accelerate, which by itself swaps any subclass of DataLoader for torch's."""

from collections.abc import Sequence
from typing import Any

from ._frameworks.versions import require

require("accelerate")

import accelerate

from ._frameworks.prepared import serve, session_of

__all__ = ["prepare", "skip_first_batches"]


def prepare(accelerator: Any, *objects: Any, device_placement: Sequence[bool] | None = None) -> Any:
    """`accelerator.prepare(*objects)`, in which pinlane's loaders stay pinlane's.

    A prepared loader has the options of its original, and shares its arenas and `stats()`. It is
    stateful if the original is, or if the accelerator has `use_stateful_dataloader`.
    """
    theirs, config = accelerator.prepare_data_loader, accelerator.dataloader_config
    unserved = {id(it) for it in objects if session_of(it)}

    def ours(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := session_of(loader)) is None:
            return theirs(loader, *args, **kwargs)
        # Otherwise Accelerate would ask for torchdata, to build a loader that is thrown away.
        wants_state, config.use_stateful_dataloader = config.use_stateful_dataloader, False
        try:
            prepared = theirs(loader, *args, **kwargs)
        finally:
            config.use_stateful_dataloader = wants_state
        unserved.discard(id(loader))
        return serve(prepared, session.sibling(stateful=wants_state or session.options.stateful))

    # Within the call, and not after it, because a plug-in may wrap the loader once more.
    had_its_own = "prepare_data_loader" in vars(accelerator)
    accelerator.prepare_data_loader = ours
    try:
        results = accelerator.prepare(*objects, device_placement=device_placement)
    finally:
        accelerator.prepare_data_loader = theirs
        if not had_its_own:
            del accelerator.prepare_data_loader
    if unserved:
        raise TypeError(
            f"pinlane cannot serve under {accelerator.distributed_type}, which builds loaders of "
            "its own: pass it torch's DataLoader"
        )
    return results


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """`accelerate.skip_first_batches`, in which a loader of pinlane's stays pinlane's.

    The result shares the arenas and `stats()` of `dataloader`. It is never stateful.
    """
    rest = accelerate.skip_first_batches(dataloader, num_batches)
    session = session_of(dataloader)
    return serve(rest, session.sibling(stateful=False)) if session else rest
