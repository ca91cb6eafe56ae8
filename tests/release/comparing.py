"""Whether today's results hold all that the release's did. Each function yields the differences, in words."""

import re

import torch

RTOL, ATOL = 1e-4, 1e-5

# Times and memory differ on every run, and so may the order of channels that tie, as shares of zeros do.
_ONLY_PRESENT = re.compile(r".*_secs|monitor_share|peak_memory|zero_frac_top\d_channel")
# Relative and absolute tolerances by stat. Any other stat gets RTOL alone.
_TOLERANCES = {
    # Rounding may move the deciding element into the sketch's next bucket.
    r"p(?!0$|100$)[\d.]+": (0.02, ATOL),
    # Rounding may move one element over a threshold, of the 180 that the smallest group has in a step.
    r"zero_frac|(under|over)flow_.*": (0, 0.006),
    # Differences of nearly equal numbers.
    r".*_zscore": (1e-3, 1e-3),
    r"mean(_ema)?|min|max|p0|p100": (RTOL, ATOL),
}


def differences(released, today, where="", rtol=RTOL, atol=0.0):
    """Compares nested containers. Today's dicts may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key in today:
                yield from differences(value, today[key], f"{where}/{key}", rtol, atol)
            else:
                yield f"{where}/{key} is missing"
    elif isinstance(released, list | tuple) and isinstance(today, list | tuple) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from differences(*pair, f"{where}[{index}]", rtol, atol)
    elif isinstance(released, torch.Tensor) and isinstance(today, torch.Tensor):
        if (released.dtype, released.shape) != (today.dtype, today.shape):
            yield f"{where} was {released.dtype} {list(released.shape)}, and is {today.dtype} {list(today.shape)}"
        elif not _tensors_agree(released, today, where):
            yield f"{where} was {released}, and is {today}"
    elif not _agree(released, today, rtol, atol):
        yield f"{where} was {released!r}, and is {today!r}"


def _agree(released, today, rtol, atol):
    if isinstance(released, float) and isinstance(today, int | float):
        # The text covers NaN and the infinities.
        return repr(released) == repr(today) or abs(released - today) < atol + rtol * abs(released) or released == today
    return released == today and isinstance(released, bool) == isinstance(today, bool)


def _tensors_agree(released, today, where):
    if where.endswith("/sketch"):
        # A few elements may have changed to the next bucket.
        return released.sum() == today.sum() and (released - today).cumsum(-1).abs().sum() <= 10
    if where.endswith("/checksum"):
        # A sum of the weights' bits, to each of which rounding adds a little. Resuming tests a frozen one exactly.
        return (released - today).abs().max() < 2**22
    if not released.is_floating_point():
        return torch.equal(released, today)
    largest = released.nan_to_num(0, 0, 0).abs().max().item() if released.numel() else 0
    # A channel's share of zeros moves by 1/36 if rounding changes one sign in a validation pass.
    atol = 0.03 if where.endswith("/zero_frac") else ATOL * largest
    return torch.allclose(today, released, rtol=RTOL, atol=atol, equal_nan=True)


def logged_differences(released, today):
    """Compares two results of `reading.values`. Today's may have more keys and steps."""
    for key, steps in released.items():
        stat = key.split("/")[1]
        if missing := [step for step in steps if step not in today.get(key, {})]:
            yield f"{key} is missing at steps {', '.join(missing)}"
        elif stat.endswith("histogram"):
            for step, histograms in steps.items():
                if len(histograms) != len(today[key][step]) or not all(map(_alike, histograms, today[key][step])):
                    yield f"{key}/{step} was {histograms}, and is {today[key][step]}"
        elif not _ONLY_PRESENT.fullmatch(stat):
            tolerance = next((x for pattern, x in _TOLERANCES.items() if re.fullmatch(pattern, stat)), (RTOL, 0.0))
            yield from differences(steps, today[key], key, *tolerance)


def _alike(released, today):
    """A histogram's edges follow its percentiles, and when they move, all its bins do."""
    counts = [torch.tensor(histogram["counts"]) for histogram in (released, today)]
    if counts[0].shape != counts[1].shape or counts[0].sum() != counts[1].sum():
        return False
    span = released["high"] - released["low"]
    moved = max(abs(released[edge] - today[edge]) for edge in ("low", "high"))
    # Over the elements, the sum of the bins by which each has moved.
    shift = (counts[0] - counts[1]).cumsum(0).abs().sum()
    return moved <= 0.02 * span and shift <= 3 + counts[0].sum() * (moved > RTOL * span)
