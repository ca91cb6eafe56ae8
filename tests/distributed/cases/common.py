"""The monitors and the Trainer that the cases share."""

from functools import partial

from lightning.pytorch.strategies import DDPStrategy

from monitorkit import ConfigError, MonitorError, MonitorOrchestrator
from tests.distributed.model import Setup, Spread, global_batches
from tests.support.training import loader, make_trainer

ALONE = Setup(1, lambda: "auto")
STEPS, ACCUMULATION = 2, 2
SCALARS = ["l1", "l2", "l3", "rms", "absmax", "mean", "std", "kurtosis", "min", "max", "count", "zero_frac"]
SCALARS += ["nonfinite_count", "p0", "p10", "p50", "p99", "p100"]
VECTORS = ["l2", "absmax", "mean", "std"]
BLOCKS = r"h\.\d$"
MATRICES = r"(stem|up|down|head)\.weight"
OUTSIDE_TP = r"stem$|h\.\d$|head$"

TENSORS = {"stats": [*SCALARS, "histogram"], "group_by": ["total", "tensor"]}
ACTIVATIONS = {"stats": [*SCALARS, "histogram"], "group_by": ["total", "module"], "layers": OUTSIDE_TP}
EVERYTHING = {
    "param": {"source": "param", **TENSORS},
    "grad": {"source": "grad", **TENSORS},
    "input": {"source": "input", **ACTIVATIONS},
    "output": {"source": "output", **ACTIVATIONS},
    "output_grad": {"source": "output_grad", **ACTIVATIONS},
    "epoch": {"source": "output", **ACTIVATIONS, "over": "epoch"},
    "validation": {"source": "output", **ACTIVATIONS, "stage": "validate"},
    "grad_epoch": {"source": "grad", **TENSORS, "over": "epoch"},
    "channels": {"source": "output", "stats": VECTORS, "layers": BLOCKS, "channel_dim": -1, "over": "run"},
    "loss": {"source": "run", "stats": ["loss"]},
    "metric": {"source": "metric", "select": "batch_mean", "stats": ["value"]},
    "table": {"source": "param", "stats": ["shape", "grad.shape"], "group_by": "tensor", "to": "table"},
}


def watching(monitors, **options):
    return MonitorOrchestrator(monitors, **{"every": 1, "on_error": "raise"} | options)


def trainer_for(setup, *callbacks, **options):
    spread = {"strategy": setup.strategy(), "devices": setup.ranks, "use_distributed_sampler": False}
    return make_trainer(*callbacks, **spread | options)


def train(setup, *callbacks, task=None, data=None, val=None, ckpt_path=None, **options):
    trainer = trainer_for(setup, *callbacks, **options)
    data = loader(data or global_batches(STEPS))
    trainer.fit(task or Spread(setup.shard), data, val and loader(val), ckpt_path=ckpt_path)
    return trainer


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except (ConfigError, MonitorError) as error:
        return error.__class__.__name__, str(error)
    return None, ""


def average(tensor):
    return tensor.mean()


FORGIVING_DDP = Setup(2, partial(DDPStrategy, find_unused_parameters=True))
