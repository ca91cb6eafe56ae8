"""The definition of every summary field: a float64 reduction of each row of a matrix, on any device."""

from collections.abc import Collection

from torch import Tensor

from monitorkit.stats.formats import FORMATS
from monitorkit.stats.summary import MOMENTS, Summary, neutral, power_of


def summarize_rows(rows: Tensor, fields: Collection[str], keep: Tensor | None = None) -> Summary:
    """One summary row per matrix row, leaving out the elements where `keep` is false."""

    def only_kept(values: Tensor, other: float = 0.0) -> Tensor:
        return values if keep is None else values.where(keep, other)

    # Left-out elements are zero from here on, which is neutral for most fields.
    x = only_kept(rows).double()
    count = x.new_full(x.shape[:1], x.shape[1]) if keep is None else keep.expand_as(x).sum(1).double()
    out = {"count": count}
    if "mean" in fields:
        out["mean"] = x.sum(1) / count.clamp(min=1)
    if "m2" in fields:
        deviation = only_kept(x - out["mean"].unsqueeze(1))
        out |= {field: deviation.pow(int(field[1])).sum(1) for field in MOMENTS if field in fields}
        del deviation
    for field in fields:
        if field in out:
            continue
        if field == "min":
            out[field] = only_kept(x, neutral(field)).amin(1)
        elif field == "max":
            out[field] = only_kept(x, neutral(field)).amax(1)
        elif field in ("finite_min", "finite_max"):
            finite = only_kept(x.where(x.isfinite(), neutral(field)), neutral(field))
            out[field] = finite.amin(1) if field == "finite_min" else finite.amax(1)
        elif field == "absmax":
            out[field] = x.abs().amax(1)
        elif (p := power_of(field)) is not None:
            out[field] = x.abs().pow_(p).sum(1) if field.startswith("pow") else _scaled_norm(x.abs(), p)
        elif field == "zeros":
            out[field] = count - (x != 0).sum(1)
        else:
            out[field] = _counted(field, x).sum(1).double()
    return out


def _counted(field: str, x: Tensor) -> Tensor:
    if field in ("nans", "infs"):
        return x.isnan() if field == "nans" else x.isinf()
    side, _, name = field.partition("_")
    if side == "underflow":
        return (x != 0) & (x.abs() <= FORMATS[name].flushed)
    return x.isfinite() & (x.abs() >= FORMATS[name].overflowed)


def _scaled_norm(magnitudes: Tensor, p: float) -> Tensor:
    largest = magnitudes.amax(1)
    unit = largest.where((largest > 0) & largest.isfinite(), 1.0)
    return unit * magnitudes.div_(unit.unsqueeze(1)).pow_(p).sum(1) ** (1 / p)
