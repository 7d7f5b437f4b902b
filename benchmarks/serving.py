"""The embedded server beside a plain one, and local calls beside the SavedModel's.

python -m benchmarks.serving [SOAK_SECONDS]
"""

import contextlib
import http.client
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from benchmarks.commands import train_default_run
from benchmarks.soak import (
    MODEL_NAME,
    build_request,
    build_serve_arguments,
    run_soak_test,
    start_server,
)
from benchmarks.table import Comparison, format_comparisons
from e2e_keras import experiment
from e2e_keras.backend import tf
from e2e_keras.core.units import Blocks, to_iq
from e2e_keras.protocol.tensors import read_tensor
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver

# isort: split
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

PLAIN_BASELINE = "a plain server on `tf.saved_model.load`"
REPLAY_BASELINE = "Python's gRPC, returning a stored reply"
SAVED_MODEL_BASELINE = "calling the SavedModel from Python"
ROUND_COUNT = 5
MIN_ENCODE_COUNT = 40  # per round: on a virtual machine, page faults dominate the first calls

Call = Callable[[], np.ndarray]


def compare_calls(
    workload: str,
    baseline_name: str,
    calls: list[Call],
    repeat_count: int,
    target_ratio: float | None,
) -> Comparison:
    """Median times of our call and the baseline's, interleaved, if their outputs agree."""
    output, baseline_output = (call() for call in calls)
    if np.mean(output == baseline_output) < 0.9999:  # rounding may flip a near tie
        raise RuntimeError(f"{workload}: the outputs differ")
    durations_ms: list[list[float]] = [[], []]
    for _ in range(ROUND_COUNT):
        for call, call_durations_ms in zip(calls, durations_ms, strict=True):
            for _ in range(repeat_count):
                start = time.perf_counter()
                call()
                call_durations_ms.append(1e3 * (time.perf_counter() - start))
    return Comparison(
        workload, baseline_name, *map(statistics.median, durations_ms), "ms", target_ratio, False
    )


def simulate_received(modem: LearnedBlockTransceiver, block_count: int) -> Blocks:
    rng = np.random.default_rng(0)
    transmitted = modem.encode(rng.integers(2**modem.bits, size=block_count))
    fade, noise = (
        rng.normal(size=(block_count, n, 2)) @ [1, 1j] / 2**0.5 for n in (1, modem.length)
    )
    return (fade * transmitted + 0.1**0.5 * noise).astype(np.complex64)


def build_grpc_call(address: str, iq: np.ndarray) -> Call:
    predict = PredictionServiceStub(grpc.insecure_channel(address)).Predict
    request = build_request("decode", "iq", iq)
    return lambda: read_tensor(predict(request).outputs["messages"])


def build_rest_call(address: str, iq: np.ndarray) -> Call:
    connection = http.client.HTTPConnection(address)
    body = json.dumps({"signature_name": "decode", "inputs": {"iq": iq.tolist()}}).encode()

    def call() -> np.ndarray:
        connection.request("POST", f"/v1/models/{MODEL_NAME}:predict", body)
        return np.array(json.load(connection.getresponse())["outputs"]["messages"])

    return call


def compare_servers(modem: LearnedBlockTransceiver, directory: Path) -> list[Comparison]:
    cases = [
        ("gRPC `decode` of one block", build_grpc_call, 1, 400, 2),
        ("gRPC `decode` of 65,536 blocks in a request", build_grpc_call, 65_536, 8, 2),
        ("REST `decode` of one block", build_rest_call, 1, 200, None),
        ("REST `decode` of 4,096 blocks in a request", build_rest_call, 4096, 3, None),
    ]
    rows = []
    with (
        start_server(*build_serve_arguments(directory.parent)) as (_, embedded),
        start_server("benchmarks.plain_server", directory) as (_, plain),
    ):
        for workload, connect, block_count, repeat_count, target_ratio in cases:
            iq = to_iq(simulate_received(modem, block_count))
            calls = [
                connect(addresses[connect is build_rest_call], iq)
                for addresses in (embedded, plain)
            ]
            rows.append(compare_calls(workload, PLAIN_BASELINE, calls, repeat_count, target_ratio))
        rows.insert(0, compare_with_replay(embedded[0], to_iq(simulate_received(modem, 1))))
    return rows


