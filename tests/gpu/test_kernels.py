from contextlib import nullcontext

import numpy as np
import pytest
import torch

from monitorkit.stats.catalog import find_stat
from monitorkit.stats.distribution import BUCKETS
from monitorkit.stats.reading import Reading
from tests.kernels.test_accuracy import CASES, NAMES, normal
from tests.support import reference

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::RuntimeWarning")


def fields_of(names):
    return sorted({"count", *(field for name in names for field in find_stat(name).needs)})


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
        summary = backend.summarize([tensor], fields_of(NAMES), device)
    assert stats_of(summary, NAMES) == expected(NAMES, [tensor])


@pytest.mark.parametrize("name", NAMES)
def test_each_specialisation(backend, device, name):
    tensors = [CASES[case]()[:300].to(device) for case in ("relu", "1e15", "all kinds of bad", "1e-15")]
    assert stats_of(backend.summarize(tensors, fields_of([name]), device), [name]) == expected([name], tensors)


def test_the_limits_of_the_narrow_formats(backend, device):
    edges = torch.tensor([2.0**-25, 2.0**-17, 2.0**-10, 464.0, 61440.0, 65520.0])
    x = torch.cat([edges, edges.nextafter(edges * 2), -edges.nextafter(edges / 2)]).to(device)
    names = list(reference.LOSSES)
    assert stats_of(backend.summarize([x], fields_of(names), device), names) == expected(names, [x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unaligned_views_and_tensors_that_move(backend, device, no_sync, dtype):
    names = ["count", "l2", "std", "min"]
    for scale in (1, 3):
        whole = (normal(4200) * scale).to(device, dtype)
        tensors = [whole[start:stop] for start, stop in [(0, 4096), (1, 4200), (3, 5), (7, 4107)]]
        with no_sync():
            first, second = (backend.summarize(tensors, fields_of(names), device) for _ in range(2))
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
        summary = backend.summarize_channels(tensor, dim, fields_of(names), None)
    assert stats_of(summary, names) == expected(names, tensor.unbind(dim))


def test_the_sketch(backend, device, no_sync):
    tensors = [normal(40_000).relu()[1:], normal(50).half(), normal(9, 9).bfloat16().T, torch.arange(5)]
    sketch, moved = torch.zeros(BUCKETS, dtype=torch.int64, device=device), [on(device, x) for x in tensors]
    with no_sync():
        backend.add_to_sketch(sketch, moved)
    bits = reference.elements(*tensors).astype(np.float32).view(np.uint32)
    assert sketch.tolist() == np.bincount(bits >> 17, minlength=BUCKETS).tolist()


def test_more_than_two_to_the_31_elements(backend, device):
    if device.type == "cpu":
        pytest.skip("the interpreter would take hours; see test_offsets_past_two_to_the_31")
    x = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=device)
    x[-1] = 7
    names = ["count", "l1", "max"]
    assert stats_of(backend.summarize([x], fields_of(names), device), names) == {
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
