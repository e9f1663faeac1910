"""scripts/test-frameworks runs these tests, in environments that have the frameworks."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "examples"))
# For the interpreters that the tests start.
_paths = (HERE, HERE.parent, sys.path[-1], os.environ.get("PYTHONPATH"))
os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in _paths if path)
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_configure(config):
    """The frameworks' own warnings are not ours to mend."""
    for line in ("ignore", r"error:::pinlane\..*"):
        config.addinivalue_line("filterwarnings", line)
