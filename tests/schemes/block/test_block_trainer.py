"""The default trainer for short blocks and its components, on small shapes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import stats

import e2e_keras
from benchmarks import links
from e2e_keras.backend import keras, tf
from e2e_keras.channels.link import Link, SimulatedLink
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.open import open_link
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import LinkError, UserError
from e2e_keras.models.codebook import compute_codebook
from e2e_keras.models.pair import find_layer
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.models.rewards import compute_reward
from e2e_keras.runs.store import load_model, save_models
from e2e_keras.schemes.block.networks.critic import build_critic
from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.schemes.block.surrogate.layout import FilterLayout
from e2e_keras.schemes.block.surrogate.model_selection import fit_linear_model, select_surrogate
from e2e_keras.schemes.block.surrogate.network import Filter, SurrogateShape, build_network
from e2e_keras.schemes.block.surrogate.simulator import build_simulator
from e2e_keras.settings import Settings
from e2e_keras.training import ddpg
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.sender import TrainingSender
from tests.schemes.tools import build_trainer, finish_training


def sample_gaussians(count, rank, size):
    rng = np.random.default_rng(0)
    return Gaussians(
        rng.normal(size=(count, size)),
        rng.normal(size=(count, rank, size)),
        rng.uniform(0.2, 1, (count, size)),
    )


def test_the_matched_receiver_is_the_gaussian_likelihood():
    gaussians, y = sample_gaussians(4, 2, 6), np.random.default_rng(1).normal(size=(5, 6))
    covariances = gaussians.factors.mT @ gaussians.factors + np.eye(6) * gaussians.variance[:, None]
    expected = np.transpose(
        [
            stats.multivariate_normal(mean, covariance).logpdf(y)
            for mean, covariance in zip(gaussians.mean, covariances, strict=True)
        ]
    )
    iq = to_iq(3 * from_iq(y.reshape(5, 3, 2)) + (2 - 1j))
    logits = build_matched_receiver(gaussians, Scaling(2 - 1j, 3.0))(iq).numpy()
    np.testing.assert_allclose(logits - logits[:, :1], expected - expected[:, :1], atol=1e-3)
    np.testing.assert_allclose(
        gaussians.log_density(y[:4]) - 3 * np.log(2 * np.pi), expected.diagonal()
    )


@pytest.mark.parametrize(
    ("bits", "uses", "pilots", "power", "peak_db"),
    [(1, 1, 0, "block", 0.0), (12, 128, 3, "block", 2.0), (6, 2, 1, "average", 1.0)],
)
def test_the_transmitter_keeps_its_limits_and_reloads(bits, uses, pilots, power, peak_db, tmp_path):
    settings = Settings(bits=bits, uses=uses, pilots=pilots, power=power, peak_db=peak_db)
    symbols = 5 * links.draw_gaussian(np.random.default_rng(0), 2**bits, uses)
    save_models(tmp_path, transmitter=build_transmitter(settings, symbols))
    codebook = compute_codebook(load_model(tmp_path, "transmitter"), bits)
    energy = np.abs(codebook[:, pilots:]) ** 2
    assert np.all(codebook[:, :pilots] == 1)
    assert 0.5 < (energy.mean(1).max() if power == "block" else energy.mean()) <= 1 + 1e-5
    assert energy.max() <= 10 ** (peak_db / 10) + 1e-5


def test_one_ddpg_step_by_hand():
    """Q = q·a and μ = m, with plain gradient steps of size 0.1."""

    def build_scalar_model(value, inputs):
        dense = keras.layers.Dense(
            1, use_bias=False, kernel_initializer=keras.initializers.Constant(value)
        )
        output = keras.layers.Reshape(())(dense(keras.layers.Reshape((1,))(inputs[-1])))
        return keras.Model(inputs if len(inputs) > 1 else inputs[0], output)

    def build_learner(model):
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(model.trainable_weights)
        return ddpg.Learner(model, model.trainable_weights, optimizer)

    actor, target_actor = (build_scalar_model(m, [keras.Input(())]) for m in (1.0, 3.0))
    critic, target_critic = (
        build_scalar_model(q, [keras.Input(()), keras.Input(())]) for q in (2.0, 5.0)
    )
    receiver = build_matched_receiver(sample_gaussians(2, 0, 2), Scaling())
    agent = ddpg.Agent(
        *map(build_learner, (actor, critic, receiver)), target_actor, target_critic, compute_reward
    )
    one = tf.ones(1)
    batch = ddpg.LabelledBatch(tf.constant([1]), tf.zeros((1, 1, 2)))
    losses = agent.update_networks(ddpg.Transitions(one, one, -one, one), one, batch)

    # The target is −1 + 0.1·5·3 = 0.5, so q = 2 − 0.1·2·1.5 = 1.7 and m = 1 + 0.1·1.7.
    weights = [
        each.get_weights()[0].item() for each in (critic, actor, target_critic, target_actor)
    ]
    assert float(losses.critic) == pytest.approx(1.5**2)
    assert weights == pytest.approx([1.7, 1.17, 5 - 0.005 * 3.3, 3 - 0.005 * 1.83])


def test_the_critic_finds_the_slope_behind_a_one_bit_converter():
    """For y = sign(a + n), the mean reward's slope is φ(a) times the gap between the rewards."""
    shape = SurrogateShape(
        FilterLayout(1, 1, (0,)), 0, (True, True), quantiser=Quantiser(((-1, 1),) * 2)
    )
    network = build_network(shape)
    find_layer(network, Filter).taps.assign(np.stack([np.eye(2), np.zeros((2, 2))], 1)[:, None])
    means = np.array([[0.5, 0.0], [-0.5, 0.0]])
    receiver = build_matched_receiver(
        Gaussians(means, np.zeros((2, 0, 2)), np.ones((2, 2))), Scaling()
    )
    critic, count = build_critic(build_simulator(network, Scaling()), receiver), 100_000
    action = tf.constant([[[0.5, 0.0]]])
    noise = tf.constant(np.random.default_rng(0).normal(size=(count, 2)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(action)
        actions, ones = tf.tile(action, [count, 1, 1]), tf.ones(count)
        inputs = [tf.zeros(count, tf.int32), actions, tf.zeros((count, 0)), noise, ones, 0 * ones]
        value = tf.reduce_mean(critic(inputs))
    assert tape.gradient(value, action).numpy().ravel() == pytest.approx(
        [stats.norm.pdf(0.5), 0], abs=0.01
    )


def send_survey(channel, blocks, **settings):
    sender = TrainingSender(MeteredLink(open_link(channel)), Settings(**settings))
    return BlockCollector(sender).send_random_blocks(blocks)


@pytest.mark.parametrize(
    ("channel", "lags", "rank"),
    [("awgn", (0,), 0), ("rician", (0,), 2), ("multipath", (0, 1, 2), 6)],
)
def test_a_linear_fit_finds_the_taps_the_fading_and_the_noise(channel, lags, rank):
    rng = np.random.default_rng(0)
    model = fit_linear_model(blocks := send_survey(channel, 2048), 0, rng)
    assert (tuple(sorted(model.shape.layout.lags)), model.shape.rank) == (lags, rank)
    variance = (
        model.predict_moments(to_iq(blocks.transmitted[:1])).variance.mean()
        * model.scaling.scale**2
    )
    assert variance == pytest.approx(0.05, rel=0.05)
    assert model.is_gaussian(blocks, rng)


def test_impulses_do_not_look_gaussian():
    rng, blocks = np.random.default_rng(0), send_survey(links.impulsive, 2048)
    assert not fit_linear_model(blocks, 0, rng).is_gaussian(blocks, rng)


def test_skewed_noise_with_nearly_normal_tails_does_not_look_gaussian():
    """Beta(2, 5) has a skew of 0.6, and an excess kurtosis of only −0.12."""

    def link(x, snr_db, rng):
        return x + from_iq(rng.beta(2, 5, (*x.shape, 2)))

    rng, blocks = np.random.default_rng(0), send_survey(link, 1024, uses=4, pilots=0)
    assert not fit_linear_model(blocks, 0, rng).is_gaussian(blocks, rng)


def test_a_longer_output_with_a_tiny_gain_and_a_large_offset_is_identified():
    blocks = send_survey(links.oversampled, 4096, uses=4)
    model = select_surrogate(blocks, 0, np.random.default_rng(0))
    assert (model.shape.layout.lags, model.shape.rank) == (None, 2)
    assert model.scaling.offset == pytest.approx(2e-3 - 7e-4j, rel=0.01)


def test_a_one_bit_converter_is_not_mistaken_for_fading():
    def link(x, snr_db, rng):
        echoed = 0.8 * np.tanh(x.real) + 0.6j * np.pad(x, [(0, 0), (1, 0)])[:, :-1]
        return from_iq(np.sign(to_iq(links.add_noise(echoed, snr_db, rng))))

    shape = select_surrogate(
        send_survey(link, 4096, uses=4, pilots=0), 0, np.random.default_rng(0)
    ).shape
    assert (shape.rank, len(shape.quantiser.levels[0])) == (0, 2)
    assert {0, 1} <= set(shape.layout.lags)


def test_a_dead_link_and_a_tiny_budget_are_named(tmp_path):
    (later := tmp_path / "0000009999-0000010000.npz").touch()
    with pytest.raises(LinkError, match="same output for every block"):
        build_trainer(
            Settings(), open_link(lambda x: 0 * x), journal_directory=tmp_path
        ).run_round()
    repaired = build_trainer(Settings(), open_link("awgn"), journal_directory=tmp_path)
    assert repaired.run_round().blocks_sent > 0 and later.exists()
    with pytest.raises(UserError, match="at least 512"):
        build_trainer(Settings(budget=100), open_link("awgn"))


class OpaqueLink(SimulatedLink):
    """A real-valued link with an echo and an envelope detector. It could be differentiated."""

    def __init__(self):
        self.sent = []

    def apply(self, iq, snr_db, seed):
        pytest.fail("the trainer looked inside the link")

    def transmit(self, blocks, snr_db, seed):
        assert type(blocks) is np.ndarray  # which no gradient can cross
        self.sent.append(blocks.copy())
        return links.photodiode(blocks, snr_db, np.random.default_rng(seed))


PHOTODIODE_SETTINGS = Settings(bits=3, uses=4, pilots=0, peak_db=5.0, snr_db=12.0, budget=8192)


@cache
def train_photodiode():
    trainer, rounds, states = build_trainer(PHOTODIODE_SETTINGS, OpaqueLink()), [], []
    while not trainer.is_finished:
        rounds.append(trainer.run_round())
        states.append(trainer.get_state())
    return trainer, rounds, states


def measure_bler(transmitter, receiver):
    messages = np.arange(20_000) % 8
    received = OpaqueLink().transmit_checked(
        compute_codebook(transmitter, 3)[messages], 12.0, (1, 2)
    )
    return np.mean(np.argmax(receiver(to_iq(received)), 1) != messages)


@pytest.mark.long
def test_it_learns_a_black_box_and_beats_its_start():
    trainer, rounds, states = train_photodiode()
    start = build_trainer(PHOTODIODE_SETTINGS, OpaqueLink())
    start.set_state(states[1])  # the best classical code, with a trained receiver
    assert measure_bler(*trainer.networks) < measure_bler(*start.networks) / 3
    assert rounds[-1].fraction == 1


@pytest.mark.long
def test_a_result_from_few_errors_is_an_upper_limit():
    trainer, rounds, _ = train_photodiode()
    error_log = trainer.get_result().error_log
    assert error_log.has_few_errors
    assert measure_bler(*trainer.networks) < rounds[-1].bler == error_log.bler.high < 0.01


@pytest.mark.long
def test_the_result_comes_from_the_last_real_blocks_and_nothing_learns_from_them():
    """The SNR falls for the final test alone. The weights stay the same, and the BLER rises."""

    def train_with_test_snr(test_snr_db):
        sent = 0

        def link(x, rng):
            nonlocal sent
            sent += len(x)
            return links.add_noise(x, 6 if sent <= 6144 else test_snr_db, rng)

        trainer = build_trainer(Settings(bits=1, uses=1, pilots=0, budget=8192), open_link(link))
        return finish_training(trainer)[-1].bler, trainer.networks.get_weights()

    (good, weights), (bad, same_weights) = train_with_test_snr(6), train_with_test_snr(-6)
    np.testing.assert_equal(weights, same_weights)
    assert good < 0.015
    assert bad == pytest.approx(stats.norm.sf((2 * 10**-0.6) ** 0.5), rel=0.25)


@pytest.mark.long
def test_held_out_blocks_give_no_noise_to_the_simulation():
    states = train_photodiode()[2]
    corrupted = build_trainer(PHOTODIODE_SETTINGS, OpaqueLink())
    corrupted.set_state(states[-1])
    schedule, experience = corrupted.schedule, corrupted.schedule.collector.replay_buffer
    held_out = np.isin(experience.call_indices, experience.split_holdout()[1].call_indices)
    schedule.collector.replay_buffer = replace(
        experience, received=np.where(held_out[:, None], np.nan, experience.received)
    )
    schedule.infer_latents()
    noise = schedule.loops.simulator.latents[1]
    assert len(noise) > np.sum(~held_out) / 2
    assert np.isfinite(noise).all()


@pytest.mark.parametrize("fade_duration", [10**9, 300], ids=["a call", "across calls"])
def test_a_comparison_of_identical_modems_is_seldom_significant(fade_duration):
    rng, sent, fades = (
        np.random.default_rng(0),
        0,
        links.draw_gaussian(np.random.default_rng(1), 9999),
    )

    class SlowFading(Link):
        def transmit(self, x, snr_db, seed):
            nonlocal sent
            sent += len(x)
            own = fades[np.arange(sent - len(x), sent) // fade_duration, None]
            return links.add_noise(
                abs(own if fade_duration < 10**9 else links.draw_gaussian(rng)) * x, 0, rng
            )

    settings, bpsk = Settings(bits=1, uses=1, pilots=0), np.array([[1], [-1]], np.complex64)
    false_alarm_count = 0
    for seed in range(100):
        sender = TrainingSender(MeteredLink(SlowFading()), replace(settings, seed=seed))
        trials = BlockCollector(sender).send_interleaved([bpsk.__getitem__] * 2, 6000)
        first, second = ((each.received.real[:, 0] < 0) != each.messages for each in trials)
        false_alarm_count += abs(trials[0].compute_z_score(1.0 * first - second)) > 2
    assert false_alarm_count <= 14  # chance gives 5


def test_training_stops_on_a_link_that_restarts_its_noise():
    link = open_link(lambda x: links.add_noise(x, 10, np.random.default_rng(0)))
    with pytest.raises(LinkError, match="noise repeats"):
        build_trainer(Settings(budget=512), link).run_round()


@pytest.mark.long
def test_every_block_is_counted_and_obeys_the_limits():
    trainer, rounds, _ = train_photodiode()
    energy = np.abs(np.concatenate(trainer.metered_link.link.sent)) ** 2
    assert rounds[-1].blocks_sent == len(energy) == PHOTODIODE_SETTINGS.budget
    assert energy.mean(1).max() <= 1 + 1e-5
    assert energy.max() <= 10**0.5 + 1e-5


@pytest.mark.long
def test_a_restored_trainer_ends_with_the_same_weights():
    trainer, _, states = train_photodiode()
    resumed = build_trainer(PHOTODIODE_SETTINGS, OpaqueLink())
    resumed.set_state(states[-3])
    finish_training(resumed)
    for name, array in trainer.get_state().items():
        np.testing.assert_array_equal(resumed.get_state()[name], array)


@pytest.mark.long
def test_the_critic_reloads(tmp_path):
    trainer, *_ = train_photodiode()
    result = trainer.get_result()
    save_models(tmp_path, critic=result.critic)
    draws = trainer.schedule.loops.simulator.sample_latents(8, np.random.default_rng(0))
    inputs = [np.arange(8, dtype=np.int32), to_iq(result.codebook), *draws]
    np.testing.assert_allclose(load_model(tmp_path, "critic")(inputs), result.critic(inputs))


@pytest.mark.long
def test_an_earlier_run_is_the_start_on_a_link_that_has_changed():
    earlier = train_photodiode()[0].networks
    trainer = build_trainer(
        replace(PHOTODIODE_SETTINGS, snr_db=9.0), OpaqueLink(), init_networks=earlier
    )
    for _ in range(2):
        trainer.run_round()
    assert "earlier run" in trainer.get_result().remarks[0]
    np.testing.assert_allclose(
        trainer.get_result().codebook, compute_codebook(earlier.transmitter, 3), atol=0.02
    )


@pytest.mark.long
def test_a_checkpoint_of_another_version_restarts_from_the_stored_blocks(workdir):
    call_sizes, max_count = [], 900

    def link(x, snr_db, rng):
        if sum(call_sizes) + len(x) > max_count:
            raise RuntimeError("power cut")
        call_sizes.append(len(x))
        return links.add_noise(x, snr_db, rng)

    options = {"name": "a", "bits": 2, "uses": 1, "pilots": 0, "snr_db": 4, "budget": 2048}
    with pytest.raises(LinkError, match="power cut"):
        e2e_keras.train(link, evaluate=False, **options)
    for path in workdir.glob("runs/a/checkpoints/*.npz"):
        with np.load(path) as state:
            history = state["run/history"]
        np.savez(path, record=np.frombuffer(b'{"notes": {}}', np.uint8), **{"run/history": history})
    stored_count, max_count = sum(call_sizes), 2048
    run = e2e_keras.train(link, evaluate=False, resume=True, **options).run
    assert run.read_history()[0]["blocks_sent"] == stored_count > 850
    assert run.read_history()[-1]["blocks_sent"] == sum(call_sizes) == 2048
    qpsk_bler = 1 - stats.norm.cdf(10**0.2) ** 2  # 0.11, from 512 test blocks
    assert run.read_error_log().bler.value == pytest.approx(qpsk_bler, abs=0.06)


def test_journalled_blocks_are_not_sent_again(tmp_path):
    blocks = np.ones((5000, 4), np.complex64)
    first = TrainingSender(
        MeteredLink(OpaqueLink()), PHOTODIODE_SETTINGS, tmp_path
    ).exchange_blocks(blocks)
    again = TrainingSender(
        MeteredLink(link := OpaqueLink(), budget=8192), PHOTODIODE_SETTINGS, tmp_path
    )
    np.testing.assert_array_equal(again.exchange_blocks(blocks), first)
    assert (link.sent, again.metered_link.blocks_sent) == ([], 5000)
    with pytest.raises(UserError, match="budget"):
        again.exchange_blocks(blocks)


def test_held_out_blocks_are_whole_calls_that_never_change_sets():
    rows = np.arange(60)
    experience = ReplayBuffer(rows, rows, rows, rows // 5)
    training, held_out = experience.split_holdout()
    assert sorted([*training.messages, *held_out.messages]) == list(rows)
    assert list(held_out.messages) == [*range(5), *range(30, 35)]
    assert list(experience[7:].split_holdout()[1].messages) == list(range(30, 35))
