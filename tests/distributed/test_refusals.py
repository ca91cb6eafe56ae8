"""Where the true value cannot be had there is a message, and never a part of it under the whole's name."""

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from safetensors.torch import load_file

from tests.distributed.cases.common import STEPS
from tests.distributed.cases.refusals import REFUSALS
from tests.distributed.launches import cases
from tests.distributed.model import global_batches
from tests.distributed.plain import PlainRun, expected, only, part
from tests.support.training import batches, fit, warnings_in


def cue(outcome):
    return REFUSALS[outcome.folder.name.partition("-")[2]][2]


def assert_refused(outcome, words):
    assert outcome.returned == [(None, "")] * 2
    assert list(outcome.series) == ["loss/loss/total"]
    (warning,) = outcome.warnings()
    assert "refused" in warning
    assert words in warning


@cases("observer")
def test_an_observer_says_why_it_has_no_value_and_the_others_go_on(outcome):
    assert_refused(outcome, cue(outcome))


@cases("mean_in_evaluation")
def test_a_mean_of_readings_is_refused_where_ranks_need_not_read_equally_often(outcome):
    assert_refused(outcome, "reduce")


@cases("guard")
def test_a_guard_that_cannot_see_refuses_to_start_on_every_rank(outcome):
    for error, message in outcome.returned:
        assert error == "ConfigError"
        assert cue(outcome) in message


@pytest.mark.parametrize(
    "monitor",
    [
        {"source": "optimizer_state", "select": "exp_avg", "stats": "l2"},
        {"source": "param", "stats": "in_optimizer", "to": "table"},
    ],
)
def test_deepspeed_keeps_the_optimizer_to_itself(monitor, caplog):
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    assert fit({"m": monitor}, data=batches(1), strategy=DeepSpeedStrategy()) == {}
    assert "m is off: DeepSpeed keeps" in warnings_in(caplog)[0]


@cases("region")
def test_slices_inside_a_tensor_parallel_region_have_no_value_and_nor_has_their_total(outcome):
    steps = PlainRun().train(global_batches(STEPS)).steps
    # A row-parallel layer turns its input into a DTensor, which says where it belongs.
    for source, whole in {"output": r"h\.0\.(norm|down)", "input": r"h\.0\.(norm|up|down)"}.items():
        tensors = {step: only(whole, seen[source]) for step, seen in enumerate(steps)}
        wanted = expected(source, ["l2"], tensors, total=False)
        assert part(outcome.series, source, ["l2"]) == wanted
    assert not any(key.startswith("channels/") for key in outcome.series)
    assert any("net.h.0.act" in warning and "tensor-parallel" in warning for warning in outcome.warnings())


@cases("unreduced_gradients")
def test_partial_gradients_have_no_value_and_nor_has_their_total(outcome):
    steps = PlainRun().train(global_batches(STEPS)).steps
    tensors = {step: only(r"(?<!down\.bias)$", seen["grad"]) for step, seen in enumerate(steps)}
    assert outcome.series == expected("grad", ["l2"], tensors, total=False)
    assert any("down.bias" in warning and "Partial" in warning for warning in outcome.warnings())


@cases("features")
def test_features_are_those_of_rank_0_and_say_so(outcome):
    (file,) = outcome.folder.glob("monitorkit/*/features/kept.safetensors")
    assert torch.equal(load_file(file)["net.stem/first2"], global_batches(STEPS)[-1][:2])
    assert any("kept" in warning and "rank 0" in warning for warning in outcome.warnings())
