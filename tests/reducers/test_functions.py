"""The user's own stats and transforms."""

import pickle

import pytest
import torch

from monitorkit import ConfigError, MonitorError, MonitorOrchestrator
from tests.support.faults import Scripted, fired_at, script, shipped
from tests.support.training import Task, batches, fit, tensors_of, warnings_in, with_scaler

HERE = "tests.reducers.test_functions"
GRAD = {"source": "grad", "every": 1}


def last(tensor):
    return tensor.flatten()[-1]


def last_ratio(tensor):
    return 7


def both(tensor):
    return {"last": last(tensor).item(), "sign": "positive" if last(tensor) > 0 else "negative", "nothing": None}


def small(tensor):
    assert tensor.abs().max() < 5, "too large"


def double_in_place(tensor):
    return tensor.mul_(2)


def test_a_function_from_the_command_line_is_reported_per_tensor_beside_the_other_stats():
    orchestrator = shipped("grad_norm", stats=f"[l2,{HERE}:last]", every=2, group_by="total")
    record = fit(pickle.loads(pickle.dumps(orchestrator)), Scripted(), script(3, -4, 5), plugins=with_scaler())
    assert record == {"grad_norm/l2/total": {0: 3, 1: 4}, "grad_norm/last/net.w": {0: 3, 1: -4}}


def test_mappings_text_and_histories():
    monitor = GRAD | {"stats": [both, "both_avg", f"{HERE}:last_ratio", f"{HERE}:last_ema"], "window": 1}
    assert fit({"m": monitor}, Scripted(), script(3, -4)) == {
        "m/both.last/net.w": {0: 3, 1: -4},
        "m/both.sign/net.w": {0: "positive", 1: "negative"},
        "m/both.last_avg/net.w": {1: 3},
        "m/last_ratio/net.w": {0: 7, 1: 7},
        "m/last_ema/net.w": {0: 3, 1: -4},
    }


def test_a_rule_on_one_entry_can_skip():
    guard = GRAD | {"stats": both, "when": {"stat": "both.last_ratio", "above": 5}, "then": "skip_step"}
    task, orchestrator = Scripted(), MonitorOrchestrator({"m": guard})
    fit(orchestrator, task, script(*[1] * 10, 9, 1))
    assert (fired_at(orchestrator), task.net["w"][1]) == ([10], -11)


def test_calls_within_a_step_are_averaged():
    task = Task()
    seen = tensors_of(task, "net.stem")
    record = fit(
        {"m": {"source": "output", "stats": last, "layers": "stem"}}, task, batches(2), accumulate_grad_batches=2
    )
    assert record == {"m/last/net.stem": {0: pytest.approx(sum(last(x).item() for x in seen) / 2)}}


@pytest.mark.parametrize("transform", [double_in_place, f"{HERE}:double_in_place"])
def test_a_transform_cannot_change_the_training(transform):
    task = Scripted()
    assert fit({"m": GRAD | {"stats": "l2", "transform": transform}}, task, script(3)) == {"m/l2/total": {0: 6}}
    assert task.net["w"][1] == -3


def test_an_assertion_is_silent_until_it_ends_the_run(caplog):
    with pytest.raises(MonitorError, match=r"Monitor m, reading net\.w, failed: small asserted: too large") as caught:
        fit({"m": GRAD | {"stats": small}}, Scripted(), script(1, 2, 9), on_error="warn")
    assert isinstance(caught.value, AssertionError)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("function", "problem"), [(lambda t: 1 / 0, "ZeroDivisionError"), (torch.abs, r"returned a tensor of shape \[2\]")]
)
def test_other_errors_follow_on_error(caplog, function, problem):
    monitors = {"m": GRAD | {"stats": [function, last]}}
    assert fit(monitors, Scripted(), script(1, 2), on_error="warn") == {"m/last/net.w": {0: 1, 1: 2}}
    assert len(warnings_in(caplog)) == 1
    with pytest.raises(MonitorError, match=problem):
        fit(monitors, Scripted(), script(1))


@pytest.mark.parametrize(
    ("stats", "problem"),
    [
        ("no_such_module:f", "cannot import no_such_module"),
        (f"{HERE}:lsat", "has no function lsat. Did you mean last"),
        ([lambda t: 1, lambda t: 2], "would both be logged as lambda"),
        (["mean", torch.mean], "would both be logged as mean"),
    ],
)
def test_bad_functions(stats, problem):
    with pytest.raises(ConfigError, match=problem):
        MonitorOrchestrator({"m": GRAD | {"stats": stats}}).describe(Task())


def test_a_function_that_draws_random_numbers_leaves_the_rng_alone():
    fit({"m": GRAD | {"stats": lambda tensor: torch.rand(())}}, Scripted(), script(1))
    monitored = torch.get_rng_state()
    fit({}, Scripted(), script(1))
    assert torch.equal(monitored, torch.get_rng_state())


def test_a_rule_on_an_entry_that_is_not_returned_says_so():
    guard = GRAD | {"stats": both, "when": {"stat": "both.lats", "above": 0}, "then": "stop"}
    with pytest.raises(MonitorError, match=r"tests both\.lats, but the function returned both\.last"):
        fit({"m": guard}, Scripted(), script(1), on_error="warn")


def test_a_function_that_fails_everywhere_does_not_flood_the_log(caplog):
    fit({"m": GRAD | {"stats": lambda tensor: 1 / 0}}, data=batches(2), on_error="warn")
    assert len(warnings_in(caplog)) == 4
    assert "further layers" in warnings_in(caplog)[-1]
