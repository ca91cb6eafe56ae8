import pytest

from monitorkit import ConfigError, MonitorOrchestrator
from tests.support.training import Spy, Task, fit, weights

GOOD = {"source": "grad", "stats": ["l2"]}


def message(monitors, **options):
    with pytest.raises(ConfigError) as caught:
        MonitorOrchestrator(monitors, **options).describe(Task())
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"evry": 5}, "monitors.m.evry = 5: unknown field. Did you mean every"),
        ({True: "setup"}, "unknown field. Did you mean hook"),
        ({"stats": ["l2", "absmx"]}, "monitors.m.stats = 'absmx': unknown stat 'absmx'. Did you mean absmax"),
        ({"stats": "l1,l2"}, "A list needs brackets"),
        ({"stats": []}, "expected at least one entry"),
        ({"stats": "l0"}, "must be above 0"),
        ({"stats": "rms/parm.rms"}, "unknown source 'parm'. Did you mean param"),
        ({"stats": None}, "monitors.m.stats = None: this field is required"),
        ({"source": "grads"}, "monitors.m.source = 'grads': unknown source. Did you mean grad"),
        ({"hook": "on_after_backwards"}, "unknown hook. Did you mean on_after_backward"),
        ({"hook": "on_before_backward"}, "grad does not exist at this hook. It does at: on_before_optimizer_step, "),
        ({"source": "param", "stats": "grad.l2", "hook": "on_train_start"}, "grad does not exist at this hook"),
        ({"layers": "h.(0"}, "monitors.m.layers = 'h.(0': not a valid regex"),
        ({"layers": "*.fc"}, "Write .* for a wildcard"),
        ({"layers": "haed"}, "monitors.m.layers = 'haed': matches no parameter. Nearest names: net.head.weight"),
        ({"layers": ["head", "haed"]}, "monitors.m.layers = 'haed': matches no parameter"),
        ({"types": "Lineer"}, "Did you mean Linear"),
        ({"exclude": "net"}, "leaves no parameter"),
        ({"source": "buffer"}, "the model has no buffer"),
        ({"source": "buffer", "trainable": True, "optional": True}, "applies to parameters"),
        ({"group_by": "blocks"}, "Did you mean block"),
        ({"group_by": "(nowhere)"}, "captures nothing"),
        ({"every": 0}, "monitors.m.every = 0: expected a whole number, 1 or more"),
        ({"every": 2.5}, "expected a whole number"),
        ({"every": True}, "expected a whole number"),
        ({"every": 4, "log_every": 6}, "must be a multiple of every (4)"),
        ({"start": 5, "stop": 5}, "the monitor never runs"),
        ({"optional": "perhaps"}, "expected true or false"),
        ({"hook": "on_train_end", "over": "run"}, "one-off hook"),
    ],
)
def test_a_fault_names_its_path_its_value_and_the_way_out(fields, expected):
    text = message({"m": GOOD | fields})
    assert expected in text
    assert "found 1 fault in" in text


def test_too_many_keys_names_the_largest_monitor():
    text = message({"few": GOOD, "many": GOOD | {"group_by": "tensor"}}, max_keys=12)
    assert "max_keys = 12: the monitors would log 13 keys: many (12), few (1)" in text


def test_tuning_a_misspelt_monitor_suggests_the_shipped_one():
    assert "Did you mean grad_norm" in message({"grad_nrom": {"every": 1}})


@pytest.mark.parametrize("monitors", [["grad_norm"], {"m": "grad_norm"}, {"a/b": GOOD}])
def test_malformed_monitors_are_explained(monitors):
    assert "found 1 fault in" in message(monitors)


def test_one_error_lists_every_fault_before_the_first_step():
    monitors = {"a": GOOD | {"every": 0, "layers": "nowhere"}, "b": GOOD | {"stats": "lx"}, "c": GOOD, "d": GOOD}
    steps = Spy("on_train_batch_start", weights)
    with pytest.raises(ConfigError) as caught:
        fit(MonitorOrchestrator(monitors, max_keys=1, on_error="ignore"), callbacks=[steps])
    paths = [line.split()[0] for line in str(caught.value).splitlines()[1:]]
    assert sorted(paths) == [
        "callbacks.monitorkit.max_keys",
        "callbacks.monitorkit.on_error",
        "monitors.a.every",
        "monitors.a.layers",
        "monitors.b.stats",
    ]
    assert not steps.seen
