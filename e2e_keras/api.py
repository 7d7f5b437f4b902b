"""The Python interface: train, load, evaluate and export a modem, with NumPy arrays."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from e2e_keras import experiment
from e2e_keras.channels.naming import (
    Channel,
    get_channel_name,
    is_anonymous,
    require_reopenable_channel,
)
from e2e_keras.channels.open import DEFAULT_TIMEOUT, open_link
from e2e_keras.core.display import print_status
from e2e_keras.core.units import Blocks, Floats, Messages
from e2e_keras.evaluation import Evaluation
from e2e_keras.export import radio, savedmodel
from e2e_keras.runs.directory import EXPORTS_DIRECTORY, Run
from e2e_keras.runs.selection import open_run_for_training
from e2e_keras.transceivers.base import Decisions, SignalLevel, SoftDecisions, Transceiver


class Modem(Transceiver):
    """A finished run: `encode`, `decode` and `decode_soft`, with `evaluate` and `export`.

    It comes from `train` or `load`. Messages are [batch] for short blocks and [batch, frame] for
    frames.
    """

    def __init__(
        self, run: Run, channel: Channel | None = None, evaluation: Evaluation | None = None
    ) -> None:
        self._modem = modem = experiment.load_modem(run)
        self.run = Run(run.folder.absolute(), run.settings)  # the working directory may change
        self.channel, self._evaluation = channel, evaluation
        self.transmitter, self.receiver = modem.transmitter, modem.receiver
        self.bits, self.frame, self.length = modem.bits, modem.frame, modem.length
        self.output_shape, self.received_length = modem.output_shape, modem.received_length
        self.codebook, self.waveform = modem.codebook, modem.waveform

    def __repr__(self) -> str:
        count = "".join(f"{size} messages of " for size in self.run.settings.message_shape)
        return f"<Modem {self.run.name!r}: {count}{self.bits} bits in {self.length} uses>"

    def encode(self, messages: ArrayLike) -> Blocks:
        return self._modem.encode(messages)

    def decode(self, received: ArrayLike) -> Messages:
        return self._modem.decode(received)

    def decide(self, received: ArrayLike) -> Decisions:
        return self._modem.decide(received)

    def decode_soft(self, received: ArrayLike) -> SoftDecisions:
        return self._modem.decode_soft(received)

    def llr(self, received: ArrayLike) -> Floats:
        return self._modem.llr(received)

    @property
    def input_level(self) -> SignalLevel:
        return self._modem.input_level

    @property
    def evaluation(self) -> Evaluation | None:
        """The evaluation that `train` just made, or else the first one on the run's own link."""
        return self._evaluation or experiment.load_evaluation(self.run)

    def evaluate(
        self,
        snr_db: str | float | Iterable[float] | None = None,
        *,
        channel: Channel | None = None,
        against: Any = None,
        **options: Any,
    ) -> Evaluation:
        """Measure error rates (and the GMI of frames) against the baselines, and write a report.

        `against` adds your own modem as a baseline, or each one of a list or tuple: a codebook
        [2**bits, uses] as an array or a file, or an object with `encode` and `decode`.
        `options` are `blocks`, `precision`, `max_blocks`, `baselines` and `timeout`, and for
        frames `code_rate` and `code_length`.
        """
        if against is not None:
            options["against"] = tuple(against) if isinstance(against, list | tuple) else (against,)
        channel = self.channel if channel is None else channel
        # Each access to a bound method makes a new object; other links may not support ==.
        is_same = channel == self.channel if inspect.ismethod(channel) else channel is self.channel
        is_other_link = is_anonymous(channel) and not is_same
        return experiment.evaluate(
            self.run, snrs=snr_db, channel=channel, is_other_link=is_other_link, **options
        )[0]

    def export(self, path: str | Path | None = None, format: str = "savedmodel") -> Path:
        """Write the next SavedModel version under `path`, or a new directory in another `format`.

        The formats and default paths are those of the `export` command. Returns the directory.
        """
        if format == "savedmodel":
            return savedmodel.export(self._modem, Path(path or self.run.export_directory))
        directory = Path(path or EXPORTS_DIRECTORY / self.run.name / format)
        radio.write(self._modem, format, directory, self.run.settings.pilots)
        return directory


def train(
    channel: Channel | None = None,
    *,
    name: str | None = None,
    resume: bool = False,
    evaluate: bool = True,
    max_blocks: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **settings: Any,
) -> Modem:
    """Do what the `train` command does. `settings` are its options: `bits=4, snr_db=(0, 20)`.

    `channel` is anything that --channel takes, or a function from complex64 [batch, L] to real
    or complex [batch, L'], which is also given `snr_db` and a NumPy `rng` if it declares them.
    With `frame=1024`, a block holds that many messages, and K antennas may return [batch, K, L'].
    """
    if channel is not None:
        settings["channel"] = get_channel_name(channel)
    with open_run_for_training(
        name, settings, resume=resume, log=print_status, is_anonymous_link=is_anonymous(channel)
    ) as run:
        channel = (
            require_reopenable_channel(run.name, run.settings.channel)
            if channel is None
            else channel
        )
        with open_link(channel, timeout=timeout, settings=run.settings) as link:
            outcome = experiment.complete_run(
                run, link, should_evaluate=evaluate, max_blocks=max_blocks
            )
    return Modem(run, channel, outcome[0] if outcome else None)


def load(name: str) -> Modem:
    """Load the finished run in runs/`name`."""
    return Modem(Run.open(name))
