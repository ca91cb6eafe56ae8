"""One event, one finding: where and when it began, its cause before its symptom, and what later readings refute."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import monitorkit
from monitorkit import MonitorOrchestrator
from monitorkit.report.explain import verdicts
from tests.support.simulated import on_device
from tests.support.training import Net, Spy, Task, batches, fit, warnings_in


def train(presets, steps, disturb=lambda step, model, optimizer: 1, overrides=(), optimizer=torch.optim.AdamW):
    """`disturb` may change anything before a step, and returns the factor of its loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer, factor = optimizer(model.parameters(), lr=3e-3), 1

    def loss_of(x):
        return (model(x) - x[:, :1]).square().mean() * factor

    with monitorkit.attach(model, optimizer, presets, overrides, step=loss_of, on_error="raise") as monitor:
        for step, x in enumerate(batches(steps, (64, 4))):
            factor = disturb(step, model, optimizer) or 1
            (loss := monitor.step(x)).backward()
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
    return monitorkit.findings(monitor.run_dir)


def test_evidence_travels_with_its_value_although_that_lands_a_step_late(device):
    def with_dropout():
        net = Net()
        net.h[0].act = nn.Dropout(0.1)
        return net

    slip = Spy("on_train_batch_start", lambda task: task.net.h[0].act.train(task.global_step != 2))
    orchestrator = MonitorOrchestrator.from_preset("base", ["+monitors=[eval_mode]", "monitors.eval_mode.every=1"])
    fit(orchestrator, Task(with_dropout), batches(5), callbacks=[slip], **on_device())
    (finding,) = monitorkit.findings(orchestrator.run_dir)
    assert (finding["step"], finding["layer"]) == (2, "net.h.0.act")
    assert finding["text"].startswith("net.h.0.act is in eval mode")


def test_a_finding_names_every_place_and_the_step_at_which_the_trouble_began_there(caplog):
    def grow(step, model, optimizer):
        for onset, block in ((3, model.h[1]), (11, model.h[0])):
            if step == onset:
                block.norm.bias.data[0] = 50

    rule = {"when": {"above": 10, "patience": 4}, "then": "report", "layers": "norm.bias", "group_by": "module"}
    (finding,) = train({"m": {"source": "param", "stats": "max", **rule}}, 20, grow)
    assert (finding["step"], finding["places"], finding["count"]) == (3, {"h.1.norm": 3, "h.0.norm": 11}, 14)
    assert "first seen at step 3" in finding["text"]
    assert "also seen in h.0.norm from step 11" in finding["text"]
    assert [warning.split()[3] for warning in warnings_in(caplog)] == ["6", "14"]


def set_rate(rate_at):
    return lambda step, model, optimizer: optimizer.param_groups[0].update(lr=rate_at(step))


@pytest.mark.parametrize("preset", ["flight_recorder", "autopsy"])
def test_a_jump_of_the_learning_rate_is_named_and_no_layer_is(preset):
    (finding,) = train(preset, 44, set_rate(lambda step: 3e-3 if step < 40 else 0.9))
    assert (finding["kind"], finding["step"], finding["layer"]) == ("spike", 40, None)
    assert finding["text"].startswith("At step 40 the learning rate jumped from 0.003 to 0.9.")


def test_a_warm_up_is_not_blamed_for_a_spike_within_it():
    def warm_up_and_spike(step, model, optimizer):
        set_rate(lambda step: 1e-4 * step)(step, model, optimizer)
        return 1e4 if step == 12 else 1

    (finding,) = train("flight_recorder", 20, warm_up_and_spike)
    assert finding["step"] == 12
    assert "learning rate" not in finding["text"]


def spoil_state(step, model, optimizer):
    if step == 3:
        optimizer.state[model.head.weight]["exp_avg_sq"][0, 0] = math.nan


def spoil_weight(step, model, optimizer):
    if step == 4:
        model.head.weight.data[0, 0] = math.nan


