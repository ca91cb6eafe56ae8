"""What the ranks run. A case trains in the current folder and returns what its rank saw; the tests judge it."""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from monitorkit import ConfigError, MonitorError, MonitorOrchestrator
from monitorkit.hooks import HOOKS
from tests.distributed.model import SETUPS, WIDTH, Net, Setup, Spread, fsdp1, global_batches
from tests.support.faults import shipped
from tests.support.training import ListLogger, Spy, loader, make_trainer

ALONE = Setup(1, lambda: "auto")
STEPS, ACCUMULATION = 2, 2
SCALARS = ["l1", "l2", "l3", "rms", "absmax", "mean", "std", "kurtosis", "min", "max", "count", "zero_frac"]
SCALARS += ["nonfinite_count", "p0", "p10", "p50", "p99", "p100"]
VECTORS = ["l2", "absmax", "mean", "std"]
BLOCKS = r"h\.\d$"
MATRICES = r"(stem|up|down|head)\.weight"
OUTSIDE_TP = r"stem$|h\.\d$|head$"

_TENSORS = {"stats": [*SCALARS, "histogram"], "group_by": ["total", "tensor"]}
_ACTIVATIONS = {"stats": [*SCALARS, "histogram"], "group_by": ["total", "module"], "layers": OUTSIDE_TP}
EVERYTHING = {
    "param": {"source": "param", **_TENSORS},
    "grad": {"source": "grad", **_TENSORS},
    "input": {"source": "input", **_ACTIVATIONS},
    "output": {"source": "output", **_ACTIVATIONS},
    "output_grad": {"source": "output_grad", **_ACTIVATIONS},
    "epoch": {"source": "output", **_ACTIVATIONS, "over": "epoch"},
    "validation": {"source": "output", **_ACTIVATIONS, "stage": "validate"},
    "grad_epoch": {"source": "grad", **_TENSORS, "over": "epoch"},
    "channels": {"source": "output", "stats": VECTORS, "layers": BLOCKS, "channel_dim": -1, "over": "run"},
    "loss": {"source": "run", "stats": ["loss"]},
    "metric": {"source": "metric", "select": "batch_mean", "stats": ["value"]},
    "table": {"source": "param", "stats": ["shape", "grad.shape"], "group_by": "tensor", "to": "table"},
}
WEIGHT_CHANNELS = {
    f"{source}_{axis}": {"source": source, "stats": VECTORS, "layers": MATRICES, "channel_dim": axis}
    for source in ("param", "grad")
    for axis in (0, 1)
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


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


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
    orchestrator = watching({"output": {"source": "output", **_ACTIVATIONS, "stage": "test", "over": "epoch"}})
    trainer_for(setup, orchestrator).test(Spread(setup.shard), loader(global_batches(3)), verbose=False)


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


class Idle(Net):
    """Has a layer that is never called, and one that is frozen."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, 1, bias=False)
        self.stem.bias.requires_grad_(False)


def audit(setup):
    task = Spread(setup.shard, Idle)
    train(setup, shipped("param_table", "unused_params", "param_audit"), task=task, data=global_batches(3))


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


def average(tensor):
    return tensor.mean()


def failing_function():
    head = {"source": "output", "layers": "head", "group_by": "module"}
    monitors = {
        "failing": head | {"stats": [f"{__name__}:fails_on_rank_1"]},
        "own": head | {"stats": [f"{__name__}:average"]},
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


FORGIVING_DDP = Setup(2, partial(DDPStrategy, find_unused_parameters=True))
_NORM = {"source": "grad", "stats": ["l2"]}
# What cannot be had: the setup, the monitor that asks for it, and words that its message must have.
REFUSALS = {
    "deepspeed_gradients": (Setup(2, partial(DeepSpeedStrategy, 2)), _NORM, "DeepSpeed"),
    "deepspeed_weights": (Setup(2, partial(DeepSpeedStrategy, 3)), _NORM | {"source": "param"}, "DeepSpeed"),
    "flat_parameters": (Setup(2, partial(fsdp1, "FULL_SHARD", use_orig_params=False)), _NORM, "use_orig_params"),
    "exact_on_shards": (SETUPS["fsdp2"], {"source": "grad", "stats": ["p50"], "exact": True}, "exact"),
    "exact_activations": (SETUPS["ddp"], {"source": "output", "stats": ["p50"], "exact": True}, "exact"),
    "function_on_shards": (
        SETUPS["fsdp2"],
        {"source": "grad", "stats": [f"{__name__}:average"], "group_by": "tensor"},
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


def dtensor_activations(setup):
    inside = {"source": "output", "layers": r"\.(up|act)$", "stats": SCALARS, "group_by": ["total", "module"]}
    monitors = {"output": inside, "output_grad": inside | {"source": "output_grad"}}
    monitors["channels"] = inside | {"stats": VECTORS, "channel_dim": -1, "group_by": "module"}
    orchestrator = watching(monitors)
    train(setup, orchestrator, task=Spread(partial(setup.shard, use_local_output=False)))
    return orchestrator.channels("channels")


def unreduced_gradients():
    monitor = {"source": "grad", "stats": ["l2"], "group_by": ["total", "tensor"]}
    spy = Spy("on_after_backward", partial_gradients)
    train(SETUPS["tp"], spy, watching({"grad": monitor}, on_error="warn"))


def features():
    train(SETUPS["ddp"], watching({"kept": {"source": "input", "stats": ["first2"], "layers": "stem", "to": "file"}}))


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


GUARDED = ["ddp", "fsdp1_full_shard", "fsdp2", "tp", "hsdp", "fsdp2_tp"]
COUNTED = ["ddp", "fsdp1_full_shard", "fsdp2", "fsdp2_tp"]
AUDITED = {"ddp": FORGIVING_DDP, "fsdp1_full_shard": SETUPS["fsdp1_full_shard"], "fsdp2": SETUPS["fsdp2"]}
# One fused kernel cannot take the mix of plain and distributed tensors that tensor parallel alone leaves.
SKIPS = [(name, fused) for name in GUARDED for fused in (False, True) if (name, fused) != ("tp", True)]


def _cases():
    for name, setup in SETUPS.items():
        yield f"everything-{name}", setup.ranks, partial(everything, setup)
        yield f"weight_channels-{name}", setup.ranks, partial(weight_channels, setup)
    for name in GUARDED:
        yield f"clip-{name}", SETUPS[name].ranks, partial(clip, SETUPS[name])
        yield f"evaluation-{name}", SETUPS[name].ranks, partial(evaluation, SETUPS[name])
        yield f"optimizer_work-{name}", SETUPS[name].ranks, partial(optimizer_work, SETUPS[name])
    for name in ("ddp", "fsdp1_full_shard", "fsdp2"):
        yield f"incident-{name}", 2, partial(incident, SETUPS[name])
    for name, fused in SKIPS:
        yield f"skip-{name}-{fused}", SETUPS[name].ranks, partial(skip, SETUPS[name], fused)
    for name in COUNTED:
        yield f"collectives-{name}", SETUPS[name].ranks, partial(collectives, SETUPS[name])
    for name, setup in AUDITED.items():
        yield f"audit-{name}", 2, partial(audit, setup)
    for name in ("tp", "fsdp2_tp"):
        yield f"region-{name}", SETUPS[name].ranks, partial(tensor_parallel_region, SETUPS[name])
        yield f"dtensors-{name}", SETUPS[name].ranks, partial(dtensor_activations, SETUPS[name])
    for name, (setup, monitor, _) in REFUSALS.items():
        yield f"observer-{name}", 2, partial(refusal, setup, monitor)
        yield f"guard-{name}", 2, partial(refusal, setup, monitor, guard=True)
    mean = {"source": "output", "stats": ["l2"], "stage": "validate", "over": "epoch", "reduce": "mean"}
    yield "mean_in_evaluation", 2, partial(refusal, SETUPS["ddp"], mean)
    for entry in ("fit", "validate"):
        yield f"uneven-{entry}", 2, partial(uneven_validation, entry)
    for action in ("stop", "raise"):
        yield f"loss-{action}", 2, partial(loss_rule, action)
    for case in (experts, lost_gradient, failing_function, unreduced_gradients, features):
        yield case.__name__, 2, case
    yield "two_epochs", 2, partial(two_epochs, SETUPS["ddp"])
    for name in ("ddp_on_4", "hsdp"):
        yield f"resumed-{name}", 4, partial(resumed, SETUPS[name])


CASES = {name: (ranks, case) for name, ranks, case in _cases()}
