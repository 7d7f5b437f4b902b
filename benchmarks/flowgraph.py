"""Start the example flowgraph, for benchmarks and tests."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PYTHON = Path("/usr/bin/python3")  # the interpreter that the system's GNU Radio is built for
EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "flowgraph.py"


def is_gnu_radio_installed() -> bool:
    command = [PYTHON, "-c", "import gnuradio"]
    return PYTHON.exists() and subprocess.run(command, capture_output=True).returncode == 0


def find_free_addresses() -> list[str]:
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        return [f"tcp://127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]


@contextmanager
def start_flowgraph(*options: str) -> Iterator[str]:
    """Start the example on free loopback ports, and yield its --channel."""
    send, receive = find_free_addresses()
    command = [PYTHON, EXAMPLE, "--send", send, "--receive", receive, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout and process.stdout.readline().startswith("Ready")
            yield f"zmq:send={send},receive={receive}"
        finally:
            process.kill()
