"""What each query of an attention call sees, computed in blocks so that no full score matrix exists."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from monitorkit.devices import traits

# Scores per block, at about 10 bytes each. On an accelerator blocks grow with the call, so that the launches do not.
_BLOCK, _LARGEST_BLOCK = 1 << 22, 1 << 24
_MOST_BLOCKS = 8
# An additive mask at or below this hides its position: models write -inf, the dtype's minimum, or -1e4.
_HIDDEN = -9000.0


class Attention(NamedTuple):
    """One call, in the terms of `scaled_dot_product_attention`.

    Attributes:
        query, key: Of shape (batch, heads, time, size). Keys may have fewer heads, each shared by several queries'.
        masks: Each is boolean (true where a query may look) or is added to the scores, and broadcasts to them.
    """

    query: Tensor
    key: Tensor
    masks: Sequence[Tensor] = ()
    is_causal: bool = False
    scale: float | None = None


def per_query(call: Attention, entropy: bool) -> tuple[dict[str, Tensor], Tensor | None]:
    """`max_logit` and, if wanted, `entropy`; and which queries a mask lets see a key. All are (batch, time, heads).

    A logit is the scaled q.k alone. A finite bias in a mask counts towards the entropy, as it does in the softmax.
    """
    query, key = call.query, call.key
    batch, heads, length, size = query.shape
    keys, dtype = key.size(2), torch.promote_types(query.dtype, torch.float32)
    scale = size**-0.5 if call.scale is None else call.scale
    masks = [mask.expand(batch, heads, length, keys) for mask in call.masks]
    # Once for the whole call: a matmul would otherwise copy its operands in every block.
    query = query.to(dtype, memory_format=torch.contiguous_format).contiguous()
    key = key.unsqueeze(2).expand(batch, -1, heads // key.size(1), -1, -1)
    key = key.to(dtype, memory_format=torch.contiguous_format).contiguous().flatten(1, 2)
    out = {name: query.new_empty(batch, heads, length) for name in ("max_logit", "entropy")[: 1 + entropy]}
    sees = query.new_empty(batch, heads, length, dtype=torch.bool) if masks else None

    @lru_cache(maxsize=1)
    def future(first: int, end: int, reach: int) -> Tensor:
        return torch.ones(end - first, reach, dtype=torch.bool, device=query.device).triu_(first + 1)

    room = _BLOCK
    if not traits(query.device).is_host:
        room = min(max(room, -(-batch * heads * length * keys // _MOST_BLOCKS)), _LARGEST_BLOCK)
    for block in _blocks((batch, heads, length), room // keys):
        samples, some_heads, rows = block
        # Under a causal mask no query of the block looks past its last row.
        reach = min(keys, rows.stop) if call.is_causal else keys
        # Scaled afterwards, so that half-precision operands pass through TF32 unrounded.
        scores = (query[block] @ key[samples, some_heads, :reach].mT).mul_(scale)

        parts = [mask[block][..., :reach] for mask in masks]
        hiding = [future(rows.start, rows.stop, reach)] if call.is_causal else []
        hiding += [~part if part.dtype == torch.bool else part <= _HIDDEN for part in parts]
        if hiding:
            hidden = reduce(torch.logical_or, hiding)
            scores.masked_fill_(hidden, -math.inf)
            if sees is not None:
                sees[block] = ~hidden.all(-1)
        torch.amax(scores, -1, out=out["max_logit"][block])

        if entropy:
            for bias in (part for part in parts if part.dtype != torch.bool):
                scores += bias
            scores = scores.softmax(-1)
            torch.sum(torch.special.entr(scores, out=scores), -1, out=out["entropy"][block])
    return {name: values.transpose(1, 2) for name, values in out.items()}, None if sees is None else sees.mT


def _blocks(shape: tuple[int, ...], queries: int) -> Iterator[tuple[slice, ...]]:
    """Slices of (batch, heads, time) with up to so many queries, which take as much of the later axes as fits."""
    room, steps = max(1, queries), []
    for size in reversed(shape):
        steps.append(min(size, room))
        room = max(1, room // size)
    axes = zip(shape, reversed(steps), strict=True)
    return product(*([slice(i, min(i + step, size)) for i in range(0, size, step)] for size, step in axes))
