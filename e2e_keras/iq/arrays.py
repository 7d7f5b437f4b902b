"""NumPy, MATLAB and HDF5 files. Nothing here unpickles."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from e2e_keras.core.pipes import split_variable
from e2e_keras.core.units import from_iq
from e2e_keras.errors import UserError
from e2e_keras.iq.columns import find_axes, has_time_column
from e2e_keras.iq.raw import CHUNK_SAMPLE_COUNT, Samples
from e2e_keras.iq.table import HEAD_ROW_COUNT

type Variables = dict[str, np.ndarray]

CONTAINERS = ("mat", "npz", "hdf5")  # the formats that hold named variables
NPY_ERRORS = (ValueError, SyntaxError, TokenError)  # NumPy parses the header as Python
CONTAINER_ERRORS = (
    *NPY_ERRORS,
    *(TypeError, LookupError, OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile),
)
MIN_LENGTH_RATIO = 16  # an array this much shorter than the signal is taps or a lookup table


def map_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except NPY_ERRORS as error:
        raise UserError(f"it is not a whole .npy file of numbers ({error})") from error


def stream_npy(path: Path) -> Iterator[Samples]:
    rows = _to_rows(map_npy(path))
    _reject_time_column(rows)
    step = max(1, CHUNK_SAMPLE_COUNT // max(1, rows[:1].size))
    for start in range(0, len(rows), step):
        # A new mapping for each chunk releases the pages that have been read.
        yield _to_samples(_to_rows(map_npy(path))[start : start + step])


def read_signal(path: Path, file_format: str) -> Samples:
    """The variable that `path` names, or else the container's only signal."""
    variables = {
        name: value.squeeze()
        for name, value in read_variables(path, file_format).items()
        if value.dtype.kind in "iufc" and value.size > 1  # a scalar is a rate or a frequency
    }
    array = _select_signal(variables)
    if file_format == "mat" and array.ndim > 1 and array.dtype.kind == "c":
        raise UserError(
            f"a complex {list(array.shape)} matrix is ambiguous, since time could run along its "
            "rows or its columns; save it as one vector"
        )
    rows = _to_rows(array)
    _reject_time_column(rows)
    return _to_samples(rows)


def read_variables(path: Path, file_format: str) -> Variables:
    """A container's arrays. Members of structures and groups are named `group.member`.

    `FILE:NAME` selects the array NAME or, without one, those named `NAME.*` or `NAME_*`.
    """
    from scipy.io.matlab import MatReadError

    path, selected = split_variable(path)
    with path.open("rb") as file:
        try:
            loaders = dict(_list_variables(file, file_format))
            names = list(loaders)
            if selected is not None:
                name = selected.strip("/").replace("/", ".")
                members = [each for each in names if each.startswith((f"{name}.", f"{name}_"))]
                if not (names := [name] if name in loaders else members):
                    found = ", ".join(loaders) or "none"
                    raise UserError(f"it has no variable {selected!r}; found {found}")
            return {name: np.asarray(loaders[name]()) for name in names}
        except (MatReadError, *CONTAINER_ERRORS) as error:
            hint = "; in Octave, use save -v7" * (file_format == "mat")
            raise UserError(f"it is not a whole {file_format} file ({error}){hint}") from error


def find_signals(arrays: Variables) -> Variables:
    """The complex arrays and any pair named I and Q or, if there are neither, all arrays."""
    signals = {name: array for name, array in arrays.items() if array.dtype.kind == "c"}
    names = [name for name in arrays if name not in signals]
    if axes := find_axes([name.rpartition(".")[2] for name in names]):
        i, q = (names[index] for index in axes)
        if arrays[i].shape == arrays[q].shape:
            joined = arrays[i] + 1j * arrays[q]
            if not any(np.array_equal(joined, signal) for signal in signals.values()):
                signals[f"{i} with {q}"] = joined
    return signals or arrays


