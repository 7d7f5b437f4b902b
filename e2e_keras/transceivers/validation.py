"""Input validation for every transceiver."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.core.units import Blocks, Floats, Messages, to_iq
from e2e_keras.errors import UserError
from e2e_keras.transceivers.base import get_message_shape


def _convert_to_array(values: ArrayLike, name: str) -> NDArray:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UserError(f"{name} must be a rectangular array of numbers") from error


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(['batch', *map(str, shape)])}]"


def validate_messages(messages: ArrayLike, bits: int, frame: int = 1) -> Messages:
    """Integers below 2**bits, as int32: [batch] for short blocks, or else [batch, frame]."""
    array, shape = _convert_to_array(messages, "messages"), get_message_shape(frame)
    if not array.ndim or array.shape[1:] != shape:
        raise UserError(f"messages must have shape {_format_shape(shape)}; got {list(array.shape)}")
    if array.size and array.dtype.kind not in "iu":
        raise UserError(f"messages must be integers; got {array.dtype}")
    if array.size and (array.min() < 0 or array.max() >= 2**bits):
        invalid = array[(array < 0) | (array >= 2**bits)][0]
        raise UserError(f"messages must be from 0 to {2**bits - 1}; got {invalid}")
    return array.astype(np.int32, copy=False)


def validate_blocks(received: ArrayLike, *output_shape: int) -> Blocks:
    """Finite real or complex samples [batch, L'], as contiguous complex64.

    output_shape: L', or K and L' for K antennas. Their samples may be [batch, K, L'] or flat,
    and are returned as [batch, K·L'].
    """
    array = _convert_to_array(received, "received blocks")
    shapes = [output_shape, (math.prod(output_shape),)]
    if array.shape[1:] not in shapes:
        allowed = " or ".join(map(_format_shape, dict.fromkeys(shapes)))
        raise UserError(f"received blocks must have shape {allowed}; got {list(array.shape)}")
    if array.dtype.kind not in "iufc":
        raise UserError(f"received blocks must hold numbers; got {array.dtype}")
    with np.errstate(over="ignore"):
        blocks = np.ascontiguousarray(array, np.complex64)
    if not np.isfinite(blocks.view(np.float32)).all():
        raise UserError("a received sample is NaN, infinite or too large for float32")
    return blocks.reshape(len(blocks), *shapes[1])


def validate_iq(received: ArrayLike, output_shape: tuple[int, ...]) -> Floats:
    """`validate_blocks` as a receiver's network takes them: float32 [batch, *output_shape, 2]."""
    return to_iq(validate_blocks(received, *output_shape)).reshape(-1, *output_shape, 2)
