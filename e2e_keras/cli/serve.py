"""The `serve` command. Its flags are spelled as TF Serving's."""

import logging
import signal
import threading
from pathlib import Path

import click

from e2e_keras.runs.directory import SAVED_MODELS_DIRECTORY

PORT = click.IntRange(0, 65535)
GRPC_PORT, REST_PORT = 8500, 8501


@click.command()
@click.option("--port", type=PORT, help=f"gRPC port; 0 picks a free port.  [default: {GRPC_PORT}]")
@click.option(
    "--rest_api_port",
    type=PORT,
    help=f"REST and metrics port; 0 turns them off.  [default: {REST_PORT}, or off with --port]",
)
@click.option(
    "--host", default="127.0.0.1", help="Address to listen on. Clients are not authenticated."
)
@click.option("--model_name", help="Serve only this model.")
@click.option(
    "--model_base_path",
    type=click.Path(path_type=Path),
    help="Directory of that model's numbered versions.  [default: saved_models/NAME]",
)
@click.option(
    "--model_config_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TF Serving model configuration, for version policies and labels.",
)
@click.option(
    "--model_config_file_poll_wait_seconds",
    "poll_seconds",
    type=click.IntRange(0),
    default=0,
    help="Seconds between reads of --model_config_file; 0 reads it once.",
)
def serve(
    port: int | None,
    rest_api_port: int | None,
    host: str,
    model_name: str | None,
    model_base_path: Path | None,
    model_config_file: Path | None,
    poll_seconds: int,
) -> None:
    """Serve saved_models/ over TF Serving's protocol."""
    from e2e_keras.serving import config

    if not host:
        raise click.UsageError("--host is empty; 0.0.0.0 means every interface")
    if model_config_file and (model_name or model_base_path):
        raise click.UsageError("--model_config_file replaces --model_name and --model_base_path")
    if poll_seconds and not model_config_file:
        raise click.UsageError("--model_config_file_poll_wait_seconds needs --model_config_file")
    if model_config_file:
        source = config.watch_config_file(model_config_file, poll_seconds)
    elif model_name or model_base_path:
        name = model_name or "default"
        source = config.watch_model(name, model_base_path or SAVED_MODELS_DIRECTORY / name)
    else:
        source = config.watch_directory(SAVED_MODELS_DIRECTORY)
    if port is None:
        port, rest_api_port = GRPC_PORT, REST_PORT if rest_api_port is None else rest_api_port

    from e2e_keras.serving.server import Server

    log = logging.getLogger("e2e_keras.serving")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    with Server(source, port=port, rest_port=rest_api_port or None, host=host) as server:
        stop = threading.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop.set())
        rest = f", REST on http://{server.rest_address}" if server.rest_address else ""
        click.echo(f"Listening: gRPC on {server.address}{rest}. Ctrl-C stops the server.")
        while not stop.wait(0.2):  # a signal delivered to another thread does not end the wait
            pass
        log.info("finishing the requests in progress")
