"""Observing never makes the host wait for the step's work, and costs a bounded number of launches."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks import device as benchmark
from monitorkit import MonitorOrchestrator
from monitorkit.kernels.backend import Summarizer
from tests.release import program
from tests.support.faults import Scripted, script, shipped
from tests.support.simulated import Meter, on_device, simulation
from tests.support.training import Task, batches, fit, make_trainer

GUARDS = ["skip_nonfinite", "skip_spikes", "clip_spikes"]
OBSERVERS = [name for name in program.SHIPPED if name not in GUARDS]


def added(what, orchestrator, run, **traits):
    """How much more of something each batch takes than without monitors, the first and the last aside."""
    meters = Meter(), Meter()
    for meter, callbacks in zip(meters, ([orchestrator], []), strict=True):
        with simulation(**traits):
            run(meter, *callbacks)
    return meters[0].added_to(meters[1], what)[1:-1]


def transformer(*callbacks):
    trainer = make_trainer(*callbacks, limit_train_batches=5, **on_device())
    trainer.fit(program.Transformer(), program.Batches({}))


def all_of(*monitors, **options):
    overrides = [f"+monitors=[{','.join(monitors)}]", "monitorkit.every=1"]
    return MonitorOrchestrator.from_preset("base", overrides, on_error="raise", save_batch=True, **options)


def test_no_shipped_observer_waits():
    assert added("host_reads", all_of(*OBSERVERS), transformer) == [0, 0, 0]


@pytest.mark.parametrize("read", [lambda x: x.cpu().tolist(), torch.Tensor.item, bool, torch.nonzero])
def test_a_read_in_the_hot_path_is_noticed(monkeypatch, read):
    summarize = Summarizer.__call__
    monkeypatch.setattr(Summarizer, "__call__", lambda self, x: [read(x[-1].sum()), summarize(self, x)][1])
    assert added("host_reads", all_of("grad_norm"), transformer) == [1, 1, 1]


def regression(is_fused, *callbacks):
    task = Task(optimizer=partial(torch.optim.Adam, fused=is_fused))
    make_trainer(*callbacks, **on_device()).fit(task, torch.utils.data.DataLoader(batches(5), batch_size=None))


@pytest.mark.parametrize(
    ("is_fused", "then", "reads"), [(True, "skip_step", 0), (False, "skip_step", 1), (False, "warn", 0)]
)
def test_guards_read_the_device_once_or_with_a_fused_optimizer_never(is_fused, then, reads):
    guards = shipped("skip_nonfinite", "skip_spikes", "loss_spikes", then=then, when__after=0)
    assert added("host_reads", guards, partial(regression, is_fused)) == [reads] * 3


@pytest.mark.parametrize(("what", "count"), [("host_reads", 1), ("uploads", 0), ("downloads", 0)])
def test_without_streams_a_due_step_makes_one_blocking_copy_and_no_other(what, count):
    health = MonitorOrchestrator.from_preset("health", "monitorkit.every=1")
    assert added(what, health, transformer, like_mps=True) == [count] * 3


def test_without_streams_a_fused_optimizer_is_not_left_to_obey_a_flag():
    class Watched(torch.optim.SGD):
        def step(self, closure):
            return super().step(lambda: [closure(), flags.append(hasattr(self, "found_inf"))][0])

    flags, task = [], Scripted(partial(Watched, lr=1.0, fused=True))
    with simulation(like_mps=True):
        fit(shipped("skip_nonfinite"), task, script(1, torch.nan, 2), **on_device())
    assert (task.net["w"].tolist(), flags) == ([0, -3], [False, False])


@pytest.mark.parametrize("case", [case for case in benchmark.CASES if case.narrow_launches], ids=lambda case: case.name)
def test_presets_keep_to_their_launches(case):
    model = partial(benchmark.GPT2, benchmark.NARROW, case.is_fused)
    watched, bare = (benchmark.counts(benchmark.NARROW, model, *x) for x in ([case.callback()], []))
    assert 0 < watched["launches"] - bare["launches"] <= case.narrow_launches


@pytest.mark.parametrize("every", [1, 2])
def test_a_checkpoint_that_is_ranked_by_a_monitor_gets_its_own_steps_value(device, every):
    best = ModelCheckpoint("best", "{step}", monitor="m/l2/total", mode="max", every_n_train_steps=every)
    monitors = {"m": {"source": "grad", "stats": "l2", "every": 1}}
    fit(monitors, Scripted(), script(1, 2, 3, 9, 4, 5), callbacks=[best], enable_checkpointing=True, **on_device())
    assert (best.best_model_score, best.best_model_path.endswith("step=4.ckpt")) == (9, True)


def test_a_checkpoint_that_is_ranked_by_something_else_causes_no_wait():
    class Logs(Task):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            return loss

    def run(*callbacks):
        best = ModelCheckpoint("best", monitor="loss", every_n_train_steps=1, save_weights_only=True)
        trainer = make_trainer(*callbacks, best, enable_checkpointing=True, **on_device())
        trainer.fit(Logs(), torch.utils.data.DataLoader(batches(5), batch_size=None))

    assert added("host_reads", all_of("grad_norm"), run) == [0, 0, 0]
