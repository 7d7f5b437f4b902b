"""Damaged recordings, for each outer code, with and without a waveform."""

import io
from functools import cache

import numpy as np
import pytest
from scipy import signal

from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.codes import labelled
from e2e_keras.transfer import stream
from e2e_keras.transfer.ldpc import identification
from e2e_keras.waveform.burst import Waveform
from examples import radios
from tests.transfer.helpers import build_transmission, read_recordings, receive_file, send_file
from tests.transfer.test_ldpc_transfer import QamModem
from tests.transfer.test_reed_solomon import CoherentModem

DATA = np.random.default_rng(0).bytes(12_000)
SHAPED = ["LDPC, shaped", "Reed-Solomon, shaped"]
IDLE = np.zeros(0)


@cache
def build_modem(name):
    """A modem for 14 dB, and a code rate that leaves it a small margin."""
    if name.startswith("LDPC"):
        modem, rate = QamModem(4, 14), 0.87
    else:
        modem, rate = CoherentModem(labelled.build_gray_qam(4, 2).symbols, 0.2), 0.87
    modem.waveform = Waveform(4) if name in SHAPED else None
    return modem, rate


@pytest.fixture(params=["LDPC", "Reed-Solomon", *SHAPED])
def name(request):
    return request.param


def record_file(name, data=DATA, depth=1, seed=0):
    modem, rate = build_modem(name)
    samples, rng = send_file(modem, data, rate, depth), np.random.default_rng(seed)
    if modem.waveform:
        samples = radios.resample_clock(samples, 100.3, 40)
        samples *= np.exp(0.02j * np.arange(len(samples)))
    noise = (0.4 if modem.waveform else 0.2) * draw_complex_noise(rng, samples.shape)
    return (30 * np.exp(1j * seed) * (samples + noise)).astype(np.complex64)


def receive_recordings(name, *recordings):
    return receive_file(build_modem(name)[0], *recordings)


def damage_samples(samples, kind, start, count):
    """`start` and `count` are fractions of the recording."""
    start, count = int(start * len(samples)), int(count * len(samples))
    noise = 30 * draw_complex_noise(np.random.default_rng(start), (count,))
    filling = {"NaN": noise * np.nan, "zeros": 0 * noise, "noise": noise, "drop": []}[kind]
    return np.concatenate([samples[:start], filling, samples[start + count :]])


@pytest.mark.parametrize(("kind", "start"), [("zeros", 0), ("NaN", 0.3)])
def test_missing_samples_are_erasures(name, kind, start):
    samples = damage_samples(record_file(name), kind, start, 0.02)
    assert receive_recordings(name, samples) == (DATA, [])


def test_scattered_nan_samples_are_erasures(name):
    samples = record_file(name)
    samples[np.random.default_rng(0).random(len(samples)) < 0.02] = np.nan
    assert receive_recordings(name, samples) == (DATA, [])


def test_a_truncated_end_is_an_erasure(name):
    # This nearly fills a burst of the waveform, so that the cut removes data and not padding.
    data = DATA[:6500] if name == "Reed-Solomon, shaped" else DATA
    samples = record_file(name, data)
    stop = {"Reed-Solomon, shaped": 4 * 34_000}.get(name, int(0.96 * len(samples)))
    assert receive_recordings(name, samples[:stop]) == (data, [])


