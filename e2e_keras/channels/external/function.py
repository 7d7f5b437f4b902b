"""A Python function as a link."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from e2e_keras.channels.external.worker import (
    DEFAULT_TIMEOUT,
    DaemonWorker,
    make_timeout_error,
    validate_timeout,
)
from e2e_keras.channels.link import Link
from e2e_keras.core.files import expand_home
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError, UserError

OPTIONAL_KEYWORDS = ("snr_db", "rng")
PACKAGE_DIRECTORY = Path(__file__).parents[2]


class FunctionLink(Link):
    """Calls `function(blocks)`, adding `snr_db` and a NumPy `rng` if it declares them.

    `function` may also be named as FILE.py:FUNCTION or MODULE:FUNCTION.
    """

    def __init__(self, function: str | Callable, timeout: float = DEFAULT_TIMEOUT) -> None:
        if isinstance(function, str):
            function = import_object(function, "function", callable)
        self.function = cast("Callable", function)
        self.name = f"the link {getattr(self.function, '__name__', type(self.function).__name__)}"
        self.timeout = validate_timeout(timeout)
        self._keywords = _get_declared_keywords(self.function, self.name)
        self.takes_snr = "snr_db" in self._keywords
        self._worker: DaemonWorker | None = None

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> np.ndarray:
        available = {"snr_db": float(snr_db), "rng": np.random.default_rng(seed)}
        keywords = {name: available[name] for name in self._keywords}
        blocks_copy = np.array(blocks, np.complex64)  # the function may write into its input
        self._worker = self._worker or DaemonWorker()
        call = self._worker.submit_call(lambda: self.function(blocks_copy, **keywords))
        try:
            error = call.exception(self.timeout)
        except TimeoutError:
            self.close()
            raise make_timeout_error(self.name, self.timeout) from None
        if error is not None:
            raise LinkError(f"{self.name} raised {describe_exception(error)}") from error
        return self._convert_output(call.result())

    def _convert_output(self, output: Any) -> np.ndarray:
        if output is None:
            raise LinkError(f"{self.name} returned None; it must return the received blocks")
        if hasattr(output, "detach"):  # PyTorch: perhaps on a GPU, or tracking gradients
            return output.numpy(force=True)
        try:
            return np.asarray(output)
        except ValueError as error:
            raise LinkError(f"{self.name} must return one array [batch, samples]") from error

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


def _get_declared_keywords(function: Callable, name: str) -> list[str]:
    """Which of `OPTIONAL_KEYWORDS` the function takes. Raises if it needs any other argument."""
    try:
        # Annotations may name types that are imported for type checkers alone.
        signature = inspect.signature(function, annotation_format=Format.STRING)
    except ValueError:  # compiled functions may have no signature
        return []
    declared = [keyword for keyword in OPTIONAL_KEYWORDS if keyword in signature.parameters]
    try:
        signature.bind(None, **dict.fromkeys(declared))
    except TypeError as error:
        raise UserError(
            f"{name} must take the sent blocks and, optionally, snr_db and rng: {error}"
        ) from error
    return declared


def import_object(target: str, kind: str, is_valid: Callable[[Any], bool]) -> Any:
    """Import the object that FILE.py:NAME or MODULE:NAME names.

    `is_valid` checks the object, and `kind` describes it in error messages.
    """
    source, _, name = target.rpartition(":")
    if not source:
        label = kind.split()[0].upper()
        raise UserError(f"name a {kind} as FILE.py:{label} or MODULE:{label}; got {target!r}")
    is_file = source.endswith(".py")
    path = expand_home(source)
    if is_file and not path.is_file():
        raise UserError(f"there is no file {source}")
    directory = str(path.resolve().parent if is_file else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)  # last, so that a user's file never hides an installed package
    try:
        module = _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"importing {source} raised {describe_exception(error)}") from error
    value: Any = module
    for part in name.split("."):
        value = getattr(value, part, None)
    if not is_valid(value):
        names = [
            key
            for key, member in inspect.getmembers(module, is_valid)
            if getattr(member, "__module__", None) == module.__name__ and not key.startswith("_")
        ]
        raise UserError(f"{source} has no {kind} {name!r}; it defines {', '.join(names) or 'none'}")
    return value


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_link_{path.stem}", path.absolute())
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # A .pyc file would miss a script's edit that keeps the file's size, within one second.
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module))
    return module


def describe_exception(error: BaseException) -> str:
    """The exception, and the outermost line of the user's code that it passed through."""
    internal = (str(PACKAGE_DIRECTORY), str(Path(importlib.__file__).parent), "<")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(internal)
    ]
    location = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
