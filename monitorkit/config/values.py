"""Parsers for single config values. Each takes the ordinary spellings and raises `ValueError` with what to write."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import regex

from monitorkit.errors import Fault, suggest

T = TypeVar("T")
Parser = Callable[[Any], T]

_SEARCH_SECS = 0.25
_FLAGS = (re.ASCII, re.DOTALL, re.IGNORECASE, re.MULTILINE, re.VERBOSE)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and (parsed := float(value)) == parsed:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ValueError("expected a number")


def integer(minimum: int, maximum: float = math.inf) -> Parser[int]:
    def parse(value: Any) -> int:
        try:
            if (parsed := number(value)).is_integer() and minimum <= parsed <= maximum:
                return int(parsed)
        except ValueError:
            pass
        limit = f" and at most {maximum:,}" if maximum < math.inf else ""
        raise ValueError(f"expected a whole number, {minimum} or more{limit}")

    return parse


def boolean(value: Any) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise ValueError("expected true or false")
    return truth


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("expected text")
    return str(value).strip()


def choice(noun: str, choices: Collection[str]) -> Parser[str]:
    def parse(value: Any) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise ValueError(f"unknown {noun}. {suggest(name, choices)}")
        return name

    return parse


def pattern(value: Any) -> re.Pattern[str]:
    if isinstance(value, re.Pattern):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("expected a regex; put it in quotes")
    try:
        return re.compile(str(value))
    except re.error as error:
        glob = " Write .* for a wildcard." if "*" in str(value) else ""
        raise ValueError(f"not a valid regex ({error}).{glob}") from None


class EndlessSearch(ValueError):
    """A regex that backtracks."""

    def __init__(self, pattern: str, name: str) -> None:
        super().__init__(
            f"this regex was still searching '{name}' after {_SEARCH_SECS} s. "
            "A repeat within a repeat, as in (.*)* or (\\w+\\.?)+, backtracks without end; take one of them out."
        )
        self.pattern = pattern


@lru_cache(maxsize=1024)
def _interruptible(pattern: re.Pattern[str]) -> Any:
    """`re` cannot be given a time limit."""
    return regex.compile(pattern.pattern, sum(regex.RegexFlag[x.name or ""] for x in _FLAGS if pattern.flags & x))


def search(pattern: re.Pattern[str], name: str) -> re.Match[str] | None:
    """A user's regex on one name."""
    try:
        return _interruptible(pattern).search(name, timeout=_SEARCH_SECS)
    except TimeoutError:
        raise EndlessSearch(pattern.pattern, name) from None


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


class ItemErrors(ValueError):
    """The bad items of a list, each with its problem."""

    def __init__(self, problems: list[tuple[Any, str]]) -> None:
        super().__init__(problems)
        self.problems = problems


def several(parse_item: Parser[T], *, required: bool = False) -> Parser[tuple[T, ...]]:
    """A list without repeats; a single value counts as a list of one."""

    def parse(value: Any) -> tuple[T, ...]:
        items: dict[str, T] = {}
        problems = []
        for item in value if is_list(value) else [value]:
            try:
                parsed = parse_item(item)
                items.setdefault(str(parsed.pattern if isinstance(parsed, re.Pattern) else parsed), parsed)
            except ValueError as error:
                hint = " A list needs brackets: [a, b]." if isinstance(item, str) and "," in item else ""
                problems.append((item, f"{error}{hint}"))
        if problems:
            raise ItemErrors(problems)
        if required and not items:
            raise ValueError("expected at least one entry")
        return tuple(items.values())

    return parse


def parse_fields(
    raw: Mapping[Any, Any], parsers: Mapping[str, Parser[Any]], path: str, faults: list[Fault]
) -> dict[str, Any]:
    """The fields that are set and valid. A null field counts as not set; all that is wrong goes to `faults`."""
    parsed = {}
    for key in raw:
        value = "?"
        try:
            value = raw[key]  # a DictConfig resolves interpolations here, and may fail to
            if key not in parsers:
                # YAML reads a key named `on` as True.
                raise ValueError(f"unknown field. {suggest('hook' if key is True else str(key).lower(), parsers)}")
            if value is not None:
                parsed[key] = parsers[key](value)
        except ItemErrors as error:
            faults.extend(Fault(f"{path}.{key}", item, problem) for item, problem in error.problems)
        except Exception as error:
            faults.append(Fault(f"{path}.{key}", value, str(error).splitlines()[0]))
    return parsed
