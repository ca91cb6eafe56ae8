"""Optimizers, scalers and layers that are not those which `attach` was told of."""

import json
import math

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim.optimizer import _global_optimizer_pre_hooks

import monitorkit
from tests.steps.loops import alarms, attach, copy_of, loss_of, mlp, moved, norm_of, recorded
from tests.support.training import warnings_in


def unfreeze(model, optimizer):
    return torch.optim.Adam(model.requires_grad_().parameters())


def swap(model, optimizer):
    return torch.optim.SGD(model[2].parameters(), 0.1)


def new_head(model, optimizer):
    model[2] = nn.Linear(8, 3)
    optimizer.param_groups[0]["params"] = list(model[2].parameters())
    return optimizer


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("change", [unfreeze, swap, new_head])
def test_after_a_change_totals_are_true_and_the_guard_holds(change, is_given, caplog):
    model, true = mlp(), {}
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters())
    with attach(model, optimizer if is_given else None) as monitor:
        for step in range(8):
            if step == 3:
                optimizer = change(model, optimizer)
            (loss := loss_of(model)).backward()
            if step == 6:
                model[2].bias.grad[0] = math.nan
            true[step], before = norm_of(model.parameters()), copy_of(model)
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
            assert any(moved(model, before)) == (step != 6)
    assert recorded() == true
    (alarm,) = alarms()
    assert "The step was skipped" in alarm
    assert not [text for text in warnings_in(caplog) if "observe" in text]


def test_a_step_that_the_loop_leaves_out_is_not_called_skipped():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer) as monitor:
        for step in range(4):
            (loss := loss_of(model) * (math.nan if step == 2 else 1)).backward()
            monitor.observe(loss)
            if loss.isfinite():
                optimizer.step()
            optimizer.zero_grad()
    (alarm,) = alarms()
    assert "was skipped" not in alarm


def test_the_optimizer_of_another_model_is_left_alone():
    model, other, true = mlp(), mlp(), {}
    own, foreign = (torch.optim.SGD(x.parameters(), 0.1) for x in (model, other))
    with attach(model):
        for step in range(3):
            (loss_of(other) * math.nan).backward()
            foreign.step()
            loss_of(model).backward()
            true[step] = norm_of(model.parameters())
            own.step()
            own.zero_grad()
    assert (recorded(), alarms()) == (true, [])
    assert other[0].weight.isnan().all()


@pytest.mark.parametrize("observes", [True, False])
def test_a_scaler_is_found_and_so_is_the_one_that_replaces_it(observes):
    model, true = mlp(), {}
    optimizer, scaler = torch.optim.AdamW(model.parameters()), GradScaler("cpu", init_scale=16.0)
    overrides = ["+monitors=[grad_norm,skip_spikes]", "monitorkit.every=1", "monitors.skip_spikes.when.after=10"]
    with attach(model, optimizer, overrides) as monitor:
        for step in range(30):
            if step == 20:
                scaler = GradScaler("cpu", init_scale=4096.0)
            scaler.scale(loss := loss_of(model)).backward()
            true[step] = norm_of(model.parameters(), scaler.get_scale())
            if observes:
                monitor.observe(loss)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (recorded(), alarms()) == (true, [])


def test_the_scaler_of_another_model_does_not_count():
    model, other, true = mlp(), mlp(), {}
    own, foreign = (torch.optim.SGD(x.parameters(), 0.1) for x in (model, other))
    scaler = GradScaler("cpu")
    with attach(model, own) as monitor:
        for step in range(3):
            scaler.scale(loss_of(other)).backward()
            (loss := loss_of(model)).backward()
            true[step] = norm_of(model.parameters())
            monitor.observe(loss)
            own.step()
            scaler.step(foreign)
            scaler.update()
            own.zero_grad()
    assert recorded() == true


def test_torch_is_as_it_was_once_the_last_run_has_ended():
    def state():
        return dict(vars(GradScaler)), dict(_global_optimizer_pre_hooks)

    before, first, second = state(), attach(mlp()), attach(mlp())
    first.close()
    assert state() != before
    second.close()
    assert state() == before


def test_losses_that_share_their_memory_are_averaged_as_they_were():
    model, static, losses = mlp(), torch.zeros(()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer, ["+monitors=[loss]"]) as monitor:
        for factor in (1, 10):
            (loss := factor * loss_of(model)).backward()
            losses.append(loss.item())
            monitor.observe(static.copy_(loss.detach()), last=factor == 10)
        optimizer.step()
    assert recorded("loss/loss/total") == {0: pytest.approx(sum(losses) / 2)}


def test_the_recorder_keeps_each_of_the_losses_that_share_their_memory():
    model, static, losses = mlp(), torch.zeros(()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitorkit.attach(model, optimizer, "flight_recorder") as monitor:
        for step in range(5):
            (loss := loss_of(model) * (math.nan if step == 4 else 1)).backward()
            losses.append(loss.item())
            monitor.observe(static.copy_(loss.detach()))
            optimizer.step()
    ring = json.loads(next(monitor.run_dir.glob("incidents/*/rank0.json")).read_text())["ring"]
    assert [frame["stats"]["loss"][0] for frame in ring if frame["source"] == "run"] == pytest.approx(
        losses, nan_ok=True
    )


def test_a_verdict_on_an_old_optimizers_gradients_does_not_skip_its_successors_step():
    """The first layer's optimizer never steps, so the step with the NaN is still open when the new one comes."""
    model = mlp()
    idle, old = (torch.optim.SGD(model[index].parameters(), 0.1) for index in (0, 2))
    with attach(model, [old, idle]):
        (loss_of(model) * math.nan).backward()
        old.step()
        model.zero_grad()
        loss_of(model).backward()
        true, before = norm_of(model.parameters()), copy_of(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert all(moved(model, before))
    assert recorded()[1] == true
