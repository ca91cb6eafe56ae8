"""Each private name in `compat` still exists and still means what monitorkit takes it to."""

import torch
from lightning.pytorch.loggers import WandbLogger
from torch.distributed.tensor import Shard
from torchmetrics import MeanMetric

from monitorkit import compat
from tests.support.ops import OpLog
from tests.support.training import Spy, Task, batches, loader, make_trainer


def test_foreach_norm_accumulates_in_float64():
    (norm,) = compat.foreach_norm([torch.full((4,), 2.0**100)], 2)
    assert norm.item() == 2.0**101


def test_step_and_accumulation():
    spy = Spy(
        "on_after_backward", lambda task: (compat.logger_step(task.trainer), compat.is_accumulating(task.trainer))
    )
    make_trainer(spy, accumulate_grad_batches=2).fit(Task(), loader(batches(3)))
    assert spy.seen == [(0, True), (0, False), (1, False)]


def test_callback_metrics():
    trainer = make_trainer()
    assert compat.callback_metrics(trainer) is trainer.callback_metrics


def test_is_unscaled():
    scaler, task = torch.amp.GradScaler("cpu"), Task()
    optimizer = task.configure_optimizers()
    scaler.scale(task.loss(batches(1)[0])).backward()
    assert not compat.is_unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)
    assert compat.is_unscaled(scaler, optimizer)


def test_wandb_names():
    assert compat.wandb_key(WandbLogger(prefix="a"), "b") == "a-b"
    assert compat.wandb_axis(WandbLogger()) == "trainer/global_step"
    assert compat.wandb_axis(WandbLogger(sync_tensorboard=True)) == "global_step"


def test_in_backward():
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: seen.append(compat.in_backward()))
    (x * 2).backward()
    assert (seen, compat.in_backward()) == ([True], False)


def test_outside_dispatch_modes():
    with OpLog() as log, compat.outside_dispatch_modes():
        torch.ones(1)
    assert not log.ops


def test_view_base():
    x = torch.ones(4)
    assert compat.view_base(x.view(2, 2)) is x


def test_compiled_code_sees_a_late_hook():
    model, seen = torch.nn.Sequential(torch.nn.ReLU()), []
    compiled = torch.compile(model, backend="eager")
    compiled(torch.ones(1))
    with compat.compiler_sees_hooks():
        compiled(torch.ones(1))
        model[0].register_forward_hook(lambda *args: seen.append(1))
        compiled(torch.ones(1))
    assert seen == [1]


def test_foreach_updates():
    tensors = [torch.zeros(2)]
    compat.foreach_copy(tensors, [torch.ones(2)])
    compat.foreach_scale(tensors, torch.tensor(3.0))
    assert tensors[0].tolist() == [3, 3]


def test_is_persistent():
    norm = torch.nn.BatchNorm1d(1)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert (compat.is_persistent(norm, "running_mean"), compat.is_persistent(norm, "cache")) == (True, False)


def test_takes_found_inf_and_overflow_flags():
    task, scaler = Task(), torch.amp.GradScaler("cpu")
    fused = torch.optim.Adam(task.parameters(), fused=True)
    assert (compat.takes_found_inf(fused), compat.takes_found_inf(task.configure_optimizers())) == (True, False)
    scaler.scale(task.loss(batches(1)[0]) * torch.inf).backward()
    flags = compat.overflow_flags(scaler, fused)
    scaler.step(fused)
    scaler.update()
    assert [flag.item() for flag in flags()] == [1]


def test_watching_log_calls():
    seen, metric = [], MeanMetric()
    metric(3.0)
    trainer = make_trainer(Spy("on_train_batch_end", lambda task: task.log("x", 2.0)))
    with compat.watching_log_calls(trainer, lambda name, value: seen.append((name, compat.step_value(value)))):
        trainer.fit(Task(), loader(batches(1)))
    assert (seen, compat.step_value(metric)) == ([("x", 2)], 3)


def test_watching_fetches():
    trainer, fetches = make_trainer(), []
    with compat.watching_fetches(trainer, lambda: fetches.append(trainer.global_step)):
        trainer.fit(Task(), loader(batches(3)))
    assert fetches == [0, 1, 2]


def test_registered():
    norm = torch.nn.BatchNorm1d(1)
    assert compat.registered(norm, "weight") is norm.weight
    assert compat.registered(norm, "running_var") is norm.running_var
    assert compat.registered(norm, "eps") is None


def test_is_spawned():
    spawned = [compat.is_spawned(make_trainer(strategy=name, devices=2)) for name in ("ddp_spawn", "ddp")]
    assert spawned == [True, False]


def test_a_placement_splits_a_tensor_into_its_shards():
    assert [x.tolist() for x in compat.shards(Shard(0), torch.arange(5), 4)] == [[0, 1], [2, 3], [4], []]


def test_a_hook_keeps_its_options_and_can_be_removed_under_a_steady_key():
    module, calls = torch.nn.Identity(), []
    for _ in range(2):
        hooks = [module.register_forward_pre_hook(lambda *args: calls.append(len(args)), with_kwargs=x) for x in (1, 0)]
        assert [compat.with_steady_key(handle).id for handle in hooks] == [-1, -2]
        module(0)
        for handle in hooks:
            handle.remove()
    module(0)
    assert calls == [3, 2, 3, 2]
