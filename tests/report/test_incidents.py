"""Faults planted between logged steps, and the blame that each gets."""

import json
import math

import pytest
import torch
from lightning.pytorch.loggers import WandbLogger
from safetensors.torch import load_file
from torch import nn

from monitorkit import MonitorError, MonitorOrchestrator
from monitorkit.cli import main
from monitorkit.findings.origin import find_origin
from monitorkit.incidents.ring import Ring
from monitorkit.report.explain import explain, verdicts
from tests.support.faults import Scripted, assert_identical, script
from tests.support.simulated import on_device
from tests.support.training import ListLogger, Spy, Task, TwoOptimizers, batches, fit, with_scaler
from tests.support.wandb_file import read_run

STEP = 13


def recorder(*overrides, **options):
    return MonitorOrchestrator.from_preset("flight_recorder", overrides, on_error="raise", **options)


def blamed(task=None, data=None, orchestrator=None, **options):
    orchestrator = orchestrator or recorder()
    fit(orchestrator, task, data or batches(16), **options)
    found = json.loads(explain(orchestrator.run_dir, as_json=True))
    return [(verdict["step"], verdict["layer"], verdict["phase"], verdict["rank"]) for verdict in found]


def with_act(function):
    """A task whose second block calls `function` on its activation at `STEP`."""
    task = Task()

    class Faulty(nn.Module):
        def forward(self, x):
            return function(x) if task.global_step == STEP else x.relu()

    task.net.h[1].act = Faulty()
    return task


def test_a_fault_in_a_forward_pass():
    assert blamed(with_act(torch.log)) == [(STEP, "net.h.1.act", "forward", 0)]


def test_a_fault_in_a_backward_pass():
    assert blamed(with_act(lambda x: (x * 0).sqrt())) == [(STEP, "net.h.1.act", "backward", 0)]


def test_a_fault_between_modules_goes_to_their_parent():
    task = Task()
    block = task.net.h[0]
    block.forward = lambda x: x + block.act(block.fc(block.norm(x)) / (task.global_step != STEP))
    assert blamed(task) == [(STEP, "net.h.0", "forward", 0)]


def test_a_fault_in_the_loss():
    class Divides(Task):
        def loss(self, batch):
            return super().loss(batch) / (self.global_step != STEP)

    assert blamed(Divides()) == [(STEP, None, "forward", 0)]


def test_a_weight_that_was_already_bad():
    def spoil(task):
        if task.global_step == STEP:
            task.net.h[0].fc.bias.data[0] = math.inf

    assert blamed(callbacks=[Spy("on_train_batch_end", spoil)]) == [(STEP, "net.h.0.fc.bias", "weights", 0)]


def test_a_bad_batch_is_named_with_its_micro_batch_and_saved_on_request():
    data, orchestrator = batches(12), recorder(save_batch=True)
    data[7][0, 0] = math.nan
    states = Spy("on_train_batch_start", lambda task: torch.get_rng_state())
    assert blamed(None, data, orchestrator, accumulate_grad_batches=3, callbacks=[states]) == [(2, None, "input", 0)]
    (verdict,) = verdicts(orchestrator.run_dir)
    assert "At step 2, micro-batch 1, the batch was already non-finite." in verdict["text"]
    saved = load_file(f"{verdict['folder']}/rank0.safetensors")
    torch.testing.assert_close([saved["1.batch"], saved["1.rng.cpu"]], [data[7], states.seen[7]], equal_nan=True)


def test_a_rule_that_looks_rarely_is_traced_back_to_the_first_bad_step():
    orchestrator = recorder("~monitors.incident_on_loss", "monitors.incident_on_grad.every=10")
    assert blamed(with_act(torch.log), batches(20), orchestrator) == [(STEP, "net.h.1.act", "forward", 0)]


def test_a_finite_spike_ranks_the_layers():
    orchestrator = recorder()
    assert blamed(with_act(lambda x: x * 300), None, orchestrator) == [(STEP, "net.h.1.act", "forward", 0)]
    (file,) = orchestrator.run_dir.glob("incidents/*/*")
    incident = json.loads(file.read_text())
    assert [x["layer"] for x in incident["origin"]["departures"]][:4] == ["net.h.1.act", "net.h.1", "net.h", "net.head"]
    assert (incident["version"], incident["lr"], incident["rule"]["threshold"]) == (1, 0.01, 20)


@pytest.mark.parametrize(("before", "blame"), [(4, (10, "a")), (9, (9, "b"))])
def test_an_early_rise_takes_the_blame_only_if_it_stands_out_from_the_layers_noise(before, blame):
    sizes = {"a": [1] * 10 + [100], "b": [1, 2, 1, 1, 1, 1, 1, 1, 1, before, 100]}
    frame = {"source": "output", "layer": [*sizes], "order": [0, 1], "micro_batch": [0, 0]}
    ring = [frame | {"step": step, "stats": {"max": [x[step] for x in sizes.values()]}} for step in range(11)]
    origin = find_origin(ring, 10, is_finite=True)
    assert (origin.step, origin.layer) == blame


