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


@pytest.mark.parametrize(("fields", "reader"), [(["pow2"], ["_foreach_norm"]), (["min", "max"], ["aminmax"] * 3)])
def test_norms_and_extremes_copy_nothing(fields, reader):
    with OpLog() as log:
        summarize([torch.empty(4096, 4096, device=META).T] * 3, ["count", *fields], META)
    names = [op.overloadpacket.__name__ for op in log.launches]
    assert [name for name in names if name in ("_foreach_norm", "aminmax", "cat", "clone")] == reader


def test_a_tensor_on_another_device_joins_the_others():
    summary = summarize([torch.ones(5), torch.empty(5, device=META)], EVERY_FIELD, META)
    assert {(value.device, value.shape) for value in summary.values()} == {(META, (2,))}


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, faking a device that does not exist fails")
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
