"""python -m tests.distributed.spawn

Trains under `ddp_spawn`, which pickles the orchestrator, and saves the metrics that come back. The monitors have
more keys than fit the pipe by which they return.
"""

import torch

from tests.distributed.cases.common import ACCUMULATION, EVERYTHING, STEPS, train, watching
from tests.distributed.model import Setup, global_batches

if __name__ == "__main__":
    data = global_batches(STEPS * ACCUMULATION)
    trainer = train(
        Setup(2, lambda: "ddp_spawn"), watching(EVERYTHING), data=data, accumulate_grad_batches=ACCUMULATION
    )
    torch.save(dict(trainer.callback_metrics), "parent.pt")
