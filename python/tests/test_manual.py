"""The manual's Python and shell examples, and its links. `manual-tests` has the Rust and C ones.

- A Python block is a whole program, which may use the reader's `dataset`, `model` and `train`.
- Blocks under one heading that start with a file name, as `# sender.py`, run at the same time.
- A block that asks for a GPU runs on the simulated driver, with a stand-in for torch's device.
- A shell block runs in bash, except for the commands that run the tests and benchmarks.
- `<!-- run by PATH -->` above a block says that another test runs it.
"""

import itertools
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import stand_in
import torch
from safetensors.numpy import save_file
from simulated import simulate
from support import Children, on_linux, succeed

from pinlane._frameworks.versions import FRAMEWORKS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(
    r"^(?:<!-- run by (?P<runner>\S+) -->\n)?```(?P<language>\w*).*\n(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
SLOW_COMMAND = re.compile(r"^(scripts/(?:test|bench)\S*|\.ci/run).*", re.MULTILINE)
TRAIN = """import torch

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(range(8), 4, num_workers=1, multiprocessing_context="fork")
    assert sum(map(len, loader)) == 8
"""


class Block(NamedTuple):
    page: Path
    line: int
    section: int
    runner: str | None
    language: str
    code: str

    @property
    def file_name(self):
        named = self.language == "python" and re.match(r"# (\w+\.py)\b", self.code)
        return named[1] if named else None


def prose(text):
    return FENCE.sub("", text)


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        before = text[: match.start("code")]
        section = len(HEADING.findall(prose(text[: match.start()])))
        yield Block(page, before.count("\n"), section, **match.groupdict())


def examples(language):
    """Lists of the blocks that run together."""
    blocks = (it for page in PAGES for it in blocks_of(page) if it.language == language)
    groups = itertools.groupby(blocks, lambda it: (it.page, it.section) if it.file_name else it)
    return pytest.mark.parametrize(
        "blocks",
        [list(group) for _, group in groups],
        ids=lambda blocks: f"{blocks[0].page.name}:{blocks[0].line}",
    )


@pytest.fixture
def folder(blocks, tmp_path):
    """The files that examples name."""
    if runner := blocks[0].runner:
        assert (ROOT / runner).is_file()
        pytest.skip(f"it is left to {runner}")
    image, label = np.zeros((64, 3, 8, 8), np.uint8), np.arange(64)
    (tmp_path / "train").mkdir()
    for name, array in {"image": image, "label": label}.items():
        for path in (name, f"train/{name}-0", f"train/{name}-1"):
            np.save(tmp_path / path, array)
    np.savez(tmp_path / "mnist", x_train=image, y_train=label, x_test=image[:8], y_test=label[:8])
    save_file({"image": image, "label": label}, tmp_path / "train.safetensors")
    (tmp_path / "train.py").write_text(TRAIN)
    for name in ("examples", "ffi", "python", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def run_program(path, on_gpu):
    os.chdir(Path(path).parent)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    given = {
        "dataset": [(torch.full((3, 8, 8), float(index)), index % 10) for index in range(64)],
        "model": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10)),
        "train": lambda *batch: None,
    }
    if on_gpu:
        stand_in.install()
    runpy.run_path(path, given, "__main__")


def run_together(*programs):
    with Children() as children:
        succeed(*[children.start(run_program, *program) for program in programs])


@on_linux
@examples("python")
def test_a_python_example_runs(blocks, folder):
    import fcntl

    programs = []
    for block in blocks:
        for framework in FRAMEWORKS:
            if f"pinlane.{framework}" in block.code and not find_spec(framework):
                pytest.skip(f"{framework} is in the other test environment")
        path = folder / (block.file_name or "example.py")
        # So that a traceback gives the line in the page.
        path.write_text("\n" * block.line + block.code, encoding="utf-8")
        programs.append((str(path), bool(re.search("cuda|pin_memory", block.code))))
    # Examples have fixed channel names, and the test environments run side by side.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if any(on_gpu for _, on_gpu in programs):
            simulate(run_together, *programs, reports=folder)
        else:
            run_together(*programs)


@on_linux
@examples("sh")
def test_a_shell_example_runs(blocks, folder):
    code = blocks[0].code
    for script in SLOW_COMMAND.findall(code):
        assert os.access(ROOT / script, os.X_OK), script
    command = folder / "bin" / "pinlane"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m pinlane "$@"\n')
    command.chmod(0o755)
    path = os.pathsep.join(
        [str(command.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
    )
    arguments = ["bash", "-exc", SLOW_COMMAND.sub("", code)]
    subprocess.run(arguments, cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_overlooked(page):
    known = {"python", "sh", "rust", "c", "cpp", "toml", "text"}
    assert {block.language for block in blocks_of(page)} <= known
    assert "```" not in prose(page.read_text(encoding="utf-8"))


def anchors(page):
    headings = HEADING.findall(prose(page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w\- ]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page.read_text(encoding="utf-8")))
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_page_is_linked_from_another():
    for page in ROOT.glob("docs/**/*.md"):
        link = re.compile(rf"[(/]{re.escape(page.name)}[#)]")
        assert any(link.search(it.read_text(encoding="utf-8")) for it in PAGES if it != page), page
