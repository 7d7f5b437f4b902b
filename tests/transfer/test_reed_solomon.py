import hashlib
import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import reedsolo
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from e2e_keras.codes.reed_solomon import ReedSolomon
from e2e_keras.core.error_log import ErrorLog, plan_test_calls
from e2e_keras.core.units import build_bit_table, from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.transceivers.base import Decisions, SoftDecisions, Transceiver
from e2e_keras.transfer import ranges
from e2e_keras.transfer.reed_solomon import group, marker, rate
from e2e_keras.transfer.reed_solomon.error_model import FADING_RATIOS, NOISE_RATIOS, ErrorModel
from tests.transfer.helpers import build_transmission, receive_file, send_file

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=10)


def draw_noise(rng, *shape):
    return from_iq(rng.standard_normal((*shape, 2), np.float32)) * np.float32(0.5**0.5)


def draw_codebook(bits, uses, seed=0):
    words = draw_noise(np.random.default_rng(seed), 2**bits, uses)
    return words / np.sqrt(np.mean(np.abs(words) ** 2, 1, keepdims=True))


class CoherentModem(Transceiver):
    """The exact receiver for `link` plus noise: it needs the right scale, phase and offset."""

    def __init__(self, codebook, deviation, link=lambda blocks: blocks):
        self.codebook, self.deviation, self.link = codebook, deviation, link
        self.bits, self.length = len(codebook).bit_length() - 1, codebook.shape[1]
        self.centres = to_iq(link(codebook)).reshape(len(codebook), -1)
        self.received_length = self.centres.shape[1] // 2

    def simulate_link(self, samples, rng):
        clean = self.link(samples.reshape(-1, self.length)).ravel()
        return (clean + self.deviation * draw_noise(rng, len(clean))).astype(np.complex64)

    def encode(self, messages):
        return self.codebook[messages]

    def compute_probabilities(self, received):
        logits = 2 * to_iq(received).reshape(len(received), -1) @ self.centres.T
        logits = (logits - (self.centres**2).sum(1)) / self.deviation**2
        return softmax(np.maximum(logits - logits.max(1, keepdims=True), -70), 1)

    def decide(self, received):
        probabilities = self.compute_probabilities(received)
        return Decisions(probabilities.argmax(1), probabilities.max(1))

    def llr(self, received):
        return self.decode_soft(received).llr

    def decode_soft(self, received):
        probabilities, ones = (
            self.compute_probabilities(received),
            build_bit_table(self.bits).astype("f"),
        )
        llr = np.log(probabilities @ (1 - ones)) - np.log(probabilities @ ones)
        return SoftDecisions(probabilities, llr)


class NoncoherentModem(CoherentModem):
    """The exact receiver for Rayleigh fading, with codewords of equal energy."""

    def compute_probabilities(self, received):
        noise_power = self.deviation**2
        logits = np.abs(received @ self.codebook.conj().T) ** 2
        logits /= noise_power * (noise_power + self.length)
        return softmax(np.maximum(logits - logits.max(1, keepdims=True), -70), 1)


