"""The compiler: turns specs into jobs for one model, and finds the faults that only the model can show."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import product

from torch import nn

from monitorkit.config.spec import KEYED_LISTS, MonitorSpec
from monitorkit.errors import Fault, abridge, suggest
from monitorkit.hooks import HOOKS
from monitorkit.plan.groups import TOTAL, group
from monitorkit.plan.job import BLAME, Job, Plan, Probe, Read, collector_kind
from monitorkit.plan.layers import Inventory, Layer, select
from monitorkit.plan.roles import type_names
from monitorkit.sources.catalog import ROLES, SCALED_SOURCES, SOURCES
from monitorkit.stats.catalog import Stat, size_degree
from monitorkit.stats.summary import reveals_nonfinite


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
        if spec.rule and spec.rule.group and not any(spec.rule.tested(tuple(groups))):
            problem = f"matches no group. {suggest(spec.rule.group.pattern, groups, 8)}"
            faults.append(Fault(spec.path("when.group"), spec.rule.group.pattern, problem))
        if spec.changes_step:
            plan.buffers = inventory.buffer
        plan.jobs += _jobs(spec, groups, inventory, optimizers)
    order = list(HOOKS)
    plan.jobs.sort(key=lambda job: order.index(job.hook.name))
    return plan


def _jobs(spec: MonitorSpec, groups: dict[str, list[Layer]], inventory: Inventory, optimizers: int) -> Iterator[Job]:
    needs = _needs(spec)
    members = {}
    for source, _ in needs:
        layers = SOURCES[source].layers
        if layers == SOURCES[spec.source].layers:
            theirs = groups
        elif layers == "whole":
            theirs = dict.fromkeys(groups, inventory.whole)
        else:
            theirs = _across_kinds(spec, groups, inventory.of_kind(layers))
        members[source] = tuple(tuple(theirs.get(name, ())) for name in groups)
    blame_fields = _blame_fields(spec, tuple(groups))

    for hook, choice in product((HOOKS[name] for name in spec.hook), spec.select):
        indices: Sequence[int | None] = [None]
        if hook.per_optimizer:
            # No optimizer owns a buffer, so buffers are read once, with the first.
            indices = range(max(optimizers, 1) if SOURCES[spec.source].layers == "parameter" else 1)
        entries = {"hook": hook.name, "select": choice, "stage": hook.stage}
        label = spec.name + "".join(f".{entries[field]}" for field in KEYED_LISTS if field in spec.listed)
        for index in indices:
            reads = {}
            for (source, kind), fields in needs.items():
                probe = Probe(source, kind, index, mask=spec.mask if SOURCES[source].layers == "module" else None)
                if source == spec.source:
                    probe = replace(probe, select=choice, transform=spec.transform, channel_dim=spec.channel_dim)
                if kind == "features":
                    probe = replace(probe, private_to=(label, hook.name))
                trainable = spec.trainable if SOURCES[source].layers == "parameter" else None
                reads[f"{source}:{kind}"] = Read(probe, tuple(sorted(fields)), members[source], trainable)
            if blame_fields:
                own = reads[f"{spec.source}:summary"]
                reads[BLAME] = replace(own, fields=blame_fields, groups=tuple((layer,) for layer in groups[TOTAL]))
            yield Job(spec.at(hook), label + (f".opt{index}" if index else ""), hook, index, tuple(groups), reads)


def _needs(spec: MonitorSpec) -> dict[tuple[str, str], set[str]]:
    """The fields to collect, by source and kind of collector."""
    needs: dict[tuple[str, str], set[str]] = {}
    for term in (term for stat in spec.stats for term in stat.terms):
        fields = needs.setdefault((term.source or spec.source, collector_kind(spec, term)), {"count"})
        fields.update(getattr(term.stat, "needs", [term.stat.name]))
        if spec.kind == "channels":
            fields.add("absmax")  # tells which channels are dead
    if all(source != spec.source for source, _ in needs):
        needs[spec.source, "numbers" if SOURCES[spec.source].layers == "whole" else "summary"] = {"count"}
    if spec.rule and spec.source in SCALED_SOURCES and spec.kind == "numbers":
        fields = needs.setdefault((spec.source, "summary"), {"count"})
        if not any(map(reveals_nonfinite, fields)):
            fields.add("absmax")  # tells a GradScaler's overflow
    return needs


def _blame_fields(spec: MonitorSpec, groups: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that rank layers for a rule on a total size or count of non-finite values, where largest is worst."""
    stat = spec.expression(spec.rule.stat) if spec.rule else None
    if not spec.rule or not stat or TOTAL not in groups or spec.rule.below is not None or spec.reduce != "pool":
        return ()
    term = stat.terms[0]
    if len(stat.terms) > 1 or term.source or not isinstance(term.stat, Stat) or spec.kind != "numbers":
        return ()
    ranks = size_degree(term.stat.name) or term.stat.name in ("nan_count", "inf_count", "nonfinite_count")
    return ("count", *term.stat.needs) if ranks else ()


def _across_kinds(spec: MonitorSpec, groups: dict[str, list[Layer]], others: Sequence[Layer]) -> dict[str, list[Layer]]:
    """The same groups for a source that reads another kind of layer: a module stands for the tensors within it."""
    by_owner: dict[nn.Module, list[Layer]] = {}
    for layer in others:
        for owner in layer.aliases.values():
            by_owner.setdefault(owner, []).append(layer)
    nested = SOURCES[spec.source].layers in ("module", "whole")
    owners = {
        name: [owner for layer in layers for owner in (layer.owner.modules() if nested else [layer.owner])]
        for name, layers in groups.items()
    }
    return {name: list(dict.fromkeys(x for o in found for x in by_owner.get(o, ()))) for name, found in owners.items()}


def _idle_patterns(spec: MonitorSpec, layers: Sequence[Layer]) -> Iterator[Fault]:
    names = [alias for layer in layers for alias in layer.aliases] if spec.layers else []
    for pattern in spec.layers:
        if names and pattern.pattern not in ROLES and not any(map(pattern.search, names)):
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
