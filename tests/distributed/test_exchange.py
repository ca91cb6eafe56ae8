"""How many collectives run, and that ranks which saw different things still meet in them."""

import torch

from tests.distributed.cases.common import OUTSIDE_TP, SCALARS, STEPS
from tests.distributed.cases.exchange import Experts, routed_batches
from tests.distributed.launches import cases
from tests.distributed.model import SAMPLES, global_batches
from tests.distributed.plain import PlainRun, assert_vectors, expected, only, part, pooled

DUE = (0, 3)
BEFORE_TRAINING = ("on_fit_start", "on_train_start")


def in_training(added):
    return {(step, hook): count for (step, hook), count in added.items() if hook not in BEFORE_TRAINING}


@cases("collectives")
def test_a_due_hook_runs_at_most_three_collectives_and_idle_steps_and_exceptions_none(outcome):
    added, *others = (seen["all"] for seen in outcome.returned)
    assert all(other == added for other in others)
    assert max(added.values()) <= 3
    assert {step for step, _ in in_training(added)} == set(DUE)


@cases("collectives")
def test_weights_and_gradients_travel_only_when_they_are_sharded(outcome):
    wanted = set() if outcome.folder.name.endswith("ddp") else {(step, "on_before_optimizer_step") for step in DUE}
    assert set(in_training(outcome.returned[0]["weights"])) == wanted


@cases("experts")
def test_an_expert_with_no_tokens_on_a_rank_has_the_values_of_the_others(outcome):
    steps = PlainRun(Experts).train(routed_batches()).steps
    for source in ("output", "output_grad", "grad"):
        tensors = {step: only(r"experts\.\d", seen[source]) for step, seen in enumerate(steps)}
        assert part(outcome.series, source, SCALARS) == expected(source, SCALARS, tensors, total=False)
    for channels in outcome.returned:
        assert_vectors(channels, only(r"experts\.\d", pooled([seen["output"] for seen in steps])), -1)


@cases("experts")
def test_each_rank_names_the_experts_that_it_did_not_call(outcome):
    first, second = (" ".join(outcome.warnings(rank)) for rank in range(2))
    assert all("experts.2" in warnings and "not called on this rank" in warnings for warnings in (first, second))
    assert "experts.1" in first
    assert "experts.1" not in second


@cases("lost_gradient")
def test_a_gradient_that_one_rank_lacks_leaves_the_other_tensors_true(outcome):
    gradients = PlainRun().train(global_batches(1)).steps[0]["grad"]
    del gradients["net.stem.weight"]
    found = outcome.series
    for key, values in expected("grad", ["l2", "count"], {0: gradients}, total=False).items():
        assert found[key][0] == values[0]
        assert list(found[key]) == list(range(STEPS))


@cases("failing_function")
def test_a_stat_that_raises_on_one_rank_is_in_that_ranks_log_and_stops_nobody(outcome):
    assert outcome.returned == [STEPS, STEPS]
    assert not any("only here" in warning for warning in outcome.warnings(0))
    assert sum("only here" in warning for warning in outcome.warnings(1)) == 1
    steps = PlainRun().train(global_batches(STEPS)).steps
    heads = {step: only("head", seen["output"]) for step, seen in enumerate(steps)}
    means = expected("own", ["mean"], heads, total=False)["own/mean/net.head"]
    assert outcome.series == expected("output", ["l2"], heads, total=False) | {"own/average/net.head": means}


@cases("uneven")
def test_ranks_may_have_different_numbers_of_validation_batches(outcome):
    first, *rest = global_batches(3)
    outputs = PlainRun().outputs([first, torch.cat([batch[: SAMPLES // 2] for batch in rest])])
    found = part(outcome.series, "validation", SCALARS)
    (step,) = found["validation/count/total"]
    assert found == expected("validation", SCALARS, {step: only(OUTSIDE_TP, outputs)})
