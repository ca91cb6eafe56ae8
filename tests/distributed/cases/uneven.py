"""Plain loops whose ranks do not go through the same things."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import monitorkit
from tests.distributed.cases.common import error_of
from tests.steps.loops import loss_of, mlp, norm_of

LOSS_GUARD = {"skip": {"source": "run", "stats": "loss", "when": {"above": 100}, "then": "skip_step"}}


def joined(presets, overrides=("monitorkit.every=1", "+monitors=[grad_norm]")):
    """Rank 1 has ten batches more than rank 0. Returns the norms, and any error."""
    model, norms = DistributedDataParallel(mlp()), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())

    def train():
        with monitorkit.attach(model, optimizer, presets, overrides, on_error="raise") as monitor, model.join():
            for step in range(25 + 10 * dist.get_rank()):
                (loss := loss_of(model)).backward()
                norms[step] = norm_of(model.parameters()).expected
                monitor.observe(loss)
                optimizer.step()
                optimizer.zero_grad()

    return error_of(train)[1], norms


def failing_check():
    """One batch of rank 1 cannot be digested."""
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())

    def compute(batch):
        return model(batch["x"]).square().mean()

    class Unreadable(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.view, torch.Tensor.contiguous, torch.Tensor.reshape):
                raise RuntimeError("unreadable")
            return super().__torch_function__(function, types, args, kwargs)

    with monitorkit.attach(model, optimizer, "doctor", step=compute) as monitor:
        for step in range(40):
            boxes = torch.from_numpy(np.array([] if (dist.get_rank(), step) == (1, 2) else [[1.0, step]]))
            boxes = boxes.as_subclass(Unreadable) if (dist.get_rank(), step) == (1, 3) else boxes
            (loss := monitor.step({"x": torch.randn(16, 4), "boxes": boxes})).backward()
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
    return step


def two_optimizers():
    """Neither is given, and only rank 1 spoils the second one's share. Returns the norms, and which steps moved."""
    model, norms, moved = DistributedDataParallel(mlp()), {}, []
    optimizers = [torch.optim.SGD(model.module[index].parameters(), 0.1) for index in (0, 2)]
    torch.manual_seed(dist.get_rank())
    with monitorkit.attach(model, ["health", "guarded"], overrides="monitorkit.every=1", on_error="raise"):
        for step in range(4):
            before, spoiler = model.module[0].weight.clone(), math.nan if (step, dist.get_rank()) == (2, 1) else 0
            (loss_of(model) + spoiler * model.module[2].bias.sum()).backward()
            norms[step] = norm_of(model.parameters()).expected
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            moved.append(not torch.equal(before, model.module[0].weight))
    return norms, moved
