"""`slice_dim`: each index along an axis is a tensor of its own."""

import pytest
import torch
from torch import nn

from monitorkit import ConfigError, MonitorOrchestrator
from tests.support.faults import firings
from tests.support.training import Spy, Task, batches, fit, gradients, weights

NAME = "net.stem.weight"
SLICED = {"layers": r"stem\.weight", "group_by": ["total", "tensor"], "every": 1}


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("stats", [["l2", "mean", "max"], ["l2", "p100"], ["l2"]])
def test_each_source_gives_the_stats_of_each_slice(dim, stats):
    task, grads = Task(), Spy("on_before_optimizer_step", gradients)
    before = weights(task)[NAME]
    sources = {"param": {}, "grad": {}, "update": {}, "optimizer_state": {"select": "exp_avg"}}
    monitors = {
        name: SLICED | more | {"source": name, "stats": stats, "slice_dim": dim} for name, more in sources.items()
    }
    record = fit(monitors, task, batches(1), callbacks=[grads])
    grad = grads.seen[0][NAME]
    tensors = {"param": before, "grad": grad, "update": weights(task)[NAME] - before, "optimizer_state": 0.1 * grad}
    formulas = {"l2": torch.norm, "mean": torch.mean, "max": torch.max, "p100": torch.max}
    expected = {}
    for source, tensor in tensors.items():
        groups = {"total": tensor} | {f"{NAME}.slice{i}": x for i, x in enumerate(tensor.unbind(dim))}
        for stat in stats:
            expected |= {f"{source}/{stat}/{group}": formulas[stat](x).item() for group, x in groups.items()}
    assert {key: steps[0] for key, steps in record.items()} == pytest.approx(expected, rel=1e-4, abs=1e-8)


def test_groups_histories_rules_and_tables_take_slices():
    task = Task(lambda: nn.ParameterDict({"w": nn.Parameter(torch.zeros(3, 2))}))
    task.loss = lambda batch: (task.net["w"] * batch).sum()
    data = [torch.ones(3, 2) for _ in range(12)]
    data[11][2] = 50
    sliced = {"source": "grad", "slice_dim": 0, "every": 1}
    orchestrator = MonitorOrchestrator(
        {
            "rule": sliced | {"stats": "absmax_ratio", "when": {"above": 5}},
            "even": sliced | {"stats": "l1", "group_by": r"(w)\.slice[02]"},
            "table": sliced | {"source": "param", "stats": ["shape", "trainable"], "to": "table", "stop": 1},
        }
    )
    record = fit(orchestrator, task, data)
    assert [(x["step"], x["layer"]) for x in firings(orchestrator)] == [(11, "net.w.slice2")]
    assert record["even/l1/w"][11] == 102
    assert (record["table/shape/net.w.slice1"], record["table/trainable/net.w.slice1"]) == ({0: "[2]"}, {0: True})


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"source": "param", "slice_dim": 1}, r"net.stem.bias has the shape \[8\], with no such axis"),
        ({"source": "output", "slice_dim": 0}, "slices the tensors of parameters"),
        ({"source": "param", "slice_dim": "first"}, "expected an axis"),
    ],
)
def test_what_cannot_be_sliced_is_refused(fields, problem):
    with pytest.raises(ConfigError, match=problem):
        MonitorOrchestrator({"m": {"stats": "l2", **fields}}).describe(Task())


def test_a_period_of_so_many_steps_pools_them():
    task = Task(lambda: nn.Linear(1, 1, bias=False))
    task.loss = lambda batch: task.net(batch).sum()
    record = fit(
        {"m": {"source": "grad", "stats": "l1", "over": 4}}, task, [torch.tensor([1.0 + i]) for i in range(10)]
    )
    assert record["m/l1/total"] == {3: 10, 7: 26, 9: 19}
