"""Every stat, through every route of the kernel, against float64."""

import math
from contextlib import nullcontext

import pytest
import torch

from monitorkit.kernels import packs
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.blocks import PACK
from monitorkit.kernels.rows import by_owner
from monitorkit.stats.catalog import STATS, find_stat
from monitorkit.stats.summary import Reading
from tests.support import reference, simulated
from tests.support.kernels import fields_of, summarize

NAMES = [*STATS, "l3", "l0.5", "l40"]


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def with_values(*values):
    x = normal(9000)
    x[7 : 7 + len(values)] = torch.tensor(values)
    return x


CASES = {
    "scalar": lambda: torch.tensor(-2.5),
    "small": lambda: normal(37),
    "several blocks": lambda: normal(1_200_003),
    "constant": lambda: torch.full((600_000,), 0.7312),
    "zeros": lambda: torch.zeros(9000),
    "relu": lambda: normal(9000).relu(),
    "far from zero": lambda: normal(20_000) * 1e-2 + 1e4,
    "one ulp of spread": lambda: torch.full((20_000,), 1000.1).index_add(0, torch.tensor([5]), torch.tensor([1e-4])),
    "1e-15": lambda: normal(9000) * 1e-15,
    "1e15": lambda: normal(9000) * 1e15,
    "1e-30": lambda: normal(9000) * 1e-30,
    "subnormal": lambda: normal(9000) * 1e-42,
    "1e37": lambda: normal(9000) * 1e37,
    "outlier": lambda: with_values(1e12),
    "nan": lambda: with_values(math.nan),
    "inf": lambda: with_values(math.inf),
    "large, with a nan": lambda: normal(400, 400).index_fill(1, torch.tensor([7]), math.nan).half().T,
    "large, permuted": lambda: normal(60, 50, 50).bfloat16().permute(2, 0, 1),
    "all kinds of bad": lambda: with_values(math.inf, -math.inf, math.nan),
    "bf16": lambda: normal(9000).bfloat16(),
    "fp16 near its limit": lambda: (normal(9000) * 1e4).half(),
    "fp8": lambda: normal(9000).to(torch.float8_e4m3fn),
    "float64": lambda: normal(9000).double() * 1e60,
    "int64": lambda: torch.arange(9000) + 2**40,
    "uint8": lambda: torch.arange(9000).to(torch.uint8),
    "bool": lambda: normal(9000) > 0,
    "complex": lambda: torch.complex(normal(9000), normal(9000).flip(0)),
    "channels last": lambda: normal(8, 16, 9, 9).to(memory_format=torch.channels_last),
    "with gaps": lambda: normal(1500, 1500)[::2, 1:],
    "expanded": lambda: normal(1, 100).expand(90, 100),
    "sparse": lambda: normal(100, 90).relu().to_sparse(),
    "sparse, uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1, 3]], normal(3, 4), (6, 4), check_invariants=True),
    "sparse csr": lambda: normal(100, 90).relu().to_sparse_csr(),
    "empty": lambda: torch.empty(0, 3),
}


@pytest.fixture(params=["cpu", "accelerator"])
def route(request):
    with simulated.accelerator_route() if request.param == "accelerator" else nullcontext():
        yield


def measured(names, tensors, one_by_one=False):
    stats = [find_stat(name) for name in names]
    if one_by_one:
        summary = by_owner(Backend().summarize_one(*tensors, fields_of(stats)), fields_of(stats), torch.device("cpu"))
    else:
        summary = summarize(tensors, fields_of(stats))
    readings = {name: Reading.of(stat, summary) for name, stat in zip(names, stats, strict=True)}
    return {
        name: [value if known else None for value, known in zip(r.value.tolist(), r.known.tolist(), strict=True)]
        for name, r in readings.items()
    }


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", CASES)
def test_each_stat_is_true_alone_and_together(route, case):
    tensor = CASES[case]()
    expected = {name: [reference.expect(name, tensor)] for name in NAMES}
    assert measured(NAMES, [tensor]) == expected
    assert {name: measured([name], [tensor])[name] for name in NAMES} == expected
    if tensor.numel():
        assert measured(NAMES, [tensor], one_by_one=True) == expected
        assert {name: measured([name], [tensor], one_by_one=True)[name] for name in NAMES} == expected


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.startswith(("sparse", "float64", "int64", "complex", "empty"))]
)
def test_each_stat_is_true_on_a_device_without_float64(case):
    tensor = CASES[case]()
    expected = {name: [reference.expect(name, tensor)] for name in NAMES}
    with simulated.simulation(like_mps=True):
        assert measured(NAMES, [simulated.DeviceTensor(tensor)]) == expected
        assert measured(NAMES, [simulated.DeviceTensor(tensor)], one_by_one=True) == expected


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("names", [NAMES, ["l1", "l2", "absmax"], ["min", "max", "l2"]])
def test_a_mixed_list_keeps_a_row_per_tensor(route, names):
    tensors = [make() for make in CASES.values()]
    expected = {name: [None] + [reference.expect(name, tensor) for tensor in tensors] for name in names}
    assert measured(names, [None, *tensors]) == expected


def test_counts_and_norms_hold_past_two_to_the_24(route):
    n = 2**24 + 3
    x = torch.full((n,), 0.1)
    x[1::2] = 0
    nonzero = (n + 1) // 2
    result = measured(["count", "zero_frac", "l2"], [x])
    assert result["count"] == [n]
    assert result["zero_frac"] == [(n - nonzero) / n]
    assert result["l2"] == [pytest.approx(0.1 * nonzero**0.5, rel=1e-5)]


def test_packs_never_exceed_their_limit(monkeypatch):
    sizes = []
    reduce_rows = packs.reduce_rows
    monkeypatch.setattr(packs, "reduce_rows", lambda x, *a: sizes.append(x.numel()) or reduce_rows(x, *a))
    with simulated.accelerator_route():
        summarize([normal(n) for n in (5, PACK * 2 + 1, 700_000, 700_000)], ["count", "mean"])
    assert len(sizes) == 2
    assert max(sizes) <= PACK


def test_what_one_pack_leaves_in_the_scratch_memory_does_not_reach_the_next(route):
    backend, fields = Backend(), ("count", "pow2")
    for _ in range(2):
        summarize([torch.full((64,), math.nan)] * 2, fields, backend=backend)
        assert summarize([torch.ones(33), torch.ones(4)], fields, backend=backend)["pow2"].tolist() == pytest.approx(
            [33, 4]
        )
