"""A replay runs on a copy, whatever the step changes. Each test also sees that there was one."""

import csv
import io
import logging
import queue
import signal
import sys
import threading
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from tqdm import tqdm

import monitorkit
from monitorkit import MonitorOrchestrator
from monitorkit.report.explain import verdicts
from monitorkit.report.findings import assess
from tests.diagnose.stateful import KINDS, WIDTH, Stateful
from tests.support.faults import assert_identical, everything
from tests.support.training import Task, batches, fit, warnings_in

GUARD = "base", "+monitors=[skip_nonfinite]"
WATCHED = ["doctor", "autopsy"], ()


def train(model, monitors, folder="run", loss_of=None):
    """Step 3 divides 0 by 0. Returns the losses."""

    def step(batch):
        x, weight = batch
        return (loss_of or model)(x).square().mean() * (weight / weight).mean()

    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    with monitorkit.attach(model, optimizer, *monitors, step=step, dir=folder, on_error="raise") as monitor:
        for index, x in enumerate(batches(5, (6, WIDTH))):
            (loss := monitor.step((x, torch.arange(6.0) + (index != 3)))).backward()
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    return losses


def model_with(make, use):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), Stateful(make, use), nn.Linear(WIDTH, 2))


def assert_replayed(folder="run"):
    assert [(x["op"], x["samples"]) for x in verdicts(folder)] == [("div", [0])]
    assert "random_eval" in assess(folder).checked


