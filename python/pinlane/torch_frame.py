"""pytorch-frame."""

import dataclasses
from typing import Any

from ._frameworks.versions import require

require("torch_frame")

from torch_frame import data

from .torch import DataLoader as _TorchLoader
from .torch._containers import HOLDERS

__all__ = ["DataLoader"]

# Their own `pin_memory` would copy out of the arena, and changes a frame's dicts in place.
HOLDERS[data.TensorFrame] = ("feat_dict", "y")
HOLDERS[data.MultiNestedTensor] = HOLDERS[data.MultiEmbeddingTensor] = ("values", "offset")


class DataLoader(data.DataLoader, _TorchLoader[Any]):  # type: ignore[misc]
    """`torch_frame.data.DataLoader`, which also takes the options of `pinlane.torch.DataLoader`."""

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        original = getattr(kwargs.get("collate_fn"), "__self__", None)
        if isinstance(dataset, range) and isinstance(original, DataLoader):
            # Lightning is rebuilding a loader from its attributes, where `dataset` is row numbers.
            dataset = original.tensor_frame
            kwargs = dataclasses.asdict(original._pinlane.options) | kwargs
        super().__init__(dataset, *args, **kwargs)
