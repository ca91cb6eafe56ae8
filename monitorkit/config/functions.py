"""The user's own functions, given as `module:function` or as callables."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from monitorkit.errors import FailedAssertion, suggest
from monitorkit.stats.catalog import BaseStat


@dataclass(frozen=True)
class UserFunction:
    function: Callable[[Any], Any]

    @classmethod
    def named(cls, path: str) -> "UserFunction":
        module_name, _, name = path.strip().partition(":")
        try:
            module = import_module(module_name)
        except Exception as error:
            raise ValueError(f"cannot import {module_name} ({type(error).__name__}: {error})") from None
        if not callable(function := getattr(module, name, None)):
            others = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise ValueError(f"{module_name} has no function {name}. {suggest(name, others, 8)}")
        return cls(function)

    @property
    def name(self) -> str:
        inner = getattr(self.function, "func", self.function)  # of a partial
        return getattr(inner, "__name__", type(inner).__name__).strip("<>")

    def __str__(self) -> str:
        return f"{getattr(self.function, '__module__', '')}:{self.name}"

    def __call__(self, tensor: Any) -> Any:
        import torch  # only now, so that a config can be checked without it

        try:
            # Neither an in-place op nor a random draw in the function may change the training.
            with torch.random.fork_rng([tensor.device] if tensor.is_cuda else []):
                return self.function(tensor.clone())
        except AssertionError as error:
            raise FailedAssertion(
                f"{self.name} asserted: {error}" if str(error) else f"{self.name} asserted"
            ) from error


@dataclass(frozen=True)
class UserStat(BaseStat):
    """
    Attributes:
        entry: The one name to take from the mapping that the function returns.
    """

    function: UserFunction
    entry: str | None = None

    @classmethod
    def of(cls, function: UserFunction, entry: str | None = None) -> "UserStat":
        return cls(f"{function.name}.{entry}" if entry else function.name, "", function, entry)

    def __reduce__(self) -> tuple[object, ...]:
        return UserStat.of, (self.function, self.entry)
