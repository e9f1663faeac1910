"""The Python examples of docs/caching.md. The loader crate's doctests run the Rust one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs/caching.md").read_text()


@pytest.mark.parametrize("number", [0, 1])
def test_an_example_runs(number, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) == 2
    (tmp_path / "example.py").write_text(examples[number])
    subprocess.run([sys.executable, tmp_path / "example.py"], check=True)
