"""The block limits of an evaluation, for every scheme."""

import re
from dataclasses import replace

import pytest

from e2e_keras.channels.fading import awgn, rayleigh
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.errors import UserError
from e2e_keras.settings import Settings
from tests.evaluation.helpers import GrayQpsk, create_plan, open_baseline, run_evaluation

BLOCK_SETTINGS = Settings(bits=2, uses=1, pilots=0, snr_db=12)
parametrize_schemes = pytest.mark.parametrize(
    "settings",
    [
        replace(BLOCK_SETTINGS, frame=frame, **waveform)
        for frame in (1, 256)
        for waveform in ({}, {"samples_per_symbol": 2})
    ],
    ids=["block", "block with waveform", "frame", "frame with waveform"],
)


def add_noise(x, snr_db, rng):
    return x + draw_complex_noise(rng, x.shape, 10 ** (-snr_db / 10))


def get_requested_cap(link, settings, cap, **keywords):
    with pytest.raises(UserError, match=f"cap is {cap:,}") as raised:
        create_plan(link, settings, max_blocks=cap, **keywords)
    return int(re.search(r"needs ([\d,]+)", str(raised.value))[1].replace(",", ""))


@parametrize_schemes
@pytest.mark.parametrize("channel", ["rayleigh", add_noise], ids=["built in", "function"])
@pytest.mark.parametrize("keywords", [{}, {"baselines": False}, {"blocks": 500}], ids=str)
def test_requested_cap_and_every_higher_one_is_accepted(settings, channel, keywords):
    link, keywords = open_link(channel, settings=settings), {"receiver_budget": 4096} | keywords
    requested = get_requested_cap(link, settings, 1, **keywords)
    assert get_requested_cap(link, settings, requested - 1, **keywords) == requested
    for cap in range(requested, requested + 130):  # spans several steps of the trials' sizes
        assert create_plan(link, settings, max_blocks=cap, **keywords).total_blocks <= cap


@parametrize_schemes
def test_evaluation_runs_within_the_requested_cap(settings):
    link, modem = open_link(add_noise, settings=settings), open_baseline(GrayQpsk(), settings).modem
    keywords = {"snrs": 12, "baselines": False}
    cap = get_requested_cap(link, settings, 1, **keywords)
    result = run_evaluation(modem, link, settings, max_blocks=cap, **keywords)
    assert 0.9 * cap < result.blocks_sent <= cap
    assert (result.emission is not None) == settings.is_pulse_shaped


@pytest.mark.parametrize("keywords", [{}, {"blocks": 100}], ids=str)
def test_cap_covers_the_context_of_a_user_modem(keywords):
    contextual = GrayQpsk()
    contextual.context = 64
    modem, user = (open_baseline(each, BLOCK_SETTINGS) for each in (GrayQpsk(), contextual))
    keywords = {"snrs": 12, "baselines": False, "user_baselines": [user], **keywords}
    cap = get_requested_cap(awgn(), BLOCK_SETTINGS, 1, **keywords)
    result = run_evaluation(modem.modem, awgn(), BLOCK_SETTINGS, max_blocks=cap, **keywords)
    assert result.blocks_sent <= cap


@pytest.mark.parametrize("cap", [30_000, 10**6, 10**12])
@pytest.mark.parametrize("settings", [Settings(), replace(BLOCK_SETTINGS, frame=256)])
def test_plan_uses_nearly_all_of_its_cap(settings, cap):
    for link in (rayleigh(), open_link(add_noise)):
        plan = create_plan(link, settings, max_blocks=cap, receiver_budget=4096)
        assert 0.99 * cap < plan.total_blocks <= cap


def test_insufficient_cap_suggests_no_baselines():
    with pytest.raises(UserError, match="--no-baselines"):
        create_plan(open_link(add_noise), Settings(), max_blocks=20_000, receiver_budget=16_384)
