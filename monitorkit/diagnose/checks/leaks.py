"""Checks that change a part of the input, and see what else changes: other samples, or earlier positions."""

from collections.abc import Iterator
from itertools import count, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit.diagnose import batches
from monitorkit.diagnose.calls import FunctionCall, Output, has_weights
from monitorkit.diagnose.checks.base import SOUND, CannotCheck, Check, DoesNotApply, Pass
from monitorkit.diagnose.sites import Site
from monitorkit.events import Evidence
from monitorkit.plan.roles import type_names
from monitorkit.sources.picking import tensors_in

_MIXED = 0.1  # the share of an output from which a module is named


def _comparable(*passes: Pass) -> Iterator[tuple[Output, ...]]:
    for key, output in passes[0].outputs.items():
        others = [other.outputs[key] for other in passes[1:] if key in other.outputs]
        if len(others) == len(passes) - 1 and all(other.values.shape == output.values.shape for other in others):
            yield output, *others


class SampleMixing(Check):
    """An element that changes with the even samples and also with the odd ones is mixed, whatever the layout.

    Many models mix samples on purpose, so it is a warning only where the mistake itself has been seen too.
    """

    probes = True

    def answer(self) -> Evidence:
        size = self.replay and self.replay.size
        slips = _Slips(size or 0)
        plain = self.probe(listener=slips.listen)
        assert self.replay is not None
        if not size or size < 2:
            raise CannotCheck("the batch is not two or more samples along its first axis")
        if site := slips.softmax:
            text = f"The loss gets a softmax over the samples of the batch, at {site.place}."
            return Evidence(1, text, site.module, "Give it the axis of the classes.")
        batch = self.replay.batch()
        orders = ([(row + 1) % size if row % 2 == half else row for row in range(size)] for half in (0, 1))
        even, odd = (self.probe(batches.with_rows(batch, order)) for order in orders)
        shares = [(base, _overlap(base, a, b)) for base, a, b in _comparable(plain, even, odd)]
        layers = [(x, share) for x, share in shares if _is_layer(x) and x.numel >= size]
        if not layers:
            raise CannotCheck("no layer gave an output for each sample")
        if not any(base.differs_from(other).any() for base, other in _comparable(plain, even)):
            raise CannotCheck("other samples in the batch's rows changed no output")
        last, share = layers[-1]
        first = next((output for output, share in shares if share > _MIXED), last)
        # Mixup mixes before the model, and batch norm without running statistics by design.
        if not share or first.is_input or any("BatchNorm" in name for name in type_names(first.module)):
            return SOUND
        cause = None
        if slips.reshape:
            cause = f"The reshape at {slips.reshape.place} moves the batch's axis: use transpose or permute."
        elif getattr(first.module, "batch_first", None) is False:
            cause = "It takes (time, batch, features): set batch_first=True, or transpose its input."
        text = f"A sample's output depends on other samples of its batch, from {first.name} on."
        shapes = [tensor.shape for _, tensor in tensors_in(batch) if tensor.shape[:1] == (size,)]
        return Evidence(share, text, first.name, cause, is_certain=cause is not None and self._is_batch_first(shapes))

    def _is_batch_first(self, shapes: list[torch.Size]) -> bool:
        """A batch of (time, batch) tokens looks like one of (batch, time), unless its loader tells."""
        is_ambiguous = all(len(shape) > 1 and shape[1] == shapes[0][1] for shape in shapes)
        return not is_ambiguous or self.sources.loop.batch_size() == shapes[0][0]


