"""`make bench`: measure, and rewrite the tables in docs/benchmarks.md. ARGS selects parts."""

import importlib
import sys
from pathlib import Path

PAGE_PATH = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PARTS = (
    "reference",
    "training",
    "monte_carlo",
    "serving",
    "transfer",
    "costs",
    "hard_links",
    "ldpc",
    "frames",
    "tutorial",
    "interfaces",
    "radios",
)


def main(parts: list[str]) -> None:
    if unknown_parts := set(parts) - set(PARTS):
        sys.exit(f"there is no part {unknown_parts.pop()}; choose from {', '.join(PARTS)}")
    for part in parts or PARTS:
        if not (markdown_tables := importlib.import_module(f"benchmarks.{part}").build_tables()):
            print(f"The part {part} is skipped: it needs the reference links.", file=sys.stderr)
        write_tables(markdown_tables)


def write_tables(markdown_tables: dict[str, str]) -> None:
    for name, table in markdown_tables.items():
        print(table, end="\n\n", flush=True)
        start_marker, end_marker = f"<!-- {name} -->", f"<!-- /{name} -->"
        page = PAGE_PATH.read_text("utf-8")
        before, after = page[: page.index(start_marker)], page[page.index(end_marker) :]
        PAGE_PATH.write_text(f"{before}{start_marker}\n{table}\n{after}", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
