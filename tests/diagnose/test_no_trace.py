"""A run in which steps are replayed is bit-identical to one in which they are not."""

import pytest
import torch

from monitorkit import MonitorOrchestrator
from monitorkit.report.explain import verdicts
from monitorkit.report.findings import assess
from tests.diagnose.restless import Restless, outcome
from tests.support.faults import assert_identical
from tests.support.training import Task, batches, fit, with_scaler


def prepared(setting):
    task = Restless(fused=setting == "fused")
    if "checkpointing" in setting:
        task.net.reentrant = setting == "reentrant checkpointing"
    if setting == "compiled":
        task.net = torch.compile(task.net, backend="aot_eager")
    return task


OPTIONS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "autocast": lambda: {"precision": "bf16-mixed"},
    "scaler": lambda: {"plugins": with_scaler()},
}


@pytest.mark.parametrize(
    "setting", ["plain", "fused", "checkpointing", "reentrant checkpointing", "compiled", *OPTIONS]
)
def test_an_autopsy(setting):
    options = OPTIONS.get(setting, dict)
    _, state, rest = outcome(["base", "+monitors=[skip_nonfinite]"], prepared(setting), **options())
    orchestrator, our_state, our_rest = outcome(["autopsy"], prepared(setting), **options())
    assert [(x["op"], x["samples"], x["batch_idx"]) for x in verdicts(orchestrator.run_dir)] == [("sqrt", [2], 4)]
    torch.testing.assert_close(our_state, state, rtol=0, atol=0, equal_nan=True)
    assert our_rest == rest


def test_other_monitors_do_not_hear_the_replay():
    def counts(*presets):
        counting = "+monitors.seen={source:output,stats:count,every:1}"
        data = [{"x": x} for x in batches(3)]
        data[1]["x"][2] = 0
        return fit(MonitorOrchestrator.from_preset(presets, counting), Restless(), data)["seen/count/total"]

    assert_identical(counts("autopsy"), counts("guarded"))


def test_a_step_that_takes_from_an_iterator_is_not_run_again():
    class Paired(Task):
        def loss(self, batch):
            return super().loss(batch + next(self.others))

    task, orchestrator = Paired(), MonitorOrchestrator.from_preset("doctor")
    task.others = iter(batches(6))
    fit(orchestrator, task, batches(5))
    assert_identical(list(task.others), batches(6)[5:])
    assert "it uses `others`, which cannot be wound back" in assess(orchestrator.run_dir).unchecked["sample_mixing"]
