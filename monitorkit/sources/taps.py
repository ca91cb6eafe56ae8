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
from monitorkit.sources.picking import EVERY, Path, pick, pick_argument, pick_every, replaced

_TAPS: "WeakValueDictionary[int, Tap]" = WeakValueDictionary()
Picker = Callable[[Any], list[Tensor]]  # of a module's output
_IDS = itertools.count()
# A replayed CUDA graph would not call the listener. A torch without this tag builds none around a CPU token.
_NO_CUDA_GRAPH: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


class Tap:
    """A listener to one tensor of one module's calls, between `attach` and `detach`."""

    def __init__(
        self, module: nn.Module, source: str, path: Path | Picker | None, listener: Callable[[Tensor], None]
    ) -> None:
        self._module = module
        self._is_input, self._is_gradient = source == "input", source == "output_grad"
        self._path = path
        self._listener = listener
        self._names = argument_names(module) if self._is_input else ()
        self._hook = compat.ModuleHook(module, self, is_pre=self._is_input)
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

    def __call__(self, module: nn.Module, args: tuple[Any, ...], last: Any) -> Any:
        if callable(self._path):
            tensors = self._path(last)
        elif self._path == EVERY:
            tensors = pick_every((args, last) if self._is_input else last)
        else:
            tensor = pick_argument(args, last, self._names, self._path) if self._is_input else pick(last, self._path)
            tensors = [] if tensor is None else [tensor]
        if torch.compiler.is_compiling():
            return self._trace(tensors, last)
        if module is self._module:  # a shallow copy shares the original's hooks
            self._take(tensors)
        return None

    def _trace(self, tensors: list[Tensor], output: Any) -> Any:
        for tensor in tensors:
            if not self._is_gradient:
                _listen(tensor.detach(), self._token)
            elif tensor.requires_grad:
                output = replaced(output, tensor, _ListenToGradient.apply(tensor, self._token))
        return output if self._is_gradient else None

    # The compiler may pass over a hook's own frame, and would then take up the frames that it calls.
    @torch.compiler.disable
    def _take(self, tensors: list[Tensor]) -> None:
        if self._path == EVERY and compat.in_func_transform():
            with compat.outside_func_transforms(tensors) as tensors:
                self._take_plain(tensors)
        else:
            self._take_plain(tensors)

    def _take_plain(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_gradient:
                self.notify(tensor)
            elif tensor.requires_grad:
                self._hook_gradient(tensor)

    def notify(self, tensor: Tensor) -> None:
        # Selective checkpointing must not take the listener's ops for the model's.
        with compat.outside_dispatch_modes():
            self._listener(tensor)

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

        handle = output.register_hook(on_output)
        if output.is_leaf:  # any other's hooks end with the graph
            self._gradient_hooks.append(handle)
        # An in-place op on a view, such as a Linear's output for a 3-D input, takes the view out of the graph.
        base = compat.view_base(output)
        if base is not None and base.grad_fn is not None and _is_reshape(output, base):
            base.register_hook(on_base)


compat.only_inlined(Tap.__call__)


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    return view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()


def argument_names(module: nn.Module) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


@torch.compiler.disable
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
