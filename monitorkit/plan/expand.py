"""One monitor's jobs: one per hook, selected tensor and optimizer, each with all that it needs to read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from torch import nn

from monitorkit.catalog import find_source
from monitorkit.config.expression import Term
from monitorkit.config.functions import UserStat
from monitorkit.config.spec import KEYED_LISTS, MonitorSpec
from monitorkit.hooks import HOOKS
from monitorkit.plan.groups import TOTAL
from monitorkit.plan.job import BLAME, Job, Probe, Read, read_key, reducer_kind
from monitorkit.plan.layers import Inventory, Layer
from monitorkit.stats.catalog import STATS, Finding, Stat, size_degree
from monitorkit.stats.summary import reveals_nonfinite


def jobs_for(spec: MonitorSpec, groups: dict[str, list[Layer]], inventory: Inventory, optimizers: int) -> Iterator[Job]:
    needs = _needs(spec)
    members = {probe.source: _members(spec, probe.source, groups, inventory) for probe, _ in needs.values()}
    blame_fields = _blame_fields(spec, tuple(groups))
    for hook, choice in product((HOOKS[name] for name in spec.hook), spec.select):
        indices: Sequence[int | None] = [None]
        if hook.per_optimizer:
            # Only parameters belong to an optimizer; anything else is read once, with the first.
            indices = range(max(optimizers, 1) if spec.source_info.layers == "parameter" else 1)
        entries = {"hook": hook.name, "select": choice, "stage": hook.stage}
        label = spec.name + "".join(f".{entries[field]}" for field in KEYED_LISTS if field in spec.listed)
        for index in indices:
            reads = {}
            for key, (probe, fields) in needs.items():
                probe = replace(
                    probe,
                    optimizer=index,
                    select=probe.select or (choice if probe.source == spec.source else None),
                    private_to=(label, hook.name) if probe.kind == "features" else None,
                )
                trainable = spec.trainable if probe.source_info.layers == "parameter" else None
                reads[key] = Read(probe, tuple(sorted(fields)), members[probe.source], trainable, "ring" in spec.to)
            if blame_fields:
                own = reads[f"{spec.source}:summary"]
                reads[BLAME] = replace(own, fields=blame_fields, groups=tuple((layer,) for layer in groups[TOTAL]))
            yield Job(spec.at(hook), label + (f".opt{index}" if index else ""), hook, index, tuple(groups), reads)


def _needs(spec: MonitorSpec) -> dict[str, tuple[Probe, set[str]]]:
    """How to read and which fields to collect, by `read_key`."""
    needs: dict[str, tuple[Probe, set[str]]] = {}

    def fields_of(term: Term) -> set[str]:
        source = find_source(term.source or spec.source)
        probe = Probe(
            source.name,
            reducer_kind(spec, term),
            select=term.stat.name if source.own_stats else None,
            transform=spec.transform if source.name == spec.source else None,
            mask=spec.mask if source.tap else None,
            channel_dim=spec.channel_dim,
            function=term.stat.function if isinstance(term.stat, UserStat) else None,
        )
        return needs.setdefault(read_key(spec, term), (probe, {"count"}))[1]

    for term in (term for stat in spec.measured for term in stat.terms if not isinstance(term.stat, Finding)):
        fields_of(term).update(getattr(term.stat, "needs", [term.stat.name]))
    count = Term(STATS["count"])
    if all(probe.source != spec.source for probe, _ in needs.values()):
        fields_of(count)
    if spec.kind == "channels":
        for _, fields in needs.values():
            fields.add("absmax")  # tells which channels are dead
    elif spec.rule and spec.source_info.is_gradient and not any(map(reveals_nonfinite, fields_of(count))):
        fields_of(count).add("absmax")  # tells a GradScaler's overflow
    return needs


def _members(
    spec: MonitorSpec, source: str, groups: dict[str, list[Layer]], inventory: Inventory
) -> tuple[tuple[Layer, ...], ...]:
    """The layers of each group, for one of the sources that the monitor reads."""
    kind = find_source(source).layers
    if kind == "whole":
        return (tuple(inventory.whole),) * len(groups)
    if kind != spec.source_info.layers:
        groups = _across_kinds(spec, groups, inventory.of_kind(kind))
    return tuple(map(tuple, groups.values()))


def _blame_fields(spec: MonitorSpec, groups: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that rank layers for a rule on a total size or count of non-finite values, where largest is worst."""
    stat = spec.tested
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
    nested = spec.source_info.layers in ("module", "whole")
    owners = {
        name: [owner for layer in layers for owner in (layer.owner.modules() if nested else [layer.owner])]
        for name, layers in groups.items()
    }
    return {name: list(dict.fromkeys(x for o in found for x in by_owner.get(o, ()))) for name, found in owners.items()}
