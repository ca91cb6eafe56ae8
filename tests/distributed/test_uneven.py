"""An observer never ends a distributed job."""

import pytest

from monitorkit.report.status import read_status
from tests.distributed.launches import cases
from tests.steps.loops import NORM


@cases("joined")
def test_under_join_each_rank_runs_to_its_end_and_the_record_says_what_it_covers(outcome):
    (error, norms), (other_error, other_norms) = outcome.returned
    assert (error, other_error, len(norms), len(other_norms)) == ("", "", 25, 35)
    assert outcome.series[NORM] == pytest.approx(norms, rel=1e-5)
    assert [text for text in read_status(outcome.folder).assessment.caveats if "join" in text]


@cases("joined_loss_guard")
def test_under_join_a_guard_on_what_differs_between_the_ranks_is_refused(outcome):
    assert all("join" in error for error, _ in outcome.returned)


@cases("failing_check")
def test_a_check_that_fails_on_one_rank_is_called_blind_and_training_goes_on(outcome):
    assert outcome.returned == [39, 39]
    assert "failed on another rank" in read_status(outcome.folder).assessment.blind["repeated_batches"]
    assert (
        "repeated_batches has failed: RuntimeError: unreadable" in next(outcome.folder.rglob("rank1.log")).read_text()
    )


@cases("two_optimizers")
def test_two_optimizers_that_were_not_given_have_one_total_and_one_skip_on_all_ranks(outcome):
    assert outcome.series[NORM] == pytest.approx(outcome.returned[0][0], rel=1e-5, nan_ok=True)
    assert [moved for _, moved in outcome.returned] == [[True, True, False, True]] * 2
