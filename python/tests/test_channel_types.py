"""A channel returns what was sent, and refuses a value past its limits before building it."""

import collections
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same, in_arena, in_fork, on_linux

import pinlane


@pytest.fixture
def carry(name):
    def carry(obj, **options):
        with pinlane.Receiver(name, **options) as receiver, pinlane.Sender(name) as sender:
            sender.send(obj)
            return receiver.recv(PATIENCE)

    return carry


def grid():
    return torch.arange(6.0).view(2, 3)


def quantized():
    scales, zeros = torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    return [
        torch.quantize_per_tensor(grid(), 0.5, 3, torch.quint8),
        torch.quantize_per_channel(grid(), scales, zeros, 0, torch.qint8),
    ]


VALUES = {
    "NumPy arrays": lambda: [np.ones((2, 3), code) for code in "?bBhHiIlLefdFD"],
    "NumPy scalars": lambda: [np.dtype(code).type(0) for code in "?bBhHiIlLefdFD"],
    "no axes": lambda: [np.array(2.5), torch.tensor(False)],
    "empty": lambda: [np.ones((2, 0)), torch.ones(0, 2), np.array([], "U2")],
    "other NumPy dtypes": lambda: [
        np.array([["ab", "c"], ["d", ""]]).T,
        np.array([(1, [2.0, 3.0])], [("a", "i2"), ("b", "f8", 2)]),
        np.array([1, 2], "M8[s]")[::-1],
        *(np.str_("text"), np.str_(""), np.bytes_(b"x"), np.datetime64(5, "ns")),
    ],
    "torch tensors": lambda: [grid().T, grid().bfloat16(), (grid() * 1j).conj()],
    "gradients": lambda: [
        grid().requires_grad_() * 2,
        torch.nn.Parameter(grid()),
        torch.nn.Parameter(grid(), requires_grad=False),
    ],
    "sparse": lambda: [grid().to_sparse(), grid().to_sparse_csr(), grid().to_sparse_bsc((1, 1))],
    "quantized": quantized,
    "keys": lambda: {1: grid(), (2, "a"): {None: 0.5, b"b": np.ones(2)}, np.int64(3): 4, "c": 5},
    "ordered": lambda: collections.OrderedDict([("b", grid()), (1, collections.OrderedDict())]),
    "state dict": lambda: torch.nn.BatchNorm1d(3).state_dict(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", VALUES)
def test_a_value_arrives_as_itself_with_no_pickle(carry, kind):
    sent = VALUES[kind]()
    assert_same(carry(sent), sent)


@on_linux
def test_arrays_arrive_with_no_copy(carry):
    got = carry(collections.OrderedDict({1: grid(), 2: np.ones(2), 3: np.array(["a"])}))
    assert [in_arena(array) for array in got.values()] == [True] * 3


@pytest.mark.parametrize(
    ("arrays", "types"),
    [
        ("pinlane", [pinlane.Tensor] * 5),
        ("numpy", [np.ndarray, np.ndarray, np.float32, np.ndarray, pinlane.Tensor]),
        ("torch", [torch.Tensor] * 5),
        (None, [torch.Tensor, np.ndarray, np.float32, pinlane.Tensor, torch.Tensor]),
    ],
)
def test_the_option_arrays_picks_one_library(carry, arrays, types):
    sent = [grid(), np.ones(2), np.float32(1), bytearray(b"a"), grid().bfloat16()]
    got = carry(collections.OrderedDict({np.int64(7): sent}), arrays=arrays)
    assert [type(array) for array in got[7]] == types
    assert np.asarray(got[7][0]).tolist() == grid().tolist()


def test_a_bad_choice_of_arrays_and_a_reserved_tag_are_refused(carry):
    with pytest.raises(ValueError, match=r"arrays must be.*'jax'"):
        carry(1, arrays="jax")
    with pytest.raises(ValueError, match="reserved"):
        carry(pinlane.Tagged("pickle", 1))


def test_a_pinlane_tensor_of_one_element_acts_as_its_number(carry):
    sent = [np.False_, np.float64(0.5), np.uint8(ord("7")), torch.tensor([-2.0]).bfloat16()]
    flag, half, byte, negative = carry(sent, arrays="pinlane")
    assert not flag and half and half == 0.5 and half != 1 and negative < half <= half
    assert (int(byte), float(byte), int(negative)) == (55, 55.0, -2)
    assert flag not in (None, "text") and {half: 1}[half] == 1


def test_a_larger_pinlane_tensor_refuses_what_it_would_get_wrong(carry):
    tensor = carry(np.frombuffer(b"1234", "u1").reshape(2, 2), arrays="pinlane")
    for misuse in (bool, int, float, lambda it: it == 0, lambda it: it < it):
        with pytest.raises(ValueError, match=r"uint8\[2, 2\] is not one number"):
            misuse(tensor)
    with warnings.catch_warnings(), pytest.raises((BufferError, RuntimeError)):
        warnings.simplefilter("ignore")
        torch.asarray(tensor)
    assert bytes(tensor) == b"1234"


TOO_LARGE = {
    "values": lambda: [[0] * 1000] * 10**6,
    "values, and": lambda: collections.OrderedDict({1: [(0,) * 1000] * 10**6}),
    "bytes": lambda: [bytes(1 << 20)] * 10**5,
    "bytes, and": lambda: [{"k" * (1 << 20): 0}] * 10**5,
}


@on_linux
@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_value_past_a_limit_is_refused_before_it_is_built(carry, kind):
    def growth():
        import resource

        value, before = TOO_LARGE[kind](), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with pytest.raises(ValueError, match=f"{kind}.* the limit is"):
            carry(value)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    assert in_fork(growth) < 100 << 10


def test_a_receiver_without_torch_gets_pinlane_tensors(name):
    script = (
        "import sys; sys.modules['torch'] = None; import pinlane\n"
        f"with pinlane.Receiver({name!r}) as receiver: print(receiver.recv({PATIENCE}))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as peer:
        with pinlane.Sender(name, timeout=PATIENCE) as sender:
            sender.send(grid())
        assert peer.stdout.read().strip() == b"<pinlane.Tensor float32[2, 3] on cpu>"


def test_shapes_dtypes_and_long_integers_need_no_pickle(carry):
    sent = [grid().shape, torch.Size(), torch.bfloat16, torch.long, 2**64, -(7**9000)]
    got = carry(sent)
    assert got == sent and list(map(type, got)) == list(map(type, sent))


def test_a_refused_pickle_is_named_with_the_safe_cure(carry):
    with pytest.raises(ValueError, match=r"pickled collections\.deque.* Send .* instead"):
        carry({"inner": collections.deque()})


@pytest.mark.parametrize("dtype", ["int32", torch.int32], ids=str)
def test_a_reservations_array_takes_augmented_assignment_and_no_other(name, dtype):
    with pinlane.Receiver(name) as receiver, pinlane.Sender(name) as sender:
        frame = sender.reserve((2, 2), dtype)
        frame.array[:] = 1
        frame.array += 2
        for other in (0, frame.array + 1, frame.array.T):
            with pytest.raises(AttributeError, match=r"array\[...\] = "):
                frame.array = other
        sender.send(frame)
        assert receiver.recv(PATIENCE).tolist() == [[3, 3], [3, 3]]
