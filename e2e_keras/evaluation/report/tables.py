"""An evaluation as rows: for the terminal, the page and a spreadsheet."""

import csv
from dataclasses import astuple, fields
from pathlib import Path

from e2e_keras.core.escapes import format_spreadsheet_cell
from e2e_keras.evaluation.results import BER_HEADING, Evaluation, Point

Table = list[list[str]]  # the first row is the header

WEIGHTED_FOOTNOTE = "* Importance sampling: errors were made more frequent, and then reweighted."
RIGHT_ALIGNED = ("SNR dB", "Eb/N0", "Errors ", "Blocks", "Frames", "Codewords", "Max code rate")
OMITTED_FROM_RANKING = (BER_HEADING, "Frames")


def build_curve_table(points: list[Point]) -> Table:
    """One modem at each SNR."""
    rows = [["SNR dB", "Eb/N0", *points[0].format_cells()]]
    for point in points:
        levels = ["", ""] if point.snr_db is None else [f"{point.snr_db:g}", f"{point.ebno_db:.1f}"]
        rows.append([*levels, *point.format_cells().values()])
    return [row[2:] for row in rows] if points[0].snr_db is None else rows


def build_ranking_table(evaluation: Evaluation) -> Table:
    """Every modem at the verdict's SNR, best first."""
    snr_db = evaluation.verdict.snr_db
    headings = [key for key in evaluation.point.format_cells() if key not in OMITTED_FROM_RANKING]
    rows = [["Transceiver" if snr_db is None else f"At {snr_db:g} dB", *headings]]
    if snr_db is not None and (bound := dict(evaluation.bound).get(snr_db)):
        value = format(bound, evaluation.VALUE_FORMAT)
        rows.append([evaluation.BOUND_NAME, value, *[""] * (len(headings) - 1)])
    for curve, point in evaluation.ranking:
        rows.append([curve.name, *map(point.format_cells().__getitem__, headings)])
    return rows


def _format_table(table: Table) -> str:
    columns = []
    for cells in zip(*table, strict=True):
        pad = str.rjust if cells[0] in RIGHT_ALIGNED else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_summary(evaluation: Evaluation) -> str:
    """The learned modem's curve, the ranking, any remarks, and last the verdict."""
    tables = [build_curve_table(evaluation.points)]
    if evaluation.baselines:
        tables.append(build_ranking_table(evaluation))
    parts = [_format_table(table) for table in tables]
    if any(cell.endswith("*") for table in tables for row in table for cell in row[1:]):
        parts[-1] += f"\n{WEIGHTED_FOOTNOTE}"
    sentences = [*evaluation.describe_details(), *evaluation.notes, evaluation.verdict.sentence]
    return "\n\n".join([*parts, "\n".join(sentences)])


def write_csv(path: Path, evaluation: Evaluation) -> None:
    """One row for each measured point."""
    bound: dict[float | None, float] = dict(evaluation.bound)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        names = [each.name for each in fields(evaluation.points[0])]
        writer.writerow(["code", "receiver", *names, "bound"])
        for curve in evaluation.curves:
            labels = format_spreadsheet_cell(curve.code), curve.receiver
            writer.writerows([*labels, *astuple(p), bound.get(p.snr_db)] for p in curve.points)
