import os

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_SILENT"] = "true"
# The suite runs one worker per core; the processes that tests start inherit this too.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from monitorkit.devices import Download
from monitorkit.runtime import outbox


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def transfers(monkeypatch):
    """Makes the CPU behave like an accelerator, and lists when each copy starts and is waited for."""
    events = []

    class Slow(Download):
        deferred = True

        def __init__(self, tensor):
            super().__init__(tensor)
            events.append("start")

        def wait(self):
            events.append("wait")
            return super().wait()

    monkeypatch.setattr(outbox, "Download", Slow)
    return events
