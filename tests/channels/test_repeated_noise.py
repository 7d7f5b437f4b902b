"""The check for repeated noise: on frames, behind a codec, and through a waveform."""

import itertools

import numpy as np
import pytest
from scipy.signal import butter, lfilter

from benchmarks import stream_links
from e2e_keras.channels import repeated_noise
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.errors import LinkError
from e2e_keras.settings import Settings


def draw_fixed_noise(shape):
    return draw_complex_noise(np.random.default_rng(0), shape)


def add_noise(x, rng):
    return x + draw_complex_noise(rng, x.shape, 0.1)


def apply_fade(x, rng):
    return x * draw_complex_noise(rng, (len(x), 1))


def shift_frequency(x):
    return x * np.exp(0.1j * np.arange(x.size)).reshape(x.shape)


POOL = draw_fixed_noise((16384,))
RESTARTED = {
    "plain": lambda x: x + draw_fixed_noise(x.shape),
    "one bit": lambda x: np.sign((x + draw_fixed_noise(x.shape)).real),
    "new fades": lambda x, rng: apply_fade(x, rng) + draw_fixed_noise(x.shape),
    "a new phase": lambda x, rng: (x + draw_fixed_noise(x.shape)) * np.exp(6j * rng.random()),
    "echoes": lambda x: stream_links.ringing(x, 15, np.random.default_rng(0)),
    "needs a signal": lambda x: x + draw_fixed_noise(x.shape) if np.abs(x).max() > 1e-3 else None,
    "one antenna": lambda x, rng: np.stack([add_noise(x, rng), x + draw_fixed_noise(x.shape)], 1),
}
POOLED = {
    "complex": lambda x, rng: apply_fade(x, rng) + rng.choice(POOL, x.shape),
    "real": lambda x, rng: (x + rng.choice(POOL[:1000], x.shape)).real,
}
FRESH = {
    "echoes": stream_links.far_echoes,
    "antennas": stream_links.two_antennas,
    "one bit": lambda x, rng: np.sign(add_noise(apply_fade(x, rng), rng).real),
    "eight bits": lambda x, rng: np.round(128 * add_noise(x, rng)),
    "held samples": lambda x, rng: add_noise(x, rng).repeat(4, 1),
    "scrambled": lambda x, rng: add_noise(apply_fade(x, rng) * draw_fixed_noise(x.shape[1:]), rng),
    "a fixed interferer": lambda x, rng: add_noise(x + draw_fixed_noise(x.shape[1:]), rng),
    "noiseless": lambda x: x,
    "noiseless fades": lambda x, rng: apply_fade(x, rng) * draw_fixed_noise(x.shape[1:]),
    "noiseless offset": shift_frequency,
    "noiseless ringing": lambda x: lfilter([1], [1, -0.99j], x.ravel()).reshape(x.shape),
    "noiseless rounding": lambda x: np.fft.ifft(np.fft.fft(x.ravel())).reshape(x.shape),
}
LENGTHS = (2, 9, 250, 1025, 8192)


def check_frames(function, length, settings=None):
    frame_counts = []
    with open_link(function, settings=settings) as link:

        def send_frames(frames):
            frame_counts.append(len(frames))
            return link.transmit_checked(frames, 10, (len(frame_counts), 0))

        try:
            repeated_noise.check_frame_noise(send_frames, length)
        finally:
            assert sum(frame_counts) == repeated_noise.count_check_frames(length)


@pytest.mark.parametrize(
    ("links", "name", "cause"),
    [pytest.param(RESTARTED, name, "every call", id=name) for name in RESTARTED]
    + [pytest.param(POOLED, name, "stored pool", id=f"{name} pool") for name in POOLED],
)
def test_frames_with_repeated_noise_are_refused(links, name, cause):
    for length in LENGTHS:
        with pytest.raises(LinkError, match=cause):
            check_frames(links[name], length)


@pytest.mark.parametrize("name", FRESH)
def test_frames_with_fresh_noise_or_none_pass(name):
    for length in LENGTHS:
        check_frames(FRESH[name], length)


def transcode_audio(x):
    """A band-pass filter, then an adaptive delta codec whose state runs through the whole call."""
    audio = lfilter(*butter(2, [0.1, 0.8], "bandpass"), x.real.ravel())
    decoded, level, step = np.empty_like(audio), 0.0, 1e-3
    for index, sample in enumerate(audio.tolist()):
        code = max(-4, min(4, round((sample - level) / step)))
        decoded[index] = level = 0.9 * (level + code * step)
        step = max(1e-3, step * (0.9 + 0.05 * code**2) * 0.99 ** (index % 7))
    return decoded.reshape(x.shape)


def diagnose_blocks(function, settings=None):
    seeds, block = itertools.count(), draw_fixed_noise((32,))
    with open_link(function, settings=settings) as link:
        return repeated_noise.diagnose_repeated_noise(
            lambda x: link.transmit_checked(x, 10, (next(seeds), 0)), block, 1024
        )


@pytest.mark.parametrize("variance", [0, 1e-6, 1e-3])
def test_a_codecs_distortion_is_not_repeated_noise(variance):
    def transmit_audio(x, rng):
        return transcode_audio(x) + draw_complex_noise(rng, x.shape, variance).real

    assert diagnose_blocks(transmit_audio) is None
    check_frames(transmit_audio, 1025)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: transcode_audio(x + 0.1 * draw_fixed_noise(x.shape)),
        lambda x, rng: x * draw_fixed_noise((len(x), 1)) + draw_complex_noise(rng, x.shape, 1e-3),
        lambda x: x + draw_fixed_noise(x.shape) if np.abs(x).max() > 1e-3 else None,
    ],
    ids=["before a codec", "fades only", "needs a signal"],
)
def test_restarted_randomness_is_found_although_the_calls_differ(function):
    assert diagnose_blocks(function) == repeated_noise.RESTARTED_NOISE_ADVICE


def test_restarted_noise_is_found_through_a_waveform():
    settings = Settings(samples_per_symbol=4)
    assert diagnose_blocks(add_noise, settings) is None
    assert diagnose_blocks(RESTARTED["plain"], settings) == repeated_noise.RESTARTED_NOISE_ADVICE
    check_frames(add_noise, 1025, settings)
    with pytest.raises(LinkError, match="every call"):
        check_frames(RESTARTED["plain"], 1025, settings)
