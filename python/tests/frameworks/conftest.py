"""scripts/test-frameworks runs these tests, in environments that have the frameworks."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "examples"))
# For the interpreters that the tests start.
_paths = (HERE, HERE.parent, sys.path[-1], os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in _paths if path)
os.environ["HF_HUB_OFFLINE"] = "1"
# Each environment has some of the frameworks. pyproject.toml says which.
_NEEDS = ("fastai", "lightning", "torch_frame")
collect_ignore = [f"test_{name}.py" for name in _NEEDS if not find_spec(name)]
collect_ignore += [] if find_spec("lightning") else ["test_ranks.py", "test_versions.py"]


def pytest_terminal_summary(terminalreporter):
    if collect_ignore:
        terminalreporter.line(
            f"SKIPPED here, for want of the framework: {' '.join(collect_ignore)}"
        )


def pytest_configure(config):
    """The frameworks' own warnings are not ours to mend."""
    for line in ("ignore", r"error:::pinlane\..*"):
        config.addinivalue_line("filterwarnings", line)
