"""Every private torch or Lightning name that monitorkit relies on. `tests/test_compat.py` fails when one moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import WandbLogger
    from torch.optim import Optimizer
    from torch.utils.hooks import RemovableHandle


def foreach_norm(tensors: Sequence[Tensor], order: float) -> tuple[Tensor, ...]:
    """Each tensor's norm, accumulated in float64 by one multi-tensor kernel."""
    return torch._foreach_norm(list(tensors), order, dtype=torch.float64)


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_scale(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def registered(module: nn.Module, name: str) -> Tensor | None:
    """The parameter or buffer of that name. `getattr` is slower, and would compute a pruned or parametrised weight."""
    tensor = module._parameters.get(name)
    return module._buffers.get(name) if tensor is None else tensor


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernels skip their update when its `found_inf` tensor is 1."""
    supported = getattr(optimizer, "_step_supports_amp_scaling", False)
    return supported and all(group.get("fused") for group in optimizer.param_groups)


def overflow_flags(scaler: Any, optimizer: Optimizer) -> Callable[[], list[Tensor]]:
    """A way to get, once the coming step is over, the scaler's overflow flag on each device."""
    state = scaler._per_optimizer_states[id(optimizer)]
    return lambda: list(state["found_inf_per_device"].values())


@contextmanager
def watching_log_calls(trainer: Trainer, listener: Callable[[str, Any], None]) -> Iterator[None]:
    """Tells the listener the name and value of each `self.log`. The module is left alone, so it still pickles."""

    def watched(log: Callable[..., None]) -> Callable[..., None]:
        def call(hook: str, name: str, value: Any, **options: Any) -> None:
            log(hook, name, value, **options)
            listener(name, value)

        return torch.compiler.disable(call)

    training = trainer.fit_loop.epoch_loop
    collections = [loop._results for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop)]
    previous = [vars(results).get("log") for results in collections]
    for results in collections:
        vars(results)["log"] = watched(results.log)
    try:
        yield
    finally:
        for results, log in zip(collections, previous, strict=True):
            vars(results).pop("log", None)
            if log is not None:
                vars(results)["log"] = log


@contextmanager
def watching_fetches(trainer: Trainer, listener: Callable[[], None]) -> Iterator[None]:
    """Calls the listener just before each training batch is fetched."""
    loop = trainer.fit_loop.epoch_loop
    announce = loop._on_before_fetch

    def before_fetch() -> None:
        listener()
        announce()

    vars(loop)["_on_before_fetch"] = before_fetch
    try:
        yield
    finally:
        vars(loop).pop("_on_before_fetch", None)


def step_value(logged: Any) -> Any:
    """The value for the current batch of a tensor or a TorchMetrics object."""
    return getattr(logged, "_forward_cache", logged)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


@contextmanager
def compiler_sees_hooks() -> Iterator[None]:
    """Makes compiled code notice module hooks that come and go, which by default it ignores."""
    config = torch._dynamo.config
    skipped, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    if skipped:
        torch.compiler.reset()  # what was compiled before lacks the guards
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = skipped


def with_steady_key(handle: RemovableHandle) -> RemovableHandle:
    """Files a new module hook under the first free negative key. Torch 2.6 compiles anew whenever such keys change."""
    tables = [table for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref) if (table := ref()) is not None]
    fresh, handle.id = handle.id, next(key for key in count(-1, -1) if key not in tables[0])
    for table in (table for table in tables if fresh in table):
        table[handle.id] = table.pop(fresh)
    return handle


def logger_step(trainer: Trainer) -> int:
    """The x-axis of `self.log` in training. Unlike `global_step`, it rises once per batch with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    """Whether more micro-batches follow the current one before the optimizer steps."""
    return trainer.accumulate_grad_batches > 1 and trainer.fit_loop._should_accumulate()


def callback_metrics(trainer: Trainer) -> dict[str, Any]:
    """The dict behind `trainer.callback_metrics`. The property computes the module's metrics, and may synchronise."""
    return trainer._logger_connector._callback_metrics


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether `scaler.unscale_(optimizer)` has run in this step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def wandb_key(logger: WandbLogger, key: str) -> str:
    """The name under which the logger sends a metric."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key


def wandb_axis(logger: WandbLogger) -> str:
    """The metric that holds the step of each row."""
    return "global_step" if logger._wandb_init.get("sync_tensorboard") else "trainer/global_step"


def device_mesh(strategy: object) -> Any:
    """The mesh of a `ModelParallelStrategy` that has been set up, else `None`."""
    return getattr(strategy, "_device_mesh", None)


def shards(placement: Any, tensor: Tensor, pieces: int) -> list[Tensor]:
    """How a DTensor's placement splits a tensor over one axis of its mesh."""
    return placement._split_tensor(tensor, pieces, with_padding=False)[0]


def is_a(value: object, class_name: str) -> bool:
    """By name, since the separate `pytorch_lightning` package has its own copy of each class."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def is_spawned(trainer: Trainer) -> bool:
    """Whether the strategy starts its ranks with `multiprocessing`, as `ddp_spawn` and `ddp_notebook` do."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


class FlatShard:
    """This rank's stretch of a parameter that FSDP (the first) has flattened together with others."""

    def __init__(self, wrapper: Any, flat: Any, index: int) -> None:
        info = flat._shard_param_infos[index]
        self._flat = flat
        self._offset = info.offset_in_shard or 0
        self.start: int = info.intra_param_start_idx or 0  # in the flattened parameter
        self.numel: int = info.numel_in_shard or 0
        self.shape: torch.Size = flat._shapes[index]
        self.is_split: bool = wrapper._handle.uses_sharded_strategy
        ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
        self.is_first_copy: bool = 0 in ranks if self.is_split else torch.distributed.get_rank() == 0

    def weights(self) -> Tensor:
        """During a batch the parameter itself may be a view of the gathered whole, in another dtype."""
        weights = self._flat._local_shard[self._offset : self._offset + self.numel]
        return weights if self.is_split else weights.view(self.shape)

    def has_gradient(self) -> bool:
        return self._flat.grad is not None


def flat_shards(model: nn.Module | None) -> dict[int, FlatShard]:
    """By the id of each original parameter. Empty without FSDP, or with `use_orig_params=False`."""
    wrappers = (m for m in model.modules() if hasattr(type(m), "fsdp_modules")) if model is not None else ()
    return {
        id(parameter): FlatShard(wrapper, flat, index)
        for wrapper in wrappers
        if (flat := wrapper._flat_param) is not None
        for index, parameter in enumerate(getattr(flat, "_params", None) or ())
    }
