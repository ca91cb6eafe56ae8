"""Code that the tracer cannot see into: a custom autograd Function, or a kernel that writes through a pointer."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from monitorkit import compat
from monitorkit.diagnose.origins import UNNAMED, Call
from monitorkit.diagnose.sandbox import storage_of, tensors_among
from monitorkit.diagnose.sites import Sites, on_behalf_of, package_of


@dataclass
class Kernel:
    """One run of such code.

    Attributes:
        inherited: The label of a fault that was in its inputs already, or 0.
    """

    call: Call
    is_backward: bool
    inherited: int


class Kernels:
    """Which kernel could have written to each tensor, since it made the tensor or was given it.

    Args:
        describe: Takes a kernel's inputs, and gives those that are traced, the label that they bring, and whether they
            depend on the batch.
    """

    def __init__(self, sites: Sites, describe: Callable[[list[Tensor]], tuple[list[Tensor], int, bool]]) -> None:
        self._sites, self._describe = sites, describe
        self._writers: WeakKeyDictionary[Any, Kernel] = WeakKeyDictionary()
        self._running: tuple[FrameType, Kernel] | None = None
        self._forwards: dict[int, Call] = {}  # by the sequence number of the Function's node

    def writer_of(self, tensor: Tensor) -> Kernel | None:
        return self._writers.get(storage_of(tensor))

    def is_over(self, kernel: Kernel) -> bool:
        """Whether it is a Function that has returned."""
        return kernel.call.op != UNNAMED and (self._running is None or self._running[1] is not kernel)

    def note(self, name: str, outputs: list[Tensor]) -> Kernel | None:
        """Is told of each op that has run. Returns the kernel that it is part of."""
        frame = function_frame(sys._getframe())
        if self._running is not None and self._running[0] is not frame:
            self._running = None
        if frame is not None:
            self._running = self._running or (frame, self._of_function(frame))
            kernel = self._running[1]
        elif ("empty" in name or name.startswith(("zeros", "new_zeros", "lift_fresh"))) and (frame := _caller()):
            kernel = self._kernel(UNNAMED, frame, tensors_among(list(frame.f_locals.values())))
        else:
            return None
        self._mark(outputs, kernel)
        return kernel

    def _of_function(self, frame: FrameType) -> Kernel:
        variables = frame.f_locals
        inputs = tensors_among(variables.get("args"))
        if isinstance(node := variables.get("self"), BackwardCFunction):
            kernel = self._kernel(type(node).__name__.removesuffix("Backward"), frame, inputs)
            kernel.is_backward = True
            if (running := compat.running_node()) and (forward := self._forwards.get(running[1])):
                kernel.call = forward
            with suppress(RuntimeError):
                inputs = inputs + compat.saved_without_hooks(node)
        else:
            kernel = self._kernel(variables["cls"].__name__, frame, inputs)
            self._forwards.setdefault(compat.newest_node(), kernel.call)
        self._mark(inputs, kernel)  # some work in place
        return kernel

    def _kernel(self, name: str, frame: FrameType, given: list[Tensor]) -> Kernel:
        inputs, inherited, is_from_batch = self._describe(given)
        call = Call.of(name, self._sites.above(frame), (), inputs, is_from_batch)
        call.is_opaque = True
        return Kernel(call, False, inherited)

    def _mark(self, tensors: list[Tensor], kernel: Kernel) -> None:
        for storage in map(storage_of, tensors):
            if storage is not None:
                self._writers[storage] = kernel


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Those beyond the dispatch mode's own, up to the replay's start."""
    has_left = False
    while frame is not None:
        if package_of(frame) != "monitorkit":
            has_left |= not frame.f_globals.get("__name__", "").startswith(
                ("torch._dynamo", "torch._compile", "torch._ops")
            )
            yield frame
        elif has_left or frame.f_code is on_behalf_of.__code__:
            return
        frame = frame.f_back


def function_frame(frame: FrameType | None) -> FrameType | None:
    """The `apply` of the innermost Function that is running, unless that is torch's own, such as a checkpoint."""
    for caller in _callers(frame):
        if caller.f_globals.get("__name__") == "torch.autograd.function" and caller.f_code.co_name.startswith("apply"):
            variables = caller.f_locals
            cls = variables["cls"] if "cls" in variables else compat.function_of(variables["self"])
            return None if cls.__module__.startswith("torch.") else caller
    return None


def _caller() -> FrameType | None:
    """The frame that has called the op, unless that is torch's."""
    outside = (x for x in _callers(sys._getframe()) if not x.f_globals.get("__name__", "").startswith("torch._"))
    frame = next(outside, None)
    return None if frame is None or package_of(frame) == "torch" else frame
