"""Runs that count collectives, or whose ranks see different things."""

from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch import nn

from monitorkit import MonitorError
from monitorkit.hooks import HOOKS
from tests.distributed.cases.common import (
    EVERYTHING,
    FORGIVING_DDP,
    SCALARS,
    STEPS,
    VECTORS,
    average,
    error_of,
    train,
    trainer_for,
    watching,
)
from tests.distributed.model import SETUPS, Spread, global_batches
from tests.support.training import Spy, loader


class Meter(Callback):
    """Notes at each hook how many collectives gloo has run so far, in any process group and for any caller."""

    def __init__(self):
        self.marks = []
        for hook in HOOKS:
            setattr(self, hook, partial(self.mark, hook))

    def mark(self, hook, trainer, *args, **kwargs):
        groups = dist.distributed_c10d._world.pg_map
        self.marks.append((trainer.fit_loop.batch_idx, hook, sum(g._get_sequence_number_for_group() for g in groups)))

    def counts(self):
        return {(step, hook): total - before for (*_, before), (step, hook, total) in pairwise(self.marks)}


def collectives(setup):
    """The collectives that monitors add to a run, by step and hook. Steps 0 and 3 are due, and step 4 fails."""

    class Fails(Spread):
        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                raise MonitorError("on purpose")
            return super().training_step(batch, batch_idx)

    def count(*callbacks):
        meter = Meter()
        assert error_of(train, setup, *callbacks, meter, task=Fails(setup.shard), data=global_batches(5))[0]
        return meter.counts()

    plain = count()

    def added(monitors):
        counts = count(watching(monitors, every=4))
        return {key: total - plain[key] for key, total in counts.items() if total != plain[key]}

    last_words = {"source": "param", "stats": ["l2"], "hook": "on_exception"}
    weights = {name: EVERYTHING[name] for name in ("param", "grad")}
    return {"all": added(EVERYTHING | {"last_words": last_words}), "weights": added(weights)}


class Experts(nn.Module):
    """Sends each sample to the expert that its sign picks. The third is never picked."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))

    def forward(self, x):
        routes = zip(self.experts, (x[x[:, 0] > 0], x[x[:, 0] <= 0]), strict=False)
        return torch.cat([expert(tokens) for expert, tokens in routes if len(tokens)])


def routed_batches():
    """Rank 0 has no sample for expert 1."""
    data = global_batches(STEPS)
    for batch in data:
        batch[:, 0] = batch[:, 0].abs() * torch.tensor([1, 1, 1, 1, 1, -1, -1, -1])
    return data


def experts():
    outputs = {"source": "output", "group_by": "module", "layers": r"experts\.\d"}
    monitors = {
        "output": outputs | {"stats": SCALARS},
        "output_grad": outputs | {"source": "output_grad", "stats": SCALARS},
        "channels": outputs | {"stats": VECTORS, "channel_dim": -1, "over": "run"},
        "grad": {"source": "grad", "stats": SCALARS, "group_by": "tensor"},
    }
    orchestrator = watching(monitors, on_error="warn")
    train(FORGIVING_DDP, orchestrator, task=Spread(net=Experts), data=routed_batches())
    return orchestrator.channels("channels")


def lost_gradient():
    """Rank 1 loses its shard of one gradient."""

    def drop(task):
        if task.global_rank == 1:
            task.net.stem.weight.grad = None

    monitors = {"grad": {"source": "grad", "stats": ["l2", "count"], "group_by": "tensor"}}
    train(SETUPS["fsdp2"], Spy("on_after_backward", drop), watching(monitors, on_error="warn"))


def fails_on_rank_1(tensor):
    if dist.get_rank() == 1:
        raise ValueError("only here")
    return tensor.sum()


def failing_function():
    head = {"source": "output", "layers": "head", "group_by": "module"}
    monitors = {
        "failing": head | {"stats": [f"{__name__}:fails_on_rank_1"]},
        "own": head | {"stats": [f"{average.__module__}:average"]},
        "output": head | {"stats": ["l2"]},
    }
    return train(SETUPS["ddp"], watching(monitors, on_error="warn")).global_step


def uneven_validation(entry):
    """Rank 0 has three batches and rank 1 one."""
    orchestrator = watching({"validation": EVERYTHING["validation"]})
    data = global_batches(3)
    own = data[: 1 if dist.get_rank() else 3]
    if entry == "fit":
        train(SETUPS["ddp"], orchestrator, task=Spread(optimizer=partial(torch.optim.SGD, lr=0.0)), val=own)
    else:
        trainer_for(SETUPS["ddp"], orchestrator).validate(Spread(), loader(own), verbose=False)
