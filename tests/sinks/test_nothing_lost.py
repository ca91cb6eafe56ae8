"""Consoles, folders and names that are not as expected."""

import io
import os
import shutil
import sys
from collections import OrderedDict

import pytest
import rich
from lightning.pytorch.loggers import WandbLogger
from safetensors import safe_open
from torch import nn

from monitorkit import ConfigError, MonitorOrchestrator
from tests.support.training import Spy, Task, batches, fit, warnings_in
from tests.support.wandb_file import read_run

NORM = {"source": "grad", "stats": "l2", "every": 1}


@pytest.fixture
def printing_to(monkeypatch):
    def redirect(file):
        monkeypatch.setattr(rich, "_console", None)
        monkeypatch.setattr(sys, "stdout", file)

    return redirect


def test_a_console_that_is_not_utf8_gets_the_table(printing_to):
    printing_to(console := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    fit({"h\u03b2": {"source": "grad", "stats": "histogram", "to": "table"}}, data=batches(1))
    text = console.buffer.getvalue().decode("cp1252")
    assert "h\\u03b2 at step 0" in text
    assert "net.head.weight" in text


def test_a_closed_pipe_does_not_end_training(printing_to):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        printing_to(pipe)
        record = fit({"m": NORM | {"when": {"above": 0}}}, data=batches(3))
    assert list(record["m/l2/total"]) == [0, 1, 2]


def test_the_steps_after_the_folder_was_deleted_can_be_read(caplog):
    cleaner = Spy("on_train_batch_start", lambda task: task.global_step == 2 and shutil.rmtree("monitorkit"))
    assert list(fit({"m": NORM}, data=batches(4), callbacks=[cleaner])["m/l2/total"]) == [2, 3]
    assert "has been deleted" in warnings_in(caplog)[0]


def test_labels_that_would_share_a_file_each_get_one():
    labels = ["a b", "a=b", "A_b", "x" * 300]
    orchestrator = MonitorOrchestrator({x: {"source": "output", "stats": "max", "channel_dim": -1} for x in labels})
    fit(orchestrator, data=batches(1))
    files = list(orchestrator.run_dir.glob("channels/*"))
    assert {safe_open(file, "pt").metadata()["label"] for file in files} == set(labels)
    assert len({file.name.lower() for file in files}) == len(labels)


def test_a_url_is_refused_as_the_folder(tmp_path):
    with pytest.raises(ConfigError, match="not a URL"):
        fit(MonitorOrchestrator({"m": NORM}, dir="s3://bucket/runs"))
    assert not (tmp_path / "s3:").exists()


def test_wandb_keeps_odd_names_its_axis_and_its_limits(tmp_path):
    logger, long = WandbLogger(save_dir=tmp_path), "long" * 30
    monitors = {
        "m": NORM | {"group_by": ["total", "module"], "every": 7},
        "t": {"source": "param", "stats": "l2", "to": "table", "every": 1},
        long: NORM | {"when": {"above": 0}, "then": "alert"},
    }
    task = Task(lambda: nn.Sequential(OrderedDict({"a*b": nn.Linear(4, 3), "c": nn.Linear(3, 1)})))
    fit(monitors, task, batches(40), logger=logger)
    logger.experiment.finish()
    run = read_run(tmp_path)
    assert len(run.series("m/l2/total")) == len(run.series("m/l2/net.a*b")) == 6
    steps = [row["trainer/global_step"] for row in run.history]
    assert steps == sorted(steps)
    assert [step for step, _ in run.series("t/table")] == [*range(16), 31, 39]
    assert [len(alert.title) for alert in run.alerts] == [63]
