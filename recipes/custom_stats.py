"""python recipes/train.py experiment=custom_stat"""

import torch


def spectrum(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """The largest singular value, and the stable rank, which falls as a matrix collapses onto few directions."""
    assert weight.isfinite().all(), "the weights are not finite"
    values = torch.linalg.svdvals(weight.float())
    return {"norm": values[0], "stable_rank": values.square().sum() / values[0] ** 2}
