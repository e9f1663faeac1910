"""The streams that users name."""

from typing import Any


def stream_handle(stream: Any) -> int | None:
    """The driver's handle for a `fence_stream` argument."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        # The names that torch and CuPy use.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise TypeError(
            f"fence_stream must be a CUDA stream, such as torch.cuda.Stream(), not {stream!r}"
        )
    return handle
