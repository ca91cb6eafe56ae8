"""Runs that are cut short, resumed when they have finished, or saved twice."""

import os
import signal

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import monitorkit
from monitorkit import MonitorOrchestrator
from tests.support.training import Spy, Task, batches, fit, loader, make_trainer, series

NORM = {"source": "grad", "stats": "l2", "every": 1}


@pytest.mark.skipif(not hasattr(ModelCheckpoint, "_should_save_on_exception"), reason="needs Lightning 2.5.3")
def test_a_run_that_is_resumed_after_sigterm_logs_what_an_uninterrupted_one_does(tmp_path):
    class ByIndex(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batches(9)[batch_idx])

    monitors = {over: {"source": "output", "stats": ["count", "absmax"], "over": over} for over in ("epoch", "run")}
    expected = fit(MonitorOrchestrator(monitors, dir="whole"), ByIndex(), batches(9))
    killer = Spy("on_train_batch_start", lambda task: task.global_step == 4 and os.kill(os.getpid(), signal.SIGTERM))
    saver = ModelCheckpoint(tmp_path / "saved", save_on_exception=True)
    with pytest.raises(SystemExit):
        fit(monitors, ByIndex(), batches(9), callbacks=[killer, saver], enable_checkpointing=True)
    assert list(series(tmp_path)["run/count/total"]) == [4]
    with pytest.warns(UserWarning, match="resuming from a checkpoint"):
        assert fit(monitors, ByIndex(), batches(9), ckpt_path=next(tmp_path.glob("saved/*"))) == expected


def test_resuming_a_finished_run_loses_nothing(tmp_path):
    trainer = make_trainer(MonitorOrchestrator({"m": NORM}))
    trainer.fit(Task(), loader(batches(3)))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    before = monitorkit.load(tmp_path)
    fit({"m": NORM}, data=batches(3), ckpt_path=tmp_path / "last.ckpt")
    assert len(before) == 3
    assert monitorkit.load(tmp_path) == before


def test_a_checkpoint_that_is_saved_twice_gives_its_row_once(tmp_path):
    monitor = {"source": "param", "stats": "l2", "hook": "on_save_checkpoint"}
    saver = ModelCheckpoint(tmp_path, save_last=True)
    assert list(fit({"m": monitor}, data=batches(3), callbacks=[saver], enable_checkpointing=True)["m/l2/total"]) == [2]
