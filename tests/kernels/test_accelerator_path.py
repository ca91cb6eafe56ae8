"""Meta tensors have no values: any op that would read an accelerator from the host raises on them."""

import pytest
import torch

from monitorkit.kernels.backend import Backend, Summarizer
from monitorkit.kernels.rows import by_owner
from monitorkit.stats.catalog import STATS
from tests.support.kernels import summarize
from tests.support.ops import OpLog

META = torch.device("meta")
EVERY_FIELD = sorted({"count", *(field for stat in STATS.values() for field in stat.needs)})


def launches(layers, fields):
    tensors = [torch.empty(30, 7, device=META) for _ in range(layers)]
    summarizer = Summarizer(Backend(), tuple(fields))
    summarizer(tensors)
    with OpLog() as log:
        summary = by_owner(summarizer(tensors), fields, META)
    assert {value.shape for value in summary.values()} == {(layers,)}
    return len(log.launches)


@pytest.mark.parametrize("fields", [["count", "pow2"], ["absmax", "count", "pow1", "pow2"], EVERY_FIELD])
def test_launches_do_not_grow_with_the_layers(fields):
    assert launches(4, fields) == launches(400, fields)


@pytest.mark.parametrize("fields", [("count", "pow2"), ("count", "m2", "max", "mean", "min", "zeros")])
def test_launches_do_not_grow_with_the_bytes(fields):
    def count(width):
        tensors = [torch.empty(shape, device=META) for shape in [(width,), (width, width), (4 * width, width)] * 24]
        with OpLog() as log:
            Summarizer(Backend(), fields)(tensors)
        return len(log.launches)

    assert count(2048) == pytest.approx(count(1024), rel=0.05)


@pytest.mark.parametrize(("fields", "reader"), [(["pow2"], ["_foreach_norm"]), (["min", "max"], ["aminmax"] * 3)])
def test_norms_and_extremes_copy_nothing(fields, reader):
    with OpLog() as log:
        Summarizer(Backend(), ("count", *fields))([torch.empty(4096, 4096, device=META).T] * 3)
    names = [op.overloadpacket.__name__ for op in log.launches]
    assert [name for name in names if name in ("_foreach_norm", "aminmax", "cat", "clone")] == reader


def test_a_tensor_on_another_device_joins_the_others():
    summary = summarize([torch.ones(5), torch.empty(5, device=META)], EVERY_FIELD, META)
    assert {(value.device, value.shape) for value in summary.values()} == {(META, (2,))}
