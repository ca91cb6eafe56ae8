"""Pruning, weight averaging and fine-tuning change the model and its optimizers under a running plan."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.faults import Scripted, fired_at, script, shipped
from tests.support.training import Spy, Task, batches, fit

COUNT = {"source": "grad", "stats": ["count", "count_avg"], "every": 1}


@pytest.mark.parametrize(
    "change", [lambda fc: prune.l1_unstructured(fc, "weight", 0.5), parametrizations.spectral_norm]
)
def test_a_parameter_that_moves_to_another_name_is_still_read(change):
    meddler = Spy("on_train_batch_end", lambda task: task.global_step == 1 and change(task.net.stem))
    assert fit({"m": COUNT}, data=batches(3), callbacks=[meddler])["m/count/total"] == {0: 225, 1: 225, 2: 225}


def test_new_layers_and_new_optimizers_are_followed_and_the_history_goes_on():
    class Grows(Task):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.net.head = nn.Sequential(self.net.head, nn.Linear(1, 1))
                self.trainer.strategy.setup_optimizers(self.trainer)

    record = fit({"m": COUNT}, Grows(), batches(2), max_epochs=2)
    assert record["m/count/total"] == {0: 225, 1: 225, 2: 227, 3: 227}
    assert record["m/count_avg/total"][2] == 225


def test_a_guard_follows_a_new_optimizer():
    class Restarts(Scripted):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    task = Restarts()
    fit(shipped("skip_nonfinite"), task, script(1, math.nan), max_epochs=2)
    assert task.net["w"].tolist() == [0, -2]


def test_a_scheduler_made_during_the_run_can_wrap_a_guarded_optimizer():
    task, orchestrator = Scripted(), shipped("skip_nonfinite")
    fit(orchestrator, task, script(1, math.nan), max_epochs=3, callbacks=[StochasticWeightAveraging(1.0, 2)])
    assert fired_at(orchestrator) == [1, 3, 5]
    assert torch.isfinite(task.net["w"]).all()
