import math

import pytest
import torch
from torchmetrics import MeanMetric

from tests.support.faults import Scripted, script
from tests.support.training import Task, TwoOptimizers, batches, fit, warnings_in, with_scaler


class Costs(Scripted):
    """Each batch is the loss of its step."""

    def loss(self, batch):
        return self.net["w"].sum() * 0 + batch[1]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_optimizer_step"])
def test_the_loss_is_the_windows_mean_and_the_rate_is_the_one_used(hook, scaler):
    monitor = {"source": "run", "stats": ["loss", "lr"], "every": 1, "hook": hook}
    monitors = {"m": monitor, "epoch": monitor | {"over": "epoch"}}
    plugins = with_scaler(growth_interval=1) if scaler else None
    record = fit(monitors, Costs(), script(1, 3, 5, 9, 6), accumulate_grad_batches=2, plugins=plugins)
    assert record["m/loss/total"] == {0: 2, 1: 7, 2: 6}
    assert record["m/lr/total"] == {0: 1, 1: 0.5, 2: 0.25}
    assert record["epoch/loss/total"] == {2: 5}


def test_a_fact_of_the_run_can_divide_any_stat():
    record = fit(
        {"m": {"source": "param", "stats": "count/run.lr", "group_by": "tensor", "every": 1}}, Costs(), script(1, 1)
    )
    assert record == {"m/count_over_run.lr/net.w": {0: 2, 1: 4}}


def test_a_gan_has_no_loss_but_what_it_logs_can_be_watched(caplog):
    class Gan(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            if batch_idx != 1:
                self.log_dict({"d_loss": math.nan if batch_idx == 3 else batch_idx * 2.0}, on_step=False, on_epoch=True)

    metric = {"source": "metric", "stats": "value", "select": "d_loss", "when": {}, "then": "stop"}
    task = Gan()
    record = fit({"loss": {"source": "run", "stats": "loss"}, "d": metric}, task, batches(9))
    assert record["d/value/total"] == pytest.approx({0: 0, 2: 4, 3: math.nan}, nan_ok=True)
    assert "with `source: metric`" in warnings_in(caplog)[0]
    assert "it has logged d_loss" in warnings_in(caplog)[1]
    assert "log" not in vars(task.trainer.fit_loop.epoch_loop._results)


def test_metric_objects_and_epoch_values():
    class Logs(Task):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean(float(batch_idx))
            self.log("mean", self.mean)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val", float(batch_idx))

    metric = {"source": "metric", "stats": "value", "every": 1}
    monitors = {"t": metric | {"select": "mean"}, "v": metric | {"select": "val", "hook": "on_validation_end"}}
    assert fit(monitors, Logs(), batches(3), val=batches(4)) == {
        "t/value/total": {0: 0, 1: 1, 2: 2},
        "v/value/total": {2: 1.5},
    }


def test_a_logged_metric_can_skip_the_step():
    class Logs(Scripted):
        def training_step(self, batch, batch_idx):
            self.log("size", batch[1])
            return self.loss(batch)

    task = Logs()
    guard = {"source": "metric", "stats": "value", "select": "size", "when": {"above": 5}, "then": "skip_step"}
    fit({"m": guard}, task, script(1, 9, 2))
    assert task.net["w"][1] == -3
