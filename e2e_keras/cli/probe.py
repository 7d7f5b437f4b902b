"""The `probe` command."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import click

from e2e_keras.channels.open import DEFAULT_TIMEOUT, open_link
from e2e_keras.channels.repeated_noise import REPEATED_NOISE_WARNING
from e2e_keras.cli.options import format_command, timeout_option
from e2e_keras.probe import measurement
from e2e_keras.probe.response import LinkResponse
from e2e_keras.settings import (
    DEFAULT_ROLL_OFF,
    WAVEFORM_KEYS,
    Settings,
    format_value,
    validate_decibels,
)

STREAM_TEMPLATE = "lag {stream_lag:.1f} samples, clock drift {drift_ppm:.1f} ppm; both are removed"
I_AXIS_TOLERANCE_DEG = 5  # an axis within this angle of I is reported as I


@click.command()
@click.option("--channel", default="rayleigh", help="The link, in any form that `train` accepts.")
@click.option("--snr-db", default=10.0, help="Es/N0 in dB, for a link whose SNR can be set.")
@click.option(
    "--length", type=click.IntRange(8, 256), default=32, help="Channel uses in a test block."
)
@click.option(
    "--blocks", type=click.IntRange(1024, 16384), default=4096, help="The number of test blocks."
)
@click.option(
    "--samples-per-symbol",
    default=1,
    help="Above 1, send pulse-shaped bursts and synchronise to them.",
)
@click.option(
    "--roll-off", default=DEFAULT_ROLL_OFF, help="The roll-off of the root-raised-cosine pulses."
)
@timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def probe(
    channel: str,
    snr_db: float,
    length: int,
    blocks: int,
    timeout: float,
    as_json: bool,
    **waveform_options: Any,
) -> None:
    """Describe a link before training on it, and suggest a train command."""
    snr_db = validate_decibels("snr_db", snr_db)
    settings = Settings(**waveform_options)
    # Anything that the link prints would corrupt the --json output.
    with (
        redirect_stdout(sys.stderr),
        open_link(channel, timeout=timeout, settings=settings) as link,
    ):
        result = measurement.probe_link(link, snr_db, length, blocks)
    stream, synchronised = link.get_stream_timing(), link.get_sync_statistics()

    def build_train_command(**shape: int) -> str:
        arguments = ["train", "--channel", channel]
        for key, value in shape.items():
            arguments += [f"--{key}", str(value)]
        for key in WAVEFORM_KEYS:
            if getattr(settings, key) != getattr(Settings, key):
                arguments += [f"--{key.replace('_', '-')}", format_value(getattr(settings, key))]
        if link.takes_snr:
            arguments += ["--snr-db", format_value(snr_db)]
        if timeout != DEFAULT_TIMEOUT:
            arguments += ["--timeout", format_value(timeout)]
        return format_command(*arguments)

    uses, pilots = measurement.suggest_block_shape(result, Settings.bits)
    block_command = build_train_command(bits=Settings.bits, uses=uses, pilots=pilots)
    frame_command = result.frames and build_train_command(**result.frames.settings)
    if as_json:
        commands = {"suggestion": block_command, "frame_suggestion": frame_command}
        output = dataclasses.asdict(result) | stream | commands
        output |= {"synchroniser": synchronised} if synchronised else {}
        click.echo(json.dumps(output, default=lambda number: [number.real, number.imag]))
        return
    rows = list(_format_rows(result))
    if stream:
        rows.insert(1, ("Stream", STREAM_TEMPLATE.format(**stream)))
    if synchronised:
        from e2e_keras.waveform.synchroniser import describe_synchronisation

        rows.insert(
            1, ("Synchroniser", f"{describe_synchronisation(synchronised)} (medians of the bursts)")
        )
    for label, text in rows:
        click.echo(f"{label:<19}{text}")
    click.echo(f"\nTry:\n  {frame_command or block_command}")
    if frame_command:
        click.echo(f"Or, for short blocks that need no outer code:\n  {block_command}")


def _format_rows(result: measurement.ProbeResult) -> Iterator[tuple[str, str]]:
    kind = "real" if result.real_output else "complex"
    levels = f", quantised to {result.levels} levels" if result.levels else ""
    if result.levels == 1:
        levels = "; I never changes"
    samples = _format_count(result.received_length // (result.antennas or 1), f"{kind} sample")
    if result.antennas:
        samples = f"{result.antennas} × {samples}"
    yield "Output", f"{samples} for {result.length} uses{levels}"
    if result.response and len(result.antenna_snr_db) > 1:
        snrs = ("no signal" if snr is None else f"{snr:z.1f} dB" for snr in result.antenna_snr_db)
        yield "Antennas", f"{', '.join(snrs)}; the next lines describe the best antenna"
    if result.response:
        yield from _format_response_rows(result.response)
    else:
        yield (
            "Response",
            "no output follows the input's phase, so lag, gain and SNR cannot be measured. The "
            "link may detect only power, fade on every symbol, or be disconnected",
        )
    yield "DC offset", f"{result.dc_offset:.3g}" if result.dc_offset else "none found"
    yield (
        "Repeated noise",
        f"yes: {REPEATED_NOISE_WARNING}" if result.repeated_noise else "none found",
    )
    if result.frames:
        yield "Frames", f"would carry about {result.frames.bits_per_use:.2g} bits per use"
    else:
        yield "Frames", f"not suggested: {result.obstacle_to_frames}"
    totals = f"{result.blocks_sent:,} sent, and {result.frame_uses_sent:,} uses in frames"
    yield "Throughput", f"{result.blocks_per_second:,.0f} blocks/s ({totals})"


def _format_response_rows(response: LinkResponse) -> Iterator[tuple[str, str]]:
    if response.inverted:
        yield "Spectrum", "inverted, as when I and Q are swapped"
    if response.samples_per_use > 1:
        yield (
            "Sampling",
            f"{response.samples_per_use} samples per use; the lines below are for the best one",
        )
    if response.axis_deg is not None:
        angle = f"only the component along the axis at {response.axis_deg:z.0f}° is received"
        description = "Q is ignored" if abs(response.axis_deg) < I_AXIS_TOLERANCE_DEG else angle
        yield "Input", f"{description}; gain and SNR are for unit energy on one axis"
    yield "Lag", _format_count(response.lag, "use")
    gain = f"{response.gain_db:z.1f} dB"
    if response.fading < 0.9:
        gain += f" at {response.phase_deg:z.0f}°"
    fading = f"{response.fading:.0%} of the power varies from block to block"
    yield "Gain", f"{gain}; {fading if response.fading > 0.02 else 'steady'}"
    if response.frequency_offset:
        yield "Frequency offset", f"{response.frequency_offset:.2g} cycles per use"
    memory = _format_count(response.memory, "use") if response.memory else "none found"
    yield "Memory", memory + "; adjacent blocks interfere" * response.smears
    if response.distortion_db is None:
        yield "Nonlinearity", "none found"
    else:
        yield "Nonlinearity", f"distortion {response.distortion_db:.1f} dB relative to the signal"
    yield "SNR", f"{response.snr_db:z.1f} dB"
    bursts = "; errors will come in bursts" if response.correlation > 0.2 else ""
    yield "Block correlation", f"{response.correlation:.2f} between neighbours{bursts}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