def compare_with_replay(embedded: str, iq: np.ndarray) -> Comparison:
    """The replay server gives a lower bound on the latency of any `grpc.server`."""
    predict = PredictionServiceStub(grpc.insecure_channel(embedded)).Predict
    response = predict(build_request("decode", "iq", iq)).SerializeToString()
    with start_server("benchmarks.replay_server", response.hex()) as (_, (replay,)):
        calls = [build_grpc_call(address, iq) for address in (embedded, replay)]
        return compare_calls("gRPC `decode` of one block", REPLAY_BASELINE, calls, 400, None)


def compare_local_calls(modem: LearnedBlockTransceiver, directory: Path) -> list[Comparison]:
    model = tf.saved_model.load(str(directory))

    def call_saved_model(
        signature: str, output: str, array: np.ndarray, chunk_size: int
    ) -> np.ndarray:
        function = model.signatures[signature]
        parts = [
            function(tf.constant(array[offset : offset + chunk_size]))[output].numpy()
            for offset in range(0, len(array), chunk_size)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def select_fastest_call(signature: str, output: str, array: np.ndarray) -> Call:
        """Give the SavedModel the chunk size at which it is fastest."""
        sizes = (len(array), 65_536, 8192, 1024)
        calls = [partial(call_saved_model, signature, output, array, size) for size in sizes]
        calls[-1]()
        return min(calls, key=partial(timeit.timeit, number=1))

    def compare_methods(title: str, block_count: int, repeat_count: int) -> list[Comparison]:
        messages = np.random.default_rng(0).integers(
            2**modem.bits, size=block_count, dtype=np.int32
        )
        received = simulate_received(modem, block_count)
        encoders = [
            lambda: to_iq(modem.encode(messages)),
            select_fastest_call("encode", "iq", messages),
        ]
        decoders = [
            lambda: modem.decode(received),
            select_fastest_call("decode", "messages", to_iq(received)),
        ]
        deciders = [lambda: modem.decide(received).messages, decoders[1]]
        cases = [
            ("`encode`", encoders, max(repeat_count, MIN_ENCODE_COUNT), 2),
            ("`decode`", decoders, repeat_count, 2),
            ("`decide` (with confidence)", deciders, repeat_count, None),
        ]
        return [
            compare_calls(f"Local {method} of {title}", SAVED_MODEL_BASELINE, *arguments)
            for method, *arguments in cases
        ]

    return compare_methods("one block", 1, 200) + compare_methods("1,000,000 blocks", 10**6, 1)


def compare_soak_memory(modem: LearnedBlockTransceiver, seconds: float) -> Comparison:
    result = run_soak_test(modem, seconds)
    if result.failure_count or result.version_count != 6:
        raise RuntimeError(f"the soak failed: {result}")
    workload = (
        f"Server memory after {seconds:g} s of 32 clients, 5 version swaps, 1,000 malformed "
        "requests and 800 stalled REST clients "
        f"({result.failure_count} of {result.request_count:,} good requests failed or were wrong)"
    )
    final_mb, initial_mb = result.final_mb, result.initial_mb
    return Comparison(
        workload, "itself after the first swap", final_mb, initial_mb, "MB", 0.95, False
    )


def build_tables(soak_seconds: float = 60) -> dict[str, str]:
    directory = train_default_run() / "saved_models" / MODEL_NAME / "1"
    with contextlib.chdir(train_default_run()):
        modem = experiment.load(MODEL_NAME)
    assert isinstance(modem, LearnedBlockTransceiver)
    rows = [
        *compare_servers(modem, directory),
        compare_soak_memory(modem, soak_seconds),
        *compare_local_calls(modem, directory),
    ]
    return {"serving": format_comparisons(rows)}


if __name__ == "__main__":
    print(*build_tables(*map(float, sys.argv[1:])).values())