@pytest.mark.parametrize("kind", KINDS)
def test_a_stateful_model_trains_as_it_does_with_no_replay(kind, caplog):
    outcomes = []
    for monitors, folder in ((GUARD, "plain"), (WATCHED, "run")):
        model = model_with(*KINDS[kind])
        outcomes.append([train(model, monitors, folder), model.state_dict()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)
    assert_replayed()
    assert "No further step" not in caplog.text


def test_a_step_that_drives_its_optimizer_and_scheduler():
    class Driving(Task):
        def training_step(self, batch, batch_idx):
            self.lr_schedulers().step()
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.01
            self.trainer.callback_metrics["own"] = self.trainer.callback_metrics.get("own", 0) + 1
            return self.loss(batch) / (batch_idx != 3)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    plain, watched = Driving(), Driving()
    fit(MonitorOrchestrator.from_preset(*GUARD, dir="plain"), plain, batches(6))
    fit(MonitorOrchestrator.from_preset(*WATCHED, dir="run"), watched, batches(6))
    assert_identical(everything(watched), everything(plain))
    assert watched.trainer.callback_metrics["own"] == 6
    assert [x["op"] for x in verdicts("run")] == ["div"]


SCRIPT = {}  # stands for a script's globals, which a class's methods can reach and no copy has


def helper(x):
    return MODEL(x)


MODEL = None


def test_a_step_function_may_find_its_model_among_the_globals(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", model_with(*KINDS["slots"]))
    train(MODEL, WATCHED, loss_of=helper)
    assert MODEL[1].held.value == pytest.approx(0.9**5)
    assert_replayed()


def test_a_step_that_gets_at_the_real_model_is_declined(monkeypatch):
    class Indirect:
        def __call__(self, x):
            return SCRIPT["model"](x)

    monkeypatch.setitem(SCRIPT, "model", model_with(*KINDS["slots"]))
    train(SCRIPT["model"], WATCHED, loss_of=Indirect())
    assert SCRIPT["model"][1].held.value == pytest.approx(0.9**5)
    assert "not replayed: it gets at the model through a global" in verdicts("run")[0]["text"]


def test_the_tensors_of_a_global_module_get_no_write_and_no_gradient(monkeypatch):
    class Borrowing(nn.Linear):
        def forward(self, x):
            return SCRIPT["norm"](super().forward(x))

    outcomes = []
    for monitors, folder in ((GUARD, "plain"), (WATCHED, "run")):
        torch.manual_seed(0)
        monkeypatch.setitem(SCRIPT, "norm", norm := nn.BatchNorm1d(WIDTH))
        norm.weight.register_hook(torch.nan_to_num)
        norm.weight.register_post_accumulate_grad_hook(lambda weight, seen=outcomes: seen.append(folder))  # noqa: B023
        train(Borrowing(WIDTH, WIDTH), monitors, folder)
        SCRIPT[folder] = norm.state_dict()
    assert_identical(SCRIPT.pop("run"), SCRIPT.pop("plain"))
    assert outcomes == ["plain"] * 5 + ["run"] * 5
    assert_replayed()


def test_what_moves_all_the_same_is_put_back_and_named_and_ends_the_replays(monkeypatch, caplog):
    class Aliased(nn.Linear):
        def forward(self, x):
            SCRIPT["stats"]["calls"] += 1
            return super().forward(x)

    model = Aliased(WIDTH, WIDTH)
    monkeypatch.setitem(SCRIPT, "stats", {"calls": 0})
    model.stats = SCRIPT["stats"]
    train(model, WATCHED)
    assert model.stats == {"calls": 5}
    assert "No further step is replayed, since a replay changed `stats.calls`. That was put back." in warnings_in(
        caplog
    )
    assert "not replayed: a replay changed `stats.calls`" in verdicts("run")[0]["text"]


@pytest.mark.parametrize(("size", "outcome"), [(WIDTH, "That was put back"), (5000, "Not all of that could be")])
def test_a_write_to_the_weights_that_goes_round_torch_is_noticed(size, outcome, caplog):
    def nudge(weight, h):
        weight.detach().numpy()[0] += 1e-3
        return 0

    train(model_with(lambda _: nn.Parameter(torch.zeros(size)), nudge), WATCHED)
    assert f"a replay changed `1.held`. {outcome}" in caplog.text


def test_what_another_thread_changes_meanwhile_is_no_trace(caplog):
    class Prefetcher:
        def __init__(self):
            self.lock, self.count = threading.Lock(), 0

    def elsewhere(held, h):
        return Meanwhile()()

    class Meanwhile:
        def __call__(self):
            SCRIPT["prefetcher"].count += 1
            return 0

    with ExitStack() as cleanup:
        SCRIPT["prefetcher"] = Prefetcher()
        cleanup.callback(SCRIPT.clear)
        train(model_with(lambda _: SCRIPT["prefetcher"], elsewhere), WATCHED)
    assert "No further step" not in caplog.text
    assert_replayed()


def test_a_counter_in_the_class_is_put_back(caplog):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return super().forward(x)

    train(Counting(WIDTH, WIDTH), WATCHED)
    assert (Counting.calls, "a replay changed `Counting.calls`" in caplog.text) == (5, True)


def test_loggers_and_bars_that_the_step_writes_to_do_not_hear_it(caplog):
    def tell(held, h):
        held[0].warning("own row")
        held[1].writerow(["row"])
        held[2].update()
        return 0

    file, bar = io.StringIO(), tqdm(file=io.StringIO())
    train(model_with(lambda _: (logging.getLogger("user"), csv.writer(file), bar), tell), WATCHED)
    assert (caplog.text.count("own row"), file.getvalue().count("row"), bar.n) == (5, 5, 5)
    assert_replayed()


def test_a_file_that_the_step_writes_to_does_not_hear_it():
    model = model_with(lambda _: io.StringIO(), lambda file, h: print("called", file=file) or 0)
    train(model, WATCHED)
    assert model[1].held.getvalue() == "called\n" * 5
    assert_replayed()


def test_a_step_that_takes_from_a_queue_is_declined_and_does_not_wait():
    model = model_with(lambda _: queue.Queue(), lambda jobs, h: jobs.get())
    for _ in range(5):
        model[1].held.put(0.0)
    train(model, WATCHED)
    assert "it uses `held`, which cannot be wound back" in verdicts("run")[0]["text"]


def test_a_copy_does_not_run_the_finaliser_of_what_the_model_holds(tmp_path):
    class Folder:
        def __del__(self):
            (tmp_path / "removed").touch()

    train(model := model_with(lambda _: Folder(), lambda folder, h: 0), WATCHED)
    assert_replayed()
    assert model
    assert not (tmp_path / "removed").exists()


def test_a_ctrl_c_during_a_replay_arrives_once_torch_is_as_it_was():
    class Interrupted(nn.Linear):
        def forward(self, x):
            if self is not SCRIPT["model"]:
                signal.raise_signal(signal.SIGINT)
                SCRIPT["generator"] = torch.rand(())
            return super().forward(x)

    def remember(*_):
        SCRIPT["state"] = torch.get_rng_state()

    with ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        cleanup.callback(SCRIPT.clear)
        SCRIPT["model"] = model = Interrupted(WIDTH, WIDTH)
        model.weight.register_hook(remember)
        own = list(model.parameters())
        with pytest.raises(KeyboardInterrupt):
            train(model, WATCHED)
        assert "generator" in SCRIPT
        assert torch.equal(torch.get_rng_state(), SCRIPT["state"])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert list(map(id, model.parameters())) == list(map(id, own))
    assert (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()) == (0, 0)
