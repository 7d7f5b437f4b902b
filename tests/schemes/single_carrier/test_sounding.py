"""The channel profile that is estimated from random frames, and the alignment that it gives."""

import numpy as np
import pytest

from benchmarks import links, stream_links
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import build_aligner
from e2e_keras.schemes.single_carrier.surrogate.sounding import estimate_channel_profile
from e2e_keras.settings import Settings


def estimate_profile(link, length=512, frame_count=64, snr_db=15, pilots=0, seed=0):
    rng = np.random.default_rng(seed)
    transmitted = draw_complex_noise(rng, (frame_count, length))
    transmitted[:, :pilots] = 1
    received = link(transmitted, snr_db, rng)
    flat = received.reshape(frame_count, -1).astype(np.complex64)
    return estimate_channel_profile(transmitted, flat, received.shape[1:], pilots)


def test_sounding_finds_the_delay_and_echoes_far_to_either_side():
    profile = estimate_profile(stream_links.far_echoes)
    assert (profile.delay, profile.memory, profile.fades, profile.ignores_q) == (
        5,
        30,
        False,
        False,
    )


def test_a_link_without_memory_has_none_whatever_its_gain_and_offset():
    profile = estimate_profile(
        lambda x, snr_db, rng: 1e-4 * links.add_noise(x, snr_db, rng) + 3e-3j
    )
    assert (profile.delay, profile.memory, profile.fades, profile.branches) == (0, 0, False, 1)
    np.testing.assert_allclose(profile.offset, (0, 3e-3), atol=3e-6)
    assert profile.scale == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize(("length", "frames"), [(9, 4000), (512, 64)])
def test_sounding_finds_fading_antennas_in_short_frames_and_long(length, frames):
    profile = estimate_profile(stream_links.two_antennas, length, frames, pilots=1)
    assert (profile.branches, profile.delay, profile.memory, profile.fades) == (2, 0, 0, True)


@pytest.mark.parametrize("seed", range(5))
def test_few_frames_show_fading_and_no_false_memory(seed):
    def apply_fading(x, snr_db, rng):
        return links.add_noise(links.draw_gaussian(rng, len(x), 1) * x, snr_db, rng)

    steady, fading = (
        estimate_profile(link, 1024, 8, seed=seed) for link in (links.add_noise, apply_fading)
    )
    assert (steady.memory, steady.fades, fading.memory, fading.fades) == (0, False, 0, True)


def test_sounding_finds_a_square_law_detector_that_ignores_q():
    profile = estimate_profile(
        lambda x, snr_db, rng: links.add_noise(np.roll(x.real, 3, 1) ** 2, snr_db, rng).real
    )
    assert (profile.delay, profile.memory, profile.ignores_q) == (3, 0, True)


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        (
            lambda x, snr_db, rng: links.draw_gaussian(rng, *x.shape),
            "output is not correlated with the symbols",
        ),
        (lambda x, snr_db, rng: x[:, ::2], "a sample for every use"),
        (lambda x, snr_db, rng: x.repeat(17, 1), "17 samples per use"),
    ],
)
def test_a_link_that_frames_cannot_use_is_refused(link, cause):
    with pytest.raises(UserError, match=cause):
        estimate_profile(link)


@pytest.mark.parametrize(
    ("delay", "tail", "observed"), [(3, 0, (0, 8)), (3, 3, (0, 10)), (-3, 0, (1, 10))]
)
def test_antennas_and_oversampling_align_with_the_received_messages(delay, tail, observed):
    settings = Settings(bits=1, uses=2, pilots=2, frame=10)
    transmitted = np.arange(1, settings.length + 1)
    delayed = np.pad(transmitted, (3 + delay, 6))[3 : 3 + settings.length + tail]
    gains = np.array([[1, 2], [1j, 3j]])  # [antenna, instant within a use]
    received = (gains[:, None] * delayed[:, None]).reshape(1, 2, -1)
    link = ChannelProfile(received.shape[1:], 4, delay)
    assert link.get_received_slice(settings) == slice(*observed)
    aligned = from_iq(build_aligner(settings, link)(to_iq(received)))[0]
    symbols = transmitted[2 + 2 * observed[0] : 2 + 2 * observed[1]]
    np.testing.assert_allclose(aligned[1:], symbols[:, None] * gains.ravel())
    np.testing.assert_allclose(aligned[0], (1.5 if delay > 0 else 0) * gains.ravel())
