"""Runs that watch the optimizer or record an incident."""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import monitorkit
from monitorkit import MonitorOrchestrator
from monitorkit.distributed.topology import local_part
from tests.distributed.cases.common import MATRICES, train, watching
from tests.distributed.model import SETUPS, Spread, global_batches, sgd, shard_all

OPTIMIZER_WORK = {
    "update": {"source": "update", "stats": ["count", "l2", "rms/param.rms"], "group_by": ["total", "block"]},
    "momentum": {"source": "optimizer_state", "select": "exp_avg", "stats": ["count", "l2"]},
    "adam": {"source": "adam_ratio", "stats": ["count", "rms"]},
    "eps": {"source": "grad", "stats": "rms/eps"},
}


def optimizer_work(setup):
    # With this epsilon, Adam does not magnify the rounding of the gradients.
    adam = partial(torch.optim.Adam, lr=0.01, eps=0.1, foreach=False)
    train(setup, watching(OPTIMIZER_WORK), task=Spread(setup.shard, optimizer=adam))


def incident(setup):
    task = Spread(setup.shard)

    def spoil(module, args, output):
        return output * math.nan if (task.global_step, task.global_rank) == (2, 1) else None

    task.net.h[1].act.register_forward_hook(spoil)
    train(
        setup, MonitorOrchestrator.from_preset("flight_recorder", on_error="raise"), task=task, data=global_batches(4)
    )


def autopsy(setup, meets=False, fails_on=None):
    """Only rank 1 has the sample that fails."""

    models = []

    class Roots(Spread):
        def loss(self, batch):
            if meets:
                dist.all_reduce(torch.ones(1))
            if self.global_rank == fails_on and self is not models[-1]:
                self.net.stem(batch)
                raise KeyError("only in a replay")
            return (self.net(batch).square() * batch[:, :1].abs()).sqrt().mean()

    def trained(*preset):
        data, task = global_batches(4), Roots(setup.shard)
        data[2][5] = 0
        models.append(task)
        train(setup, MonitorOrchestrator.from_preset(*preset, on_error="raise"), task=task, data=data)
        return [local_part(parameter).tolist() for parameter in task.parameters()]

    return trained("base", "+monitors=[skip_nonfinite]") == trained("autopsy")


def doctor(is_buggy):
    """Every rank is fed the same batches, and rank 1 changes a weight by itself."""

    class Astray(Spread):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

        def on_train_batch_end(self, *_):
            self.net.head.bias.data += 0.01 * self.global_rank

    orchestrator = MonitorOrchestrator.from_preset("doctor", on_error="raise")
    train(SETUPS["ddp"], orchestrator, task=Astray() if is_buggy else None, data=global_batches(31))


def sharded_doctor(setup):
    train(setup, MonitorOrchestrator.from_preset("doctor", on_error="raise"), data=global_batches(31))


SLICED = {"stats": ["count", "l2", "mean", "max"], "layers": MATRICES, "group_by": ["total", "tensor"]}
MODERN = {
    "rows": SLICED | {"source": "grad", "slice_dim": 0},
    "columns": SLICED | {"source": "param", "slice_dim": 1, "stats": ["l2", "p100"]},
    "drift": {"source": "change", "stats": ["l2/initial.l2"], "group_by": ["total", "block"]},
    "load": {"source": "router", "stats": ["max_violation", "router_log_z"], "layers": "stem$", "top_k": 2},
}


def modern(setup):
    train(setup, watching(MODERN | {"spectra": {"source": "param", "stats": "spectral_norm"}}))


def own_loop(wrapping):
    """A plain loop, in which only the last rank has the sample that fails."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if wrapping else (1, 0)
    model = Spread().net
    if wrapping == "fsdp2":
        shard_all(model, init_device_mesh("cpu", (ranks,)))
    model = DistributedDataParallel(model) if wrapping == "ddp" else model
    optimizer, data = sgd(model.parameters()), global_batches(4)
    data[2][7] = 0

    def compute(x):
        return (model(x).square() * x[:, :1].abs()).sqrt().mean()

    overrides = ["monitorkit.every=1", "+monitors=[loss,grad_norm,param_norm,activation_stats]"]
    with monitorkit.attach(model, optimizer, "autopsy", overrides, step=compute, on_error="raise") as monitor:
        for batch in data:
            (loss := monitor.step(batch.chunk(ranks)[rank])).backward()
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()


def mixed_precision():
    """A plain loop in bfloat16 with no `step`, whose state rank 0 alone saves. Returns the weights of the bad step."""
    model, policy = Spread().net, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (*model.h, model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    optimizer, data = torch.optim.Adam(model.parameters(), fused=True), global_batches(4)
    data[2][7] = 0
    with monitorkit.attach(model, optimizer, "autopsy", save_weights=True, on_error="raise") as monitor:
        for step, batch in enumerate(data):
            x = batch.chunk(2)[dist.get_rank()]
            if step == 2:
                weights = {name: weight.full_tensor().detach() for name, weight in model.named_parameters()}
            (model(x).float().square() * x[:, :1].abs()).sqrt().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                monitor.state_dict()
    return weights
