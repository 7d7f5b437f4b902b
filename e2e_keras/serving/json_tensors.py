"""The bodies of REST predictions, in row ("instances") and column ("inputs") form."""

import base64
import codecs
import json
from typing import Any

import numpy as np
import orjson
from grpc import StatusCode
from numpy.typing import NDArray

from e2e_keras.protocol.tensors import DATA_TYPES, MAX_RANK
from e2e_keras.serving.model import Arrays, ServedModel
from e2e_keras.serving.status import InvalidArgumentError, RequestError

JSON_TYPES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}


def predict_json(model: ServedModel, body: bytes, max_response_bytes: int) -> bytes:
    # orjson takes a quarter of json's time, but rejects TF Serving's bare NaN and Infinity.
    parser = json if b"NaN" in body or b"Infinity" in body else orjson
    try:
        request = parser.loads(body.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the body is not JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise InvalidArgumentError('the body must be an object with either "instances" or "inputs"')
    if not isinstance(name := request.get("signature_name", ""), str):
        raise InvalidArgumentError('"signature_name" must be a string')
    signature, by_row = (
        model.get_signature(name, StatusCode.INVALID_ARGUMENT),
        "instances" in request,
    )
    names = list(signature.dtypes)
    columns = (
        _to_columns(request["instances"], names)
        if by_row
        else _to_named_inputs(request["inputs"], names)
    )
    if columns and columns.keys().isdisjoint(names):  # TF Serving ignores an extra column
        raise InvalidArgumentError(f"the inputs must be {sorted(names)}; got {sorted(columns)}")
    inputs = {
        name: _parse_array(name, columns[name], np.dtype(DATA_TYPES[dtype].dtype))
        for name, dtype in signature.dtypes.items()
        if name in columns
    }
    outputs = signature.run(inputs, (), max_response_bytes)
    return orjson.dumps(_build_response(outputs, by_row), option=orjson.OPT_SERIALIZE_NUMPY)


def _is_binary(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_binary(value)


def _to_named_inputs(value: Any, names: list[str]) -> dict[str, Any]:
    if _is_named(value):
        return value
    if len(names) != 1:
        raise InvalidArgumentError(
            f"this signature's inputs must be given by name: {sorted(names)}"
        )
    return {names[0]: value}


def _to_columns(rows: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise InvalidArgumentError('"instances" must be a list of at least one row')
    if not _is_named(rows[0]):
        return _to_named_inputs(rows, names)
    keys = rows[0].keys()
    if keys - set(names) or not all(_is_named(row) and row.keys() == keys for row in rows):
        raise InvalidArgumentError(
            f"every instance must be an object with the keys {sorted(names)}"
        )
    return {name: [row[name] for row in rows] for name in keys}


def _parse_array(name: str, value: Any, dtype: np.dtype) -> NDArray:
    if dtype.kind not in "fiubO":
        raise RequestError(StatusCode.UNIMPLEMENTED, f"JSON cannot carry {dtype} input; use gRPC")
    try:
        cells = np.array(value, object)  # a ragged list leaves lists among the cells
        if cells.ndim > MAX_RANK:
            raise ValueError("it is nested too deeply")
        flat = cells.ravel().tolist()
        if dtype.kind == "O":
            return np.array([_parse_string(cell) for cell in flat], object).reshape(cells.shape)
        if unexpected := set(map(type, flat)) - JSON_TYPES[dtype.kind]:
            raise ValueError(f"found a {unexpected.pop().__name__}")
        with np.errstate(over="ignore"):
            return np.array(flat, dtype).reshape(cells.shape)
    except (ValueError, OverflowError) as error:
        kind = "strings" if dtype.kind == "O" else dtype
        raise InvalidArgumentError(
            f"input {name!r} must be a rectangular array of {kind}: {error}"
        ) from None


def _parse_string(cell: Any) -> bytes:
    if _is_binary(cell):
        return base64.b64decode(cell["b64"], validate=True)
    if not isinstance(cell, str):
        raise ValueError(f"found a {type(cell).__name__}")
    return cell.encode()


def _to_json_values(name: str, array: NDArray) -> Any:
    """`array` in a form that orjson serialises as TF Serving does."""
    if array.dtype.kind == "c":
        raise InvalidArgumentError(f"JSON cannot carry {array.dtype} output {name!r}; use gRPC")
    if array.dtype.kind == "O":
        cells = [_format_string(cell, name.endswith("_bytes")) for cell in array.flat]
    elif not np.isfinite(array).all():  # orjson would write null
        cells = [
            orjson.Fragment(str(cell) if np.isfinite(cell) else json.dumps(float(cell)))
            for cell in array.flat
        ]
    else:
        return array[()] if array.dtype == np.float32 else array.tolist()  # in the fewest digits
    return np.array(cells, object).reshape(array.shape).tolist()


def _format_string(value: bytes, is_binary: bool) -> Any:
    return (
        {"b64": base64.b64encode(value).decode()} if is_binary else value.decode(errors="replace")
    )


def _build_response(outputs: Arrays, by_row: bool) -> dict[str, Any]:
    leading = {array.shape[:1] for array in outputs.values()}
    if by_row and (len(leading) > 1 or () in leading):
        raise InvalidArgumentError(
            'the outputs have no common first dimension; use "inputs", not "instances"'
        )
    columns = {name: _to_json_values(name, array) for name, array in outputs.items()}
    if len(columns) == 1:
        (content,) = columns.values()
    elif by_row:
        rows = zip(*columns.values(), strict=True)
        content = [dict(zip(columns, row, strict=True)) for row in rows]
    else:
        content = columns
    return {"predictions" if by_row else "outputs": content}
