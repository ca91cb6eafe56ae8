"""The reader of each source."""

from collections.abc import Sequence

from torch.optim import Optimizer

from monitorkit.sources.base import Reader
from monitorkit.sources.gradients import Gradients, LossScale
from monitorkit.sources.weights import Weights


def make_readers(optimizers: Sequence[Optimizer], loss_scale: LossScale) -> dict[str, Reader]:
    weights = Weights(optimizers)
    return {"param": weights, "buffer": weights, "grad": Gradients(optimizers, loss_scale)}
