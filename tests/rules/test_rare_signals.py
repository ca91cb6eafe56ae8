"""`above_peak`: a rare signal is learnt, and a corrupt batch is not."""

import math

import pytest
import torch

from monitorkit import ConfigError, MonitorError, MonitorOrchestrator
from tests.support.faults import Scripted, firings, script, shipped
from tests.support.simulated import on_device
from tests.support.training import fit, make_trainer, warnings_in

CALM = [1.0] * 20


def guarded(after=15):
    overrides = [f"monitors.skip_spikes.when.after={after}", "~monitors.loss_spikes"]
    return MonitorOrchestrator.from_preset("guarded", overrides, on_error="raise")


def skipped(sizes, orchestrator=None, task=None, **options):
    orchestrator = orchestrator or guarded()
    fit(orchestrator, task or Scripted(), script(*sizes), **options)
    return sorted({x["step"] for x in firings(orchestrator) if x["skipped"]})


RECURRING = [*([1.0] * 9 + [30.0]) * 6]


def test_a_signal_that_recurs_from_the_start_is_never_skipped_where_the_bare_monitor_skips_it():
    assert skipped(RECURRING, guarded(after=35)) == []
    assert skipped(RECURRING, shipped("skip_spikes", when__after=35)) == [39, 49, 59]


def test_a_signal_that_begins_later_is_learnt_after_ten_of_its_batches():
    assert skipped([*CALM, *[1.0, 1.0, 1.0, 30.0] * 20]) == list(range(23, 63, 4))


@pytest.mark.parametrize("early", [1.0, 1e3, 1e6])
def test_one_early_spike_does_not_hide_a_later_one(early):
    assert skipped([1.0, 1.0, 1.0, 1.0, early, *CALM, *CALM, *CALM, *CALM, *CALM, *CALM, 100.0]) == [125]


@pytest.mark.parametrize("size", [1e3, 1e6])
def test_corrupt_batches_are_skipped_however_often_they_come(size):
    assert skipped([*CALM, *[size, 1.0] * 30]) == list(range(20, 80, 2))


def test_millionfold_batches_before_the_rule_is_armed_do_not_become_the_peak():
    assert skipped([*[1.0] * 4, *[1e6, 1.0] * 4, *CALM, 1e6]) == [32]


def test_endless_millionfold_batches_end_the_run_where_a_modest_rise_is_a_new_level():
    assert skipped([*CALM, *[50.0] * 20])[-1] < 30
    with pytest.raises(MonitorError, match="skipped steps in a row"):
        skipped([*CALM, *[1e6] * 20])


@pytest.mark.usefixtures("device")
def test_a_fused_optimizer_on_a_device_decides_the_same():
    sizes = [*CALM, 1e6, 1.0, *[1.0, 1.0, 30.0] * 12, 1e3]
    on_host, fused = Scripted(torch.optim.Adam), Scripted(lambda x: torch.optim.Adam(x, fused=True))
    assert skipped(sizes, task=fused, **on_device()) == skipped(sizes, task=on_host)
    torch.testing.assert_close(fused.net["w"].cpu(), on_host.net["w"])


def test_a_resumed_run_remembers_the_peak(tmp_path):
    first = make_trainer(guarded(after=35))
    first.fit(Scripted(), torch.utils.data.DataLoader(script(*RECURRING), batch_size=None))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    assert skipped([30.0, 1.0, 100.0], guarded(after=35), ckpt_path=tmp_path / "saved.ckpt", max_epochs=2) == [62]


def test_above_peak_needs_above():
    monitor = {"source": "grad", "stats": "l2", "when": {"above_peak": 3}, "then": "skip_step"}
    with pytest.raises(ConfigError, match="in a rule that has `above`"):
        fit({"m": monitor})


@pytest.mark.parametrize(("period", "warnings"), [(8, 1), (25, 0)])
def test_a_guard_that_skips_a_large_share_says_so(period, warnings, caplog):
    skipped([*[1.0] * (period - 1), math.nan] * (100 // period), shipped("skip_nonfinite"))
    assert sum("has skipped 6 of the last" in text for text in warnings_in(caplog)) == warnings


def test_a_level_change_with_a_nan_in_it_is_survived():
    sizes = [*CALM, *[10.0] * 4, math.nan, *[10.0] * 20]
    assert skipped(sizes)[-1] < 32
