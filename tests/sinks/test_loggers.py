import pandas as pd
import pytest
import wandb
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, WandbLogger

from tests.support.training import ListLogger, batches, fit, warnings_in
from tests.support.wandb_file import read_run

MONITORS = {"m": {"source": "grad", "stats": "l2", "every": 2}}


def test_every_logger_gets_the_recorded_values(tmp_path):
    first, second = ListLogger(), CSVLogger(tmp_path)
    recorded = fit(MONITORS, data=batches(4), logger=[first, second])["m/l2/total"]
    assert first.rows == [(step, {"m/l2/total": value}) for step, value in recorded.items()]
    table = pd.read_csv(f"{second.log_dir}/metrics.csv")
    assert dict(zip(table["step"], table["m/l2/total"], strict=True)) == pytest.approx(recorded)


def test_a_monitor_sent_to_a_file_stays_off_the_charts():
    logger = ListLogger()
    assert fit({"m": MONITORS["m"] | {"to": "file"}}, logger=logger)
    assert not logger.rows


def test_a_logger_that_raises_costs_one_warning(caplog):
    class Broken(ListLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("down")

    sound = ListLogger()
    fit(MONITORS, data=batches(4), logger=[Broken(), sound], on_error="warn")
    assert sound.steps_of("m/l2/total") == [0, 1, 3]
    assert warnings_in(caplog) == ["Broken failed: ConnectionError: down. Training goes on."]


def test_early_stopping_can_watch_a_key():
    stopper = EarlyStopping("m/l2/total", divergence_threshold=0.0, check_on_train_epoch_end=True)
    record = fit(MONITORS, data=batches(2), callbacks=[stopper], max_epochs=5)
    assert list(record["m/l2/total"]) == [0, 1]


@pytest.mark.filterwarnings("ignore:There is a wandb run already")
def test_wandb_has_the_axis_and_config_when_the_user_started_the_run(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        for _ in range(7):
            run.log({"warm_up": 1})
        recorded = fit(MONITORS, data=batches(4), logger=WandbLogger(prefix="job"))["m/l2/total"]
    run = read_run(tmp_path)
    key = "job-m/l2/total"
    assert {row["trainer/global_step"]: row[key] for row in run.history if key in row} == recorded
    assert [metric.step_metric for metric in run.metrics if metric.name == key] == ["trainer/global_step"]
    assert run.config["monitors"]["m"]["hook"] == "on_before_optimizer_step"