@pytest.mark.parametrize("amplitude", [3e3, 3e38])
def test_spikes_are_erasures(name, amplitude):
    samples = record_file(name)
    samples[[200, 700, 9000, 9001, len(samples) // 2]] = amplitude
    assert receive_recordings(name, samples) == (DATA, [])


@pytest.mark.parametrize(("start", "count"), [(0.002, 1), (0.2, 4), (0.7, 300)])
def test_dropped_samples_are_erasures(name, start, count):
    samples = record_file(name)
    index = int(start * len(samples))
    assert receive_recordings(name, np.delete(samples, np.s_[index : index + count])) == (DATA, [])


@pytest.mark.parametrize("count", [4, 101])
def test_two_drops_in_one_burst_are_recovered_with_pilots_and_otherwise_reported(name, count):
    samples = record_file(name)
    starts = (len(samples) * np.array([[0.1], [0.25]])).astype(int)
    content, lost = receive_recordings(name, np.delete(samples, starts + np.arange(count)))
    expected = bytearray(DATA)
    for each in lost:
        expected[each.start : each.stop] = bytes(len(each))
    assert content == expected and not (lost and name in SHAPED)


def test_the_tail_of_an_earlier_file_does_not_hide_a_complete_one(name):
    earlier = record_file(name, 3 * DATA[::-1], seed=1)
    samples = np.append(earlier[len(earlier) // 3 :], record_file(name))
    assert receive_recordings(name, samples) == (DATA, [])


def test_a_later_recording_cannot_replace_the_file(name):
    samples = record_file(name, 3 * DATA)
    content, lost = receive_recordings(name, samples[: len(samples) // 2], record_file(name))
    assert lost and content.startswith(DATA[:6000]) and len(content) == 3 * len(DATA)


@pytest.mark.parametrize(("kind", "depth"), [("NaN", 1), ("noise", 1), ("drop", 1), ("drop", 2)])
def test_two_recordings_fill_each_others_gaps_in_one_group(name, kind, depth):
    data = DATA[: 6500 * depth]
    first, second = (
        damage_samples(record_file(name, data, depth, seed), kind, start, 0.2)
        for seed, start in enumerate((0.1, 0.4))
    )
    for samples in (first, second):
        file = read_recordings(build_modem(name)[0], samples).assembler.best_file
        assert file is None or file.lost_ranges
    assert receive_recordings(name, first, second) == (data, [])


def test_an_idle_stream_is_decoded_without_waiting(name):
    samples = record_file(name)

    def iterate_chunks():
        for chunk in np.array_split(samples[:-10], 3):  # a filter holds back the last samples
            yield from (chunk, IDLE)
        pytest.fail("the receiver waited for more samples")

    assert receive_recordings(name, iterate_chunks()) == (DATA, [])


def test_frequent_pauses_cause_few_passes_and_no_combined_rereadings(name, monkeypatch):
    passes, start_pass = [], stream.SampleStream.start_pass
    monkeypatch.setattr(
        stream.SampleStream, "start_pass", lambda self: passes.append(1) or start_pass(self)
    )
    reading_counts = [1]
    monkeypatch.setattr(
        identification, "iterate_combinations", lambda each: reading_counts.append(len(each)) or []
    )

    def iterate_chunks():
        for chunk in np.array_split(record_file(name), 50):
            yield from (chunk, IDLE)
        yield IDLE
        pytest.fail("the receiver waited for more samples")

    assert receive_recordings(name, iterate_chunks()) == (DATA, [])
    assert len(passes) < 25 and max(reading_counts) <= 2


@pytest.mark.parametrize("name", SHAPED)
@pytest.mark.parametrize(
    ("up", "down", "carrier", "tone"),
    [(12, 5, 0.2, 0), (5, 8, 0, 0), (1, 1, -0.25, 0), (1, 1, 0, 500)],
)
def test_the_rate_the_offset_and_a_tone_are_estimated_blindly(name, up, down, carrier, tone):
    samples = signal.resample_poly(record_file(name), up, down)
    cycles = 2j * np.pi * np.arange(len(samples))
    samples = samples * np.exp(carrier * cycles) + tone * np.exp(0.05 * cycles) + 20
    assert receive_recordings(name, samples) == (DATA, [])


def test_the_goodput_counts_every_symbol_sent(name):
    modem, rate = build_modem(name)
    receiver = read_recordings(modem, record_file(name))
    sent = build_transmission(modem, io.BytesIO(DATA), rate)
    assert receiver.count_uses(receiver.require_file()) == sent.use_count
