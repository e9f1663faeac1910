"""Libraries that build their own loaders, under `pinlane.torch.install()` and with no adapter."""

import copy
import io
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same, in_arena, on_linux

import pinlane.torch


def carried():
    return sum(sum(report.routes.values()) for report in pinlane.torch.reports())


def compare(load):
    """Returns what `load` gave on pinlane, and how many batches came through an arena."""

    def seeded():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return load()

    stock, before = seeded(), carried()
    pinlane.torch.install()
    try:
        ours = seeded()
    finally:
        pinlane.torch.uninstall()
    assert_same(ours, stock)
    assert not [it for it in pinlane.torch.reports() if it.on_torch]
    return ours, carried() - before


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (40, 48, 3), np.uint8)


@pytest.mark.parametrize("repeats", [False, True])
def test_timm(tmp_path, repeats):
    data = pytest.importorskip("timm.data")
    for number in range(16):
        (tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        Image.fromarray(picture(number)).save(tmp_path / f"class{number % 2}/{number}.png")

    def load():
        loader = data.create_loader(
            data.create_dataset("", str(tmp_path)),
            (3, 32, 32),
            batch_size=4,
            is_training=True,
            auto_augment="rand-m9-mstd0.5",
            num_workers=2,
            device=torch.device("cpu"),
            use_multi_epochs_loader=repeats,
        )
        return [list(loader), list(loader)]

    ours, count = compare(load)
    # timm's prefetcher converts the images, and passes the labels on as they are.
    assert count == 8 and all(in_arena(labels) for _, labels in ours[1])


def test_pyg():
    pyg = pytest.importorskip("torch_geometric")
    graphs = [
        pyg.data.Data(torch.rand(nodes, 4), torch.randint(nodes, (2, 9)), y=torch.tensor([nodes]))
        for nodes in range(2, 14)
    ]

    def load():
        loader = pyg.loader.DataLoader(graphs, batch_size=4, shuffle=True, num_workers=2)
        return [(type(it).__name__, it.to_dict(), it[1].to_dict()) for it in loader]

    ours, count = compare(load)
    assert count == 3 and all(in_arena(it["x"]) and in_arena(it["edge_index"]) for _, it, _ in ours)


@pytest.mark.parametrize("in_threads", [False, True])
def test_monai(in_threads):
    monai = pytest.importorskip("monai")
    volumes = [{"image": torch.rand(1, 8, 8, 8), "label": number} for number in range(8)]

    def load():
        steps = [monai.transforms.RandSpatialCropd("image", 4), monai.transforms.RandFlipd("image")]
        transform = monai.transforms.Compose(steps).set_random_state(0)
        dataset = monai.data.Dataset(copy.deepcopy(volumes), transform)
        if in_threads:
            loader = monai.data.ThreadDataLoader(dataset, batch_size=2, num_workers=1)
        else:
            loader = monai.data.DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2)
        batches = list(loader)
        assert all(isinstance(it["image"], monai.data.MetaTensor) for it in batches)
        return [(it["image"].numpy(), it["image"].affine, it["label"]) for it in batches]

    ours, count = compare(load)
    assert count == 4 and all(in_arena(image) for image, _, _ in ours)


def test_webdataset(tmp_path):
    wds = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{shard}.tar") for shard in range(2)]
    for shard, path in enumerate(shards):
        with tarfile.open(path, "w") as archive:
            for number in range(8 * shard, 8 * shard + 8):
                np.save(file := io.BytesIO(), picture(number))
                for name, content in (("npy", file.getvalue()), ("cls", b"%d" % number)):
                    member = tarfile.TarInfo(f"{number}.{name}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))

    def load():
        samples = wds.WebDataset(shards, shardshuffle=False).decode().to_tuple("npy", "cls")
        return list(wds.WebLoader(samples.batched(4), batch_size=None, num_workers=2))

    ours, count = compare(load)
    assert count == 4 and all(in_arena(images) for images, _ in ours)
    assert sorted(torch.cat([labels for _, labels in ours]).tolist()) == list(range(16))


def test_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def load():
        stock = torch.utils.data.DataLoader(range(40), 6, shuffle=True, num_workers=2)
        loader = accelerate.Accelerator(cpu=True).prepare(stock)
        return [*loader, *accelerate.skip_first_batches(loader, 2)]

    ours, count = compare(load)
    assert count == len(ours) == 12 and all(map(in_arena, ours))


def test_the_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    from with_transformers import losses_of, make_trainer

    def load():
        arguments = {"per_device_train_batch_size": 64, "max_steps": 4}
        return losses_of(make_trainer(transformers.Trainer, tmp_path, **arguments))

    losses, count = compare(load)
    # Accelerate reads one batch ahead.
    assert count == len(losses) + 1 == 5


ON_EACH_RANK = """
import accelerate, torch

if __name__ == "__main__":
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(8), 2, num_workers=1))
    print(f"{accelerator.process_index} {[it.tolist() for it in loader]}\\n", end="", flush=True)
    accelerator.end_training()
"""


@on_linux
def test_accelerate_shards_under_pinlane_run_and_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(ON_EACH_RANK)
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", *rendezvous]
    result = subprocess.run(
        [sys.executable, "-m", "pinlane", "run", *torchrun, tmp_path / "train.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert {"0 [[0, 1], [4, 5]]", "1 [[2, 3], [6, 7]]"} <= set(result.stdout.splitlines())
    for rank in range(2):
        line = f"rank {rank}: DataLoader of range: 2 batches from 1 worker, 2 through shared memory"
        assert line in result.stderr
