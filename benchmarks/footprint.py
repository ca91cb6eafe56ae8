"""What a callback costs besides time, as the profiler sees it."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity, profile

from benchmarks.measure import ON_GPU, Work
from benchmarks.rig import metered

# `tolist` and `numpy` are not ops, but each calls `resolve_conj` once.
_HOST_READS = ("aten::item", "aten::is_nonzero", "aten::resolve_conj")


class Footprint(NamedTuple):
    """
    Attributes:
        ops: On a GPU, kernels and copies. On the CPU, the ATen ops called from Python, views and host reads aside.
        host_reads: On a GPU, copies to the host. On the CPU, conversions of a tensor to Python or NumPy values.
        peak_bytes: The most that tensors held at once, beyond what they held before.
    """

    ops: int
    host_reads: int
    peak_bytes: int


def footprints(module: LightningModule, callbacks: Mapping[str, Callback], **options: Any) -> dict[str, Footprint]:
    """The counts are those of a second step. The peak covers the first too, which allocates whatever is kept."""
    readings = metered(module, callbacks, 2, footprint, **options)
    return {
        name: Footprint(
            ops=sum(hook.ops for hook in second),
            host_reads=sum(hook.host_reads for hook in second),
            peak_bytes=max(hook.peak_bytes for hook in first + second),
        )
        for name, (first, second) in readings.items()
    }


def footprint(work: Work) -> Footprint:
    return _on_gpu(work) if ON_GPU else _on_cpu(work)


def _on_gpu(work: Work) -> Footprint:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    launched = [event.name for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    downloads = sum(name.startswith("Memcpy DtoH") for name in launched)
    return Footprint(len(launched), downloads, torch.cuda.max_memory_allocated() - before)


def _on_cpu(work: Work) -> Footprint:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    calls = [op for event in profiler.events() or () if event.cpu_parent is None for op in _outermost_ops(event)]
    host_reads = sum(op.name in _HOST_READS for op in calls)
    ops = sum(op.name not in _HOST_READS and _computes(op) for op in calls)
    assert profiler.profiler is not None
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))
    return Footprint(ops, host_reads, max([0, *held]))


def _outermost_ops(event: FunctionEvent) -> Iterator[FunctionEvent]:
    if event.name.startswith("aten::"):
        yield event
    else:
        for child in event.cpu_children:
            yield from _outermost_ops(child)


def _computes(op: FunctionEvent) -> bool:
    """`reshape` and `to` are declared as views, and only what they call shows whether they copied."""
    return op.name.startswith("aten::") and (not _is_view(op.name) or any(map(_computes, op.cpu_children)))


@cache
def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
    return any(getattr(packet, overload).is_view for overload in packet.overloads())
