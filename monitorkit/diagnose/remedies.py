"""What a non-finite value's birth means, and what to do about it."""

import math
import re

import torch

from monitorkit.diagnose.origins import UNNAMED, Call, Origin

_HALF_MAX = torch.finfo(torch.float16).max
_MASKED_LATER = (
    "The forward pass leaves that value out, but backward still multiplies it by 0, which gives NaN. "
    "Mask or clamp this op's input, not only its result."
)
_NO_TARGETS = (
    "Look for what masks all labels, such as a prompt that fills the maximum length. "
    "Drop such batches, or clamp the count of targets to 1."
)
# Ops that fail in a way of their own: what was seen, and the remedy. Each is tried on the op's name.
_BY_OP = {
    r"std|var|std_mean|var_mean": (
        "It had one element, or all of them equal",
        "Use (x.var(correction=0) + eps).sqrt().",
    ),
    r"(linalg_vector_)?norm|cdist|pdist": ("Its input was all zeros", "Use (x.square().sum(-1) + eps).sqrt()."),
    r"(cudnn_|miopen_)?ctc_loss": (
        "An input was too short for its target, which needs a further frame between repeated labels",
        "Drop such samples, downsample less, or set zero_infinity=True.",
    ),
    r"atan2|angle": ("Both coordinates were 0", "Add a small epsilon to one of them."),
    r"linalg_(svd|eigh|eig)": (
        "Two of its singular values or eigenvalues were equal",
        "Add a little noise to the matrix, or differentiate only the values.",
    ),
}


def diagnosis(origin: Origin, is_masked_later: bool) -> tuple[str, str]:
    """What the op met, as a sentence without its full stop, and the remedy if one is known."""
    assert origin.call is not None
    if origin.call.op == UNNAMED:
        return "No op of torch's wrote that value, and none that was seen had made one before", ""
    if origin.call.is_opaque:
        return f"All that it was given was finite. {ranges(origin.call)}", ""
    if origin.call.has_no_targets and math.isnan(origin.value):
        return "Every target was ignored", _NO_TARGETS
    seen, remedy = (
        _from_mask(origin, origin.call) or _from_operands(origin, origin.call) or _from_op(origin.call, origin)
    )
    if origin.dtype == torch.float16 and "epsilon" in remedy:
        remedy += " In float16, one under 6e-8 is 0."
    return seen, _MASKED_LATER if is_masked_later else remedy


def takes_masks(origin: Origin) -> bool:
    return origin.call is not None and bool(re.search(r"softmax|attention|max|min|logsumexp", origin.call.op))


def _from_mask(origin: Origin, call: Call) -> tuple[str, str] | None:
    if (mask := origin.mask) is None:
        return None
    source = mask.holder[1] if mask.holder else mask.call.site.place if mask.call else "a constant"
    if takes_masks(origin):
        seen = f"A whole row of its input was masked with {mask.value:g}, from {source}"
        return seen, "Leave each row one position unmasked, or mask with torch.finfo(dtype).min."
    if math.isnan(origin.value):
        remedy = "0 times inf is NaN: set those elements to 0 with masked_fill first, or use a large finite number."
    else:
        remedy = "Leave the masked positions out here too, or check that the target is never masked."
    return f"It met a {mask.value:g} from {source}", remedy


def _from_operands(origin: Origin, call: Call) -> tuple[str, str] | None:
    if not origin.at:
        return None
    op, first, last = call.op, origin.at[0], origin.at[-1]
    seen = f"Its input was {first + 0:.8g}"
    if not math.isfinite(first):
        return f"It was given the number {first}", ""
    if op == "div" and len(origin.at) > 1 and last == 0:
        return f"It divided {first + 0:.3g} by 0", "Add a small epsilon to the divisor, or clamp it."
    if op == "reciprocal" and first == 0:
        return "It divided by 0", "Add a small epsilon to the divisor, or clamp it."
    if re.fullmatch(r"log(2|10|1p)?", op) and first <= -(op == "log1p"):
        return seen, "Clamp it to a small epsilon or, after a softmax or a sigmoid, use log_softmax or logsigmoid."
    is_root = op in ("sqrt", "rsqrt") or (op == "pow" and (last < 0 or not last.is_integer()))
    if is_root and first == 0:
        return seen, "Add a small epsilon under the root."
    if is_root and first < 0:
        return seen, "Clamp it to a small epsilon: it has no real root."
    if op in ("acos", "asin", "atanh") and abs(first) >= 1:
        return seen, "Clamp it to within 1 - 1e-6 of 0."
    if op.startswith("exp") and origin.dtype != torch.float16:
        return f"{seen}, which overflows", "Clamp it, or stay in log space with logsumexp or softplus."
    return None


def _from_op(call: Call, origin: Origin) -> tuple[str, str]:
    if call.op == "mean" and not call.ranges:
        return "It averaged no elements", "Divide the sum by the count, clamped to 1, or skip the term."
    if math.isinf(origin.value) and origin.dtype == torch.float16:
        seen = f"It overflowed float16, which ends at {_HALF_MAX:,.0f}. {ranges(call)}"
        return seen, "Compute this in float32, outside autocast, or train in bfloat16."
    for pattern, known in _BY_OP.items():
        if re.fullmatch(pattern, call.op):
            return known
    return ranges(call), ""


def ranges(call: Call) -> str:
    spans = [f"{float(x.low):.3g} to {float(x.high):.3g}" for x in call.ranges[:3]]
    return f"Its input{'s' * (len(spans) > 1)} ranged from {', and from '.join(spans)}" if spans else "It had no input"
