"""What `test_ranks.py` runs under torchrun. Each check that passes leaves a file."""

import datetime
import multiprocessing
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import support  # noqa: F401  It chooses the start method.
import torch
import torch.distributed as dist
import torch_frame
import with_lightning
import with_torchrun
from common import digits
from comparing import OPTIONS, Counting, carried, numbers, options_of, run_example
from torch.utils.data import DistributedSampler

import pinlane.accelerate
import pinlane.torch_frame
from pinlane.torch import DataLoader


class Subclass(DataLoader):
    pass


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def accelerator_with(**config):
    config = accelerate.DataLoaderConfiguration(**config)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def check_the_torchrun_example():
    with_torchrun.main()


def check_the_lightning_example():
    assert run_example("with_lightning") == 2


def check_the_accelerate_example():
    assert run_example("with_accelerate") == 1


def check_ranks_share_no_arena():
    loader = DataLoader(range(8), 2, sampler=DistributedSampler(range(8)), num_workers=2)
    batches = list(loader)
    maps = Path("/proc/self/maps").read_text().splitlines()
    # The name, not the inode: a removed name stays in the map.
    names = {line.split()[5] for line in maps if "/dev/shm/pinlane" in line}
    first, second = gathered(names)
    assert first and second and not first & second
    assert torch.tensor(gathered(numbers(batches))).flatten().sort().values.tolist() == [*range(8)]


def check_lightning_keeps_the_class_and_its_options():
    def make():
        settings = {"num_workers": 2, "persistent_workers": True, "stateful": True}
        return Subclass(digits(), 256, shuffle=True, **settings, **OPTIONS)

    def assert_rebuilt(loader):
        assert type(loader) is Subclass and isinstance(loader.sampler, DistributedSampler)
        assert options_of(loader) == OPTIONS and loader.state_dict()["epoch"] > 0
        assert carried(loader.stats()) == 8

    class Hooked(with_lightning.Digits):
        """Inside a hook, Lightning records the arguments and does not read the attributes."""

        def train_dataloader(self):
            return make()

    for module, loader in ((with_lightning.Digits(), make()), (Hooked(), None)):
        trainer = lightning.Trainer(max_epochs=2, **with_lightning.HARDWARE, **with_lightning.QUIET)
        trainer.fit(module, loader)
        assert_rebuilt(trainer.train_dataloader)
        assert multiprocessing.active_children() == []
    _, wrapper = with_lightning.with_fabric(make())
    assert_rebuilt(wrapper._dataloader)


def check_lightning_rebuilds_a_frame_loader():
    frame = torch_frame.TensorFrame({}, {}, y=torch.arange(8), num_rows=8)
    loader = pinlane.torch_frame.DataLoader(frame, 2, num_workers=2, **OPTIONS)
    fabric = lightning.Fabric(**with_lightning.HARDWARE)
    fabric.launch()
    wrapper = fabric.setup_dataloaders(loader)
    assert gathered([batch.y.tolist() for batch in wrapper]) == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]
    assert (carried(wrapper.stats()), options_of(wrapper)) == (2, OPTIONS)


def check_accelerate_shards_and_dispatches_as_it_does_for_torch():
    def run(loader_class, prepare, dataset, config):
        torch.manual_seed(0)
        loader = loader_class(dataset, 6, isinstance(dataset, range), num_workers=2)
        loader = prepare(accelerator_with(**config), loader)
        return numbers(loader), loader

    for dataset in (range(40), Counting()):
        for config in ({"dispatch_batches": True}, {"dispatch_batches": False}):
            stock, _ = run(
                torch.utils.data.DataLoader, accelerate.Accelerator.prepare, dataset, config
            )
            batches, loader = run(DataLoader, pinlane.accelerate.prepare, dataset, config)
            assert batches == stock
            assert sum(gathered(carried(loader.stats()))) >= 7


def check_accelerate_resumes_a_stateful_shard():
    def start(seed, **config):
        torch.manual_seed(seed)
        loader = DataLoader(range(80), 6, shuffle=True, num_workers=2, stateful=True)
        return pinlane.accelerate.prepare(accelerator_with(**config), loader)

    for config in ({}, {"dispatch_batches": True, "split_batches": True}):
        loader, resumed = start(0, **config), start(1, **config)
        batches = iter(loader)
        next(batches), next(batches)
        # `save_state` writes the first rank's state, and every rank loads it.
        state = gathered(loader.state_dict())[0]
        rest = [numbers(batches), numbers(loader)]
        resumed.load_state_dict(state)
        assert [numbers(resumed), numbers(resumed)] == rest
    with pytest.raises(ValueError, match="dispatch_batches=False"):
        start(0, dispatch_batches=True)


CHECKS = {
    name.removeprefix("check_"): check
    for name, check in list(globals().items())
    if name.startswith("check_")
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=4))
    for name, check in CHECKS.items():
        check()
        Path(sys.argv[1], f"{name}.{dist.get_rank()}").touch()
    dist.destroy_process_group()
