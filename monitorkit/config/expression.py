"""The grammar of an entry in `stats`: `[source.]stat`, a quotient of two, or a user's function; then a history."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monitorkit.catalog import SOURCES
from monitorkit.errors import FailedAssertion, suggest
from monitorkit.paths import import_object
from monitorkit.stats.catalog import HISTORIES, NAMED, BaseStat, find_stat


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


@dataclass(frozen=True)
class Term:
    """A stat of the monitor's own source or, if `source` is set, of another one."""

    stat: BaseStat
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.source}.{self.stat.name}" if self.source else self.stat.name


@dataclass(frozen=True)
class Expression:
    """One term, or two for a quotient."""

    terms: tuple[Term, ...]
    history: str | None = None

    def __str__(self) -> str:
        path = str(self.stat.function) if isinstance(self.stat, UserStat) else self.stat.path
        return f"{path.partition(':')[0]}:{self._name}" if path else self._name

    @property
    def _name(self) -> str:
        return "/".join(map(str, self.terms)) + (f"_{self.history}" if self.history else "")

    @property
    def stat(self) -> BaseStat:
        return self.terms[0].stat

    @cached_property
    def plain(self) -> "Expression":
        """The same without its history."""
        return Expression(self.terms)

    @cached_property
    def key(self) -> str:
        return self._name.replace("/", "_over_")


def parse_expression(entry: object, siblings: Iterable[object] = ()) -> Expression:
    """An entry of `stats`, or the `stat` of a rule.

    Args:
        siblings: The monitor's stats as written. The functions among them can be referred to by their bare names.
    """
    if callable(entry):
        return Expression((Term(UserStat.of(UserFunction(entry))),))
    if not isinstance(entry, str):
        raise ValueError(f"expected the name of a stat. {suggest(entry, NAMED)}")
    text = entry.strip()
    name, _, history = text.rpartition("_")
    spellings = [(text, None), *([(name, history.lower())] if history.lower() in HISTORIES else [])]
    if "." in text.rpartition(":")[2]:
        spellings.reverse()  # an entry of a function's mapping cannot be looked up, so any name would pass for one
    errors = []
    for name, suffix in spellings:
        try:
            return Expression(_parse_terms(name, siblings), suffix)
        except ValueError as error:
            errors.append(error)
    raise min(errors, key=lambda error: text in str(error))


def _parse_terms(text: str, siblings: Iterable[object]) -> tuple[Term, ...]:
    if ":" in text:
        module, _, name = text.partition(":")
        name, _, entry = name.partition(".")
        path = f"{module}:{name}"
        return (Term(find_stat(path) or UserStat.of(UserFunction.named(path), entry or None)),)
    parts = text.lower().replace("_over_", "/").split("/")
    if len(parts) > 2:
        raise ValueError("a quotient has two parts, such as rms/param.rms")
    try:
        return tuple(_parse_term(part.strip()) for part in parts)
    except ValueError:
        name, _, entry = text.partition(".")
        for sibling in siblings:
            if callable(sibling) or ":" in str(sibling):
                stat = parse_expression(sibling).stat
                if isinstance(stat, UserStat) and stat.function.name == name:
                    return (Term(UserStat.of(stat.function, entry or None)),)
                if stat.path and stat.name == text:
                    return (Term(stat),)
        raise


def _parse_term(text: str) -> Term:
    if stat := find_stat(text):
        return Term(stat)
    source, dot, name = text.partition(".")
    if not dot or name[:1].isdigit():
        raise ValueError(f"unknown stat '{text}'. {suggest(text, NAMED, 60)}")
    if source not in SOURCES:
        raise ValueError(
            f"unknown source '{source}'. {suggest(source, SOURCES)} A function is written {source}:{name}."
        )
    return Term(_parse_term(name).stat, source)
