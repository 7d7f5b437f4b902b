"""Exports for radios: a directory that appears only once its content has passed its checks."""

import copy
from pathlib import Path

from e2e_keras import evaluation
from e2e_keras.backend import use_cpu
from e2e_keras.channels.link import Link
from e2e_keras.core import files
from e2e_keras.errors import UserError
from e2e_keras.export import c, litert, tables
from e2e_keras.export.fixed_point import FixedPoint
from e2e_keras.export.formats import check_format
from e2e_keras.transceivers.networks import KerasTransceiver


@use_cpu()
def write(
    transceiver: KerasTransceiver,
    format_name: str,
    directory: Path,
    pilots: int,
    fixed_point: FixedPoint | None = None,
) -> None:
    """`format_name` is "c", "litert", or a table format, which may hold `fixed_point`."""
    check_format(format_name, transceiver.frame)
    with files.write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        if format_name in tables.WRITERS:
            tables.write(transceiver, temporary_directory, format_name, pilots, fixed_point)
        elif format_name == "litert":
            litert.write(transceiver, temporary_directory)
        elif format_name == "c":
            c.write(transceiver, temporary_directory)
        else:
            raise UserError(f"there is no export format {format_name!r}")


def measure_quantisation_loss(
    transceiver: KerasTransceiver,
    fixed_point: FixedPoint,
    link: Link,
    snr_db: float,
    block_count: int,
) -> str:
    """Measure both codebooks with the same messages and, on a simulated link, the same noise."""
    quantised = copy.copy(transceiver)
    quantised.codebook = fixed_point.codebook
    before, after = (
        evaluation.measure(modem, link, snr_db, max_blocks=block_count, precision=None)
        for modem in (transceiver, quantised)
    )
    snr_text = f" at {snr_db:g} dB" if link.takes_snr else ""
    if not before.errors:
        loss = "not measurable: the float codebook made no errors, so raise --blocks"
    else:
        loss = f"BLER changes by {after.bler / before.bler - 1:+.1%}"
        if after.low <= before.high and before.low <= after.high:
            loss += ", and the intervals overlap"
    return (
        f"BLER{snr_text} in floats: {before}, {before.errors:,} errors in {block_count:,} blocks\n"
        f"BLER{snr_text} in {fixed_point.word_bits} bits: {after}, {after.errors:,} errors\n"
        f"Loss from quantising: {loss}."
    )
