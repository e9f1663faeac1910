"""torch's part of packing: every kind of tensor as views of a few spans of bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _utils
from torch._tensor import _rebuild_from_type_v2
from torch.multiprocessing.reductions import reduce_typed_storage

from . import _native
from ._packing import take_view

DTYPES = {getattr(torch, name): name for name in _native.dtypes() if hasattr(torch, name)}

# Views of one storage that lie further apart than this travel without the bytes between them.
_GAP = 4096
# A lone view, such as a column of a large table, is made dense if its span is this much larger.
_WASTE_FACTOR, _WASTE_BYTES = 8, 1 << 20
# The most items, and the longest text, that go without a pickle. The first also bounds the depth.
_PLAIN_ITEMS, _PLAIN_TEXT = 100, 4096

Reduction = tuple[Any, ...]


def _is_dense(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()


def as_array(tensor: Tensor) -> Tensor | None:
    """Its elements for DLPack, unless it is more than its elements."""
    is_bare = type(tensor) in (Tensor, torch.nn.Parameter)
    if not (is_bare and _is_dense(tensor) and tensor.dtype in DTYPES):
        return None
    tensor = _resolved(tensor.detach())
    return tensor if tensor.is_cpu else tensor.contiguous()


def needs_no_packing(batch: Any) -> bool:
    """Whether a batch is small, and so plain that the value tree alone brings it back the same.

    That is host tensors that share nothing, numbers and text, in built-in containers.
    """
    seen: set[int] = set()
    items = [batch]
    for item in items:
        cls = type(item)
        if cls is Tensor:
            if not _is_only_bytes(item):
                return False
            identity = item.untyped_storage()._cdata
        elif cls is tuple or cls is list or cls is dict:
            if len(items) + len(item) > _PLAIN_ITEMS:
                return False
            if cls is dict and not all(type(key) is str and key.isascii() for key in item):
                return False
            items += item.values() if cls is dict else item
            identity = id(item)
        elif _is_scalar(item):
            continue
        else:
            return False
        if identity in seen:
            return False
        seen.add(identity)
    return True


def _is_only_bytes(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and _is_dense(tensor)
        and not (tensor.requires_grad or tensor.__dict__ or tensor.is_neg() or tensor.is_conj())
        and tensor.is_contiguous()
        and _travels_alone(tensor)
    )


def _is_scalar(item: Any) -> bool:
    cls = type(item)
    if cls is str:
        return bool(len(item) <= _PLAIN_TEXT and item.isascii())
    return -(2**63) <= item < 2**63 if cls is int else item is None or cls is bool or cls is float


class Views:
    """Collects the dense tensors that a pickler meets.

    `device` is where they will arrive, if they are uploaded. `empty` makes host memory that can be
    sent without a copy.
    """

    def __init__(self, device: str | None = None, empty: Callable[..., Tensor] = torch.empty):
        self.device = device
        self._empty = empty
        self._tensors: list[Tensor] = []

    def reduce(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            if type(obj) is Tensor and _is_dense(obj) and not (obj.requires_grad or obj.__dict__):
                self._tensors.append(_resolved(obj))
                return take_view, (len(self._tensors) - 1,)
            reduction: Any = obj.__reduce_ex__(5)
            return (*self._redirect(*reduction[:2]), *reduction[2:])
        if isinstance(obj, torch.TypedStorage):
            return reduce_typed_storage(obj)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type in ("cpu", "cuda"):
            return _storage_of, (_view_of(obj, torch.uint8),)
        return NotImplemented

    def _redirect(self, function: Any, args: tuple[Any, ...]) -> Reduction:
        """Changes those of torch's own reductions that do not suit an arena."""
        if function is _rebuild_from_type_v2:
            inner, inner_args = self._redirect(args[0], args[2])
            return function, (inner, args[1], inner_args, *args[3:])
        if function in (_utils._rebuild_tensor_v2, _utils._rebuild_tensor_v3):
            # Version 3 has its dtype beside an untyped storage. Either may end with flags.
            is_v3 = function is _utils._rebuild_tensor_v3
            storage, dtype = (
                (args[0], args[6]) if is_v3 else (args[0]._untyped_storage, args[0].dtype)
            )
            bare = _view_of(storage, dtype, *args[1:4])
            if len(args) > 6 + is_v3:
                _utils.set_tensor_metadata(bare, args[-1])
            if _is_dense(bare):
                return _with_grad, (bare, args[4])
        elif function is _utils._rebuild_sparse_tensor:
            return _sparse, args
        elif function is _utils._rebuild_nested_tensor:
            # Its sizes, strides and offsets have to stay on the host.
            return _nested, (args[0], [(part.tolist(), tuple(part.shape)) for part in args[1:]])
        elif function is _utils._rebuild_wrapper_subclass and self.device:
            return function, (*args[:6], torch.device(self.device), *args[7:])
        return function, args

    def place(self, leaves: list[Any]) -> list[Any]:
        """Adds a leaf for each storage, and returns a row of the table for each tensor.

        A row is the index of a leaf that is the tensor, or `(leaf, dtype, offset, shape, strides)`.
        """
        groups: dict[int, dict[int, Tensor]] = {}
        for row, tensor in enumerate(self._tensors):
            groups.setdefault(tensor.untyped_storage()._cdata, {})[row] = tensor
        table: list[Any] = [None] * len(self._tensors)
        for group in groups.values():
            row, tensor = next(iter(group.items()))
            if len(group) == 1 and _travels_alone(tensor):
                table[row] = len(leaves)
                leaves.append(tensor if tensor.is_cpu else tensor.contiguous())
                continue
            span, starts = self._gather(group)
            for row, tensor in group.items():
                offset = starts.get(row, 0) // tensor.element_size()
                dtype = str(tensor.dtype).removeprefix("torch.")
                table[row] = (len(leaves), dtype, offset, tuple(tensor.shape), tensor.stride())
            leaves.append(span)
        return table

    def _gather(self, group: dict[int, Tensor]) -> tuple[Tensor, dict[int, int]]:
        """The bytes that views of one storage cover, and where each view starts in them."""
        whole = _view_of(next(iter(group.values())).untyped_storage(), torch.uint8)
        align = max(tensor.element_size() for tensor in group.values())
        extents = sorted((*_extent(it), row) for row, it in group.items() if it.numel())
        pieces: list[list[int]] = []
        starts = {}
        shift = 0  # how far the current piece moves towards the start
        for start, end, row in extents:
            if not pieces or start > pieces[-1][1] + _GAP:
                first = start - start % align
                if pieces:
                    pieces[-1][1] += -pieces[-1][1] % align
                shift += first - (pieces[-1][1] if pieces else 0)
                pieces.append([first, end])
            pieces[-1][1] = max(pieces[-1][1], end)
            starts[row] = start - shift
        parts = [whole[start:end] for start, end in pieces] or [whole[:0]]
        if len(parts) == 1:
            return parts[0], starts
        size = (pieces[-1][1] - shift,)
        out = self._empty(size, dtype=torch.uint8) if whole.is_cpu else None
        return torch.cat(parts, out=out), starts


