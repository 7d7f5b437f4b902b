"""Send a learned modem to workers as model files, since the modem cannot be pickled."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from numpy.typing import NDArray

from e2e_keras.evaluation.bler.sampler import ErrorSampler
from e2e_keras.runs.store import load_modem_networks, save_models
from e2e_keras.transceivers.networks import KerasTransceiver

CACHE_SIZE = 8  # modems, since the learned one and its baselines alternate

ModelFiles = tuple[tuple[str, bytes], ...]  # (name, content)


def create_remote_task(sampler: ErrorSampler) -> Callable[[list[range]], NDArray]:
    """A serialisable equivalent of `sampler.score_calls`, without the observers."""
    modem, sampler = sampler.modem, replace(sampler, observers=())
    if not isinstance(modem, KerasTransceiver):
        return sampler.score_calls
    sampler = replace(sampler, modem=None)  # type: ignore[arg-type]
    return functools.partial(_run_task, sampler, (type(modem), _pack_modem(modem), modem.bits))


def _run_task(sampler: ErrorSampler, packed_modem: tuple, calls: list[range]) -> NDArray:
    return replace(sampler, modem=_unpack_modem(*packed_modem)).score_calls(calls)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _pack_modem(modem: KerasTransceiver) -> ModelFiles:
    with tempfile.TemporaryDirectory() as directory:
        save_models(Path(directory), transmitter=modem.transmitter, receiver=modem.receiver)
        return tuple((path.name, path.read_bytes()) for path in Path(directory).glob("*.keras"))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _unpack_modem(modem_type: Callable, files: ModelFiles, bits: int) -> KerasTransceiver:
    """Importing the module of `modem_type` has registered the Keras layers in `files`."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files:
            Path(directory, name).write_bytes(content)
        return modem_type(*load_modem_networks(Path(directory)), bits)
