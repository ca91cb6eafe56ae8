"""Under FSDP's offload the weights rest on the CPU, while the group has collectives for the accelerator alone."""

import math

import pytest
import torch
import torch.distributed as dist

import monitorkit
from tests.steps.loops import mlp, norm_of, recorded
from tests.support.simulated import DEVICE
from tests.support.simulated_group import two_ranks


@pytest.fixture
def group(device):
    with two_ranks() as group:
        yield group


def test_the_group_refuses_what_nccl_would(group):
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="strides"):
        dist.all_reduce(torch.ones(2, 3, device=DEVICE).t())


@pytest.mark.parametrize("preset", ["guarded", "flight_recorder", "doctor", "finetune"])
@pytest.mark.parametrize("weights_on", ["cpu", "sim"])
def test_every_collective_is_on_the_compute_device(group, weights_on, preset):
    model, true = mlp().to(weights_on), {}
    optimizer = torch.optim.Adam(model.parameters())
    options = {"overrides": ["monitorkit.every=1", "+monitors=[activation_stats]"], "on_error": "raise"}
    with monitorkit.attach(model, optimizer, ["health", preset], **options) as monitor:
        for step in range(32):
            loss = model(torch.randn(6, 4).to(weights_on)).square().mean()
            (loss * (math.nan if (step, preset) == (30, "guarded") else 1)).backward()
            true[step] = norm_of(model.parameters())
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
    assert recorded() == true
    assert group.collectives > 32
    assert model[0].weight.isfinite().all()
