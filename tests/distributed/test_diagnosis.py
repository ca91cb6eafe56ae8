import pytest

from monitorkit.report.explain import verdicts
from tests.distributed.cases.common import ALONE
from tests.distributed.cases.diagnosis import optimizer_work
from tests.distributed.launches import cases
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
