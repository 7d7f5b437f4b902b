"""Byte ranges, written as in HTTP: 0-99,500-599 counts from 0 and includes both ends."""

import re
from collections.abc import Iterable

from e2e_keras.errors import UserError


def parse_ranges(text: str) -> list[range]:
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})-(\d{1,18})\s*", part)
        if not match or int(match[1]) > int(match[2]):
            raise UserError(f"byte ranges must look like 0-99,500-599; got {part!r}")
        spans.append(range(int(match[1]), int(match[2]) + 1))
    return spans


def format_ranges(spans: Iterable[range]) -> str:
    return ",".join(f"{span.start}-{span.stop - 1}" for span in spans)


def has_overlap(spans: Iterable[range], other: range) -> bool:
    return any(span.start < other.stop and other.start < span.stop for span in spans)


def subtract_range(spans: list[range], removed: range) -> list[range]:
    """`spans` without the bytes in `removed`."""
    parts = (
        part
        for span in spans
        for part in (
            range(span.start, min(span.stop, removed.start)),
            range(max(span.start, removed.stop), span.stop),
        )
    )
    return [part for part in parts if part]
