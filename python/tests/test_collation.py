"""Default collation gives torch's result without workers, and writes straight into the arena."""

import collections
import functools

import numpy as np
import pytest
import torch
from sources import Made, filled
from support import assert_same, generated, in_arena, in_new_process, on_linux
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import pinlane.torch
from pinlane.torch import DataLoader

Point = collections.namedtuple("Point", "x y")
TORCH_DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16"),
    *("bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
]
NUMPY_DTYPES = [*"?bBhHiIlLqefdFD", ">i4", "U2", "M8[s]"]


class Marked(torch.Tensor):
    pass


def random_bytes(rng, shape, size, is_bool):
    return rng.integers(0, 2 if is_bool else 256, (*shape, size), np.uint8)


def tensor_of(dtype, shape, twist):
    dtype = getattr(torch, dtype)

    def make(rng):
        raw = random_bytes(rng, (2, *shape), dtype.itemsize, dtype is torch.bool)
        if not raw.size:
            return torch.empty(shape, dtype=dtype)
        pair = torch.from_numpy(raw).view(dtype).squeeze(-1)
        return {
            "plain": lambda: pair[1],
            "permuted": lambda: pair[1].permute(*reversed(range(len(shape)))) if shape else pair[1],
            "gaps": lambda: pair.reshape(*shape, 2)[..., 1],
            "expanded": lambda: pair.flatten()[0].expand(shape),
            "subclass": lambda: pair[1].as_subclass(Marked),
        }[twist]()

    return make


def array_of(dtype, shape, twist):
    dtype = np.dtype(dtype)

    def make(rng):
        pair = rng.integers(0, 2 if dtype.kind == "b" else 100, (*shape, 2)).astype(dtype)
        return {
            "plain": lambda: pair[..., 0].copy(),
            "permuted": lambda: pair[..., 0].copy().T,
            "gaps": lambda: pair[..., 1],
            "reversed": lambda: pair[..., ::-1],
            "scalar": lambda: np.arange(rng.integers(2), 3).astype(dtype)[0],
        }[twist]()

    return make


PLAIN_LEAVES = [
    lambda rng: int(rng.integers(-(2**63), 2**63)),
    lambda rng: rng.random(),
    lambda rng: bool(rng.integers(2)),
    lambda rng: f"é{rng.integers(9)}",
    lambda rng: rng.bytes(3),
]


def container_of(shape, fields):
    def make(rng):
        items = [field(rng) for field in fields]
        named = {f"k{at}": item for at, item in enumerate(items)}
        return {
            "list": lambda: items,
            "tuple": lambda: tuple(items),
            "dict": lambda: named,
            "numbered": lambda: dict(enumerate(items)),
            "ordered": lambda: collections.OrderedDict(named),
            "user": lambda: collections.UserDict(named),
            "named": lambda: Point(items, 1),
        }[shape]()

    return make


def any_maker(rng, depth=0):
    """A function that makes samples of one random structure."""
    shape, roll = [rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(rng.randint(0, 4))], rng.random()
    if roll < 0.6 - 0.2 * depth:
        kind = rng.choice(["list", "tuple", "dict"] * 3 + ["numbered", "ordered", "user", "named"])
        return container_of(kind, [any_maker(rng, depth + 1) for _ in range(rng.randint(0, 3))])
    twist = rng.choice(["plain", "plain", "permuted", "gaps", None, None])
    return rng.choice(
        [
            tensor_of(
                rng.choice(TORCH_DTYPES), shape, twist or rng.choice(["expanded", "subclass"])
            ),
            array_of(rng.choice(NUMPY_DTYPES), shape, twist or rng.choice(["reversed", "scalar"])),
            rng.choice(PLAIN_LEAVES),
        ]
    )


def own_collate(samples):
    return default_collate(samples)


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error)


def assert_collated_like_torch(cases, collate_fn, workers=1):
    """Each case is a list of samples."""
    samples = [sample for case in cases for sample in case]
    numbers = iter(range(len(samples)))
    indices = [[next(numbers) for _ in case] for case in cases]
    batches = iter(
        DataLoader(samples, batch_sampler=indices, num_workers=workers, collate_fn=collate_fn)
    )
    for case in cases:
        want = outcome(functools.partial(default_collate, case))
        got = outcome(batches.__next__)
        assert_same(got, want, f"the batch of {[type(it) for it in case]}")
        assert workers or strides_of(got) == strides_of(want)


def strides_of(batch):
    if isinstance(batch, torch.Tensor):
        return batch.stride()
    items = batch.values() if isinstance(batch, dict) else batch
    return [strides_of(it) for it in items] if isinstance(batch, dict | list) else None


