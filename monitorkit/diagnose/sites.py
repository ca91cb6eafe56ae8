"""Where in the user's code something happens."""

import linecache
import os
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from monitorkit.diagnose.objects import is_installed
from monitorkit.plan.layers import ROOT, clean_name

_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "contextlib"}


class Site(NamedTuple):
    """A line, and the innermost module that is being called.

    The line is the innermost of the user's own code or of their model's classes, or else the innermost outside
    torch and the training frameworks.
    """

    file: str | None = None
    line: int | None = None
    module: str | None = None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else f"a line of torch's own, in {self.module}"

    def __str__(self) -> str:
        return f"{self.place}    {linecache.getline(self.file or '', self.line or 0).strip()}".rstrip()


def on_behalf_of(site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Makes a call that was first made at a site, which `Sites` finds here."""
    return function(*args, **kwargs)


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


class Sites:
    """A reader of the call stack, for one model."""

    def __init__(self, model: nn.Module) -> None:
        # By id, since the hash of a TorchMetrics module changes with its state.
        self._names = {id(module): clean_name(name) or ROOT for name, module in model.named_modules()}
        self._sources = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}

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
        own: tuple[Any, Any] | None = None
        other = module = None
        has_left = False
        while frame is not None and not (own and module):
            package, code = package_of(frame), frame.f_code
            if code is on_behalf_of.__code__:
                if not isinstance(frame.f_locals["function"], nn.Module):
                    own = own or frame.f_locals["site"][:2]
                break
            if package == "monitorkit":
                if has_left and code.co_name != "__torch_function__":
                    break
            elif package in _FRAMEWORKS:
                has_left |= code.co_name == "backward"
                if module is None and code.co_name == "_call_impl":
                    module, has_left = self._names.get(id(frame.f_locals["self"])), True
            elif own is None:
                has_left, other = True, other or (code.co_filename, frame.f_lineno)
                if not is_installed(code.co_filename) or frame.f_globals.get("__name__") in self._sources:
                    own = code.co_filename, frame.f_lineno
            frame = frame.f_back
        file, line = own or other or (None, None)
        return Site(file, line, module)
