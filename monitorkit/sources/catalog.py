"""What each source reads and where it exists. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from monitorkit.hooks import HOOKS


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        layers: What `layers`, `types` and `group_by` select from.
        hooks: Where the source exists; the first is its default.
    """

    name: str
    doc: str
    layers: Literal["parameter", "buffer"]
    hooks: tuple[str, ...]


_EVERYWHERE = tuple(dict.fromkeys(["on_before_optimizer_step", *HOOKS]))
_WITH_GRADIENTS = (
    "on_before_optimizer_step",
    "on_after_backward",
    "on_before_zero_grad",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
    "on_save_checkpoint",
    "on_exception",
)

_SOURCES = [
    Source("param", "the weights", "parameter", _EVERYWHERE),
    Source("buffer", "the buffers, such as running statistics", "buffer", _EVERYWHERE),
    Source("grad", "the gradients of the weights, without any loss scale", "parameter", _WITH_GRADIENTS),
]
SOURCES = {source.name: source for source in _SOURCES}
