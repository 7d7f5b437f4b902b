"""The final receiver: at other SNRs, calibrated, and on long outputs."""

import numpy as np
import pytest
from scipy.special import ndtr

from benchmarks import links
from e2e_keras.channels.fading import multipath
from e2e_keras.channels.open import open_link
from e2e_keras.core.units import build_bit_table
from e2e_keras.errors import UserError
from e2e_keras.evaluation import measure
from e2e_keras.models.codebook import draw_random_symbols, set_symbols
from e2e_keras.schemes.block.modems.classical import build_exact_modem
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.surrogate.projection import should_project
from e2e_keras.schemes.block.training import calibration
from e2e_keras.settings import Settings
from tests.schemes.tools import build_trainer

RNG = np.random.default_rng


def build_modem(schedule):
    return LearnedBlockTransceiver(*schedule.networks, schedule.settings.bits)


def build_calibrated_modem(schedule, held_out):
    modem = schedule.modem
    result = calibration.calibrate_receiver(modem, schedule.loops.simulator, held_out, RNG(0))
    receiver = calibration.build_final_receiver(modem, result)
    return LearnedBlockTransceiver(modem.networks.transmitter, receiver, schedule.settings.bits)


def measure_bler(modem, link, snr_db, blocks):
    return measure(modem, link, snr_db, max_blocks=blocks, precision=None).bler


def test_a_receiver_trained_at_10_db_has_no_floor_on_multipath():
    trainer = build_trainer(Settings(), link := multipath())
    trainer.run_round()
    schedule, modem = trainer.schedule, trainer.schedule.modem
    modem.surrogate.refit_weights(schedule.collector.send_random_blocks(8000), RNG(0))
    set_symbols(modem.networks.transmitter, draw_random_symbols(schedule.settings, "test"))
    modem.match_receiver()
    plain = build_modem(schedule)
    adaptive, exact = (
        build_calibrated_modem(schedule, None),
        build_exact_modem(plain.codebook, link, 20),
    )
    assert measure_bler(adaptive, link, 10, 50_000) < 1.02 * measure_bler(plain, link, 10, 50_000)
    assert measure_bler(adaptive, link, 20, 200_000) < 1.4 * measure_bler(exact, link, 20, 200_000)
    assert (
        measure_bler(adaptive, link, 30, 200_000)
        < 5e-5
        < 2e-4
        < measure_bler(plain, link, 30, 200_000)
    )


@pytest.mark.parametrize("noise_scale", [0.5, 2.0])
def test_no_constant_scaling_of_the_llrs_raises_the_gmi(noise_scale):
    """The receiver was fitted to noise of another deviation, as rare errors call for."""
    settings = Settings(bits=4, uses=2, pilots=0, snr_db=4, budget=100_000)
    trainer = build_trainer(settings, open_link(links.add_noise))
    trainer.run_round()
    schedule, symbols = trainer.schedule, trainer.schedule.modem.codebook
    schedule.set_surrogate(schedule.modem.surrogate, is_gaussian=False, is_compiled=False)
    set_symbols(schedule.modem.networks.transmitter, symbols)
    schedule.modem.match_receiver(noise_scale)
    test = schedule.send_codewords(40_000).blocks

    def find_best_gain(modem):
        margins = (1 - 2.0 * build_bit_table(4)[test.messages]) * modem.llr(test.received)
        gmi = [
            1 - np.logaddexp2(0, -s * margins / np.log(2)).mean()
            for s in 2 ** np.arange(-2, 2.1, 0.25)
        ]
        return max(gmi) / gmi[8] - 1

    assert find_best_gain(build_modem(schedule)) > 0.05
    held_out = schedule.send_codewords(4000).blocks
    assert find_best_gain(build_calibrated_modem(schedule, held_out)) < 0.005


def open_oversampled_link(samples):
    """Each symbol is held for many samples, and the noise is spread over them."""

    def link(x, snr_db, rng):
        count = samples // x.shape[1]
        return 3 + links.add_noise(x.repeat(count, 1), snr_db - 10 * np.log10(count), rng)

    return open_link(link)


def test_a_long_output_is_learned_nearly_as_well_as_its_matched_filters_output():
    trainer = build_trainer(
        Settings(bits=2, uses=1, pilots=0, snr_db=4, budget=8192), open_oversampled_link(512)
    )
    trainer.run_round()
    resumed = build_trainer(trainer.schedule.settings, open_oversampled_link(512))
    resumed.set_state(trainer.get_state())
    resumed.run_round()
    assert resumed.schedule.collector.replay_buffer.received.shape[1] == 10
    qpsk = 1 - ndtr(10**0.2) ** 2
    assert (
        0.85 * qpsk
        < measure_bler(build_modem(resumed.schedule), open_oversampled_link(512), 4, 8000)
        < 1.35 * qpsk
    )


def test_an_output_past_the_limit_is_refused_at_once():
    trainer = build_trainer(Settings(uses=1, pilots=0, budget=512), open_oversampled_link(8193))
    with pytest.raises(
        UserError, match="8,193 samples per block, but training supports at most 8,192"
    ):
        trainer.run_round()
    assert trainer.metered_link.blocks_sent == 16


def test_an_output_is_projected_only_if_a_full_matrix_can_follow():
    assert should_project(512, 4, 100) and not should_project(64, 4, 100)
    assert not should_project(400, 128, 10**6) and not should_project(110, 16, 100)
    with pytest.raises(UserError, match="decimate"):
        should_project(4096, 128, 10**6)
