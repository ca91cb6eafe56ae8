"""The user's model, optimizer and W&B rows stay theirs."""

import copy
import io
import json
import math
from collections import OrderedDict

import pytest
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch import nn

import monitorkit
from monitorkit import MonitorOrchestrator
from monitorkit.patching import patched
from tests.loops.test_plain import NORM, parts, step
from tests.support.faults import assert_identical
from tests.support.training import (
    Block,
    Net,
    Spy,
    Task,
    batches,
    fit,
    loader,
    make_trainer,
    series,
    warnings_in,
    weights,
    with_scaler,
)
from tests.support.wandb_file import read_run


def test_a_model_that_is_saved_or_copied_within_a_step_holds_the_users_hooks_and_none_of_ours():
    model, optimizer = parts()
    model.stem = nn.Sequential(model.stem, nn.LazyBatchNorm1d())
    presets = ["doctor", "autopsy", "stability"]
    with monitorkit.attach(model, optimizer, presets, "monitorkit.every=1") as monitor:
        step(model, optimizer, monitor, batches(1)[0])
        model(batches(1)[0])
        torch.save(model, file := io.BytesIO())
        handle = model.head.register_forward_hook(print)
        assert [*copy.deepcopy(model).head._forward_hooks.values()] == [print]
        handle.remove()
        assert print not in model.head._forward_hooks.values()
        assert model.head._forward_hooks
    assert not any(vars(module._forward_hooks) or vars(module._forward_pre_hooks) for module in model.modules())

    file.seek(0)
    with torch.serialization.safe_globals(
        [Net, Block, nn.Sequential, nn.Linear, nn.ReLU, nn.LayerNorm, nn.BatchNorm1d]
    ):
        loaded = torch.load(file, weights_only=True)
    assert torch.equal(loaded(batches(1)[0]), model(batches(1)[0]))


