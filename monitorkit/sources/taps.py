"""Module hooks that hand activations to a function, in eager and in compiled code alike.

Compiled code cannot call Python, so there a tap calls an opaque custom op. The op finds its listener through a token
tensor. To the compiler that is data, so blocks of the same shape share one graph however many are tapped.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from monitorkit import compat
from monitorkit.sources.picking import Path, pick, pick_argument, replaced

_TAPS: "WeakValueDictionary[int, Tap]" = WeakValueDictionary()
_IDS = itertools.count()
# A replayed CUDA graph would not call the listener. A torch without this tag builds none around a CPU token.
_NO_CUDA_GRAPH: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


class Tap:
    """A listener to one tensor of one module's calls, between `attach` and `detach`."""

    def __init__(self, module: nn.Module, source: str, path: Path | None, listener: Callable[[Tensor], None]) -> None:
        self._module = module
        self._source = source
        self._path = path
        self._listener = listener
        self._names = argument_names(module) if source == "input" else ()
        self._hook = compat.ModuleHook(module, self, is_pre=source == "input")
        self._gradient_hooks: list[RemovableHandle] = []
        key = next(_IDS)
        with torch.inference_mode(False):
            self._token = torch.tensor(key, device="cpu")
        _TAPS[key] = self

    def attach(self) -> None:
        self._hook.attach()

    def detach(self) -> None:
        self._hook.detach()
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that is copied or pickled in the middle of a due batch takes its hooks along.
        return Inert, ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], last: Any) -> Any:
        is_input = self._source == "input"
        tensor = pick_argument(args, last, self._names, self._path) if is_input else pick(last, self._path)
        if tensor is None or (self._source == "output_grad" and not tensor.requires_grad):
            return None
        if torch.compiler.is_compiling():
            if self._source == "output_grad":
                return replaced(last, tensor, _ListenToGradient.apply(tensor, self._token))
            _listen(tensor.detach(), self._token)
        elif module is not self._module:
            pass  # a shallow copy shares the original's hooks
        elif self._source == "output_grad":
            self._hook_gradient(tensor)
        else:
            self.notify(tensor)
        return None

    # The compiler may pass over a hook's own frame, and would then take up the frames that it calls.
    @torch.compiler.disable
    def notify(self, tensor: Tensor) -> None:
        # A forward that runs during backward is a checkpoint's recomputation, and has been counted.
        if self._source == "output_grad" or not compat.in_backward():
            # Selective checkpointing must not take the listener's ops for the model's.
            with compat.outside_dispatch_modes():
                self._listener(tensor)

    @torch.compiler.disable
    def _hook_gradient(self, output: Tensor) -> None:
        is_seen = False
        shape = output.shape if not output.is_nested else ()

        def on_output(gradient: Tensor | None) -> None:
            nonlocal is_seen
            if gradient is not None:
                is_seen = True
                self.notify(gradient)

        def on_base(gradient: Tensor | None) -> None:
            if gradient is not None and not is_seen:
                self.notify(gradient.reshape(shape))

        self._gradient_hooks.append(output.register_hook(on_output))
        # An in-place op on a view, such as a Linear's output for a 3-D input, takes the view out of the graph.
        base = compat.view_base(output)
        if base is not None and base.grad_fn is not None and _is_reshape(output, base):
            self._gradient_hooks.append(base.register_hook(on_base))


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    return view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()


def argument_names(module: nn.Module) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


class Inert:
    """What a hook becomes in a copy of the model."""

    def __call__(self, *_: object) -> None:
        return None


def _deliver(tensor: Tensor, token: Tensor) -> None:
    if (tap := _TAPS.get(int(token))) is not None:
        tap.notify(tensor.detach())  # a new object: compiled code refills its buffers, and counts no in-place op


# Declared as changing its token, or the compiler would drop an op that returns nothing.
@torch.library.custom_op("monitorkit::listen", mutates_args=["token"], **_NO_CUDA_GRAPH)
def _listen(tensor: Tensor, token: Tensor) -> None:
    _deliver(tensor, token)


# A backward graph may not change its inputs, so this one stays alive by lying on the gradient's path.
@torch.library.custom_op("monitorkit::pass_on", mutates_args=[], **_NO_CUDA_GRAPH)
def _pass_on(tensor: Tensor, token: Tensor) -> Tensor:
    _deliver(tensor, token)
    return tensor.clone()


_listen.register_fake(lambda tensor, token: None)
_pass_on.register_fake(lambda tensor, token: torch.empty_like(tensor))


class _ListenToGradient(torch.autograd.Function):
    """The identity, whose backward shows the gradient to a tap."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(token)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _pass_on(gradient, *ctx.saved_tensors), None
