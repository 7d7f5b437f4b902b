"""The embedded server's limits on size, queueing and time, and its handling of cancellation."""

import gc
import json
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from e2e_keras.runtime import tiles
from e2e_keras.serving import config, prediction_queue, rest, rpc, transfers
from e2e_keras.serving.model import SignatureRunner
from e2e_keras.serving.server import Server
from tests.serving.tools import (
    ONE,
    build_request,
    call_rest,
    create_stub,
    get_error_code,
    read_outputs,
)

PREDICT_PATH, BODY = "/v1/models/m:predict", {"inputs": [1]}
REQUEST = build_request("m", x=ONE)


@pytest.fixture
def server(base, monkeypatch):
    monkeypatch.setattr(prediction_queue, "WORKER_COUNT", 2)
    monkeypatch.setattr(transfers, "MAX_TRANSFER_COUNT", 2)
    with Server(config.watch_directory(base.parent), port=0, rest_port=0) as running:
        yield running


@pytest.fixture
def gate(server, monkeypatch):
    """Each prediction releases `entered`, then processes tiles until `opened` is set."""
    gate = SimpleNamespace(entered=threading.Semaphore(0), opened=threading.Event())
    run = SignatureRunner.run

    def process_tile(tile):
        gate.opened.wait(0.1)
        return [tile]

    def run_gated(*arguments):
        gate.entered.release()
        while not gate.opened.is_set():
            tiles.map_tiles(process_tile, np.zeros(2), 1)
        return run(*arguments)

    monkeypatch.setattr(SignatureRunner, "run", run_gated)
    yield gate
    gate.opened.set()


def start_rest_upload(server, size, body=b""):
    host, port = server.rest_address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=20)
    head = f"POST {PREDICT_PATH} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def start_prediction(server, protocol):
    """Send one request, and return the function that abandons it."""
    if protocol == "grpc":
        return create_stub(server).Predict.future(REQUEST).cancel
    body = json.dumps(BODY).encode()
    return start_rest_upload(server, len(body), body).close


def wait_until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("the condition never held")


def wait_for_status_count(server, status, count):
    line = f'status="{status}"}} {count}.0'
    wait_until(lambda: line in call_rest(server.rest_address, rest.METRICS_PATH)[1])


@pytest.fixture
def live_predictions(monkeypatch):
    """The predictions that still hold their requests, while cyclic garbage collection is off."""
    live, run = weakref.WeakSet(), prediction_queue.PredictionQueue.run_prediction

    def track_prediction(queue, predict, *arguments):
        live.add(predict)
        return run(queue, predict, *arguments)

    monkeypatch.setattr(prediction_queue.PredictionQueue, "run_prediction", track_prediction)
    gc.disable()
    yield live
    gc.enable()


@pytest.fixture
def stall_grpc_upload(server):
    """A function that starts a call and never sends its message."""
    finished = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        method = channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
        yield lambda: method.future(iter(finished.wait, True))
        finished.set()


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_abandoned_predictions_stop_or_never_start(
    server, gate, live_predictions, protocol, monkeypatch
):
    monkeypatch.setattr(prediction_queue, "MAX_REQUEST_COUNT", 3)
    running = [start_prediction(server, protocol) for _ in range(2)]
    assert gate.entered.acquire(timeout=30) and gate.entered.acquire(timeout=30)
    queued = [start_prediction(server, protocol) for _ in range(2)]
    wait_for_status_count(server, "UNAVAILABLE", 1)  # so the other one is waiting
    for cancels, count in ((queued, 1), (running, 3)):
        for cancel in cancels:
            cancel()
        wait_for_status_count(server, "CANCELLED", count)  # counted once the worker is idle
    assert not gate.entered.acquire(blocking=False)
    wait_until(lambda: not live_predictions)
    gate.opened.set()
    assert call_rest(server.rest_address, PREDICT_PATH, BODY) == (200, {"outputs": [3]})


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUEST_COUNT", 2), ("MAX_QUEUE_BYTES", 8100)])
def test_a_full_queue_rejects_and_closing_lets_it_finish(server, gate, monkeypatch, limit, value):
    monkeypatch.setattr(prediction_queue, limit, value)
    monkeypatch.setattr(transfers, "SHUTDOWN_SECONDS", 60)
    predict, request = create_stub(server).Predict, build_request("m", x=ONE.repeat(1000))
    body = json.dumps(BODY).encode().ljust(4000)
    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        stack.callback(gate.opened.set)
        over_grpc = pool.submit(predict, request)
        over_rest = pool.submit(call_rest, server.rest_address, PREDICT_PATH, body)
        assert gate.entered.acquire(timeout=30) and gate.entered.acquire(timeout=30)
        assert get_error_code(predict, request) == "UNAVAILABLE"
        assert call_rest(server.rest_address, PREDICT_PATH, body)[0] == 503
        with pytest.raises(TimeoutError):
            pool.submit(server.close).result(0.3)
    assert read_outputs(over_grpc.result())["y"][-1] == 3000
    assert over_rest.result() == (200, {"outputs": [3]})


