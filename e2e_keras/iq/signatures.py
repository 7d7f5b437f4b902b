"""File signatures, which stop a container or a text file from being read as another format."""

import re

from e2e_keras.errors import UserError

HEADER_BYTES = 512
UNPACK, CONVERT = "unpack it and name the file of samples", "convert it to a supported format"

# (pattern, description and remedy, formats that may match the pattern)
SIGNATURES: tuple[tuple[bytes, str, set[str]], ...] = (
    (rb"(RIF[FX]|RF64|BW64)....WAVE", "a wav file; read it in that format", {"wav"}),
    (rb"\x93NUMPY", "a npy file; read it in that format", {"npy"}),
    (rb"MATLAB \d\.\d MAT-file", "a mat file; read it in that format", {"mat", "hdf5"}),
    (rb"\x89HDF\r\n", "an hdf5 file; read it in that format", {"mat", "hdf5"}),
    (rb"PK\x03\x04", f"a zip archive; read it as npz, or {UNPACK}", {"sigmf", "npz"}),
    (rb".{257}ustar", f"a tar archive; {UNPACK}", {"sigmf"}),
    (
        rb"\x1f\x8b\x08[\0-\x1f]|\xfd7zXZ\0|BZh\d1AY&SY|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c",
        f"compressed; {UNPACK}",
        {"sigmf"},
    ),
    (rb"fLaC[\0\x80]|OggS\0|FORM....AIF|riff\x2e\x91", f"audio, but not WAV; {CONVERT}", set()),
    (rb"\{TYPE:|BLUE(IEEE|EEEI)|<\?xml|<DataFile", f"in a vendor's format; {CONVERT}", set()),
    (rb"(?=.*\d\r?\n)[ -~\t\r\n]{128}", "text; read it as csv", {"csv", "sigmf", "mat"}),
)


def check_signature(header: bytes, file_format: str | None = None) -> None:
    """Raise if `header`, the first bytes of a file, identifies a format other than this one."""
    for pattern, description, formats in SIGNATURES:
        if re.match(pattern, header, re.DOTALL):
            if file_format not in formats:
                raise UserError(f"it is {description}")
            return
