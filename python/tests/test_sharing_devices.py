"""Subscribers and shared loaders that pin or upload, on the simulated driver."""

import numpy as np
import pytest
import torch
from placement_scenarios import install
from simulated import download, side_stream, simulate
from support import PATIENCE, Children, assert_same, succeed

import pinlane
from pinlane.torch import DataLoader, SharedLoader, serve


def subscribe(name):
    stream, options = side_stream(), {"arrays": "pinlane", "timeout": PATIENCE}
    with (
        pinlane.Publisher(name) as publisher,
        pinlane.Subscriber(name, pin_memory=True, **options) as pinning,
        pinlane.Subscriber(name, device=0, **options) as uploading,
        pinlane.Subscriber(name, route="mapped", **options) as mapping,
    ):
        for number in range(8):
            sent = np.arange(100_000) + number
            publisher.send(sent)
            pinned, uploaded = pinning.recv(PATIENCE), uploading.recv(PATIENCE)
            assert pinned.is_pinned and pinned.is_read_only
            assert_same(np.asarray(pinned), sent)
            assert (uploaded.device, uploaded.is_read_only) == ("cuda:0", False)
            uploaded.__dlpack__(stream=int(stream))
            assert_same(download(uploaded.address, sent, stream), sent)
            mapped = mapping.recv(PATIENCE)
            assert (mapped.device, mapped.is_read_only) == ("cuda:0", True)
            assert_same(download(mapped.address, sent, stream), sent)
        assert mapping.stats()["routes"] == {"mapped": 8}


def share_a_loader(name):
    def loader(workers):
        return DataLoader(torch.arange(200_000).view(20, -1), 2, num_workers=workers)

    def consume(is_placed, options):
        install()
        with SharedLoader(name, timeout=PATIENCE, **options) as shared:
            for _ in range(2):
                got = list(shared)
                assert all(map(is_placed, got))
                # A write to the shared pages would end this process.
                assert_same([it.cpu().add_(1) for it in got], [it + 1 for it in want])

    want = list(loader(0))
    with Children() as children:
        succeed(
            children.start(consume, lambda it: it.is_pinned(), {"pin_memory": True}),
            children.start(consume, lambda it: it.is_cuda, {"device": "cuda"}),
            children.start(lambda: serve(loader(1), name, 2)),
        )


@pytest.mark.parametrize("body", [subscribe, share_a_loader])
def test_each_reader_pins_or_uploads_for_itself(body, name, tmp_path):
    simulate(body, name, reports=tmp_path)
