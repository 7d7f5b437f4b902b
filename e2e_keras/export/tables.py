"""The codebook as CSV, NumPy or MATLAB tables, in floats or fixed point."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import io

from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.export.fixed_point import FixedPoint
from e2e_keras.export.formats import get_layout
from e2e_keras.export.golden import SENT_TOLERANCE, GoldenVectors, check_close
from e2e_keras.transceivers.networks import KerasTransceiver

Metadata = dict[str, int]


def write(
    transceiver: KerasTransceiver,
    directory: Path,
    format_name: str,
    pilots: int,
    quantised_codebook: FixedPoint | None,
) -> None:
    """Write codebook.FORMAT and golden.FORMAT, and check both against the Keras transmitter."""
    assert transceiver.codebook is not None
    golden = GoldenVectors.from_modem(transceiver)
    metadata = {
        "format_version": get_layout(transceiver.frame).version,
        "bits": transceiver.bits,
        "pilots": pilots,
    }
    table: NDArray = to_iq(transceiver.codebook)
    step, tolerance = 1.0, SENT_TOLERANCE
    if quantised_codebook:
        metadata |= {
            "word_bits": quantised_codebook.word_bits,
            "fraction_bits": quantised_codebook.fraction_bits,
        }
        table, step = quantised_codebook.integers, 2.0**-quantised_codebook.fraction_bits
        tolerance += step
    all_messages = np.arange(len(table), dtype=np.int32)
    for name, messages in (("codebook", all_messages), ("golden", golden.messages)):
        stored = WRITERS[format_name](
            directory / f"{name}.{format_name}", messages, table[messages], metadata
        )
        expected = transceiver.transmitter(messages, training=False)
        check_close("codewords", stored * step, expected, tolerance)


def _store_csv(path: Path, messages: NDArray, iq: NDArray, metadata: Metadata) -> NDArray:
    """One row per sample, so that the file is also an IQ recording."""
    uses = np.arange(iq.shape[1])
    rows = [np.repeat(messages, len(uses)), np.tile(uses, len(messages)), iq.reshape(-1, 2)]
    comment = "# " + " ".join(f"{name}={value}" for name, value in metadata.items())
    header = f"{comment}\nmessage,use,I,Q"
    np.savetxt(path, np.column_stack(rows), "%.9g", ",", header=header, comments="")
    return np.loadtxt(path, delimiter=",", skiprows=2)[:, 2:].reshape(iq.shape)


def _build_variables(messages: NDArray, iq: NDArray, metadata: Metadata) -> dict:
    floats = {"blocks": from_iq(iq)} if iq.dtype.kind == "f" else {}
    return {"messages": messages, "iq": iq, **floats, **metadata}


def _store_npz(path: Path, messages: NDArray, iq: NDArray, metadata: Metadata) -> NDArray:
    np.savez(path, **_build_variables(messages, iq, metadata))
    with np.load(path) as stored:
        return stored["iq"]


def _store_mat(path: Path, messages: NDArray, iq: NDArray, metadata: Metadata) -> NDArray:
    # As doubles, because in MATLAB arithmetic with an integer rounds.
    doubles = {name: float(value) for name, value in metadata.items()}
    variables = _build_variables(messages.astype(float), iq, metadata) | doubles
    io.savemat(path, variables, oned_as="column")
    return io.loadmat(path)["iq"]


WRITERS = {"csv": _store_csv, "npz": _store_npz, "mat": _store_mat}
