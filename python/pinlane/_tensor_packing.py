"""torch's part of packing: every kind of tensor as views of a few spans of bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, _utils
from torch._tensor import _rebuild_from_type_v2
from torch.multiprocessing.reductions import reduce_typed_storage

from . import _native
from ._shared_storage import SharedStorages, open_reference
from ._values import Adapted, Tagged

DTYPES = {getattr(torch, name): name for name in _native.torch_dtypes()}

# Views of one storage that lie further apart than this travel without the bytes between them.
_GAP = 4096
# A lone view, such as a column of a large table, is made dense if its span is this much larger.
_WASTE_FACTOR, _WASTE_BYTES = 8, 1 << 20

# The tags of tensors that travel as other tensors, and need no pickle.
_ON_DEVICE, _SPARSE, _QUANTIZED = (f"python.torch.{it}" for it in ("device", "sparse", "quantized"))
_SIZE, _DTYPE = "python.torch.Size", "python.torch.dtype"

Reduction = tuple[Any, ...]


def _is_native(device: torch.device) -> bool:
    """Whether pinlane can read memory on this device. torch calls a HIP device "cuda" too."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_dense(tensor: Tensor) -> bool:
    return _is_strided(tensor) and (tensor.is_cpu or _is_native(tensor.device))


def _resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()


def adapt(tensor: Tensor) -> Adapted:
    """A tensor or a parameter as its elements, or as the tensors that it consists of."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_meta:
        return None
    if not _is_strided(tensor):
        return _in_parts(tensor) if type(tensor) is Tensor else None
    if tensor.dtype not in DTYPES:
        return None
    if not _is_dense(tensor):
        return Tagged(_ON_DEVICE, (tensor.detach().cpu(), str(tensor.device), tensor.requires_grad))
    if type(tensor) is Tensor:
        sent_as = "torch with grad" if tensor.requires_grad else "torch"
    else:
        sent_as = "parameter" if tensor.requires_grad else "frozen parameter"
    elements = _resolved(tensor.detach())
    return elements if elements.is_cpu else elements.contiguous(), sent_as, 0


def adapt_attribute(obj: torch.Size | torch.dtype) -> Tagged:
    """A tensor's shape or dtype."""
    if isinstance(obj, torch.Size):
        return Tagged(_SIZE, tuple(obj))
    return Tagged(_DTYPE, str(obj).removeprefix("torch."))


def _in_parts(tensor: Tensor) -> Tagged | None:
    """A sparse or a quantized tensor."""
    if tensor.is_quantized:
        if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
            return None
        if tensor.qscheme() == torch.per_tensor_affine:
            return Tagged(_QUANTIZED, (tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()))
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return Tagged(_QUANTIZED, (tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()))
    bare = tensor.detach()
    if bare.layout is torch.sparse_coo:
        parts = [bare._indices(), bare._values()]
    elif bare.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [bare.crow_indices(), bare.col_indices(), bare.values()]
    elif bare.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [bare.ccol_indices(), bare.row_indices(), bare.values()]
    else:
        return None
    layout = str(bare.layout).removeprefix("torch.")
    is_coalesced = bare.layout is torch.sparse_coo and bare.is_coalesced()
    return Tagged(_SPARSE, (parts, layout, tuple(bare.shape), is_coalesced, tensor.requires_grad))


def rebuild_tagged(tag: str, parts: Any) -> Tensor | torch.Size | torch.dtype:
    """What was taken apart to be sent. The parts come from a peer, so torch checks them."""
    if tag == _SIZE:
        return torch.Size(parts)
    if tag == _DTYPE:
        if not isinstance(dtype := vars(torch).get(parts), torch.dtype):
            raise ValueError(f"torch {torch.__version__} has no dtype {parts!r}")
        return dtype
    if tag == _ON_DEVICE:
        return _with_grad(parts[0].to(parts[1]), parts[2])
    if tag == _QUANTIZED:
        if len(parts) == 3:
            return torch._make_per_tensor_quantized_tensor(*parts)
        return torch._make_per_channel_quantized_tensor(*parts)
    if tag != _SPARSE:
        raise ValueError(f"this version of pinlane does not know the tag {tag!r}")
    tensors, layout, shape, is_coalesced, requires_grad = parts
    sparse = _sparse(getattr(torch, layout), (*tensors, shape, is_coalesced), check=True)
    return _with_grad(sparse, requires_grad)


def adapt_exactly(tensor: Tensor, keeps_sharing: bool) -> Adapted:
    """A host tensor, if a copy in C order is the same in every respect.

    With `keeps_sharing`, that is not so for a tensor in shared memory.
    """
    is_only_bytes = (
        type(tensor) is Tensor
        and tensor.is_cpu
        and _is_strided(tensor)
        and not (tensor.requires_grad or tensor.__dict__ or tensor.is_neg() or tensor.is_conj())
        and tensor.is_contiguous()
        and _travels_alone(tensor)
    )
    if not is_only_bytes:
        return None
    storage = tensor.untyped_storage()
    return None if keeps_sharing and storage.is_shared() else (tensor, "torch", storage._cdata)


