"""Read a user's codebook, in any supported layout, as complex [2**bits, uses]. No unpickling."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from e2e_keras import iq
from e2e_keras.errors import UserError
from e2e_keras.iq.arrays import CONTAINERS, find_signals, map_npy, read_variables
from e2e_keras.iq.columns import find_axes
from e2e_keras.iq.table import open_table
from e2e_keras.settings import Settings

TEXT_LAYOUT = "a table needs I and Q columns and one row per symbol, codeword after codeword"


def read_codebook(path: Path, settings: Settings) -> NDArray:
    file_format = iq.resolve_format(path)
    if file_format in ("npy", *CONTAINERS):
        return _extract_codebook(_read_variables(path, file_format), settings, file_format != "mat")
    if file_format == "csv":
        return reshape_codebook(_read_table(path), settings)
    samples = iq.read(path)
    codebook = reshape_codebook(samples, settings)
    if not iq.read_metadata(path).is_integer:
        return codebook
    has_pilots = codebook.size < samples.size  # a pilot has amplitude 1 at any full scale
    return codebook / abs(samples[0]) if has_pilots else codebook * iq.FULL_SCALE


def reshape_codebook(values: Any, settings: Settings, rows_first: bool = True) -> NDArray:
    """`values` as [2**bits, uses], in whichever layout fits the run, with any pilots removed.

    A square matrix is ambiguous. With `rows_first`, its rows are taken as the codewords.
    """
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError("its codewords differ in length") from None
    if array.dtype.kind not in "biufc":
        raise UserError("it must be an array of numbers, or an object with encode and decode")
    if not (np.abs(array) < np.finfo(np.float32).max).all():
        raise UserError("a symbol is NaN, infinite or too large for float32")
    candidates = _list_layouts(array.squeeze(), settings)
    if not candidates:
        pilot_clause = f", or of {settings.length} with the pilots in front" * bool(settings.pilots)
        actual = f"{array.size:,} symbols" if array.ndim == 1 else f"shape {list(array.shape)}"
        raise UserError(
            f"the run needs {settings.message_count:,} codewords of {settings.uses} complex "
            f"symbols{pilot_clause}; got {actual}"
        )
    layouts = [c[:, -settings.uses :] for c in candidates if _has_valid_prefix(c, settings)]
    if not layouts:
        raise UserError(
            f"its codewords have {settings.length} symbols but do not start with the run's pilots; "
            f"give {settings.uses} symbols per codeword, or a modem with its own decode"
        )
    if not rows_first and any(not np.array_equal(each, layouts[0]) for each in layouts):
        raise UserError(
            f"the codewords of a {list(array.shape)} matrix could be its rows or its columns; put "
            f"them in rows, and save messages = 0:{settings.message_count - 1} in the same file"
        )
    return layouts[0]


def _list_layouts(array: NDArray, settings: Settings) -> list[NDArray]:
    """Every way to interpret `array` as [M, uses] or [M, L], the most common first."""
    signals = [array]
    if array.dtype.kind != "c" and array.ndim > 1:  # I and Q may be along its last or first axis
        pairs = (np.moveaxis(array, axis, 0) for axis in (-1, 0))
        signals += [pair[0] + 1j * pair[1] for pair in pairs if len(pair) == 2]
    count, layouts = settings.message_count, []
    for signal in signals:
        for length in dict.fromkeys((settings.uses, settings.length)):
            if signal.shape in ((count, length), (count * length,)):
                layouts.append(signal.reshape(count, length))
            if signal.shape == (length, count):
                layouts.append(signal.T)
    return [each.astype(np.complex128) for each in layouts]


def _has_valid_prefix(codebook: NDArray, settings: Settings) -> bool:
    prefix = codebook[:, : -settings.uses]
    if not prefix.size:
        return True
    return bool(prefix[0, 0].real > 0 and np.allclose(prefix, prefix[0, 0], 1e-3, 0))


def _extract_codebook(
    variables: dict[str, NDArray], settings: Settings, rows_first: bool
) -> NDArray:
    """`export` writes `iq`, `messages` and scalars. Any other file must hold one signal."""
    messages = variables.pop("messages", None)
    arrays = {name: value for name, value in variables.items() if value.size > 1}
    arrays = {"iq": arrays["iq"]} if "iq" in arrays else find_signals(arrays)
    names = list(arrays)
    if len(names) != 1:
        raise UserError(f"it must hold one codebook; found {', '.join(names) or 'none'}")
    step = 2.0 ** -float(variables.get("fraction_bits", np.zeros(1)).flat[0])
    rows_first |= messages is not None
    codebook = reshape_codebook(arrays[names[0]] * step, settings, rows_first)
    if messages is None:
        return codebook
    if not np.array_equal(np.sort(messages, None) - messages.min(), np.arange(len(codebook))):
        raise UserError("its `messages` must list each message once")
    return codebook[np.argsort(messages, None)]


def _read_variables(path: Path, file_format: str) -> dict[str, NDArray]:
    """The numeric arrays. The members of structures count as variables."""
    is_npy, variables = file_format == "npy", {}
    stored = {"iq": map_npy(path)} if is_npy else read_variables(path, file_format)
    for qualified_name, value in stored.items():
        if value.size and value.dtype.kind in "biufc":
            name = qualified_name.rpartition(".")[2]
            variables[f"another {name}" if name in variables else name] = value
    return variables


def _read_table(path: Path) -> NDArray:
    """The samples [n], or [M, symbols] if the table has a message column, as exports do."""
    try:
        samples = iq.read(path).astype(np.complex128)
    except UserError as error:
        raise UserError(f"{error} ({TEXT_LAYOUT})") from error
    with open_table(path, find_axes) as table:
        if fixed := re.search(r"fraction_bits=(-?\d{1,2})\b", " ".join(table.preamble_lines)):
            samples *= 2.0 ** -int(fixed[1])
        names = [name.lower() for name in table.names]
        if not (table.named_columns and "message" in names):
            return samples
        columns = [names.index(name) for name in ("message", "use") if name in names]
        indices = np.real(list(table.iterate_values(columns)))
    sizes = [len(np.unique(column)) for column in indices.T]
    if len(sizes) == 1:  # without a use column, a codeword's symbols are in the order given
        counts = np.unique(indices, return_counts=True)[1]
        is_complete = counts.min() == counts.max()
    else:
        is_complete = len(np.unique(indices, axis=0)) == len(indices) == np.prod(sizes)
    if not is_complete:
        raise UserError("it must have exactly one numbered row for each message and use")
    return samples[np.lexsort(indices.T[::-1])].reshape(sizes[0], -1)
