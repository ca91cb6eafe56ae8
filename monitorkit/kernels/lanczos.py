"""The largest singular value of many matrices of one shape, with no draw from torch's generator and no host read."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from monitorkit.devices import move

# Power iteration would need hundreds for a random matrix, whose largest singular values lie close together.
_STEPS = 40
# After so many, an eigenvalue that is 1% below the largest has a weight of e^-20 beside it.
_SQUARINGS = 11


@lru_cache(maxsize=64)
def _start(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        vector = torch.randn(size, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        return move(vector / vector.norm(), device)


def tridiagonalise(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The two diagonals of Lanczos's small counterpart of each Gram matrix, which has its largest eigenvalue.

    The vectors are not orthogonalised again. That leads to copies of an eigenvalue, but to none that is larger.
    """
    wide = matrices if matrices.size(1) <= matrices.size(2) else matrices.mT
    vector = _start(wide.size(1), wide.device).expand(len(wide), -1, -1)
    previous, beta = vector, wide.new_zeros(len(wide), 1, 1)
    alphas, betas = [], []
    for _ in range(min(_STEPS, wide.size(1))):
        image = wide @ (wide.mT @ vector)
        image.addcmul_(beta, previous, value=-1)
        alphas.append(alpha := vector.mT @ image)
        image.addcmul_(alpha, vector, value=-1)
        betas.append(beta := vector_norm(image, dim=1, keepdim=True))
        previous, vector = vector, image.div_(beta.clamp(min=1e-20))
    return torch.cat(alphas, 1)[..., 0], torch.cat(betas, 1)[:, :-1, 0]


def largest_eigenvalue(alphas: Tensor, betas: Tensor) -> Tensor:
    """Of each tridiagonal matrix, by repeated squaring: `eigvalsh` waits for the device, and raises on NaN."""
    matrix = alphas.diag_embed() + betas.diag_embed(1) + betas.diag_embed(-1)
    power = matrix
    for _ in range(_SQUARINGS):
        power = power / power.abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
        power = power @ power
    return (matrix * power).sum((1, 2)) / power.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-300)
