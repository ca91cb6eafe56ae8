"""DeepSpeed's engine, on one CPU rank."""

import os
from functools import partial
from unittest import mock

import deepspeed
import torch
import torch.nn.functional as F

from tests.ecosystem.cases.loops import vit
from tests.ecosystem.data import image_batches
from tests.ecosystem.rig import Case
from tests.support.processes import loopback


def zero(watch, steps, stage):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    watch.cleanup.enter_context(mock.patch.dict(os.environ, loopback() | ranks))
    torch.distributed.init_process_group("gloo")
    watch.cleanup.callback(torch.distributed.destroy_process_group)
    for holder, name in ((deepspeed.utils.groups, "_WORLD_GROUP"), (deepspeed.comm.comm, "cdb")):
        watch.cleanup.enter_context(mock.patch.object(holder, name, None))  # they would outlive their group
    watch.follow(model := vit())
    config = {"train_batch_size": 16, "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    watch.cleanup.callback(engine.destroy)
    losses = []
    with watch.attach(engine, optimizer) as monitor:
        for x, y in image_batches(steps):
            loss = F.cross_entropy(engine(x), y)
            engine.backward(loss)
            monitor.observe(loss)
            engine.step()
            losses.append(loss.item())
    return losses


CASES = [Case("deepspeed zero-2", partial(zero, stage=2))]
