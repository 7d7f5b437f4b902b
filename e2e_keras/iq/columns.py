"""Identify the columns of a table or an array from their names and their values."""

import re
from collections.abc import Sequence

import numpy as np

AXIS_WORDS = ({"i", "re", "real", "inphase"}, {"q", "im", "imag", "imaginary", "quadrature"})
MIN_RISE_COUNT = 8  # samples may rise fewer times in a row by chance
MIN_SILENT_ROW_COUNT = 256  # fewer rows of a ramp beside a constant may be I and Q


def split_words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower().replace("in-", "in"))


def find_axes(names: Sequence[str]) -> tuple[int, int] | None:
    """The indices of I and Q, if exactly one of `names` is each: "I", "rx_q", "Real (V)"."""
    words = [set(split_words(name)) for name in names]
    i, q = ([index for index, each in enumerate(words) if each & axis] for axis in AXIS_WORDS)
    return (i[0], q[0]) if len(i) == len(q) == 1 and i != q else None


def has_time_column(rows: np.ndarray) -> bool:
    """Whether a column of real `rows` [n, 2] rises as a time or an index does."""
    steps = np.diff(np.where(np.isfinite(rows), rows, 0).astype(float), axis=0).T
    is_informative = steps.any(1).all() or len(rows) >= MIN_SILENT_ROW_COUNT
    return bool(is_informative) and any(map(_is_time_step, steps))


def _is_time_step(steps: np.ndarray) -> bool:
    if len(steps) + 1 < MIN_RISE_COUNT:
        return len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], 0.01, 0)
    if steps.min() == 0:  # coarse timestamps repeat
        return bool(np.count_nonzero(steps) >= MIN_RISE_COUNT or np.median(steps) > 0)
    return bool(np.mean(steps < 0) < 0.01 and np.median(steps) > 0)  # a time axis may restart