@pytest.mark.parametrize("step", [8, 20, 45])
def test_weights_that_grow_from_zero_in_a_warm_up_are_not_blamed_for_a_spike(step):
    class WarmsUp(Task):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=1e-3)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: (k + 1) / 200)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    data = batches(step + 1)
    data[step] *= 1000
    orchestrator = recorder("monitors.incident_on_loss.when.above=1e3", "+monitors.incident_on_loss.window=5")
    assert blamed(WarmsUp(), data, orchestrator) == [(step, None, "input", 0)]


def test_a_spike_before_there_is_a_baseline_says_so():
    recorded = ("batch", "weights", "inputs", "outputs", "output_grads", "grads")
    orchestrator = recorder(*(f"+monitors.record_{name}.start=11" for name in recorded))
    assert blamed(with_act(lambda x: x * 300), None, orchestrator) == [(STEP, None, None, 0)]
    assert "Too few steps were recorded for a baseline" in explain(orchestrator.run_dir)


def test_missing_values_that_every_batch_has_are_no_suspect():
    task, data = with_act(torch.log), batches(16)
    task.loss = lambda batch: Task.loss(task, batch.nan_to_num())
    for batch in data:
        batch[0, 0] = math.nan
    assert blamed(task, data) == [(STEP, "net.h.1.act", "forward", 0)]


def test_a_bad_batch_is_still_blamed_after_an_earlier_one_was_skipped():
    data = batches(20)
    data[2][0, 0] = data[STEP][0, 0] = math.nan
    found = blamed(None, data, recorder("+monitors=[skip_nonfinite]"))
    assert found == [(2, None, "input", 0), (STEP, None, "input", 0)]


def test_an_input_that_was_not_recorded_is_not_called_finite():
    orchestrator = recorder("monitors.record_inputs.layers=stem")
    assert blamed(with_act(torch.log), None, orchestrator) == [(STEP, "net.h.1.act", "forward", 0)]
    assert "Its input was not recorded." in explain(orchestrator.run_dir)


def test_the_first_optimizers_gradient_comes_before_the_seconds_forward_pass():
    task = TwoOptimizers()
    task.net.stem.bias.register_hook(lambda gradient: gradient * (math.nan if task.global_step == 2 * STEP else 1))
    assert blamed(task) == [(STEP, "net.stem.bias", "backward", 0)]


def test_the_second_optimizers_loss_is_not_mixed_up_with_the_firsts_backward_pass():
    class Spoils(TwoOptimizers):
        def loss(self, batch):
            return super().loss(batch) * (math.nan if self.global_step == 2 * STEP + 1 else 1)

    orchestrator = recorder()
    assert blamed(Spoils(), None, orchestrator) == [(STEP, "net.head", "backward", 0)]
    assert "the loss gave net.head a non-finite gradient" in explain(orchestrator.run_dir)


def test_a_fault_in_the_step_itself_goes_to_the_root():
    task = Task()
    task.loss = lambda batch: Task.loss(task, batch / (task.global_step != STEP))
    assert blamed(task) == [(STEP, "root", "forward", 0)]


def test_any_path_of_an_incident_will_do_and_a_torn_one_does_not_hide_the_others():
    orchestrator = recorder("+monitors=[skip_nonfinite]")
    fit(orchestrator, Scripted(), script(math.nan, *[1] * 12, math.nan))
    first, second = sorted(orchestrator.run_dir.glob("incidents/*/rank0.json"))
    steps = [[x["step"] for x in verdicts(path)] for path in (first, first.parent, first.parents[1])]
    assert steps == [[0], [0], [0, STEP]]
    first.write_text(first.read_text()[:100])
    with pytest.warns(UserWarning, match="is not a monitorkit incident"):
        assert [x["folder"] for x in verdicts(orchestrator.run_dir)] == [str(second.parent)]


def test_a_spike_that_no_layer_explains_says_so():
    class Jumps(Task):
        def loss(self, batch):
            return super().loss(batch) + 1000 * (self.global_step == STEP)

    orchestrator = recorder()
    assert blamed(Jumps(), None, orchestrator) == [(STEP, None, None, 0)]
    assert "the evidence does not tell" in explain(orchestrator.run_dir)


class Masked(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(x.size(-1)) == 0, -math.inf)


def test_a_mask_and_a_scalers_overflow_are_no_incident_and_no_suspect():
    def make(task):
        task.net.h[0].act = nn.Sequential(Masked(), nn.Softmax(-1))
        return task

    overflows = with_scaler(init_scale=2.0**20)
    assert blamed(make(Task()), plugins=overflows) == []
    assert overflows[0].scaler.get_scale() < 2**20
    assert blamed(make(with_act(torch.log))) == [(STEP, "net.h.1.act", "forward", 0)]


def test_an_exception_leaves_an_incident_with_the_unfinished_step():
    orchestrator = recorder()
    with pytest.raises(ZeroDivisionError):
        fit(orchestrator, with_act(lambda x: 1 / 0), batches(16))
    text = explain(orchestrator.run_dir)
    assert "ZeroDivisionError at step 13" in text
    assert "The last thing seen was the input of net.h.1.act." in text


