"""The parameters and buffers of a model under their clean names, and a monitor's choice among them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from monitorkit.config.spec import MonitorSpec

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPERS)


@dataclass(eq=False)
class Layer:
    """Something that monitors can select. It is looked up at every reading, since modules replace their tensors.

    Attributes:
        attribute: The tensor's name in its owner.
        aliases: Every name of a shared layer, each with the module that owns it under that name.
    """

    name: str
    owner: nn.Module
    attribute: str
    aliases: dict[str, nn.Module] = field(default_factory=dict)

    def module_name(self, alias: str) -> str:
        return alias.removesuffix(self.attribute).removesuffix(".")


def current(layers: Sequence[Layer]) -> list[Tensor | None]:
    """The tensor that each layer holds now; a lazy module has none before its first call."""
    tensors = [getattr(layer.owner, layer.attribute, None) for layer in layers]
    return [None if tensor is None or is_lazy(tensor) else tensor for tensor in tensors]


class Inventory:
    """Everything in a model that monitors can select, in model order, with shared tensors listed once."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(clean_name(name), module) for name, module in model.named_modules(remove_duplicate=False)]

    @cached_property
    def parameter(self) -> list[Layer]:
        return self._tensors("named_parameters")

    @cached_property
    def buffer(self) -> list[Layer]:
        return self._tensors("named_buffers")

    def of_kind(self, kind: str) -> list[Layer]:
        return getattr(self, kind)

    def _tensors(self, method: str) -> list[Layer]:
        layers: dict[int, Layer] = {}
        for prefix, module in self._modules:
            # The base class's method: wrappers override theirs to show the tensors of what they wrap.
            for attribute, tensor in getattr(nn.Module, method)(module, recurse=False, remove_duplicate=False):
                name = f"{prefix}.{attribute}" if prefix else attribute
                layers.setdefault(id(tensor), Layer(name, module, attribute)).aliases[name] = module
        return list(layers.values())


def type_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__[:-1]]


def select(layers: Iterable[Layer], spec: MonitorSpec) -> Iterator[tuple[Layer, str]]:
    """The layers that a monitor watches, each with the first of its names that matched."""
    types = {name.rpartition(".")[2] for name in spec.types}
    for layer in layers:
        if spec.exclude and any(_matches(spec.exclude, alias) for alias in layer.aliases):
            continue
        for alias, owner in layer.aliases.items():
            if (not spec.layers or _matches(spec.layers, alias)) and (not types or types & {*type_names(owner)}):
                yield layer, alias
                break


def _matches(patterns: Iterable[re.Pattern[str]], name: str) -> bool:
    return any(pattern.search(name) for pattern in patterns)
