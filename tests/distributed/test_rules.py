"""Rules decide once for all ranks, and what monitors remember fits any number of them."""

from itertools import pairwise

import pytest
import torch

from tests.distributed.cases.common import ALONE, BLOCKS, STEPS
from tests.distributed.cases.rules import CLIP_AT, two_epochs
from tests.distributed.launches import cases
from tests.distributed.model import Net, global_batches
from tests.distributed.plain import PlainRun, assert_vectors, expected, only, part, pooled
from tests.support import reference
from tests.support.training import series


@cases("skip")
def test_what_one_rank_sees_makes_all_ranks_skip(outcome):
    for states in outcome.returned:
        unchanged = [all(map(torch.equal, before, after)) for before, after in pairwise(states)]
        assert unchanged == [True, False, True, False]
        assert all(tensor.isfinite().all() for tensor in states[-1])


@cases("skip")
def test_a_firing_on_activations_names_the_rank(outcome):
    # Ranks that share a batch under tensor parallel are spoken for by the first of them.
    rank = len(outcome.returned) - (2 if "tp" in outcome.folder.name else 1)
    firings = {(firing["monitor"], firing["step"]): firing for firing in outcome.firings}
    assert firings["big", 1]["rank"] == rank
    assert [step for monitor, step in firings if monitor == "nan"] == [3]
    assert all(firing["skipped"] for firing in firings.values())


@cases("clip")
def test_all_ranks_clip_by_the_norm_of_the_whole_model(outcome):
    steps = PlainRun().train(global_batches(STEPS), max_norm=CLIP_AT).steps
    norms = {step: seen["norm"] for step, seen in enumerate(steps)}
    assert min(norms.values()) > CLIP_AT
    assert outcome.series["clip/l2/total"] == pytest.approx(norms, rel=1e-4)
    clipped = {step: seen["grad"] for step, seen in enumerate(steps)}
    assert part(outcome.series, "clipped", ["l2"]) == expected("clipped", ["l2"], clipped, total=False)


@cases("loss")
def test_a_bad_loss_on_one_rank_ends_the_run_on_all_at_the_same_step(outcome):
    for (error, message), steps in outcome.returned:
        assert steps == [0, 1, 2]
        if outcome.folder.name == "loss-raise":
            assert error == "MonitorError"
            assert "on rank 1" in message
    assert [(firing["step"], firing["rank"]) for firing in outcome.firings] == [(2, 1)]


def assert_uninterrupted(found, channels):
    steps = PlainRun().train(global_batches(STEPS) * 2).steps
    last = len(steps) - 1
    norms = [reference.value("l2", *(t for (t,) in seen["grad"].values())) for seen in steps]
    averages = {step: sum(norms[:step]) / step for step in range(1, len(steps))}
    assert found["history/l2_avg/total"] == pytest.approx(averages, rel=1e-4)

    outputs = pooled([seen["output"] for seen in steps])
    gradients = [t for seen in steps for (t,) in seen["grad"].values()]
    for monitor, stats, tensors in [
        ("pooled", ["count", "l2", "std", "p50"], outputs["net.head"]),
        ("gradients", ["count", "l2"], gradients),
    ]:
        wanted = expected(monitor, stats, {last: {"total": tensors}}, total=False)
        assert {key: {last: values[last]} for key, values in part(found, monitor, stats).items()} == wanted
    assert_vectors(channels, only(BLOCKS, outputs), -1)


@cases("two_epochs")
def test_saving_a_checkpoint_changes_no_value(outcome):
    assert_uninterrupted(outcome.series, outcome.returned[0])


@cases("two_epochs")
def test_one_process_resumes_what_two_began(outcome, tmp_path):
    channels = two_epochs(ALONE, outcome.folder / "first.ckpt")
    assert_uninterrupted(series(tmp_path), channels)


@cases("resumed")
def test_four_processes_resume_what_one_began(outcome):
    assert_uninterrupted(outcome.series, outcome.returned[0])


@cases("resumed")
def test_a_hook_before_the_start_of_training_reads_whole_parameters(outcome):
    assert list(outcome.series["loaded/count/total"].values()) == [sum(p.numel() for p in Net().parameters())]
