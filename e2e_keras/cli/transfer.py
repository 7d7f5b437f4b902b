"""`send` and `receive`: a file to a framed IQ recording, and back."""

import math
from collections.abc import Generator, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

import click

from e2e_keras import iq
from e2e_keras.cli.coding import (
    INPUT_PATH,
    OUTPUT_PATH,
    format_option,
    full_scale_option,
    open_encoder,
    open_transceiver,
    overwrite_option,
    server_option,
    version_option,
)
from e2e_keras.cli.options import format_command
from e2e_keras.core import pipes
from e2e_keras.core.display import open_progress_bar, print_status
from e2e_keras.errors import UserError
from e2e_keras.iq.raw import Samples
from e2e_keras.runs.directory import Run
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer import ranges
from e2e_keras.transfer.assembly import PartialFile
from e2e_keras.transfer.header import MAX_DEPTH
from e2e_keras.transfer.outer_code import get_outer_code
from e2e_keras.transfer.receiving import FileReceiver, InputRecording
from e2e_keras.transfer.reed_solomon.rate import MAX_RATE, MIN_RATE
from e2e_keras.transfer.request import SendRequest
from e2e_keras.transfer.stream import mark_idle_periods

MIN_PROGRESS_SAMPLES = 2**22  # a shorter job shows no progress
MAX_SAMPLE_RATE_HZ = 2e9
MIN_DECIMATION, MAX_DECIMATION = 1 / 16, 256  # recorded samples per sent sample


