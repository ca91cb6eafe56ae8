"""The plan for a session."""

from collections.abc import Collection

from monitorkit.config.spec import Config
from monitorkit.engine.preflight import Outlook, checked_plan
from monitorkit.incidents import autopsies
from monitorkit.plan.job import Plan
from monitorkit.sources.base import Sources


def plan_for(
    config: Config, sources: Sources, stages: Collection[str], is_strict: bool = True
) -> tuple[Plan, list[Outlook]]:
    """As `checked_plan`, with autopsies only where this loop can have them."""
    plan, outlooks = checked_plan(autopsies.as_possible(config, sources), sources, stages, is_strict)
    if "train" in stages:
        autopsies.annotate(plan, config, sources)
    return plan, outlooks
