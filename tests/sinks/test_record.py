import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import monitorkit
from monitorkit import MonitorOrchestrator
from tests.support.training import ListLogger, Spy, Task, batches, fit, loader, make_trainer, series, warnings_in

MONITORS = {"m": {"source": "param", "stats": ["count", "l2"], "every": 1}}


def test_pandas_takes_the_rows_as_they_are(tmp_path):
    fit(MONITORS, data=batches(2))
    table = pd.DataFrame(monitorkit.load(tmp_path))
    assert list(table.columns) == ["step", "monitor", "stat", "group", "value"]
    assert table.query("stat == 'count'").values.tolist() == [[step, "m", "count", "total", 225] for step in (0, 1)]


def test_non_finite_values_are_kept():
    task = Task()
    task.register_buffer("bad", torch.tensor([math.inf, 1.0]))
    record = fit({"m": {"source": "buffer", "stats": ["max", "std"]}}, task, batches(1))
    assert record["m/max/total"][0] == math.inf
    assert math.isnan(record["m/std/total"][0])


def test_launches_never_mix_and_the_latest_is_read(tmp_path):
    fit(MONITORS, data=batches(3))
    fit(MONITORS, data=batches(2))
    first, _ = sorted((tmp_path / "monitorkit").iterdir())
    assert list(series(first)["m/l2/total"]) == [0, 1, 2]
    assert list(series(tmp_path / "monitorkit")["m/l2/total"]) == [0, 1]


def test_a_test_after_a_fit_joins_its_record(tmp_path):
    orchestrator = MonitorOrchestrator(MONITORS | {"t": MONITORS["m"] | {"hook": "on_test_end"}})
    trainer, task = make_trainer(orchestrator), Task()
    trainer.fit(task, loader(batches(1)))
    trainer.test(task, loader(batches(1)), verbose=False)
    assert {row["monitor"] for row in monitorkit.load(tmp_path)} == {"m", "t"}


KILLED = f"""
import os, signal
from tests.support.training import Spy, fit
fit({MONITORS}, callbacks=[Spy("on_train_batch_start", lambda t: t.global_step == 3 and os.kill(os.getpid(), 9))])
"""


def test_a_killed_run_opens_wherever_its_last_line_was_cut(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([sys.executable, "-c", KILLED], env=environment).returncode == -signal.SIGKILL
    assert list(series(tmp_path)["m/l2/total"]) == [0, 1, 2]
    (record,) = tmp_path.glob("monitorkit/*/record.jsonl")
    whole, rows = record.read_bytes(), monitorkit.load(tmp_path)
    for size in range(len(whole)):
        record.write_bytes(whole[:size])
        readable = monitorkit.load(tmp_path)
        assert readable == rows[: len(readable)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_costs_one_warning_and_the_record_goes_on_afterwards(caplog):
    orchestrator, logger = MonitorOrchestrator(MONITORS), ListLogger()

    def fill_the_disk_for_two_steps(task):
        record, aside = orchestrator.run_dir / "record.jsonl", orchestrator.run_dir / "aside"
        if task.global_step == 0:
            record.rename(aside)
            record.symlink_to("/dev/full")
        elif task.global_step == 2:
            aside.write_text(aside.read_text() + '{"type":"lay')
            aside.replace(record)

    disk = Spy("on_train_batch_start", fill_the_disk_for_two_steps)
    assert list(fit(orchestrator, data=batches(4), callbacks=[disk], logger=logger)["m/l2/total"]) == [2, 3]
    assert logger.steps_of("m/l2/total") == [0, 1, 2, 3]
    (warning,) = warnings_in(caplog)
    assert "No space left" in warning


def test_a_missing_foreign_or_newer_record_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="no monitorkit record"):
        monitorkit.load(tmp_path)
    for header, problem in [([], "not a monitorkit"), ({"format": "monitorkit-record", "version": 99}, "Upgrade")]:
        (tmp_path / "record.jsonl").write_text(json.dumps(header))
        with pytest.raises(ValueError, match=problem):
            monitorkit.load(tmp_path)
