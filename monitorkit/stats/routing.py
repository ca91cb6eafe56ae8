"""The stats of a router's load. A summary's `load` has a row per group, padded with zeros beyond `max_experts`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monitorkit.errors import abridge

if TYPE_CHECKING:
    from torch import Tensor

    from monitorkit.stats.summary import Summary

_STARVED = 0.05  # of the mean load
# Under even routing, an expert then gets no token with a chance of e^-20.
_FEWEST_TOKENS = 20


def _mean_load(s: Summary) -> Tensor:
    return s["load"].sum(1) / s["max_experts"]


def load(s: Summary) -> Tensor:
    """In the layout of a histogram: the two outer edges, then a bin for each expert."""
    row = s["load"].new_full((len(s["load"]), s["load"].size(1) + 2), -0.5)
    row[:, 1], row[:, 2:] = s["load"].size(1) - 0.5, s["load"]
    return row


def max_violation(s: Summary) -> Tensor:
    return s["load"].amax(1) / _mean_load(s) - 1


def load_entropy(s: Summary) -> Tensor:
    shares = s["load"] / s["load"].sum(1, keepdim=True)
    return 0 - shares.xlogy(shares).sum(1)


def idle_frac(s: Summary) -> Tensor:
    return 1 - (s["load"] > 0).sum(1) / s["max_experts"]


def starved_frac(s: Summary) -> Tensor:
    return 1 - (s["load"] >= _STARVED * _mean_load(s)[:, None]).sum(1) / s["max_experts"]


def has_enough_tokens(s: Summary) -> Tensor:
    return (s["count"] > 0) & (_mean_load(s) >= _FEWEST_TOKENS)


def has_logits(s: Summary) -> Tensor:
    return (s["count"] > 0) & (s["scored"] > 0)


def has_log_z(s: Summary) -> Tensor:
    return has_logits(s) & (s["log_zs"] != 0)


def starved_experts(row: Mapping[str, Any]) -> str | None:
    if (histogram := row.get("load")) is None:
        return None
    loads = histogram.counts
    mean = sum(loads) / len(loads)
    starved = [str(expert) for expert, tokens in enumerate(loads) if tokens < _STARVED * mean]
    return f"Expert{'s' * (len(starved) > 1)} {abridge(starved, 16)}, of {len(loads)}, got almost no tokens."
