"""Receives a batch with the example's helpers, and prints its image as NumPy sees it."""

import ctypes
import gc
import sys
import threading
from pathlib import Path

import numpy
from view import Field, call, lib


def mapping_of(address):
    """The permissions of the mapping that holds an address, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return permissions
    return None


receiver = call("receiver_bind", sys.argv[1].encode(), None)
batch = call("receiver_recv", receiver, ctypes.c_int64(60 * 10**9))
field = Field(batch, b"image")
address = ctypes.c_void_p()
assert lib.pinlane_tensor_as_ptr(field.tensor, ctypes.byref(address), None) == 0
images = [numpy.from_dlpack(field)]
assert images[0].ctypes.data == address.value
assert not images[0].flags.owndata

lib.pinlane_batch_free(batch)
lib.pinlane_receiver_free(receiver)
assert mapping_of(address.value) == "rw-s"
print(images[0].dtype, images[0].shape, images[0].tobytes().hex())

last_user = threading.Thread(target=images.clear)
last_user.start()
last_user.join()
gc.collect()
assert mapping_of(address.value) != "rw-s", "the deleter did not give the arena back"
