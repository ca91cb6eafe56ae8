import pickle

import pytest
from omegaconf import OmegaConf

from monitorkit.config.parse import parse_config

PLAIN = {"source": "grad", "stats": ["l2"], "every": 1000, "layers": ["0"], "group_by": ["block"], "optional": True}


def spec_of(fields):
    config = parse_config({"m": fields}, {})
    assert not config.faults
    return config.monitors[0]


@pytest.mark.parametrize(
    "spelling",
    [
        {"every": "1000"},
        {"every": 1e3},
        {"every": "1e3"},
        {"every": " 1_000 "},
        {"stats": "L2"},
        {"stats": ("l2", "l2.0")},
        {"source": "Grad "},
        {"layers": 0},
        {"group_by": "Block"},
        {"optional": "yes"},
        {"exclude": None, "stop": None},
    ],
)
def test_ordinary_spellings_mean_the_same(spelling):
    assert spec_of(PLAIN | spelling).resolved() == spec_of(PLAIN).resolved()


def test_a_dictconfig_is_read_like_plain_dicts():
    cfg = OmegaConf.create({"n": 1000, "m": PLAIN | {"every": "${n}"}})
    assert spec_of(cfg.m).resolved() == spec_of(PLAIN).resolved()


def test_a_broken_interpolation_is_a_fault_with_its_path():
    (fault,) = parse_config(OmegaConf.create({"m": PLAIN | {"every": "${nowhere}"}}), {}).faults
    assert fault.path == "monitors.m.every"
    assert "nowhere" in fault.problem


def test_a_spec_survives_pickling_and_its_resolved_form():
    spec = spec_of(PLAIN | {"stats": ["l3", "rms/param.rms"], "group_by": ["total", r"h\.(\d)"]})
    assert pickle.loads(pickle.dumps(spec)).resolved() == spec_of(spec.resolved()).resolved() == spec.resolved()


def test_a_null_monitor_is_off():
    assert parse_config({"m": None}, {}).monitors == ()
