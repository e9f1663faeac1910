"""What this machine offers."""

import json
from typing import Any

from . import _native


def probe(*, driver: bool = False) -> dict[str, Any]:
    """The platform, its devices, and the routes that batches would take, with the reasons.

    It creates no context. By default it does not initialise CUDA either, and some facts are
    `None`. `driver=True` settles them, but a child forked afterwards cannot use CUDA.
    """
    report: dict[str, Any] = json.loads(_native.probe(driver))
    return report
