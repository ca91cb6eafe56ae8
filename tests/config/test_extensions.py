"""A user's own source, mergeable stat and sink, named by import path."""

import json
import pickle

import pytest
import torch

from monitorkit import ConfigError, MergeableStat, MonitorOrchestrator, Sink, Source
from tests.support import reference
from tests.support.processes import REPO, run_recipe
from tests.support.simulated import on_device
from tests.support.training import Spy, Task, batches, fit, gradients, series, tensors_of, warnings_in

HERE = "tests.config.test_extensions"
NEGATIVE = "recipes.extensions:negative_frac"

peak_to_mean = MergeableStat(
    lambda s: s["peak"] * s["count"] / s["total"], sums={"total": torch.abs}, maxima={"peak": torch.abs}
)


class SquaredLoss(Source):
    layers, hooks = "whole", "on_train_batch_end"

    def on_before_backward(self, loss):
        self.loss = loss.detach()

    def read(self, layer):
        return self.loss**2


class Nowhere(Source):
    layers, hooks = "parameter", ["on_every_tuesday"]


class Broken(Sink):
    def log(self, step, values):
        raise OSError("no room")


def agreement(task):
    state = task.trainer.optimizers[0].state
    return [p.grad * state[p]["exp_avg"] for p in task.parameters() if p in state]


@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_source_takes_groups_and_every_stat(is_on_device, device):
    spy = Spy("on_before_optimizer_step", lambda task: [x.cpu() for x in agreement(task)])
    monitor = {"source": "recipes.extensions:Agreement", "stats": [NEGATIVE, "rms", "p50"], "every": 1, "start": 1}
    values = fit({"a": monitor}, data=batches(4), callbacks=[spy], **on_device() if is_on_device else {})
    for step in (1, 2, 3):
        assert values["a/negative_frac/total"][step] == pytest.approx((reference.elements(*spy.seen[step]) < 0).mean())
        assert values["a/rms/total"][step] == reference.expect("rms", *spy.seen[step])
        assert values["a/p50/total"][step] == reference.expect("p50", *spy.seen[step])


def test_a_source_can_watch_a_hook_go_by():
    values = fit(
        {"s": {"source": f"{HERE}:SquaredLoss", "stats": "mean"}, "l": {"source": "run", "stats": "loss"}},
    )
    assert values["s/mean/total"] == pytest.approx({step: x**2 for step, x in values["l/loss/total"].items()})


def test_a_mergeable_stat_pools_over_layers_and_steps():
    spy = Spy("on_before_optimizer_step", gradients)
    values = fit({"g": {"source": "grad", "stats": f"{HERE}:peak_to_mean", "over": "epoch"}}, callbacks=[spy])
    sizes = abs(reference.elements(*(x for step in spy.seen for x in step.values())))
    assert list(values["g/peak_to_mean/total"].values()) == [pytest.approx(sizes.max() / sizes.mean())]


def test_a_mergeable_stat_of_activations_can_be_ruled_on():
    task = Task()
    outputs = tensors_of(task, "net.stem")
    monitor = {"source": "output", "layers": "stem", "stats": [NEGATIVE], "when": {"stat": "negative_frac", "above": 0}}
    values = fit({"o": monitor}, task, batches(2))
    assert values["o/negative_frac/total"] == pytest.approx({i: (x < 0).numpy().mean() for i, x in enumerate(outputs)})
    assert values["o/fired/total"][1] == 2


def test_extensions_survive_the_pickling_that_spawned_ranks_need():
    monitors = {"a": {"source": "recipes.extensions:Agreement", "stats": [NEGATIVE], "start": 1}}
    assert fit(pickle.loads(pickle.dumps(MonitorOrchestrator(monitors)))) == fit(monitors)


def test_a_sink_that_fails_costs_one_warning_and_no_values(caplog):
    values = fit(MonitorOrchestrator({"g": {"source": "grad", "stats": "l2"}}, sinks=[f"{HERE}:Broken"]))
    assert list(values["g/l2/total"]) == [0, 9, 19]
    assert warnings_in(caplog) == ["Broken failed: OSError: no room. Training goes on."]


@pytest.mark.parametrize(
    ("monitor", "sinks", "problem"),
    [
        ({"source": f"{HERE}:Broken"}, [], "a source is a subclass of monitorkit.Source"),
        ({"source": f"{HERE}:Nowhere"}, [], "Nowhere.hooks must list the hooks"),
        ({"source": f"{HERE}:SquaredLos"}, [], "Did you mean SquaredLoss"),
        ({"source": "no_such_module:X"}, [], "cannot import no_such_module"),
        ({}, ["builtins:dict"], "makes a subclass of monitorkit.Sink"),
    ],
)
def test_a_wrong_import_path_is_a_config_error(monitor, sinks, problem):
    with pytest.raises(ConfigError, match=problem):
        MonitorOrchestrator({"m": {"source": "grad", "stats": "l2"} | monitor}, sinks=sinks).describe(Task())


def test_the_recipe_shows_one_of_each(tmp_path):
    small = ["model.width=16", "data.context=8", "trainer.max_steps=10", "logger=none", f"hydra.run.dir={tmp_path}"]
    run_recipe(REPO / "recipes/train.py", "experiment=extensions", *small)
    rows = [json.loads(line) for line in (tmp_path / "values.jsonl").read_text().splitlines()]
    key = "against_momentum/negative_frac/total"
    assert {row["step"]: row[key] for row in rows if key in row} == series(tmp_path)[key]
    assert list(series(tmp_path)[key]) == [1, 9]
