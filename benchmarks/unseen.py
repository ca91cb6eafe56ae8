"""Held-out runs, 24 buggy and 24 sound. These cases were written without sight of the checks."""

from benchmarks.unseen_buggy import BUGGY
from benchmarks.unseen_common import Case
from benchmarks.unseen_sound import SOUND

__all__ = ["CASES", "Case"]

CASES: list[Case] = [*BUGGY, *SOUND]
