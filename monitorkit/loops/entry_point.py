"""Lightning's entry point for callbacks. Every Trainer in the environment loads this, so it imports next to nothing."""

import sys
from typing import Any


def callbacks() -> list[Any]:
    if "hydra" not in sys.modules:
        return []
    from monitorkit.loops import hydra_job

    job = hydra_job.current()
    return [] if job is None or job.is_claimed else job.stand_ins()
