"""A measurement beside its baseline, and their Markdown table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    workload: str
    baseline_name: str
    value: float
    baseline_value: float
    unit: str
    target_ratio: float | None
    higher_is_better: bool

    @property
    def ratio(self) -> float:
        """Above 1 if `value` is better than `baseline_value`."""
        return (
            self.value / self.baseline_value
            if self.higher_is_better
            else self.baseline_value / self.value
        )


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def format_comparisons(rows: list[Comparison]) -> str:
    lines = ["| Work | Against | Ours | Theirs | Ratio | Goal |", "|---|---|--:|--:|--:|---|"]
    for row in rows:
        status = ""
        if row.target_ratio is not None:
            verdict = "met" if row.ratio >= row.target_ratio else "**missed**"
            status = f"{row.target_ratio:.3g}x, {verdict}"
        values = (f"{format_number(value)} {row.unit}" for value in (row.value, row.baseline_value))
        cells = (row.workload, row.baseline_name, *values, f"{format_number(row.ratio)}x", status)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
