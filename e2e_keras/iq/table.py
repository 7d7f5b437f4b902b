"""Parse tables of numbers from text in many common layouts. Ambiguous ones raise `UserError`."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import webencodings

from e2e_keras.core.pipes import open_input
from e2e_keras.errors import UserError

type ColumnFinder = Callable[[Sequence[str]], tuple[int, ...] | None]  # names to column indices

HEAD_ROW_COUNT = 10_000  # rows used to detect the layout; more than a leading silence or ramp
COMMENT = re.compile(r"%+|sep=|#+(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #VALUE!
MISSING = re.compile(
    r"#.*|n/?a|null|none|-|\?+|err(or)?|over(flow|load)?|ov?[lf]|invalid|missing", re.IGNORECASE
)
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average|min|max|std):?", re.IGNORECASE)
UNIT = re.compile(  # a cell in the row of units, or in a rule below the header
    r"[(\[].*[)\]]|[-=_:+]*|[pnuµμ\ufffdmk]?[vaw](_?(rms|pk|pp))?|(milli|micro)?(volt|amp(ere)?)s?"
    r"|db\w{0,3}|a\.?u\.?|arb.*|fs|lsbs?|counts?|raw|%|(float|u?int)\d*|double",
    re.IGNORECASE,
)
SPACED_UNIT = re.compile(r"(?<=[^\s#%]) +[(\[](?![-+−.\d])[^()\[\]]+[)\]]")  # "I (V)" is one name
SPACED_SIGN = re.compile(" ([-+]) +")  # "1 + 2i" is one number
SPACED_DECIMALS = re.compile(r"\d,\d+ +[-−]?\d+,\d")  # "0,5 -0,25" is two
GROUPED, SMALL = re.compile(r"[-−]?[1-9]\d{0,2}[.,]\d{3}"), re.compile(r"[-−]?\d{1,3}")
TWO_NUMBERS = re.compile(r"\d\s+(?!\d{3}(?!\d))\d")  # "2 3", though "2 300" is one
TO_PYTHON_SYNTAX = str.maketrans({"−": "-", ",": ".", "i": "j", " ": None, "\xa0": None})


class Row(NamedTuple):
    line_number: int
    cells: list[str]  # without trailing empty cells; empty for a row of separators alone
    width: int  # with them


@dataclass
class Table:
    separator: str
    preamble_lines: list[str] = field(default_factory=list)  # every line above the numbers
    names: list[str] = field(default_factory=list)  # the header, or else the last title
    named_columns: tuple[int, ...] | None = (
        None  # the columns that the finder located in the header
    )
    filled_columns: tuple[int, ...] = ()  # those that are not empty, except pandas' index
    head: list[Row] = field(default_factory=list)  # the first rows of numbers
    tail: Iterable[Row] = ()

    def iterate_values(
        self, columns: Sequence[int], *, real: bool = True
    ) -> Iterator[list[complex]]:
        """The values in `columns`, row by row. A table can be iterated once."""
        cells = [(n, row[index]) for n, row, _ in self.head for index in columns if row[index:]]
        _check_decimal_marks(cells, self.separator)
        max_width = len(self.names) if self.named_columns else self.filled_columns[-1] + 1
        min_width = max(columns) + 1
        # If rows are narrower than the header, a name may contain the separator, which shifts
        # the later names. Between spaces, any empty cell shifts the later values.
        is_ragged = self.separator == " " or all(row.width < max_width for row in self.head)
        if self.named_columns and is_ragged and min_width > len(self.named_columns):
            min_width = max_width
        for line_number, row, _ in chain(self.head, self.tail):
            if not min_width <= len(row) <= max_width:
                raise UserError(f"line {line_number} has {len(row)} columns; expected {max_width}")
            yield [require_number(row[index], line_number, real=real) for index in columns]


@contextmanager
def open_table(path: Path, find_columns: ColumnFinder) -> Iterator[Table]:
    """The table in `path`. Its header is a line in which `find_columns` finds its columns."""
    with open_input(path) as source:
        file = io.BufferedReader(source)  # type: ignore[type-var]
        _, encoding = webencodings.decode(file.peek(), "utf-8")
        text = io.TextIOWrapper(file, encoding.codec_info.name, "replace")
        try:
            yield _parse_table(text, find_columns, path.suffix.lower() in (".csv", ".tsv"))
        finally:
            text.detach().detach()  # standard input must stay open


def parse_number(cell: str) -> complex | None:
    if not any(map(str.isdigit, cell)) and cell.lower().lstrip("+-") not in ("nan", "inf"):
        return None  # Python would parse a header "j" as a number
    with suppress(ValueError):
        return float(cell)
    if TWO_NUMBERS.search(cell):
        return None
    literal = cell.lower().translate(TO_PYTHON_SYNTAX).replace("+-", "-")
    with suppress(ValueError):  # only a complex number may be in brackets: (0.5) can mean −0.5
        return complex(literal) if "j" in literal else float(literal)
    return None


def require_number(cell: str, line_number: int, *, real: bool = True) -> complex:
    value = parse_number(cell)
    if value is None or (real and value.imag):
        got = repr(cell[:40]) if cell else "an empty cell"
        raise UserError(f"line {line_number}: expected a {'real ' * real}number; got {got}")
    return value


def _parse_table(lines: Iterator[str], find_columns: ColumnFinder, is_csv: bool) -> Table:
    first_lines = [line.lstrip("\ufeff") for line in islice(lines, 2 * HEAD_ROW_COUNT)]
    table = Table(_detect_separator(first_lines))
    rows = _split_rows(chain(first_lines, lines), table.separator)
    table.tail = _filter_data_rows(chain(_parse_preamble(table, rows, find_columns), rows))
    table.head = list(islice(table.tail, HEAD_ROW_COUNT))
    head = [row.cells for row in table.head]
    filled = {index for cells in head for index, cell in enumerate(cells) if cell}
    if table.named_columns:
        if COMMENT.match(table.preamble_lines[-1]):
            min_width = len(table.names) if table.separator == " " else max(table.named_columns) + 1
            if not min_width <= max(filled) + 1 <= len(table.names):
                table.named_columns, table.names = (
                    None,
                    [],
                )  # the comment is prose, such as "I then Q"
    elif _has_numbered_header(head):
        if not table.head.pop(0).cells[0]:
            filled.discard(0)
    elif table.names[:1] == [""] and len(filled) == len(table.names) == 2:
        if all(cells[0].isdecimal() for cells in head):  # an index, from pandas or R
            filled.discard(0)
    elif is_csv and not table.preamble_lines and head[0] == ["0"] and len(head) > 1:
        raise UserError(
            f"the 0 on line {table.head[0].line_number} could be a value or pandas' column "
            "number; replace it with a column name, or put one above it"
        )
    table.filled_columns = tuple(sorted(filled))
    return table


def _detect_separator(lines: list[str]) -> str:
    """The column separator that at least half of the lines with digits contain."""
    numeric = [line for line in lines if re.search(r"\d", line) and not COMMENT.match(line)]
    marks = ";\t|" if any(map(SPACED_DECIMALS.search, numeric[-HEAD_ROW_COUNT:])) else ";\t|,"
    used = (mark for mark in marks if 2 * sum(mark in line for line in numeric) >= len(numeric))
    return next(used, " ")


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The cells of each line that is not blank."""
    if separator == " ":
        lines = (SPACED_UNIT.sub(lambda unit: unit[0].replace(" ", ""), line) for line in lines)
    lines = (
        SPACED_SIGN.sub(r"\1", line).lstrip(" ") if line.strip() or separator in line[:1] else ""
        for line in lines
    )
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in filter(None, reader):
            cells = [cell.strip().rstrip(",;") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            yield Row(reader.line_num, cells, len(row))
    except csv.Error as error:
        raise UserError(f"line {reader.line_num}: {error}") from error


def _match_comment(cells: list[str]) -> re.Match[str] | None:
    """A spreadsheet writes ### for a value that does not fit its column, which is no comment."""
    is_overflow = len(cells) > 1 and cells[0].startswith("###") and all(map(_is_value, cells))
    return None if is_overflow else COMMENT.match(cells[0])


def _filter_data_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Drop comments and trailing empty rows. Dropping any other row would shift later values."""
    empty_line_number = None
    for row in rows:
        if not row.cells:
            empty_line_number = empty_line_number or row.line_number
        elif not _match_comment(row.cells):
            if empty_line_number:
                raise UserError(
                    f"line {empty_line_number} has only empty cells, as a missing value has; "
                    "fill it in or delete it"
                )
            if SUMMARY.fullmatch(label := row.cells[0]):
                raise UserError(f"line {row.line_number} is a summary row ({label}); delete it")
            yield row


def _parse_preamble(table: Table, rows: Iterator[Row], find_columns: ColumnFinder) -> list[Row]:
    """Store the titles, the header and any units in `table`, and return the next rows."""
    empty_rows: list[Row] = []
    for row in rows:
        if not (cells := row.cells):
            if (
                table.named_columns or not table.preamble_lines
            ):  # otherwise it is a gap below a title
                empty_rows.append(row)
            continue
        comment, names = _match_comment(cells), cells
        if comment:
            first = cells[0][comment.end() :].strip()
            names = [first, *cells[1:]] if first or table.separator != " " else cells[1:]
        if named := find_columns(names):
            table.named_columns, table.names = named, names
        elif comment:
            pass
        elif table.named_columns:
            values = [cells[index] for index in table.named_columns if index < len(cells)]
            are_units = values and all(map(UNIT.fullmatch, values)) and not _is_value(values[0])
            if len(table.named_columns) == 1 or not are_units:
                return [*empty_rows, row]
        elif all(map(_is_value, islice(filter(None, cells), 2))):
            return [*empty_rows, row]
        else:
            table.names = cells
        table.preamble_lines.append(table.separator.join(cells))
        empty_rows = []
    hint = "; if it also has a column of text, the numbers need a header" * (len(table.names) > 1)
    raise UserError(f"it holds no rows of numbers{'' if table.named_columns else hint}")


def _is_value(cell: str) -> bool:
    return parse_number(cell) is not None or bool(MISSING.fullmatch(cell))


def _has_numbered_header(rows: list[list[str]]) -> bool:
    """pandas numbers unnamed columns, and leaves the cell above its index empty."""
    first, *others = rows
    if others and first[:2] == ["", "0"] and first[1:] == [*map(str, range(len(first) - 1))]:
        return all(cells[0].isdecimal() for cells in others)
    return first == ["0"] and bool(others) and all("j" in cells[0] for cells in others)


def _check_decimal_marks(cells: list[tuple[int, str]], separator: str) -> None:
    """Reject a point or comma that could mark decimals or thousands. `cells`: (line, text)."""
    commas = [each for each in cells if "," in each[1]]
    grouped = [each for each in cells if GROUPED.fullmatch(each[1])]
    small_count = sum(bool(SMALL.fullmatch(cell)) for _, cell in cells)
    if commas and any("." in cell for _, cell in cells):
        ambiguous = commas
    elif separator == "," and not commas:  # where points group digits, commas do not separate
        ambiguous = []
    else:
        ambiguous = grouped if small_count and small_count + len(grouped) == len(cells) else []
    for line_number, cell in ambiguous[:1]:
        raise UserError(
            f"line {line_number}: the mark in {cell[:40]!r} could stand for decimals or for "
            "thousands; save the numbers with one decimal mark and no grouping"
        )
