"""The `encode` and `decode` commands: messages to blocks and back, locally or on a server."""

import atexit
import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np
from numpy.typing import ArrayLike

from e2e_keras import iq
from e2e_keras.core import seeds
from e2e_keras.core.display import print_status
from e2e_keras.core.pipes import STDIO_PATH, check_output_path, open_output, split_variable
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.errors import UserError
from e2e_keras.iq.messages import read_messages
from e2e_keras.runs.directory import Run
from e2e_keras.transceivers.base import Transceiver, get_message_shape
from e2e_keras.transceivers.validation import validate_messages

if TYPE_CHECKING:
    from e2e_keras.waveform.burst import Waveform

CHUNK_MESSAGE_COUNT = 2**14


class InputPath(click.Path):
    """The path of an existing file, which may be followed by `:VARIABLE`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        super().convert(str(split_variable(value)[0]), param, ctx)
        return Path(value)


INPUT_PATH = InputPath(exists=True, dir_okay=False, allow_dash=True)
OUTPUT_PATH = click.Path(dir_okay=False, allow_dash=True, path_type=Path)

server_option = click.option(
    "--server", metavar="HOST:PORT", help="Use the model NAME on the gRPC server at this address."
)
version_option = click.option(
    "--model-version",
    metavar="NUMBER|LABEL",
    help="The version of the model to use with --server.  [default: the newest]",
)
format_option = click.option(
    "--format",
    "stated",
    type=click.Choice(iq.FORMATS, case_sensitive=False),
    help="The IQ format.  [default: from the file's name; cf32 in a pipe]",
)


def _require_positive(_context: object, _option: object, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter("must be positive and finite")
    return value


full_scale_option = click.option(
    "--full-scale",
    default=iq.FULL_SCALE,
    callback=_require_positive,
    metavar="AMPLITUDE",
    help="The amplitude that an integer format stores at full scale: the reciprocal of the factor "
    f"applied before the DAC in training.  [default: {iq.FULL_SCALE:g}]",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")


@contextmanager
def open_transceiver(
    name: str, server: str | None, version: str | None = None
) -> Iterator[Transceiver]:
    """The run `name`, or the model of that name on `server`."""
    if server is not None:
        from e2e_keras.transceivers.served import ServedTransceiver

        version_spec = (
            int(version) if version and version.isdecimal() and len(version) < 19 else version
        )
        with ServedTransceiver(server, name, version=version_spec) as served:
            yield served
    elif version is not None:
        raise click.UsageError("--model-version needs --server")
    else:
        Run.open(name).require_trained()  # fail before the slow import of TensorFlow
        from e2e_keras.experiment import load

        # Skips collecting TensorFlow's objects at exit, which a user would see as a pause after
        # the output: a sixth more CPU time for `decode`. No user code has files to finalise here.
        atexit.register(gc.freeze)
        yield load(name)


class CodebookEncoder(NamedTuple):
    """The transmitting half of a `Transceiver` for short blocks. It needs no TensorFlow."""

    codebook: Blocks  # [2**bits, length]
    bits: int
    length: int
    waveform: Waveform | None
    frame: int = 1

    def encode(self, messages: Messages) -> Blocks:
        return self.codebook[messages]


type Encoder = Transceiver | CodebookEncoder


@contextmanager
def open_encoder(name: str, server: str | None, version: str | None) -> Iterator[Encoder]:
    """Like `open_transceiver`, but starts faster if the run stores a codebook."""
    if server is None and version is None and (run := Run.open(name)).has_codebook:
        yield CodebookEncoder(
            run.read_codebook(), run.settings.bits, run.settings.length, run.waveform
        )
    else:
        with open_transceiver(name, server, version) as transceiver:
            yield transceiver


def _group_messages(message_list: ArrayLike, encoder: Encoder, pad: bool) -> Messages:
    """Reshape a flat list of messages to [batch] or [batch, frame]. Frames are only validated."""
    bits, frame = encoder.bits, encoder.frame
    if np.ndim(message_list) != 1:
        return validate_messages(message_list, bits, frame)
    messages = validate_messages(message_list, bits)
    if missing_count := -len(messages) % frame:
        if not pad:
            raise UserError(
                f"a frame holds {frame:,} messages, and the last has only "
                f"{frame - missing_count:,}; give {missing_count:,} more, or --pad to fill it"
            )
        print_status(
            f"Filled the last frame with {missing_count:,} random messages; "
            f"after decoding, keep the first {len(messages):,}."
        )
    # Identical padding messages would bias the mean energy and the receiver's gain estimate.
    padding = seeds.create_generator(0, "pad").integers(2**bits, size=missing_count, dtype=np.int32)
    return np.concatenate([messages, padding]).reshape(-1, *get_message_shape(frame))


@click.command()
@click.argument("name")
@click.argument("messages", nargs=-1, type=click.IntRange(0, 2**31))
@click.option(
    "--input", "-i", "source", type=INPUT_PATH, help="Read the messages from text or an array."
)
@click.option("--output", "-o", type=OUTPUT_PATH, help="Write an IQ file, or - for a pipe.")
@click.option("--pad", is_flag=True, help="Fill a last, partial frame with random messages.")
@full_scale_option
@format_option
@overwrite_option
@server_option
@version_option
def encode(
    name: str,
    messages: tuple[int, ...],
    source: Path | None,
    output: Path | None,
    pad: bool,
    full_scale: float,
    stated: str | None,
    overwrite: bool,
    server: str | None,
    model_version: str | None,
) -> None:
    """Turn messages into blocks of IQ samples, pilots included.

    Without --output, each block is printed on a line. For a model of frames, the messages must
    fill whole frames, unless you give --pad.
    """
    if bool(messages) == bool(source):
        raise click.UsageError("give either messages, such as 0 1 2, or --input FILE")
    if stated and not output:
        raise click.UsageError("--format needs --output")
    if output:
        is_sigmf = iq.resolve_format(output, stated) == "sigmf"
        check_output_path(output, overwrite, sources=[source] if source else [], is_sigmf=is_sigmf)
    message_list = read_messages(source) if source else messages
    with open_encoder(name, server, model_version) as encoder:
        grouped = _group_messages(message_list, encoder, pad)
        step = max(CHUNK_MESSAGE_COUNT // encoder.frame, 1)
        chunks = (encoder.encode(grouped[i : i + step]) for i in range(0, len(grouped), step))
        if output:
            samples = map(np.ravel, chunks)
            iq.write_stream(output, samples, stated, full_scale=full_scale, overwrite=overwrite)
            return
        for row, block in zip(grouped, chain.from_iterable(chunks), strict=True):
            label = " ".join(map(str, row.ravel()))
            click.echo(f"{label}: " + " ".join(f"{x:+.4f}" for x in block))


def _stream_blocks(path: Path, stated: str | None, length: int) -> Iterator[Blocks]:
    remainder, sample_count = np.empty(0, np.complex64), 0
    for chunk in iq.stream_samples(path, stated):
        samples, sample_count = np.concatenate([remainder, chunk]), sample_count + len(chunk)
        complete, remainder = np.split(samples, [len(samples) - len(samples) % length])
        if len(complete):
            yield complete.reshape(-1, length)
    if len(remainder) or not sample_count:
        raise UserError(f"{path} holds {sample_count:,} samples, but a block has {length}")


def _format_lines(transceiver: Transceiver, blocks: Blocks, show: str) -> Iterator[str]:
    if show == "messages":
        yield from map(str, transceiver.decode(blocks).ravel().tolist())
    elif show == "confidence":
        columns = (each.ravel().tolist() for each in transceiver.decide(blocks))
        yield from map("{},{:.6g}".format, *columns, strict=True)
    else:
        for llr in transceiver.llr(blocks).reshape(-1, transceiver.bits).tolist():
            yield ",".join(map("{:.6g}".format, llr))


@click.command()
@click.argument("name")
@click.argument("recording", metavar="IQ", type=click.Path(allow_dash=True, path_type=Path))
@click.option(
    "--output", "-o", type=OUTPUT_PATH, default=STDIO_PATH, help="Write the lines to a file."
)
@click.option(
    "--show",
    type=click.Choice(["messages", "confidence", "llr"]),
    default="messages",
    help="What each line holds: the message, the message and its probability, or the LLRs of its "
    "bits as log P(0)/P(1).",
)
@click.option(
    "--gain",
    type=float,
    callback=_require_positive,
    help="Multiply the samples by this, to restore the scale seen in training. Integers are read "
    f"with a full scale of 1.  [default: {iq.FULL_SCALE:g} for integers, 1 for floats]",
)
@format_option
@overwrite_option
@server_option
@version_option
def decode(
    name: str,
    recording: Path,
    output: Path,
    show: str,
    gain: float | None,
    stated: str | None,
    overwrite: bool,
    server: str | None,
    model_version: str | None,
) -> None:
    """Decode received blocks and write one message on each line.

    The file IQ must hold whole blocks, back to back, as the link returned them. Within a block, the
    samples of one antenna follow those of the previous one. To find bursts in a recording made with
    `send`, use `receive`.
    """
    if output.suffix.lower() in (".npy", ".npz", ".mat", ".h5", ".hdf5"):
        raise click.BadParameter(
            "the output is written as text; name a .txt or .csv file", param_hint="--output"
        )
    gain = gain or (iq.FULL_SCALE if iq.read_metadata(recording, stated).is_integer else 1.0)
    check_output_path(output, overwrite, sources=[recording])
    with (
        open_output(output, overwrite=overwrite) as file,
        open_transceiver(name, server, model_version) as transceiver,
    ):
        for blocks in _stream_blocks(recording, stated, transceiver.received_length):
            with np.errstate(over="ignore", invalid="ignore"):  # the transceiver reports these
                scaled = gain * blocks
            lines = _format_lines(transceiver, scaled, show)
            file.write("".join(f"{line}\n" for line in lines).encode())
