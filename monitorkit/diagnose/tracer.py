"""Following each non-finite element, op by op, from its birth to the loss and the gradients.

Every such element carries the number of its origin, in a shadow of its tensor's storage, so views and in-place ops
need no care. When an op gets some, it is run again with those of chosen origins made finite: what then stays
non-finite is due to the others, or to the op itself. That needs no knowledge of what any op does.
"""

import math
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from monitorkit import compat
from monitorkit.diagnose import batches
from monitorkit.diagnose.kernels import Kernel, Kernels
from monitorkit.diagnose.objects import Unrepeatable
from monitorkit.diagnose.origins import UNNAMED, Call, Origin, Spread, name_of, operands_at
from monitorkit.diagnose.sandbox import Generators, WriteGuard, storage_of, tensors_among
from monitorkit.diagnose.sites import Site, Sites
from monitorkit.loop import OPERANDS
from monitorkit.plan.layers import clean_name
from monitorkit.sources.picking import entries_in

# Within the domain of every common function, and singular for none.
_HARMLESS = 0.5
_LABEL = torch.int16
_MOST_RIVALS = 4  # origins in one op's inputs that are told apart
_FILLS = re.compile(r".*fill|(new_)?full(_like)?|where|scalar_tensor|lift_fresh|constant_pad_nd|scatter|index_put")
_SOFTMAXES = re.compile(r".*softmax|.*attention.*")


