"""The host's side of the Triton kernels: tables of addresses and chunks, and the launches."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from monitorkit.devices import upload
from monitorkit.kernels import summarize as routes
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.blocks import flat_view
from monitorkit.kernels.fused import device_code
from monitorkit.kernels.fused.device_code import COLUMNS
from monitorkit.stats.summary import Summary

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# Elements per program: few enough that one activation fills a GPU, and enough to amortise a program's reductions.
CHUNK = 1 << 15
TILE = {"LOADS": 2, "LANES": 128}
CHANNELS_LAST = {"ROWS": 4, "LANES": 128, "RUN": 1}
CHANNELS_FIRST = {"ROWS": 1, "LANES": 2, "RUN": 256}
FINISH_ROWS = 128
SKETCH_LANES = 1024
# Unless told that it may have all the registers, ptxas spills in some specialisations to fit more programs on an SM.
REGISTERS = {} if torch.version.hip else {"maxnreg": 255}
_CHANNEL_PROGRAMS = 1024
_KNOWN = frozenset(COLUMNS)


class Fused(Backend):
    """What the kernels do not cover goes to the torch backend: other dtypes and p-norms, masks, tensors with gaps."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def _takes(self, tensor: Tensor) -> bool:
        is_plain = (
            tensor.dtype in DTYPES and tensor.layout == torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
        )
        is_here = tensor.is_cuda if self._device_type == "cuda" else tensor.is_cpu
        return is_plain and is_here and (tensor.is_contiguous() or flat_view(tensor) is not None)

    def summarize(self, tensors: Sequence[Tensor | None], fields: Collection[str], device: torch.device) -> Summary:
        covered = [field for field in fields if field in _KNOWN]
        rest = [field for field in fields if field not in _KNOWN]
        summary = routes.summarize(tensors, covered, device, lambda t: _one_pass if self._takes(t) else None)
        return super().summarize(tensors, ["count", *rest], device) | summary if rest else summary

    def summarize_channels(self, tensor: Tensor, dim: int, fields: Collection[str], keep: Tensor | None) -> Summary:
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
            kernel(tensor, partials, channels, inner, positions, per_program, FIELDS=mask, **tile, **REGISTERS)
            return _finished(partials, torch.arange(channels + 1, device=tensor.device) * splits, fields)

    def add_to_sketch(self, sketch: Tensor, tensors: Iterable[Tensor]) -> None:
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


def _one_pass(tensors: Sequence[Tensor], fields: Collection[str]) -> tuple[Summary, list[int]]:
    """A route: one launch reads all the tensors, and a small one leaves a row for each."""
    addresses, chunks, bounds = _tables(tensors)
    partials, dtype = _partials(len(chunks), chunks.device), DTYPES[tensors[0].dtype]
    with _on(chunks.device):
        kernel = device_code.summarize_chunks[len(chunks),]
        kernel(addresses, chunks, partials, DTYPE=dtype, FIELDS=field_mask(fields), **TILE, **REGISTERS)
        return _finished(partials, bounds, fields), [1] * len(tensors)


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