both_ways = pytest.mark.parametrize("collate_fn", [None, own_collate])
every_way = pytest.mark.parametrize(
    ("collate_fn", "workers"), [(None, 1), (own_collate, 1), (None, 0)]
)


@every_way
@generated(3)
# torch 2.4's own collation of NumPy's booleans warns.
@pytest.mark.filterwarnings("ignore:In future, it will be an error:DeprecationWarning")
def test_generated_samples_collate_as_in_torch(collate_fn, workers, rng):
    values, makers = np.random.default_rng(0), [any_maker(rng) for _ in range(300)]
    cases = [[make(values) for _ in range(rng.choice([1, 2, 3, 9]))] for make in makers]
    assert_collated_like_torch(cases, collate_fn, workers)


@every_way
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_irregular_samples_give_torchs_result_without_workers(collate_fn, workers):
    one, tensor = torch.ones(2), torch.tensor
    cases = [
        [1, 2.5], [2.5, 1], [True, 2], [2, True], [2**63, 1], [1, None], [None], [1j], [],
        [("a", "b"), ("", b"")], [["a", "b"], ("a", "é")], [("a", "b"), ("c",)], [("a",), (None,)],
        [("a",), ("b", "c")], [("a",), "b"], [["a"], ["\ud800"]], ["", ""], [{"a": ["b"]}] * 2,
        ["a", None], ["a", 1.5, b"b"], ["a", one], ["\ud800", "b"], [("a", 1), ("b", 2)],
        [np.int32(1), np.float32(2)], [np.float64(1), 2.0], [np.str_("a"), np.str_("b")],
        [one, one.double()], [tensor([3], dtype=torch.uint8), tensor([300])], [one.long(), one],
        [one, np.ones(2, "f")], [np.ones(2, "f"), one], [np.ones(2, "f"), np.ones(2)],
        [one, torch.ones(3)], [np.ones(2), np.ones((2, 1))], [one, 1.0],
        [one, one.clone().requires_grad_()], [one, one._neg_view()],
        [one.long(), one.long()._neg_view()],
        [one, one.clone().requires_grad_().view_as(one)], [one, one.view_as(one)],
        [one, (one * 1j).conj().imag],
        [tensor([1j]), tensor([2j]).conj()], [tensor([1j]).conj().imag, tensor([2.0])],
        [one, torch._efficientzerotensor(2)], [torch.nn.Parameter(one)] * 2,
        [one.to_sparse()] * 2, [torch.nested.nested_tensor([one])] * 2,
        [(1, 2), (3,)], [(1,), (2, 3)], [(1, 2), [3, 4]], [[1, 2], (3, 4)], [(1, 2), "ab"],
        [{"a": 1}, {"b": 1}], [{"a": 1}, {"b": 3, "a": 2}], [{"a": 1}, (1,)], [{}, {}], [(), ()],
        [torch.rand(4, 4, 3).permute(2, 0, 1)] * 2, [torch.rand(4, 4, 1).permute(2, 0, 1)] * 2,
        [range(2), range(2)], [bytearray(b"ab")] * 2,
        [{"\ud800": 1}] * 2, [np.array([None])] * 2, [np.ma.masked_array([1, 2])] * 2,
    ]  # fmt: skip
    # An older torch stacks a long column in another way than a short one.
    assert_collated_like_torch(cases + [case * 8 for case in cases], collate_fn, workers)


def test_a_very_deep_sample_is_left_to_torch():
    sample = 1
    for _ in range(140):
        sample = [sample]
    assert_collated_like_torch([[sample, sample]], None)


def test_a_repeated_string_travels_once():
    long, other = "long" * 1000, b"other"
    samples = [{"words": [long, other, long], "word": long, "at": at} for at in range(4)]
    (batch,) = DataLoader(samples, 4, num_workers=1)
    assert_same(batch, default_collate(samples))
    assert batch["word"][0] is batch["word"][3] is batch["words"][2][1]


def test_plain_samples_never_reach_torchs_collation():
    def forbid(worker):
        torch.stack = torch.tensor = torch.as_tensor = None

    sample = {"t": torch.ones(2), "rest": (np.ones(2), np.int16(1), 1, 1.0, True, "a", [b"b"])}
    batches = DataLoader([sample] * 12, 9, num_workers=1, worker_init_fn=forbid)
    assert_same(list(batches), [default_collate([sample] * size) for size in (9, 3)])


@both_ways
@pytest.mark.parametrize("key", [torch.Tensor, np.ndarray, int, bool, dict])
def test_a_users_entry_in_the_collate_map_is_obeyed(key, collate_fn, monkeypatch):
    before = dict(default_collate_fn_map)
    samples = [(torch.ones(2), np.ones(2), 1, True, {"a": 1.0})] * 2
    with monkeypatch.context() as patch:
        patch.setitem(default_collate_fn_map, key, lambda batch, *, collate_fn_map: "mine")
        (batch,) = DataLoader(samples, 2, num_workers=1, collate_fn=collate_fn)
        assert_same(batch, default_collate(samples))
    assert "mine" in [it for it in batch if isinstance(it, str)]
    assert default_collate_fn_map == before


