"""A user's KEY=VALUE text or TOML table, checked against a constructor's signature."""

import inspect
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from e2e_keras.core.files import expand_home
from e2e_keras.errors import UserError
from e2e_keras.settings import check_keys

BOOLEANS = {"true": True, "false": False}
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}


def parse_parameters(text: str) -> dict[str, str]:
    """Parse text such as "k=3,taps=2". `call_constructor` converts the values."""
    arguments: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, item.partition("="))
        if not equals or key in arguments:
            raise UserError(f"write each link parameter once, as KEY=VALUE; got {item!r}")
        arguments[key] = value
    return arguments


def call_constructor[Result](
    name: str,
    constructor: Callable[..., Result],
    arguments: Mapping[str, Any],
    directory: Path = Path(),
    **defaults: Any,
) -> Result:
    """Call `constructor` with `arguments`, converted to its types. Paths start at `directory`."""
    parameters = inspect.signature(constructor).parameters
    values = {key.lower().replace("-", "_"): value for key, value in arguments.items()}
    try:
        if len(values) < len(arguments):
            raise UserError("a parameter is given twice, in two spellings")
        if values and not parameters:
            raise UserError("it takes no parameters")
        check_keys(values, parameters)
        for key, parameter in parameters.items():
            if key in values:
                values[key] = _convert_value(key, values[key], parameter.annotation, directory)
            elif parameter.default is parameter.empty:
                raise UserError(f"{key} is missing")
            elif isinstance(parameter.default, Path):
                values[key] = directory / parameter.default
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return constructor(**defaults | values)


def _convert_value(key: str, value: Any, annotation: Any, directory: Path) -> Any:
    value_type = (get_args(annotation) or [annotation])[0]  # the first type of a union
    text = str(value)
    try:
        if value_type is bool:
            return BOOLEANS[text.lower()]
        if value_type in (int, float):
            if math.isfinite(float(text)):
                return value_type(text)
        elif isinstance(value, str) and value:
            return directory / expand_home(value) if value_type is Path else value
    except KeyError, ValueError:
        pass
    raise UserError(f"{key} must be {TYPE_NAMES.get(value_type, 'text')}; got {value!r}")


def check_range(key: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise UserError(f"{key} must be from {low:,g} to {high:,g}; got {value:,g}")
