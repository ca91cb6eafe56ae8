"""Steps that go non-finite in one known line, which is marked `# fault`, among decoys that do no harm.

Each function takes a network's output `h` of shape (8, 16) and the batch. `batch["ok"]` is 1 for every sample, but in
the failing step it is 0 for row 5.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Any]
Loss = Callable[[Tensor, Batch], Tensor]
ROW = 5
# Each loss, and whether the fault belongs to that row.
PLANTED: dict[str, tuple[Loss, bool]] = {}


def planted(loss: Loss) -> Loss:
    PLANTED[loss.__name__] = loss, True
    return loss


def planted_in_no_row(loss: Loss) -> Loss:
    PLANTED[loss.__name__] = loss, False
    return loss


def decoys(h: Tensor, batch: Batch) -> Tensor:
    """A causal mask, a NaN that nothing uses, an infinity that is clamped, and missing labels that are masked."""
    scores = (h[:, :4, None] * h[:, None, :4]).masked_fill(h.new_ones(4, 4, dtype=torch.bool).triu(1), -math.inf)
    _ = (h.detach() * 0 - 1).log()
    weight = (1 / h.new_zeros(len(h))).clamp(max=1)
    labels = batch["sparse_labels"]
    known = (h[:, 0] - labels.nan_to_num()).square() * ~labels.isnan()
    return 0.01 * (scores.softmax(-1)[:, -1, 0] * weight + known).mean()


@planted
def root_of_zero(h: Tensor, batch: Batch) -> Tensor:
    d = (h * batch["ok"][:, None]).square().sum(1)
    d = d.sqrt()  # fault
    return d.mean()


@planted
def root_of_a_negative(h: Tensor, batch: Batch) -> Tensor:
    variance = h.var(1) * batch["ok"] + batch["ok"] - 1e-3
    std = variance.sqrt()  # fault
    return std.mean()


@planted
def log_of_zero(h: Tensor, batch: Batch) -> Tensor:
    p = h.softmax(1)[:, 0] * batch["ok"]
    nll = -p.log()  # fault
    return nll.mean()


@planted
def entropy_of_a_certain_choice(h: Tensor, batch: Batch) -> Tensor:
    p = (h * (1 + 1e5 * (1 - batch["ok"][:, None]))).softmax(1)
    logs = torch.log(p)  # fault
    return -(p * logs).sum(1).mean()


@planted
def zero_over_zero(h: Tensor, batch: Batch) -> Tensor:
    mask = batch["ok"][:, None].expand_as(h)
    pooled = (h * mask).sum(1) / mask.sum(1)  # fault
    return pooled.square().mean()


@planted
def normalised_zero_vector(h: Tensor, batch: Batch) -> Tensor:
    v = h * batch["ok"][:, None]
    length = v.norm(dim=1, keepdim=True)
    unit = v / length  # fault
    return unit[:, 0].mean()


@planted
def fully_masked_row(h: Tensor, batch: Batch) -> Tensor:
    scores = h.masked_fill(batch["ok"][:, None] == 0, -math.inf)
    weights = scores.softmax(1)  # fault
    return (weights * h).sum(1).mean()


@planted
def zero_times_a_mask(h: Tensor, batch: Batch) -> Tensor:
    hidden = (batch["ok"][:, None] == 0) & (torch.arange(16, device=h.device) > 7)
    logs = h.masked_fill(hidden, -math.inf).log_softmax(1)
    terms = logs.exp() * logs  # fault
    return terms.sum(1).mean()


@planted
def acos_at_one(h: Tensor, batch: Batch) -> Tensor:
    cosine = (0.5 * h[:, 0].tanh() * batch["ok"] + 1 - batch["ok"]).clamp(-1, 1)
    angle = cosine.acos()  # fault
    return angle.mean()


@planted
def atanh_of_a_saturated_action(h: Tensor, batch: Batch) -> Tensor:
    action = (0.1 * h[:, 0] + 20 * (1 - batch["ok"])).tanh()
    raw = action.atanh()  # fault
    return raw.square().mean()


@planted
def exp_overflow(h: Tensor, batch: Batch) -> Tensor:
    log_variance = h[:, 0] + 200 * (1 - batch["ok"])
    variance = log_variance.exp()  # fault
    return (variance - log_variance).mean()


@planted
def clamped_overflow_that_poisons_backward(h: Tensor, batch: Batch) -> Tensor:
    ratio = (h[:, 0] + 200 * (1 - batch["ok"])).exp()  # fault
    ratio = ratio.clamp(max=1.2)
    return ratio.mean()


@planted
def overflow_in_half(h: Tensor, batch: Batch) -> Tensor:
    x = (h + 300 * (1 - batch["ok"][:, None])).half()
    squares = x * x  # fault
    return squares.float().mean()


@planted
def cast_to_half(h: Tensor, batch: Batch) -> Tensor:
    x = h + 1e5 * (1 - batch["ok"][:, None])
    x = x.half()  # fault
    return x.float().square().mean()


@planted
def unchosen_root(h: Tensor, batch: Batch) -> Tensor:
    x = (h[:, 0].square() + 1) * (2 * batch["ok"] - 1)
    root = x.sqrt()  # fault
    return torch.where(x > 0, root, 0.0).mean()


@planted
def unchosen_log(h: Tensor, batch: Batch) -> Tensor:
    x = (h[:, 0].square() + 1) * batch["ok"]
    logs = x.log()  # fault
    return torch.where(x > 0, logs, 0.0).mean()


@planted
def fractional_power(h: Tensor, batch: Batch) -> Tensor:
    error = (h * batch["ok"][:, None]).abs()
    focal = error**0.3  # fault
    return focal.mean()


@planted
def in_place_division(h: Tensor, batch: Batch) -> Tensor:
    x = h.clone()
    x /= batch["ok"][:, None]  # fault
    return x.square().mean()


@planted
def in_place_root_of_a_slice(h: Tensor, batch: Batch) -> Tensor:
    x = h.square() * batch["ok"][:, None]
    x[:, :4].sqrt_()  # fault
    y = x.detach() + 1
    return (x * y).mean()


@planted
def flattened_tokens(h: Tensor, batch: Batch) -> Tensor:
    tokens = (h.square() * batch["ok"][:, None]).reshape(-1, 4)
    scale = tokens.mean(1).rsqrt()  # fault
    return (tokens * scale[:, None]).mean()


@planted
def time_first(h: Tensor, batch: Batch) -> Tensor:
    steps = (h[:, :8].square() * batch["ok"][:, None]).T
    logs = steps.log()  # fault
    return logs.mean()


@planted
def sorted_samples(h: Tensor, batch: Batch) -> Tensor:
    lengths = (h.square().sum(1) * batch["ok"]).sort().values
    logs = lengths.log()  # fault
    return logs.mean()


@planted
def fault_beside_a_missing_label(h: Tensor, batch: Batch) -> Tensor:
    labels = batch["sparse_labels"].abs() * batch["ok"]
    logs = labels.log()  # fault
    known = ~labels.isnan()
    return (h[known, 0] - logs[known]).square().mean()


@planted
def checkpointed(h: Tensor, batch: Batch) -> Tensor:
    def block(x: Tensor) -> Tensor:
        return x.square().sqrt()  # fault

    return torch.utils.checkpoint.checkpoint(block, h * batch["ok"][:, None], use_reentrant=False).mean()


@planted
def own_backward(h: Tensor, batch: Batch) -> Tensor:
    class Sign(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            return gradient / ctx.saved_tensors[0].abs()  # fault

    return Sign.apply((h.square() + 1) * batch["ok"][:, None]).mean()


@planted_in_no_row
def mean_of_nothing(h: Tensor, batch: Batch) -> Tensor:
    positives = h[batch["ok"].min().expand(len(h)) > 0]
    term = positives.mean()  # fault
    return h.mean() * term


@planted_in_no_row
def all_labels_ignored(h: Tensor, batch: Batch) -> Tensor:
    labels = (100 * batch["ok"].min() - 100).long().expand(len(h))
    loss = F.cross_entropy(h, labels)  # fault
    return loss + h.mean()


@planted_in_no_row
def deviation_of_one_element(h: Tensor, batch: Batch) -> Tensor:
    advantages = h[: 1 + 7 * int(batch["ok"].min()), 0]
    spread = advantages.std()  # fault
    return (advantages / (spread + 1e-8)).square().mean()


@planted_in_no_row
def distance_to_oneself(h: Tensor, batch: Batch) -> Tensor:
    squares = (h[:, None] - h[None]).square().sum(2) + batch["ok"].min()
    distances = squares.sqrt()  # fault
    return distances.mean()
