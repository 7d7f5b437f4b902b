"""Samples as text: I and Q columns, or one column of real or complex numbers."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from e2e_keras.core.units import to_iq
from e2e_keras.errors import UserError
from e2e_keras.iq.columns import find_axes, has_time_column, split_words
from e2e_keras.iq.raw import CHUNK_SAMPLE_COUNT, Samples
from e2e_keras.iq.table import Table, open_table, parse_number, require_number

POLAR_WORDS = ({"abs", "mag", "magnitude", "amplitude"}, {"angle", "arg", "phase"})
COMMA_DECIMAL = re.compile(r"[-−]?\d+(,\d+([eE][-+]?\d+)?)?")
MALFORMED_NUMBER = re.compile(r"[-+−(]*\d*[.,]\d(?!.*[a-z]{2})", re.IGNORECASE)


def stream_text(path: Path) -> Iterator[Samples]:
    with open_table(path, find_axes) as table:
        samples = _iterate_samples(table)
        while len(chunk := np.fromiter(islice(samples, CHUNK_SAMPLE_COUNT), np.complex128)):
            with np.errstate(over="ignore"):  # the caller reports infinite samples
                converted = chunk.astype(np.complex64)
            yield converted


def write_text(file: BinaryIO, chunks: Iterable[Samples]) -> None:
    file.write(b"I,Q\n")
    for chunk in chunks:
        np.savetxt(file, to_iq(chunk), "%.9g", ",")


def _iterate_samples(table: Table) -> Iterator[complex]:
    columns, (line, cells, _) = table.named_columns or table.filled_columns, table.head[0]
    if len(columns) == 1 and MALFORMED_NUMBER.match(title := " ".join(table.names)):
        raise UserError(f"{title[:40]!r}, above line {line}, is neither a number nor a name")
    is_row_vector = len(table.head) == 1 and any((parse_number(each) or 0).imag for each in cells)
    if is_row_vector and not table.named_columns:
        return (require_number(cell, line, real=False) for cell in cells)
    if len(columns) == 1:
        return (value for (value,) in table.iterate_values(columns, real=False))
    if not table.named_columns and (reason := _describe_ambiguity(table)) is not None:
        raise UserError(
            f"cannot tell which of the {len(columns)} columns at line {line} are I and Q{reason}; "
            "put a header above them that names one I and one Q"
        )
    return (complex(i.real, q.real) for i, q in table.iterate_values(columns))


def _describe_ambiguity(table: Table) -> str | None:
    """A clause that says why unnamed columns may not be I and then Q, or None if they are."""
    rows, columns = [row.cells for row in table.head], table.filled_columns
    if len(columns) != 2 or sum(map(bool, table.names)) == 2:
        return ""
    if rows[0] == ["0", "1"]:
        return ", since that line could be a sample or pandas' column numbers"
    if table.separator == "," and all(COMMA_DECIMAL.fullmatch(",".join(row)) for row in rows):
        return ", since each row could be one number with a decimal comma"
    words = split_words(table.preamble_lines[-1]) if table.preamble_lines else []
    if all(synonyms.intersection(words) for synonyms in POLAR_WORDS):
        return ", since the line above mentions magnitude and phase"
    if (axes := find_axes(words)) and axes[0] > axes[1]:
        return ", since the line above names Q first"
    complete_rows = (row for row in rows if len(row) > columns[1])
    values = [[parse_number(row[index]) or 0 for index in columns] for row in complete_rows]
    if has_time_column(np.real(values)):
        return ", since one of them rises steadily, as a time or an index does"
    return None
