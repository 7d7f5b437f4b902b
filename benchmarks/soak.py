"""Many clients at once, through version swaps, malformed requests and stalled clients."""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import psutil

from e2e_keras.core.units import to_iq
from e2e_keras.export.savedmodel import export
from e2e_keras.protocol.tensors import read_tensor, write_content
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings

# isort: split
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

MODEL_NAME = "default"


@contextmanager
def start_server(*arguments: object) -> Iterator[tuple[subprocess.Popen, list[str]]]:
    """Start `python -m arguments`. Yields the process and its addresses: gRPC, then REST."""
    command = [sys.executable, "-m", *map(str, arguments)]
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            addresses = re.findall(r"127\.0\.0\.1:\d+", process.stdout.readline())
            if not addresses:
                raise RuntimeError(f"{command} did not start")
            yield process, addresses
        finally:
            process.terminate()


def build_serve_arguments(base_directory: Path) -> tuple[object, ...]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ports = ("--port", 0, "--rest_api_port", listener.getsockname()[1])
    return (
        "e2e_keras",
        "serve",
        "--model_name",
        MODEL_NAME,
        "--model_base_path",
        base_directory,
        *ports,
    )


def build_request(signature: str, input_name: str, array: np.ndarray) -> PredictRequest:
    request = PredictRequest(model_spec={"name": MODEL_NAME, "signature_name": signature})
    write_content(request.inputs[input_name], array)
    return request


def build_malformed_requests(iq: np.ndarray) -> list[bytes]:
    oversized, truncated = build_request("decode", "iq", iq), build_request("decode", "iq", iq)
    oversized.inputs["iq"].tensor_content = b""
    oversized.inputs["iq"].tensor_shape.dim[0].size = 2**40
    truncated.inputs["iq"].tensor_content = b"123"
    requests = [
        oversized,
        truncated,
        PredictRequest(),
        build_request("other", "iq", iq),
        build_request("decode", "other", iq),
        build_request("decode", "iq", iq.ravel()),
        build_request("decode", "iq", iq * np.nan),
        build_request("decode", "iq", iq.astype(np.float64)),
        build_request("encode", "messages", np.array([-1], np.int32)),
    ]
    return [b"\xff" * 9, *(request.SerializeToString() for request in requests)]


@dataclass(frozen=True)
class SoakResult:
    request_count: int  # valid requests sent
    failure_count: (
        int  # valid requests that failed or got a wrong response, plus accepted invalid ones
    )
    version_count: int  # distinct model versions in the responses
    initial_mb: float  # the server's resident memory after the first swap
    final_mb: float  # the same after the last swap
    exit_code: int  # after SIGTERM


def _run_client(
    address: str,
    seed: int,
    codebooks: list[np.ndarray],
    served_versions: set[int],
    stop_event: threading.Event,
) -> tuple[int, int]:
    """Returns the request and failure counts. A response must match its request and version."""
    rng, request_count, failure_count = np.random.default_rng(seed), 0, 0
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        predict = PredictionServiceStub(channel).Predict
        while not stop_event.is_set():
            row_count = 10_000 if rng.random() < 0.01 else rng.integers(1, 600)
            messages = rng.integers(len(codebooks[0]), size=row_count, dtype=np.int32)
            request_count += 2
            try:
                response = predict(build_request("encode", "messages", messages), timeout=60)
                version = response.model_spec.version.value
                served_versions.add(version)
                iq = read_tensor(response.outputs["iq"])
                failure_count += not np.array_equal(iq, codebooks[version % 2][messages])
                response = predict(
                    build_request("decode", "iq", codebooks[1][messages]), timeout=60
                )
                failure_count += not np.array_equal(
                    read_tensor(response.outputs["messages"]), messages
                )
            except grpc.RpcError:
                failure_count += 1
    return request_count, failure_count


def _count_accepted(address: str, requests: list[bytes], count: int) -> int:
    accepted_count = 0
    with grpc.insecure_channel(address) as channel:
        predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        futures = (predict.future(requests[index % len(requests)]) for index in range(count))
        for future in futures:
            accepted_count += future.exception() is None
    return accepted_count


@contextmanager
def open_stalled_clients(address: str, reader_count: int, upload_count: int) -> Iterator[None]:
    """REST clients that never read a response of about 10 MB, or never finish an upload."""
    body = json.dumps({"signature_name": "encode", "inputs": [0] * 50_000}).encode()
    header = f"POST /v1/models/{MODEL_NAME}:predict HTTP/1.1\r\nHost: {address}\r\n"
    request = f"{header}Content-Length: {len(body)}\r\n\r\n".encode() + body
    host, port = address.split(":")
    with ExitStack() as stack:
        for payload in [request] * reader_count + [request[:1000]] * upload_count:
            connection = stack.enter_context(socket.create_connection((host, int(port)), 60))
            connection.sendall(payload)
            if payload is request:
                connection.recv(1)
        yield


def run_soak_test(
    modem: LearnedBlockTransceiver,
    seconds: float,
    client_count: int = 32,
    swap_count: int = 5,
    malformed_count: int = 1000,
    stalled_counts: tuple[int, int] = (20, 140),
) -> SoakResult:
    """Serve `modem` (default shape) for at least `seconds`. Even versions reverse its codebook."""
    reversed_table = build_transmitter(Settings(), modem.codebook[::-1, 1:])
    modems = [LearnedBlockTransceiver(reversed_table, modem.receiver, modem.bits), modem]
    codebooks = [to_iq(item.codebook) for item in modems]
    served_versions: set[int] = set()
    stop_event, resident_mb = threading.Event(), []
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(client_count + 1) as pool:
        base_directory = Path(directory, MODEL_NAME)
        exports = [export(item, Path(directory, "exports")) for item in modems]
        shutil.copytree(exports[1], base_directory / "1")
        with (
            start_server(*build_serve_arguments(base_directory)) as (process, (address, rest)),
            ExitStack() as stalls,
        ):
            futures = [
                pool.submit(_run_client, address, n, codebooks, served_versions, stop_event)
                for n in range(client_count)
            ]
            malformed, start, accepted_count = (
                build_malformed_requests(codebooks[1][:2]),
                time.monotonic(),
                0,
            )
            try:
                for version in range(2, swap_count + 2):
                    stalls.enter_context(open_stalled_clients(rest, *stalled_counts))
                    shutil.copytree(
                        exports[version % 2], base_directory / str(version)
                    )  # not atomically
                    accepted_count += _count_accepted(
                        address, malformed, malformed_count // swap_count
                    )
                    while (
                        version not in served_versions and time.monotonic() < start + seconds + 120
                    ):
                        time.sleep(0.05)
                    time.sleep(
                        max(0, start + seconds * (version - 1) / swap_count - time.monotonic())
                    )
                    resident_mb.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            finally:
                stop_event.set()
            request_count, failure_count = map(
                sum, zip(*(future.result() for future in futures), strict=True)
            )
    return SoakResult(
        request_count,
        failure_count + accepted_count,
        len(served_versions),
        resident_mb[0],
        resident_mb[-1],
        process.returncode,
    )
