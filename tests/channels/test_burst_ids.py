"""Through a waveform, a call never returns the blocks of another call."""

import numpy as np
import pytest

from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.channels.waveform_link import ID_LENGTH
from e2e_keras.errors import LinkError
from e2e_keras.settings import Settings
from e2e_keras.waveform.burst import PILOT_SPACING

SEED = (1, 2)
WAVEFORM = Settings(samples_per_symbol=4)
FIRST, SECOND = draw_complex_noise(np.random.default_rng(0), (2, 30, 64))


@pytest.mark.parametrize("block_count", [3, 30])
def test_earlier_bursts_in_the_output_are_skipped(block_count):
    history = []

    def concatenate_history(x):
        history.append(x)
        return np.concatenate(history, axis=1)

    with open_link(concatenate_history, settings=WAVEFORM) as link:
        for sent in (FIRST, SECOND[:block_count], -FIRST, 0 * FIRST):
            assert link.transmit(sent, 0, SEED) == pytest.approx(sent, abs=0.1)


@pytest.mark.parametrize(("sent", "seed"), [(SECOND, SEED), (FIRST, (3, 4))])
def test_a_link_that_returns_the_previous_burst_is_refused(sent, seed):
    history = []

    def get_previous_burst(x):
        history.append(x)
        return history[-2] if len(history) > 1 else 0 * x

    with open_link(get_previous_burst, settings=WAVEFORM) as link:
        link.transmit(FIRST, 0, SEED)
        with pytest.raises(LinkError, match="an earlier burst"):
            link.transmit(sent, 0, seed)


def test_a_burst_of_another_job_counts_as_lost():
    history = []

    def get_first_burst(x):
        history.append(x)
        return history[0]

    for sent in (FIRST, SECOND):
        with open_link(get_first_burst, settings=WAVEFORM) as link:
            received = link.transmit(sent, 0, SEED)
    assert abs(np.vdot(received, FIRST)) < 0.2 * FIRST.size
    assert not link.get_sync_statistics()


def test_a_weak_burst_is_identified():
    def add_noise(x, snr_db, rng):
        return x + draw_complex_noise(rng, x.shape, 4 * 10 ** (-snr_db / 10))

    with open_link(add_noise, settings=WAVEFORM) as link:
        for index in range(10):
            received = link.transmit(FIRST, -4, (index, 0))
            assert abs(np.vdot(received, FIRST)) > 0.5 * FIRST.size


@pytest.mark.parametrize("block_count", [1, 30])
def test_blocks_are_transmitted_as_in_a_file(block_count):
    history, sent = [], 1000 * FIRST.reshape(block_count, -1)  # the pilots become negligible
    with open_link(lambda x: history.append(x[0]) or x, settings=WAVEFORM) as link:
        link.transmit(sent, 0, SEED)
        expected = link.waveform.modulate_burst(sent)
    transmitted = history[0][4 * (ID_LENGTH + ID_LENGTH // PILOT_SPACING) :][: len(expected)]
    assert transmitted == pytest.approx(expected, abs=10)
