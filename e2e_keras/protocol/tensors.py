"""TensorProto messages, official or from `schema`, to NumPy arrays and back."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from e2e_keras.protocol.schema import wire

MAX_IMPLIED_VALUE_COUNT = 2**16  # values that a tensor's shape may declare beyond those it holds
MAX_RANK = 32


class DataTypeInfo(NamedTuple):
    dtype: DTypeLike
    field: str  # the typed field that holds its values
    stored: DTypeLike | None = None  # what that field holds, where the bytes are reinterpreted


# By the numbers of TensorFlow's DataType.
DATA_TYPES = {
    1: DataTypeInfo(np.float32, "float_val"),
    2: DataTypeInfo(np.float64, "double_val"),
    3: DataTypeInfo(np.int32, "int_val"),
    4: DataTypeInfo(np.uint8, "int_val"),
    5: DataTypeInfo(np.int16, "int_val"),
    6: DataTypeInfo(np.int8, "int_val"),
    7: DataTypeInfo(object, "string_val"),
    8: DataTypeInfo(np.complex64, "scomplex_val", np.float32),
    9: DataTypeInfo(np.int64, "int64_val"),
    10: DataTypeInfo(np.bool_, "bool_val"),
    14: DataTypeInfo(ml_dtypes.bfloat16, "half_val", np.uint16),
    17: DataTypeInfo(np.uint16, "int_val"),
    18: DataTypeInfo(np.complex128, "dcomplex_val", np.float64),
    19: DataTypeInfo(np.float16, "half_val", np.uint16),
    22: DataTypeInfo(np.uint32, "uint32_val"),
    23: DataTypeInfo(np.uint64, "uint64_val"),
}
DATA_TYPE_NUMBERS = {np.dtype(info.dtype): number for number, info in DATA_TYPES.items()}


def get_shape(tensor: Any) -> list[int]:
    """The shape of a TensorProto or TensorInfo; -1 means any size."""
    return [dim.size for dim in tensor.tensor_shape.dim]


def read_tensor(tensor: Any) -> NDArray:
    """Decode a TensorProto from `tensor_content` or from its typed field.

    Raises ValueError, before allocating, if the shape needs far more values than were sent.
    """
    if len(tensor.tensor_shape.dim) > MAX_RANK:
        raise ValueError(f"a tensor may have at most {MAX_RANK} dimensions")
    info, shape = DATA_TYPES[tensor.dtype], get_shape(tensor)
    if tensor.tensor_shape.unknown_rank or min(shape, default=0) < 0:
        raise ValueError(f"the shape must be fully known; got {shape}")
    size = math.prod(shape)
    if content := tensor.tensor_content:
        if len(content) != size * np.dtype(info.dtype).itemsize:
            raise ValueError(f"{len(content)} bytes of tensor_content do not fit shape {shape}")
        return np.frombuffer(content, info.dtype).reshape(shape)
    values = _read_typed_values(getattr(tensor, info.field), info)
    missing_count = size - len(values)
    if missing_count > MAX_IMPLIED_VALUE_COUNT:
        raise ValueError(f"shape {shape} needs {size} values, but {len(values)} were sent")
    if missing_count > 0:  # TensorFlow repeats the last value, and drops extra values
        last = values[-1] if len(values) else b"" if info.dtype is object else 0
        values = np.concatenate([values, np.array([last], info.dtype).repeat(missing_count)])
    return values[:size].reshape(shape)


def _read_typed_values(field: Any, info: DataTypeInfo) -> NDArray:
    if info.dtype is object:
        return np.array(list(field), object)
    return np.asarray(field).astype(info.stored or info.dtype).view(info.dtype)


def _write_header(tensor: Any, array: NDArray) -> None:
    tensor.dtype = DATA_TYPE_NUMBERS[array.dtype]
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)


def write_content(tensor: Any, array: NDArray) -> None:
    """Fill `tensor` as raw bytes, the faster encoding. Any server accepts it."""
    _write_header(tensor, array)
    tensor.tensor_content = array.tobytes()


def write_typed_values(tensor: Any, array: NDArray) -> None:
    """Fill `tensor`'s typed field, as TF Serving's responses do."""
    _write_header(tensor, array)
    info = DATA_TYPES[tensor.dtype]
    values = array.ravel().view(info.stored) if info.stored else array.ravel()
    if info.field == "float_val":
        # Packed floats have the wire format of bytes. extend() takes 60 times the CPU time.
        packed = wire.PackedFloats(float_val=values.astype("<f4", copy=False).tobytes())
        tensor.MergeFromString(packed.SerializeToString())
    else:
        getattr(tensor, info.field).extend(values.tolist())
