"""What every trainer of every scheme guarantees, with its shipped constants."""

from functools import cache

import numpy as np
import pytest
from scipy.special import ndtr

from e2e_keras.channels.fading import Fading
from e2e_keras.schemes import get_scheme
from e2e_keras.settings import SCHEMES, Settings
from tests.schemes.tools import build_trainer

SHAPES = {"block": {"uses": 2}, "single_carrier": {"uses": 2, "frame": 32, "power": "block"}}
BUDGETS = {"ddpg": 4096, "ddpg-paper": 230_000, "alternating": 20_000, "backprop": 160_000}
# Two bits in two uses at 0 dB: two BPSK symbols are a lower bound on what a trainer should learn.
BPSK_ERROR_RATE = 1 - ndtr(2**0.5) ** 2

pytestmark = pytest.mark.parametrize(
    "case",
    [(scheme, name) for scheme, options in SCHEMES.items() for name in options.trainers],
    ids="-".join,
)


def build_settings(case):
    scheme, name = case
    settings = Settings(
        trainer=name, budget=BUDGETS[name], bits=2, snr_db=0, peak_db=1.0, **SHAPES[scheme]
    )
    assert settings.scheme == scheme
    return settings


def run_remaining_rounds(trainer):
    rounds = iter(lambda: trainer.is_finished, True)
    return [(trainer.run_round(), trainer.get_state()) for _ in rounds]


@cache
def train_case(case):
    trainer = build_trainer(build_settings(case), Fading(np.inf))
    return trainer, run_remaining_rounds(trainer)


def send_test_messages(case):
    """(messages, transmitted blocks, decided messages), without the product's measuring code."""
    settings, rng = build_settings(case), np.random.default_rng(0)
    modem = get_scheme(settings).build_modem(train_case(case)[0].networks, settings)
    messages = rng.integers(4, size=(2**15 // settings.frame, *settings.message_shape))
    blocks = modem.encode(messages)
    noise = rng.normal(0, 0.5**0.5, (*blocks.shape, 2)) @ [1, 1j]
    return messages, blocks, modem.decode(blocks + noise)


def test_progress_rises_to_the_end_within_the_budget(case):
    progress, budget = [each for each, _ in train_case(case)[1]], BUDGETS[case[1]]
    assert len(progress) > 1
    for values in zip(*((p.fraction, p.step, p.blocks_sent) for p in progress), strict=True):
        assert list(values) == sorted(values)
    assert progress[-1].fraction == 1
    assert 0.95 * budget < progress[-1].blocks_sent <= budget


def test_the_transmitter_keeps_the_power_limits(case):
    power = np.abs(send_test_messages(case)[1]) ** 2
    assert power.mean(1).max() <= 1 + 1e-5 and power.max() <= 10**0.1 + 1e-5


def test_a_small_task_is_learned_to_a_threshold(case):
    messages, _, decided = send_test_messages(case)
    # The reference trainers get a small share of their default budgets. Guessing gives 0.75.
    assert np.mean(decided != messages) < (1.1 * BPSK_ERROR_RATE if case[1] == "ddpg" else 0.5)


def test_the_result_is_that_of_the_final_test(case):
    trainer, rounds = train_case(case)
    result, last = trainer.get_result(), rounds[-1][0]
    if case[0] == "block":
        assert last.bler == result.error_log.reported_bler < 0.5
        assert len(result.error_log.flips) == min(BUDGETS[case[1]] // 4, 16_384)
    else:
        assert f"{last.scalars['gmi/real']:.3f} ±" in result.remarks[-1]
        assert 2 * 32 / 65 * result.gmi_log.gmi == pytest.approx(last.scalars["gmi/real"], abs=0.03)


@pytest.mark.parametrize("round_index", [-2, -1])
def test_a_restored_trainer_ends_in_the_same_state_of_plain_arrays(case, round_index):
    trainer, rounds = train_case(case)
    resumed = build_trainer(build_settings(case), Fading(np.inf))
    resumed.set_state(rounds[round_index][1])
    run_remaining_rounds(resumed)
    np.testing.assert_equal(resumed.get_state(), trainer.get_state())
    assert resumed.get_result().remarks == trainer.get_result().remarks
    assert not any(array.dtype.hasobject for array in trainer.get_state().values())
