"""Any picklable batch arrives with its classes, its sharing and its arrays in the arena."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from sources import Made, unchanged
from support import assert_same, generated, in_arena, on_linux

from pinlane.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor
    array: np.ndarray


class Fields(dict):
    pass


class Items(list):
    pass


class Marked(torch.Tensor):
    pass


def noted(obj):
    obj.note = torch.arange(2)
    return obj


def carried(*makers):
    """What arrives when a worker returns the result of each function."""
    dataset = Made(len(makers), lambda index: makers[index]())
    return list(DataLoader(dataset, None, num_workers=1, collate_fn=unchanged))


def grid():
    return torch.arange(24.0).view(4, 6)


def rows():
    return [torch.ones(2, 3), torch.ones(0, 3), grid()[:, :3]]


KINDS = {
    "no tensor": lambda: {"a": None, 1: (2**80, 1j, {3})},
    "plain": lambda: {"a": (grid(), [None, True, -(2**63), 0.5, "text"]), "b": {}},
    "long integer": lambda: [grid(), 2**63],
    "lone surrogate": lambda: [grid(), "\ud800"],
    "lone surrogate in a key": lambda: {"\ud800": grid()},
    "lazy conjugate": lambda: torch.tensor([1j, 2]).conj(),
    "lazy negative": lambda: grid()._neg_view(),
    "dataclass": lambda: Record(grid(), np.arange(5)),
    "named tuple": lambda: Pair(grid(), (grid(),)),
    "subclasses": lambda: (noted(Fields(a=grid())), noted(Items([grid()]))),
    "user dict": lambda: noted(collections.UserDict(a=grid())),
    "tensor subclass": lambda: noted(grid()[1:].as_subclass(Marked)),
    "attributes": lambda: noted(grid()),
    "gradients": lambda: [torch.nn.Parameter(grid()), grid().requires_grad_() * 2],
    "lazy signs": lambda: [torch.tensor([1j, 2]).conj(), grid()._neg_view()],
    "empty": lambda: [
        torch.ones(0),
        torch.ones(2, 0).T,
        torch.ones(()),
        grid()[4:],
        np.ones((0, 2)),
    ],
    "dtypes": lambda: [
        grid().to(dtype)
        for dtype in (torch.bfloat16, torch.float8_e5m2, torch.bool, torch.cfloat, torch.uint16)
    ],
    "dtype without DLPack": lambda: torch.arange(4, dtype=torch.uint8).view(torch.bits8).view(2, 2),
    "quantized": lambda: torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8),
    "sparse": lambda: [grid().to_sparse(), grid().to_sparse_csr(), grid().to_sparse_bsc((2, 2))],
    "nested": lambda: torch.nested.nested_tensor(rows()),
    "jagged": lambda: torch.nested.nested_tensor(rows(), layout=torch.jagged),
    "scalars": lambda: [np.dtype(code).type(1) for code in "?bBhHiIlLefdFD"],
    "many scalars": lambda: [
        *np.random.default_rng(0).integers(0, 1 << 16, 400, "u2").view("f2"),
        *np.array([0x7F800001, 1, 1 << 31], "u4").view("f4"),
        *(np.dtype(code).type(1) for code in "?bBhHiIlLefdFD"),
        np.uint64(2**64 - 1),
    ],
    "arrays": lambda: [
        np.arange(24).reshape(4, 6)[::-2, ::3],
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(3, ">i2"),
        np.array(["ab", "c"]),
        np.array([(1, 2.0)], "i2,f8"),
        np.array([1, 2], "M8[s]"),
        np.array([None, "a"]),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_keeps_its_classes_and_values(kind):
    assert_same(carried(KINDS[kind])[0], KINDS[kind]())


@on_linux
def test_every_array_lies_in_the_arena():
    kinds = ("dataclass", "tensor subclass", "sparse", "nested", "jagged", "arrays")
    record, marked, sparse, nested, jagged, arrays = carried(*map(KINDS.get, kinds))
    parts = [record.tensor, record.array, marked, marked.note, nested.values(), *arrays[:-1]]
    parts += [sparse[0].values(), sparse[1].crow_indices(), jagged.values(), jagged.offsets()]
    assert [in_arena(part) for part in parts] == [True] * len(parts)
    assert arrays[1].flags.f_contiguous
    assert all(array.flags.writeable for array in arrays)


def storage_of(tensor):
    return tensor.untyped_storage().data_ptr()


@on_linux
def test_a_slice_of_a_mapped_file_lies_in_the_arena(tmp_path):
    mapped = np.memmap(tmp_path / "file", np.int32, "w+", shape=(6, 4))
    mapped[:] = np.arange(24).reshape(6, 4)
    (rows,) = carried(lambda: mapped[2:4])
    assert type(rows) is np.memmap and in_arena(rows)
    assert rows.tolist() == [[8, 9, 10, 11], [12, 13, 14, 15]]


def test_identity_sharing_and_strides_are_kept():
    def make():
        base, array = grid(), np.arange(3)
        last = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        return [base, base, base.T[1:], base.view(torch.int16)[2], grid(), last, array, array]

    ((base, again, transposed, halves, other, last, *arrays),) = carried(make)
    assert base is again and arrays[0] is arrays[1]
    assert storage_of(base) == storage_of(transposed) == storage_of(halves) != storage_of(other)
    assert transposed.stride() == (1, 6)
    assert last.is_contiguous(memory_format=torch.channels_last)
    base.zero_()
    assert not transposed.any() and not halves.any() and other.any()


def test_a_batch_that_is_otherwise_plain_keeps_what_it_shares():
    def cycle():
        items = [grid()]
        items.append(items)
        return items

    halves, tensors, lists, looped = carried(
        lambda: grid().split(2), lambda: [grid()] * 2, lambda: [[1]] * 2, cycle
    )
    assert storage_of(halves[0]) == storage_of(halves[1])
    assert tensors[0] is tensors[1] and lists[0] is lists[1] and looped[1] is looped


def test_only_the_bytes_that_views_reach_travel():
    big = torch.arange(1 << 22, dtype=torch.float32)
    table = big.view(-1, 1024)
    makers = [
        lambda: [big[100:104]],
        lambda: [big[100:104].as_subclass(Marked)],
        lambda: [big[100:104], big[102:110]],
        lambda: [table[4000, :4], table[7, :4], table[900, :4]],
        lambda: [table[:, 5]],
    ]
    batches = carried(*makers)
    assert_same(batches, [make() for make in makers])
    assert [batch[0].untyped_storage().nbytes() for batch in batches] == [16, 16, 40, 48, 16384]
    assert len({storage_of(row) for row in batches[3]}) == 1


@generated(2)
def test_generated_views_of_one_storage_still_overlap_as_they_did(rng):
    def any_view():
        axes = [(rng.randint(0, 4), rng.randint(0, 40)) for _ in range(rng.randint(0, 3))]
        offset = rng.randint(0, rng.choice([40, 8000]))
        return rng.choice([torch.uint8, torch.int16, torch.int64]), offset, axes

    groups = [[any_view() for _ in range(rng.randint(1, 5))] for _ in range(150)]
    pattern = torch.frombuffer(bytearray(rng.randbytes(80_000)), dtype=torch.uint8)

    def make(group):
        base = torch.from_numpy(pattern.numpy().copy())
        return [
            base.view(dtype).as_strided([it[0] for it in axes], [it[1] for it in axes], offset)
            for dtype, offset, axes in group
        ]

    batches = carried(*(lambda group=group: make(group) for group in groups))
    for got, want in zip(batches, map(make, groups), strict=True):
        assert [it.stride() for it in got] == [it.stride() for it in want]
        assert_same(got, want)
        if want[0].numel():
            for tensors in (got, want):
                tensors[0][(0,) * tensors[0].ndim] = 77
            assert_same(got, want)
