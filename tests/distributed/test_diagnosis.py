import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import monitorkit
from monitorkit.formats import WEIGHTS
from monitorkit.report.explain import verdicts
from tests.distributed.cases.common import ALONE
from tests.distributed.cases.diagnosis import modern, optimizer_work, own_loop
from tests.distributed.launches import cases
from tests.support.faults import assert_identical
from tests.support.processes import REPO, loopback, run_recipe
from tests.support.training import series


@cases("optimizer_work")
def test_updates_and_optimizer_state_are_those_of_one_process(outcome, tmp_path):
    optimizer_work(ALONE)
    assert outcome.series == {key: pytest.approx(values, rel=1e-4) for key, values in series(tmp_path).items()}


@cases("incident")
def test_a_fault_on_one_rank_of_two_is_blamed_on_it(outcome):
    found = [(x["step"], x["layer"], x["phase"], x["rank"]) for x in verdicts(outcome.folder)]
    assert found == [(2, "net.h.1.act", "forward", 1)]


def test_a_rank_that_raises_is_named_and_not_the_one_that_lost_it(tmp_path):
    run_recipe(REPO / "tests/distributed/crash.py", env=loopback() | {"PYTHONPATH": str(REPO)})
    (verdict,) = verdicts(tmp_path)
    assert verdict["rank"] == 1
    assert "corrupt sample" in verdict["text"]


@cases("autopsy")
def test_a_replay_names_the_rank_the_op_and_the_sample_and_leaves_no_trace(outcome):
    assert [(x["rank"], x["op"], x["samples"]) for x in verdicts(outcome.folder)] == [(1, "sqrt", [1])]
    assert outcome.returned == [True, True]


@cases("autopsy_on_4")
def test_so_it_does_under_hybrid_sharding(outcome):
    assert [(x["rank"], x["op"], x["samples"]) for x in verdicts(outcome.folder)] == [(2, "sqrt", [1])]
    assert outcome.returned == [True] * 4


@cases("failing_replay")
def test_a_rank_whose_replay_fails_goes_on_lending_its_shards(outcome):
    (verdict,) = verdicts(outcome.folder)
    failed = json.loads(next(outcome.folder.rglob(f"rank{outcome.folder.name[-1]}.json")).read_text())
    assert "only in a replay" in failed["autopsy"]["text"]
    assert verdict["op"] == ("sqrt" if outcome.folder.name.endswith("0") else None)
    assert outcome.returned == [True, True]


@cases("mixed_precision")
def test_a_sharded_replay_keeps_fsdps_casts_and_saves_whole_weights(outcome):
    (verdict,) = verdicts(outcome.folder)
    assert (verdict["rank"], verdict["op"], verdict["samples"]) == (1, "sqrt", [3])
    assert_identical(load_file(Path(verdict["folder"], WEIGHTS)), outcome.returned[0])


@cases("declined")
def test_a_replay_that_would_need_the_other_ranks_is_declined(outcome):
    (verdict,) = verdicts(outcome.folder)
    assert "The step was not replayed" in verdict["text"]
    assert outcome.folder.name.partition("-")[2] in verdict["text"]
    assert outcome.returned == [True, True]


@cases("astray")
def test_the_doctor_finds_ranks_that_share_their_batches_and_not_their_weights(outcome):
    found = [(x["kind"], x["layer"]) for x in monitorkit.findings(outcome.folder) if x["severity"] != "note"]
    assert found == [("replica_drift", "net.head.bias"), ("repeated_batches", None)]


@cases("sound")
def test_the_doctor_finds_nothing_in_a_sound_run_on_several_ranks(outcome):
    assert [x for x in monitorkit.findings(outcome.folder) if x["kind"] != "data_bound"] == []
    assert outcome.warnings() == []


@cases("modern")
def test_slices_drift_and_loads_are_those_of_one_process_and_spectra_are_or_give_a_reason(outcome, tmp_path):
    modern(ALONE)
    expected = {key: pytest.approx(steps, rel=1e-4, abs=1e-7) for key, steps in series(tmp_path).items()}
    if "fsdp" in outcome.folder.name:
        del expected["spectra/spectral_norm/total"]
        assert "spectra is off" in outcome.warnings()[0]
    assert outcome.series == expected


@cases("own_loop")
def test_a_plain_loop_on_two_ranks_logs_and_skips_as_on_one(outcome, tmp_path):
    own_loop(None)
    expected = series(tmp_path)
    assert outcome.series == {key: pytest.approx(x, rel=1e-4, abs=1e-6, nan_ok=True) for key, x in expected.items()}
    assert expected["skip_nonfinite/fired/total"][3] == 1
    (verdict,) = verdicts(outcome.folder)
    assert (verdict["op"], verdict["samples"]) == ("sqrt", [3])
