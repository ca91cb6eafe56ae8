"""The host's side of the Triton kernels: tables of addresses and chunks, and the launches."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from monitorkit.devices import upload
from monitorkit.kernels.backend import Backend, Fields, Kernel
from monitorkit.kernels.blocks import is_dense
from monitorkit.kernels.fused import device_code
from monitorkit.kernels.fused.device_code import COLUMNS
from monitorkit.kernels.rows import Rows
from monitorkit.stats.summary import Summary

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# Elements per program: few enough that one activation fills a GPU, and enough to amortise a program's reductions.
CHUNK = 1 << 15
# A lane does float64 arithmetic once per tile, so each tile gives a thread 16 elements or more.
TILE = {"LOADS": 4, "LANES": 128}
CHANNELS_LAST = {"ROWS": 16, "LANES": 128, "RUN": 1}
CHANNELS_FIRST = {"ROWS": 1, "LANES": 2, "RUN": 1024}
FINISH_ROWS = 128
SKETCH_LANES = 1024
_CHANNEL_PROGRAMS = 1024
_KNOWN = frozenset(COLUMNS)


class Fused(Backend):
    """The Triton backend. What it does not cover goes to torch's: other dtypes and fields, masks, tensors with gaps."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def _takes(self, tensor: Tensor) -> bool:
        is_plain = (
            tensor.dtype in DTYPES and tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
        )
        is_here = tensor.is_cuda if self._device_type == "cuda" else tensor.is_cpu
        return is_plain and is_here and is_dense(tensor)

    def _route(self, tensor: Tensor, fields: Fields, room: int) -> str:
        is_covered = len(fields) > 1 and _KNOWN.issuperset(fields) and self._takes(tensor)
        return "triton" if is_covered else super()._route(tensor, fields, room)

    def _kernel(self, route: str, members: dict[int, Tensor], fields: Fields, room: int) -> Kernel:
        if route == "triton":
            return partial(self._one_pass, owners=tuple(members), fields=fields)
        return super()._kernel(route, members, fields, room)

    def _one_pass(self, tensors: Sequence[Tensor], owners: tuple[int, ...], fields: Fields) -> list[Rows]:
        """One launch reads all the tensors, and a small one leaves a row for each."""
        if not all(self._takes(tensor) and tensor.device == tensors[0].device for tensor in tensors):
            raise ValueError("a tensor can no longer be read by its address")
        addresses, chunks, bounds = _tables(tensors)
        partials, dtype = _partials(len(chunks), chunks.device), DTYPES[tensors[0].dtype]
        with _on(chunks.device):
            kernel = device_code.summarize_chunks[len(chunks),]
            kernel(addresses, chunks, partials, DTYPE=dtype, FIELDS=field_mask(fields), **TILE)
            return [Rows(_finished(partials, bounds, fields), owners, None)]

    def summarize_channels(self, tensor: Tensor, dim: int, fields: Fields, keep: Tensor | None = None) -> list[Rows]:
        if keep is not None or not _KNOWN.issuperset(fields) or not self._takes(tensor):
            return super().summarize_channels(tensor, dim, fields, keep)
        channels = tensor.size(dim)
        # Whatever the order of a dense tensor's axes, in memory it is (outer, channels, inner).
        inner = tensor.stride(dim) if channels > 1 else tensor.numel()
        positions = tensor.numel() // channels
        tile = CHANNELS_LAST if inner == 1 else CHANNELS_FIRST
        step, blocks = tile["ROWS"] * tile["RUN"], triton.cdiv(channels, tile["LANES"])
        per_program = step * triton.cdiv(positions, step * max(1, _CHANNEL_PROGRAMS // blocks))
        splits = triton.cdiv(positions, per_program)
        partials, mask = _partials(channels * splits, tensor.device), field_mask(fields)
        with _on(tensor.device):
            kernel = device_code.summarize_channel_blocks[blocks, splits]
            kernel(tensor, partials, channels, inner, positions, per_program, FIELDS=mask, **tile)
            summary = _finished(partials, torch.arange(channels + 1, device=tensor.device) * splits, fields)
        return [Rows(summary, tuple(range(channels)), None)]

    def add_to_sketch(self, sketch: Tensor, tensors: Sequence[Tensor]) -> None:
        by_dtype: dict[torch.dtype | None, list[Tensor]] = {}
        for tensor in tensors:
            is_taken = self._takes(tensor) and tensor.device == sketch.device and tensor.numel()
            by_dtype.setdefault(tensor.dtype if is_taken else None, []).append(tensor)
        for dtype, alike in by_dtype.items():
            if dtype is None:
                super().add_to_sketch(sketch, alike)
                continue
            addresses, chunks, _ = _tables(alike)
            with _on(sketch.device):
                device_code.sketch_chunks[len(chunks),](
                    addresses, chunks, sketch, DTYPE=DTYPES[dtype], LANES=SKETCH_LANES
                )


def field_mask(fields: Collection[str]) -> int:
    # The kernels' extremes pass over NaNs, and get them back from their count.
    wanted = {*fields, "count", *(["nans"] if {"min", "max", "absmax"} & {*fields} else [])}
    return sum(1 << COLUMNS.index(field) for field in wanted)


def _partials(rows: int, device: torch.device) -> Tensor:
    """Each row has the columns, then the pivot of its moments."""
    return torch.empty(rows, len(COLUMNS) + 1, dtype=torch.float64, device=device)


def _finished(partials: Tensor, bounds: Tensor, fields: Collection[str]) -> Summary:
    out = partials.new_empty(len(COLUMNS), len(bounds) - 1)
    device_code.finish[len(bounds) - 1,](partials, bounds, out, FIELDS=field_mask(fields), ROWS=FINISH_ROWS)
    return {field: out[COLUMNS.index(field)] for field in fields}


def _tables(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Addresses are taken afresh each time, since gradients move; the upload is saved where they have not."""
    device = tensors[0].device
    addresses = _addresses(tuple(map(Tensor.data_ptr, tensors)), device)
    return addresses, *chunk_table(tuple(map(Tensor.numel, tensors)), device)


@lru_cache(maxsize=1024)
def _addresses(pointers: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(pointers, device, torch.int64)


@lru_cache(maxsize=256)
def chunk_table(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows of tensor, start and length, all int64; and the bounds of each tensor's rows."""
    chunks = [(i, start, min(CHUNK, size - start)) for i, size in enumerate(sizes) for start in range(0, size, CHUNK)]
    bounds = [0, *accumulate(math.ceil(size / CHUNK) for size in sizes)]
    return upload(chunks, device, torch.int64), upload(bounds, device, torch.int64)


def _on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
