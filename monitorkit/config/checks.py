"""Faults that lie between the fields of a monitor."""

from collections.abc import Iterator

from monitorkit.config.spec import MonitorSpec
from monitorkit.errors import Fault
from monitorkit.hooks import HOOKS
from monitorkit.sources.catalog import SOURCES


def check_monitor(spec: MonitorSpec) -> Iterator[Fault]:
    yield from _check_sources(spec)
    yield from _check_schedule(spec)


def _check_sources(spec: MonitorSpec) -> Iterator[Fault]:
    others = [term.source for stat in spec.stats for term in stat.terms if term.source]
    for source in (SOURCES[name] for name in dict.fromkeys([spec.source, *others])):
        for hook in spec.hook:
            if hook not in source.hooks:
                problem = f"{source.name} does not exist at this hook. It does at: {', '.join(source.hooks)}."
                yield Fault(spec.path("hook"), hook, problem)
    if spec.trainable is not None and SOURCES[spec.source].layers != "parameter":
        yield Fault(spec.path("trainable"), spec.trainable, f"applies to parameters, which {spec.source} does not read")


def _check_schedule(spec: MonitorSpec) -> Iterator[Fault]:
    if spec.stop is not None and spec.stop <= spec.start:
        yield Fault(spec.path("stop"), spec.stop, f"must be above start ({spec.start}), or the monitor never runs")
    if spec.log_every % spec.every:
        yield Fault(spec.path("log_every"), spec.log_every, f"must be a multiple of every ({spec.every})")
    if spec.over != "step":
        for hook in spec.hook:
            if HOOKS[hook].clock == "once":
                yield Fault(spec.path("over"), spec.over, f"{hook} is a one-off hook, with no readings to pool")
