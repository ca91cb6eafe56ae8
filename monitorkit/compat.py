"""Every private torch name that monitorkit relies on. `tests/test_compat.py` fails when one moves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_NOTHING = nullcontext()


def foreach(op: str, tensors: Sequence[Tensor], *args: Any, **options: Any) -> Any:
    """A multi-tensor op, such as `norm` or `copy_`: one launch for a list of tensors of one device and dtype."""
    return getattr(torch, f"_foreach_{op}")(tensors, *args, **options)


def table_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The dict that holds a parameter or a buffer. `getattr` is slower, and would compute a parametrised weight."""
    table = module._buffers if name in module._buffers else module._parameters
    return table if isinstance(table, dict) else {}  # TorchScript keeps its own


def tables_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """Those of its children, its parameters and its buffers."""
    return module._modules, module._parameters, module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernels skip their update when its `found_inf` tensor is 1."""
    supported = getattr(optimizer, "_step_supports_amp_scaling", False)
    return supported and all(group.get("fused") for group in optimizer.param_groups)


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` has no tables of hooks, unless it lends the inner optimizer's."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def calls_step_hooks(optimizer: Optimizer) -> bool:
    """Whether its own `step` calls them, which `Optimizer.__init__` sees to."""
    return takes_step_hooks(optimizer) and getattr(getattr(type(optimizer), "step", None), "hooked", False)


def overflow_flags(scaler: Any, optimizer: Optimizer) -> Callable[[], list[Tensor]]:
    """A way to get, once the coming step is over, the scaler's overflow flag on each device."""
    state = scaler._per_optimizer_states[id(optimizer)]
    return lambda: list(state["found_inf_per_device"].values())


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether `scaler.unscale_(optimizer)` has run in this step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> tuple[str, int] | None:
    """The name and the sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def number_of(node: Any) -> int:
    return node._sequence_nr()


def newest_node() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an aten op changes in place."""
    if not (hasattr(op, "_schema") and op._schema.is_mutable):
        return []
    given = arguments_of(op, args, kwargs)
    return [given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def statistics_in(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The running statistics that batch norm's ops change without declaring it."""
    if "batch_norm" not in op.name() or "backward" in op.name():
        return []
    return [x for name, x in arguments_of(op, args, kwargs).items() if name.startswith("running") and x is not None]


def is_view(op: Any) -> bool:
    """A higher-order op, such as flex attention, has neither this mark nor tags."""
    return getattr(op, "is_view", False)


def has_tag(op: Any, tag: torch.Tag) -> bool:
    return tag in getattr(op, "tags", ())


def function_of(node: Any) -> type:
    """The autograd Function whose backward this node is."""
    return node._forward_cls


def saved_without_hooks(node: Any) -> list[Tensor]:
    """A Function's saved tensors, but for those that a checkpoint would compute again, and gives only once."""
    saved = [x for x in node._raw_saved_tensors if getattr(x, "unpack_hook", True) is None]
    return [x.data for x in saved if isinstance(x.data, Tensor)]


def remove_function_mode(mode: object) -> bool:
    """Takes it off the stack, wherever it is in it. Tells whether it was there."""
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)
    return any(other is mode for other in stack)


def uncompiled(function: Any) -> Any:
    """What `torch.compile` or `torch.compiler.disable` has wrapped."""
    is_wrapper = function.__globals__.get("__name__", "").startswith("torch._dynamo")
    return getattr(function, "_torchdynamo_orig_callable", function) if is_wrapper else function


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def precision_of(unit: Any) -> Any:
    """The `MixedPrecisionPolicy` of a module that `fully_shard` was called on."""
    return unit._get_fsdp_state()._mp_policy


def arguments_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {x.name: value for x, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def in_plain_backward() -> bool:
    """Whether this is a `backward()` that fills every `.grad`, and no `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def in_func_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


@contextmanager
def outside_func_transforms(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Suspends `torch.func`'s transforms, and gives the real tensors in their wrappers, with all mapped samples."""
    functorch, plain = torch._C._functorch, []
    for tensor in tensors:
        while functorch.is_functorch_wrapped_tensor(tensor):
            tensor = functorch.get_unwrapped(tensor)
        plain.append(tensor)
    with torch._C._DisableFuncTorch():
        yield plain


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


def uncoalesced_values(sparse: Tensor) -> Tensor:
    return sparse._values()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """A count that every in-place op on the tensor or its views raises."""
    return tensor._version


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


def only_inlined(function: Callable[..., Any]) -> None:
    """Has the compiler trace a function within its caller's graph, and never make it a graph of its own."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


class Inert:
    """The hook in models that release e51a4e1 pickled during a run. They name this class, so it stays here."""

    def __call__(self, *_: object) -> None:
        return None


class EagerHook:
    """A hook that does nothing in compiled code."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._function(*args)


class ModuleHook:
    """A forward hook or pre-hook that is put on and taken off for a fraction of what registering one costs.

    It is filed under the first free negative key, since torch 2.6 compiles anew whenever a module's keys change.
    A pre-hook gets keyword arguments too. A copy or a pickle of the module does not have the hook.
    """

    def __init__(self, module: nn.Module, hook: Callable[..., Any], is_pre: bool, always_call: bool = False) -> None:
        self._entries: list[tuple[dict[int, Any], Any]]
        if is_pre:
            self._entries = [(module._forward_pre_hooks, hook), (module._forward_pre_hooks_with_kwargs, True)]
        else:
            self._entries = [(module._forward_hooks, hook)]
            self._entries += [(module._forward_hooks_always_called, True)] * always_call
        self._key = 0

    def attach(self) -> None:
        self._key = -1
        while self._key in self._entries[0][0]:
            self._key -= 1
        for table, value in self._entries:
            table[self._key] = value
            vars(table)["__reduce_ex__"] = partial(_reduce_without_ours, table)

    def detach(self) -> None:
        for table, _ in self._entries:
            table.pop(self._key, None)
            if not any(map(_is_ours, table)):
                vars(table).pop("__reduce_ex__", None)


def _is_ours(key: object) -> bool:
    return isinstance(key, int) and key < 0


def _reduce_without_ours(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Both `pickle` and `copy` look this method up on the instance. The table itself stays: handles refer to it."""
    return type(table), (), None, None, ((key, hook) for key, hook in table.items() if not _is_ours(key))


def has_entered_join(ddp: Any) -> bool:
    """DDP keeps this mark for good, which suits: after a `join`, the ranks' counts of steps differ."""
    return ddp._join_config.enable


def shards(placement: Any, tensor: Tensor, pieces: int) -> list[Tensor]:
    """How a DTensor's placement splits a tensor over one axis of its mesh."""
    return placement._split_tensor(tensor, pieces, with_padding=False)[0]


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
