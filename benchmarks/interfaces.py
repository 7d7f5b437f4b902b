"""Frames through every interface, for several frame lengths and constellation sizes.

Weights do not change the time, so the models are not trained. They have the networks that a link
with memory gets.
"""

import ctypes
import http.client
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import grpc
import numpy as np

from benchmarks.commands import measure_command
from benchmarks.soak import MODEL_NAME, build_request, build_serve_arguments, start_server
from e2e_keras import experiment
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.export import c, savedmodel
from e2e_keras.protocol.tensors import read_tensor
from e2e_keras.runs.directory import Run
from e2e_keras.runs.store import save_models
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import build_full_receiver
from e2e_keras.schemes.single_carrier.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings
from e2e_keras.transceivers.networks import KerasTransceiver

# isort: split
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

FRAME_LENGTHS, BIT_COUNTS, MEMORY_USES = (64, 1024, 8192), (2, 6, 10), 2
MESSAGES_PER_CALL, MESSAGES_PER_FILE, TIMED_CALL_COUNT = 2**16, 2**20, 3
INPUT_NAMES = {"encode": "messages", "decode_soft": "iq"}
OUTPUT_NAMES = {"encode": "iq", "decode_soft": "llr"}

Call = Callable[[str, np.ndarray], np.ndarray]  # a signature's name and input to its output


def create_run(frame: int, bits: int) -> KerasTransceiver:
    """Create the run and the export `MODEL_NAME` in the working directory."""
    settings = Settings("awgn", bits=bits, uses=1, pilots=0, frame=frame)
    link, rng = ChannelProfile((frame,), 1, memory=MEMORY_USES), np.random.default_rng(0)
    transmitter, receiver = (
        build_transmitter(settings, link, frame),
        build_full_receiver(settings, link),
    )
    for model in (transmitter, receiver):
        for weight in model.trainable_weights:
            weight.assign_add(rng.normal(0, 0.1, weight.shape).astype(np.float32))
    stored = Run.create(MODEL_NAME, settings)
    save_models(stored.folder, transmitter=transmitter, receiver=receiver)
    stored.save_training_record(
        None, [{"step": 0, "blocks_sent": 0, "seconds": 0.0, "bler": None, "scalars": {}}], []
    )
    modem = experiment.load(MODEL_NAME)
    savedmodel.export(modem, stored.export_directory)
    return modem


def build_python_call(modem: KerasTransceiver) -> Call:
    def call(signature: str, inputs: np.ndarray) -> np.ndarray:
        return to_iq(modem.encode(inputs)) if signature == "encode" else modem.llr(from_iq(inputs))

    return call


def build_grpc_call(address: str) -> Call:
    options = [("grpc.max_receive_message_length", -1)]
    predict = PredictionServiceStub(grpc.insecure_channel(address, options)).Predict

    def call(signature: str, inputs: np.ndarray) -> np.ndarray:
        response = predict(build_request(signature, INPUT_NAMES[signature], inputs))
        return read_tensor(response.outputs[OUTPUT_NAMES[signature]])

    return call


def build_rest_call(address: str) -> Call:
    def call(signature: str, inputs: np.ndarray) -> np.ndarray:
        request = {"signature_name": signature, "inputs": {INPUT_NAMES[signature]: inputs.tolist()}}
        connection = http.client.HTTPConnection(address)
        connection.request("POST", f"/v1/models/{MODEL_NAME}:predict", json.dumps(request))
        return np.array(json.load(connection.getresponse())["outputs"])

    return call


def build_c_call(modem: KerasTransceiver, directory: Path) -> Call:
    c.generate_sources(modem, directory)
    (directory / "size.c").write_text(
        '#include "modem.h"\nconst long workspace = MODEM_WORKSPACE;\n'
    )
    command = "cc -std=c99 -O2 -shared -fPIC -o modem.so modem.c size.c -lm"
    subprocess.run(command.split(), cwd=directory, check=True)
    library = ctypes.CDLL(str(directory / "modem.so"))
    workspace = np.empty(ctypes.c_long.in_dll(library, "workspace").value, np.float32)

    def call(signature: str, inputs: np.ndarray) -> np.ndarray:
        is_encoder = signature == "encode"
        function = library.modem_encode if is_encoder else library.modem_llr
        results = np.empty((*inputs.shape[:2], 2 if is_encoder else modem.bits), np.float32)
        for row, result in zip(inputs, results, strict=True):
            function(row.ctypes, result.ctypes, workspace.ctypes)
        return results

    return call


def measure_message_time_us(
    call: Call, signature: str, inputs: np.ndarray, expected: np.ndarray
) -> float:
    """The time per message in the fastest call after a warm-up."""
    np.testing.assert_allclose(call(signature, inputs), expected, atol=0.05)
    durations = []
    for _ in range(TIMED_CALL_COUNT):
        start = time.perf_counter()
        call(signature, inputs)
        durations.append(time.perf_counter() - start)
    return 1e6 * min(durations) / MESSAGES_PER_CALL


def measure_rows(frame: int, bits: int, directory: Path) -> dict[str, str]:
    modem, rng = create_run(frame, bits), np.random.default_rng(0)
    np.save("messages.npy", rng.integers(2**bits, size=MESSAGES_PER_FILE))
    commands = {
        "encode": measure_command(
            directory, "encode", MODEL_NAME, "-i", "messages.npy", "-o", "sent.cf32"
        ),
        "decode_soft": measure_command(
            directory, "decode", MODEL_NAME, "sent.cf32", "--show", "llr"
        ),
    }
    inputs, lines = (
        rng.integers(2**bits, size=(MESSAGES_PER_CALL // frame, frame), dtype=np.int32),
        {},
    )
    with start_server(*build_serve_arguments(directory / "saved_models" / MODEL_NAME)) as (
        _,
        (grpc_address, rest_address),
    ):
        calls = [
            build_python_call(modem),
            build_grpc_call(grpc_address),
            build_rest_call(rest_address),
            build_c_call(modem, directory),
        ]
        for signature, usage in commands.items():
            expected = np.ascontiguousarray(calls[0](signature, inputs))
            cells = [
                f"{measure_message_time_us(call, signature, inputs, expected):#.3g}"
                for call in calls
            ]
            cells.append(f"{usage.seconds:.1f} s, {usage.peak_mb:,.0f} MB")
            lines[signature] = f"| {frame:,} | {bits} | {' | '.join(cells)} |"
            inputs = expected
    print(*lines.values(), sep="\n", file=sys.stderr, flush=True)
    return lines


def build_tables() -> dict[str, str]:
    header = ["| Frame | Bits | Python | gRPC | REST | C | CLI |", "|--:|--:|--:|--:|--:|--:|--:|"]
    lines = {signature: list(header) for signature in INPUT_NAMES}
    for bits, frame in itertools.product(BIT_COUNTS, FRAME_LENGTHS):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            for signature, line in measure_rows(frame, bits, Path(directory)).items():
                lines[signature].append(line)
    return {f"interfaces_{signature}": "\n".join(rows) for signature, rows in lines.items()}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
