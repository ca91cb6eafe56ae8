"""The set-ups. Each calls an installed library's own models, losses, optimizers or trainer, made small."""

from tests.ecosystem.cases import language, lightning, loops, reinforcement, sharded

CASES = [*language.CASES, *reinforcement.CASES, *loops.CASES, *lightning.CASES, *sharded.CASES]
