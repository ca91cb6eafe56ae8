"""A verdict names a place only when the evidence shows it."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from monitorkit import MonitorOrchestrator
from monitorkit.report.explain import verdicts
from tests.support.training import Task, batches, fit

STEP = 12


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Wired(Task):
    """Its loss is `wiring(modules, batch, bad)`, where `bad` is NaN at `STEP` and else 1."""

    def __init__(self, wiring, **modules):
        super().__init__(lambda: nn.ModuleDict({"lin": nn.Linear(4, 4), **modules}))
        self.wiring = wiring

    def loss(self, batch):
        return self.wiring(self.net, batch, math.nan if self.global_step == STEP else 1.0)


def verdicts_on(task, data=None, **options):
    orchestrator = MonitorOrchestrator.from_preset("flight_recorder", on_error="raise", **options)
    fit(orchestrator, task, data or batches(STEP + 1))
    return verdicts(orchestrator.run_dir)


def test_a_mask_that_first_appears_in_the_bad_step_is_not_blamed():
    def wiring(net, x, bad):
        return net.culprit(net.mask(net.lin(x), int(bad != 1)).softmax(-1), bad).pow(2).mean()

    mask = Calls(lambda x, padding: x.masked_fill(torch.arange(4) >= 4 - padding, -math.inf))
    (verdict,) = verdicts_on(Wired(wiring, mask=mask, culprit=Calls(torch.mul)))
    assert verdict["layer"] == "net.culprit"


def test_a_mask_that_hides_a_whole_row_is_blamed():
    def wiring(net, x, bad):
        return net.softmax(net.mask(net.lin(x), 4 * (bad != 1))).pow(2).mean()

    mask = Calls(lambda x, padding: x.masked_fill(torch.arange(4) >= 4 - padding, -math.inf))
    (verdict,) = verdicts_on(Wired(wiring, mask=mask, softmax=nn.Softmax(-1)))
    assert verdict["layer"] == "net.mask"


def test_a_module_whose_second_input_is_bad_is_not_blamed():
    (verdict,) = verdicts_on(Wired(lambda net, x, bad: net.add(net.lin(x), x * bad).mean(), add=Calls(torch.add)))
    assert verdict["layer"] == "root"
    assert "the input of net.add went non-finite in the code that calls it" in verdict["text"]


def test_complex_activations_are_seen():
    def wiring(net, x, bad):
        return net.spin(torch.fft.rfft(net.lin(x)), bad).abs().mean()

    (verdict,) = verdicts_on(Wired(wiring, spin=Calls(torch.mul)))
    assert verdict["layer"] == "net.spin"


def test_modules_under_vmap_are_seen():
    def wiring(net, x, bad):
        return torch.func.vmap(lambda row: net.culprit(net.lin(row), bad))(x).mean()

    (verdict,) = verdicts_on(Wired(wiring, culprit=Calls(torch.mul)))
    assert verdict["layer"] == "net.culprit"


def test_a_module_that_was_not_seen_is_named_beside_the_loss():
    def wiring(net, x, bad):
        return (F.linear(net.lin(x), net.bypassed.weight) * bad).mean()

    (verdict,) = verdicts_on(Wired(wiring, bypassed=nn.Linear(4, 4, bias=False)))
    assert "in the loss or in what was not seen: net.bypassed." in verdict["text"]


def test_harmless_nan_losses_leave_room_for_the_one_that_kills():
    class IgnoresLabels(Task):
        def loss(self, batch):
            step = self.global_step
            labels = torch.full((6,), -100 if step % 11 == 0 else 0)
            return F.cross_entropy(self.net(batch) * (math.nan if step == 68 else 1), labels)

    found = verdicts_on(IgnoresLabels(lambda: nn.Linear(4, 3)), batches(69))
    assert [x["step"] for x in found] == [0, 11, 22, 33, 44, 68]
    assert ["did not reach the weights" in x["text"] for x in found] == [True] * 5 + [False]


class FetchesItself(Task):
    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return (self.net(batch["x"]) - 1).pow(2).mean()


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_that_fetches_its_batch_has_that_one_saved_and_masked():
    data = [{"x": x, "keep": torch.arange(6) <= i % 6} for i, x in enumerate(batches(4))]
    counts = {"source": "output", "stats": "count", "layers": "head", "mask": "keep", "every": 1}
    assert fit({"m": counts}, FetchesItself(), data)["m/count/total"] == {0: 1, 1: 2, 2: 3, 3: 4}

    data[3]["x"][1, 1] = math.nan
    (verdict,) = verdicts_on(FetchesItself(), data, save_batch=True)
    saved = load_file(f"{verdict['folder']}/rank0.safetensors")
    assert (verdict["step"], verdict["phase"]) == (3, "input")
    torch.testing.assert_close(saved["0.batch.x"], data[3]["x"], equal_nan=True)


class Graph:
    """As a graph library's batch: no mapping, but iterable by name."""

    def __init__(self, x):
        self._store = {"x": x}

    def __iter__(self):
        return iter(self._store.items())

    def to_dict(self):
        return dict(self._store)


@dataclass
class Record:
    x: torch.Tensor

    def to_dict(self):
        return vars(self)


@pytest.mark.parametrize("kind", [Graph, Record])
def test_a_nan_in_a_batch_object_is_the_batchs(kind):
    task = Wired(lambda net, batch, _: net.lin(batch.to_dict()["x"]).mean())
    data = [kind(x * math.nan if i == 3 else x) for i, x in enumerate(batches(4))]
    (verdict,) = verdicts_on(task, data)
    assert (verdict["step"], verdict["phase"]) == (3, "input")
