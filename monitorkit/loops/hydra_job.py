"""The monitors that the running Hydra job asks for, and whether anything has taken them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from monitorkit.messages import log


@dataclass
class Job:
    """A job whose config has monitors.

    Attributes:
        hydra: Its `HydraConfig`, which tells it from the other jobs of a sweep.
        node: The orchestrator's `_target_` and arguments.
        is_claimed: The app has set these monitors up by itself, so a Trainer gets no second set.
        is_settled: A Trainer was given them, or the user has been told that they do not run.
    """

    hydra: Any
    node: DictConfig
    is_claimed: bool = False
    is_settled: bool = False

    @property
    def monitor_names(self) -> list[str]:
        return [name for name, fields in self.node.monitors.items() if fields is not None]

    def asks_for(self, monitors: object) -> bool:
        """Whether these are the job's monitors. The app has a copy of the config, which it may have edited."""
        if isinstance(monitors, DictConfig) and monitors == _top_level("monitors", monitors):
            return True
        return isinstance(monitors, Mapping) and monitors == self.node.monitors

    def stand_in(self) -> Any:
        """An orchestrator for a Trainer that the app may not have given one."""
        orchestrator = instantiate(self.node)
        orchestrator.is_stand_in = True
        self.is_claimed, self.is_settled = False, True
        return orchestrator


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


def _orchestrator_node(hydra: Any) -> DictConfig | None:
    """`None` unless a monitor is on. Beside an app's list of `callbacks`, the node is at `monitorkit.callback`."""
    settings = _top_level("monitorkit", hydra)
    if not isinstance(settings, DictConfig):
        return None
    monitors, callbacks = _top_level("monitors", hydra), _top_level("callbacks", hydra)
    if not isinstance(monitors, DictConfig) or all(fields is None for fields in monitors.values()):
        return None
    if "callback" in settings:
        return settings.callback
    return callbacks.monitorkit if isinstance(callbacks, DictConfig) and "monitorkit" in callbacks else None


class WarnIfUnused(Callback):
    """The Hydra callback that comes with any monitor, so that a job which never runs them is told."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        job = current()
        if job is not None and not (job.is_claimed or job.is_settled) and job_return.status == JobStatus.COMPLETED:
            log.warning(
                "monitorkit monitored nothing, since this job made no Lightning Trainer. In a loop of your own, use "
                "monitorkit.attach(model, optimizer, cfg.monitors)."
            )
