"""The user's own modem as a baseline: a codebook, or an object that encodes and decodes."""

import copy
import inspect
import math
import re
import threading
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.channels.external.function import describe_exception, import_object
from e2e_keras.core import seeds
from e2e_keras.core.files import expand_home
from e2e_keras.core.pipes import split_variable
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.errors import UserError
from e2e_keras.evaluation import codebook_files
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import MAX_CONTEXT_BLOCKS, Transceiver
from e2e_keras.transceivers.validation import validate_messages

OBJECT_PATTERN = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
ENERGY_TOLERANCE = 1 + 1e-3  # accepts rounded levels such as 0.7072
MAX_LLR = 80.0
MIN_REPEAT_COUNT = 8  # of each message, before the mean energy is checked


class UserBaseline(NamedTuple):
    name: str
    modem: Blocks | Transceiver  # a codebook is [2**bits, uses], without pilots


def open_user_baseline(
    spec: Any,
    modem_type: type[UserModem],
    settings: Settings,
    output_shape: tuple[int, ...] | None = None,
) -> UserBaseline:
    """Open a codebook (a file or array) or a modem (FILE.py:OBJECT, MODULE:OBJECT or an object).

    `output_shape` is that of the link's output for one block, and defaults to (L,).
    """
    name, method = _choose_name(spec, modem_type), modem_type.RECEIVE_METHOD
    codebook_settings = modem_type.get_codebook_settings(settings)
    try:
        if isinstance(spec, str | Path):
            path = expand_home(spec)
            if path.suffix == ".py":
                raise UserError(f"name the modem too, as {spec}:OBJECT")
            if split_variable(path)[0].is_file():
                codebook = codebook_files.read_codebook(path, codebook_settings)
                return _limit_codebook(name, codebook, codebook_settings)
            if not (isinstance(spec, str) and OBJECT_PATTERN.fullmatch(spec)):
                raise UserError("there is no such file; give a codebook or FILE.py:OBJECT")
            spec = import_object(spec, f"modem with encode and {method}", modem_type.is_supported)
        if not modem_type.is_supported(spec):
            if hasattr(spec, "encode"):
                raise UserError(f"a modem for {settings.unit} needs {method} as well as encode")
            codebook = codebook_files.reshape_codebook(spec, codebook_settings)
            return _limit_codebook(name, codebook, codebook_settings)
    except (UserError, OSError) as error:
        raise _create_error(name, str(error).removeprefix(f"{spec}: ")) from error
    return UserBaseline(name, modem_type(spec, name, settings, output_shape or (settings.length,)))


def _choose_name(spec: Any, modem_type: type[UserModem]) -> str:
    if isinstance(spec, str | Path):
        return " ".join(str(spec).split())
    if modem_type.is_supported(spec):
        return getattr(spec, "__name__", type(spec).__name__)
    return "your codebook"


def _create_error(name: str, cause: str) -> UserError:
    return UserError(" ".join(f"--against {name}: {cause}".split()))


def _limit_codebook(name: str, codebook: NDArray, settings: Settings) -> UserBaseline:
    """Scale `codebook` down to the run's limits. Never scale up: a back-off may be deliberate."""
    power = np.abs(codebook) ** 2
    excess = power.mean(1).max() if settings.power == "block" else power.mean()
    excess = max(excess, power.max() / (settings.peak_amplitude or math.inf) ** 2)
    if excess > ENERGY_TOLERANCE:
        name = f"{name}, scaled down {10 * math.log10(excess):.3g} dB"
    codebook = (codebook / math.sqrt(max(excess, 1))).astype(np.complex64)
    messages_by_codeword: dict[bytes, int] = {}
    for message, codeword in enumerate(codebook + 0):  # adding 0 turns −0 into 0
        if (duplicate := messages_by_codeword.setdefault(codeword.tobytes(), message)) != message:
            raise UserError(f"messages {duplicate} and {message} have the same codeword")
    return UserBaseline(name, codebook)


