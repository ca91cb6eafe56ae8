"""Firings and stats in plain words. A monitor is given as its resolved fields, as a record holds them."""

import math
from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]

NONFINITE, SPIKE = "nonfinite", "spike"
SKIPPED = "The step was skipped."
SEVERITIES = ("error", "warning", "note")

_TENSORS = {
    "param": "the weights",
    "buffer": "the buffers",
    "grad": "the gradients",
    "update": "the update",
    "optimizer_state": "the optimizer's state",
    "adam_ratio": "the gradients over Adam's second moment",
    "change": "the change in the weights",
    "initial": "the initial weights",
    "input": "the input",
    "output": "the output",
    "output_grad": "the output's gradient",
    "batch": "the batch",
}
_MEASURES = {
    "l2": "norm",
    "rms": "RMS",
    "absmax": "largest magnitude",
    "absmean": "mean magnitude",
    "std": "standard deviation",
    "min": "least value",
    "max": "largest value",
    "zero_frac": "share of zeros",
    "spectral_norm": "spectral norm",
    "stable_rank": "stable rank",
}
# Those that need no "of the gradients", by stat or by source and stat.
_IDIOMS = {
    "grad l2": "the gradient norm",
    "grad absmax": "the largest gradient",
    "loss": "the loss",
    "lr": "the learning rate",
    "max_lr": "the largest learning rate",
    "eps": "the optimizer's epsilon",
    "loss_scale": "the loss scale",
    "step_secs": "the time of a step",
    "data_secs": "the wait for data",
    "epoch_secs": "the time of an epoch",
    "monitor_share": "monitorkit's share of the host's time",
    "peak_memory": "the peak memory",
    "max_logit": "the largest attention logit",
    "entropy": "the entropy of attention",
    "load": "the load of each expert",
    "max_violation": "the busiest expert's excess over an even load",
    "load_entropy": "the entropy of the experts' load",
    "routing_entropy": "the entropy of the routing probabilities",
    "idle_frac": "the share of idle experts",
    "starved_frac": "the share of starved experts",
    "router_log_z": "the router's log Z",
}
# What a history makes of a stat's name, and of its value.
_HISTORIES = {
    "avg": ("the recent average of {}", "{}"),
    "ema": ("the moving average of {}", "{}"),
    "ratio": ("{} over its recent average", "{} times its recent average"),
    "zscore": ("the z-score of {}", "{} standard deviations from its recent average"),
}


def split_history(stat: str) -> tuple[str, str | None]:
    plain, _, suffix = stat.rpartition("_")
    return (plain, suffix) if plain and suffix in _HISTORIES else (stat, None)


def name_of(stat: str, monitor: Fields) -> str:
    """A stat's key as a noun phrase, such as "the gradient norm"."""
    plain, history = split_history(stat)
    phrase = " over ".join(_term(term, monitor) for term in plain.split("_over_"))
    return _HISTORIES[history][0].format(phrase) if history else phrase


def _term(term: str, monitor: Fields) -> str:
    source, dot, stat = term.partition(".")
    if not dot or source not in _TENSORS:
        source, stat = monitor.get("source", ""), term
    if source == monitor.get("source") and (transform := monitor.get("transform")):
        return f"the {_MEASURES.get(stat, stat)} of the {transform} of {_TENSORS.get(source, source)}"
    if idiom := _IDIOMS.get(f"{source} {stat}", _IDIOMS.get(stat)):
        return idiom
    if stat == "value" and monitor.get("select"):
        return str(monitor["select"])
    return f"the {_MEASURES.get(stat, stat)} of {_TENSORS[source]}" if source in _TENSORS else stat


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "infinite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def sentence(firing: Fields, monitor: Fields) -> str:
    """What a rule saw, what was done about it, and its hint."""
    when, value, threshold = monitor.get("when") or {}, firing["value"], firing.get("threshold")
    plain, history = split_history(firing["stat"])
    is_comparison = history in ("ratio", "zscore")
    subject = name_of(plain if is_comparison or threshold is None else firing["stat"], monitor)
    text = f"At step {firing['step']} {subject}{'' if firing['group'] == 'total' else ' of ' + firing['group']} was "
    if threshold is None:
        text += number(value)
    else:
        text += _HISTORIES[history or "avg"][1].format(number(value))
        text += f", {'above' if value > threshold else 'below'} the limit of {number(threshold)}"
    if when.get("patience", 1) > 1:
        text += f", for {when['patience']} readings in a row"
    if firing.get("layer"):
        text += f", {'in' if threshold is None else 'most of all in'} {firing['layer']}"
    if firing.get("rank") is not None:
        text += f", on rank {firing['rank']}"
    return " ".join(filter(None, [f"{text}.", firing.get("detail"), _outcome(firing, monitor), _hint(firing, when)]))


def _outcome(firing: Fields, monitor: Fields) -> str:
    if firing.get("skipped"):
        return SKIPPED
    return "The gradients were clipped." if "clip" in (monitor.get("then") or ()) else ""


def _hint(firing: Fields, when: Fields) -> str | None:
    """A hint about a threshold would misdiagnose a NaN."""
    has_threshold = any(when.get(field) is not None for field in ("above", "below", "drift"))
    return when.get("hint") if firing.get("threshold") is not None or not has_threshold else None


def kind_of(firing: Fields, name: str, monitor: Fields) -> str:
    """The cause that a firing is counted under."""
    if firing.get("threshold") is None:
        return NONFINITE
    when = monitor.get("when") or {}
    is_sudden = split_history(when.get("stat") or firing.get("stat", ""))[1] in ("ratio", "zscore")
    return when.get("kind") or (SPIKE if is_sudden and firing["value"] > firing["threshold"] else name)


def severity_of(firing: Fields, monitor: Fields) -> str:
    actions = set(monitor.get("then") or firing.get("then") or ())
    if firing.get("exhausted") or actions & {"stop", "raise"}:
        return "error"
    if firing.get("threshold") is None:
        return "warning"
    is_routine = actions <= {"clip"} and not firing.get("skipped")
    return (monitor.get("when") or {}).get("severity") or ("note" if is_routine else "warning")


def monitor_name(label: str, monitors: Fields) -> str:
    """A label is a monitor's name, and after it any of a hook, a stage and an optimizer."""
    return max((name for name in monitors if f"{label}.".startswith(f"{name}.")), key=len, default=label)
