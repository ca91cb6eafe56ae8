"""`recipes/train.py` from end to end on the accelerator route."""

import pytest
import torch

from monitorkit.cli import main
from tests.recipes.test_train import TINY, TRAIN
from tests.support import simulated
from tests.support.processes import REPO, run_python, run_recipe
from tests.support.wandb_file import read_run

PRESETS = ["health", "guarded", "stability", "flight_recorder"]
TIMES = ("step_time/", "epoch_time/")
SIMULATED = f"""
import runpy
from tests.support import simulated
with simulated.simulation():
    runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""


@pytest.mark.skipif(not (simulated.IS_AVAILABLE or torch.cuda.is_available()), reason="needs an accelerator")
def test_each_preset_logs_what_it_logs_on_the_cpu_and_its_report_opens(tmp_path):
    sweep = ["--multirun", f"monitorkit={','.join(PRESETS)}", *TINY[:-1], "trainer.max_steps=20", "monitorkit.every=5"]
    sweep += ["trainer.val_check_interval=10", "trainer.limit_val_batches=1"]
    run_recipe(TRAIN, *sweep, "trainer.accelerator=cpu", "hydra.sweep.dir=cpu")
    if torch.cuda.is_available():
        run_recipe(TRAIN, *sweep, "trainer.accelerator=cuda", "hydra.sweep.dir=device")
    else:
        source = SIMULATED.replace(
            "import runpy", f"import runpy, sys; sys.path[:0] = {[str(REPO), str(TRAIN.parent)]}"
        )
        strategy = "+trainer.strategy={_target_:tests.support.simulated.strategy}"
        run_python("-c", source, *sweep, "trainer.accelerator=auto", strategy, "hydra.sweep.dir=device")

    for job, preset in enumerate(PRESETS):
        cpu, device = (read_run(tmp_path / folder / str(job)) for folder in ("cpu", "device"))
        keys = {metric.name for metric in cpu.metrics if metric.name.count("/") == 2}
        assert keys == {metric.name for metric in device.metrics if metric.name.count("/") == 2}
        assert keys or preset == "flight_recorder"  # which charts nothing
        for key in ["val/loss", *(key for key in keys if not key.startswith(TIMES))]:
            assert dict(device.series(key)) == pytest.approx(dict(cpu.series(key)), rel=1e-3, abs=1e-4), key
        main(["report", f"device/{job}", "-o", "report.html"])
        assert ("incident_on_grad" if preset == "flight_recorder" else min(keys).split("/")[0]) in (
            tmp_path / "report.html"
        ).read_text()
