"""On an accelerator a bad input ends the process, so a replay must give none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monitorkit
from monitorkit.diagnose.batches import with_rows
from monitorkit.report.explain import verdicts
from monitorkit.report.findings import assess
from tests.support import simulated
from tests.support.simulated import DEVICE


def train(model, step, batch_at, presets, steps=4, micro_batches=1):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.01)
    with monitorkit.attach(model, optimizer, presets, step=step, on_error="raise") as monitor:
        for index in range(steps * micro_batches):
            (loss := monitor.step({key: x.to(DEVICE) for key, x in batch_at(index).items()})).backward()
            monitor.observe(loss, last=(index + 1) % micro_batches == 0)
            if (index + 1) % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()


def attend(x, keep, pads=True):
    """As torch prepares a mask for efficient attention."""
    batch, heads, length, _ = x.shape
    bias = torch.zeros_like(keep, dtype=x.dtype).masked_fill(~keep, -torch.inf)
    bias = bias[:, None, None, :].expand(batch, 1, length, length).contiguous()
    bias = F.pad(bias, (0, -length % 8))[..., :length] if pads else bias
    return torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, bias.expand(-1, heads, -1, -1), True)[0]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x[torch.tensor([9]).to(DEVICE)],
        lambda x: F.embedding_bag(torch.arange(3).to(DEVICE), x[0, 0], torch.tensor([0, 2, 1]).to(DEVICE)),
        lambda x: attend(x, x[:, 0, :, 0] > 0, pads=False),
    ],
)
def test_these_faults_end_the_simulated_device(device, fault):
    x = torch.ones(2, 2, 5, 8).to(DEVICE)
    with pytest.raises(RuntimeError, match="device-side assert"):
        fault(x)
    with pytest.raises(RuntimeError, match="device-side assert"):
        x + 1


@pytest.mark.parametrize("layout", ["offsets", "lengths"])
def test_the_probes_leave_offsets_and_lengths_in_their_order(device, layout):
    def step(batch):
        offsets = batch["offsets"] if layout == "offsets" else batch["lengths"].cumsum(0) - batch["lengths"]
        return F.cross_entropy(model[1](model[0](batch["text"], offsets)), batch["label"])

    def batch_at(_):
        places = torch.tensor([0, 5, 9, 16] if layout == "offsets" else [1, 16, 1, 2])
        return {"text": torch.randint(50, (20,)), layout: places, "label": torch.randint(3, (4,))}

    train(model := nn.Sequential(nn.EmbeddingBag(50, 16), nn.Linear(16, 3)), step, batch_at, "doctor")
    assert device.fatal_error is None
    assert "changed no output" in assess(".").unchecked["sample_mixing"]
    assert "random_eval" in assess(".").checked


def test_labels_and_the_lengths_of_padded_rows_still_follow_their_rows():
    batch = {"x": torch.zeros(4, 9), "lengths": torch.tensor([9, 4, 3, 2]), "label": torch.tensor([0, 0, 1, 1])}
    moved = with_rows(batch, [3, 1, 2, 0])
    assert (moved["lengths"].tolist(), moved["label"].tolist()) == ([2, 4, 3, 9], [1, 0, 1, 0])


def test_an_index_that_only_a_probe_makes_invalid_stops_the_probe_and_not_the_run(device):
    def step(batch):
        return model[0](batch["shares"].cumsum(0).long() - 1).square().mean()

    train(
        model := nn.Sequential(nn.Embedding(10, 4)), step, lambda _: {"shares": torch.tensor([1.0, 7, 1, 1])}, "doctor"
    )
    assert device.fatal_error is None
    assert "embedding would get an index outside 0 to 9" in assess(".").unchecked["sample_mixing"]


def test_the_tracer_keeps_the_strides_of_a_padded_mask(device):
    def step(batch):
        losses = model(attend(batch["x"], batch["keep"])).square().mean((1, 2, 3))
        return (losses * batch["n"] / batch["n"]).mean()

    def batch_at(index):
        keep = torch.arange(13) < torch.tensor([13, 11, 10, 13])[:, None]
        return {"x": torch.randn(4, 2, 13, 8), "keep": keep, "n": torch.tensor([1.0, 1, index != 2, 1])}

    train(model := nn.Linear(8, 1), step, batch_at, "autopsy")
    assert [(x["op"], x["samples"]) for x in verdicts(".")] == [("div", [2])]


def test_later_micro_batches_wait_on_the_host_and_come_back_whole(device):
    def step(batch):
        simulated.current().step += 1
        waits.append(simulated.current().counts["host_reads"])
        return (model(batch["x"]) * batch["n"] / batch["n"]).mean()

    def batch_at(index):
        return {"x": torch.randn(4, 8), "n": torch.tensor([[1.0], [index != 6], [1], [1]])}

    waits = []
    train(model := nn.Linear(8, 1), step, batch_at, "autopsy", steps=2, micro_batches=4)
    assert [(x["op"], x["micro_batch"], x["samples"]) for x in verdicts(".")] == [("div", 2, [1])]
    assert waits[3] - waits[0] == 3 * 2  # the loop's own two uploads for each
