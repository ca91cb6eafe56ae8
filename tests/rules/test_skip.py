"""A skip is a skip."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from monitorkit import ConfigError, MonitorError, MonitorOrchestrator
from tests.support.faults import Scripted, assert_identical, everything, fired_at, firings, script, shipped
from tests.support.training import Net, Spy, Task, TwoOptimizers, batches, fit, warnings_in, with_scaler

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=0.1),
    "fused sgd": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=0.1, fused=True),
}
BIG_INPUT = {"source": "input", "stats": "absmax", "layers": r"net\.0$", "when": {"above": 20}, "then": "skip_step"}


def normed():
    return nn.Sequential(nn.BatchNorm1d(4), Net())


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("poison", [math.nan, 100.0])
def test_a_guarded_run_equals_one_that_never_saw_the_bad_window(poison, optimizer, scaler, accumulate, bad_step):
    clean = batches(3 * accumulate)
    bad = batches(accumulate, seed=5)
    bad[0][0, 0] = poison
    at = bad_step * accumulate

    def run(monitors, data):
        task = Task(normed, OPTIMIZERS[optimizer])
        # A backoff of almost 1 rounds to no change, so that a NaN leaves the two runs at one scale.
        plugins = with_scaler(init_scale=8.0, backoff_factor=1 - 1e-12) if scaler else None
        fit(monitors, task, data, accumulate_grad_batches=accumulate, plugins=plugins)
        return everything(task)

    guard = shipped("skip_nonfinite") if math.isnan(poison) else {"guard": BIG_INPUT}
    assert_identical(run(guard, [*clean[:at], *bad, *clean[at:]]), run({}, clean))


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_moves_as_it_would_unguarded_and_its_skips_are_counted_apart(fused):
    sizes = [1, 50, 1, *[math.inf] * 12, 1, 50, 1, 1]

    def run(monitors):
        scales = Spy("on_train_batch_start", lambda task: task.trainer.precision_plugin.scaler.get_scale())
        task = Scripted(partial(torch.optim.Adam, fused=fused))
        return fit(
            monitors, task, script(*sizes), callbacks=[scales], plugins=with_scaler(growth_interval=2)
        ), scales.seen

    monitors = {
        "guard": {"source": "grad", "stats": "l2", "when": {"above": 10}, "then": "skip_step"},
        "amp": {"source": "run", "stats": ["loss_scale", "skipped_steps"], "every": 3},
        "after": {"source": "grad", "stats": "l2", "every": 1, "hook": "on_train_batch_end"},
    }
    record, scales = run(monitors)
    assert scales == run({})[1]
    assert record["amp/loss_scale/total"] == {step: scales[step] for step in (0, 2, 5, 8, 11, 14, 17)}
    assert list(record["amp/skipped_steps/total"].values()) == [0, 0, 3, 6, 9, 12, 12]
    assert record["guard/fired/total"][18] == 2
    assert record["after/l2/total"][1] == record["after/l2/total"][16] == 50


@pytest.mark.parametrize("fused", [False, True])
def test_each_of_several_optimizers_is_skipped_on_its_own(fused):
    task = TwoOptimizers(optimizer=partial(torch.optim.Adam, fused=fused))
    task.net.head.bias.register_hook(lambda grad: grad * math.nan if task.trainer.fit_loop.batch_idx == 1 else grad)
    states, orchestrator = Spy("on_train_batch_end", everything), shipped("skip_nonfinite")
    fit(orchestrator, task, batches(3), callbacks=[states])
    (weights, (_, state)), (weights_after, (_, state_after)), _ = states.seen
    assert_identical([weights["net.head.weight"], state], [weights_after["net.head.weight"], state_after])
    assert not torch.equal(weights["net.stem.weight"], weights_after["net.stem.weight"])
    assert [(x["monitor"], x["step"], x["layer"]) for x in firings(orchestrator)] == [
        ("skip_nonfinite.opt1", 1, "net.head.bias")
    ]


def test_every_step_of_a_batch_is_guarded():
    class Twice(Scripted):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for gradient in (batch, batch * math.nan, batch):
                self.optimizers().zero_grad()
                self.manual_backward(self.loss(gradient))
                self.optimizers().step()

    task = Twice()
    fit(shipped("skip_nonfinite"), task, script(1, 2))
    assert task.net["w"].tolist() == [0, -6]


def test_the_scheduler_and_global_step_advance_and_the_optimizer_is_handed_back():
    class Scheduled(Scripted):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            self.own_step = optimizer.step
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    task = Scheduled()
    fit(shipped("skip_nonfinite"), task, script(1, math.nan, 1))
    assert (task.global_step, task.net["w"][1].item()) == (3, -1.25)
    assert task.trainer.optimizers[0].step is task.own_step


@pytest.mark.parametrize("scaler", [False, True])
def test_endless_nans_end_the_run(scaler):
    task = Scripted()
    with pytest.raises(MonitorError, match="10 skipped steps in a row"):
        fit(shipped("skip_nonfinite"), task, script(1, *[math.nan] * 99), plugins=with_scaler() if scaler else None)
    assert task.global_step == (51 if scaler else 11)
    assert task.net["w"].tolist() == [0, -1]


def test_warn_shows_what_would_have_happened(caplog):
    task, orchestrator = Scripted(), shipped("skip_spikes", then="warn", when__after=0)
    fit(orchestrator, task, script(*[1] * 10, 8))
    assert task.net["w"][1] == -18
    assert fired_at(orchestrator) == [10]
    assert warnings_in(caplog) == [
        "skip_spikes: At step 10 the largest gradient was 8 times its recent average, above the limit of 5, "
        "most of all in net.w."
    ]


def test_a_guard_that_fails_raises_whatever_on_error_says():
    with pytest.raises(MonitorError, match="no tensor at `mask: missing`"):
        fit({"guard": BIG_INPUT | {"mask": "missing"}}, Task(normed), on_error="warn")


def test_lbfgs_is_refused():
    with pytest.raises(ConfigError, match="LBFGS moves the weights"):
        fit(MonitorOrchestrator.from_preset("guarded"), Task(optimizer=torch.optim.LBFGS))
