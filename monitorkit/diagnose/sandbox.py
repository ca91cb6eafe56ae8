"""Running a model so that nothing can tell afterwards."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from monitorkit import compat
from monitorkit.diagnose.state import Restore, Unrepeatable, remember


class Generators(NamedTuple):
    """The state of every global random generator that a step on one device can draw from."""

    device: torch.device
    tensors: dict[str, Tensor]  # torch's, by device type
    python: Any = None
    numpy: Any = None

    @classmethod
    def now(cls, device: torch.device) -> "Generators":
        tensors = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            tensors[device.type] = torch.get_device_module(device.type).get_rng_state(device)
        return cls(device, tensors, random.getstate(), np.random.get_state())

    def restore(self) -> None:
        torch.set_rng_state(self.tensors["cpu"])
        if self.device.type != "cpu" and self.device.type in self.tensors:
            torch.get_device_module(self.device.type).set_rng_state(self.tensors[self.device.type], self.device)
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_nested else None


def tensors_among(*values: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(values) if isinstance(leaf, Tensor)]


class WriteGuard(compat.TorchDispatchMode):
    """A dispatch mode that refuses collectives, and can undo each write to a tensor that was made before it."""

    def __init__(self) -> None:
        super().__init__()
        self._made: WeakSet[Any] = WeakSet()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            name = op.overloadpacket.__name__.strip("_")
            raise Unrepeatable(f"it calls the collective {name}, which no other rank would join")
        written = tensors_among(compat.written_by(op, args, kwargs))
        for tensor in written:
            if storage_of(tensor) not in self._made and torch.Tag.inplace_view not in op.tags:
                self._overwritten.append((tensor.detach(), tensor.clone()))
        result = self.run(op, args, kwargs, written)
        if not (written or op.is_view):
            self._made.update(storage for storage in map(storage_of, tensors_among(result)) if storage is not None)
        return result

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        return op(*args, **kwargs)

    def undo(self) -> None:
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            if tensor.shape == before.shape:  # an empty `out` has been resized, and had nothing to lose
                tensor.data.copy_(before)


@contextmanager
def sandbox(
    model: nn.Module,
    device: torch.device,
    guard: WriteGuard,
    owners: Sequence[object] = (),
    earlier: Sequence[Restore] = (),
) -> Iterator[None]:
    """Puts back the modules' attributes, buffers and gradients, the generators, and what `guard` has seen written.

    Within it the parameters are stand-ins that share the weights' memory but none of their hooks, such as DDP's.

    Args:
        earlier: Takes the modules' attributes back to an earlier moment, for as long as it lasts.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.callback(Generators.now(device).restore)
        remember([*model.modules(), *owners], undo)
        if earlier:
            for restore in earlier:
                restore()
            remember(list(model.modules()), undo)  # what has come back may have to be barred too
        for buffer in (x.data for x in model.buffers() if not is_lazy(x) and not x.is_inference()):
            undo.callback(buffer.copy_, buffer.clone())  # batch norm's op does not declare its writes
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        undo.callback(guard.undo)
        replace_tensors(model, lambda x: nn.Parameter(x.data, x.requires_grad) if type(x) is nn.Parameter else x)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))  # for one order of autograd's nodes
        yield


def replace_tensors(model: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    """Of the parameters and the buffers. Those that were tied stay so."""
    replaced: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*nn.Module.named_parameters(module, **own), *nn.Module.named_buffers(module, **own)]:  # type: ignore[arg-type]
            if tensor not in replaced:
                replaced[tensor] = replacement(tensor)
            compat.table_of(module, name)[name] = replaced[tensor]
