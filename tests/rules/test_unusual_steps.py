"""A guard protects the step, however the module takes it, or says that it cannot."""

import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from monitorkit import MonitorError
from tests.support.faults import Scripted, assert_identical, everything, firings, script, shipped
from tests.support.training import Net, Task, batches, fit, loader, make_trainer, warnings_in


def normed():
    return nn.Sequential(nn.BatchNorm1d(4), Net())


def poisoned(data, at):
    return [x * math.nan if i == at else x for i, x in enumerate(data)]


class Manual(Task):
    automatic_optimization = False

    def __init__(self, step, **options):
        super().__init__(normed, **options)
        self.step = step

    def training_step(self, batch, batch_idx):
        self.step(self, batch, batch_idx)


def raw_step(task, batch, _):
    optimizer = task.optimizers(use_pl_optimizer=False)
    optimizer.zero_grad()
    task.manual_backward(task.loss(batch))
    optimizer.step()


def plain_backward(task, batch, _):
    task.optimizers().zero_grad()
    task.loss(batch).backward()
    task.optimizers().step()


def accumulating(task, batch, batch_idx):
    task.manual_backward(task.loss(batch))
    if batch_idx % 2:
        task.optimizers().step()
        task.optimizers().zero_grad()


class SAM(torch.optim.SGD):
    """Climbs to the worst point nearby, and steps from where it was with the gradient found there."""

    def climb(self):
        self.offsets = [(p, 0.05 * p.grad / (p.grad.norm() + 1e-12)) for p in self.param_groups[0]["params"]]
        for parameter, offset in self.offsets:
            parameter.data += offset
        self.zero_grad()

    def descend(self):
        for parameter, offset in self.offsets:
            parameter.data -= offset
        super().step()

    def step(self, closure):
        loss = closure()
        self.climb()
        closure()
        self.descend()
        return loss


class HalvedSAM(SAM):
    def first_step(self, zero_grad=True):
        self.climb()

    def second_step(self, zero_grad=True):
        self.descend()
        self.zero_grad()


def in_halves(task, batch, _):
    task.manual_backward(task.loss(batch))
    task.optimizers().first_step(zero_grad=True)
    task.manual_backward(task.loss(batch))
    task.optimizers().second_step(zero_grad=True)


WAYS = {
    "raw optimizer": (lambda: Manual(raw_step), 1),
    "plain backward": (lambda: Manual(plain_backward), 1),
    "accumulation by hand": (lambda: Manual(accumulating), 2),
    "closure twice": (lambda: Task(normed, partial(SAM, lr=0.01, momentum=0.9)), 1),
    "two halves": (lambda: Manual(in_halves, optimizer=partial(HalvedSAM, lr=0.01, momentum=0.9)), 1),
}


@pytest.mark.parametrize("bad_window", [0, 2])
@pytest.mark.parametrize("way", WAYS)
def test_a_guarded_run_equals_one_that_never_saw_the_bad_window(way, bad_window):
    make, window = WAYS[way]
    clean, at = batches(4 * window), bad_window * window
    guarded, plain, orchestrator = make(), make(), shipped("skip_nonfinite")
    fit(orchestrator, guarded, [*clean[:at], *poisoned(batches(window, seed=5), 0), *clean[at:]])
    fit({}, plain, clean)
    assert_identical(everything(guarded), everything(plain))
    assert {x["step"] for x in firings(orchestrator) if x["skipped"]} == {at + window - 1}


def test_a_nan_in_the_second_evaluation_alone_takes_the_climb_back():
    class Second(Scripted):
        factors = iter([1, 1, 1, math.nan, 1, 1])

        def loss(self, batch):
            return super().loss(batch) * next(self.factors)

    task = Second(partial(SAM, lr=1.0))
    fit(shipped("skip_nonfinite"), task, script(1, 10, 100))
    assert task.net["w"].tolist() == pytest.approx([0, -101])


def test_a_step_within_backward_is_refused():
    class StepsInBackward(Scripted):
        def on_train_start(self):
            def step(parameter):
                parameter.data -= parameter.grad
                parameter.grad = None

            self.net["w"].register_post_accumulate_grad_hook(step)

    with pytest.raises(MonitorError, match=r"skip_nonfinite cannot guard this run: .* every `.grad` is None"):
        fit(shipped("skip_nonfinite"), StepsInBackward(), script(1, 1, 1))


def test_weights_that_are_updated_by_hand_are_refused():
    def by_hand(task, batch, _):
        task.manual_backward(task.loss(batch))
        for parameter in task.parameters():
            parameter.data -= 0.01 * parameter.grad
            parameter.grad = None

    with pytest.raises(MonitorError, match="the weights change without a `step"):
        fit(shipped("skip_nonfinite"), Manual(by_hand), batches(3))


def test_first_steps_without_a_loss_are_no_reason_to_refuse():
    class Waits(Scripted):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx > 2 else None

    task = Waits()
    with pytest.warns(UserWarning, match="returned `None`"):
        fit(shipped("skip_nonfinite"), task, script(1, 1, 1, 1, math.nan, 1))
    assert task.net["w"].tolist() == [0, -2]


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("order", [1, -1])
def test_weight_averaging_never_sees_the_buffers_of_a_skipped_batch(order):
    averaging = pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn())
    task = Task(normed)
    make_trainer(*[averaging, shipped("skip_nonfinite")][::order]).fit(task, loader(poisoned(batches(5), 2)))
    assert all(x.isfinite().all() for x in task.state_dict().values())


def test_a_lazy_norm_whose_first_batch_is_bad_keeps_its_initial_statistics():
    task = Task(lambda: nn.Sequential(nn.LazyBatchNorm1d(affine=False), Net()))
    fit(shipped("skip_nonfinite"), task, poisoned(batches(1), 0))
    assert (task.net[0].running_mean.tolist(), task.net[0].running_var.tolist()) == ([0] * 4, [1] * 4)


@pytest.mark.parametrize("every_n_train_steps", [None, 2])
@pytest.mark.parametrize("is_skipped", [False, True])
def test_stopping_on_a_nan_saves_no_ruined_checkpoint(is_skipped, every_n_train_steps, tmp_path, caplog):
    class Late(Task):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.global_step == 5 else 1)

    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=every_n_train_steps, save_last=True)
    monitors = shipped("stop_on_nan_loss", *["skip_nonfinite"] * is_skipped)
    fit(monitors, Late(), batches(4), callbacks=[saver], enable_checkpointing=True, max_epochs=5)
    saved = [torch.load(file) for file in tmp_path.glob("*.ckpt")]
    assert {x["global_step"] for x in saved} == {6 if is_skipped else 4}
    assert all(tensor.isfinite().all() for x in saved for tensor in x["state_dict"].values())
    assert any("no further checkpoint" in text for text in warnings_in(caplog)) != is_skipped
