"""Two ranks under the flight recorder, of which the second raises. It ends their group, so it is a launch apart."""

import multiprocessing
import os

from monitorkit import MonitorOrchestrator
from tests.distributed.cases.common import train
from tests.distributed.model import SETUPS, Spread, global_batches


class Crashes(Spread):
    def training_step(self, batch, batch_idx):
        if (self.global_rank, batch_idx) == (1, 2):
            raise ValueError("corrupt sample")
        return self.loss(batch)


def run_rank(rank):
    os.environ["LOCAL_RANK"] = str(rank)
    try:
        train(SETUPS["ddp"], MonitorOrchestrator.from_preset("flight_recorder"), task=Crashes(), data=global_batches(4))
    finally:
        os._exit(0)


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
