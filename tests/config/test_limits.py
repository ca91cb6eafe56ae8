"""Past a stated limit, a quick and clear refusal."""

import math

import pytest
from torch import nn

from monitorkit import ConfigError, MonitorOrchestrator
from monitorkit.incidents import recorder
from tests.support.training import Task, batches, fit, warnings_in


def plan(monitor, layers=1, name="layer"):
    model = nn.ModuleDict({f"{name}{i}": nn.Linear(1, 1, bias=False) for i in range(layers)})
    return MonitorOrchestrator({"m": {"source": "param", "to": "file"} | monitor}).describe(model)


def test_a_window():
    assert plan({"stats": "l2_avg", "window": 1_000_000})
    with pytest.raises(ConfigError, match=r"monitors\.m\.window = 1000001: .* at most 1,000,000"):
        plan({"stats": "l2_avg", "window": 1_000_001})


def test_the_readings_of_all_groups_together():
    assert plan({"stats": "l2_avg", "window": 1_000_000, "group_by": "tensor"}, layers=134)
    with pytest.raises(ConfigError, match="for 135 groups that is 135,000,000 readings"):
        plan({"stats": "l2_avg", "window": 1_000_000, "group_by": "tensor"}, layers=135)


def test_sketches():
    with pytest.raises(ConfigError, match=r"8,193 sketches of 256 KiB.* the limit is 8,192"):
        plan({"stats": "p50", "group_by": "tensor"}, layers=8193)


@pytest.mark.parametrize("field", ["layers", "exclude", "group_by"])
def test_a_regex_that_backtracks_without_end(field):
    with pytest.raises(ConfigError, match=rf"monitors\.m\.{field} = .* still searching"):
        plan({"stats": "l2", field: r"^(a|aa|\w)+$"}, name="a" * 60)


def test_an_incident_keeps_the_newest_steps_that_fit(monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MOST_ROWS", 200)
    orchestrator = MonitorOrchestrator.from_preset("flight_recorder")
    fit(orchestrator, Task(), [*batches(8), batches(1)[0] * math.nan])
    assert "so it gets the last 3 steps and not 50" in warnings_in(caplog)[0]
    assert "the batch was already non-finite" in warnings_in(caplog)[1]
