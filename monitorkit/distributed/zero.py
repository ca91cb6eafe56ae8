"""This rank's own partitions under DeepSpeed's ZeRO, read with no collective. Its private names are here."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class ZeroShard:
    """The stretch of a flattened parameter whose gradient this rank holds, and under ZeRO-3 its weights too."""

    is_first_copy = True

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.has_weights = hasattr(parameter, "ds_id")
        self.is_split = dist.get_world_size() > 1
        self.shape = torch.Size(parameter.ds_shape) if self.has_weights else parameter.shape
        self.start = self.numel = 0
        if self.has_weights:  # the partitions are equal, and the last ones padded
            length = parameter.ds_tensor.ds_numel
            self.start = min(dist.get_rank(parameter.ds_process_group) * length, self.shape.numel())
            self.numel = min(length, self.shape.numel() - self.start)
        elif (mapping := parameter._hp_mapping) is not None:
            self.start, self.numel = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel

    def weights(self) -> Tensor:
        return self._own(self._parameter.ds_tensor.data)

    def gradient(self) -> Tensor | None:
        """Averaged over the ranks, before clipping, with any loss scale. It exists when the optimizer is to step."""
        parameter = self._parameter
        if not (self.numel and parameter.requires_grad):
            return None
        if self.has_weights:
            return self._own(parameter._z3_optimizer.get_local_fp32_grad_for_param(parameter))
        held = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        # The optimizer for bfloat16 keeps whole gradients, of which only this stretch has been reduced.
        return self._own(held[self.start :] if len(held) == self.shape.numel() else held)

    def has_gradient(self) -> bool:
        return self._parameter.requires_grad

    def _own(self, flat: Tensor) -> Tensor:
        own = flat.flatten()[: self.numel]
        return own if self.is_split else own.view(self.shape)


def zero_shards(model: nn.Module) -> dict[int, ZeroShard]:
    """By the id of each parameter. Empty without ZeRO, or if its partitions do not span all ranks exactly once."""
    shards = {}
    parameter: Any
    for parameter in model.parameters():
        if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
            group = parameter.ds_process_group if hasattr(parameter, "ds_id") else parameter._dp_group
            if dist.get_world_size(group) != dist.get_world_size():
                return {}
            shards[id(parameter)] = ZeroShard(parameter)
    return shards


def loss_scale_of(optimizer: Any) -> float:
    """It is known on the host."""
    return float(getattr(optimizer, "loss_scale", 1.0))