def rebuild(table: list[Any], leaves: list[_native.Tensor]) -> list[Tensor]:
    """The tensors of a table that `Views.place` made."""
    storages: dict[int, torch.UntypedStorage] = {}
    tensors = []
    for row in table:
        if isinstance(row, int):
            tensors.append(_native.to_torch(leaves[row]))
            continue
        leaf, dtype, offset, shape, strides = row
        if leaf not in storages:
            storages[leaf] = _native.to_torch(leaves[leaf]).untyped_storage()
        tensors.append(_view_of(storages[leaf], getattr(torch, dtype), offset, shape, strides))
    return tensors


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a tensor reaches, and the one after the last."""
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _travels_alone(tensor: Tensor) -> bool:
    """Whether a copy in C order is the right way to send it."""
    if tensor.dtype not in DTYPES or not tensor.numel():
        return False
    if tensor.is_contiguous():
        # An axis of size one may have any stride, which a copy would not keep.
        return 1 not in tensor.shape
    start, end = _extent(tensor)
    return end - start > tensor.nbytes * _WASTE_FACTOR + _WASTE_BYTES


def _view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
    """Autograd sees no view in it, so it shares no version counter with its neighbours."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _with_grad(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad)


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> Tensor:
    """Unlike torch's own, this does not keep the tensor on a list for `torch.load` to check."""
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=False)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)


def _nested(values: Tensor, parts: list[tuple[Any, tuple[int, ...]]]) -> Tensor:
    sizes, strides, offsets = (
        torch.tensor(items, dtype=torch.int64, device="cpu").reshape(shape)
        for items, shape in parts
    )
    return torch._nested_view_from_buffer(values, sizes, strides, offsets)
