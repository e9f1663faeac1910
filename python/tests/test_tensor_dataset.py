"""A stock `TensorDataset` is gathered natively, and gives exactly what torch gives."""

import numpy as np
import pytest
import torch
from support import assert_same, generated
from test_collation import TORCH_DTYPES, Marked, outcome, tensor_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from pinlane.torch import DataLoader, _fetcher

either_way = pytest.mark.parametrize("workers", [0, 1])


def table(rows=6):
    return TensorDataset(torch.arange(rows * 3.0).view(rows, 3), torch.arange(rows))


def assert_like_torch(dataset, batches, workers, **options):
    """Beside torch without workers. Each batch has its value or its error."""
    ours = iter(DataLoader(dataset, batch_sampler=batches, num_workers=workers, **options))
    theirs = iter(torch.utils.data.DataLoader(dataset, batch_sampler=batches, **options))
    for indices in batches:
        got, want = outcome(ours.__next__), outcome(theirs.__next__)
        assert_same(got, want, f"the batch of {indices}")
        if isinstance(want, list) and not workers:
            assert [it.stride() for it in got] == [it.stride() for it in want]


@pytest.fixture
def no_samples(monkeypatch):
    monkeypatch.delattr(_fetcher.MapFetcher, "samples")


@either_way
@generated(3)
def test_generated_tables_give_torchs_batches(workers, rng):
    values, tensors = np.random.default_rng(0), []
    for _ in range(60):
        shape = [rng.choice([1, 1, 2, 3]) for _ in range(rng.randint(0, 4))]
        twist = rng.choice(["plain", "plain", "permuted", "gaps", "expanded"])
        shape = [*shape, 5] if twist == "permuted" else [5, *shape]
        tensors.append(tensor_of(rng.choice(TORCH_DTYPES), shape, twist)(values))
    tensors += [torch.rand(5, 4, 4, depth).permute(0, 3, 1, 2) for depth in (1, 3)]
    # One tensor that is left to torch takes the others with it, so each is also tried alone.
    groups = [[it] for it in tensors] + [tensors[:3]]
    for group in groups[-8:] if workers else groups:
        batches = [[rng.randrange(-5, 5) for _ in range(size)] for size in (1, 2, 9)]
        assert_like_torch(TensorDataset(*group), batches, workers)


@either_way
def test_no_sample_is_made(workers, no_samples):
    frame = torch.arange(40.0).view(4, 10).T
    inner = TensorDataset(frame[:, :-1], frame[:, -1], torch.arange(160).view(10, 1, 4, 4))
    order = [7, 1, -1, 4, 0, 2]
    for indices in (
        order,
        tuple(order),
        np.array(order),
        torch.tensor(order).int(),
        range(9, 2, -1),
    ):
        dataset = Subset(Subset(inner, indices), [np.int64(5), 0, 2, -3])
        assert_like_torch(dataset, [[3, 0, -2], [np.int32(1)]], workers)


@either_way
def test_odd_indices_are_left_to_torch(workers):
    batches = [
        [6], [-7], [0, 2**40], [2**70], [], [True, False], [1.0], [None], ["a"], (1, 2), range(3),
        [[0, 1], [2, 3]], [slice(0, 2)], [torch.tensor(1)], torch.tensor([1, 2]), [np.uint8(1)],
        np.array([4, 2]), [0, 1],
    ]  # fmt: skip
    for dataset in (table(), Subset(table(), [5, 4, 3, 2, 1, 0])):
        assert_like_torch(dataset, batches, workers)


@either_way
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_subsets_are_left_to_torch(workers):
    for indices in (
        [0, 9], [True, 1], [[0, 1], [2, 3]], {0: 3, 1: 2}, np.array([1.0, 2.0]),
        np.arange(4)[::-2], np.array([1, 2], ">i8"), np.array([[1], [2]]), np.array([], int),
        torch.tensor([1, 0], dtype=torch.uint8), torch.tensor([1, 2])._neg_view(),
    ):  # fmt: skip
        assert_like_torch(Subset(table(), indices), [[0, 1], [2], [-1]], workers)


@either_way
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_tensors_are_left_to_torch(workers):
    ones = torch.ones(4, 2)
    odd = [
        ones.clone().requires_grad_(), torch.nn.Parameter(ones), ones.as_subclass(Marked),
        ones._neg_view(), (ones * 1j).conj(), ones.to_sparse(), torch.ones(4, 0), torch.ones(2, 2),
        torch.ones(9, 2).cumsum(0), torch.tensor(1), ones.numpy(), torch.rand(4, 40_000),
    ]  # fmt: skip
    if hasattr(ones, "has_names"):
        odd.append(ones.refine_names("rows", "columns"))
    for tensor in odd:
        dataset = TensorDataset(ones)
        dataset.tensors = (ones, tensor)
        assert_like_torch(dataset, [[0, -1], [3]], workers)
    assert_like_torch(TensorDataset(), [[0]], workers)


def test_a_gradient_reaches_the_dataset():
    weights = torch.ones(4, 2, requires_grad=True)
    ((batch,),) = DataLoader(Subset(TensorDataset(weights), [1, 3]), 2)
    batch.sum().backward()
    assert weights.grad[:, 0].tolist() == [0, 1, 0, 1]


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * it for it in super().__getitem__(index)]


def sevens(*_, **__):
    return [torch.tensor(7)]


CHANGES = {
    "a subclass": lambda patch, it: patch.setattr(it.dataset, "__class__", Doubled),
    "__getitem__": lambda patch, it: patch.setattr(TensorDataset, "__getitem__", sevens),
    "Subset's": lambda patch, it: patch.setattr(Subset, "__getitems__", sevens),
    "a base's": lambda patch, it: patch.setattr(Dataset, "__getitems__", sevens, raising=False),
    "its own": lambda patch, it: vars(it).update(__getitems__=sevens),
    "the inner's own": lambda patch, it: vars(it.dataset).update(__getitems__=sevens),
    "Tensor's": lambda patch, it: patch.setattr(torch.Tensor, "__getitem__", lambda *_: 7),
    "collation": lambda patch, it: patch.setitem(default_collate_fn_map, torch.Tensor, sevens),
    "tensors": lambda patch, it: vars(it.dataset).update(tensors=(torch.full((6,), 7),)),
    "elements": lambda patch, it: it.dataset.tensors[0].fill_(7),
    "indices": lambda patch, it: it.indices.reverse(),
}


@either_way
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_epochs_is_obeyed(workers, change, monkeypatch):
    dataset = Subset(table(), [4, 1, 2])
    loader = DataLoader(dataset, 3, num_workers=workers)
    (before,) = loader
    CHANGES[change](monkeypatch, dataset)
    (got,), (want,) = loader, torch.utils.data.DataLoader(dataset, 3)
    monkeypatch.undo()
    assert_same(got, want)
    assert str(got) != str(before)


def test_without_workers_a_change_within_an_epoch_is_obeyed():
    dataset = table()
    batches = iter(DataLoader(dataset, 2))
    first = next(batches)
    dataset.tensors = (torch.arange(6) + 10,)
    assert next(batches)[0].tolist() == [12, 13]
    assert first[0].resize_(100).numel() == 100


@either_way
def test_a_collate_fn_gets_samples(workers):
    assert_like_torch(table(), [[1, 2]], workers, collate_fn=lambda it: default_collate(it[::-1]))


def test_a_dispatch_mode_sees_torchs_operations():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    batches = iter(DataLoader(table(), 2))
    with Watching():
        next(batches)
    assert "aten.stack.default" in seen
