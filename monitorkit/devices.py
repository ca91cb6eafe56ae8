"""Moving small tensors between host and device without waiting for the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def home_of(device: torch.device) -> torch.device:
    """The device that holds the summaries of tensors on `device`. They are float64, which MPS lacks."""
    return CPU if device.type == "mps" else device


def move(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy to the host has to block: nothing else would tell when its values are there.
    return tensor.to(device, non_blocking=device.type != "cpu")


def widened(tensor: Tensor) -> Tensor:
    """In at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """A tensor of host values. `torch.tensor(values, device=...)` would synchronise the stream."""
    pinned = device.type == "cuda" and torch.cuda.is_available()
    return move(torch.tensor(values, dtype=dtype, device=CPU, pin_memory=pinned), device)


class Download:
    """A copy to the host that runs behind the work already queued on the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._done: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.Event()
            self._done.record(torch.cuda.current_stream(tensor.device))
        else:
            self._host = tensor.cpu()

    @property
    def deferred(self) -> bool:
        """Whether `wait` may block. The answer depends on the device's kind alone, so all ranks agree."""
        return self._done is not None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._host


@contextmanager
def plain_math(device: torch.device) -> Iterator[None]:
    """Shields monitor arithmetic from the autograd, inference and autocast modes that a hook may run under."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