def fill_empty(samples):
    return torch.stack(samples, out=pinlane.torch.empty((len(samples), 1024), dtype=torch.int32))


ZERO_COPY = {
    "default_collate": default_collate,
    "from NumPy": lambda samples: default_collate([it.numpy() for it in samples]),
    "empty": fill_empty,
    "reshaped": lambda samples: default_collate(samples).view(-1, 2).view(torch.float32),
    "permuted": lambda samples: fill_empty(samples).T,
}


def place_in_file(address):
    """Which arena an address lies in, and where."""
    with open("/proc/self/maps") as maps:
        for span, _, offset, _, inode, *_ in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return int(inode), int(offset, 16) + address - start


@on_linux
@pytest.mark.parametrize("how", ZERO_COPY)
def test_what_a_collate_fn_builds_in_the_arena_is_not_copied_again(how):
    def collate_fn(samples):
        batch = ZERO_COPY[how](samples)
        return batch, place_in_file(batch.data_ptr())

    loader = DataLoader(Made(8, filled), 2, num_workers=1, collate_fn=collate_fn)
    for number, (batch, place) in enumerate(loader):
        assert place_in_file(batch.data_ptr()) == place
        assert_same(batch, ZERO_COPY[how]([filled(2 * number), filled(2 * number + 1)]))


KEEPING = {
    "tensor": lambda batch: batch,
    "slice": lambda batch: batch[1:],
    "NumPy view": lambda batch: batch.numpy(),
}


@pytest.mark.parametrize("how", KEEPING)
def test_a_tensor_that_the_worker_keeps_is_copied(how):
    kept = []

    def collate_fn(samples):
        for old in kept:
            old[:] = -1
        batch = default_collate(samples)
        kept.append(KEEPING[how](batch))
        return batch

    batches = list(DataLoader(Made(12, filled), 2, num_workers=1, collate_fn=collate_fn))
    assert_same(torch.cat(batches), torch.stack([filled(it) for it in range(12)]))


def test_a_worker_may_share_a_tensor_under_a_numpy_view():
    views = []

    def collate_fn(samples):
        batch = default_collate(samples)
        views.append(batch.numpy())
        return batch.share_memory_(), [int(view[0, 0]) for view in views]

    *_, (batch, firsts) = DataLoader(Made(20, filled), num_workers=1, collate_fn=collate_fn)
    assert firsts == list(range(20))
    assert_same(batch[0], filled(19))


@on_linux
def test_without_workers_batches_are_ordinary_memory():
    for collate_fn in (None, fill_empty):
        (batch,) = DataLoader(Made(2, filled), 2, collate_fn=collate_fn)
        assert not in_arena(batch)
        assert batch.resize_(4096).numel() == 4096


def count_questions(version):
    """Prints how often a worker asks torch for a sample's sign, if torch claims this version."""
    torch.__version__ = version or torch.__version__
    asked, is_neg = torch.zeros(()).share_memory_(), torch.Tensor.is_neg

    def counted(tensor):
        asked.add_(1)
        return is_neg(tensor)

    torch.Tensor.is_neg = counted
    samples = [torch.ones(2), torch.ones(2), torch.ones(2), torch.ones(2)._neg_view()]
    batches = list(DataLoader(samples[:3], 3, num_workers=1, multiprocessing_context="fork"))
    print(int(asked))
    batches += DataLoader(samples, 4, num_workers=1, multiprocessing_context="fork")
    assert [batch.sum() for batch in batches] == [6, 4]


@on_linux
@pytest.mark.parametrize("version", [None, "2.99.0", "2.16.0.dev20260101"])
def test_torchs_own_memory_is_read_only_on_tested_versions(version):
    is_tested = not version and torch.__version__.startswith(("2.4.", "2.11.", "2.16."))
    assert int(in_new_process(count_questions, version)) == (0 if is_tested else 3)


def load_without_the_exchange_api():
    torch.Tensor.__dlpack_c_exchange_api__ = None
    samples = [{"x": torch.arange(6.0).view(2, 3).T + it, "y": it} for it in range(10)]
    for collate_fn in (None, own_collate):
        batches = DataLoader(samples, 8, num_workers=1, collate_fn=collate_fn)
        assert_same(list(batches), [default_collate(samples[:8]), default_collate(samples[8:])])


def test_a_torch_without_the_exchange_api_works_through_capsules():
    in_new_process(load_without_the_exchange_api)
