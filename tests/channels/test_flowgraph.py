"""The ZeroMQ link, against real GNU Radio flowgraphs and against mocks."""

import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

import e2e_keras
from benchmarks import flowgraph
from e2e_keras import iq
from e2e_keras.channels.external import timing
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.errors import LinkError, UserError
from e2e_keras.evaluation import measure
from e2e_keras.probe.measurement import probe_link
from e2e_keras.settings import Settings
from e2e_keras.waveform import pulses

zmq = pytest.importorskip("zmq")
needs_gnuradio = pytest.mark.skipif(
    not flowgraph.is_gnu_radio_installed(), reason="needs GNU Radio"
)

SEED = (1, 2)
SENT = draw_complex_noise(np.random.default_rng(0), (1500, 8))
# Half of the band, which a resampler leaves undistorted.
HALF_BAND = pulses.shape_pulses(SENT.ravel(), 2).reshape(-1, 8)
WAVEFORM = Settings(samples_per_symbol=4)


def compute_error_db(received, expected):
    return 10 * np.log10(np.mean(np.abs(received - expected) ** 2) + 1e-30)


@contextmanager
def run_mock_flowgraph(respond, generate_samples=lambda: None):
    """Outputs `respond(samples)` for each input, and `generate_samples()` while there is none."""
    context, stopped = zmq.Context(), threading.Event()
    context.linger = 0  # before any connection copies the default, which waits for ever
    source, sink = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    send, receive = flowgraph.find_free_addresses()
    source.reconnect_ivl, sink.sndtimeo = 5, 500
    source.connect(send)
    sink.bind(receive)

    def process_messages():
        while not stopped.is_set():
            if source.poll(2):
                message = source.recv()
                if not source.poll(2000):  # the link closed before it sent the last sample
                    continue
                output = respond(np.frombuffer(message + source.recv(), np.complex64))
            else:
                output = generate_samples()
            if output is not None and len(output):
                with suppress(zmq.Again):  # the link can close at any moment
                    sink.send(output if isinstance(output, bytes) else output.astype("c8"))

    thread = threading.Thread(target=process_messages)
    thread.start()
    try:
        yield f"zmq:send={send},receive={receive}"
    finally:
        stopped.set()
        thread.join()
        context.destroy()


class MockRadio:
    """A transmitter that sends only full buffers, and a receiver that never pauses."""

    def __init__(self, buffer_length):
        self.buffer_length, self.rng = buffer_length, np.random.default_rng(0)
        self.queue = np.zeros(0, np.complex64)
        self.committed_count = 0  # samples at the front of `queue` that belong to full buffers

    def append_samples(self, samples):
        self.queue = np.concatenate([self.queue, samples])
        self.committed_count = len(self.queue) - (
            (len(self.queue) - self.committed_count) % self.buffer_length
        )

    def generate_samples(self):
        received = draw_complex_noise(self.rng, (4096,), 1e-4)
        count = min(len(received), self.committed_count)
        received[:count] += self.queue[:count]
        self.queue, self.committed_count = self.queue[count:], self.committed_count - count
        return received


@needs_gnuradio
def test_channel_model_has_its_lag_found_and_its_noise_is_fresh_by_default():
    with flowgraph.start_flowgraph("--snr-db", "-3") as channel, open_link(channel) as link:
        assert (link.lag, link.drift, link.takes_snr) == (-3, 0, False)
        assert compute_error_db(link.transmit(SENT, 0, SEED), SENT) == pytest.approx(3, abs=0.2)
        with pytest.raises(UserError, match="Only one job"):
            open_link(channel)


@needs_gnuradio
def test_channel_models_noise_pool_stops_any_job_but_a_probe(transceiver):
    options = ["--snr-db", "-3", "--no-fresh-noise"]
    with flowgraph.start_flowgraph(*options) as channel, open_link(channel) as link:
        with pytest.raises(LinkError, match=r"noise repeats.*Noise Source"):
            measure(transceiver, link, 0, max_blocks=1, precision=None)
        with pytest.raises(LinkError, match="noise repeats"):
            link.transmit(SENT[:1], 0, SEED)
        assert probe_link(link, length=8, block_count=1024).repeated_noise
        assert (link.lag, link.drift) == (-3, 0)
        assert compute_error_db(link.transmit(SENT, 0, SEED), SENT) == pytest.approx(3, abs=0.2)


