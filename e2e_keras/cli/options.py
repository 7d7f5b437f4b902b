"""Options and wording that several commands share."""

import shlex
import shutil
import sys
from pathlib import Path

import click

from e2e_keras.channels.external.worker import DEFAULT_TIMEOUT, validate_timeout

timeout_option = click.option(
    "--timeout",
    type=float,
    callback=lambda context, option, seconds: validate_timeout(seconds),
    default=DEFAULT_TIMEOUT,
    metavar="SECONDS",
    help="How long your own link may take to return one batch.",
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Do the work on this Dask scheduler's workers."
)
workers_option = click.option(
    "--workers",
    type=click.IntRange(1, 256),
    show_default="one for each core",
    help="Local processes to start, without --scheduler. Each needs 1.5 GB of memory.",
)


def format_command(*arguments: object) -> str:
    """A command of this program, started the way that the user started it, quoted for a shell."""
    script = Path(sys.argv[0])
    if script.name == "cli.py" or script.parts[-2:] == ("e2e_keras", "__main__.py"):
        program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    else:
        program = [find_script("e2e-keras")]
    return shlex.join([*program, *map(str, arguments)])


def find_script(name: str) -> str:
    """How to start a script of this Python environment, which need not be activated."""
    path = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(path) or not path.exists():
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