@pytest.mark.parametrize("then", ["[incident,raise]", "raise"])
def test_a_rule_that_raises_a_step_late_leaves_one_incident_with_the_batch_at_fault(device, then):
    orchestrator = recorder("~monitors.incident_on_grad", f"monitors.incident_on_loss.then={then}", save_batch=True)
    data = batches(16)
    with pytest.raises(MonitorError, match="At step 13 the loss was NaN"):
        fit(orchestrator, with_act(torch.log), data, **on_device())
    (folder,) = orchestrator.run_dir.glob("incidents/*")
    assert [(x["step"], x["layer"]) for x in verdicts(folder)] == [(STEP, "net.h.1.act")]
    assert torch.equal(load_file(folder / "rank0.safetensors")["0.batch"], data[STEP])


def test_a_device_that_has_died_still_leaves_the_cause(monkeypatch):
    def dead(*args, **kwargs):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(Ring, "frames", dead)
    orchestrator = recorder(save_batch=True)
    with pytest.raises(RuntimeError, match="device-side"):
        fit(orchestrator, with_act(dead), batches(16))
    assert "RuntimeError at step 13: device-side assert triggered\nThe device could not" in explain(
        orchestrator.run_dir
    )


@pytest.mark.filterwarnings("ignore:.*resuming from a checkpoint")
def test_the_command_finds_the_incident_that_a_resume_went_back_on_and_points_to_that_of_another_launch(capsys):
    def printed(*options):
        capsys.readouterr()
        main(["explain", ".", *options])
        return capsys.readouterr().out

    crashed = recorder()
    saver = Spy("on_train_epoch_end", lambda task: task.trainer.save_checkpoint(f"{task.global_step}.ckpt"))
    fit(crashed, with_act(torch.log), batches(8), max_epochs=2, callbacks=[saver])
    fit(recorder(), data=batches(8), max_epochs=2, ckpt_path="8.ckpt")
    assert [(x["step"], x["layer"]) for x in json.loads(printed("--json"))] == [(STEP, "net.h.1.act")]
    assert "The run was then resumed from step 8." in printed()

    fit(recorder())
    assert printed() == f"This launch has no incident. The latest that has one is {crashed.run_dir}\n"


def test_the_ring_is_bounded_and_silent_and_incidents_are_limited():
    logger, orchestrator = ListLogger(), recorder("+monitors=[skip_nonfinite]", "+monitors.skip_nonfinite.to=file")
    fit(orchestrator, Scripted(), script(*[*[1] * 14, math.nan] * 8), logger=logger)
    files = sorted(orchestrator.run_dir.glob("incidents/*/*"))
    assert [file.parent.name for file in files] == [f"step-{step:08d}" for step in range(14, 75, 15)]
    assert {frame["step"] for frame in json.loads(files[-1].read_text())["ring"]} == set(range(25, 75))
    assert not logger.rows


def test_recording_leaves_the_ring_unread(monkeypatch):
    dumps = []
    monkeypatch.setattr(Ring, "frames", lambda *_: dumps.append(1) or [])
    assert fit(recorder(), data=batches(3))
    assert not dumps


def test_a_tensor_that_changes_in_place_between_two_modules_is_read_again():
    class Spoils(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)

        def forward(self, x):
            return self.second(self.first(x).mul_(torch.nan))

    orchestrator = recorder()
    fit(orchestrator, Task(Spoils), batches(1))
    assert "the input of net.second went non-finite" in verdicts(orchestrator.run_dir)[0]["text"]


def test_recording_changes_nothing():
    recorded, plain = Task(), Task()
    fit(recorder(save_batch=True), recorded)
    fit({}, plain)
    assert_identical(recorded.state_dict(), plain.state_dict())


def test_wandb_links_the_incident_and_charts_each_monitor_by_depth(tmp_path):
    logger, orchestrator = WandbLogger(save_dir=tmp_path), recorder("+monitors=[grad_norm]")
    record = fit(orchestrator, with_act(torch.log), batches(16), logger=logger)
    logger.experiment.finish()
    run = read_run(tmp_path)
    assert str(orchestrator.run_dir / "incidents/step-00000013") in run.summary["incidents/step-00000013"]
    ((_, entry),) = run.series("by_depth/grad_norm_table")
    rows = json.loads(next(tmp_path.glob(f"wandb/offline-*/files/{entry['path']}")).read_text())["data"]
    depths = {"net.stem": None, "net.h.0": 0, "net.h.1": 1, "net.head": None}
    assert rows == [[depth, x, "l2", record[f"grad_norm/l2/{x}"][9], "l2"] for x, depth in depths.items()]


def test_an_incident_without_a_version_is_refused_clearly(tmp_path):
    (tmp_path / "rank0.json").write_text('{"format": "monitorkit-incident"}')
    with pytest.raises(ValueError, match="is not a monitorkit incident"):
        explain(tmp_path)


def test_a_newer_incident_is_refused_clearly(tmp_path):
    (tmp_path / "rank0.json").write_text('{"format": "monitorkit-incident", "version": 2}')
    with pytest.raises(ValueError, match="Upgrade"):
        explain(tmp_path)
