"""The loss of a loop that has no `step` function: the torch calls between the model's return and backward."""

import sys
from contextlib import nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from monitorkit import compat
from monitorkit.diagnose.kernels import function_frame
from monitorkit.diagnose.objects import Unrepeatable
from monitorkit.diagnose.sites import Site, Sites, on_behalf_of
from monitorkit.loop import OPERANDS
from monitorkit.sources.picking import tensors_in

_MOST_CALLS = 2000


class _Ref(NamedTuple):
    """A tensor's place in a replay: among the results of a call, in the batch, or among its operands."""

    call: int | str
    position: int


class _Call(NamedTuple):
    """Of a model or a torch function. The first has no `arguments`: it takes the batch."""

    function: Any
    arguments: Any
    has_gradients: bool
    autocast: torch.dtype | None
    site: Site


class Tape:
    """The calls of one micro-batch, from the model's first.

    Attributes:
        script: The calls, and the loss once it is known. A replay runs a copy.
        operands: The tensors from elsewhere that have a row for each sample, such as the targets.
    """

    def __init__(self, device: torch.device, sites: Sites) -> None:
        self._device, self._sites = device.type, sites
        self.script: dict[str, Any] = {"calls": [], "loss": None, "device": device.type}
        self.operands: list[Tensor] = []
        self._known: Any = WeakTensorKeyDictionary()
        self._functions: dict[int, int] = {}  # the calls of custom Functions, by the sequence numbers of their nodes
        self._rows: torch.Size | None = None
        self.is_open = True

    def __len__(self) -> int:
        return len(self.script["calls"])

    def add(self, function: Any, args: Any, kwargs: Any, frame: FrameType | None = None) -> None:
        if len(self):
            arguments = compat.tree_map_only(Tensor, self._ref, (args, kwargs))
        else:
            arguments, batch = None, [x for _, x in tensors_in(dict(enumerate(args)) | kwargs)]
            self._known.update({tensor: _Ref("batch", position) for position, tensor in enumerate(batch)})
            self._rows = batch[0].shape[:1] if batch else None
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        site = self._sites.above(frame or sys._getframe())
        self.script["calls"].append(_Call(function, arguments, torch.is_grad_enabled(), autocast, site))
        self.is_open = len(self) < _MOST_CALLS

    def add_function(self, apply: FrameType) -> None:
        """A custom Function is one call. It shows itself by those that its forward makes."""
        if (node := compat.newest_node()) not in self._functions:
            self._functions[node] = len(self)
            with torch.enable_grad():  # as it was around `apply`
                self.add(apply.f_locals["cls"].apply, apply.f_locals["args"], apply.f_locals["kwargs"], apply)

    def add_result(self, result: Any) -> None:
        for position, (_, tensor) in enumerate(tensors_in(result)):
            self._known[tensor] = _Ref(len(self) - 1, position)

    def _ref(self, tensor: Tensor) -> Any:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if isinstance(tensor.grad_fn, BackwardCFunction) and compat.number_of(tensor.grad_fn) in self._functions:
            return _Ref(self._functions[compat.number_of(tensor.grad_fn)], tensor.output_nr)
        if tensor not in self._known:
            if tensor.is_nested or not tensor.dim() or tensor.shape[:1] != self._rows:
                return tensor.detach()
            self._known[tensor] = _Ref(OPERANDS, len(self.operands))
            self.operands.append(tensor.detach())
        return self._known[tensor]

    def end(self, loss: Any = None) -> None:
        if self.is_open and isinstance(loss, Tensor):
            is_known = loss in self._known or isinstance(loss.grad_fn, BackwardCFunction)
            self.script["loss"] = ref if is_known and isinstance(ref := self._ref(loss), _Ref) else None
        self.is_open = False


def play(script: dict[str, Any], batch: dict[Any, Any]) -> Any:
    """Gives the loss or, if the tape does not reach it, what the models gave."""
    batch = dict(batch)
    results: dict[int | str, list[Tensor]] = {OPERANDS: batch.pop(OPERANDS, [])}
    results["batch"], outputs = [tensor for _, tensor in tensors_in(batch)], []

    def resolved(tree: Any) -> Any:
        return compat.tree_map_only(_Ref, lambda ref: results[ref.call][ref.position], tree, _is_ref)

    for index, call in enumerate(script["calls"]):
        try:
            args, kwargs = resolved(call.arguments) if index else _arguments_in(batch)
            with torch.set_grad_enabled(call.has_gradients and torch.is_grad_enabled()), _precision(script, call):
                result = on_behalf_of(call.site, call.function, args, kwargs)
        except Exception as error:
            if not index or isinstance(error, Unrepeatable | torch.OutOfMemoryError):
                raise
            break  # a call with an effect that the tape does not have
        results[index] = [tensor for _, tensor in tensors_in(result)]
        outputs += [result] * isinstance(call.function, nn.Module)
    else:
        if script["loss"] is not None:
            return resolved(script["loss"])
    return outputs[0] if len(outputs) == 1 else outputs


def _is_ref(value: object) -> bool:
    return isinstance(value, _Ref)


def _arguments_in(batch: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
    args = [value for key, value in batch.items() if isinstance(key, int)]
    return args, {key: value for key, value in batch.items() if isinstance(key, str)}


def _precision(script: dict[str, Any], call: _Call) -> Any:
    if call.autocast is None and not torch.is_autocast_enabled(script["device"]):
        return nullcontext()
    return torch.autocast(script["device"], call.autocast, enabled=call.autocast is not None)


class Taping(TorchFunctionMode):
    """A function mode that is on between the model's calls, for as long as a tape is open."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: Tape | None = None
        self._depth = 0
        self._is_on = False

    @property
    def is_open(self) -> bool:
        return self.tape is not None and self.tape.is_open

    def before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._depth:
            self._depth += 1
        elif self.tape is not None and self.tape.is_open:
            self.tape.add(model, args, kwargs)
            self._depth = 1

    def after_model(self, output: Any) -> None:
        if self._depth == 1 and self.tape is not None and self.tape.is_open and output is not None:
            self.tape.add_result(output)
            if not self._is_on:
                self._is_on = True
                self.__enter__()
        self._depth = max(self._depth - 1, 0)

    def end(self, loss: Any = None) -> None:
        self.pause()
        if self.tape is not None:
            self.tape.end(loss)
        self.tape = None

    def pause(self) -> None:
        if self._is_on:
            self._is_on = not compat.remove_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.tape is None or not self.tape.is_open:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "backward" or compat.in_func_transform():
            self.tape.end(args[0] if name == "backward" else None)
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() and (apply := function_frame(sys._getframe())) and "cls" in apply.f_locals:
            self.tape.add_function(apply)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) or name == "__setitem__":
            self.tape.add(func, args, kwargs)
            self.tape.add_result(result)
        return result
