"""The compiler: turns specs into jobs for one model, and finds the faults that only the model can show."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from monitorkit.config.spec import MonitorSpec
from monitorkit.errors import Fault, abridge, suggest
from monitorkit.hooks import HOOKS
from monitorkit.plan.groups import group
from monitorkit.plan.job import Job, Plan, Probe, Read
from monitorkit.plan.layers import Inventory, Layer, select, type_names
from monitorkit.sources.catalog import SOURCES


def compile_plan(specs: Sequence[MonitorSpec], inventory: Inventory, optimizers: int, faults: list[Fault]) -> Plan:
    plan = Plan()
    for spec in specs:
        layers = inventory.of_kind(SOURCES[spec.source].layers)
        groups, clashes = group(list(select(layers, spec)), spec.group_by)
        misses = list(_idle_patterns(spec, layers)) or ([] if groups else [_why_nothing_matched(spec, layers)])
        if not spec.optional:
            faults += misses
        elif not groups:
            plan.notes.append(f"{spec.name} is off: {misses[0]}")
        if not groups:
            continue
        if clashes:
            plan.notes.append(f"{spec.name}: two groupings both give {abridge(clashes, 3)}; the first one is logged")
        plan.jobs += _jobs(spec, groups, inventory, optimizers)
    order = list(HOOKS)
    plan.jobs.sort(key=lambda job: order.index(job.hook.name))
    return plan


def _jobs(spec: MonitorSpec, groups: dict[str, list[Layer]], inventory: Inventory, optimizers: int) -> Iterator[Job]:
    fields = {spec.source: {"count"}}
    for stat in spec.stats:
        for term in stat.terms:
            fields.setdefault(term.source or spec.source, {"count"}).update(term.stat.needs)

    members = {}
    for source in fields:
        kind = SOURCES[source].layers
        same_kind = kind == SOURCES[spec.source].layers
        theirs = groups if same_kind else group(list(select(inventory.of_kind(kind), spec)), spec.group_by)[0]
        members[source] = tuple(tuple(theirs.get(name, ())) for name in groups)

    for hook in (HOOKS[name] for name in spec.hook):
        indices: Sequence[int | None] = [None]
        if hook.per_optimizer:
            # No optimizer owns a buffer, so buffers are read once, with the first.
            indices = range(max(optimizers, 1) if SOURCES[spec.source].layers == "parameter" else 1)
        for index in indices:
            label = spec.name + (f".{hook.name}" if "hook" in spec.listed else "") + (f".opt{index}" if index else "")
            reads = {
                source: Read(
                    Probe(source, index),
                    tuple(sorted(needed)),
                    members[source],
                    spec.trainable if SOURCES[source].layers == "parameter" else None,
                )
                for source, needed in fields.items()
            }
            yield Job(spec.at(hook), label, hook, index, tuple(groups), reads)


def _idle_patterns(spec: MonitorSpec, layers: Sequence[Layer]) -> Iterator[Fault]:
    names = [alias for layer in layers for alias in layer.aliases] if spec.layers else []
    for pattern in spec.layers:
        if names and not any(map(pattern.search, names)):
            nearest = abridge(_nearest(pattern.pattern, names), 4)
            problem = f"matches no {SOURCES[spec.source].layers}. Nearest names: {nearest}."
            yield Fault(spec.path("layers"), pattern.pattern, problem)


def _why_nothing_matched(spec: MonitorSpec, layers: Sequence[Layer]) -> Fault:
    kind = SOURCES[spec.source].layers
    names = [alias for layer in layers for alias in layer.aliases]
    if not names:
        return Fault(spec.path("source"), spec.source, f"the model has no {kind}")
    if list(select(layers, spec)):
        shown = [getattr(grouping, "pattern", grouping) for grouping in spec.group_by]
        return Fault(spec.path("group_by"), shown, f"captures nothing from names such as {abridge(names, 3)}")
    if spec.types and not spec.exclude:
        present = [name for layer in layers for owner in layer.aliases.values() for name in type_names(owner)]
        problem = f"no selected {kind} has such a type. {suggest(spec.types[0], present)}"
        return Fault(spec.path("types"), list(spec.types), problem)
    shown = [pattern.pattern for pattern in spec.exclude]
    return Fault(spec.path("exclude"), shown, f"together with layers and types, this leaves no {kind}")


def _nearest(pattern: str, names: list[str]) -> list[str]:
    """Names that are like the regex's literal text as a whole, or in one of their segments."""
    literal = re.sub(r"[^\w.]", "", pattern)
    segments = get_close_matches(literal, {segment for name in names for segment in name.split(".")})
    by_segment = [name for segment in segments for name in names if segment in name.split(".")]
    return by_segment or get_close_matches(literal, names, n=4, cutoff=0)
