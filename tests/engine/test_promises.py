"""Observing changes nothing, costs nothing when idle, and never waits."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from monitorkit import MonitorOrchestrator
from monitorkit.hooks import HOOKS
from monitorkit.kernels.backend import Summarizer
from monitorkit.stats.catalog import STATS
from tests.support.ops import OpLog
from tests.support.simulated import on_device
from tests.support.training import ListLogger, Net, Spy, Task, batches, fit, loader, make_trainer, with_scaler

EVERYTHING = {
    source: {"source": source, "stats": list(STATS), "group_by": ["total", "tensor"], "every": 1, "hook": hooks}
    for source, hooks in {
        "param": ["on_before_optimizer_step", "on_validation_batch_end"],
        "buffer": "on_train_batch_end",
        "grad": ["on_after_backward", "on_before_optimizer_step"],
    }.items()
} | {
    source: {"source": source, "stats": ["std", "p50_ema", "histogram"], "every": 1}
    for source in ("input", "output", "output_grad")
}


def noisy_task():
    return Task(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Net(80)))


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "scaler"])
def test_observing_changes_nothing(precision):
    def outcome(*callbacks):
        task = noisy_task()
        options = {"plugins": with_scaler()} if precision == "scaler" else {"precision": precision}
        trainer = make_trainer(*callbacks, accumulate_grad_batches=2, val_check_interval=3, **options)
        trainer.fit(task, loader(batches(6)), loader(batches(2)))
        return task.state_dict(), trainer.optimizers[0].state_dict()["state"], torch.get_rng_state()

    orchestrator = MonitorOrchestrator(EVERYTHING, on_error="raise", max_keys=10_000)
    torch.testing.assert_close(outcome(orchestrator), outcome(), rtol=0, atol=0)


def test_an_idle_step_runs_no_tensor_op():
    def ops_by_step(*callbacks):
        with OpLog() as log:
            marks = Spy("on_train_batch_end", lambda task: len(log.ops))
            make_trainer(*callbacks, marks, plugins=with_scaler()).fit(noisy_task(), loader(batches(6)))
        return torch.tensor(marks.seen).diff()

    monitors = {name: monitor | {"every": 5} for name, monitor in EVERYTHING.items()}
    extra = ops_by_step(MonitorOrchestrator(monitors, max_keys=10_000)) - ops_by_step()
    assert (extra > 0).tolist() == [False, False, False, True, False]


def test_a_tensor_is_summarised_once_however_many_monitors_watch_it(monkeypatch):
    seen = []
    summarize = Summarizer.__call__
    monkeypatch.setattr(Summarizer, "__call__", lambda self, x: seen.extend(x) or summarize(self, x))
    monitors = {stat: {"source": "grad", "stats": stat} for stat in ("l2", "mean", "max")}
    fit(monitors | {"some": {"source": "grad", "stats": "kurtosis", "layers": "fc"}}, data=batches(1))
    assert len(seen) == len({id(tensor) for tensor in seen}) == 12


def test_a_due_step_makes_one_transfer_and_the_next_step_collects_it(device):
    monitors = {name: monitor | {"every": 3, "stats": "l2"} for name, monitor in EVERYTHING.items()}
    marks = Spy("on_train_batch_end", lambda task: (device.counts["downloads"], len(device.in_flight)))
    record = fit(monitors, noisy_task(), batches(6), callbacks=[marks], **on_device())
    assert marks.seen == [(1, 1), (1, 0), (2, 1), (2, 0), (2, 0), (3, 1)]
    assert list(record["buffer/l2/total"]) == [0, 2, 5]


def test_pending_rows_are_delivered_on_an_exception(device):
    class Fails(Task):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 2:
                raise KeyError

    logger = ListLogger()
    monitor = {"source": "grad", "stats": "l2", "every": 1}
    with pytest.raises(KeyError):
        fit({"m": monitor, "pooled": monitor | {"over": "run"}}, Fails(), logger=logger, **on_device())
    assert logger.steps_of("m/l2/total") == [0, 1, 2]
    assert logger.steps_of("pooled/l2/total") == [2]


def test_the_hook_table_is_lightnings():
    assert set(HOOKS) == {name for name in vars(Callback) if name.startswith("on_")} | {"setup", "teardown"}
