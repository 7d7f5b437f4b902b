"""A program in any language as a link, over its standard input and output.

The program first prints a greeting line, then responds to requests until its input ends. Every
number is little-endian, and samples are float32 I, Q pairs, block after block.

    greeting  "e2e-link 1", then " snr" if it obeys snr_db, " antennas=K" if it has K, and "\\n"
    request   uint32 blocks, uint32 length, uint32 seed, float32 snr_db, samples
    response  uint32 blocks, uint32 length, samples

With antennas, a block's response is K runs of `length` samples, one antenna after another.
"""

import math
import os
import re
import shlex
import signal
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from e2e_keras.channels.external.worker import (
    DEFAULT_TIMEOUT,
    DaemonWorker,
    make_timeout_error,
    validate_timeout,
)
from e2e_keras.channels.link import Link
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError, UserError

GREETING = re.compile(rb"e2e-link 1(?P<snr> snr)?(?: antennas=(?P<antennas>[1-9]\d?))?")
REQUEST_HEADER, RESPONSE_HEADER = struct.Struct("<IIIf"), struct.Struct("<II")
SAMPLE_DTYPE = np.dtype("<c8")
MAX_RESPONSE_LENGTH, MAX_SAMPLES_PER_USE = 65_536, 32  # the larger limit applies
EXIT_TIMEOUT_SECONDS = 2


class ProcessLink(Link):
    """Runs `command`, without a shell, in the directory `directory`, as the TOML key is named."""

    def __init__(
        self, command: str, directory: Path = Path(), timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.name, self.timeout = f"the program {command!r}", validate_timeout(timeout)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                # Windows parses a command line itself, and its backslashes are not escapes.
                command if sys.platform == "win32" else shlex.split(command),
                cwd=str(directory),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,  # so that its own children can be killed with it
            )
        except (OSError, ValueError, IndexError) as error:
            self._stderr.close()
            raise UserError(f"cannot start {self.name}: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout
        # Two threads, since a program may start its response before it has read the whole request.
        self._writer, self._reader = DaemonWorker(), DaemonWorker()
        greeting = self._wait_for(self._read_greeting, "it must print a greeting line and flush")
        self.takes_snr = bool(greeting["snr"])
        self._antenna_axis = (int(greeting["antennas"]),) if greeting["antennas"] else ()

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> np.ndarray:
        if self._stderr.closed:
            raise LinkError(f"{self.name} has been stopped")
        header = REQUEST_HEADER.pack(*blocks.shape, seed[0], snr_db)
        request = header + blocks.astype(SAMPLE_DTYPE).tobytes()
        self._writer.submit_call(lambda: (self._stdin.write(request), self._stdin.flush()))
        return self._wait_for(
            lambda: self._read_response(*blocks.shape),
            "it must write every sample that its header counts and flush; "
            "raise timeout if it is slow",
        )

    def _wait_for[Result](self, read: Callable[[], Result], advice: str) -> Result:
        try:
            return self._reader.submit_call(read).result(self.timeout)
        except BaseException as error:
            self._kill_process()  # a late response would be read as that of the next request
            if isinstance(error, TimeoutError):
                raise make_timeout_error(self.name, self.timeout, advice) from None
            raise

    def _read_greeting(self) -> re.Match[bytes]:
        line = self._stdout.readline(80)
        if not line:
            raise self._make_exit_error()
        if not (greeting := GREETING.fullmatch(line.strip())):
            raise LinkError(
                f"{self.name} must first print 'e2e-link 1' or 'e2e-link 1 snr', and may add "
                f"' antennas=K' for K from 1 to 99; got {line!r}"
            )
        return greeting

    def _read_response(self, sent_count: int, use_count: int) -> np.ndarray:
        block_count, length = RESPONSE_HEADER.unpack(self._read_bytes(RESPONSE_HEADER.size))
        max_length = max(MAX_RESPONSE_LENGTH, MAX_SAMPLES_PER_USE * use_count)
        if block_count != sent_count or not 0 < length <= max_length:
            raise LinkError(
                f"{self.name} responded to {sent_count:,} blocks with {block_count:,} of "
                f"{length:,} samples; it may have printed text on its standard output, or too "
                "many samples in its last response"
            )
        shape = block_count, *self._antenna_axis, length
        data = self._read_bytes(math.prod(shape) * SAMPLE_DTYPE.itemsize)
        return np.frombuffer(data, SAMPLE_DTYPE).reshape(shape)

    def _read_bytes(self, size: int) -> bytes:
        data = self._stdout.read(size)
        if len(data) < size:
            raise self._make_exit_error()
        return data

    def _make_exit_error(self) -> LinkError:
        status = self._process.wait()
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 400))
        tail = " ".join(self._stderr.read().decode(errors="replace").split())
        return LinkError(f"{self.name} ended with status {status}" + (f": {tail}" if tail else ""))

    def close(self) -> None:
        self._writer.submit_call(self._stdin.close)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        self._kill_process()

    def _kill_process(self) -> None:
        if self._stderr.closed:
            return
        if os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):  # the whole group has ended
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for worker, pipe in ((self._writer, self._stdin), (self._reader, self._stdout)):
            worker.submit_call(pipe.close)
            worker.close()
        self._stderr.close()
