"""The `attention` source: the queries and keys of stock attention, seen without touching the model's call."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monitorkit import compat
from monitorkit.catalog import SOURCES
from monitorkit.devices import move, plain_math
from monitorkit.kernels.attention import Attention, per_query
from monitorkit.loop import Loop
from monitorkit.messages import log
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer
from monitorkit.plan.roles import is_attention
from monitorkit.sources import timing
from monitorkit.sources.activations import TappedSource

# Takes a way to get the calls, so that whatever goes wrong in working them out is the listener's to report.
OnCalls = Callable[[Callable[[], Iterator[Attention]]], None]

_HEARD = ("attention", None)


class AttentionScores(TappedSource):
    """For each query, its largest logit and the entropy of its weights. One tap serves both."""

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        for layer in layers:
            self._taps_of(job.hook.stage)[layer] = AttentionTap(
                layer.owner, partial(self._on_calls, layer), self.context.loop
            )

    def _on_calls(self, layer: Layer, calls: Callable[[], Iterator[Attention]]) -> None:
        listeners = []
        for stat in SOURCES["attention"].own_stats:
            due = self._listeners.get(("attention", stat), {})
            listeners += [(stat, listener, mask) for listener, mask in due.items() if layer in listener.memberships]
        if not listeners or self._is_aside():
            return
        start = timing.clock()
        self._heard.setdefault(_HEARD, set()).add(layer)
        try:
            with plain_math(self.context.loop.device):
                for call in calls():
                    values, sees = per_query(call, entropy=any(stat == "entropy" for stat, _, _ in listeners))
                    for stat, listener, mask in listeners:
                        listener.offer(layer, values[stat], None, _counted_queries(values[stat], sees, mask))
        except Exception as error:
            for _, listener, _ in listeners:
                listener.fail(layer, error)
        if self._is_timed:
            self.context.stopwatch.spent(timing.clock() - start)

    def why_empty(self, hook: str) -> None:
        return None

    def _attention_layers(self, job: Job) -> Sequence[Layer]:
        """Where `@attention` has fallen back on blocks, most have none by design."""
        if [pattern.pattern for pattern in job.spec.layers] == ["@attention"]:
            return [layer for layer in job.own_read.layers if is_attention(layer.owner)]
        return job.own_read.layers

    def applies(self, job: Job) -> bool:
        return bool(self._attention_layers(job) or self._heard.get(_HEARD))

    def why_silent(self, job: Job) -> str | None:
        layers = self._attention_layers(job)
        if not self.applies(job):
            log.info("Monitor %s found no attention in this model.", job.spec.name)
        if silent := self._silent_layers(layers, [_HEARD]):
            return (
                f"Monitor {job.spec.name} saw no attention in {silent}. It sees nn.MultiheadAttention and "
                "F.scaled_dot_product_attention outside compiled code: load Hugging Face models with "
                "attn_implementation='sdpa', and under torch.compile wrap these modules' calls in "
                "torch.compiler.disable or compile the rest of the block alone."
            )
        return None


def _counted_queries(values: Tensor, sees: Tensor | None, mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.shape != values.shape[:2]:  # a nested tensor has no padding left
        return sees
    return mask if sees is None else sees & (move(mask, sees.device)[..., None] != 0)


class AttentionTap:
    """A listener to the attention within one module's calls, between `attach` and `detach`."""

    def __init__(self, module: nn.Module, on_calls: OnCalls, loop: Loop) -> None:
        self._loop = loop
        self._module = module
        self._on_calls = on_calls
        self._modes: list[_WatchAttention] = []
        self._hooks = [
            compat.ModuleHook(module, compat.EagerHook(self._enter), is_pre=True),
            compat.ModuleHook(module, compat.EagerHook(self._leave), is_pre=False, always_call=True),
        ]

    def attach(self) -> None:
        for hook in self._hooks:
            hook.attach()

    def detach(self) -> None:
        for hook in self._hooks:
            hook.detach()

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is not self._module or self._loop.is_recomputing():
            return
        if isinstance(module, nn.MultiheadAttention):
            # From its arguments: a function mode would take the module off its fast path.
            self._notify(lambda: _multihead_calls(module, args, kwargs))
        else:
            self._modes.append(_WatchAttention(self._notify).__enter__())

    def _leave(self, module: nn.Module, *_: object) -> None:
        if module is self._module and self._modes:
            self._modes.pop().__exit__(None, None, None)

    @torch.compiler.disable
    def _notify(self, calls: Callable[[], Iterator[Attention]]) -> None:
        with compat.outside_dispatch_modes():
            self._on_calls(calls)


class _WatchAttention(TorchFunctionMode):
    """A function mode that reports each `scaled_dot_product_attention`."""

    def __init__(self, listener: OnCalls) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not torch.compiler.is_compiling():
            self._listener(lambda: _sdpa_calls(*args, **kwargs))
        return func(*args, **kwargs)


def _sdpa_calls(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: object,
) -> Iterator[Attention]:
    masks = [] if attn_mask is None else [attn_mask.expand(*query.shape[:-1], key.size(-2))]
    query, key, *masks = (_with_batch_and_heads(tensor) for tensor in (query, key, *masks))
    yield Attention(query, key, masks, is_causal, scale)


def _with_batch_and_heads(tensor: Tensor) -> Tensor:
    if tensor.dim() < 4:
        return tensor.reshape(-1, 1, *tensor.shape[-2:])
    return tensor.flatten(0, -4)


def _multihead_calls(
    module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Attention]:
    given = inspect.signature(nn.MultiheadAttention.forward).bind(module, *args, **kwargs).arguments
    query, key = given["query"], given["key"]
    if query.is_nested:  # without their padding, the samples differ in length
        for one_query, one_key in zip(query.unbind(), key.unbind(), strict=True):
            yield Attention(*_project(module, one_query[None], one_key[None]))
        return
    if query.dim() == 2:
        query, key = query[None], key[None]
    elif not module.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    length = key.size(1)
    query, key = _project(module, query, key)

    masks = []
    if (mask := given.get("attn_mask")) is not None:
        masks.append(mask if mask.dim() == 2 else mask.unflatten(0, (-1, module.num_heads)))
    if (mask := given.get("key_padding_mask")) is not None:
        masks.append(mask.view(-1, 1, 1, length))
    # Here true hides a position, and the keys that the module appends are never hidden.
    masks = [F.pad(mask, (0, key.size(2) - length)) for mask in masks]
    yield Attention(query, key, [~mask if mask.dtype == torch.bool else mask for mask in masks])


def _project(module: nn.MultiheadAttention, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """From (batch, time, width) to (batch, heads, time, size)."""
    packed = module.in_proj_weight
    weights = (module.q_proj_weight, module.k_proj_weight) if packed is None else packed.chunk(3)
    biases = (None, None) if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    query, key = (F.linear(x.to(w.dtype), w, b) for x, w, b in zip((query, key), weights, biases, strict=False))
    if module.bias_k is not None:
        key = torch.cat([key, module.bias_k.expand(len(key), 1, -1)], dim=1)
    if module.add_zero_attn:
        key = F.pad(key, (0, 0, 0, 1))
    heads = (module.num_heads, -1)
    return query.unflatten(-1, heads).transpose(1, 2), key.unflatten(-1, heads).transpose(1, 2)
