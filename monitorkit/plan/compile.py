"""The compiler: turns specs into jobs for one model, and finds the faults that only the model can show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from monitorkit.catalog import ROLES
from monitorkit.config.functions import UserStat
from monitorkit.config.spec import MonitorSpec
from monitorkit.errors import Fault, abridge, suggest
from monitorkit.hooks import HOOKS
from monitorkit.plan.expand import jobs_for
from monitorkit.plan.groups import group
from monitorkit.plan.job import Plan
from monitorkit.plan.layers import Inventory, Layer, select
from monitorkit.plan.roles import type_names


def compile_plan(specs: Sequence[MonitorSpec], inventory: Inventory, optimizers: int, faults: list[Fault]) -> Plan:
    plan = Plan()
    for spec in (part for whole in specs for part in _parts(whole)):
        layers = inventory.of_kind(spec.source_info.layers)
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
        if spec.rule and spec.rule.group and not any(spec.rule.tested(tuple(groups))):
            problem = f"matches no group. {suggest(spec.rule.group.pattern, groups, 8)}"
            faults.append(Fault(spec.path("when.group"), spec.rule.group.pattern, problem))
        if spec.changes_step:
            plan.buffers = inventory.buffer
            if spec.every > 1:
                plan.notes.append(f"{spec.name} looks at one step in {spec.every}; the others go unguarded")
        plan.jobs += jobs_for(spec, groups, inventory, optimizers)
    order = list(HOOKS)
    plan.jobs.sort(key=lambda job: order.index(job.hook.name))
    return plan


def _parts(spec: MonitorSpec) -> Iterator[MonitorSpec]:
    """A user's function sees one tensor at a time, so it is reported per tensor whatever the other stats are."""
    own = tuple(stat for stat in spec.stats if isinstance(stat.stat, UserStat))
    others = tuple(stat for stat in spec.stats if not isinstance(stat.stat, UserStat))
    if not own:
        yield spec
        return
    for stats, group_by in ((others, spec.group_by), (own, ("tensor",))):
        if stats:
            has_rule = spec.rule is not None and spec.rule.stat in [stat.key for stat in stats]
            yield replace(spec, stats=stats, group_by=group_by, rule=spec.rule if has_rule else None)


def _idle_patterns(spec: MonitorSpec, layers: Sequence[Layer]) -> Iterator[Fault]:
    names = [alias for layer in layers for alias in layer.aliases] if spec.layers else []
    for pattern in spec.layers:
        if names and pattern.pattern not in ROLES and not any(map(pattern.search, names)):
            nearest = abridge(_nearest(pattern.pattern, names), 4)
            problem = f"matches no {spec.source_info.layers}. Nearest names: {nearest}."
            yield Fault(spec.path("layers"), pattern.pattern, problem)


def _why_nothing_matched(spec: MonitorSpec, layers: Sequence[Layer]) -> Fault:
    kind = spec.source_info.layers
    names = [alias for layer in layers for alias in layer.aliases]
    if not names:
        return Fault(spec.path("source"), spec.source, f"the model has no {kind}")
    if list(select(layers, spec)):
        shown = [getattr(grouping, "pattern", grouping) for grouping in spec.group_by]
        return Fault(spec.path("group_by"), shown, f"captures nothing from names such as {abridge(names, 3)}")
    if roles := [pattern.pattern for pattern in spec.layers if not spec.types and pattern.pattern in ROLES]:
        return Fault(spec.path("layers"), roles[0], f"finds no module ({ROLES[roles[0]]}); name the layers by a regex")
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
