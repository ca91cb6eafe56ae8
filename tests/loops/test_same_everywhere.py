"""The same YAML gives the same weights, values, skips and findings in every loop."""

import pytest
import torch

import monitorkit
from monitorkit.report.explain import verdicts
from tests.loops import drivers
from tests.loops.drivers import Model, data
from tests.support.training import series

MONITORS = "+monitors=[update_ratio,activation_stats,activation_grads,clipped_grad_norm]"
RATE = "+monitors.rate={source:run,stats:[lr]}"
PRESETS = ["health", "autopsy"], [MONITORS, RATE, "monitorkit.every=2", "~monitors.step_time", "~monitors.epoch_time"]
OTHERS = [drivers.plain, drivers.fabric, drivers.accelerate, drivers.hugging_face]


def outcome(loop, presets=PRESETS, stream=None, fused=False, **options):
    model, folder = Model(fused), loop.__name__
    loop(model, stream or data(12, bad=7), presets, dir=folder, on_error="raise", **options)
    found = [(x["kind"], x["severity"], x["step"], x["count"]) for x in monitorkit.findings(folder)]
    places = [(x["op"], x["line"], x["samples"], x["batch_idx"]) for x in verdicts(folder)]
    return model.state_dict(), series(folder), (found, places)


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours[0], theirs[0], rtol=tolerance, atol=tolerance / 10)
    assert ours[1] == {key: pytest.approx(x, rel=tolerance, abs=1e-6, nan_ok=True) for key, x in theirs[1].items()}
    assert ours[2] == theirs[2]


@pytest.mark.parametrize(("accumulate", "fused"), [(1, False), (2, True)])
@pytest.mark.parametrize("loop", OTHERS)
def test_a_run_with_a_nan_batch(loop, accumulate, fused):
    expected = outcome(drivers.lightning, accumulate=accumulate, fused=fused)
    assert expected[2][0] == [("nonfinite", "warning", 7 // accumulate, 1)]
    assert [(op, samples, index) for op, _, samples, index in expected[2][1]] == [("sqrt", [2], 7)]
    assert all(weight.isfinite().all() for weight in expected[0].values())
    assert_same(outcome(loop, accumulate=accumulate, fused=fused), expected)


@pytest.mark.parametrize("loop", OTHERS[:3])
def test_under_a_scaler_values_have_no_scale_and_a_guard_still_skips(loop):
    presets = (
        ["base"],
        ["+monitors=[loss,grad_norm,amp,skip_spikes]", "monitorkit.every=1", "monitors.skip_spikes.when.after=0"],
    )

    def stream():
        batches = data(14, bad=3)
        batches[12]["x"] *= 3e3
        return batches

    expected = outcome(drivers.lightning, presets, stream(), scaled=True)
    assert (expected[1]["skip_spikes/fired/total"][13], expected[1]["amp/skipped_steps/total"][13]) == (1, 1)
    assert_same(outcome(loop, presets, stream(), scaled=True), expected, tolerance=2e-2)


@pytest.mark.parametrize("loop", OTHERS)
def test_the_doctor(loop, caplog):
    class Buggy(Model):
        def forward(self, x):
            logits = torch.cat([self.net(self.norm(x).detach()), x], 1)
            return {"loss": torch.nn.functional.cross_entropy(logits.softmax(1), x.argmax(1))}

    caplog.set_level("INFO", "monitorkit")
    for model, kinds in ((Model(), []), (Buggy(), ["softmax_twice", "no_gradient"])):
        loop(model, data(31), [["doctor"]], dir="run", on_error="raise")
        assert [x["kind"] for x in monitorkit.findings("run") if x["kind"] != "data_bound"] == kinds
    assert "could not be run" not in caplog.text
