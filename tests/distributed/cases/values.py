"""Runs whose values are compared with one process's."""

from functools import partial

from torch import nn

from tests.distributed.cases.common import (
    ACCUMULATION,
    ACTIVATIONS,
    EVERYTHING,
    MATRICES,
    SCALARS,
    STEPS,
    VECTORS,
    train,
    trainer_for,
    watching,
)
from tests.distributed.model import SETUPS, WIDTH, Net, Spread, global_batches
from tests.support.faults import shipped
from tests.support.training import ListLogger, loader

WEIGHT_CHANNELS = {
    f"{source}_{axis}": {"source": source, "stats": VECTORS, "layers": MATRICES, "channel_dim": axis}
    for source in ("param", "grad")
    for axis in (0, 1)
}


def everything(setup):
    orchestrator, logger = watching(EVERYTHING), ListLogger()
    data = global_batches(STEPS * ACCUMULATION)
    train(setup, orchestrator, data=data, val=data[:3], accumulate_grad_batches=ACCUMULATION, logger=logger)
    return {"folder": orchestrator.run_dir, "channels": orchestrator.channels("channels"), "logged": logger.rows}


def weight_channels(setup):
    orchestrator = watching(WEIGHT_CHANNELS)
    train(setup, orchestrator)
    return {name: orchestrator.channels(name) for name in WEIGHT_CHANNELS}


def evaluation(setup):
    orchestrator = watching({"output": {"source": "output", **ACTIVATIONS, "stage": "test", "over": "epoch"}})
    trainer_for(setup, orchestrator).test(Spread(setup.shard), loader(global_batches(3)), verbose=False)


class Idle(Net):
    """Has a layer that is never called, and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, 1, bias=False)
        self.stem.bias.requires_grad_(False)


def audit(setup):
    task = Spread(setup.shard, Idle)
    train(setup, shipped("param_table", "unused_params", "param_audit"), task=task, data=global_batches(3))


def dtensor_activations(setup):
    inside = {"source": "output", "layers": r"\.(up|act)$", "stats": SCALARS, "group_by": ["total", "module"]}
    monitors = {"output": inside, "output_grad": inside | {"source": "output_grad"}}
    monitors["channels"] = inside | {"stats": VECTORS, "channel_dim": -1, "group_by": "module"}
    orchestrator = watching(monitors)
    train(setup, orchestrator, task=Spread(partial(setup.shard, use_local_output=False)))
    return orchestrator.channels("channels")


def features():
    train(SETUPS["ddp"], watching({"kept": {"source": "input", "stats": ["first2"], "layers": "stem", "to": "file"}}))
