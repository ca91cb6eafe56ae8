"""Choosing a backend, and checking Triton's kernels on the device before a run depends on them."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from monitorkit.kernels.backend import Backend, Summarizer
from monitorkit.kernels.rows import by_owner
from monitorkit.kernels.stored import stored_choice
from monitorkit.stats.catalog import STATS
from monitorkit.stats.distribution import BUCKETS


def why_not_triton(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; install monitorkit's `triton` extra, or use `backend: torch`"
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"Triton needs a CUDA device, and this run is on {device.type}; use `backend: auto`"
    return None


def choose_backend(name: str, device: torch.device, warn: Callable[[str], None]) -> Backend:
    # A faulty kernel can kill a run, so `auto` goes by what `monitorkit selftest` has found on this machine.
    is_wanted = name == "triton" or (name == "auto" and device.type == "cuda" and stored_choice(device) == "triton")
    if not is_wanted or why_not_triton(device):
        return Backend()
    try:
        from monitorkit.kernels.fused.launch import Fused

        fused = Fused(device.type)
        self_check(fused, device)
    except Exception as error:
        warn(f"Triton's kernels failed their check on {device}, so torch's are used: {type(error).__name__}: {error}")
        return Backend()
    return fused


def self_check(backend: Backend, device: torch.device) -> None:
    """Compares a backend with torch's on a few awkward tensors. Draws no random numbers."""
    fields = tuple(sorted({"count", "finite_min", *(field for stat in STATS.values() for field in stat.needs)}))
    wave = torch.arange(40_003, dtype=torch.float32, device=device).sin().mul(500).clamp(min=-400).round() + 3
    broken = wave[:100].clone()
    broken[3:4], broken[7:8] = torch.nan, torch.inf
    tensors = [wave[1:], broken, wave[:9000].bfloat16()[3:], wave[:600].half().view(20, 30).T]

    def results(candidate: Backend) -> list[dict[str, Tensor]]:
        sketch = torch.zeros(BUCKETS, dtype=torch.int64, device=device)
        candidate.add_to_sketch(sketch, [tensor for tensor in tensors if tensor is not broken])
        cube = wave[:630].view(6, 15, 7)
        found = [
            Summarizer(candidate, fields)(tensors),
            *(candidate.summarize_channels(cube, x, fields) for x in (1, 2)),
        ]
        return [*(by_owner(rows, fields, device) for rows in found), {"sketch": sketch}]

    for ours, reference in zip(results(backend), results(Backend()), strict=True):
        for field, expected in reference.items():
            scale = expected.double().nan_to_num(0, 0, 0).abs().max().item()
            tolerance = 0 if field == "sketch" else 1e-5 * scale
            torch.testing.assert_close(
                ours[field], expected, rtol=0, atol=tolerance, equal_nan=True, msg=f"{field} differs"
            )