@needs_gnuradio
@pytest.mark.parametrize(("clock_ppm", "length", "max_db"), [(100, 8, -25), (500, 24_000, -20)])
def test_clock_drift_is_tracked_between_samples(clock_ppm, length, max_db):
    sent = HALF_BAND.reshape(-1, length)
    options = ["--snr-db", "60", "--clock-ppm", str(clock_ppm)]
    with flowgraph.start_flowgraph(*options) as channel, open_link(channel) as link:
        assert link.drift == pytest.approx(-1e-6 * clock_ppm, rel=0.02)
        assert compute_error_db(link.transmit(sent, 0, SEED), sent) < max_db


@needs_gnuradio
def test_a_played_recording_passes_through_the_same_link(tmp_path):
    options = ["--snr-db", "80", "--taps", "0.5j", "0.5"]
    paths = tmp_path / "sent.cf32", tmp_path / "received.cf32"
    iq.write(paths[0], np.pad(SENT[:100].ravel(), (10, 0)))
    subprocess.run([flowgraph.PYTHON, flowgraph.EXAMPLE, *options, "--play", *paths], check=True)
    with flowgraph.start_flowgraph(*options) as channel, open_link(channel) as link:
        received = link.transmit(SENT[:100], 0, SEED).ravel()
    assert compute_error_db(received, iq.read(paths[1])[7:807]) < -70


RADIO_SCRIPT = """
import resource, sys
sys.path.insert(0, sys.argv.pop(1))
import flowgraph
from flowgraph import ITEM_SIZE, blocks

def connect_link(graph, source, sink, options):
    graph.connect(source, blocks.file_sink(ITEM_SIZE, "transmitted.cf32"))
    graph.connect(blocks.null_source(ITEM_SIZE), sink)

resource.setrlimit(resource.RLIMIT_FSIZE, (2**27, 2**27))  # a failure must not fill the disk
flowgraph.connect_link = connect_link
flowgraph.main()
"""


@needs_gnuradio
def test_playing_through_radios_fills_the_last_buffer_and_ends(workdir):
    iq.write("sent.cf32", SENT.ravel())
    command = [flowgraph.PYTHON, "-Bc", RADIO_SCRIPT, flowgraph.EXAMPLE.parent, "--play"]
    subprocess.run([*command, "sent.cf32", "received.cf32"], check=True, timeout=120)
    transmitted = iq.read("transmitted.cf32")
    assert np.array_equal(transmitted, np.pad(SENT.ravel(), (0, 2**17)))
    assert len(transmitted) < len(iq.read("received.cf32")) < 2**23