class Views:
    """Collects the dense tensors that a pickler meets. The arguments are those of a `Packer`."""

    TYPES = (Tensor, torch.TypedStorage, torch.UntypedStorage)
    """What `reduce` may have a reduction for."""

    def __init__(
        self, device: str | None, empty: Callable[..., Tensor] | None, shared: SharedStorages | None
    ) -> None:
        self._device, self._empty, self._shared = device, empty or torch.empty, shared
        self._tensors: list[Tensor] = []

    def reduce(self, obj: Any) -> Any:
        """A reduction for the pickler, or the number of a dense tensor's row in the table."""
        if isinstance(obj, Tensor):
            is_bare = type(obj) is Tensor and not (obj.requires_grad or obj.__dict__)
            if is_bare and _is_dense(obj):
                self._tensors.append(_resolved(obj))
                return len(self._tensors) - 1
            if is_bare and _is_strided(obj) and not obj.is_meta:
                return to_device, (obj.cpu(), self._device or str(obj.device))
            reduction: Any = obj.__reduce_ex__(5)
            return (*self._redirect(*reduction[:2]), *reduction[2:])
        if isinstance(obj, torch.TypedStorage):
            return reduce_typed_storage(obj)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type != "meta":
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
            if _is_strided(bare) and not bare.is_meta:
                return _with_grad, (bare, args[4])
        elif function is _utils._rebuild_sparse_tensor:
            return _sparse, args
        elif function is _utils._rebuild_nested_tensor:
            # Its sizes, strides and offsets have to stay on the host.
            return _nested, (args[0], [(part.tolist(), tuple(part.shape)) for part in args[1:]])
        elif function is _utils._rebuild_wrapper_subclass and self._device:
            return function, (*args[:6], torch.device(self._device), *args[7:])
        return function, args

    def place(self, leaves: list[Any]) -> list[Any]:
        """Adds a leaf for each storage, and returns a row of the table for each tensor.

        A row is the index of a leaf that is the tensor, or `(leaf, dtype, offset, shape, strides)`.
        For a storage that passes by reference, the reference is in the place of the leaf.
        """
        groups: dict[int, dict[int, Tensor]] = {}
        for row, tensor in enumerate(self._tensors):
            groups.setdefault(tensor.untyped_storage()._cdata, {})[row] = tensor
        table: list[Any] = [None] * len(self._tensors)
        for group in groups.values():
            row, tensor = next(iter(group.items()))
            storage = tensor.untyped_storage()
            if reference := self._shared and self._shared.reference(storage):
                for row, it in group.items():
                    table[row] = _row(reference, it, int(it.storage_offset()))
            elif len(group) == 1 and _travels_alone(tensor):
                table[row] = len(leaves)
                leaves.append(tensor if tensor.is_cpu else tensor.contiguous())
            else:
                span, starts = self._gather(group)
                for row, it in group.items():
                    table[row] = _row(len(leaves), it, starts.get(row, 0) // it.element_size())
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


def _row(source: Any, tensor: Tensor, offset: int) -> tuple[Any, ...]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return source, dtype, offset, tuple(tensor.shape), tensor.stride()


def rebuild(table: list[Any], leaves: list[Any]) -> list[Tensor]:
    """The tensors of a table that `Views.place` made, over pinlane's or torch's tensors."""

    def as_torch(leaf: Any) -> Tensor:
        return leaf if isinstance(leaf, Tensor) else _native.to_torch(leaf)

    storages: dict[Any, torch.UntypedStorage] = {}
    tensors = []
    for row in table:
        if isinstance(row, int):
            tensors.append(as_torch(leaves[row]))
            continue
        source, dtype, *geometry = row
        if source not in storages:
            is_leaf = isinstance(source, int)
            storages[source] = (
                as_torch(leaves[source]).untyped_storage() if is_leaf else open_reference(*source)
            )
        tensors.append(_view_of(storages[source], getattr(torch, dtype), *geometry))
    return tensors


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that a tensor reaches, and the one after the last."""
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()


def _travels_alone(tensor: Tensor) -> bool:
    """Whether a copy in C order is the right way to send a tensor."""
    if tensor.dtype not in DTYPES or not tensor.numel():
        return False
    if tensor.is_contiguous():
        # An axis of size one may have any stride, which a copy would not keep.
        return 1 not in tensor.shape
    start, end = _extent(tensor)
    return end - start > tensor.nbytes * _WASTE_FACTOR + _WASTE_BYTES


def _view_of(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
    """A tensor over `storage`. Autograd sees no view in it, so it shares no version counter."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def to_device(on_host: Any, device: str) -> Any:
    """Stands in a pickle for a tensor or a storage that travels through the host."""
    return on_host.to(device=device)


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _with_grad(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_(requires_grad)


def _sparse(layout: torch.layout, parts: tuple[Any, ...], check: bool = False) -> Tensor:
    """Unlike torch's own, this does not keep the tensor on a list for `torch.load` to check."""
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=check)
    return torch.sparse_compressed_tensor(*parts[:4], layout=layout, check_invariants=check)


def _nested(values: Tensor, parts: list[tuple[Any, tuple[int, ...]]]) -> Tensor:
    sizes, strides, offsets = (
        torch.tensor(items, dtype=torch.int64, device="cpu").reshape(shape)
        for items, shape in parts
    )
    return torch._nested_view_from_buffer(values, sizes, strides, offsets)
