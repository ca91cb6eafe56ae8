"""Lightning's entry point for callbacks. Every Trainer in the environment loads this, so it imports next to nothing."""

from typing import Any


class _Program:
    asked_for: Any = None  # the callback's node in the config of the Hydra job that is running
    has_own_monitors = False
    is_served = False


def note_own_monitors() -> None:
    """A program that sets monitorkit up by itself gets no second set."""
    _Program.has_own_monitors = True


def start_job(node: Any) -> None:
    _Program.asked_for, _Program.is_served = node, False


def end_job() -> bool:
    """Whether monitors were asked for, and nothing took them."""
    node, _Program.asked_for = _Program.asked_for, None
    return node is not None and not (_Program.is_served or _Program.has_own_monitors)


def callbacks() -> list[Any]:
    if _Program.asked_for is None or _Program.has_own_monitors:
        return []
    from hydra.utils import instantiate

    orchestrator = instantiate(_Program.asked_for)
    orchestrator.is_stand_in, _Program.is_served, _Program.has_own_monitors = True, True, False
    return [orchestrator]
