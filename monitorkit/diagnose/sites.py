"""Where in the user's code something happens."""

import linecache
import os
from types import FrameType
from typing import NamedTuple

from torch import nn

from monitorkit.plan.layers import ROOT, clean_name

_LIBRARIES = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "contextlib"}


class Site(NamedTuple):
    """The innermost line outside torch and the training frameworks, and the innermost module that is being called."""

    file: str | None = None
    line: int | None = None
    module: str | None = None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else f"a line of torch's own, in {self.module}"

    def __str__(self) -> str:
        return f"{self.place}    {linecache.getline(self.file or '', self.line or 0).strip()}".rstrip()


class Sites:
    """A reader of the call stack, for one model."""

    def __init__(self, model: nn.Module) -> None:
        # By id, since the hash of a TorchMetrics module changes with its state.
        self._names = {id(module): clean_name(name) or ROOT for name, module in model.named_modules()}

    def name_of(self, module: nn.Module) -> str:
        return self._names[id(module)]

    @staticmethod
    def is_in_forward(frame: FrameType | None) -> bool:
        """Whether a module's `forward` is among the callers, however it was called."""
        while frame is not None:
            if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
                return True
            frame = frame.f_back
        return False

    def above(self, frame: FrameType | None) -> Site:
        """That of a frame's callers, up to the point at which monitorkit called them."""
        file = line = module = None
        has_left = False
        while frame is not None and not (file and module):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package == "monitorkit":
                if has_left and frame.f_code.co_name != "__torch_function__":
                    break
            elif package in _LIBRARIES:
                has_left |= frame.f_code.co_name == "backward"
                if module is None and frame.f_code.co_name == "_call_impl":
                    module, has_left = self._names.get(id(frame.f_locals["self"])), True
            elif file is None:
                file, line, has_left = frame.f_code.co_filename, frame.f_lineno, True
            frame = frame.f_back
        return Site(file, line, module)
