"""Lightning's entry point for callbacks. Every Trainer in the environment loads this, so it imports next to nothing."""

import sys
from typing import Any


class _Program:
    """The configs of the last Hydra jobs that set monitorkit up by themselves, and that a Trainer was given it in."""

    own: Any = None
    served: Any = None
    has_own_outside_jobs = False


def _running_job() -> Any:
    """Its config. Hydra keeps only its own part of that, and a callback in a group that is swept is never called."""
    frame: Any = sys._getframe()
    run_job = getattr(sys.modules.get("hydra.core.utils"), "run_job", None)
    while run_job is not None and frame is not None:
        if frame.f_code is run_job.__code__:
            return frame.f_locals.get("task_cfg")
        frame = frame.f_back
    return None


def node_in(config: Any) -> Any:
    """The callback's node, if monitors were asked for. Beside an app's list of `callbacks`, it has been moved aside."""
    if not hasattr(config, "keys") or "monitorkit" not in config or "monitors" not in config:
        return None
    for holder, key in ((config.monitorkit, "callback"), (config.get("callbacks"), "monitorkit")):
        if hasattr(holder, "keys") and key in holder and holder[key] is not None:
            return holder[key] if any(monitor is not None for monitor in (config.monitors or {}).values()) else None
    return None


def asked_for() -> Any:
    return node_in(_running_job())


def note_own_monitors() -> None:
    """A job that sets monitorkit up by itself gets no second set."""
    _Program.own = _running_job()
    _Program.has_own_outside_jobs |= _Program.own is None


def end_job() -> bool:
    """Whether anything took the job's monitors."""
    is_taken = _Program.own is not None or _Program.served is not None or _Program.has_own_outside_jobs
    _Program.own = _Program.served = None
    return is_taken


def callbacks() -> list[Any]:
    job = _running_job()
    if (node := node_in(job)) is None or _Program.own is job or _Program.has_own_outside_jobs:
        return []
    from hydra.utils import instantiate

    orchestrator = instantiate(node)
    orchestrator.is_stand_in, _Program.served, _Program.own = True, job, None
    return [orchestrator]
