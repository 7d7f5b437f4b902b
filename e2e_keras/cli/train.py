"""The `train` command."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from e2e_keras.channels.link import Link
from e2e_keras.channels.naming import require_reopenable_channel
from e2e_keras.channels.open import DEFAULT_TIMEOUT, is_external_channel, open_link
from e2e_keras.cli.options import find_script, format_command, timeout_option
from e2e_keras.core.display import print_status
from e2e_keras.errors import DivergenceError, UserError
from e2e_keras.runs.directory import Run
from e2e_keras.runs.selection import open_run_for_training
from e2e_keras.settings import (
    CHOICES,
    KEYS,
    LIMITS,
    WAVEFORM_KEYS,
    Settings,
    format_value,
    read_options,
)

if TYPE_CHECKING:
    from e2e_keras.evaluation import Evaluation

INTERRUPTED_EXIT_STATUS = 130  # the exit status that a shell reports after Ctrl-C


def _build_setting_option(key: str, text: str, **attributes: Any) -> Callable:
    """The option for a field of `Settings`. It is None unless the user gives it."""
    if key in CHOICES:
        attributes["type"] = click.Choice(CHOICES[key])
    if key in LIMITS:
        text = text.format(*LIMITS[key])
    if (default := getattr(Settings, key)) is not None:
        text += f"  [default: {format_value(default)}]"
    return click.option(f"--{key.replace('_', '-')}", help=text, **attributes)


@click.command()
@click.option(
    "--name",
    help="The run's name. It is stored in runs/NAME and exported to saved_models/NAME.  "
    "[default: run-1, run-2, ...]",
)
@_build_setting_option(
    "channel",
    "The link to train on: awgn, rayleigh, rician, multipath, FILE.py:FUNCTION, MODULE:FUNCTION, "
    "FILE.toml, exec:COMMAND, zmq or capture:sent=FILE,received=FILE.",
    metavar="LINK",
)
@_build_setting_option("bits", "Bits in a message, from {} to {}.", type=int)
@_build_setting_option(
    "uses", "Channel uses (complex symbols) for each message, from {} to {}.", type=int
)
@_build_setting_option(
    "frame", "Messages in a block, from {} to {}. Above 1, the block is a frame.", type=int
)
@_build_setting_option("pilots", "Known symbols at the start of a block, from {} to {}.", type=int)
@_build_setting_option("snr_db", "Es/N0 per channel use, or a range such as 0:20.", metavar="DB")
@_build_setting_option(
    "power",
    "Limit the mean energy per use to 1 in every block, or only on average over blocks.  "
    "[default: block; average for frames]",
)
@_build_setting_option(
    "peak_db",
    "Also limit the peak power of every symbol and sample, in dB above unit energy.",
    type=float,
    metavar="DB",
)
@_build_setting_option(
    "samples_per_symbol",
    "Samples per symbol, from {} to {}. Above 1, the link receives pulse-shaped samples and may "
    "add a delay, a carrier offset and a clock offset, as two radios do.",
    type=int,
)
@_build_setting_option(
    "roll_off", "Roll-off of the root-raised-cosine pulses, from {} to {}.", type=float
)
@_build_setting_option("trainer", "The learning algorithm.")
@_build_setting_option("networks", "Which networks --trainer alternating uses.")
@_build_setting_option(
    "budget", "The most blocks that training may send through the link.", type=int, metavar="BLOCKS"
)
@_build_setting_option("seed", "The same seed gives the same model.", type=int)
@_build_setting_option(
    "init", "Start from this run's models, with its bits, uses, pilots and frame.", metavar="NAME"
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file of the options above. The command line overrides it.",
)
@click.option("--resume", is_flag=True, help="Continue an interrupted run of the same command.")
@click.option("--no-evaluate", is_flag=True, help="Stop after the export.")
@click.option(
    "--max-blocks",
    type=click.IntRange(1),
    metavar="BLOCKS",
    help="The most blocks that the evaluation may send through the link.",
)
@timeout_option
def train(
    config: Path | None,
    resume: bool,
    no_evaluate: bool,
    max_blocks: int | None,
    timeout: float,
    **options: Any,
) -> None:
    """Learn a transmitter and receiver, then export, evaluate and report them."""
    values = read_options(config, ["name", *KEYS]) if config else {}
    values |= {key: value for key, value in options.items() if value is not None}
    run = None
    try:
        with (
            open_run_for_training(
                values.pop("name", None), values, resume=resume, log=print_status
            ) as run,
            open_link(
                values.get("channel") or require_reopenable_channel(run.name, run.settings.channel),
                timeout=timeout,
                settings=run.settings,
            ) as link,
        ):
            from e2e_keras.experiment import complete_run, suggest_frames_for_run

            outcome = complete_run(
                run, link, should_evaluate=not no_evaluate, max_blocks=max_blocks
            )
            advice = _format_frame_suggestion(
                run.settings, suggest_frames_for_run(run, link), link, timeout
            )
    except KeyboardInterrupt:
        print_status(f"\nStopped{_describe_saved_work(run)}")
        raise SystemExit(INTERRUPTED_EXIT_STATUS) from None
    except DivergenceError as error:  # resuming would only reach the same point again
        raise UserError(f"{error}{_describe_saved_work(run, 'try another --seed')}") from error
    except (UserError, OSError) as error:
        raise UserError(f"{error}{_describe_saved_work(run)}") from error
    click.echo(_format_summary(run, advice, *outcome or ()))


def _describe_saved_work(
    run: Run | None, advice: str = "repeat the command with --resume to continue"
) -> str:
    if run is None or not run.folder.exists():
        return ""
    return f". The work so far is kept in {run.folder}; {advice}."


def _format_frame_suggestion(
    settings: Settings, shape: dict[str, int] | None, link: Link, timeout: float
) -> list[str]:
    """Lines that suggest a `train` command for frames of this `shape`, on the same link."""
    if shape is None:
        return []
    limits = {"snr_db": settings.snr_db if link.takes_snr else None, "peak_db": settings.peak_db}
    values = {"channel": settings.channel, **shape, **limits}
    values |= {key: value for key, value in settings.to_record().items() if key in WAVEFORM_KEYS}
    values["timeout"] = None if timeout == DEFAULT_TIMEOUT else timeout
    arguments = [
        word
        for key, value in values.items()
        if value is not None
        for word in (f"--{key.replace('_', '-')}", format_value(value))
    ]
    return [
        "\nThis link would suit frames with an outer code:",
        f"  {format_command('train', *arguments)}",
    ]


def _format_summary(
    run: Run, advice: list[str], result: Evaluation | None = None, page: Path | None = None
) -> str:
    """The text that ends `train`: the files written, the next commands and the result."""
    from e2e_keras.protocol.model_repository import list_versions

    last_entry, error_log = run.read_history()[-1], run.read_error_log()
    link = ["--channel", run.settings.channel] if is_external_channel(run.settings.channel) else []
    tensorboard = [find_script("tensorboard"), "--logdir", str(run.folder / "tensorboard")]
    sent = f"{last_entry['blocks_sent']:,} {run.settings.unit}"
    lines = [
        f"\nTrained {run.name} on {sent} in {last_entry['seconds']:.0f} s.",
        *run.read_remarks(),
        *([f"At the end of training, {error_log}."] if error_log else []),
        "\nFiles:",
        f"  run     {run.folder}",
        f"  export  {run.export_directory / str(max(list_versions(run.export_directory)))}",
        *([f"  report  {page}"] if result else []),
        "\nNext:",
        f"  {format_command('evaluate', run.name, *link)}",
        f"  {format_command('serve')}",
        f"  {shlex.join(tensorboard)}",
        *advice,
    ]
    if result:
        lines += [f"\n{result.point.describe_result()}", *result.notes, str(result.verdict)]
    return "\n".join(lines)
