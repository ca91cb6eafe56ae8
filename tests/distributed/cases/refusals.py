"""Runs that ask for what cannot be had."""

from functools import partial

from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.tensor import DTensor, Partial

from tests.distributed.cases.common import EVERYTHING, average, error_of, train, watching
from tests.distributed.model import SETUPS, Setup, fsdp1, global_batches
from tests.support.training import Spy


class DeepSpeedStrategy(DDPStrategy):
    """A stand-in that trains as DDP. At stage 3 it marks the parameters as ZeRO does."""

    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def setup(self, trainer):
        for index, parameter in enumerate(self.model.parameters() if self.stage == 3 else ()):
            parameter.ds_id = index
        super().setup(trainer)


def partial_gradients(task):
    for block in task.net.h:
        gradient = block.down.bias.grad
        block.down.bias.grad = DTensor.from_local(gradient.to_local() / 2, gradient.device_mesh, [Partial()])


_NORM = {"source": "grad", "stats": ["l2"]}
# What cannot be had: the setup, the monitor that asks for it, and words that its message must have.
REFUSALS = {
    "deepspeed_gradients": (Setup(2, partial(DeepSpeedStrategy, 2)), _NORM, "DeepSpeed"),
    "deepspeed_weights": (Setup(2, partial(DeepSpeedStrategy, 3)), _NORM | {"source": "param"}, "DeepSpeed"),
    "deepspeed_updates": (Setup(2, partial(DeepSpeedStrategy, 2)), _NORM | {"source": "update"}, "DeepSpeed"),
    "flat_parameters": (Setup(2, partial(fsdp1, "FULL_SHARD", use_orig_params=False)), _NORM, "use_orig_params"),
    "exact_on_shards": (SETUPS["fsdp2"], {"source": "grad", "stats": ["p50"], "exact": True}, "exact"),
    "exact_activations": (SETUPS["ddp"], {"source": "output", "stats": ["p50"], "exact": True}, "exact"),
    "function_on_shards": (
        SETUPS["fsdp2"],
        {"source": "grad", "stats": [f"{average.__module__}:average"], "group_by": "tensor"},
        "function",
    ),
}


def refusal(setup, monitor, guard=False):
    """Runs the monitor beside one that can be served."""
    rule = {"when": {"above": 1e9}, "then": "skip_step"} if guard else {}
    orchestrator = watching({"refused": monitor | rule, "loss": EVERYTHING["loss"]}, on_error="warn")
    return error_of(train, setup, orchestrator, val=global_batches(2))


def tensor_parallel_region(setup):
    monitor = {"source": "output", "stats": ["l2"], "layers": r"h\.0\.", "group_by": ["total", "module"]}
    monitors = {"output": monitor, "input": monitor | {"source": "input"}}
    monitors["channels"] = monitor | {"channel_dim": -1, "group_by": "total"}
    train(setup, watching(monitors, on_error="warn"))


def unreduced_gradients():
    monitor = {"source": "grad", "stats": ["l2"], "group_by": ["total", "tensor"]}
    spy = Spy("on_after_backward", partial_gradients)
    train(SETUPS["tp"], spy, watching({"grad": monitor}, on_error="warn"))
