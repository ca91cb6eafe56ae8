"""What each query of an attention call sees, computed in blocks so that no full score matrix exists."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

# Scores per block. With its temporaries a block takes about 20 bytes a score.
_BLOCK = 1 << 22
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


def per_query(call: Attention, entropy: bool) -> tuple[dict[str, Tensor], Tensor]:
    """`max_logit` and, if wanted, `entropy`; and which queries see any key. All are (batch, time, heads).

    A logit is the scaled q.k alone. A finite bias in a mask counts towards the entropy, as it does in the softmax.
    """
    query, key = call.query, call.key
    batch, heads, length, size = query.shape
    keys, dtype = key.size(2), torch.promote_types(query.dtype, torch.float32)
    scale = size**-0.5 if call.scale is None else call.scale
    masks = [mask.expand(batch, heads, length, keys) for mask in call.masks]
    key_head = torch.arange(heads, device=key.device) // (heads // key.size(1))
    key = key.expand(batch, -1, -1, -1)
    out = {name: query.new_empty(batch, heads, length, dtype=dtype) for name in ("max_logit", "entropy")[: 1 + entropy]}
    sees = query.new_empty(batch, heads, length, dtype=torch.bool)

    for block in _blocks((batch, heads, length), keys):
        samples, some_heads, rows = block
        # Under a causal mask no query of the block looks past its last row.
        reach = min(keys, rows.stop) if call.is_causal else keys
        block_keys = key[samples, :, :reach].index_select(1, key_head[some_heads]).to(dtype)
        # Scaled afterwards, so that half-precision operands pass through TF32 unrounded.
        scores = (query[block].to(dtype) @ block_keys.mT).mul_(scale)
        hidden = torch.zeros(scores.shape[2:], dtype=torch.bool, device=scores.device)
        if call.is_causal:
            hidden = (~hidden).triu_(rows.start + 1)
        parts = [mask[block][..., :reach] for mask in masks]
        for part in parts:
            hidden = hidden | (~part if part.dtype == torch.bool else part <= _HIDDEN)
        sees[block] = ~hidden.all(-1)
        out["max_logit"][block] = scores.masked_fill_(hidden, -math.inf).amax(-1)
        if entropy:
            for bias in (part for part in parts if part.dtype != torch.bool):
                scores += bias
            out["entropy"][block] = torch.special.entr(scores.softmax(-1)).sum(-1)
    return {name: values.transpose(1, 2) for name, values in out.items()}, sees.transpose(1, 2)


def _blocks(shape: tuple[int, ...], keys: int) -> Iterator[tuple[slice, ...]]:
    """Slices of (batch, heads, time) that take as much of the later axes as fits."""
    room, steps = max(1, _BLOCK // keys), []
    for size in reversed(shape):
        steps.append(min(size, room))
        room = max(1, room // size)
    axes = zip(shape, reversed(steps), strict=True)
    return product(*([slice(i, min(i + step, size)) for i in range(0, size, step)] for size, step in axes))
