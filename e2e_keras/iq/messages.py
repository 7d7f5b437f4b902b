"""Files of messages: integers in one column or one row of text, or in an array."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.pipes import split_variable
from e2e_keras.errors import UserError
from e2e_keras.iq import FORMAT_BY_EXTENSION, add_path_to_errors, arrays
from e2e_keras.iq.table import open_table

HEADERS = ("message", "messages")
MAX_MESSAGE = 10**9


def read_messages(path: Path) -> NDArray:
    """Integers [count] or, from an array, [batch, frame]."""
    file_format = FORMAT_BY_EXTENSION.get(split_variable(path)[0].suffix[1:].lower())
    with add_path_to_errors(path):
        if file_format in arrays.CONTAINERS:
            messages = _require_integers(_read_container(path, file_format))
        elif file_format == "npy":
            messages = np.array(arrays.map_npy(path))
        else:
            messages = _require_integers(_read_text(path))
    if not messages.size:
        raise UserError(f"{path} holds no messages")
    return messages


def _read_container(path: Path, file_format: str) -> NDArray:
    variables = arrays.read_variables(path, file_format)
    names = [name for name in variables if name.lower() in HEADERS] or list(variables)
    if len(names) != 1 or variables[names[0]].dtype.kind not in "iuf":
        found = ", ".join(names) or "none"
        raise UserError(f"name one array of integers, as FILE:VARIABLE; found {found}")
    return np.atleast_1d(variables[names[0]].squeeze())


def _find_message_column(names: Sequence[str]) -> tuple[int] | None:
    indices = [index for index, name in enumerate(names) if name.lower() in HEADERS]
    return (indices[0],) if len(indices) == 1 else None


def _read_text(path: Path) -> NDArray:
    with open_table(path, _find_message_column) as table:
        if (
            table.names and not table.named_columns
        ):  # it could be a title, or a malformed first message
            raise UserError(
                f"{' '.join(table.names)[:40]!r} is not an integer; "
                "put the header 'message' directly above the messages"
            )
        filled = table.filled_columns
        if len(table.head) == 1 and len(table.names) <= 1:  # one row
            table.named_columns = None
        elif len(table.named_columns or filled) > 1:
            raise UserError(
                f"line {table.head[0].line_number}: messages go in one column or one row, "
                "or in a column with the header 'message'"
            )
        columns = table.named_columns or range(filled[0], filled[-1] + 1)
        return np.real(list(table.iterate_values(columns))).ravel()


def _require_integers(values: NDArray) -> NDArray:
    for invalid in values[~((values == values.round()) & (abs(values) < MAX_MESSAGE))][:1]:
        raise UserError(f"{invalid:g} is not an integer that could be a message")
    return values.astype(int)