def write_npy(file: BinaryIO, chunks: Iterable[Samples]) -> None:
    def write_header(sample_count: int) -> None:  # padded, so a longer shape can overwrite it
        fields = {"descr": "<c8", "fortran_order": False, "shape": (sample_count,)}
        np.lib.format.write_array_header_1_0(file, fields)

    write_header(0)
    byte_count = sum(file.write(chunk.astype("<c8").tobytes()) for chunk in chunks)
    file.seek(0)
    write_header(byte_count // 8)


def write_mat(file: BinaryIO, chunks: Iterable[Samples]) -> None:
    from scipy.io import savemat

    savemat(file, {"iq": np.concatenate(list(chunks))}, oned_as="column")


def _list_variables(file: BinaryIO, file_format: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each variable's name, and a function that loads it while `file` is open."""
    import h5py

    if file_format == "npz":
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        return ((name, partial(archive.__getitem__, name)) for name in archive.files)
    if file_format == "mat" and not h5py.is_hdf5(file.name):
        from scipy.io import loadmat

        return _list_fields(loadmat(file, simplify_cells=True))
    return _list_datasets(file, is_matlab=file_format == "mat")


def _list_fields(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _list_fields(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray | int | float) and not name.startswith("__"):
            yield prefix + name, partial(np.asarray, value)


def _list_datasets(file: BinaryIO, is_matlab: bool) -> Iterator[tuple[str, Any]]:
    import h5py

    def load_dataset(dataset: Any) -> np.ndarray:
        value = np.asarray(dataset)
        if axes := find_axes(fields := value.dtype.names or ()):
            value = value[fields[axes[0]]] + 1j * value[fields[axes[1]]]
        return value.T if is_matlab else value  # MATLAB's order is column-major

    root, names = h5py.File(file), list[str]()
    root.visit(names.append)
    for name in names:
        item = root[name]
        is_numeric = isinstance(item, h5py.Dataset) and item.attrs.get("MATLAB_class") != b"char"
        if is_numeric and item.size and not name.startswith("#"):
            yield name.replace("/", "."), partial(load_dataset, item)


def _select_signal(variables: Variables) -> np.ndarray:
    """The only signal among `variables`. Much shorter arrays are ignored."""
    signals = find_signals(variables)
    max_size = max((array.size for array in signals.values()), default=0)
    names = [name for name, array in signals.items() if MIN_LENGTH_RATIO * array.size > max_size]
    names += [name for name, each in variables.items() if each.size >= MIN_LENGTH_RATIO * max_size]
    if len(names) != 1:
        hint = "; name one, as FILE:VARIABLE" * bool(names)
        raise UserError(f"it must hold one signal; found {', '.join(names) or 'none'}{hint}")
    return signals[names[0]]


def _to_rows(array: np.ndarray) -> np.ndarray:
    """A view that is complex [n, ...], real [n] or real [n, ..., 2], with time on axis 0."""
    if array.dtype.kind not in "iufc":
        raise UserError(f"it holds {array.dtype} values; save complex numbers, or I and Q columns")
    if array.dtype.kind != "c" and array.ndim > 1 and array.shape[-1] == 2:
        return array
    array = np.atleast_1d(array.squeeze())
    if array.dtype.kind == "c" or (array.dtype.kind == "f" and array.ndim == 1):
        return array
    if array.ndim == 2 and len(array) == 2:
        return array.T
    raise UserError(
        f"cannot tell I from Q in {array.dtype} values of shape {list(array.shape)}; "
        "save complex numbers, or I and Q as two columns"
    )


def _reject_time_column(rows: np.ndarray) -> None:
    if rows.dtype.kind != "c" and rows.ndim > 1:
        head = rows.flat[: 2 * HEAD_ROW_COUNT].reshape(-1, 2)
        if has_time_column(head):
            raise UserError(
                "one of its two columns rises steadily, as a time or an index does; "
                "save complex samples, or the column of values alone"
            )


def _to_samples(rows: np.ndarray) -> Samples:
    with np.errstate(over="ignore"):  # the caller reports infinite samples
        if rows.dtype.kind != "c" and rows.ndim > 1:
            rows = from_iq(rows)
        return np.array(rows, np.complex64).ravel()