def test_closing_cancels_what_outlasts_the_grace_period(
    server, gate, stall_grpc_upload, monkeypatch
):
    monkeypatch.setattr(transfers, "SHUTDOWN_SECONDS", 0.1)
    monkeypatch.setattr(transfers, "TIMEOUT_SECONDS", 3600)
    with start_rest_upload(server, 9):
        stalled = stall_grpc_upload()
        cancels = [start_prediction(server, protocol) for protocol in ("grpc", "rest")]
        assert gate.entered.acquire(timeout=30) and gate.entered.acquire(timeout=30)
        closing = threading.Thread(target=server.close, daemon=True)
        closing.start()
        closing.join(30)
        assert not closing.is_alive() and stalled.exception(30)
    for cancel in cancels:
        cancel()


def test_closing_waits_for_a_body_that_is_still_arriving(server, monkeypatch):
    monkeypatch.setattr(transfers, "SHUTDOWN_SECONDS", 60)
    body = json.dumps(BODY).encode()
    with start_rest_upload(server, len(body)) as connection, ThreadPoolExecutor(1) as pool:
        call_rest(server.rest_address, "/v1/models/m")  # by now the upload's header has been read
        with pytest.raises(TimeoutError):
            pool.submit(server.close).result(0.3)
        connection.sendall(body)
        assert b" 200 " in connection.recv(100)


def test_stalled_uploads_time_out(server, stall_grpc_upload, monkeypatch):
    monkeypatch.setattr(transfers, "TIMEOUT_SECONDS", 0.2)
    assert stall_grpc_upload().exception(30).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    with start_rest_upload(server, 9) as connection:
        assert b" 504 " in connection.recv(100)


def test_stalled_grpc_uploads_do_not_block_a_new_request(server, stall_grpc_upload, monkeypatch):
    monkeypatch.setattr(transfers, "TIMEOUT_SECONDS", 3600)
    stalled = [stall_grpc_upload() for _ in range(200)]
    wait_until(lambda: any(call.done() for call in stalled))  # evicted under congestion
    assert {call.code() for call in stalled if call.done()} == {grpc.StatusCode.UNAVAILABLE}
    assert read_outputs(create_stub(server).Predict(REQUEST, timeout=30))["y"] == [3]


def test_one_slow_upload_survives_other_traffic(server, stall_grpc_upload):
    slow, predict = stall_grpc_upload(), create_stub(server).Predict
    end_time = time.monotonic() + 1.2 * transfers.CONGESTED_TIMEOUT_SECONDS
    while time.monotonic() < end_time:
        for call in [predict.future(REQUEST) for _ in range(8)]:
            call.result(30)
    assert not slow.done()


@pytest.mark.parametrize("body_bytes", [20, 2 * rest.MIN_TRANSFER_BYTES])
def test_the_oldest_stalled_rest_upload_yields_to_a_new_request(server, monkeypatch, body_bytes):
    monkeypatch.setattr(transfers, "TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(transfers, "CONGESTED_TIMEOUT_SECONDS", 0)
    with start_rest_upload(server, rest.MAX_BODY_BYTES) as oldest:
        call_rest(server.rest_address, "/v1/models/m")  # by now its header has been read
        with start_rest_upload(server, rest.MAX_BODY_BYTES):
            call_rest(server.rest_address, "/v1/models/m")
            body = json.dumps(BODY).encode().ljust(body_bytes)
            with start_rest_upload(server, len(body), body[:1]) as newest:
                assert b" 503 " in oldest.recv(100)
                newest.sendall(body[1:])
                assert b" 200 " in newest.recv(100)


def test_an_unread_response_is_dropped(server, monkeypatch):
    monkeypatch.setattr(transfers, "TIMEOUT_SECONDS", 2)
    body = json.dumps({"inputs": [1] * 2 * 10**6}).encode()  # the response is over 18 MB
    with (
        start_rest_upload(server, len(body), body) as connection,
        connection.makefile("rb") as file,
    ):
        assert b" 200 " in file.readline()
        time.sleep(3)
        with suppress(ConnectionResetError):
            assert not file.read().endswith(b"]}")


def test_sizes_are_limited(server, monkeypatch):
    predict, underfilled = create_stub(server).Predict, build_request("m", x=ONE)
    for size in (2**62, 2**17, -1):
        underfilled.inputs["x"].tensor_shape.dim[0].size = size
        assert get_error_code(predict, underfilled) == "INVALID_ARGUMENT"
    oversized = build_request("m", x=np.zeros(rpc.MAX_REQUEST_BYTES // 4, np.float32))
    assert get_error_code(predict, oversized) == "RESOURCE_EXHAUSTED"
    monkeypatch.setattr(rpc, "MAX_RESPONSE_BYTES", 39)
    assert get_error_code(predict, build_request("m", x=ONE.repeat(10))) == "RESOURCE_EXHAUSTED"
    with start_rest_upload(server, rest.MAX_BODY_BYTES + 1) as connection:  # before any body
        assert b" 429 " in connection.recv(100)