class NumberRange(click.FloatRange):
    """Unlike its base class, this rejects NaN."""

    def convert(
        self, value: float, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("must be a number; got nan", param, ctx)
        return number


@click.command()
@click.argument("name")
@click.argument("file", type=INPUT_PATH)
@click.argument("recording", metavar="IQ", type=OUTPUT_PATH)
@click.option(
    "--rate",
    type=NumberRange(MIN_RATE, MAX_RATE),
    help="The rate of the outer code, which is LDPC for frames and Reed-Solomon for short blocks.  "
    "[default: chosen from the run's measured GMI or BLER]",
)
@click.option(
    "--depth",
    type=click.IntRange(1, MAX_DEPTH),
    metavar="BURSTS",
    help="The number of bursts that each codeword is interleaved over.  "
    "[default: chosen from the fading that the run measured]",
)
@click.option(
    "--only",
    metavar="RANGES",
    help="Resend only the byte ranges that `receive` reported as lost.",
)
@click.option(
    "--sample-rate",
    type=NumberRange(1, MAX_SAMPLE_RATE_HZ),
    default=iq.DEFAULT_SAMPLE_RATE_HZ,
    metavar="HZ",
    help="The sample rate to store in a SigMF or WAV recording.  [default: 1e6]",
)
@full_scale_option
@format_option
@overwrite_option
@server_option
@version_option
def send(
    name: str,
    file: Path,
    recording: Path,
    rate: float | None,
    depth: int | None,
    only: str | None,
    sample_rate: float,
    full_scale: float,
    stated: str | None,
    overwrite: bool,
    server: str | None,
    model_version: str | None,
) -> None:
    """Write FILE as the recording IQ, with the run's waveform. Either may be - for a pipe."""
    is_sigmf = iq.resolve_format(recording, stated) == "sigmf"
    pipes.check_output_path(recording, overwrite, sources=[file], is_sigmf=is_sigmf)
    byte_ranges = ranges.parse_ranges(only) if only is not None else None
    with (
        open_encoder(name, server, model_version) as encoder,
        pipes.open_seekable_input(file) as source,
    ):
        request = SendRequest(
            source, lambda: _open_run(name, server, rate), rate, depth, byte_ranges
        )
        transmitter = cast(Transceiver, encoder)  # `send` uses only the transmitting half
        sent = get_outer_code(transmitter).build_transmission(request, transmitter)
        step = encoder.waveform.samples_per_symbol if encoder.waveform else 1
        iq.write_stream(
            recording,
            _show_progress("Sending", sent.chunks, sent.use_count * step),
            stated,
            full_scale=full_scale,
            sample_rate_hz=sample_rate,
            overwrite=overwrite,
        )
    goodput = _describe_goodput(sent.byte_count, sent.use_count)
    shaping = f", at {step} samples per symbol" if step > 1 else ""
    print_status(
        f"Wrote {recording}: {goodput}, code rate {sent.rate:.3f}, depth {sent.depth}{shaping}."
    )


@click.command()
@click.argument("name")
@click.argument("recording", metavar="IQ", type=INPUT_PATH)
@click.argument("file", type=OUTPUT_PATH)
@click.option(
    "--also",
    metavar="IQ",
    type=INPUT_PATH,
    multiple=True,
    help="Another recording of the same file, to fill the gaps. May be repeated.",
)
@click.option(
    "--partial",
    is_flag=True,
    help="Write the file even if bytes were lost, with zeros for them.",
)
@click.option(
    "--sample-rate",
    type=NumberRange(1, MAX_SAMPLE_RATE_HZ),
    metavar="HZ",
    help="The recording's sample rate.  [default: the rate that a SigMF or WAV file states]",
)
@click.option(
    "--send-rate",
    type=NumberRange(1, MAX_SAMPLE_RATE_HZ),
    metavar="HZ",
    help="The sample rate at which the output of `send` was played.  "
    "[default: the recording's, then 1e6, then a blind estimate]",
)
@click.option(
    "--frequency-offset",
    type=NumberRange(-MAX_SAMPLE_RATE_HZ, MAX_SAMPLE_RATE_HZ),
    default=0.0,
    metavar="HZ",
    help="The signal's frequency minus the recording's centre frequency.  "
    "[default: 0, then a blind estimate]",
)
@format_option
@overwrite_option
@server_option
@version_option
def receive(
    name: str,
    recording: Path,
    file: Path,
    also: tuple[Path, ...],
    partial: bool,
    sample_rate: float | None,
    send_rate: float | None,
    frequency_offset: float,
    stated: str | None,
    overwrite: bool,
    server: str | None,
    model_version: str | None,
) -> None:
    """Recover FILE from the recording IQ. Either may be - for a pipe."""
    formats = {path: iq.resolve_format(path, stated) for path in (recording, *also)}
    pipes.check_output_path(file, overwrite, sources=formats)
    with ExitStack() as stack:
        inputs = [
            _prepare_recording(path, iq_format, sample_rate, send_rate, frequency_offset)
            for path, iq_format in formats.items()
        ]
        receiver = FileReceiver(
            stack.enter_context(open_transceiver(name, server, model_version)),
            stack.enter_context(pipes.open_temporary_file()),
            stack.enter_context(pipes.open_temporary_file()),
        )
        hints = []
        for path, each in zip(formats, inputs, strict=True):
            if not receiver.assembler.is_complete:
                receiver.read_recording(each)
                if description := receiver.describe_signal():
                    print_status(description)
                if receiver.assembler.has_rejected_complete_file:
                    hints.append(
                        f"{path} holds a different, complete file: to receive that file, "
                        f"pass {path} by itself, without --also"
                    )
        is_complete = receiver.assembler.is_complete
        fault = None if is_complete else receiver.diagnose_signal(_get_trained_snr_db(name))
        received = receiver.require_file(fault)
        if is_complete or partial:
            with pipes.open_output(file, overwrite=overwrite) as target:
                target.writelines(received.iterate_content())
    if len(receiver.assembler.digests) > 1:
        print_status("Skipped bursts of another file.")
    if not is_complete:
        options = ["--server", server] if server else []
        options += ["--model-version", model_version] if model_version else []
        cause = "; ".join(filter(None, [fault, *hints]))
        raise _report_loss(received, [name, *options], file if partial else None, cause)
    goodput = _describe_goodput(received.header.file_size, receiver.count_uses(received))
    print_status(f"Wrote {file}, which matches its hash: {goodput}.")


def _prepare_recording(
    path: Path, iq_format: str, rate_hz: float | None, send_rate_hz: float | None, offset_hz: float
) -> InputRecording:
    metadata = iq.read_metadata(path, iq_format)
    is_live = str(path) == pipes.STDIO_PATH or pipes.is_device(path)

    def open_chunks() -> Generator[Samples]:
        chunks = iq.stream_samples(path, iq_format, allow_damage=True)
        chunks = mark_idle_periods(chunks) if is_live else chunks
        return _show_progress("Receiving", chunks, metadata.sample_count)

    if not (rate_hz := rate_hz or metadata.sample_rate_hz):
        if send_rate_hz or offset_hz:
            option = "--send-rate" if send_rate_hz else "--frequency-offset"
            raise UserError(f"{option} needs --sample-rate, because {path} states no sample rate")
        return InputRecording(open_chunks, is_live)
    if abs(offset_hz) > rate_hz / 2:
        raise UserError(
            f"--frequency-offset must be within ±{rate_hz / 2:g} Hz, half the sample rate; "
            f"got {offset_hz:g}"
        )
    send_rates = (
        [send_rate_hz] if send_rate_hz else dict.fromkeys([rate_hz, iq.DEFAULT_SAMPLE_RATE_HZ])
    )
    ratios = [rate_hz / each for each in send_rates]
    if not (decimations := [each for each in ratios if MIN_DECIMATION <= each <= MAX_DECIMATION]):
        raise UserError(
            f"the recording's sample rate must be {MIN_DECIMATION:g} to {MAX_DECIMATION} times "
            f"--send-rate; got {rate_hz:g} Hz and {send_rate_hz:g} Hz"
        )
    return InputRecording(open_chunks, is_live, decimations, offset_hz / rate_hz)


def _get_trained_snr_db(name: str) -> float | None:
    with suppress(UserError):  # a served model may have no run here
        return Run.open(name).read_sync_snr_db()
    return None


def _open_run(name: str, server: str | None, rate: float | None) -> Run:
    try:
        run = Run.open(name)
    except UserError as error:
        if not server:
            raise
        raise UserError(
            f"give --rate: a server has no measurements of the link, and {error}"
        ) from error
    low, high = run.settings.snr_range
    if low < high and rate is None:
        middle = run.settings.middle_snr_db
        print_status(f"The default rate is for {middle:g} dB, the middle of the training SNRs.")
    return run


def _describe_goodput(byte_count: int, use_count: int) -> str:
    goodput = 8 * byte_count / use_count
    return f"{byte_count:,} bytes in {use_count:,} uses, a goodput of {goodput:.3f} bits per use"


def _report_loss(
    file: PartialFile, model: list[str], written: Path | None, fault: str | None
) -> UserError:
    lost = ranges.format_ranges(file.lost_ranges)
    resend = format_command("send", *model, "FILE", "MORE.cf32", "--only", lost)
    print_status(
        "To repair the file, transmit the output of this command, then run receive again with "
        f"--also and the new recording:\n  {resend}"
    )
    outcome = f"{written} has zeros there" if written else "nothing written (see --partial)"
    suffix = f"; {fault}" if fault else ""
    return UserError(
        f"{file.lost_byte_count:,} bytes were lost, in ranges {lost}; {outcome}{suffix}"
    )


def _show_progress(title: str, chunks: Iterable[Samples], total: int | None) -> Generator[Samples]:
    sample_count = 0
    with ExitStack() as stack:
        update = None
        for chunk in chunks:
            yield chunk
            sample_count += len(chunk)
            if update is None and (total or sample_count) >= MIN_PROGRESS_SAMPLES:
                update = stack.enter_context(open_progress_bar(title))
            if update:
                update(sample_count / total if total else 0, f"{sample_count:,} samples")
