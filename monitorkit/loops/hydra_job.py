"""The Hydra callback that comes with any monitor, and lets a Trainer that was never given one find it."""

from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from monitorkit.loops import entry_point
from monitorkit.messages import log


class OfferMonitors(Callback):
    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        # In an app whose own `callbacks` is a list, the search path's plugin has moved ours aside.
        is_moved = OmegaConf.select(config, "monitorkit.callback") is not None
        node = OmegaConf.select(config, "monitorkit.callback" if is_moved else "callbacks.monitorkit")
        is_asked_for = any(monitor is not None for monitor in (config.get("monitors") or {}).values())
        entry_point.start_job(node if is_asked_for else None)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if entry_point.end_job() and job_return.status == JobStatus.COMPLETED:
            log.warning(
                "monitorkit monitored nothing, since this job made no Lightning Trainer. In a loop of your own, use "
                "monitorkit.attach(model, optimizer, cfg.monitors)."
            )
