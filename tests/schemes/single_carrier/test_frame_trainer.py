"""Frames through the default trainer, with few updates. The contract uses the shipped constants."""

import numpy as np
import pytest
from scipy.special import logsumexp

from benchmarks import links, stream_links
from e2e_keras import experiment
from e2e_keras.channels.open import open_link
from e2e_keras.codes import labelled
from e2e_keras.core.units import build_bit_table, from_iq
from e2e_keras.errors import UserError
from e2e_keras.models.codebook import set_symbols
from e2e_keras.runs.store import load_model, load_modem_networks
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.schemes.single_carrier.networks.layers import Neighbours
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import Demapper
from e2e_keras.schemes.single_carrier.networks.transmitter import (
    build_transmitter,
    calibrate_energy,
)
from e2e_keras.schemes.single_carrier.training import starts, tuning
from e2e_keras.schemes.single_carrier.training.rollback import RollbackPoint
from e2e_keras.settings import Settings
from e2e_keras.training.journal import Journal
from tests.schemes.tools import (
    MutableLink,
    add_noise_above_real_axis,
    build_trainer,
    finish_training,
)


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    monkeypatch.setattr(tuning, "LOOP_UPDATE_COUNT", 40)


def measure_gmi(modem, link, snr_db, messages=2**16):
    """Bits per message, with none of the product's own measuring."""
    rng = np.random.default_rng(1)
    sent = rng.integers(2**modem.bits, size=(messages // modem.frame, modem.frame))
    received = link(modem.encode(sent), snr_db, rng).reshape(len(sent), -1)
    signs = 1 - 2.0 * build_bit_table(modem.bits)[sent]
    return modem.bits * (1 - np.logaddexp(0, -signs * modem.llr(received)).mean() / np.log(2))


def build_schedule(link, code, **settings):
    """A schedule that has fitted its surrogate, with `code` and a linear receiver."""
    settings = Settings(**{"uses": 1, "pilots": 0, "frame": 64, "budget": 4096} | settings)
    schedule = build_trainer(settings, open_link(link)).schedule
    schedule.identify_surrogate(schedule.send_survey(512))
    starts.load_constellation(schedule.scorer, code.symbols)
    return schedule


@pytest.mark.parametrize("half_window", [0, 1, 4, 7, 30])
def test_a_window_holds_its_neighbours_in_order(half_window):
    rows = np.random.default_rng(0).normal(size=(2, 20, 3)).astype("f")
    padded = np.pad(rows, [(0, 0), (half_window, half_window), (0, 0)])
    expected = [padded[:, at : at + 2 * half_window + 1].reshape(2, -1) for at in range(20)]
    np.testing.assert_equal(Neighbours(half_window)(rows).numpy(), np.stack(expected, 1))


def test_the_demapper_gives_exact_llrs():
    rng = np.random.default_rng(0)
    centres, points = rng.normal(size=(8, 2)), rng.normal(size=(1, 50, 2)).astype("f")
    demapper = Demapper(3, 2)
    demapper.centres.assign(centres)
    llr = demapper([points, np.log([[[2.0, 3.0]]], dtype="f")])[0]
    logits = -((points[..., None, :] - centres) ** 2 @ [2, 3])
    zero, one = (logsumexp(logits[..., None], 2, build_bit_table(3) == bit) for bit in (0, 1))
    np.testing.assert_allclose(llr, zero - one, atol=1e-3)


@pytest.mark.parametrize(("power", "peak_db"), [("average", None), ("block", None), ("average", 2)])
def test_a_precoder_keeps_to_the_power_limits_and_leaves_frames_independent(power, peak_db):
    settings = Settings(bits=4, uses=1, pilots=2, frame=64, power=power, peak_db=peak_db)
    transmitter = build_transmitter(settings, ChannelProfile((66,), 1, memory=2), 64)
    set_symbols(transmitter, labelled.build_gray_qam(4, 1).symbols)
    rng, kernel = np.random.default_rng(0), transmitter.get_layer("correction").kernel
    kernel.assign(rng.normal(size=kernel.shape))
    calibrate_energy(transmitter)
    messages = rng.integers(16, size=(4096, 64))
    sent = from_iq(transmitter(messages))
    energy = np.abs(sent) ** 2
    assert np.all(sent[:, :2] == 1)
    assert 0.5 < (energy.mean(1).max() if power == "block" else energy.mean()) < 1.01
    assert (energy.max() < 10**0.2 + 1e-5) == (peak_db == 2)
    np.testing.assert_allclose(from_iq(transmitter(messages[:1])), sent[:1], atol=1e-5)


def test_gray_qam_starts_at_its_published_gmi():
    schedule = build_schedule(links.add_noise, labelled.build_gray_qam(4, 1), bits=4, snr_db=10.161)
    assert measure_gmi(
        LearnedFrameTransceiver(*schedule.networks), links.add_noise, 10.161
    ) == pytest.approx(3.2, abs=0.04)


def test_a_brief_run_beats_its_start_within_its_budget_and_reports_what_the_link_gives(frame_run):
    history, modem = frame_run.read_history(), experiment.load_modem(frame_run)
    measured = measure_gmi(modem, stream_links.ringing, 8) * 64 / 65
    assert history[-1]["blocks_sent"] == frame_run.settings.budget
    assert history[-1]["scalars"]["gmi/real"] == pytest.approx(measured, abs=0.06)
    linear = build_schedule(
        stream_links.ringing, labelled.build_gray_qam(2, 1), bits=2, pilots=1, snr_db=8
    )
    assert (
        measured
        > measure_gmi(LearnedFrameTransceiver(*linear.networks), stream_links.ringing, 8) * 64 / 65
    )
    assert load_model(frame_run.folder, "critic").output_shape == (None, 64)

    earlier = load_modem_networks(frame_run.folder)
    linear.modem.networks.set_weights(
        starts.select_finalists(linear.scorer, earlier)[starts.INIT_NAME]
    )
    assert (
        measure_gmi(LearnedFrameTransceiver(*linear.networks), stream_links.ringing, 8) * 64 / 65
        > measured - 0.05
    )


@pytest.mark.long
def test_ddpg_clearly_beats_a_linear_equaliser_where_the_amplifier_limits_it():
    schedule = build_schedule(
        stream_links.ringing, labelled.build_gray_qam(4, 1), bits=4, snr_db=20
    )
    linear = measure_gmi(LearnedFrameTransceiver(*schedule.networks), stream_links.ringing, 20)
    schedule.optimizer.run_ddpg_updates(6, schedule.collector.replay_buffer, is_explored=False)
    schedule.modem.calibrate_power()
    assert (
        measure_gmi(LearnedFrameTransceiver(*schedule.networks), stream_links.ringing, 20)
        > linear + 0.03
    )


@pytest.mark.long
def test_a_resumed_run_gives_the_same_networks_without_sending_anything_twice(tmp_path):
    sent = []

    def link(x, snr_db, rng):
        sent.append(len(x))
        return np.sign(links.add_noise(x[:, None] * [[1], [1j]], snr_db, rng).real)

    settings = Settings(bits=2, uses=1, pilots=0, frame=64, snr_db=5, budget=512)
    whole, resumed = (
        build_trainer(settings, open_link(link), journal_directory=tmp_path) for _ in range(2)
    )
    for _ in range(3):
        whole.run_round()
    resumed.set_state(whole.get_state())
    for trainer in (whole, resumed):
        finish_training(trainer)
    assert sum(sent) == settings.budget
    assert (
        whole.schedule.simulator.surrogate.quantiser
        == resumed.schedule.simulator.surrogate.quantiser
        is not None
    )
    np.testing.assert_equal(resumed.networks.get_weights(), whole.networks.get_weights())


def test_the_receiver_finds_each_antennas_fade_from_the_whole_frame():
    qam = labelled.build_gray_qam(4, 1)
    schedule = build_schedule(stream_links.two_antennas, qam, bits=4, pilots=1, snr_db=10)
    rng = np.random.default_rng(2)
    messages = rng.integers(16, size=(512, 64))
    # Maximum-ratio combining on the pilot alone, with the noise that this estimate adds.
    y = stream_links.two_antennas(
        LearnedFrameTransceiver(*schedule.networks).encode(messages), 10, rng
    )
    errors = np.abs(y[..., 1:, None] - y[..., :1, None] * qam.symbols[:, 0]) ** 2
    variance = 0.1 * (1 + np.abs(qam.symbols[:, 0]) ** 2)
    logits = -(errors / variance + np.log(variance)).sum(1)
    zero, one = (logsumexp(logits[..., None], 2, build_bit_table(4) == bit) for bit in (0, 1))
    signs = 1 - 2.0 * build_bit_table(4)[messages]
    ours = LearnedFrameTransceiver(*schedule.networks).llr(y.reshape(512, -1))
    ours, by_pilot = (4 * np.logaddexp(0, -signs * llr).mean() for llr in (ours, zero - one))
    assert ours < by_pilot


def test_real_frames_steer_the_actor_and_undo_a_round_where_the_surrogate_is_wrong():
    link = MutableLink()
    schedule = build_schedule(link, labelled.build_gray_pam(1, 1), bits=1)
    modem, messages = schedule.modem, np.arange(2).repeat(32)[None]

    def run_ddpg_round():
        frames = schedule.collector.send_messages(modem.encode_frames, 400, 0.2)
        return schedule.optimizer.run_ddpg_updates(4, frames, is_explored=True)

    start_weights = modem.networks.get_weights()
    assert not run_ddpg_round()
    modem.networks.set_weights(start_weights)
    link.fault = add_noise_above_real_axis
    assert run_ddpg_round() and np.all(modem.encode_frames(messages).imag < -0.1)

    # The weights stay the same, so only the real rewards can show the loss.
    point, good_reward = RollbackPoint(), schedule.measure_modem(100).reward
    assert not point.restore_if_better(schedule.scorer, good_reward)
    assert not point.restore_if_better(schedule.scorer, schedule.measure_modem(100).reward)
    link.fault = lambda x, rng: add_noise_above_real_axis(x.conj(), rng)
    assert point.restore_if_better(schedule.scorer, schedule.measure_modem(100).reward)

    good_weights = modem.networks.get_weights()
    set_symbols(modem.networks.transmitter, np.array([[0.1], [-0.1]], np.complex64))
    assert point.restore_if_better(schedule.scorer, None)  # by the surrogate alone
    np.testing.assert_equal(modem.networks.get_weights(), good_weights)


def test_the_gmi_margin_allows_for_a_fade_that_lasts_a_call():
    def link(x, rng):
        return links.add_noise(x, rng.uniform(0, 10), rng)

    schedule = build_schedule(link, labelled.build_gray_qam(2, 1), bits=2, frame=16, budget=10**6)
    scalars, results = schedule.context.scalars, []
    for _ in range(40):
        schedule.measure_modem(960)  # in 60 calls
        results.append((scalars["gmi/real"], scalars["check/gmi_margin"]))
    gmis, margins = np.transpose(results)
    # A margin that treats frames as independent covers under half of them.
    assert np.mean(np.abs(gmis - gmis.mean()) < margins) >= 0.8


@pytest.mark.long
@pytest.mark.parametrize("stored_count", [100, 236, 256])
def test_a_restart_counts_the_stored_frames_and_sends_only_the_rest(stored_count, tmp_path):
    call_sizes = []

    def link(x, snr_db, rng):
        call_sizes.append(len(x))
        return links.add_noise(x, snr_db, rng)

    settings = Settings(bits=2, uses=1, pilots=0, frame=64, snr_db=5, budget=256)
    earlier = build_trainer(settings, open_link(link), journal_directory=tmp_path)
    earlier.schedule.send_survey(stored_count)
    Journal(tmp_path).archive_calls()
    trainer = build_trainer(settings, open_link(link), journal_directory=tmp_path)
    assert finish_training(trainer)[-1].blocks_sent == sum(call_sizes) == 256
    assert (
        measure_gmi(LearnedFrameTransceiver(*trainer.networks), links.add_noise, 5) > 1.6
    )  # QPSK has 1.72
    assert (trainer.get_result().gmi_log is None) == (stored_count == 256)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"budget": 20}, "need a budget of at least"),
        ({"trainer": "alternating"}, "learns short blocks only"),
        ({"uses": 128, "frame": 8192}, "a frame holds up to"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_anything_is_sent(settings, cause):
    with pytest.raises(UserError, match=cause):
        build_trainer(Settings(**{"frame": 1024} | settings), open_link(pytest.fail))
