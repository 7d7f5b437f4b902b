"""The command line. Commands import TensorFlow only once their options have been accepted."""

import importlib
import signal
import sys
import threading
from typing import Any

import click

from e2e_keras.errors import UserError

# Each command is the function of its own name in the module given here.
COMMANDS = {
    "train": "train",
    "evaluate": "evaluate",
    "probe": "probe",
    "export": "export",
    "serve": "serve",
    "encode": "coding",
    "decode": "coding",
    "send": "transfer",
    "receive": "transfer",
    "sweep": "sweep",
    "reproduce": "reproduce",
}


class LazyCommandGroup(click.Group):
    """Loads a command when it is named, and turns expected failures into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"{__name__}.{COMMANDS[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            # sys.exit() removes unfinished files; SIGTERM's default action would leave them.
            previous_handler = signal.signal(
                signal.SIGTERM, lambda number, _: sys.exit(128 + number)
            )
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous_handler))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except (UserError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}".strip()) from error


@click.group(
    cls=LazyCommandGroup, context_settings={"show_default": True, "max_content_width": 100}
)
@click.version_option(package_name="e2e-keras")
def main() -> None:
    """Learn a radio transmitter and receiver through a link that cannot be differentiated."""