class UserModem(Transceiver):
    """Wraps a user's object: validates each result, and serialises the calls.

    A link call's blocks are passed on together and in order, since the object may have state. If
    it has a `context`, that many blocks at each end of a call are not scored.
    """

    RECEIVE_METHOD: ClassVar[str]

    @classmethod
    def is_supported(cls, candidate: Any) -> bool:
        names = ("encode", cls.RECEIVE_METHOD)
        return all(callable(getattr(candidate, name, None)) for name in names)

    @classmethod
    def get_codebook_settings(cls, settings: Settings) -> Settings:
        """The shape and the limits that a user's codebook must meet."""
        return settings

    def __init__(
        self, modem: Any, name: str, settings: Settings, output_shape: tuple[int, ...]
    ) -> None:
        self.name, self.settings = name, settings
        self.bits, self.frame, self.length = settings.bits, settings.frame, settings.length
        self.output_shape, self.received_length = output_shape, math.prod(output_shape)
        self.energy_moments = np.zeros((3, settings.message_count))  # count, sum and sum of squares
        self._lock = threading.Lock()
        self.modem = self._call_user("creating it", modem) if inspect.isclass(modem) else modem
        self.context = getattr(self.modem, "context", 0)
        self.check_modem()

    def check_modem(self) -> None:
        """Test `encode` before the link is used: on a copy, since the modem may have state."""
        if not (isinstance(self.context, int) and 0 <= self.context <= MAX_CONTEXT_BLOCKS):
            raise self.create_error(
                f"its context must be a number of blocks from 0 to {MAX_CONTEXT_BLOCKS}"
            )
        try:
            duplicate = copy.deepcopy(self.modem)
        except Exception:  # it holds a device or a lock, so it is checked only in use
            return
        self._encode_with(
            duplicate, self.sample_test_messages(seeds.create_generator(0, "against"))
        )

    @abstractmethod
    def sample_test_messages(self, rng: np.random.Generator) -> Messages:
        """Enough messages to check the mean energy."""

    def encode(self, messages: ArrayLike) -> Blocks:
        return self._encode_with(self.modem, validate_messages(messages, self.bits, self.frame))

    def call_receiver(self, blocks: Blocks) -> NDArray:
        with self._lock:
            return self._call_method(self.modem, self.RECEIVE_METHOD, blocks)

    def _encode_with(self, modem: Any, messages: Messages) -> Blocks:
        with self._lock:
            blocks = self._call_method(modem, "encode", messages)
            if blocks.shape != (len(messages), self.length):
                raise self.create_error(
                    f"encode must return [{len(messages)}, {self.length}], the run's block "
                    f"length with pilots; got shape {list(blocks.shape)}"
                )
            if not np.isfinite(blocks).all():
                raise self.create_error("encode returned a sample that is NaN or infinite")
            self._check_power(messages, np.abs(blocks.astype(np.complex128)) ** 2)
        return blocks.astype(np.complex64)

    def _check_power(self, messages: Messages, power: NDArray) -> None:
        """`power` is [batch, L]. The modem may use the pilots' energy for any purpose."""
        energies = power.mean(1)
        if self.settings.power == "block":
            self._check_limit("a block's energy per use", energies.max(initial=0), 1)
        else:
            mean_energy = self.estimate_mean_energy(messages, energies)
            self._check_limit("the mean energy per use", mean_energy, 1)
        if self.settings.peak_amplitude:
            pilots, limit = self.settings.pilots, self.settings.peak_amplitude**2
            self._check_limit("a symbol's energy", power[:, pilots:].max(initial=0), limit)
            self._check_limit("a symbol's energy", power[:, :pilots].max(initial=0), max(limit, 1))

    def estimate_mean_energy(self, messages: Messages, energies: NDArray) -> float:
        """A lower confidence limit on the mean energy of equiprobable messages, over all calls."""
        for order, moment in enumerate(self.energy_moments):
            moment += np.bincount(messages, energies**order, len(moment))
        count, total, squares = self.energy_moments
        if count.min() < MIN_REPEAT_COUNT:
            return 0.0
        variance = np.maximum(squares - total**2 / count, 0) / (count - 1)  # 0 without state
        return float(np.mean(total / count) - 6 * np.sqrt(np.sum(variance / count)) / len(count))

    def _check_limit(self, quantity: str, value: float, limit: float) -> None:
        if value > limit * ENERGY_TOLERANCE:
            raise self.create_error(
                f"{quantity} is {value:.4g}, over the run's limit of {limit:.4g}; scale it down"
            )

    def _call_method(self, modem: Any, name: str, values: NDArray) -> NDArray:
        """Copies both ways, since the modem may write into its input or reuse its output."""

        def compute_output() -> NDArray:
            output = getattr(modem, name)(values.copy())
            return np.array(output.numpy(force=True) if hasattr(output, "detach") else output)

        output = self._call_user(name, compute_output)
        if output.dtype.kind not in "biufc":
            raise self.create_error(
                f"{name} must return an array of numbers; got {output.dtype} values"
            )
        return output

    def _call_user(self, action: str, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except (Exception, SystemExit) as error:
            raise self.create_error(f"{action} raised {describe_exception(error)}") from error

    def create_error(self, cause: str) -> UserError:
        return _create_error(self.name, cause)
