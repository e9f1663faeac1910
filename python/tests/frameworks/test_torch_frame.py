import pytest
import torch
import torch_frame
from comparing import carried, run_example
from simulated import simulate
from support import assert_same, in_arena
from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor, TensorFrame

from pinlane.torch_frame import DataLoader


def nested(rows, columns):
    """Cells of up to three values; a quarter of them are empty."""
    offset = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(4, [rows * columns])])
    offset = offset.cumsum(0)
    return MultiNestedTensor(rows, columns, torch.randint(100, [offset[-1]]), offset)


def every_form(rows=50):
    torch.manual_seed(0)
    features = {
        torch_frame.numerical: torch.randn(rows, 2),
        torch_frame.multicategorical: nested(rows, 2),
        torch_frame.embedding: MultiEmbeddingTensor(
            rows, 2, torch.randn(rows, 5), torch.tensor([0, 2, 5])
        ),
        torch_frame.text_tokenized: {"ids": nested(rows, 2), "mask": nested(rows, 2)},
    }
    names = {stype: [f"{stype}0", f"{stype}1"] for stype in features}
    return TensorFrame(features, names, y=nested(rows, 1))


def tensors_of(part):
    if isinstance(part, torch.Tensor):
        return [part]
    inner = part if isinstance(part, dict) else vars(part) if hasattr(part, "num_rows") else {}
    return [tensor for value in inner.values() for tensor in tensors_of(value)]


def assert_same_frames(got, want):
    """A frame's own `==` allows for rounding, and cannot compare a nested target."""

    def describe(frame):
        kinds = [type(it) for it in (frame, *frame.feat_dict.values(), frame.y)]
        return kinds, len(frame), frame.col_names_dict, [it.cpu() for it in tensors_of(frame)]

    assert_same(list(map(describe, got)), list(map(describe, want)))


def test_the_example_has_the_stock_losses():
    assert run_example("with_torch_frame") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_size": 16, "shuffle": True, "collate_fn": "ignored, as by pytorch-frame"},
        {"batch_size": None, "sampler": [3, slice(10, 20)]},
        {"batch_size": 16, "multiprocessing_context": "spawn"},
    ],
    ids=["shuffled", "other indices", "spawn"],
)
def test_every_form_of_feature_arrives_equal_and_in_the_arena(arguments):
    loader = DataLoader(every_form(), num_workers=1, **arguments)
    frames = list(loader)
    arguments = arguments | {"multiprocessing_context": None}
    assert_same_frames(frames, torch_frame.data.DataLoader(every_form(), **arguments))
    assert isinstance(loader, torch_frame.data.DataLoader)
    assert carried(loader.stats()) == len(frames)
    for frame in frames:
        assert len(tensors_of(frame)) == 11
        assert all(in_arena(tensor) for tensor in tensors_of(frame) if tensor.numel())


@pytest.mark.parametrize(
    ("batch_size", "rows"), [(3, [5, 70_000, 99_999]), (None, [slice(500, 503)])]
)
def test_only_the_selected_rows_travel(batch_size, rows):
    loader = DataLoader(every_form(100_000), batch_size, sampler=rows, num_workers=1)
    (frame,) = loader
    assert len(frame) == 3
    assert loader.stats()["bytes"] == sum(tensor.nbytes for tensor in tensors_of(frame))


def test_a_frame_without_features_keeps_its_length():
    frames = DataLoader(TensorFrame({}, {}, num_rows=5), 2, num_workers=1)
    assert list(map(len, frames)) == [2, 2, 1]


def test_a_stateful_loader_resumes():
    loader, resumed = (DataLoader(every_form(), 16, True, stateful=True) for _ in range(2))
    frames = iter(loader)
    next(frames)
    resumed.load_state_dict(loader.state_dict())
    assert_same_frames(resumed, frames)


def load_pinned():
    loader = DataLoader(every_form(), 16, num_workers=2, pin_memory=True)
    frames = list(loader)
    assert_same_frames(frames, torch_frame.data.DataLoader(every_form(), 16))
    assert all(in_arena(tensor) for frame in frames for tensor in tensors_of(frame))
    assert loader.stats()["routes"] == {"pinned": 4}


def test_pinning_leaves_every_tensor_in_its_arena_on_the_simulator(tmp_path):
    simulate(load_pinned, reports=tmp_path)


@pytest.mark.skipif("not torch.cuda.device_count()", reason="torch finds no GPU")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_every_tensor_arrives_on_the_gpu(num_workers):
    frames = list(DataLoader(every_form(), 16, num_workers=num_workers, device="cuda"))
    assert_same_frames(frames, torch_frame.data.DataLoader(every_form(), 16))
    assert all(tensor.is_cuda for frame in frames for tensor in tensors_of(frame))
