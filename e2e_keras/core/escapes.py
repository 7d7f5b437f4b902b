"""Escape a user's text, so that spreadsheets and Matplotlib show it literally."""

import textwrap


def format_spreadsheet_cell(text: str) -> str:
    """Quote a cell that a spreadsheet would otherwise treat as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


def format_plot_label(text: str, width: int = 60) -> str:
    """Escape `$` and a leading `_`, which Matplotlib treats as mathtext and a hidden label."""
    return " " * text.startswith("_") + textwrap.fill(text, width).replace("$", r"\$")
