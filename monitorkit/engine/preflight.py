"""What a plan will read and log on the model as it stands, for the key limit and the printed plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import LBFGS

from monitorkit.config.spec import Config, Options
from monitorkit.distributed.planning import distribute
from monitorkit.errors import ConfigError, Fault, abridge
from monitorkit.kernels.choice import why_not_triton
from monitorkit.plan.compile import compile_plan
from monitorkit.plan.job import BLAME, Job, Plan, Read
from monitorkit.plan.layers import Inventory, Layer
from monitorkit.sources.base import Sources


@dataclass(frozen=True)
class Outlook:
    """What one job will read and log."""

    job: Job
    layers: list[str]
    keys: list[str]
    bytes_read: int
    bytes_copied: int  # for the length of a due step, over all ranks


def checked_plan(
    config: Config, sources: Sources, stages: Collection[str], is_strict: bool = True
) -> tuple[Plan, list[Outlook]]:
    """The plan for a model, or one `ConfigError` with every fault, whether or not it took the model to see it."""
    faults = list(config.faults)
    inventory = Inventory(sources.loop.model)
    sources.topology.adopt(inventory)
    plan = compile_plan(config.monitors, inventory, len(sources.optimizers), faults)
    plan.backend = config.options.backend
    if plan.backend == "triton" and sources.loop.is_running and (reason := why_not_triton(sources.loop.device)):
        faults.append(Fault("callbacks.monitorkit.backend", plan.backend, reason))
    planned = {job.spec.name: job for job in plan.jobs}
    plan.jobs = [job for job in plan.jobs if job.hook.stage is None or job.hook.stage in stages]
    running = {job.spec.name for job in plan.jobs}
    plan.idle = [name for name in planned if name not in running]
    distribute(plan, sources.topology, faults)
    outlooks = _survey(plan, sources)
    if any(isinstance(optimizer, LBFGS) for optimizer in sources.optimizers):
        problem = "LBFGS moves the weights between the evaluations of one step, so that cannot be skipped or clipped"
        faults += [
            Fault(spec.path("then"), list(spec.actions), problem) for spec in config.monitors if spec.changes_step
        ]
    _check_keys(outlooks, config.options, faults)
    if faults and is_strict:
        raise ConfigError.listing(faults)
    plan.notes += map(str, faults)  # a run that is under way goes on with what is left
    return plan, outlooks


def _survey(plan: Plan, sources: Sources) -> list[Outlook]:
    """An outlook per job. Adds what it notices about the tensors to the plan's notes."""
    outlooks = []
    complex_layers: dict[str, None] = {}
    for job in plan.jobs:
        found = {key: _expected(read, sources) for key, read in job.reads.items() if key != BLAME}
        copied: dict[Layer, Tensor] = {}
        bytes_read = 0
        for key, tensors in found.items():
            bytes_read += sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
            complex_layers |= {layer.name: None for layer, tensor in tensors.items() if tensor.is_complex()}
            if job.reads[key].probe.source_info.copies_weights:
                copied |= tensors
        bytes_copied = sum(tensor.numel() * max(4, tensor.element_size()) for tensor in copied.values())
        own = found[job.own_key]
        outlooks.append(Outlook(job, [layer.name for layer in own], _keys(job, own), bytes_read, bytes_copied))
    if complex_layers:
        plan.notes.append(f"Stats of complex tensors describe their magnitudes: {abridge(list(complex_layers), 5)}")
    return outlooks


def _expected(read: Read, sources: Sources) -> dict[Layer, Tensor]:
    layers = list(dict.fromkeys(layer for group in read.admitted() for layer in group))
    tensors = sources[read.probe.source].expected(layers, read.probe)
    return {layer: tensor for layer, tensor in zip(layers, tensors, strict=True) if tensor is not None}


def _keys(job: Job, layers: Collection[Layer]) -> list[str]:
    members = zip(job.groups, job.own_read.groups, strict=True)
    groups = [name for name, group in members if any(layer in layers for layer in group)]
    stats = () if "ring" in job.spec.to else job.spec.stat_keys
    keys = [f"{job.label}/{stat}/{group}" for stat in stats for group in groups]
    return [*keys, f"{job.label}/fired/total"] if job.spec.rule else keys


def _check_keys(outlooks: Sequence[Outlook], options: Options, faults: list[Fault]) -> None:
    counts: dict[str, int] = {}
    # Only `describe` plans all stages together, and it counts the keys of a fit.
    fitting = any(outlook.job.hook.stage == "train" for outlook in outlooks)
    for outlook in outlooks:
        if "charts" in outlook.job.spec.to and not (fitting and outlook.job.hook.stage in ("test", "predict")):
            counts[outlook.job.spec.name] = counts.get(outlook.job.spec.name, 0) + len(outlook.keys)
    if (total := sum(counts.values())) > options.max_keys:
        largest = [f"{name} ({count:,})" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
        problem = (
            f"the monitors would log {total:,} keys: {abridge(largest, 3)}. "
            "Narrow their layers, choose a coarser group_by, send them `to: file`, or raise the limit."
        )
        faults.append(Fault("callbacks.monitorkit.max_keys", options.max_keys, problem))
