"""Meta tensors have no values: any op that would read an accelerator from the host raises on them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from monitorkit.kernels.summarize import summarize
from monitorkit.stats.catalog import STATS
from tests.support.ops import OpLog

META = torch.device("meta")
EVERY_FIELD = sorted({"count", *(field for stat in STATS.values() for field in stat.needs)})


def launches(layers, fields):
    tensors = [torch.empty(30, 7, device=META) for _ in range(layers)]
    summarize(tensors, fields, META)
    with OpLog() as log:
        summary = summarize(tensors, fields, META)
    assert {value.shape for value in summary.values()} == {(layers,)}
    return len(log.launches)


@pytest.mark.parametrize("fields", [["count", "pow2"], ["absmax", "count", "pow1", "pow2"], EVERY_FIELD])
def test_launches_do_not_grow_with_the_layers(fields):
    assert launches(4, fields) == launches(400, fields)


def test_norms_copy_nothing():
    with OpLog() as log:
        summarize([torch.empty(4096, 4096, device=META)] * 3, ["count", "pow2"], META)
    assert [op.__name__ for op in log.launches].count("_foreach_norm.Scalar") == 1
    assert not any("cat" in op.__name__ or "clone" in op.__name__ for op in log.launches)


def test_a_tensor_on_another_device_joins_the_others():
    summary = summarize([torch.ones(5), torch.empty(5, device=META)], EVERY_FIELD, META)
    assert {(value.device, value.shape) for value in summary.values()} == {(META, (2,))}


@pytest.mark.parametrize("fields", [["count", "pow2"], EVERY_FIELD])
def test_fake_cuda_tensors_are_never_read_and_cost_the_same_ops_for_any_depth(fields):
    """Unlike meta tensors these say `is_cuda`. Each device index keeps its fake tables apart from other tests'."""
    cuda = torch.device("cuda", len(fields))

    def count(layers):
        tensors = [torch.empty(30, 7, device=cuda) for _ in range(layers)]
        with OpLog() as log:
            assert summarize(tensors, fields, cuda)["count"].is_cuda
        return len(log.launches)

    with FakeTensorMode():
        assert count(4) == count(200)