class _Slips:
    """A listener for the first reshape that moves the batch's axis, and for a loss that gets a softmax over it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._over_samples: tuple[Tensor, Site] | None = None
        self.reshape: Site | None = None
        self.softmax: Site | None = None

    def listen(self, call: FunctionCall) -> None:
        x, size = call.argument(0, "input"), self._size
        if not isinstance(x, Tensor) or x.is_nested:
            return
        if call.name in ("view", "reshape") and x.shape.count(size) == call.result.shape.count(size) == 1:
            before, after = (shape[: shape.index(size)].numel() for shape in (x.shape, call.result.shape))
            self.reshape = self.reshape or (call.site() if before != after else None)
        elif call.name in ("softmax", "log_softmax") and call.argument(1, "dim") == 0:
            if x.dim() == 2 and len(x) == size != x.size(1):
                self._over_samples = call.result, call.site()
        elif call.name in ("nll_loss", "cross_entropy") and self._over_samples and self._over_samples[0] is x:
            self.softmax = self._over_samples[1]


def _is_layer(output: Output) -> bool:
    return not output.is_input and has_weights(output.module)


def _overlap(base: Output, even: Output, odd: Output) -> float:
    a, b = base.differs_from(even), base.differs_from(odd)
    return int((a & b).sum()) / max(1, int((a | b).sum()))


class _Task(NamedTuple):
    """Tokens whose targets are the tokens themselves, moved on by `shift`.

    Attributes:
        call: Which call of `embedding` took them.
        is_time_first: How they were laid out there.
        is_scored: For each sample and position, whether the loss has a target for it.
    """

    call: int
    is_time_first: bool
    shift: int
    is_scored: Tensor


class FutureLeak(Check):
    """Knows a next-token model by its targets, and changes some of its tokens."""

    probes = True

    def begin(self) -> None:
        self._tokens: list[Tensor] = []
        self._targets: list[Tensor] = []

    def see_call(self, call: FunctionCall) -> None:
        if call.name == "embedding":
            self._tokens.append(call.argument(0, "input").clone())
        elif call.name in ("cross_entropy", "nll_loss") and not call.argument(1, "target").is_floating_point():
            target = call.argument(1, "target")
            self._targets.append(target.masked_fill(target == call.kwargs.get("ignore_index", -100), -1))

    def _tasks(self) -> Iterator[_Task]:
        # The last first: an encoder may rightly see all of what its decoder has to predict.
        layouts = product((1, 0), reversed([*enumerate(self._tokens)]), self._targets, (False, True), (False, True))
        for shift, (call, tokens), target, is_time_first, is_target_time_first in layouts:
            if tokens.dim() != 2:
                continue
            rows = tokens.T if is_time_first else tokens
            size, length = rows.shape
            if length < 4 or target.numel() not in (size * length, size * (length - shift)):
                continue
            wanted = target.reshape(-1, size).T if is_target_time_first else target.reshape(size, -1)
            wanted, given = wanted[:, : length - shift], rows[:, shift:]
            is_scored = wanted >= 0
            is_varied = len(wanted[is_scored].unique()) > 2 and (shift or is_scored.float().mean() > 0.5)
            if is_varied and (wanted == given)[is_scored].float().mean() > 0.98:
                yield _Task(call, is_time_first, shift, is_scored)

    def answer(self) -> Evidence:
        if (task := next(self._tasks(), None)) is None:
            raise DoesNotApply("the model is not seen to predict its own tokens")
        size, length = len(task.is_scored), task.is_scored.size(1) + task.shift
        # The middle of what is scored, since padding and prompts are not.
        start = min(max(1, int(task.is_scored.nonzero()[:, 1].median()) + task.shift), length - 2)
        stop = start + max(1, (length - start) // 2)
        changes = list(self._changes(task, slice(start, stop), (size, length)))
        if not changes:
            raise CannotCheck("no layer gave an output for each position")
        leaks = [(name, (x[:, :start] & task.is_scored[:, :start]).any(1).float().mean().item()) for name, x in changes]
        if task.shift and (share := leaks[-1][1]):
            name = next(name for name, leak in leaks if leak >= share / 2)
            return Evidence(share, f"The prediction at a position depends on later tokens, from {name} on.", name)
        if not task.shift and not leaks[-1][1] and changes[-1][1][:, stop:].any():
            fix = "Shift the targets by one: predict tokens[:, 1:] from tokens[:, :-1]."
            return Evidence(
                1, "The model is causal, but each position's target is the token that it is given.", None, fix
            )
        return SOUND

    def _changes(self, task: _Task, positions: slice, shape: tuple[int, int]) -> Iterator[tuple[str, Tensor]]:
        """For each module with an output per sample and position, where that changes with those tokens."""
        embeddings = count()

        def other_tokens(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if name != "embedding" or next(embeddings) != task.call:
                return args
            tokens = args[0].clone()
            chosen = (tokens.T if task.is_time_first else tokens)[:, positions]
            chosen.copy_((chosen + 1) % len(args[1]))
            return tokens, *args[1:]

        for before, after in _comparable(self.probe(is_whole=True), self.probe(substitute=other_tokens, is_whole=True)):
            if before.values.dim() == 3 and _is_layer(before):
                changed = before.differs_from(after).any(-1)
                layouts = (changed.T, changed) if task.is_time_first else (changed, changed.T)
                if (aligned := next((x for x in layouts if x.shape == shape), None)) is not None:
                    yield before.name, aligned
