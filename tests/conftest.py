import copy
import gc
import os

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_SILENT"] = "true"
# The suite runs one worker per core; the processes that tests start inherit this too.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from monitorkit.config.presets import compose_presets
from monitorkit.loops import arguments
from tests.support import simulated

collect_ignore = ["ecosystem"]  # it has libraries of its own, and runs when it is named


_QUICK = (
    "engine",
    "findings",
    "plan",
    "reducers",
    "rules",
    "sinks",
    "sources",
    "stats",
    "config/test_faults",
    "test_structure",
)


def pytest_collection_modifyitems(items):
    for item in items:
        path = item.nodeid.removeprefix("tests/")
        if path.startswith(_QUICK) and "test_compiled" not in path:
            item.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _small_heap():
    """Each collection, and each search for optimizers, would otherwise walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


_COMPOSED = {}


@pytest.fixture(autouse=True)
def _composing_once(request, monkeypatch):
    """Hydra takes up to a second over a preset, which is most of a small test. The config's tests always wait."""

    def composed(*args):
        if (key := repr(args)) not in _COMPOSED:
            _COMPOSED[key] = compose_presets(*args)
        return copy.deepcopy(_COMPOSED[key])

    if "config" not in request.path.parts[-2:]:
        monkeypatch.setattr(arguments, "compose_presets", composed)


@pytest.fixture
def device():
    """The simulated accelerator, with float64 and streams as a GPU has."""
    with simulated.simulation() as simulation:
        yield simulation
