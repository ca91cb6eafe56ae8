"""Where tensor parallelism passes plain local slices between modules. Nothing on such a tensor says that it is one."""

from collections.abc import Sequence

from torch import Tensor, nn

from monitorkit.plan.layers import Layer

TENSOR_PARALLEL = "tensor_parallel"


def _style(module: nn.Module) -> str | None:
    """`column` if the module's output features are split, `row` if its input is, `replicated` if neither."""
    weight = getattr(module, "weight", None)
    names = getattr(getattr(weight, "device_mesh", None), "mesh_dim_names", None) or ()
    if TENSOR_PARALLEL not in names:
        return None
    dim = getattr(weight.placements[names.index(TENSOR_PARALLEL)], "dim", None)  # type: ignore[union-attr]
    if dim is None:
        return "replicated"
    return "column" if dim == isinstance(module, nn.Embedding) else "row"


class Regions:
    """The tensor-parallel regions of a model, by its weights' placements. In doubt, a tensor counts as a slice."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._styles = {layer.owner: _style(layer.owner) for layer in layers}
        # SequenceParallel replicates a norm's weights, and splits the residual stream along time.
        self._is_sequence_parallel = "replicated" in self._styles.values()
        self._inside: set[nn.Module] = set()
        for layer in layers:
            children = list(layer.owner.children())
            styles = [self._styles.get(child) for child in children]
            if "column" in styles and "row" in styles[styles.index("column") :]:
                first, last = styles.index("column"), len(styles) - styles[::-1].index("row")
                for i, child in enumerate(children):
                    # A module without weights can be defined anywhere, whenever it is called.
                    if not styles[i] and (first < i < last or next(child.parameters(), None) is None):
                        self._inside.update(child.modules())

    def is_slice(self, layer: Layer, tensor: Tensor, is_input: bool) -> bool:
        module = layer.owner
        if self._styles.get(module) == "column" and not is_input:
            width = getattr(module, "out_features", None) or getattr(module, "embedding_dim", None)
            return tensor.size(-1) != width
        if self._styles.get(module) == "row" and is_input:
            return isinstance(module, nn.Linear) and tensor.size(-1) != module.in_features
        return self._is_sequence_parallel or module in self._inside
