"""Where the surrogate is wrong, real blocks decide. Here a change of the link makes it wrong."""

from dataclasses import replace

import numpy as np
import pytest

from e2e_keras.channels.open import open_link
from e2e_keras.models.codebook import set_symbols
from e2e_keras.schemes.block.training import ddpg_round, selection
from e2e_keras.schemes.block.training.real_rewards import RealRewardPolicy
from e2e_keras.schemes.block.training.updates import LoopParameters
from e2e_keras.settings import Settings
from tests.schemes.tools import MutableLink, add_noise_above_real_axis, build_trainer

BPSK = np.array([[1], [-1]], np.complex64)


def build_schedule(is_gaussian=True):
    """A schedule after its first round, with BPSK and its ML receiver, and its link."""
    settings, link = Settings(bits=1, uses=1, pilots=0, budget=100_000), MutableLink()
    trainer = build_trainer(settings, open_link(link))
    trainer.run_round()
    schedule = trainer.schedule
    schedule.set_surrogate(schedule.modem.surrogate, is_gaussian, is_compiled=False)
    load_symbols(schedule, BPSK)
    schedule.modem.match_receiver()
    return schedule, link


def load_symbols(schedule, symbols):
    set_symbols(schedule.modem.networks.transmitter, symbols)
    return schedule.modem.networks.get_weights()


def build_optimizer(schedule, **flags):
    return replace(schedule.optimizer, policy=RealRewardPolicy(**flags))


def measure_bler(schedule):
    return schedule.loops.scorer.score_real(schedule.send_codewords(20_000).blocks).errors.mean()


def test_new_blocks_show_a_mismatch_only_if_the_surrogate_is_wrong():
    schedule, link = build_schedule()
    policy, scorer, rng = RealRewardPolicy(), schedule.loops.scorer, np.random.default_rng(0)
    policy.test_surrogate(scorer, schedule.send_exploration(4000).blocks, rng)
    assert not policy.has_model_mismatch
    link.fault = add_noise_above_real_axis
    policy.test_surrogate(scorer, schedule.send_exploration(4000).blocks, rng)
    assert policy.has_model_mismatch


def test_a_mismatch_replaces_a_closed_form_receiver_by_a_trainable_one():
    schedule, link = build_schedule()
    link.fault = add_noise_above_real_axis
    schedule.refit_surrogate(schedule.send_exploration(1000))
    assert not schedule.modem.is_gaussian


def test_the_actor_ascends_the_fitted_slope_only_if_held_out_blocks_confirm_it():
    schedule, link = build_schedule()
    loops, rng = schedule.loops, np.random.default_rng(0)
    for is_faulty in (False, True):
        link.fault = add_noise_above_real_axis if is_faulty else link.fault
        replay, held_out = schedule.send_codewords(20_000, 0.2).blocks.split_holdout()
        loops.reset_critic()
        critic_only = LoopParameters(np.ones(500), receiver_scale=0)
        loops.run_ddpg_loop(replay, critic_only, rng)
        trust = loops.estimate_trust(held_out, rng)
        assert trust > 0.5 if is_faulty else trust == 0
    parameters = LoopParameters(np.ones(500), 0.5, 0, trust=trust, trust_radius=0.2)
    loops.run_ddpg_loop(replay, parameters, rng)
    offsets = schedule.modem.codebook.imag
    assert np.all(offsets < -0.1) and np.all(offsets > -0.25)  # within the trust region


@pytest.mark.parametrize("had_mismatch", [False, True])
def test_after_a_mismatch_the_actor_stays_near_the_blocks_that_were_sent(had_mismatch):
    schedule, _ = build_schedule()
    symbols = np.exp([[0.2j], [-0.2j]]).astype(np.complex64)  # far from the optimum
    load_symbols(schedule, symbols)
    schedule.send_exploration(2000)
    optimizer = build_optimizer(schedule, has_trained_receiver=had_mismatch)
    ddpg_round.run_ddpg_updates(optimizer, 0, schedule.ddpg_round_count)
    assert (np.abs(schedule.modem.codebook - symbols).max() < 0.25) == had_mismatch


def test_the_receiver_learns_from_replayed_blocks_of_every_round_during_ddpg():
    schedule, link = build_schedule(is_gaussian=False)
    link.fault = lambda x, rng: 1j * x
    for _ in range(3):
        schedule.send_exploration(2000)
    optimizer = build_optimizer(schedule, has_model_mismatch=True)
    replay, held_out = optimizer.select_replay(0.2)
    assert len(replay) + len(held_out) > 5800 and measure_bler(schedule) > 0.4
    optimizer.loops.reset_critic()
    real_share = optimizer.policy.select_real_share(schedule.modem, replay)
    ddpg_round.run_ddpg_loop(optimizer, replay, LoopParameters(np.ones(500), real_share=real_share))
    assert measure_bler(schedule) < 0.03


def test_fine_tuning_keeps_only_what_held_out_blocks_confirm():
    schedule, link = build_schedule(is_gaussian=False)
    link.fault = lambda x, rng: np.exp(1j) * x
    weights = schedule.modem.networks.get_weights()
    replay, held_out = schedule.send_codewords(12_000).blocks.split_holdout()
    mislabelled = replace(replay, messages=1 - replay.messages)
    schedule.optimizer.fine_tune_on_real_blocks(mislabelled, held_out)
    np.testing.assert_equal(schedule.modem.networks.get_weights(), weights)
    assert measure_bler(schedule) > 0.06
    schedule.optimizer.fine_tune_on_real_blocks(replay, held_out)
    assert measure_bler(schedule) < 0.015  # the best receiver has 0.006


def test_a_mismatch_in_the_last_round_still_leads_to_fine_tuning():
    schedule, link = build_schedule(is_gaussian=False)
    link.fault = lambda x, rng: np.exp(1j) * x
    batch = schedule.send_codewords(12_000)  # the surrogate is not refitted to these
    schedule.policy.test_surrogate(schedule.loops.scorer, batch.blocks, np.random.default_rng(0))
    schedule.finish_receiver(batch)
    assert measure_bler(schedule) < 0.015


@pytest.mark.parametrize("had_mismatch", [False, True])
def test_a_slight_real_lead_decides_the_comparison_only_after_a_mismatch(had_mismatch):
    schedule, _ = build_schedule()
    start_weights = load_symbols(schedule, 0.7 * BPSK)
    load_symbols(schedule, BPSK)  # stronger, so the surrogate prefers it
    optimizer = build_optimizer(schedule, has_trained_receiver=had_mismatch)
    assert selection.select_best_modem(optimizer, start_weights, z_score=-1.0) == had_mismatch


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_start_is_kept_if_real_blocks_prefer_it_whatever_the_surrogate_predicts(is_faulty):
    schedule, link = build_schedule()
    start_weights = load_symbols(schedule, 0.7 * BPSK)
    load_symbols(schedule, 1j * BPSK)  # stronger, so the surrogate prefers it
    if is_faulty:
        link.fault = lambda x, rng: x.real + 0.3j * x.imag
    _, lead = selection.compare_on_link(schedule.optimizer, start_weights, 10_000)
    assert selection.select_best_modem(schedule.optimizer, start_weights, lead) == is_faulty
    expected = (0.7 if is_faulty else 1j) * BPSK
    np.testing.assert_allclose(schedule.modem.codebook, expected, atol=1e-5)
