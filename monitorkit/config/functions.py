"""The user's own functions, given as `module:function` or as callables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monitorkit.errors import FailedAssertion
from monitorkit.paths import import_object
from monitorkit.stats.catalog import BaseStat


@dataclass(frozen=True)
class UserFunction:
    """A function of one tensor, which can change neither that tensor nor the random generators."""

    function: Callable[[Any], Any]

    @classmethod
    def named(cls, path: str) -> "UserFunction":
        if not callable(function := import_object(path, "function")):
            raise ValueError(f"{path} is no function")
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
            with torch.random.fork_rng([] if tensor.is_cpu else [tensor.device], device_type=tensor.device.type):
                return self.function(tensor.clone())
        except AssertionError as error:
            raise FailedAssertion(
                f"{self.name} asserted: {error}" if str(error) else f"{self.name} asserted"
            ) from error


@dataclass(frozen=True)
class UserStat(BaseStat):
    """What a user's function returns for each tensor.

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
