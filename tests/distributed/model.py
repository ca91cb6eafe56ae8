"""A model with awkward sizes, and the ways to spread it over ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.training import Task, batches

WIDTH, HIDDEN, SAMPLES = 7, 12, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.act = nn.ReLU()
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    """Seven rows split unevenly over any number of ranks, and the head's one row leaves some shards empty."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.h = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.h(self.stem(x)))


def sgd(parameters):
    """Unlike Adam, it does not magnify the rounding in which a sum over ranks differs from that of one process."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5, foreach=False)


def global_batches(count):
    return batches(count, shape=(SAMPLES, 4))


class Spread(Task):
    """Is given global batches, and keeps this rank's share of each."""

    def __init__(self, shard=None, net=Net, optimizer=sgd):
        super().__init__(net, optimizer)
        self.shard = shard

    def configure_model(self):
        shard, self.shard = self.shard, None
        if shard is not None:
            shard(self.net, self.device_mesh)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        split = getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0})
        return batch.chunk(split["num_replicas"])[split["rank"]]

    def training_step(self, batch, batch_idx):
        self.log("batch_mean", batch.mean())
        return self.loss(batch)


class CpuFSDP(FSDPStrategy):
    """Lightning's own strategy insists on a GPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model, sharding_strategy=self.sharding_strategy, device_id=torch.device("cpu"), **self.kwargs
        )


def fsdp1(mode, **options):
    if "HYBRID" in mode:
        options["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return CpuFSDP(sharding_strategy=mode, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)


def meshed(tensor_parallel=1):
    return ModelParallelStrategy(dist.get_world_size() // tensor_parallel, tensor_parallel)


def shard_all(net, mesh):
    for module in (*net.h, net):
        fully_shard(module, mesh=mesh)


def fsdp2(net, mesh):
    shard_all(net, mesh["data_parallel"])


def hsdp(net, mesh):
    shard_all(net, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp2_blocks_only(net, mesh):
    """The stem and the head stay plain tensors, whose gradients the user averages."""
    for block in net.h:
        fully_shard(block, mesh=mesh["data_parallel"])
    for parameter in (*net.stem.parameters(), *net.head.parameters()):
        parameter.register_hook(averaged)


def averaged(gradient):
    share = gradient / dist.get_world_size()
    dist.all_reduce(share)
    return share


def tensor_parallel(net, mesh, **options):
    for block in net.h:
        styles = {"up": ColwiseParallel(**options), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor_parallel"], styles)


def fsdp2_tensor_parallel(net, mesh, **options):
    tensor_parallel(net, mesh, **options)
    fsdp2(net, mesh)


@dataclass(frozen=True)
class Setup:
    ranks: int
    strategy: Callable
    shard: Callable | None = None


SETUPS = {
    "ddp": Setup(2, DDPStrategy),
    "fsdp1_full_shard": Setup(2, partial(fsdp1, "FULL_SHARD")),
    "fsdp1_shard_grad_op": Setup(2, partial(fsdp1, "SHARD_GRAD_OP")),
    "fsdp1_no_shard": Setup(2, partial(fsdp1, "NO_SHARD")),
    "fsdp2": Setup(2, meshed, fsdp2),
    "fsdp2_blocks_only": Setup(2, meshed, fsdp2_blocks_only),
    "tp": Setup(2, partial(meshed, 2), tensor_parallel),
    "ddp_on_4": Setup(4, DDPStrategy),
    "fsdp1_hybrid_shard": Setup(4, partial(fsdp1, "HYBRID_SHARD")),
    "fsdp1_hybrid_zero2": Setup(4, partial(fsdp1, "_HYBRID_SHARD_ZERO2")),
    "hsdp": Setup(4, meshed, hsdp),
    "fsdp2_tp": Setup(4, partial(meshed, 2), fsdp2_tensor_parallel),
}
