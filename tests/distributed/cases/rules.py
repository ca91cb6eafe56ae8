"""Runs that skip, clip, stop or resume."""

import math
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.tensor import DTensor

from tests.distributed.cases.common import EVERYTHING, error_of, train, watching
from tests.distributed.model import SETUPS, Spread, global_batches
from tests.support.training import Spy


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


def states(task):
    optimizer = task.trainer.optimizers[0]
    moments = [local(value) for state in optimizer.state.values() for value in state.values()]
    return [local(p) for p in task.parameters()] + moments


def skip(setup, fused):
    """At step 1 the last rank's share of the batch is huge, and at step 3 rank 1's gradients have a NaN."""

    def spoil(task):
        if task.global_step == 3 and task.global_rank == 1:
            gradients = [p.grad for name, p in task.named_parameters() if "up." in name and p.grad is not None]
            shards = [g.to_local() if isinstance(g, DTensor) else g for g in gradients]
            for shard in shards if setup.strategy is not DDPStrategy else ():
                shard.view(-1)[:1] = math.nan

    data = global_batches(5)
    data[1][-1] *= 1e4
    if setup.strategy is DDPStrategy:  # its gradients are the same on all ranks, so the NaN has to come from the data
        data[3][-1, 0] = math.nan
    guards = {
        "big": {"source": "input", "layers": "stem", "stats": ["absmax"], "when": {"above": 100}, "then": "skip_step"},
        "nan": {"source": "grad", "stats": ["absmax"], "when": {"stat": "absmax"}, "then": ["skip_step", "warn"]},
    }
    task = Spread(setup.shard, optimizer=partial(torch.optim.Adam, lr=0.01, fused=fused, foreach=False))
    after = Spy("on_train_batch_end", states)
    train(setup, Spy("on_after_backward", spoil), watching(guards), after, task=task, data=data)
    return after.seen


CLIP_AT = 0.1


def clip(setup):
    monitors = {
        "clip": {"source": "grad", "stats": ["l2"], "when": {"above": CLIP_AT}, "then": "clip"},
        "clipped": {"source": "grad", "stats": ["l2"], "hook": "on_train_batch_end", "group_by": "tensor"},
    }
    train(setup, watching(monitors))


def loss_rule(action):
    data = global_batches(6)
    data[2][-1] *= 1e4
    rule = {"source": "run", "stats": ["loss"], "when": {"above": 1e3}, "then": action}
    steps = Spy("on_train_batch_start", lambda task: task.global_step)
    return error_of(train, SETUPS["ddp"], steps, watching({"loss": rule}), data=data), steps.seen


REMEMBERING = {
    "history": {"source": "grad", "stats": ["l2", "l2_avg", "l2_ema"]},
    "pooled": {"source": "output", "stats": ["count", "l2", "std", "p50"], "layers": "head", "over": "run"},
    "gradients": {"source": "grad", "stats": ["count", "l2"], "over": "run"},
    "channels": EVERYTHING["channels"],
    "loaded": {"source": "param", "stats": ["count"], "hook": "on_load_checkpoint"},
}


def two_epochs(setup, ckpt_path=None):
    """Leaves a checkpoint of the first epoch in `first.ckpt`, unless it starts from one."""

    def save(task):
        if task.current_epoch == 0:
            task.trainer.save_checkpoint("first.ckpt")

    orchestrator = watching(REMEMBERING)
    train(setup, orchestrator, Spy("on_train_epoch_end", save), max_epochs=2, ckpt_path=ckpt_path)
    return orchestrator.channels("channels")


def resumed(setup):
    return two_epochs(setup, Path("..", "alone", "first.ckpt"))
