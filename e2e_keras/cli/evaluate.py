"""The `evaluate` command: error rates and GMI with their intervals, against the baselines."""

import json
import sys
from concurrent.futures import Executor
from contextlib import ExitStack, redirect_stdout

import click

from e2e_keras.channels.naming import require_reopenable_channel
from e2e_keras.cli.options import scheduler_option, timeout_option
from e2e_keras.runs.directory import Run
from e2e_keras.runtime import cluster
from e2e_keras.settings import parse_snr_grid

BLOCK_COUNT = click.IntRange(1, 10**13)


@click.command()
@click.argument("name")
@click.option(
    "--snr-db",
    metavar="SNRS",
    help="Es/N0 per channel use, as one value (10), a list (0,10,20) or FIRST:LAST:STEP.  "
    "[default: around the training SNR]",
)
@click.option(
    "--channel",
    help="The link to measure on. You must name it again if it runs your code or opens a "
    "connection.  [default: the run's link]",
)
@click.option("--blocks", type=BLOCK_COUNT, metavar="N", help="Send exactly N blocks at each SNR.")
@click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="FRACTION",
    help="Stop at each SNR once the 95% interval is within this fraction of the BLER or GMI.  "
    "[default: 0.01 at the verdict's SNR, 0.05 elsewhere; for frames, 0.002 and 0.01]",
)
@click.option("--max-blocks", type=BLOCK_COUNT, metavar="N", help="Send at most N blocks in total.")
@click.option(
    "--against",
    multiple=True,
    metavar="MODEM",
    help="Add your own modem as a baseline: a codebook file, or FILE.py:OBJECT with the methods "
    "encode and decode (encode and llr for frames). May be repeated.",
)
@click.option(
    "--code-rate",
    type=float,
    metavar="R",
    help="For frames, also send 5G LDPC codewords of this rate.",
)
@click.option(
    "--code-length",
    type=int,
    metavar="N",
    help="The length of an LDPC codeword, in bits.  [default: 8192]",
)
@click.option(
    "--no-baselines", is_flag=True, help="Measure only the learned pair and any --against modems."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@scheduler_option
@timeout_option
def evaluate(
    name: str,
    snr_db: str | None,
    channel: str | None,
    blocks: int | None,
    precision: float | None,
    max_blocks: int | None,
    against: tuple[str, ...],
    code_rate: float | None,
    code_length: int | None,
    no_baselines: bool,
    as_json: bool,
    scheduler: str | None,
    timeout: float,
) -> None:
    """Measure the BLER or GMI and the BER of run NAME, and compare them with the baselines."""
    if blocks and precision:
        raise click.UsageError("give --blocks or --precision, not both")
    snrs = None if snr_db is None else parse_snr_grid(snr_db)
    run = Run.open(name)
    run.require_trained()
    if channel is None:  # this can fail, so resolve it before TensorFlow loads
        channel = require_reopenable_channel(run.name, run.settings.channel)

    from e2e_keras.evaluation.options import EvaluationOptions
    from e2e_keras.schemes import get_scheme

    # Check the options before connecting; only the executor's presence matters.
    executor = Executor() if scheduler else None
    options = EvaluationOptions(code_rate=code_rate, code_length=code_length, executor=executor)
    get_scheme(run.settings).metric.apply_options(options)
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # a link's prints would corrupt --json
        client = stack.enter_context(cluster.connect_client(scheduler)) if scheduler else None
        from e2e_keras import experiment
        from e2e_keras.evaluation.report.tables import format_summary

        result, page = experiment.evaluate(
            run,
            channel=channel,
            timeout=timeout,
            snrs=snrs,
            executor=client.get_executor(pure=False) if client else None,
            blocks=blocks,
            precision=precision,
            max_blocks=max_blocks,
            baselines=not no_baselines,
            against=against,
            code_rate=code_rate,
            code_length=code_length,
        )
    click.echo(f"Report: {page}\n", err=as_json)
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else format_summary(result))