class Tracer(WriteGuard):
    """A dispatch mode that sees one forward and backward pass.

    Attributes:
        origins: In the order of their births. An element's label is its origin's index plus one.
        reductions: The last ops that reduced something from the batch to a number, each with its terms.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.origins: list[Origin] = []
        self.reductions: list[tuple[float, Tensor]] = []
        self._labels: WeakKeyDictionary[Any, dict[torch.dtype, Tensor]] = WeakKeyDictionary()
        self._holders: WeakKeyDictionary[Any, list[tuple[str, str, Tensor]]] = WeakKeyDictionary()
        self._from_batch: WeakSet[Any] = WeakSet()
        self._without_targets: WeakSet[Any] = WeakSet()  # what comes from a loss that ignored them all
        self._running: Call | None = None
        self._bad_numbers: dict[str, str] = {}  # the batch's plain numbers that are not finite, by how they print
        self._calls: dict[int, Call] = {}  # by the sequence number of their autograd nodes

    def introduce(self, model: nn.Module, batch: Any) -> None:
        """Learns the names of the tensors that the pass starts from."""
        self._sites = Sites(model)
        self._kernels = Kernels(self._sites, self._describe)
        held: list[tuple[str, str, Tensor]] = []
        held += [("weight", clean_name(name), x) for name, x in model.named_parameters()]
        held += [("buffer", clean_name(name), x) for name, x in model.named_buffers()]
        for path, entry in entries_in(batch):
            if isinstance(entry, Tensor) and path[:1] == (OPERANDS,):
                self._from_batch.update(filter(None, [storage_of(entry)]))
            elif isinstance(entry, Tensor):
                held.append(("batch", batches.name_of(path), entry))
            elif isinstance(entry, float) and not math.isfinite(entry):
                self._bad_numbers.setdefault(repr(entry), batches.name_of(path))
        for kind, name, tensor in held:
            if (storage := storage_of(tensor)) is not None:
                self._holders.setdefault(storage, []).append((kind, name, tensor))
                self._from_batch.update([storage] * (kind == "batch"))

    def causes(self, tensors: Iterable[Tensor]) -> list[Origin]:
        """The origins of the tensors' non-finite elements, the earliest first."""
        found: set[int] = set()
        for tensor in tensors:
            values = _stored(self.current(tensor.detach()))
            found.update(self._labels_in(values) if _is_traced(values) else ())
        return [self.origins[label - 1] for label in sorted(found)]

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        name = name_of(op)
        if name == "detach":
            return op(*args, **kwargs)
        if "empty" in name:
            result = op(*args, **kwargs)
            self._note_kernel(name, tensors_among(result))
            return result
        # An op that works in place destroys the evidence.
        before = compat.tree_map_only(Tensor, lambda x: self._copy(x) if _among(x, written) else x, (args, kwargs))
        generators = Generators.now(self._device) if compat.has_tag(op, torch.Tag.nondeterministic_seeded) else None
        result = op(*args, **kwargs)
        given, outputs = tensors_among(before), written or tensors_among(result)
        is_from_batch = any(storage_of(x) in self._from_batch for x in given)
        self._from_batch.update(storage_of(x) for x in outputs if is_from_batch and storage_of(x) is not None)
        inputs = [x for x in given if _is_traced(x)]
        call, is_backward = self._call(name, before[0], [] if compat.is_view(op) else inputs, is_from_batch)
        self._running = call
        self._note_targets(op, before, call, outputs)
        kernel = self._note_kernel(name, outputs)
        if kernel and name == "lift_fresh" and (kernel.inherited or kernel.call.op != UNNAMED):
            return result  # NumPy has computed it
        if is_from_batch and not is_backward:
            self._note_reduction(op, before, outputs)
        if compat.is_view(op) and name != "lift_fresh" and all(_shares_labels(x, _stored(given[0])) for x in outputs):
            return result
        for index, output in enumerate(outputs):
            if output.is_sparse:
                self._pass_on_sparse(given, _stored(output))
            if not _is_traced(output):
                continue
            if not (bad := ~output.isfinite()).any():
                if written and storage_of(output) in self._labels:
                    self._shadow(output).zero_()
                continue
            case = _Case(op, before, [] if name == "lift_fresh" else inputs, generators, index)
            labels = self._inherited(case, output, bad)
            if (born := bad & (labels == 0)).any():
                labels[born] = self._born(case, call, is_backward, output, born)
            distinct = _distinct(output)
            self._shadow(output)[distinct].copy_(labels[distinct])
        return result

    def _note_kernel(self, name: str, outputs: list[Tensor]) -> Kernel | None:
        kernel = self._kernels.note(name, outputs)
        if kernel is not None and kernel.call.is_from_batch:
            self._from_batch.update(storage for storage in map(storage_of, outputs) if storage is not None)
        return kernel

    def _describe(self, given: list[Tensor]) -> tuple[list[Tensor], int, bool]:
        given = [self.current(x.detach()) for x in given if type(x) is not nn.UninitializedParameter]
        self.fetch(given)
        inputs = list(filter(_is_traced, given))
        labels = [label for x in inputs for label in self._labels_in(x, may_be_garbage=True)]
        faults = [label for label in labels if not self.origins[label - 1].is_mask]
        return inputs, min(faults, default=0), any(storage_of(x) in self._from_batch for x in given)

    def _note_targets(self, op: Any, before: Any, call: Call, outputs: list[Tensor]) -> None:
        if name_of(op) in ("nll_loss", "nll_loss2d"):
            given = compat.arguments_of(op, *before)
            lacks_targets = bool((given["target"] == given["ignore_index"]).all())
        else:
            lacks_targets = any(storage_of(x) in self._without_targets for x in tensors_among(before))
        if lacks_targets and compat.running_node() is None:
            call.has_no_targets = call.op.startswith(("nll_loss", "div", "mean"))
            self._without_targets.update(storage for storage in map(storage_of, outputs) if storage is not None)

    def _pass_on_sparse(self, given: list[Tensor], values: Tensor) -> None:
        """Such ops only gather and add, so the earliest origin will do."""
        inputs = filter(_is_traced, map(_stored, given))
        if _is_traced(values) and (labels := [label for x in inputs for label in self._labels_in(x)]):
            self._shadow(values).masked_fill_(~values.isfinite(), min(labels))

    def _copy(self, tensor: Tensor) -> Tensor:
        clone = tensor.clone()
        if _is_traced(tensor) and self._labels_in(tensor, may_be_garbage=True):
            self._shadow(clone).copy_(self._shadow(tensor))
        self._from_batch.update([storage_of(clone)] * (storage_of(tensor) in self._from_batch))
        return clone

    def _call(self, name: str, args: Any, inputs: list[Tensor], is_from_batch: bool) -> tuple[Call, bool]:
        """The op that is running or, in backward, the forward op that it belongs to; and whether it is backward."""
        site, node = self._sites.above(sys._getframe()), compat.running_node()
        if node is None or (site.file and torch.is_grad_enabled()):  # a checkpoint recomputes within backward
            call = Call.of(name, site, args, inputs, is_from_batch)
            self._calls.setdefault(compat.newest_node(), call)
            return call, False
        if site.file:  # the backward of the user's own Function, or a hook
            return Call.of(name, site, args, inputs, is_from_batch), True
        node_name, number = node
        if node_name.endswith("CopySlices") or number not in self._calls:
            # An in-place op on a view gets that node after it has run. Any other may first copy its input.
            numbers = sorted(self._calls)
            nearest = bisect_left(numbers, number) - node_name.endswith("CopySlices")
            number = numbers[nearest] if 0 <= nearest < len(numbers) and "Accumulate" not in node_name else -1
        call = self._calls.get(number) or Call(name, Site(), [], [], is_from_batch)
        if call.op == "clone" and "Backward" in node_name:
            call = replace(call, op=re.sub(r"(?<!^)(?=[A-Z])", "_", node_name.partition("Backward")[0]).lower())
        return call, True

    def _note_reduction(self, op: Any, before: Any, outputs: list[Tensor]) -> None:
        if not outputs or outputs[0].dim() or not hasattr(op, "overloadpacket") or not outputs[0].is_floating_point():
            return
        arguments = compat.arguments_of(op, *before)
        if any(argument.name == "reduction" for argument in op._schema.arguments):
            terms = tensors_among(op(**arguments | {"reduction": 0}))[0]
        elif name_of(op) in ("mean", "sum"):
            terms = arguments["self"]
        else:
            return
        self.reductions = [*self.reductions[-7:], (abs(float(outputs[0])), terms.detach().abs())]

    def _shadow(self, tensor: Tensor) -> Tensor:
        """The labels of the tensor's elements, laid out as they are."""
        storage = storage_of(tensor)
        reach = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        size = max(reach + 1, storage.nbytes() // tensor.element_size())
        shadows = self._labels.setdefault(storage, {})
        if len(shadows.get(tensor.dtype, ())) < size:
            shadows[tensor.dtype] = torch.zeros(size, dtype=_LABEL, device=tensor.device)
        return shadows[tensor.dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _labels_in(self, tensor: Tensor, may_be_garbage: bool = False) -> list[int]:
        """Those of its non-finite elements. Any that have none came from outside, and get an origin now."""
        if not (bad := ~tensor.isfinite()).any():
            return []
        labels = self._shadow(tensor)
        holders = self._holders.get(storage_of(tensor), [])
        kernel = None if holders else self._kernels.writer_of(tensor)
        # What an earlier kernel wrote is no garbage to the next.
        may_be_garbage = may_be_garbage and not (holders or (kernel and self._kernels.is_over(kernel)))
        if (strangers := bad & (labels == 0)).any() and not may_be_garbage:
            for kind, name, whole in holders:
                self._came_in(whole.detach(), ~whole.detach().isfinite(), (kind, name))
            if kernel is not None:
                labels.masked_fill_(strangers, kernel.inherited or self._born_in(kernel, tensor, strangers))
            elif not holders:
                self._came_in(tensor, strangers, None)
        return [label for label in labels[bad].unique().tolist() if label]

    def _came_in(self, tensor: Tensor, bad: Tensor, holder: tuple[str, str] | None) -> None:
        if (bad := bad & (self._shadow(tensor) == 0)).any():
            value = _worst(tensor[bad])
            is_mask = math.isinf(value) and (holder is None or holder[0] == "buffer")
            origin = Origin(Spread.of(bad), value, tensor.dtype, holder=holder, is_mask=is_mask)
            origin.met_by = None if holder else self._running
            self._shadow(tensor).masked_fill_(bad, self._add(origin))

    def _born_in(self, kernel: Kernel, tensor: Tensor, bad: Tensor) -> int:
        return self._add(Origin(Spread.of(bad), _worst(tensor[bad]), tensor.dtype, kernel.call, kernel.is_backward))

    def _add(self, origin: Origin) -> int:
        if len(self.origins) == torch.iinfo(_LABEL).max:
            raise Unrepeatable(f"it makes non-finite values in over {len(self.origins):,} ops, too many to follow")
        self.origins.append(origin)
        return len(self.origins)

    def _inherited(self, case: "_Case", output: Tensor, bad: Tensor) -> Tensor:
        """For each element of an output, the label that it has from the inputs, or 0."""
        labels = torch.zeros_like(output, dtype=_LABEL)
        rivals = sorted({label for tensor in case.inputs for label in self._labels_in(tensor)})
        if not rivals:
            return labels
        alone = self._only(case, 0)
        is_own = ~alone.isfinite() & (alone.isnan() == output.isnan())
        # A fault comes before a mask, and an earlier fault before a later one.
        rivals.sort(key=lambda label: self.origins[label - 1].is_mask)
        for label in rivals[:_MOST_RIVALS] if len(rivals) > 1 else ():
            kept = self._only(case, label)
            labels[bad & ~is_own & (labels == 0) & ~kept.isfinite() & (kept.isnan() == output.isnan())] = label
        labels[bad & ~is_own & (labels == 0)] = rivals[0]
        for label in labels.unique().tolist():
            if label and (turned := self._turned_fault(case, self.origins[label - 1], output, labels == label)).any():
                labels[turned] = 0
                case.mask = self.origins[label - 1]
        return labels

    def _turned_fault(self, case: "_Case", origin: Origin, output: Tensor, elements: Tensor) -> Tensor:
        """The elements in which an op has made a fault of infinities that were no fault so far."""
        # A mask may also be the log of one, or the dtype's least value added twice.
        could_mask = origin.is_mask or origin.call is None or origin.call.op in ("log", "add")
        has_nans = any(tensor.isnan().any() for tensor in case.inputs)
        if _SOFTMAXES.fullmatch(name_of(case.op)) and origin.value == -math.inf and could_mask and not has_nans:
            return elements & output.isnan()
        if not origin.is_mask:
            return torch.zeros_like(elements)
        is_reduced = output.numel() < max(tensor.numel() for tensor in case.inputs)
        return elements if is_reduced and name_of(case.op) != "index" else elements & output.isnan()

    def _only(self, case: "_Case", label: int) -> Tensor:
        """The op's output if the non-finite elements of one origin were the only ones in its inputs."""

        def cleaned(tensor: Tensor) -> Tensor:
            if not _among(tensor, case.inputs) or not (bad := ~tensor.isfinite()).any():
                return _laid_out_alike(tensor) if _among(tensor, written) else tensor
            distinct, clone = _distinct(tensor), _laid_out_alike(tensor)
            clone[distinct].masked_fill_((bad & (self._shadow(tensor) != label) if label else bad)[distinct], _HARMLESS)
            return clone

        written = tensors_among(compat.written_by(case.op, *case.before), compat.statistics_in(case.op, *case.before))
        args, kwargs = compat.tree_map_only(Tensor, cleaned, case.before)
        if case.generators is not None:
            case.generators.restore()  # the op then leaves them where it did the first time
        result = case.op(*args, **kwargs)
        return (tensors_among(compat.written_by(case.op, args, kwargs)) or tensors_among(result))[case.index]

    def _born(self, case: "_Case", call: Call, is_backward: bool, output: Tensor, born: Tensor) -> int:
        origin = Origin(Spread.of(born), _worst(output[born]), output.dtype, call, is_backward, mask=case.mask)
        numbers = [x for x in compat.tree_leaves(case.before) if isinstance(x, float) and not math.isfinite(x)]
        numbers += [origin.value] * (call.op == "lift_fresh")
        if name := next((self._bad_numbers[repr(x)] for x in numbers if repr(x) in self._bad_numbers), None):
            origin = Origin(Spread((), []), numbers[0], output.dtype, holder=("batch", name))
        origin.is_mask = bool(numbers and not origin.holder and math.isinf(origin.value) and _FILLS.fullmatch(call.op))
        origin.at = numbers or operands_at(call, born)
        call.birth = call.birth or (None if is_backward else origin)
        return self._add(origin)


class _Case:
    """An op whose output at `index` is not finite, with what it takes to run it again."""

    def __init__(self, op: Any, before: Any, inputs: list[Tensor], generators: Generators | None, index: int) -> None:
        self.op, self.before, self.inputs, self.generators, self.index = op, before, inputs, generators, index
        self.mask: Origin | None = None


def _is_traced(tensor: Tensor) -> bool:
    is_float = (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex()
    return is_float and storage_of(tensor) is not None and tensor.numel() > 0 and not tensor.is_meta


def _distinct(tensor: Tensor) -> tuple[slice, ...]:
    """The index that leaves out what an expanded axis repeats."""
    return tuple(slice(None) if stride else slice(1) for stride in tensor.stride())


def _laid_out_alike(tensor: Tensor) -> Tensor:
    """A copy with the same strides, on which some kernels insist, as efficient attention does for its mask."""
    if storage_of(tensor) is None:
        return tensor.clone()
    clone = tensor.new_empty_strided(tensor.shape, tensor.stride())
    clone[_distinct(tensor)].copy_(tensor[_distinct(tensor)])
    return clone


def _stored(tensor: Tensor) -> Tensor:
    return compat.uncoalesced_values(tensor) if tensor.is_sparse else tensor


def _shares_labels(view: Tensor, base: Tensor) -> bool:
    return storage_of(view) is storage_of(base) and view.dtype == base.dtype


def _among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in tensors)


def _worst(values: Tensor) -> float:
    return math.nan if values.isnan().any() else float(values[0].abs() if values.is_complex() else values[0])
