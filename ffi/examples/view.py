import ctypes
import sys
from ctypes import byref, c_char_p, c_int64, c_void_p

import numpy

lib = ctypes.CDLL("libpinlane.so.1")
lib.pinlane_last_error.restype = c_char_p
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def call(name: str, *arguments: object) -> c_void_p:
    """Calls a function whose last argument is a pointer for it to set."""
    output = c_void_p()
    if getattr(lib, f"pinlane_{name}")(*arguments, byref(output)) != 0:
        raise RuntimeError(lib.pinlane_last_error().decode())
    return output


class Field:
    """A tensor of a batch, for any library's `from_dlpack`, which then calls the deleter."""

    def __init__(self, batch: c_void_p, name: bytes) -> None:
        self.tensor = call("batch_tensor", batch, name)

    def __dlpack__(self, **_: object) -> object:
        return new_capsule(call("tensor_to_dlpack", self.tensor), b"dltensor_versioned", None)


if __name__ == "__main__":
    receiver = call("receiver_bind", sys.argv[1].encode(), None)
    batch = call("receiver_recv", receiver, c_int64(60 * 10**9))
    image = numpy.from_dlpack(Field(batch, b"image"))
    lib.pinlane_batch_free(batch)
    lib.pinlane_receiver_free(receiver)
    print(image.dtype, image.shape, image.sum())  # Still in shared memory.
