"""What each source reads and where it exists. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from monitorkit.hooks import HOOKS, STAGES, hook_name


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        layers: What `layers`, `types` and `group_by` select from; `whole` is the model as one layer.
        hooks: Where the source exists; the first is its default.
    """

    name: str
    doc: str
    layers: Literal["parameter", "buffer", "module", "whole"]
    hooks: tuple[str, ...]
    facts: tuple[str, ...] = ()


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
# Activations are reduced as they appear, and their results are taken when the batch ends or, for a
# guard, before the step.
_BATCH_ENDS = tuple(hook_name(stage, "batch_end") for stage in STAGES)
_TAPPED = (_BATCH_ENDS[0], "on_before_optimizer_step", *_BATCH_ENDS[1:])
_AFTER_LOGGING = (
    "on_train_batch_end",
    "on_before_optimizer_step",
    "on_after_backward",
    "on_before_backward",
    *(hook_name(stage, event) for stage in STAGES[:3] for event in ("epoch_end", "end")),
    *_BATCH_ENDS[1:3],
)
_FORM = ("shape", "dtype", "device")
_TIMES = ("step_secs", "data_secs", "epoch_secs", "monitor_share")
ATTENTION_STATS = ("max_logit", "entropy")

ROLES = {
    "@attention": "the innermost modules whose class is named after attention; else the same as @block",
    "@block": "the outermost numbered modules, such as transformer.h.3; in a model without any, the same as @linear",
    "@linear": "linear layers and convolutions",
    "@head": "the last of those",
    "@nonlinearity": "activation functions",
    "@two_inputs": "leaf modules that take two or more inputs",
}

_SOURCES = [
    Source("param", "the weights", "parameter", _EVERYWHERE, (*_FORM, "trainable", "tied", "in_optimizer", "eps")),
    Source("buffer", "the buffers, such as running statistics", "buffer", _EVERYWHERE, (*_FORM, "tied")),
    Source(
        "grad", "the gradients of the weights, without any loss scale", "parameter", _WITH_GRADIENTS, (*_FORM, "eps")
    ),
    Source("update", "the weights after the optimizer's step minus those before", "parameter", _BATCH_ENDS[:1]),
    Source(
        "optimizer_state",
        "an entry of the optimizer's state, named by `select`",
        "parameter",
        ("on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_save_checkpoint", "on_exception"),
        _FORM,
    ),
    Source("adam_ratio", "the gradients over the root of Adam's second moment", "parameter", _BATCH_ENDS[:1]),
    Source("attention", "the scores of stock attention, for the stats max_logit and entropy", "module", _TAPPED),
    Source("input", "what modules are called with", "module", _TAPPED, _FORM),
    Source("output", "what modules return", "module", _TAPPED, _FORM),
    Source(
        "output_grad",
        "the gradient of the loss at modules' outputs, without any loss scale",
        "module",
        _TAPPED[:2],
        _FORM,
    ),
    Source(
        "run",
        "facts about the training step",
        "whole",
        ("on_train_batch_end", "on_before_optimizer_step", "on_after_backward", "on_train_epoch_end", "on_train_end"),
        facts=("loss", "lr", "loss_scale", "skipped_steps", *_TIMES, "peak_memory"),
    ),
    Source("batch", "the floating-point tensors of the batch", "whole", _TAPPED),
    Source("metric", "anything that the module logs, named by `select`", "whole", _AFTER_LOGGING, facts=("value",)),
]
SOURCES = {source.name: source for source in _SOURCES}
SCALED_SOURCES = ("grad", "output_grad")