class Wrapper(torch.optim.Optimizer):
    """As most Lookaheads are written: `Optimizer.__init__` is never called."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = (
            inner,
            inner.param_groups,
            inner.defaults,
            inner.state,
        )

    def zero_grad(self, **options):
        self.inner.zero_grad(**options)

    def step(self, closure=None):
        return self.inner.step(closure)


class Forwarding(Wrapper):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class WithEmptyTables(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()


class NoOptimizer:
    __init__, zero_grad, step = Wrapper.__init__, Wrapper.zero_grad, Wrapper.step


def with_a_nan():
    data = batches(6)
    data[3][0, 0] = math.nan
    return data


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("wrapper", [Wrapper, Forwarding, WithEmptyTables])
def test_a_wrapper_optimizer_is_guarded_in_lightning(wrapper, scaled):
    states = Spy("on_train_batch_end", weights)
    task = Task(optimizer=lambda parameters: wrapper(torch.optim.AdamW(parameters)))
    guard = MonitorOrchestrator.from_preset("guarded", on_error="raise")
    fit(guard, task, with_a_nan(), callbacks=[states], plugins=with_scaler() if scaled else None)
    assert_identical(states.seen[3], states.seen[2])
    assert states.seen[5]["net.head.bias"].isfinite() & (
        states.seen[5]["net.head.bias"] != states.seen[3]["net.head.bias"]
    )


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("wrapper", [Wrapper, Forwarding, WithEmptyTables, NoOptimizer])
def test_a_wrapper_optimizer_is_guarded_and_read_by_attach(wrapper, has_closure, caplog):
    def train(data, presets):
        model, inner = parts()
        optimizer = wrapper(inner)
        with monitorkit.attach(model, optimizer, presets, every=1, on_error="raise") as monitor:
            for x in data:

                def closure(x=x):
                    optimizer.zero_grad()
                    (loss := model(x).square().mean()).backward()
                    monitor.observe(loss)

                optimizer.step(closure if has_closure else closure())
        assert "step" not in vars(optimizer)
        return weights(model), series(monitor.run_dir)["grad_norm/l2/total"]

    data = with_a_nan()
    expected, _ = train(data[:3] + data[4:], "health")
    assert not warnings_in(caplog)
    guarded, norms = train(data, ["health", "guarded"])
    assert_identical(guarded, expected)
    assert list(norms) == list(range(6))


def test_a_copy_of_a_wrapper_that_is_no_optimizer_steps_the_copy_of_the_model():
    model, inner = parts()
    with monitorkit.attach(model, optimizer := NoOptimizer(inner), "guarded"):
        before, (other, its_optimizer) = weights(model), copy.deepcopy((model, optimizer))
        step(other, its_optimizer, None, batches(1)[0])
    assert_identical(weights(model), before)
    assert not torch.equal(other.head.bias, model.head.bias)


def test_rows_that_are_logged_by_epoch_are_kept_under_lightning(tmp_path):
    by_epoch = Spy("on_train_epoch_end", lambda task: wandb.log({"val": 1}, step=task.current_epoch))
    fit(NORM, data=batches(4), callbacks=[by_epoch], logger=WandbLogger(save_dir=tmp_path), max_epochs=3)
    wandb.finish()
    assert read_run(tmp_path).series("val", "user/step") == [(0, 1), (1, 1), (2, 1)]


def train_with_rows(folder, log_epoch, **settings):
    model, optimizer = parts()
    with wandb.init(dir=folder, **settings) as run:
        with monitorkit.attach(model, optimizer, NORM) as monitor:
            for epoch in range(3):
                for x in batches(4):
                    step(model, optimizer, monitor, x)
                log_epoch(run, epoch)
        log_epoch(run, 3)


@pytest.mark.parametrize("log", [lambda run: run.log, lambda run: wandb.log])
def test_rows_that_are_logged_by_epoch_are_kept_and_charted_by_epoch(tmp_path, log):
    train_with_rows(tmp_path, lambda run, epoch: log(run)({"val": epoch * 10, "by": {"class": 1}}, step=epoch))
    run = read_run(tmp_path)
    axes = {metric.name: metric.step_metric for metric in run.metrics}
    assert axes["val"] == axes["by.class"] == "user/step"
    assert run.series("val", "user/step") == [(0, 0), (1, 10), (2, 20), (3, 30)]
    assert [step for step, _ in run.series("norm/l2/total")] == list(range(12))


def test_rows_that_are_logged_by_step_are_left_as_they_are(tmp_path):
    def log_epoch(run, epoch):
        run.log({"val": epoch}, step=4 * epoch + 3)
        run.log({"late": epoch}, step=epoch)  # W&B drops this by itself

    train_with_rows(tmp_path, log_epoch)
    run = read_run(tmp_path)
    assert run.series("val", "_step") == [(3, 0), (7, 1), (11, 2), (15, 3)]
    assert not {"late", "user/step"} & set(run.summary)


def test_a_disabled_run_takes_rows_by_epoch(tmp_path, caplog):
    train_with_rows(tmp_path, lambda run, epoch: run.log({"val": epoch}, step=epoch), mode="disabled")
    assert not warnings_in(caplog)


def note(tensor):
    return "text"


@pytest.mark.parametrize(("stats", "columns"), [([note], "note"), ([note, "max"], "max")])
def test_a_table_of_functions_has_the_usual_key_unless_another_table_needs_it(tmp_path, stats, columns):
    model, optimizer = parts()
    monitors = {"m": {"source": "param", "stats": stats, "to": "table"}}
    with wandb.init(dir=tmp_path), monitorkit.attach(model, optimizer, monitors) as monitor:
        step(model, optimizer, monitor, batches(1)[0])
    run = read_run(tmp_path)
    tables = [
        json.loads((run.path.parent / "files" / run.summary[f"m/{x}"]["path"]).read_text())
        for x in ("table", "functions")
    ]
    assert [table["columns"][1:] for table in tables] == [[columns], ["note"]]


def test_an_orchestrator_that_is_added_during_a_run_says_so_once_and_monitors_the_next(caplog):
    late = MonitorOrchestrator.from_preset("health", every=1)
    adder = Spy(
        "on_train_epoch_start", lambda task: late in task.trainer.callbacks or task.trainer.callbacks.append(late)
    )
    trainer = make_trainer(adder)
    trainer.fit(Task(), loader(batches(3)))
    assert late.run_dir is None
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Task(), loader(batches(3)))
    assert list(series(late.run_dir)["grad_norm/l2/total"]) == [3, 4, 5]
    (warning,) = warnings_in(caplog)
    assert "added to the Trainer during a run" in warning


def test_a_name_that_does_not_exist_cannot_be_patched():
    model = Net()
    with pytest.raises(AttributeError, match=r"relies on Net\.froward"), patched(model, "froward", print):
        pass
    assert "froward" not in vars(model)
