"""The Hydra callback that comes with any monitor, so that a job which never runs them is told."""

from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from monitorkit.loops import entry_point
from monitorkit.messages import log


class WarnIfUnused(Callback):
    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        is_taken = entry_point.end_job()
        if not is_taken and job_return.status == JobStatus.COMPLETED and entry_point.node_in(config) is not None:
            log.warning(
                "monitorkit monitored nothing, since this job made no Lightning Trainer. In a loop of your own, use "
                "monitorkit.attach(model, optimizer, cfg.monitors)."
            )
