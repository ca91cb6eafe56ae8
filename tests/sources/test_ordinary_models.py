"""Models that are common, though not a Transformer under AdamW."""

from functools import partial

import pytest
import torch
from torch import nn

from monitorkit import MonitorOrchestrator
from tests.support.faults import shipped
from tests.support.training import Block, Net, Task, TwoOptimizers, batches, fit, warnings_in

PRESETS = ["health", "guarded", "stability", "flight_recorder", "calibration"]


def preset(names, *overrides, **options):
    return MonitorOrchestrator.from_preset(names, overrides, **{"on_error": "raise"} | options)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_submodule_trains_under_every_preset_and_its_weights_are_read():
    def net():
        return nn.Sequential(nn.Linear(4, 8), torch.jit.script(Block(8)), nn.Linear(8, 1))

    task = Task(net)
    expected = torch.cat([x.detach().flatten() for x in task.net[1].parameters()]).norm().item()
    assert fit(preset(PRESETS), task, batches(2))["param_norm/l2/net.1"][0] == pytest.approx(expected)


@pytest.mark.parametrize("is_manual", [False, True])
def test_output_grad_leaves_out_the_inner_pass_of_a_gradient_penalty(is_manual):
    class Penalised(Task):
        automatic_optimization = not is_manual

        def training_step(self, batch, batch_idx):
            score = self.net(batch.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), batch, create_graph=True)
            loss = 3e-5 * score.sum() + slope.pow(2).mean()
            if not is_manual:
                return loss
            self.manual_backward(loss)
            return self.optimizers().step()

    monitor = {"source": "output_grad", "stats": ["absmax", "count"], "layers": "head"}
    record = fit({"m": monitor}, Penalised(), batches(1))
    assert (record["m/absmax/total"][0], record["m/count/total"][0]) == (pytest.approx(3e-5), 6)


def test_an_optimizer_that_sits_a_due_step_out_is_read_at_its_next(caplog):
    class GAN(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers()[: 1 + (batch_idx % 5 == 0)]:
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    record = fit(preset("health", "+monitors=[update_ratio]"), GAN(), batches(32))
    assert list(record["grad_norm/l2/total"]) == [0, 9, 19, 29]
    assert list(record["grad_norm.opt1/l2/total"]) == list(record["update_ratio/rms_over_param.rms/net.head"])
    assert list(record["grad_norm.opt1/l2/total"]) == [0, 10, 20, 30]
    assert not warnings_in(caplog)


def test_calibration_fits_a_deep_model_and_keeps_every_vector(caplog):
    orchestrator = preset("calibration", max_keys=20)
    fit(orchestrator, Task(), batches(1))
    assert len(orchestrator.channels("channel_range")) == 4
    assert "go to the local record only" in warnings_in(caplog)[0]


def test_calibration_sees_fused_experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 4, 5))

        def forward(self, x):
            return (x @ self.weight).sum(0)

    orchestrator = preset("calibration")
    fit(orchestrator, Task(lambda: nn.Sequential(Experts(), nn.Linear(5, 1))), batches(1))
    assert orchestrator.channels("channel_range")["net.0"]["max"].shape == (5,)


def test_stability_gives_a_cnn_no_advice(caplog):
    task = Task(lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)))
    fit(preset("stability"), task, batches(2, shape=(6, 3, 4)))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", ["SGD", "Adamax", "Adafactor", "RMSprop", "Adagrad"])
def test_adam_rms_says_that_another_optimizer_has_no_such_state(name, caplog):
    fit(shipped("adam_rms"), Task(Net, partial(getattr(torch.optim, name), lr=0.01)), batches(2))
    (warning,) = warnings_in(caplog)
    assert f"{name} had no state like Adam's" in warning


def test_types_and_the_group_of_a_rule_may_have_any_case():
    monitor = {"source": "param", "stats": "count", "types": "layernorm", "group_by": "module"}
    record = fit({"m": monitor | {"when": {"above": 0, "group": r"NET\.H\.0"}}}, data=batches(1))
    assert record == {"m/count/net.h.0.norm": {0: 16}, "m/count/net.h.1.norm": {0: 16}, "m/fired/total": {0: 1}}
