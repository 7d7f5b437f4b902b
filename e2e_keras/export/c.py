"""The modem as C99 that needs only the standard library."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import to_iq
from e2e_keras.errors import UserError
from e2e_keras.export import c_frame_layers, c_layers, formats, golden
from e2e_keras.export.c_program import CProgram, format_literal
from e2e_keras.transceivers import graphs
from e2e_keras.transceivers.networks import KerasTransceiver

FILE_NAMES = ("modem.h", "modem.c", "golden.c")
VALUES_PER_LINE = 6


def write(transceiver: KerasTransceiver, directory: Path) -> None:
    """Write FILE_NAMES, then compile and run them to check the golden vectors."""
    generate_sources(transceiver, directory)
    lexer = shlex.shlex(os.environ.get("CC", ""), posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # keep Windows paths
    try:
        compiler = list(lexer) or ["cc"]
    except ValueError as error:
        raise UserError(f"CC is not a command: {error}") from None
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "golden.exe")  # Windows needs the suffix
        _run_command(
            [*compiler, "-std=c99", "-O2", "-o", program, "modem.c", "golden.c", "-lm"], directory
        )
        _run_command([program], directory)


def generate_sources(transceiver: KerasTransceiver, directory: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("e2e_keras.export"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters["initialiser"] = _format_initialiser
    templates.filters["literal"] = format_literal
    templates.filters["to_iq"] = to_iq
    layout, vectors = (
        formats.get_layout(transceiver.frame),
        golden.GoldenVectors.from_modem(transceiver),
    )
    translators = c_layers.TRANSLATORS | c_frame_layers.TRANSLATORS
    networks = {"iq": transceiver.receiver, "messages": transceiver.transmitter}
    programs = {
        name: CProgram(networks[name], translators, name, in_workspace=layout.has_c_workspace)
        for name in layout.c_program_inputs
    }
    values = {
        "prefix": layout.c_template_prefix,
        "version": layout.version,
        "bits": transceiver.bits,
        "frame": transceiver.frame,
        "sent_length": transceiver.length,
        "received_length": transceiver.received_length,
        "antenna_count": transceiver.received_length // transceiver.output_shape[-1],
        "codebook": transceiver.codebook,
        "vectors": vectors.arrays,
        "tolerances": vectors.tolerances,
        "max_llr": golden.MAX_LLR,
        "min_odds": graphs.MIN_ODDS,
        "programs": programs,
        "statements": "".join(line for each in programs.values() for line in each.statements),
    }
    for name in FILE_NAMES:
        templates.get_template(f"{name}.jinja").stream(values).dump(str(directory / name))


def _format_initialiser(array: NDArray) -> str:
    if array.dtype.kind == "f":  # compilers warn of subnormal constants
        normal = np.where(np.abs(array) < np.finfo(np.float32).tiny, 0, array)
        items = [f"{value:.8e}f" for value in normal.ravel().tolist()]
    else:
        items = [str(value) for value in array.ravel().tolist()]
    lines = (
        ", ".join(items[start : start + VALUES_PER_LINE])
        for start in range(0, len(items), VALUES_PER_LINE)
    )
    return "{\n    " + ",\n    ".join(lines) + "\n}"


def _run_command(command: list, directory: Path) -> None:
    try:
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError(
            f"checking the C needs a compiler for this machine; install {command[0]} or set CC"
        ) from None
    if result.returncode:
        cause = (result.stderr + result.stdout).strip().partition("\n")[0]
        raise UserError(f"the C failed its check, so nothing was written: {cause}")