@needs_gnuradio
@pytest.mark.long
def test_a_pair_trained_through_a_flowgraph_works_after_it_restarts(workdir):
    options = ["--snr-db", "6", "--taps", "0.8j", "0.4"]
    with flowgraph.start_flowgraph(*options) as channel:
        modem = e2e_keras.train(channel, bits=4, uses=4, pilots=0, budget=4096, evaluate=False)
    with flowgraph.start_flowgraph(*options, "--seed", "2") as channel:
        result = modem.evaluate(channel=channel, blocks=20_000, baselines=False)
    assert result.point.high < 0.04  # guessing gives 0.94


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that adds an hour to `time.monotonic`."""
    monotonic, offsets = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(offsets))
    return lambda: offsets.append(3600)


def test_a_flowgraph_that_stops_times_out():
    with ExitStack() as stack:
        link = open_link(stack.enter_context(run_mock_flowgraph(lambda x: x)), timeout=3)
    with link, pytest.raises(LinkError, match="within 3 s"):
        link.transmit(SENT, 0, SEED)


def test_a_missing_flowgraph_is_reported():
    with pytest.raises(LinkError, match="no flowgraph took samples"):
        open_link("zmq:send={},receive={},timeout=0.1".format(*flowgraph.find_free_addresses()))


def test_retained_samples_are_flushed_and_gain_phase_and_offset_are_kept():
    retained = np.zeros(0)

    def filter_samples(x):
        nonlocal retained
        output, retained = np.split(np.concatenate([retained, x]), [-3000])
        return 1e-4j * output + 0.01

    with run_mock_flowgraph(filter_samples) as channel, open_link(channel) as link:
        assert link.transmit(SENT, 0, SEED) == pytest.approx(1e-4j * SENT + 0.01, abs=1e-8)


def test_a_free_running_source_is_aligned_on_every_burst():
    rng = np.random.default_rng(0)

    def draw_noise():
        return 0.01 * draw_complex_noise(rng, (rng.integers(100, 900),))

    def delay_samples(x):
        phasors = np.exp(-2j * np.pi * np.fft.fftfreq(len(x)) * rng.random())
        return np.concatenate([draw_noise(), np.fft.ifft(np.fft.fft(x) * phasors)])

    with run_mock_flowgraph(delay_samples, draw_noise) as channel, open_link(channel) as link:
        for _ in range(2):
            assert compute_error_db(link.transmit(HALF_BAND, 0, SEED), HALF_BAND) < -30


@pytest.mark.parametrize("settings", [None, WAVEFORM], ids=["symbols", "waveform"])
@pytest.mark.parametrize("buffer_length", [1, 32_768, 131_072])
def test_a_buffered_radio_returns_the_blocks_of_each_call(buffer_length, settings):
    radio = MockRadio(buffer_length)
    with (
        run_mock_flowgraph(radio.append_samples, radio.generate_samples) as channel,
        open_link(channel, settings=settings) as link,
    ):
        for sent in (HALF_BAND[:2000], HALF_BAND[1000:], HALF_BAND[:10]):
            assert compute_error_db(link.transmit(sent, 0, SEED), sent) < -25
        assert len(radio.queue) < 2**21  # the zeros do not accumulate


def test_zeros_follow_a_burst_until_a_larger_buffer_is_full():
    radio, sent = MockRadio(2**20), HALF_BAND[:10]
    with (
        run_mock_flowgraph(radio.append_samples, radio.generate_samples) as channel,
        open_link(channel, timeout=300, settings=WAVEFORM) as link,
    ):
        assert compute_error_db(link.transmit(sent, 0, SEED), sent) < -25


@pytest.mark.parametrize("settings", [None, WAVEFORM], ids=["symbols", "waveform"])
def test_compilation_does_not_count_towards_the_timeout(settings, advance_clock, monkeypatch):
    nan_to_num = np.nan_to_num  # both kinds of link call it on each chunk that they read

    def convert_slowly(*arguments, **keywords):
        advance_clock()
        return nan_to_num(*arguments, **keywords)

    monkeypatch.setattr(np, "nan_to_num", convert_slowly)
    radio = MockRadio(32_768)
    with (
        run_mock_flowgraph(radio.append_samples, radio.generate_samples) as channel,
        open_link(channel, settings=settings) as link,
    ):
        assert compute_error_db(link.transmit(HALF_BAND, 0, SEED), HALF_BAND) < -25


def test_a_faded_burst_is_kept_and_a_dead_link_is_reported():
    gain = 1
    with run_mock_flowgraph(lambda x: gain * x) as channel, open_link(channel) as link:
        gain = 0
        assert not link.transmit(SENT, 0, SEED).any()
        gain = 1
        assert np.array_equal(link.transmit(SENT, 0, SEED), SENT)
        gain = 0
        with pytest.raises(LinkError, match="64 consecutive bursts"):
            link.transmit(np.tile(SENT, (30, 1)), 0, SEED)


def test_a_late_burst_is_not_taken_for_a_faded_one():
    delay_line = np.zeros(0)

    def delay_samples(x):
        nonlocal delay_line
        output, delay_line = np.split(np.concatenate([delay_line, x]), [len(x)])
        return output

    with run_mock_flowgraph(delay_samples) as channel, open_link(channel) as link:
        delay_line = np.zeros(SENT[:512].size + 3 * timing.MARKER_LENGTH)  # about one burst
        assert not link.transmit(SENT[:512], 0, SEED).any()
        assert np.array_equal(link.transmit(SENT[512:], 0, SEED), SENT[512:])


@pytest.mark.parametrize("slip", [-100, -2, 1, 5000])
def test_samples_lost_or_added_between_bursts_are_absorbed(slip):
    slips = []

    def shift_samples(x):
        count = slips.pop() if slips else 0
        return np.pad(x, (count, 0)) if count >= 0 else x[-count:]

    with run_mock_flowgraph(shift_samples) as channel, open_link(channel) as link:
        slips.append(slip)
        assert np.array_equal(link.transmit(SENT, 0, SEED), SENT)


@pytest.mark.parametrize(
    ("respond", "timeout", "cause"),
    [
        (lambda x: None, 0.5, "went in and 0 came out"),
        (lambda x: x[::2], 0.5, "one sample for each"),
        (lambda x: x.astype(complex).tobytes(), 0.5, "the type complex"),
        (lambda x: b"tag" + x.tobytes(), 30, "Pass Tags off"),
        (lambda x: np.delete(x, slice(2000, 2050)), 30, "4,622 samples for 4,672"),
    ],
)
def test_a_misconfigured_flowgraph_is_diagnosed(respond, timeout, cause):
    with run_mock_flowgraph(respond) as channel, pytest.raises(LinkError, match=cause):
        open_link(channel, timeout=timeout)
