import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from monitorkit.kernels.rows import by_owner
from monitorkit.stats.catalog import find_stat
from monitorkit.stats.distribution import BUCKETS
from monitorkit.stats.summary import Reading
from tests.kernels.test_accuracy import CASES, NAMES, normal
from tests.support import reference
from tests.support.kernels import summarize

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::RuntimeWarning")


def fields_of(names):
    return tuple(sorted({"count", *(field for name in names for field in find_stat(name).needs)}))


def stats_of(summary, names):
    readings = {name: Reading.of(find_stat(name), summary) for name in names}
    return {
        name: [value if known else None for value, known in zip(*(part.tolist() for part in reading), strict=True)]
        for name, reading in readings.items()
    }


def expected(names, tensors):
    return {name: [reference.expect(name, tensor.cpu()) for tensor in tensors] for name in names}


def on(device, tensor):
    """With its strides, which `to` would not keep."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return tensor.to(device)
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return storage.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize("case", CASES)
def test_every_stat_is_true(backend, device, no_sync, case):
    tensor = CASES[case]()
    if device.type == "cpu" and tensor.dim() == 1:
        tensor = tensor[:70_001]  # three chunks are enough for the slow interpreter
    tensor = on(device, tensor)
    with nullcontext() if "sparse" in case else no_sync():
        summary = summarize([tensor], fields_of(NAMES), device, backend)
    assert stats_of(summary, NAMES) == expected(NAMES, [tensor])


@pytest.mark.parametrize("name", NAMES)
def test_each_specialisation(backend, device, name):
    tensors = [CASES[case]()[:300].to(device) for case in ("relu", "1e15", "all kinds of bad", "1e-15")]
    assert stats_of(summarize(tensors, fields_of([name]), device, backend), [name]) == expected([name], tensors)


def awkward(size, dtype):
    """Rows that plain float32 sums would get wrong. Those that the dtype cannot hold become zeros or infinities."""
    x, place, limits = normal(size).double(), torch.arange(size), torch.finfo(dtype)
    constant = torch.full_like(x, 0.7312).to(dtype).double()
    rows = [
        x * limits.tiny / 8,
        *(x * scale for scale in (1e-30, 1e-20, 1e-12, 1e10, 1e20, 1e30)),
        x.sign() * limits.max,
        *(constant * scale for scale in (2.0**-100, 1, 2.0**100)),
        constant.where(place != 5, constant + limits.eps / 2),
        *((1 + x * 4 * limits.eps) * scale for scale in (1e-30, 1e3, 1e30)),
        x.where(place > 0, 6e4),
        (x * 1e-30).where(place > 0, 1e30),
        (constant + x * limits.eps).where(place > 0, 0),
        x * torch.logspace(-30, 30, size),
        x * torch.where(place % 2 == 0, 1e-30, 1e30),
        (x * 1e-30).where(place > size // 2, 0),
        x + 1e3 * (place > size // 2),
        *((x * 1e30).where(place != at, bad) for at, bad in [(0, math.nan), (0, -math.inf), (9, math.inf)]),
    ]
    return torch.stack(rows).to(dtype)


SUMS = ["l1", "l2", "mean", "std", "kurtosis"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_awkward_tensors(backend, device, dtype):
    tensors = list(awkward(8400 // dtype.itemsize, dtype).to(device))  # a whole tile, and a little more
    if device.type == "cpu" and dtype == torch.bfloat16:
        del tensors[0]  # the interpreter's cast to float32 garbles subnormal bf16
    assert stats_of(summarize(tensors, fields_of(SUMS), device, backend), SUMS) == expected(SUMS, tensors)


@pytest.mark.parametrize(("dim", "size"), [(0, 1100), (1, 37)])
def test_awkward_channels(backend, device, dim, size):
    tensor = awkward(size, torch.float32).movedim(0, dim).contiguous().to(device)
    summary = by_owner(backend.summarize_channels(tensor, dim, fields_of(SUMS)), fields_of(SUMS), device)
    assert stats_of(summary, SUMS) == expected(SUMS, tensor.unbind(dim))


def test_the_limits_of_the_narrow_formats(backend, device):
    edges = torch.tensor([2.0**-25, 2.0**-17, 2.0**-10, 464.0, 61440.0, 65520.0])
    x = torch.cat([edges, edges.nextafter(edges * 2), -edges.nextafter(edges / 2)]).to(device)
    names = list(reference.LOSSES)
    assert stats_of(summarize([x], fields_of(names), device, backend), names) == expected(names, [x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unaligned_views_and_tensors_that_move(backend, device, no_sync, dtype):
    names = ["count", "l2", "std", "min"]
    for scale in (1, 3):
        whole = (normal(4200) * scale).to(device, dtype)
        tensors = [whole[start:stop] for start, stop in [(0, 4096), (1, 4200), (3, 5), (7, 4107)]]
        with no_sync():
            first, second = (summarize(tensors, fields_of(names), device, backend) for _ in range(2))
        assert stats_of(first, names) == expected(names, tensors)
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "dim"),
    [
        (lambda: normal(3, 7, 130), -1),
        (lambda: normal(3, 5, 300).bfloat16(), 1),
        (lambda: normal(2, 6, 4, 3).to(memory_format=torch.channels_last) + 1e3, 1),
        (lambda: normal(9, 1), 1),
        (lambda: normal(5, 9)[:, ::2], 0),
    ],
)
def test_channels(backend, device, no_sync, make, dim):
    tensor, names = on(device, make()), ["mean", "std", "max", "sumsq", "zero_frac"]
    with no_sync():
        summary = by_owner(backend.summarize_channels(tensor, dim, fields_of(names)), fields_of(names), device)
    assert stats_of(summary, names) == expected(names, tensor.unbind(dim))


def test_the_sketch(backend, device, no_sync):
    tensors = [normal(40_000).relu()[1:], normal(50).half(), normal(9, 9).bfloat16().T, torch.arange(5)]
    sketch, moved = torch.zeros(BUCKETS, dtype=torch.int64, device=device), [on(device, x) for x in tensors]
    with no_sync():
        backend.add_to_sketch(sketch, moved)
    bits = reference.elements(*tensors).astype(np.float32).view(np.uint32)
    assert sketch.tolist() == np.bincount(bits >> 17, minlength=BUCKETS).tolist()


def test_the_sketch_at_the_edges_of_its_window(backend, device):
    """Each tensor has all the buckets within reach of its window, be that the lowest, the highest or one between."""
    sizes = [torch.arange(start, start + 700) for start in (0, 8000, BUCKETS // 2 - 700)]
    buckets = [torch.cat([size, size[::2] + BUCKETS // 2, torch.tensor([0, BUCKETS // 2] * 9)]) for size in sizes]
    buckets += [torch.full((5,), bucket) for bucket in (0, 1, BUCKETS // 2, BUCKETS - 1)]
    sketch = torch.zeros(BUCKETS, dtype=torch.int64, device=device)
    backend.add_to_sketch(sketch, [(bucket << 17).int().view(torch.float32).to(device) for bucket in buckets])
    assert sketch.tolist() == torch.cat(buckets).bincount(minlength=BUCKETS).tolist()


def test_more_than_two_to_the_31_elements(backend, device):
    if device.type == "cpu":
        pytest.skip("the interpreter would take hours; see test_offsets_past_two_to_the_31")
    x = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=device)
    x[-1] = 7
    names = ["count", "l1", "max"]
    assert stats_of(summarize([x], fields_of(names), device, backend), names) == {
        "count": [2**31 + 5],
        "l1": [2**31 + 11],
        "max": [7],
    }


def test_offsets_past_two_to_the_31(device):
    """Launches only the last chunk, so that the rest of the tensor is never touched."""
    from monitorkit.kernels.fused import device_code, launch

    x = torch.empty(2**31 + 5, dtype=torch.bfloat16, device=device)
    x[-5:] = 3
    chunks, _ = launch.chunk_table((x.numel(),), device)
    partials = torch.zeros(1, len(device_code.COLUMNS) + 1, dtype=torch.float64, device=device)
    constants = {"DTYPE": launch.DTYPES[x.dtype], "FIELDS": launch.field_mask(["pow1"]), **launch.TILE}
    device_code.summarize_chunks[1,](
        torch.tensor([x.data_ptr()], device=device), chunks[-1:].clone(), partials, **constants
    )
    assert partials[0, device_code.COLUMNS.index("pow1")].item() == 15
