"""Refuses a torch that is missing or too old, before another module fails on it less clearly."""

OLDEST = "2.4"

try:
    import torch
    from torch.torch_version import TorchVersion
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    message = f"pinlane.torch needs torch, which is not installed: pip install 'torch>={OLDEST}'"
    raise ModuleNotFoundError(message, name="torch") from None

# NVIDIA's builds have versions such as 2.4.0a0+3bcc3cd, which come before 2.4.
if TorchVersion(torch.__version__) < f"{OLDEST}.dev0":
    raise ImportError(
        f"pinlane.torch needs torch {OLDEST} or later, but this is torch {torch.__version__}: "
        f"pip install 'torch>={OLDEST}'. The rest of pinlane works without it"
    )
