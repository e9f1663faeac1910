"""The package as it is installed."""

import ast
import contextlib
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pinlane
from pinlane import _native


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True
    ).stdout


def test_it_works_without_torch_and_numpy(name):
    program = f"""
import array, sys, pinlane
with pinlane.Receiver({name!r}, allow_pickle=True) as receiver, pinlane.Sender({name!r}) as sender:
    sender.send([array.array("f", [1.5]), {{1}}])
    tensor, members = receiver.recv()
print(memoryview(tensor).tolist(), members, pinlane.probe()["devices_known"] in (True, False))
print({{"torch", "numpy"}} & set(sys.modules))
"""
    assert python("-c", program).splitlines() == ["[1.5] {1} True", "set()"]


@pytest.mark.parametrize(
    ("version", "message"),
    [("2.3.1+cu121", "needs torch 2.4 or later, but this is torch 2.3.1"), ("2.4.0a0+nv24", None)],
)
def test_a_torch_below_the_floor_is_refused_at_import(monkeypatch, version, message):
    monkeypatch.setattr("torch.__version__", version)
    with pytest.raises(ImportError, match=message) if message else contextlib.nullcontext():
        runpy.run_path(Path(pinlane.__file__).parent / "torch" / "_floor.py")


def test_the_command_loads_a_file_with_workers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(40).reshape(10, 4))
    options = ["--workers", "2", "--batch-size", "4", "--device", "cpu", "--json"]
    report = json.loads(python("-m", "pinlane", "load", str(tmp_path / "x.npy"), *options))
    assert (report["batches"], report["samples"], report["route"]) == (3, 10, "shared")


def test_the_stub_names_all_that_the_native_module_has():
    package = Path(pinlane.__file__).parent
    assert (package / "py.typed").exists()
    stub = ast.parse((package / "_native.pyi").read_text())
    exported = next(it.value for it in stub.body if isinstance(it, ast.Assign))
    assert sorted(ast.literal_eval(exported)) == sorted(_native.__all__)
    for cls in (it for it in stub.body if isinstance(it, ast.ClassDef)):
        declared = {it.name for it in cls.body if isinstance(it, ast.FunctionDef)}
        declared |= {it.target.id for it in cls.body if isinstance(it, ast.AnnAssign)}
        real = vars(getattr(_native, cls.name))
        assert {it for it in declared if it[0] != "_"} == {it for it in real if it[0] != "_"}
