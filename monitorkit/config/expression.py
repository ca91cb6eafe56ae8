"""The grammar of an entry in `stats`: `[source.]stat` or a quotient of two, then perhaps a history suffix."""

from dataclasses import dataclass
from functools import cached_property

from monitorkit.errors import suggest
from monitorkit.sources.catalog import SOURCES
from monitorkit.stats.catalog import HISTORIES, NAMED, BaseStat, find_stat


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
        return "/".join(map(str, self.terms)) + (f"_{self.history}" if self.history else "")

    @cached_property
    def plain(self) -> "Expression":
        """The same without its history."""
        return Expression(self.terms)

    @cached_property
    def key(self) -> str:
        return str(self).replace("/", "_over_")


def parse_expression(text: object) -> Expression:
    if not isinstance(text, str):
        raise ValueError(f"expected the name of a stat. {suggest(text, NAMED)}")
    name, _, history = text.strip().lower().rpartition("_")
    if history not in HISTORIES:
        name, history = text.lower(), ""
    parts = name.replace("_over_", "/").split("/")
    if len(parts) > 2:
        raise ValueError("a quotient has two parts, such as rms/param.rms")
    return Expression(tuple(_parse_term(part.strip()) for part in parts), history or None)


def _parse_term(text: str) -> Term:
    if stat := find_stat(text):
        return Term(stat)
    source, dot, name = text.partition(".")
    if not dot or name[:1].isdigit():
        raise ValueError(f"unknown stat '{text}'. {suggest(text, NAMED)}")
    if source not in SOURCES:
        raise ValueError(f"unknown source '{source}'. {suggest(source, SOURCES)}")
    return Term(_parse_term(name).stat, source)
