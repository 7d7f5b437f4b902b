"""`probe_link` against links whose properties are known."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import signal
from scipy.special import exp1

from benchmarks import stream_links
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.cli import main
from e2e_keras.probe.filter_fit import compute_power
from e2e_keras.probe.frame_suggestion import suggest_frame_settings
from e2e_keras.probe.frame_trial import run_frame_trial
from e2e_keras.probe.measurement import probe_link, suggest_block_shape
from e2e_keras.probe.rate import SHAPING_LOSS_BITS
from e2e_keras.probe.response import estimate_response
from e2e_keras.settings import Settings
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.journal import Journal
from e2e_keras.training.sender import TrainingSender


def probe_with_noise(clean, snr_db=10, blocks=4096):
    """Probe `clean(x, rng)` followed by noise."""

    def link(x, rng):
        y = clean(x, rng)
        return y + 10 ** (-snr_db / 20) * draw_complex_noise(rng, y.shape)

    return probe_link(open_link(link), block_count=blocks)


def shift_blocks(x, lag, tail=0):
    return np.pad(x, [(0, 0), (lag, tail)])[:, : x.shape[1] + tail]


def sample_fades(x, rng):
    return draw_complex_noise(rng, (len(x), 1))


def test_an_awgn_link_has_no_false_detections():
    result = probe_with_noise(lambda x, rng: x)
    response = result.response
    assert (result.dc_offset, result.levels, result.repeated_noise) == (0, None, False)
    assert (response.lag, response.memory, response.frequency_offset) == (0, 0, 0)
    assert response.distortion_db is None and not response.inverted
    assert response.fading < 0.01 and response.correlation < 0.06
    assert response.snr_db == pytest.approx(10, abs=0.1)


def test_lag_gain_phase_offset_and_memory():
    result = probe_with_noise(
        lambda x, rng: 3j * shift_blocks(x, 4, 6) + shift_blocks(x, 6, 6) + 2 - 1j
    )
    response = result.response
    assert (response.lag, response.memory, result.received_length) == (4, 2, 38)
    assert response.phase_deg == pytest.approx(90, abs=1)
    assert response.gain_db == pytest.approx(10, abs=0.2)
    assert result.dc_offset == pytest.approx(2 - 1j, abs=0.01)


def test_fading_echoes_are_not_mistaken_for_noise_or_distortion():
    response = probe_with_noise(
        lambda x, rng: sum(sample_fades(x, rng) * shift_blocks(x, d) for d in (0, 3)) / 2**0.5
    ).response
    assert (response.memory, response.distortion_db) == (3, None)
    assert response.fading > 0.95
    assert response.snr_db == pytest.approx(10, abs=0.4)


@pytest.mark.parametrize("gain", [lambda x, rng: 1, sample_fades])
def test_a_limiter_has_its_closed_form_distortion(gain):
    response = probe_with_noise(
        lambda x, rng: gain(x, rng) * x / (np.abs(x) + 1e-9), blocks=16384
    ).response
    assert response.distortion_db == pytest.approx(10 * np.log10(4 / np.pi - 1), abs=0.4)
    assert response.snr_db == pytest.approx(10 + 10 * np.log10(np.pi / 4), abs=0.5)


def test_frequency_offset_inversion_and_oversampling():
    response = probe_with_noise(lambda x, rng: x * np.exp(0.04j * np.pi * np.arange(32))).response
    assert response.frequency_offset == pytest.approx(0.02, rel=0.02)
    assert response.distortion_db is None
    assert probe_with_noise(lambda x, rng: x.conj()).response.inverted
    assert probe_with_noise(lambda x, rng: x.repeat(4, 1)).response.snr_db == pytest.approx(
        10, abs=0.2
    )


def test_slow_fading_correlates_blocks():
    def apply_slow_fading(x, rng):
        return sample_fades(x, rng).repeat(10, 0)[: len(x)] * x

    assert probe_with_noise(apply_slow_fading).response.correlation == pytest.approx(0.9, abs=0.03)


def test_repeated_noise_is_distinguished_from_quantisation():
    pool = draw_complex_noise(np.random.default_rng(0), (16384,))

    def quantise_output(x, rng):
        return np.round(8 * (x + 0.3 * draw_complex_noise(rng, x.shape)))

    assert probe_link(open_link(lambda x, rng: x + rng.choice(pool, x.shape))).repeated_noise
    assert probe_link(
        open_link(lambda x: x + draw_complex_noise(np.random.default_rng(0), x.shape))
    ).repeated_noise
    assert not probe_link(open_link(lambda x: x)).repeated_noise
    result = probe_link(open_link(quantise_output))
    assert result.levels and not result.repeated_noise


def test_a_power_detector_has_no_coherent_response():
    result = probe_link(open_link(np.abs))
    assert result.real_output and result.response is None


def test_a_constant_output_is_not_called_quantised(workdir):
    (workdir / "link.py").write_text("def f(x): return 0 * x[:, :1]")
    text = CliRunner().invoke(main, ["probe", "--channel", "link.py:f"]).stdout
    assert "1 real sample for 32 uses; I never changes" in text


def test_the_command_reports_and_suggests(workdir):
    (workdir / "my link.py").write_text(
        "print('loaded')\n"
        "def f(x, snr_db, rng): print('called'); "
        "return x + rng.normal(0, 10 ** (-snr_db / 20), x.shape)"
    )
    arguments = ["probe", "--channel", "my link.py:f", "--snr-db", "3"]
    text = CliRunner().invoke(main, arguments).stdout
    assert "SNR                3.0 dB" in text
    result = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert result["suggestion"] in text
    expected = "train --channel 'my link.py:f' --bits 8 --uses 8 --pilots 0 --snr-db 3"
    assert shlex.split(result["suggestion"])[1:] == shlex.split(expected)


def test_the_command_puts_frames_first_where_they_suit():
    arguments = ["probe", "--channel", "awgn", "--snr-db", "15", "--blocks", "1024"]
    text = CliRunner().invoke(main, arguments).stdout
    result = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    expected = "train --channel awgn --bits 6 --uses 1 --pilots 0 --frame 1024 --snr-db 15"
    assert result["frame_suggestion"].endswith(expected)
    assert text.index(result["frame_suggestion"]) < text.index(result["suggestion"])


def add_stream_echo(x, lag=1):
    """The blocks form one stream, with zeros before and after it."""
    return x + 0.5 * np.roll(np.pad(x.ravel(), 64), lag)[64:-64].reshape(x.shape)


@pytest.mark.parametrize("lag", [-3, 40])
def test_echoes_from_neighbouring_blocks_are_not_noise(lag):
    response = probe_with_noise(
        lambda x, rng: add_stream_echo(x, lag), snr_db=60, blocks=2048
    ).response
    assert (response.smears, response.memory, response.distortion_db) == (True, abs(lag), None)
    assert response.snr_db == pytest.approx(60 + 10 * np.log10(1.25), abs=0.3)


LONG_TAPS = draw_complex_noise(np.random.default_rng(0), (80,)).astype(complex) / 12
LONG_TAPS[[0, 27, 79]] = 0.1, 0.4j, 0.1
LONG_TAPS /= np.linalg.norm(LONG_TAPS)
LOW_PASS = signal.butter(4, 0.25)


def filter_blocks(x, taps=LONG_TAPS[None]):
    return signal.fftconvolve(x, taps, axes=1)


def filter_stream(x, numerator=LONG_TAPS, denominator=1):
    return signal.lfilter(numerator, denominator, x.ravel()).reshape(x.shape)


def measure_response(link, snr_db=30):
    """`estimate_response` for `link(x, rng)` followed by noise. It is quicker than a full probe."""
    rng = np.random.default_rng(1)
    patterns = draw_complex_noise(rng, (64, 32))
    patterns /= np.sqrt(compute_power(patterns))[:, None]
    cycle = np.concatenate([patterns, -patterns])
    received = link(np.tile(cycle, (17, 1)), rng).reshape(17, len(cycle), -1)[1:].swapaxes(0, 1)
    noise = 10 ** (-snr_db / 20) * draw_complex_noise(rng, received.shape)
    return estimate_response(cycle, received + noise)


@pytest.mark.parametrize(
    "link",
    [
        lambda x, rng: filter_blocks(x),
        lambda x, rng: filter_blocks(x.real),
        lambda x, rng: filter_stream(x),
        lambda x, rng: sample_fades(x, rng) * filter_blocks(x),
        lambda x, rng: add_frequency_offset(filter_blocks(x), rng),
    ],
    ids=["tail", "one axis", "stream", "fading", "frequency offset"],
)
def test_a_filter_longer_than_a_block_is_linear(link):
    response = measure_response(link)
    assert (response.lag, response.memory, response.distortion_db) == (27, 79, None)
    assert (response.gain_db, response.snr_db) == pytest.approx((0, 30), abs=0.4)


def test_distortion_before_a_long_filter_has_its_closed_form():
    response = measure_response(lambda x, rng: filter_stream(x / np.abs(x)))
    assert response.distortion_db == pytest.approx(10 * np.log10(4 / np.pi - 1), abs=0.5)


def test_more_fading_paths_than_half_a_block_are_not_noise():
    def link(x, rng):
        return filter_blocks(x, draw_complex_noise(rng, (len(x), 36)) / 6)

    response = measure_response(link)
    assert (response.memory, response.distortion_db) == (35, None)
    assert response.snr_db == pytest.approx(30, abs=0.5)


def test_coloured_noise_is_not_fading():
    def link(x, rng):
        return filter_stream(x + draw_complex_noise(rng, x.shape), *LOW_PASS)

    response = measure_response(link, snr_db=60)
    assert response.fading < 0.03 and response.distortion_db is None
    assert response.snr_db == pytest.approx(0, abs=0.25)


@pytest.mark.parametrize(
    ("link", "frequency_offset"),
    [
        (lambda x, rng: x.real + shift_blocks(x, 1).imag, 0),
        (lambda x, rng: 1j * (x.real + shift_blocks(x, 1).imag), 0),
        (lambda x, rng: (x * np.exp(0.4j * np.pi * np.arange(32))).real, 0.2),
    ],
    ids=["on I", "on Q", "passband"],
)
def test_a_real_signal_in_complex_noise_is_neither_inverted_nor_distorted(link, frequency_offset):
    response = measure_response(link)
    assert (response.inverted, response.distortion_db, response.axis_deg) == (False, None, None)
    assert response.frequency_offset == pytest.approx(frequency_offset, abs=1e-4)


def test_a_filter_of_many_equal_taps_is_detected():
    response = measure_response(lambda x, rng: filter_stream(x, np.sign(LONG_TAPS[:48]) / 48**0.5))
    assert (response.memory, response.distortion_db, response.inverted) == (47, None, False)


def test_a_cyclic_filter_has_its_own_memory():
    response = measure_response(lambda x, rng: 0.8 * x + 0.6 * np.roll(x, 2, 1))
    assert (response.memory, response.distortion_db, response.smears) == (2, None, False)
    assert response.gain_db == pytest.approx(0, abs=0.2)


def test_oversampling_is_distinguished_from_a_tail():
    response = measure_response(lambda x, rng: shift_blocks(x.repeat(2, 1), 10, 50))
    assert (response.samples_per_use, response.lag, response.memory) == (2, 5, 0)


def test_strong_distortion_is_not_noise():
    response = probe_with_noise(lambda x, rng: x / (np.abs(x) + 1e-9), snr_db=50).response
    assert response.snr_db == pytest.approx(50 + 10 * np.log10(np.pi / 4), abs=0.5)


@pytest.mark.parametrize("degrees", [0, 60])
def test_a_real_link_is_described_on_its_axis(degrees):
    def link(x, rng):
        return add_stream_echo(x * np.exp(-1j * np.radians(degrees))).real + rng.normal(
            0, 0.1, x.shape
        )

    result = probe_link(open_link(link), block_count=2048)
    response = result.response
    assert result.real_output and response.axis_deg == pytest.approx(degrees, abs=1)
    assert (response.memory, response.distortion_db, response.inverted) == (1, None, False)
    assert response.snr_db == pytest.approx(20 + 10 * np.log10(1.25), abs=0.3)
    assert suggest_block_shape(result, 8) == (4, 0)  # at 0.65 of the capacity of 3.5 bits per use


def test_a_real_output_may_carry_both_axes():
    response = probe_link(
        open_link(lambda x: x.real + shift_blocks(x, 1).imag), block_count=1024
    ).response
    assert (response.axis_deg, response.distortion_db) == (None, None)


def test_each_antenna_is_measured(workdir):
    (workdir / "link.py").write_text(
        "import numpy as np\n"
        "def f(x, rng):\n"
        "    y = np.stack([x, 2j * x, 0 * x], 1).repeat(2, 2)\n"
        "    return y + rng.normal(0, 0.05**0.5, (*y.shape, 2)) @ [1, 1j]"
    )
    arguments = ["probe", "--channel", "link.py:f", "--blocks", "1024"]
    result = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert result["antenna_snr_db"] == [
        pytest.approx(10, abs=0.2),
        pytest.approx(16, abs=0.2),
        None,
    ]
    assert (result["response"]["memory"], result["response"]["samples_per_use"]) == (0, 2)
    capacity = np.log2(1 + 2 * (10 + 40))
    assert result["frames"]["bits_per_use"] == pytest.approx(
        capacity - 2 * SHAPING_LOSS_BITS, abs=0.05
    )
    assert "3 × 64 complex samples for 32 uses" in CliRunner().invoke(main, arguments).stdout


def open_20_db_link(clean):
    def link(x, rng):
        y = clean(x, rng)
        return y + 0.1 * draw_complex_noise(rng, y.shape)

    return open_link(link)


def add_frequency_offset(x, rng):
    return x * np.exp(0.02j * np.pi * np.arange(x.shape[1]))


def add_fading_echo(x, rng):
    return x + 0.3 * sample_fades(x, rng) * shift_blocks(x, 2)


def add_phase_noise(x, rng):
    start = rng.uniform(0, 2 * np.pi, (len(x), 1))
    return x * np.exp(1j * (start + rng.normal(0, 0.01, x.shape).cumsum(1)))


# name: (link, capacity behind a linear equaliser, axes, bits, pilots, frame)
FRAME_LINKS = {
    "awgn": (lambda x, rng: x, np.log2(101), 2, 7, 0, 1024),
    "echo": (lambda x, rng: add_stream_echo(x, 60), np.log2(126**2 - 100**2) / 2, 2, 7, 0, 1024),
    "no Q": (lambda x, rng: 1j * x.real, np.log2(201) / 2, 1, 4, 0, 1024),
    "low SNR": (lambda x, rng: 0.02 * x, np.log2(1.04), 0, 1, 0, 146),
    "fading": (
        lambda x, rng: sample_fades(x, rng) * x,
        exp1(0.01) * np.exp(0.01) / np.log(2),
        2,
        7,
        4,
        64,
    ),
    "phase noise": (add_phase_noise, np.log2(1 + 1 / (0.01 + 64e-4 / 6)), 2, 7, 4, 64),
}


@pytest.mark.parametrize("name", FRAME_LINKS)
def test_the_suggested_frame_follows_the_closed_form_rate(name):
    clean, capacity, axes, bits, pilots, frame = FRAME_LINKS[name]
    shape = run_frame_trial(open_20_db_link(clean), 0).shape
    assert shape.bits_per_use == pytest.approx(
        capacity - axes * SHAPING_LOSS_BITS, rel=0.04, abs=0.01
    )
    assert (shape.pilots, shape.frame) == (pilots, pytest.approx(frame, rel=0.2))
    assert shape.bits == pytest.approx(bits, abs=name == "fading")


def test_a_filter_after_the_noise_does_not_change_the_rate():
    def link(x, rng):
        return filter_stream(x + 0.1 * draw_complex_noise(rng, x.shape), [1], [1, -0.8])

    shape = run_frame_trial(open_link(link), 0).shape
    assert shape.bits_per_use == pytest.approx(np.log2(101) - 2 * SHAPING_LOSS_BITS, rel=0.04)


@pytest.mark.parametrize(
    ("clean", "reason"),
    [
        (add_frequency_offset, "changes within a frame"),
        (add_fading_echo, "echoes change"),
        (lambda x, rng: x * draw_complex_noise(rng, x.shape), "too little of the link's output"),
        (lambda x, rng: x @ np.eye(32), "a block of 1,024 uses failed"),
        (lambda x, rng: x[:, ::2], "a sample for every use"),
    ],
)
def test_frames_are_not_suggested_where_they_would_fail(clean, reason):
    trial = run_frame_trial(open_20_db_link(clean), 0)
    assert trial.shape is None and reason in trial.rejection_reason


def suggest_from_journal(link, directory, **shape):
    """From the journal of a run's first blocks, with a link that can no longer send."""
    settings = Settings(**shape)
    BlockCollector(TrainingSender(MeteredLink(link), settings, directory)).send_random_blocks(1024)
    link.transmit = None
    calls = Journal(directory).read_calls()
    return suggest_frame_settings(settings, link, calls)


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (stream_links.ringing, {"uses": 4, "pilots": 0, "snr_db": 12}, (4, 1, 0, 1024)),
        (stream_links.two_antennas, {"snr_db": (5, 15)}, (5, 1, 4, 64)),
    ],
)
def test_a_short_block_run_gets_a_frame_suggestion(function, shape, expected, tmp_path):
    result = suggest_from_journal(open_link(function), tmp_path, **shape)
    assert result == dict(zip(("bits", "uses", "pilots", "frame"), expected, strict=True))


@pytest.mark.parametrize(("uses", "advised"), [(1, True), (2, False), (8, True)])
def test_an_awgn_link_suits_frames_unless_the_rate_fits_it(uses, advised, tmp_path):
    result = suggest_from_journal(
        open_20_db_link(lambda x, rng: x), tmp_path, bits=8, uses=uses, pilots=0
    )
    assert bool(result) == advised


@pytest.mark.parametrize(
    "clean", [add_frequency_offset, add_fading_echo, lambda x, rng: x.repeat(17, 1)]
)
def test_no_advice_for_links_that_frames_cannot_track(clean, tmp_path):
    assert suggest_from_journal(open_20_db_link(clean), tmp_path) is None


def test_no_advice_without_blocks():
    assert suggest_frame_settings(Settings(), open_link("awgn"), []) is None
