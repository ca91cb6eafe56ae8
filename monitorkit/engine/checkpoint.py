"""The monitors' part of a checkpoint: plain containers and CPU tensors, so that `weights_only` loads it."""

from collections.abc import Mapping, Sequence
from typing import Any

from monitorkit.devices import CPU, map_tensors
from monitorkit.engine.formulas import Results
from monitorkit.engine.monitor import Monitor
from monitorkit.errors import MonitorError, abridge
from monitorkit.formats import CHECKPOINT_VERSION
from monitorkit.messages import log
from monitorkit.plan.job import Job

_SUBJECT = ("source", "transform", "mask", "channel_dim", "layers", "exclude", "types", "trainable")


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version", 0) > CHECKPOINT_VERSION:
        raise MonitorError(
            f"The checkpoint has monitorkit state of version {state['version']}, and this monitorkit reads up to "
            f"{CHECKPOINT_VERSION}. Upgrade monitorkit."
        )


def _name(job: Job) -> str:
    # A monitor's own functions run as a job apart, under the same label.
    functions = " (functions)" * (job.own_read.probe.kind == "function")
    return f"{job.label}{functions} at {job.hook.name}"


def _subject(job: Job) -> dict[str, object]:
    """What a job's numbers are about. State is only valid for the same subject."""
    spec = job.spec.resolved()
    return {field: spec[field] for field in _SUBJECT} | {
        "select": job.own_read.probe.select,
        "groups": list(job.groups),
        **{field: spec[field] for field in ("slice_dim", "top_k") if spec[field] is not None},
    }


def save(monitors: Sequence[Monitor], all_ranks: Mapping[Monitor, Results]) -> dict[str, Any]:
    states = {}
    for monitor in monitors:
        if state := monitor.state_dict(all_ranks.get(monitor)):
            states[_name(monitor.job)] = {"subject": _subject(monitor.job), **state}
    # Copies, since a view would save the whole of what it was cut from.
    return map_tensors(lambda tensor: tensor.to(CPU, copy=True), states)


def load(monitors: Sequence[Monitor], states: Mapping[str, Any], rank: int) -> None:
    """Monitors that are new, or that now watch something else, start afresh."""
    changed, cut_short = [], []
    for monitor in monitors:
        if state := states.get(_name(monitor.job)):
            if state["subject"] == _subject(monitor.job):
                monitor.load_state_dict(state, is_first_rank=rank == 0)
                cut_short += [monitor.job.label] * ("is_cut_short" in state)
            else:
                changed.append(monitor.job.label)
    if changed:
        log.warning(
            "These monitors watch something else than in the checkpoint, and start afresh: %s", abridge(changed, 8)
        )
    if cut_short:
        log.warning(
            "The ranks could not pool their open periods as the run was interrupted, so the next report of these "
            "monitors covers only the steps from here on: %s",
            abridge(cut_short, 8),
        )