@pytest.mark.parametrize(
    ("disturb", "step", "words"),
    [
        (spoil_state, 3, "The optimizer's exp_avg_sq for it is not finite"),
        (set_rate(lambda step: math.inf if step == 3 else 3e-3), 3, "The learning rate was infinite"),
        (spoil_weight, 4, "that step's update made it so, or code that ran after it"),
    ],
)
def test_a_nan_weight_is_blamed_on_the_update_as_far_as_the_evidence_goes(disturb, step, words):
    (finding,) = train("autopsy", 6, disturb)
    assert finding["step"] == step
    assert words in finding["text"]


@pytest.mark.parametrize(
    ("factors", "steps", "severity"),
    [
        ({150: 60}, 170, "note"),
        ({150: 60, 175: 60}, 190, "note"),
        ({150: 60}, 152, "warning"),  # nothing shows that it has passed
        ({150: 1e5}, 170, "warning"),  # far beyond what this data has ever given
        ({150: 60, 151: 60, 152: 60}, 170, "warning"),
        ({150: 60} | dict.fromkeys(range(151, 170), 12), 170, "warning"),  # it stays high, just under the limit
    ],
)
def test_a_spike_is_a_note_only_if_it_was_lone_and_did_no_harm(caplog, factors, steps, severity):
    (finding,) = train("flight_recorder", steps, lambda step, *_: factors.get(step))
    assert (finding["kind"], finding["severity"]) == ("spike", severity)
    assert finding["incidents"]
    if severity == "note":
        assert "did no harm that was seen" in finding["text"]
        assert not warnings_in(caplog)


@pytest.mark.parametrize(("until", "severity"), [(40, "warning"), (30, "note")])
def test_health_finds_a_divergence_and_later_readings_can_refute_it(until, severity):
    found = train("health", 40, lambda step, *_: 1e6 if 10 <= step < until else 1, ["monitorkit.every=2"])
    assert [(x["kind"], x["severity"], x["step"]) for x in found] == [("diverging", severity, 11)]


def test_the_divergence_rule_can_be_tuned():
    loosened = [f"monitors.diverged_{name}.when.drift=1e9" for name in ("loss", "gradients")]
    assert not train("health", 40, lambda step, *_: 1e6 if step >= 10 else 1, ["monitorkit.every=2", *loosened])


class Spikes(Task):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1e5 if self.global_step in self.at else 1)


def resume(first_spikes, second_spikes):
    def launch(spikes, **options):
        orchestrator = MonitorOrchestrator.from_preset("flight_recorder")
        saver = ModelCheckpoint("saved", "at", every_n_train_steps=30)
        fit(
            orchestrator,
            Spikes(spikes),
            batches(50),
            callbacks=[saver],
            enable_checkpointing=True,
            max_steps=50,
            **options,
        )
        return orchestrator.run_dir

    launch(first_spikes)
    return launch(second_spikes, ckpt_path="saved/at.ckpt")


def test_a_finding_of_steps_that_a_resume_abandoned_is_a_note_that_says_so():
    (finding,) = monitorkit.findings(resume([40], []))
    assert (finding["severity"], finding["is_abandoned"], finding["step"]) == ("note", True, 40)
    assert finding["text"].startswith("In an attempt that was abandoned for a resume from step 30")


def test_an_incident_that_a_resume_meets_again_is_listed_once():
    launch = resume([40], [40])
    (finding,), (verdict,) = monitorkit.findings(launch), verdicts(launch)
    assert (finding["severity"], finding["incidents"]) == ("warning", [verdict["folder"]])
    assert verdict["folder"].startswith(str(launch))


def test_a_resumed_runs_own_verdict_counts_what_was_found_before_its_checkpoint(capsys):
    launch = resume([20], [])
    assert capsys.readouterr().out.count("Found 1 warning.") == 2
    assert [finding["step"] for finding in monitorkit.findings(launch)] == [20]


def test_harmless_spikes_leave_room_for_the_incident_that_matters(caplog):
    factors = dict.fromkeys(range(170, 290, 16), 25) | {300: 1e5}
    (finding,) = train("flight_recorder", 310, lambda step, *_: factors.get(step))
    assert (finding["severity"], finding["step"], len(finding["incidents"])) == ("warning", 300, 6)
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Incident at step 300")
