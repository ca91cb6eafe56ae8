"""What a run measured. Monitors that read the same thing give one quantity, under a title that says what it is."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from monitorkit.events import split_history
from monitorkit.findings import words
from monitorkit.findings.overview import STEP_HOOKS, heading
from monitorkit.findings.words import Fields
from monitorkit.report.run import Key, Run
from monitorkit.report.series import Series, united

# The fields that decide what a value is, as opposed to when it is read or how it is grouped.
_DEFINING = (
    *("source", "select", "transform", "mask", "channel_dim", "slice_dim", "exact"),
    *("layers", "exclude", "types", "trainable", "stage", "over", "reduce"),
)
_SCHEDULE = ("every", "window", "start")
_MOMENTS = {("grad", "on_train_batch_end"): "after clipping", ("grad", "on_before_zero_grad"): "of the step before"}

# How to read a chart, by source and stat or by stat.
_READINGS = {
    "loss": "It should fall. A lone spike is often a bad batch, and a lasting rise is divergence.",
    "grad l2": "It should settle after the warm-up. Spikes and steady growth come before divergence.",
    "grad absmax": "One bad batch shows here even when the norm hides it.",
    "param l2": "It should change slowly. If it is flat, nothing is learned.",
    "output rms": "Growth with depth is usual. Fast growth with time is not.",
    "lr": "The rate that each step used.",
    "loss_scale": "It halves at each overflow. If it keeps falling, the gradients are not finite at any scale.",
    "step_secs": "In seconds. It should be level after the first steps.",
    "data_secs": "In seconds. If it nears the time of a step, the data loader sets the pace.",
    "epoch_secs": "In seconds, without validation.",
    "monitor_share": "As a fraction. Monitors that run less often lower it.",
    "peak_memory": "In bytes. Growth after the first epoch suggests a leak.",
    "max_logit": "Steady growth into the thousands comes before divergence.",
    "entropy": "In nats. Near zero, each query attends to a single key.",
    "zero_frac": "Near 1, the layer passes almost nothing on.",
    "max_violation": "0 is an even load, and at 1 the busiest expert has twice its share.",
}
_HISTORY_READINGS = {
    "ratio": "1 is as usual, and 5 is five times the recent average.",
    "zscore": "In standard deviations from the recent average: 0 is as usual.",
}


@dataclass
class Quantity:
    """One series, however many monitors recorded it.

    Attributes:
        keys: Those under which they did.
    """

    keys: list[Key]
    series: Series


def quantities(run: Run, keys: Iterable[Key]) -> dict[str, Quantity]:
    """By a definition that is the same in every run that measures the same."""
    found: dict[str, Quantity] = {}
    for key in keys:
        series, definition = run.series[key], _definition(run, *key)
        if (known := found.get(definition)) is None:
            found[definition] = Quantity([key], series)
        elif both := united(known.series, series):
            found[definition] = Quantity([*known.keys, key], both)
        else:
            found[json.dumps(key)] = Quantity([key], series)
    return found


def _definition(run: Run, label: str, stat: str) -> str:
    if not (monitor := run.fields(label)):
        return json.dumps([label, stat])
    hook, variant = _variant(run, label)
    if hook in (same := STEP_HOOKS.get(monitor.get("source", ""), ())):
        hook = same[0]
    looks_back = split_history(stat)[1] or monitor.get("over", "step") != "step"
    fields = [monitor.get(field) for field in (*_DEFINING, *(_SCHEDULE if looks_back else ()))]
    return json.dumps([stat, hook, variant, fields], default=str)


def _variant(run: Run, label: str) -> tuple[str | None, list[str]]:
    """A label's hook, and what else follows the monitor's name in it: a selection, a stage or an optimizer."""
    parts = label.removeprefix(words.monitor_name(label, run.monitors)).split(".")[1:]
    hook = run.fields(label).get("hook")
    if isinstance(hook, list):
        hook = next((name for name in hook if name in parts), None)
    return hook, [part for part in parts if part != hook]


def title_of(run: Run, label: str, stat: str) -> str:
    monitor = run.fields(label)
    phrase = heading(words.name_of(stat, monitor))
    hook, variant = _variant(run, label)
    if moment := _MOMENTS.get((monitor.get("source", ""), hook or "")):
        phrase += f" {moment}"
    elif hook and isinstance(monitor.get("hook"), list):
        variant = [hook, *variant]
    return f"{phrase} ({', '.join(variant)})" if variant else phrase


def reading_of(stat: str, monitor: Fields) -> str:
    plain, history = split_history(stat)
    usual = _READINGS.get(f"{monitor.get('source')} {plain}", _READINGS.get(plain))
    return _HISTORY_READINGS.get(history or "") or usual or "Look for a jump, or a drift that does not level off."
