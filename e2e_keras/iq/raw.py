"""Headerless files of interleaved little-endian I and Q."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.iq.signatures import HEADER_BYTES, check_signature

Samples = NDArray[np.complex64]  # [n]

CHUNK_SAMPLE_COUNT = 2**17


class Metadata(NamedTuple):
    """What a file states about its samples. None means that it does not state the value."""

    sample_rate_hz: float | None = None
    sample_count: int | None = None
    is_integer: bool = False  # the samples are integers, which are read with a full scale of 1


@dataclass(frozen=True)
class Encoding:
    dtype: np.dtype  # of I, and of Q
    offset: float = 0.0
    full_scale: float = 1.0
    axis_count: int = 2  # or 1, for real samples

    @property
    def sample_bytes(self) -> int:
        return self.axis_count * self.dtype.itemsize

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind != "f"

    def decode(self, data: bytes) -> Samples:
        values = np.frombuffer(data, self.dtype).reshape(-1, self.axis_count)
        with np.errstate(invalid="ignore", over="ignore"):  # the caller reports such samples
            scaled = (values.astype(np.float32) - self.offset) / self.full_scale
        return from_iq(scaled) if self.axis_count == 2 else scaled.ravel().astype(np.complex64)

    def encode(self, samples: Samples, full_scale: float) -> bytes:
        """An integer type maps ±`full_scale` on each axis to its whole range, and never clips."""
        values = to_iq(samples)
        if self.is_integer:
            if (peak := np.abs(values).max(initial=0)) > full_scale:
                raise UserError(
                    f"an I or Q value of {peak:.4g} would clip at the full scale of "
                    f"{full_scale:g}; write a float format, or give a larger --full-scale"
                )
            levels = np.rint(values * (self.full_scale / full_scale) + self.offset)
            values = np.minimum(levels, np.iinfo(self.dtype).max)
        return values.astype(self.dtype).tobytes()


ENCODINGS = {
    "cf32": Encoding(np.dtype("<f4")),
    "cf64": Encoding(np.dtype("<f8")),
    "ci16": Encoding(np.dtype("<i2"), full_scale=32768),
    "ci8": Encoding(np.dtype("i1"), full_scale=128),
    "cu8": Encoding(np.dtype("u1"), offset=127.5, full_scale=127.5),
}
ALIASES = {
    **dict.fromkeys(("cfile", "fc32", "c64", "complex"), "cf32"),
    **dict.fromkeys(("fc64", "c128"), "cf64"),
    **dict.fromkeys(("cs16", "sc16"), "ci16"),
    **dict.fromkeys(("cs8", "sc8"), "ci8"),
    "uc8": "cu8",
}


def stream_raw(
    file: IO[bytes], encoding: Encoding, allow_damage: bool, size: float = math.inf
) -> Iterator[Samples]:
    """The next `size` bytes of `file`. An unbuffered pipe yields its samples as they arrive."""
    header = remainder = b""
    while data := file.read(int(min(CHUNK_SAMPLE_COUNT * encoding.sample_bytes, size))):
        if len(header) < HEADER_BYTES:
            check_signature(header := header + data[:HEADER_BYTES])
        size, data = size - len(data), remainder + data
        end = len(data) - len(data) % encoding.sample_bytes
        remainder = data[end:]
        if end:
            yield encoding.decode(data[:end])
    if remainder and not allow_damage:
        raise UserError(
            f"it ends {len(remainder)} bytes into a sample of {encoding.sample_bytes} bytes; "
            "it was cut short, or has another format"
        )
