"""Runs that watch the optimizer or record an incident."""

import math
from functools import partial

import torch

from monitorkit import MonitorOrchestrator
from tests.distributed.cases.common import train, watching
from tests.distributed.model import Spread, global_batches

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
