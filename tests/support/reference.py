"""Every stat written out plainly in NumPy float64, sharing no code with the package."""

import re
from fractions import Fraction

import numpy as np
import pytest
import torch


def elements(*tensors):
    dense = [t.detach().to_dense() if t.layout != torch.strided else t.detach() for t in tensors]
    real = [t.to(torch.complex128).abs() if t.is_complex() else t.double() for t in dense]
    return np.concatenate([t.reshape(-1).numpy() for t in real])


def _norm(x, p):
    largest = np.abs(x).max()
    if not np.isfinite(largest) or largest == 0:
        return largest
    return largest * ((np.abs(x) / largest) ** p).sum() ** (1 / p)


def _lost_in(dtype, how):
    """The share of elements that a real cast loses. e4m3 has no infinity, and some versions of torch saturate it."""

    def share(x):
        x = torch.from_numpy(x)
        cast = x.to(dtype).double()
        halved = (x / 2).to(dtype).double()
        too_large = x.isfinite() & (~cast.isfinite() | (2 * halved.abs() > torch.finfo(dtype).max))
        return (((x != 0) & (cast == 0)) if how == "underflow" else too_large).sum().item() / len(x)

    return share


NARROW = {"fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LOSSES = {f"{how}_{name}": _lost_in(dtype, how) for name, dtype in NARROW.items() for how in ("underflow", "overflow")}
FORMULAS = {
    **LOSSES,
    "sumsq": lambda x: (x**2).sum(),
    "rms": lambda x: np.sqrt((x**2).mean()),
    "absmean": lambda x: np.abs(x).mean(),
    "absmax": lambda x: np.abs(x).max(),
    "linf": lambda x: np.abs(x).max(),
    "mean": np.mean,
    "std": lambda x: x.std(ddof=1) if len(x) > 1 else None,
    "kurtosis": lambda x: None if x.var() == 0 else ((x - x.mean()) ** 4).mean() / x.var() ** 2,
    "min": np.min,
    "max": np.max,
    "count": len,
    "zero_frac": lambda x: (x == 0).mean(),
    "nan_count": lambda x: np.isnan(x).sum(),
    "inf_count": lambda x: np.isinf(x).sum(),
    "nonfinite_count": lambda x: (~np.isfinite(x)).sum(),
}
EXACT = {"absmax", "linf", "min", "max", "count", "zero_frac", "nan_count", "inf_count", "nonfinite_count"}
EXACT |= {*LOSSES, "p0", "p100"}


def value(stat, *tensors):
    """The stat of the tensors' concatenation, or None where it has no value."""
    x = elements(*tensors)
    if not len(x):
        return None
    if percentile := re.fullmatch(r"p([\d.]+)", stat):
        finite = np.sort(x[np.isfinite(x)])
        return float(finite[int(Fraction(percentile[1]) * (len(finite) - 1) / 100)]) if len(finite) else None
    with np.errstate(all="ignore"):
        norm = re.fullmatch(r"l([\d.]+)", stat)
        result = _norm(x, float(norm[1])) if norm else FORMULAS[stat](x)
    return None if result is None else float(result)


def expect(stat, *tensors):
    """`value`, with the accuracy that monitorkit promises for the stat."""
    result = value(stat, *tensors)
    if result is None:
        return None
    if stat == "mean" and np.isfinite(result):
        return pytest.approx(result, rel=0, abs=1e-4 * value("rms", *tensors))
    return pytest.approx(result, rel=0 if stat in EXACT else 1e-2 if stat[0] == "p" else 1e-4, abs=0, nan_ok=True)
