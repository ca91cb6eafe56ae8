"""The monitors that the running Hydra job asks for, and whether anything has taken them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue

from monitorkit.errors import abridge
from monitorkit.messages import log

_EDITS = (
    "What the app changes in its config is seen only if it gives its Trainer instantiate(cfg.callbacks.monitorkit)."
)


@dataclass
class Job:
    """A job whose config has monitors.

    Attributes:
        hydra: Its `HydraConfig`, which tells it from the other jobs of a sweep.
        node: The orchestrator's `_target_` and arguments.
        is_claimed: The app has set these monitors up by itself, so a Trainer gets no second set.
        is_settled: Something has run them or been given them, or the user has been told that they do not run.
        has_stood_in: A Trainer got them through Lightning's entry point.
        has_run_in_apps_own: An orchestrator that the app made has run them.
        folders: Where the app's own set-ups of them would write.
    """

    hydra: Any
    node: DictConfig
    is_claimed: bool = False
    is_settled: bool = False
    has_stood_in: bool = False
    has_run_in_apps_own: bool = False
    folders: list[Path] = field(default_factory=list)

    @property
    def has_launch(self) -> bool:
        """A spawned rank tells this process nothing, but its launch can be seen."""
        return any(folder.is_dir() for folder in self.folders)

    @property
    def monitor_names(self) -> list[str]:
        return [name for name, fields in self.node.monitors.items() if fields is not None]

    def claim(self, monitors: object) -> bool:
        """Notes that the app sets these up, and tells whether they are the job's.

        The app has a copy of the config, which it may have edited, so any node with some of the job's monitors is.
        """
        if not isinstance(monitors, DictConfig):
            is_jobs = isinstance(monitors, Mapping) and monitors == self.node.monitors
        else:
            left_out = sorted(set(self.monitor_names) - set(monitors))
            is_jobs = len(left_out) < len(self.monitor_names) or not monitors
            if is_jobs and left_out:
                log.warning("The app has left out some monitors of this Hydra job: %s", abridge(left_out, 6))
        self.is_claimed |= is_jobs
        return is_jobs

    def stand_ins(self) -> list[Any]:
        """An orchestrator for a Trainer that the app may not have given one."""
        self.is_settled, was_claimed = True, self.is_claimed
        try:
            orchestrator = instantiate(self.node)
        except (MissingMandatoryValue, InterpolationResolutionError) as error:
            log.warning("This Hydra job's monitors do not run (%s). %s", str(error).splitlines()[0], _EDITS)
            return []
        orchestrator.is_stand_in, self.is_claimed, self.has_stood_in = True, was_claimed, True
        return [orchestrator]


_latest: Job | None = None


def current() -> Job | None:
    global _latest
    if not HydraConfig.initialized():
        return None
    hydra = HydraConfig.get()
    if _latest is None or _latest.hydra is not hydra:
        node = _orchestrator_node(hydra)
        _latest = None if node is None else Job(hydra, node)
    return _latest


def _top_level(key: str, node: Any) -> Any:
    """A value of the config that the node belongs to. From Hydra's own node, that is the job's config."""
    return OmegaConf.create({"value": f"${{oc.select:{key},null}}"}, parent=node).value


def _orchestrator_node(node: Any) -> DictConfig | None:
    """`None` unless a monitor is on. Beside an app's list of `callbacks`, the node is at `monitorkit.callback`."""
    settings = _top_level("monitorkit", node)
    if not isinstance(settings, DictConfig):
        return None
    monitors, callbacks = _top_level("monitors", node), _top_level("callbacks", node)
    if not isinstance(monitors, DictConfig) or all(fields is None for fields in monitors.values()):
        return None
    if "callback" in settings:
        return settings.callback
    return callbacks.monitorkit if isinstance(callbacks, DictConfig) and "monitorkit" in callbacks else None


class WarnIfUnused(Callback):
    """The Hydra callback that comes with any monitor, so that a job which never runs them is told."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if (job := current()) is None or job_return.status != JobStatus.COMPLETED:
            return
        if not (job.is_settled or job.has_run_in_apps_own or job.has_launch):
            log.warning(
                "monitorkit monitored nothing, since no Lightning Trainer of this job ran its monitors. In a loop of "
                "your own, use monitorkit.attach(model, optimizer, cfg.monitors)."
            )
        elif job.has_stood_in and not job.is_claimed and _orchestrator_node(job_return.cfg) != job.node:
            log.warning("This job's monitors ran as Hydra composed them. %s", _EDITS)
