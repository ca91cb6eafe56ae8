import os

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_SILENT"] = "true"
# The suite runs one worker per core; the processes that tests start inherit this too.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from tests.support import simulated


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def device():
    """The simulated accelerator, with float64 and streams as a GPU has."""
    with simulated.simulation() as simulation:
        yield simulation
