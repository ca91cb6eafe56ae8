"""The memory that watching long attention takes."""

from collections.abc import Iterator

import torch

from benchmarks.footprint import footprint
from benchmarks.measure import DEVICE, MIB, Result
from monitorkit.kernels.attention import Attention, per_query

TOKENS, HEADS, SIZE = 8192, 4, 64


def run(backend: str) -> Iterator[Result]:
    x = torch.randn(1, HEADS, TOKENS, SIZE, device=DEVICE)
    call = Attention(x, x, [torch.zeros(TOKENS, device=DEVICE)], is_causal=True)
    peak = footprint(lambda: per_query(call, entropy=True)).peak_bytes
    yield Result(f"extra memory at {TOKENS:,} tokens, {HEADS} heads", [peak / MIB], "MiB", at_most=256)
