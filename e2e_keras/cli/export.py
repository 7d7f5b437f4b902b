"""`export`: a finished run in a form that a server or a radio can use."""

from pathlib import Path

import click

from e2e_keras.channels.naming import require_reopenable_channel
from e2e_keras.channels.open import open_link
from e2e_keras.cli.options import timeout_option
from e2e_keras.core import files
from e2e_keras.core.display import print_status
from e2e_keras.export.fixed_point import quantise_codebook
from e2e_keras.export.formats import FORMATS, TABLE_FORMATS, check_format
from e2e_keras.runs.directory import EXPORTS_DIRECTORY, Run


@click.command()
@click.argument("name")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="savedmodel",
    help="npz, mat and csv hold the codebook of short blocks; the others hold both networks.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory to create. For savedmodel, the parent of the numbered versions.  "
    "[default: exports/NAME/FORMAT, or saved_models/NAME]",
)
@click.option(
    "--fixed-point",
    type=click.IntRange(2, 16),
    metavar="BITS",
    help="Write the codebook as signed integers of this width, and measure the change in BLER.",
)
@click.option(
    "--channel",
    help="The link on which to measure the --fixed-point loss.  [default: the run's link]",
)
@click.option(
    "--blocks",
    type=click.IntRange(0),
    default=250_000,
    help="Blocks to send with each codebook, float and fixed-point; 0 skips the measurement.",
)
@timeout_option
def export(
    name: str,
    format_name: str,
    output: Path | None,
    fixed_point: int | None,
    channel: str | None,
    blocks: int,
    timeout: float,
) -> None:
    """Export the run NAME, after checking the export against its Keras models."""
    run = Run.open(name)
    check_format(format_name, run.settings.frame, fixed_point=bool(fixed_point))
    if fixed_point and format_name not in TABLE_FORMATS:
        raise click.UsageError(f"--fixed-point needs --format {', '.join(TABLE_FORMATS)}")
    if channel and not fixed_point:
        raise click.UsageError("--channel is for measuring the loss from --fixed-point")
    run.require_trained()
    if format_name == "savedmodel":
        output = output or run.export_directory
    else:
        output = output or EXPORTS_DIRECTORY / run.name / (
            f"{format_name}-{fixed_point}" if fixed_point else format_name
        )
        files.reject_existing_path(output)
    if fixed_point and blocks and not channel:
        channel = require_reopenable_channel(
            run.name, run.settings.channel, ", or skip the measurement with --blocks 0"
        )

    from e2e_keras import experiment
    from e2e_keras.export import radio, savedmodel

    transceiver, settings = experiment.load_modem(run), run.settings
    if format_name == "savedmodel":
        click.echo(f"Wrote {savedmodel.export(transceiver, output)}")
        return
    quantised_codebook = None
    if fixed_point and transceiver.codebook is not None:
        quantised_codebook = quantise_codebook(transceiver.codebook, fixed_point, settings)
        if channel and blocks:
            print_status(f"Measuring the loss: {2 * blocks:,} blocks will go through {channel}.")
            with open_link(channel, timeout=timeout, settings=settings) as link:
                snr_db = settings.middle_snr_db
                click.echo(
                    radio.measure_quantisation_loss(
                        transceiver, quantised_codebook, link, snr_db, blocks
                    )
                )
    radio.write(transceiver, format_name, output, settings.pilots, quantised_codebook)
    click.echo(f"Wrote {output}: {', '.join(sorted(path.name for path in output.iterdir()))}")
    if quantised_codebook:
        click.echo(
            f"Divide the integers by 2^{quantised_codebook.fraction_bits} to get the samples."
        )