def apply_fading(blocks, rng, fade_length=1):
    """Rayleigh fades of `fade_length` blocks, the first of which is already in progress."""
    fades = np.repeat(draw_noise(rng, len(blocks) // fade_length + 2, 1), fade_length, axis=0)
    return blocks * fades[rng.integers(fade_length) :][: len(blocks)]


def add_impulses(blocks, rng):
    return blocks + 10 * (rng.random(blocks.shape) < 0.005) * draw_noise(rng, *blocks.shape)


def measure_errors(modem, link, blocks, rng):
    """The final test of a run, through `link` and then the modem's noise."""
    calls, sent = plan_test_calls(blocks), rng.integers(2**modem.bits, size=blocks)
    parts = np.split(modem.codebook[sent], np.cumsum(calls)[:-1])
    received = modem.simulate_link(np.concatenate([link(part, rng) for part in parts]), rng)
    decided, confidence = modem.decide(received.reshape(blocks, -1))
    return ErrorLog((decided ^ sent).astype(np.uint16), confidence, np.array(calls))


def get_default_rate(model):
    return rate.choose_plan(model, 0, [1]).rate


def record_file(modem, data, rng, code_rate=0.8, depth=1):
    return modem.simulate_link(send_file(modem, data, code_rate, depth), rng)


@seeded
@given(st.integers(2, 120), st.integers(0, 2**32))
def test_reed_solomon_agrees_with_the_library_up_to_and_past_its_limit(parity, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(parity + 3, 256))
    code, library = ReedSolomon(length, parity), reedsolo.RSCodec(parity, length)
    words = code.encode(rng.integers(256, size=(6, length - parity), dtype=np.uint8))
    indices = np.array([rng.permutation(length) for _ in words])
    erased, excess = rng.integers(parity + 1, size=6), np.arange(6) % 2
    damaged = words.copy()
    for word, order, count, extra in zip(damaged, indices, erased, excess, strict=True):
        corrupted = order[: count + (parity - count) // 2 + extra]
        word[corrupted] ^= rng.integers(1, 256, len(corrupted), np.uint8)
    corrected, valid = code.correct_errata(damaged, indices[:, :parity], erased)
    assert valid[::2].all() and (corrected[::2] == words[::2]).all()
    for n in range(6):
        assert library.encode(words[n, :-parity].tobytes()) == words[n].tobytes()
        if valid[n]:
            erasures = indices[n, : erased[n]].tolist()
            assert library.decode(damaged[n].tobytes(), erase_pos=erasures)[1] == bytes(
                corrected[n]
            )


def test_confidence_raises_what_the_code_corrects():
    code = ReedSolomon(255, 32)
    words = code.encode(np.random.default_rng(0).integers(256, size=(1, 223), dtype=np.uint8))
    damaged, confidence = words.copy(), np.ones((1, 255))
    damaged[0, 100:126] ^= 7
    assert (code.decode(damaged, confidence)[0] != words).any()
    confidence[0, 100:126] = 0.4
    assert (code.decode(damaged, confidence)[0] == words).all()


@pytest.mark.parametrize(("depth", "expected"), [(1, "58a2cdf79caf8962"), (3, "caff348a46aa3e8b")])
def test_the_format_has_not_changed(depth, expected):
    header = group.ReedSolomonHeader(
        5, 32, sequence=1, file_size=9000, digest=bytes(range(16)), depth=depth
    )
    content = bytes(len(header.byte_range))
    parts = [
        marker.PATTERN,
        group.build_training(5),
        header.encode_header(),
        header.encode_payload(content),
    ]
    digest = hashlib.sha256(np.concatenate(parts).astype("<i4").tobytes()).hexdigest()
    assert (group.VERSION, digest[:16]) == (2, expected)


def test_a_recording_of_the_first_release_still_opens():
    with np.load(Path(__file__).with_name("format_1_frames.npz")) as released:
        modem, samples = CoherentModem(released["codebook"], 0.1), released["samples"]
    assert receive_file(modem, samples) == (bytes(range(256)) * 7, [])


def test_another_version_is_reported(monkeypatch):
    modem, rng = CoherentModem(draw_codebook(4, 4), 0.1), np.random.default_rng(0)
    with monkeypatch.context() as patch:
        patch.setattr(group, "VERSION", 3)
        samples = record_file(modem, b"hello", rng, depth=3)
    with pytest.raises(UserError, match="format 3"):
        receive_file(modem, samples)


@pytest.mark.parametrize("bits", range(1, 13))
def test_any_number_of_bits(bits):
    modem, rng = CoherentModem(draw_codebook(bits, 2 + bits // 2), 0.4), np.random.default_rng(bits)
    data, messages = rng.bytes(700), rng.integers(2**bits, size=2000)
    received = modem.simulate_link(modem.codebook[messages], rng).reshape(len(messages), -1)
    model = ErrorModel.from_bler(bits, (modem.decode(received) != messages).mean())
    samples = record_file(modem, data, rng, get_default_rate(model))
    assert receive_file(modem, 1j * samples) == (data, [])


@seeded
@given(st.integers(0, 15_000), st.integers(0, 60_000), st.floats(-6, 6), st.floats(0, 6.3))
@example(0, 0, 0, 0)
@example(1, 1, 0, 0)
@example(6524, 5, 0, 0)  # exactly one burst
@example(6525, 5, 0, 0)
def test_any_size_after_any_noise_at_any_scale_and_phase(size, offset, decades, phase):
    modem, rng = CoherentModem(draw_codebook(4, 3), 0.35), np.random.default_rng(size)
    data = rng.bytes(size)
    samples = np.concatenate([draw_noise(rng, offset), record_file(modem, data, rng)])
    assert receive_file(modem, samples * 10**decades * np.exp(1j * phase)) == (data, [])


GRID = np.arange(-15, 16, 2) / 170**0.5
QAM = (GRID[:, None] + 1j * GRID).reshape(-1, 1).astype(np.complex64)
WORDS = draw_codebook(5, 6)
LINKS = {
    "256-QAM": CoherentModem(QAM, 0.04),
    "quiet 256-QAM": CoherentModem(QAM, 0.005),
    "BPSK": CoherentModem(np.array([[1], [-1]], np.complex64), 0.5),
    "below the noise": CoherentModem(draw_codebook(4, 32), 1.6),
    "weak, with an offset": CoherentModem(WORDS, 4e-4, lambda x: 1e-3 * x + 2e-3j),
    "strong": CoherentModem(WORDS, 400, lambda x: 900j * x),
    "longer, with echoes": CoherentModem(
        WORDS, 0.5, lambda x: np.pad(x, [(0, 0), (2, 1)]) + 0.8j * np.pad(x, [(0, 0), (3, 0)])
    ),
    "shorter": CoherentModem(WORDS, 0.3, lambda x: x[:, ::2] + x[:, 1::2]),
    "envelope detector": CoherentModem(WORDS, 0.2, lambda x: np.abs(x) ** 2),
    "limiter": CoherentModem(WORDS, 0.4, lambda x: np.sign(x.real) + 1j * np.sign(x.imag)),
}


@pytest.mark.parametrize("name", LINKS)
def test_links_of_many_kinds(name):
    modem, rng = LINKS[name], np.random.default_rng(0)
    data = rng.bytes(3000)
    samples = np.concatenate([np.zeros(1001), record_file(modem, data, rng)])
    assert receive_file(modem, samples * 37 * np.exp(2j)) == (data, [])


@pytest.mark.parametrize("name", ["256-QAM", "limiter"])
def test_a_recording_may_have_an_offset_of_its_own(name):
    modem, rng = LINKS[name], np.random.default_rng(0)
    data = rng.bytes(3000)
    assert receive_file(modem, 0.01j * record_file(modem, data, rng) + 0.3) == (data, [])


@pytest.mark.parametrize("slip", [-1, -3, -2000, 1, 5000])
@pytest.mark.parametrize("where", [20_000, 60_000])
def test_a_burst_survives_samples_dropped_or_added(slip, where):
    modem, rng = CoherentModem(draw_codebook(4, 3), 0.33), np.random.default_rng(0)
    data = rng.bytes(12_000)
    samples = record_file(modem, data, rng)
    rest = samples[where - min(slip, 0) :] * 1j  # the phase jumps too
    samples = np.concatenate([samples[:where], np.zeros(max(slip, 0)), rest])
    assert receive_file(modem, samples) == (data, [])


@seeded
@given(st.sampled_from(["drop", "noise", "corrupt", "cut"]), st.integers(0, 2**32))
def test_damage_loses_only_nearby_bytes_and_reports_them(kind, seed):
    modem, rng = CoherentModem(draw_codebook(4, 3), 0.33), np.random.default_rng(seed)
    data, burst_bytes, burst_samples = rng.bytes(25_000), 6524, 3 * (16_320 + 512)
    samples = record_file(modem, data, rng)
    start, count = int(rng.integers(2000, len(samples) - 40_000)), int(rng.integers(1, 40_000))
    filling = {"noise": draw_noise(rng, count), "corrupt": 1e30 * draw_noise(rng, count)}.get(
        kind, []
    )
    end = len(samples) if kind == "cut" else start + count
    received, lost = receive_file(modem, np.concatenate([samples[:start], filling, samples[end:]]))
    expected = bytearray(data)
    for span in lost:
        expected[span.start : span.stop] = bytes(len(span))
        assert span.start >= start // burst_samples * burst_bytes
        assert span.stop <= (end // burst_samples + 1) * burst_bytes
    assert received == expected


BURST_SAMPLES = 3 * (16_320 + 512)  # samples, with 4 bits in 3 uses


@pytest.mark.parametrize("kept", [0, 2])
def test_one_header_is_enough_for_its_group(kept):
    modem, rng = CoherentModem(draw_codebook(4, 3), 0.2), np.random.default_rng(0)
    data = rng.bytes(25_000)
    samples = record_file(modem, data, rng, depth=3)
    for n in set(range(7)) - {kept, 3 + kept}:  # the closing burst is lost too
        samples[n * BURST_SAMPLES :][: 3 * 512] = draw_noise(rng, 3 * 512)

    def iterate_chunks():
        yield from np.array_split(np.append(1j * samples, draw_noise(rng, 100)), 50)
        raise AssertionError("receive waited for more")

    assert receive_file(modem, iterate_chunks()) == (data, [])


@pytest.mark.parametrize(
    "slips",
    [
        {0: -BURST_SAMPLES},
        {70_000: -BURST_SAMPLES},
        {20_000: 5000, 120_000: -1},
        {190_000: -3},
        {70_000: 0},
    ],
    ids=["late start", "a whole burst", "two", "in the last burst", "phase alone"],
)
def test_a_group_survives_samples_dropped_or_added(slips):
    modem, rng = CoherentModem(draw_codebook(4, 3), 0.2), np.random.default_rng(0)
    data = rng.bytes(19_000)
    samples = record_file(modem, data, rng, 0.6, depth=4)
    for where, slip in reversed(slips.items()):
        rest = samples[where - min(slip, 0) :] * 1j
        samples = np.concatenate([samples[:where], np.zeros(max(slip, 0)), rest])
    assert receive_file(modem, samples) == (data, [])


SIGNS = np.array([[1, 1], [1, -1]], np.complex64)
ORTHOGONAL = NoncoherentModem(np.fft.fft(np.eye(4)).astype(np.complex64), 0.1**0.5)
BURSTY_LINKS = {  # the modem, its link, blocks in the log, bytes in the file
    "impulses": (CoherentModem(draw_codebook(3, 4), 0.4), add_impulses, 512, 20_000),
    "one bit": (NoncoherentModem(SIGNS, 0.1**0.5), apply_fading, 16_384, 3000),
    "fades of 100": (ORTHOGONAL, partial(apply_fading, fade_length=100), 16_384, 20_000),
    "fades of 1,000": (ORTHOGONAL, partial(apply_fading, fade_length=1000), 16_384, 20_000),
    "a file within one fade": (ORTHOGONAL, partial(apply_fading, fade_length=1000), 4096, 10),
}


@pytest.mark.parametrize("name", BURSTY_LINKS)
def test_the_default_plan_carries_a_file(name):
    (modem, link, blocks, size), rng = BURSTY_LINKS[name], np.random.default_rng(0)
    model, data = (
        ErrorModel.from_log(measure_errors(modem, link, blocks, rng), modem.bits),
        rng.bytes(size),
    )
    code_rate, depth = rate.choose_plan(model, size, range(1, 33))
    sent = send_file(modem, data, code_rate, depth)
    received = modem.simulate_link(link(sent.reshape(-1, modem.length), rng), rng)
    assert receive_file(modem, 20j * received) == (data, [])


def test_the_depth_follows_the_bursts():
    def choose_plan(link):
        model = ErrorModel.from_log(
            measure_errors(ORTHOGONAL, link, 16_384, np.random.default_rng(0)), 2
        )
        return model.burst_length, rate.choose_plan(model, 300_000, range(1, 33))

    def fade_short_calls(blocks, rng):
        return blocks if len(blocks) > 1000 else blocks * draw_noise(rng, 1)

    assert choose_plan(apply_fading)[0] == choose_plan(apply_fading)[1].depth == 1
    for link, fade_length in (
        (partial(apply_fading, fade_length=256), 256),
        (fade_short_calls, 2048),
    ):
        burst, (code_rate, depth) = choose_plan(link)
        assert burst >= fade_length and depth >= 4 and code_rate > 0.4


def test_few_blocks_without_errors_give_a_low_rate():
    modem, rng = CoherentModem(draw_codebook(3, 4), 0.01), np.random.default_rng(0)
    logs = (
        measure_errors(modem, lambda blocks, rng: blocks, count, rng) for count in (512, 16_384)
    )
    short, long = (get_default_rate(ErrorModel.from_log(log, 3)) for log in logs)
    assert short < 0.85 and long == 239 / 255


def test_an_uncertain_bler_gives_the_minimum_rate():
    log = measure_errors(*BURSTY_LINKS["one bit"][:2], 16_384, np.random.default_rng(0))
    assert get_default_rate(ErrorModel.from_log(log, 1, high=0.2)) == pytest.approx(13 / 255)


def test_a_file_that_changes_as_it_is_sent_is_refused():
    modem, file = CoherentModem(draw_codebook(4, 3), 0.1), io.BytesIO(b"before")
    chunks = build_transmission(modem, file, 0.8).chunks
    file.getbuffer()[0] = 0
    with pytest.raises(UserError, match="hash"):
        receive_file(modem, np.concatenate(list(chunks)))


def test_noise_and_tones_hold_no_marker():
    rng = np.random.default_rng(0)
    for samples in (
        draw_noise(rng, 50_000),
        np.exp(0.3j * np.arange(5000)),
        np.zeros(5000),
        np.ones(5000),
    ):
        assert marker.compute_metric(samples, 9).max() < 1


def test_the_default_ratios_match_measured_ones(transceiver):
    rng, messages = np.random.default_rng(0), np.arange(256).repeat(200)
    faded = draw_noise(rng, len(messages), 1) * transceiver.codebook[messages]
    plain = CoherentModem(draw_codebook(8, 8), 0.75)
    cases = {
        FADING_RATIOS: transceiver.decide(faded + 0.1**0.5 * draw_noise(rng, *faded.shape)),
        NOISE_RATIOS: plain.decide(
            plain.simulate_link(plain.codebook[messages], rng).reshape(-1, 8)
        ),
    }
    for ratios, (decided, confidence) in cases.items():
        is_error, is_uncertain = decided != messages, confidence < 0.5
        counts = (
            is_uncertain.sum() / is_error.sum(),
            (is_error & ~is_uncertain).sum() / is_error.sum(),
        )
        measured, assumed = (
            ErrorModel.from_bler(8, is_error.mean(), each) for each in (counts, ratios)
        )
        assert -0.01 < get_default_rate(measured) - get_default_rate(assumed) < 0.05


def test_the_default_rate_falls_as_errors_rise():
    rates = [get_default_rate(ErrorModel.from_bler(8, bler)) for bler in (0, 0.01, 0.05, 0.2)]
    assert rates[0] == 239 / 255 and (np.diff(rates) < 0).all()
    assert get_default_rate(ErrorModel.from_bler(4, 0.05)) < rates[2]
    with pytest.raises(UserError, match="too high"):
        get_default_rate(ErrorModel.from_bler(8, 0.9))


def test_byte_ranges_are_parsed_and_subtracted():
    left = ranges.subtract_range(ranges.parse_ranges("0-99, 200-299"), range(10, 250))
    assert ranges.format_ranges(left) == "0-9,250-299"
    for text in ("", "5", "9-3", "-1-4"):
        with pytest.raises(UserError, match="look like"):
            ranges.parse_ranges(text)
