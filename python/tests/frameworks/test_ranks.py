"""Two ranks under torchrun, which meet on the loopback interface."""

import json
import os
import subprocess
import sys
import zlib

import numpy as np
import on_each_rank
import pytest
from sklearn.datasets import load_digits
from support import on_linux

pytestmark = [on_linux, pytest.mark.timeout(900)]


def torchrun(*arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *rendezvous,
            *arguments,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """One launch for all the checks, because each rank takes long to import the frameworks."""
    directory = tmp_path_factory.mktemp("passed")
    return torchrun(on_each_rank.__file__, directory), directory


@pytest.mark.parametrize("check", on_each_rank.CHECKS)
def test_it_passes_on_both_ranks(launch, check):
    result, directory = launch
    assert len(list(directory.glob(f"{check}.*"))) == 2, result.stderr


def test_the_ranks_leave_cleanly(launch):
    assert launch[0].returncode == 0, launch[0].stderr


def test_pinlane_load_takes_its_share_from_torchrun(tmp_path):
    images = load_digits().images[:1796]
    np.save(tmp_path / "image.npy", images)
    arguments = ["--distributed", "--checksum", "--json", "--workers=2", "--device=cpu"]
    result = torchrun("-m", "pinlane", "load", tmp_path / "image.npy", *arguments)
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(it["rank"], it["world_size"], it["crc32"]["image"]) for it in reports} == {
        (rank, 2, zlib.crc32(images[rank::2].tobytes())) for rank in range(2)
    }
