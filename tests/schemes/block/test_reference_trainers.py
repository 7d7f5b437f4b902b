"""ddpg-paper, alternating and backprop, on a small shape."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from e2e_keras.backend import keras, tf
from e2e_keras.channels.fading import Fading
from e2e_keras.channels.link import Link
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import DivergenceError, UserError
from e2e_keras.models.codebook import compute_codebook
from e2e_keras.runs.store import load_model, save_models
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.reference.networks import alternating, paper
from e2e_keras.schemes.block.reference.paper import compute_budget
from e2e_keras.schemes.block.reference.replay import TransitionBuffer
from e2e_keras.schemes.block.reference.stepped import compute_bler
from e2e_keras.settings import Settings
from e2e_keras.training.ddpg import Transitions
from tests.schemes.tools import build_trainer, finish_training


class FusedLink(Fading):
    """AWGN that XLA can fuse. It counts its blocks and fails if it is differentiated."""

    def __init__(self, differentiable=False):
        super().__init__(k=float("inf"))
        self.blocks_gradient = not differentiable
        self.fused = tf.Variable(0.0)
        self.snrs = tf.Variable([np.inf, -np.inf], dtype=tf.float32)

    @property
    def count(self):
        return int(self.fused)

    def apply(self, iq, snr_db, seed):
        @tf.custom_gradient
        def forbid_gradient(received):
            return tf.identity(received), lambda _: pytest.fail("a gradient crossed the link")

        self.fused.assign_add(iq.shape[0])
        self.snrs.assign([tf.minimum(self.snrs[0], snr_db), tf.maximum(self.snrs[1], snr_db)])
        received = super().apply(iq, snr_db, seed)
        return forbid_gradient(received) if self.blocks_gradient else received


class RoundingLink(Link):
    """Rounds to integers, at a gain of 100, and returns I and Q as one longer real block."""

    def __init__(self):
        self.sent = []

    @property
    def count(self):
        return sum(map(len, self.sent))

    def transmit(self, blocks, snr_db, seed):
        self.sent.append(blocks.copy())
        real = to_iq(blocks).reshape(len(blocks), -1)
        noise = np.random.default_rng(seed).normal(0, 10 ** (-snr_db / 20) / 2**0.5, real.shape)
        return np.round(100 * (real + noise))


SMALL = Settings(bits=4, uses=2, snr_db=12.0, budget=100_000)
PAPER = replace(SMALL, trainer="ddpg-paper", budget=compute_budget(1) + 20_000)
ALTERNATING = replace(SMALL, trainer="alternating")
CASES = {
    "paper, fused": (replace(PAPER, snr_db=(10.0, 14.0), power="average"), FusedLink),
    "paper, opaque": (replace(PAPER, pilots=0, peak_db=1.0, budget=60_000), RoundingLink),
    "alternating, opaque": (
        replace(ALTERNATING, pilots=0, power="average", peak_db=3.0),
        RoundingLink,
    ),
    "alternating, ours": (replace(ALTERNATING, networks="ours", pilots=0), FusedLink),
    "backprop": (
        replace(SMALL, trainer="backprop", snr_db=(10.0, 14.0), budget=200_000),
        lambda: FusedLink(differentiable=True),
    ),
}


class TrainingRecord(NamedTuple):
    trainer: object
    rounds: list
    first_state: dict
    last_state: dict
    count: int


def build_case(case):
    settings, link = CASES[case]
    return build_trainer(settings, link())


@cache
def train_case(case):
    trainer = build_case(case)
    first, state = trainer.run_round(), trainer.get_state()
    rounds = [first, *finish_training(trainer)]
    return TrainingRecord(trainer, rounds, state, trainer.get_state(), trainer.link.count)


@pytest.mark.parametrize("case", CASES)
def test_learns_without_a_gradient_through_the_link(case):
    trainer = train_case(case).trainer
    messages = np.arange(4096) % 16
    link = RoundingLink() if isinstance(trainer.link, RoundingLink) else FusedLink()
    received = link.transmit_checked(
        compute_codebook(trainer.networks.transmitter, 4)[messages], 12.0, (1, 2)
    )
    decided = np.argmax(trainer.networks.receiver(to_iq(received)), 1)
    assert np.mean(decided != messages) < 0.15  # guessing gives 0.94


def test_the_gradient_check_can_fail():
    with pytest.raises(pytest.fail.Exception, match="gradient crossed"):
        build_trainer(replace(SMALL, trainer="backprop"), FusedLink()).run_round()


@pytest.mark.parametrize("case", ["paper, fused", "alternating, ours", "backprop"])
def test_the_transmitter_spreads_its_codewords(case):
    def compute_union_bound(transmitter):
        codebook = compute_codebook(transmitter, 4)
        distances = (np.abs(codebook[:, None] - codebook) ** 2).sum(2)
        return np.exp(-distances * 10**1.2 / 4)[~np.eye(16, dtype=bool)].sum()

    untrained = build_case(case)
    untrained.build_networks(untrained.settings.length, Scaling())
    before, after = untrained.networks.transmitter, train_case(case).trainer.networks.transmitter
    assert compute_union_bound(after) < 0.95 * compute_union_bound(before)


@pytest.mark.parametrize("case", CASES)
def test_every_block_is_counted_and_within_the_budget(case):
    trainer, rounds, *_, count = train_case(case)
    assert rounds[-1].blocks_sent == count
    assert 0.99 * trainer.settings.budget < count <= trainer.settings.budget
    assert rounds[-1].fraction == 1


@pytest.mark.parametrize("case", ["paper, opaque", "alternating, opaque"])
def test_exploration_obeys_the_power_limits(case):
    trainer = train_case(case).trainer
    energy = np.abs(np.concatenate(trainer.link.sent)) ** 2
    assert energy.max() <= trainer.settings.peak_amplitude**2 + 1e-5
    if trainer.settings.power == "block":
        assert energy.mean(1).max() <= 1 + 1e-5
    else:
        assert energy.mean() <= 1.005  # the messages are a random sample
        assert energy.mean(1).max() > 1.1


@pytest.mark.parametrize("case", ["paper, fused", "backprop"])
def test_a_fused_loop_covers_the_snr_range(case):
    assert train_case(case).trainer.link.snrs.numpy() == pytest.approx([10, 14], abs=0.1)


@pytest.mark.parametrize("case", ["paper, fused", "alternating, opaque", "backprop"])
def test_a_restored_trainer_continues_exactly(case):
    unbroken, resumed = train_case(case), build_case(case)
    resumed.set_state(unbroken.first_state)
    assert finish_training(resumed) == unbroken.rounds[1:] != []
    np.testing.assert_equal(resumed.get_state(), unbroken.last_state)


def test_the_same_seed_gives_the_same_model():
    again = build_case("alternating, ours")
    finish_training(again)
    np.testing.assert_equal(again.get_state(), train_case("alternating, ours").last_state)


@pytest.mark.parametrize("networks", [paper, alternating])
def test_first_weights_follow_the_seed(networks):
    def get_initial_weights(seed):
        settings = replace(SMALL, seed=seed)
        pair = networks.build_transmitter(settings), networks.build_receiver(settings, 3, Scaling())
        return [np.concatenate([w.ravel() for w in model.get_weights()]) for model in pair]

    np.testing.assert_equal(get_initial_weights(1), get_initial_weights(1))
    assert all(
        (one != other).any()
        for one, other in zip(get_initial_weights(1), get_initial_weights(2), strict=True)
    )


@pytest.mark.parametrize("case", ["paper, fused", "alternating, opaque", "backprop"])
def test_a_loss_that_is_not_finite_is_divergence(case):
    trainer, _, state, last_state, _ = train_case(case)
    trainer.set_state(state)
    weight = trainer.networks.receiver.trainable_weights[-1]
    weight.assign(weight * np.nan)
    with pytest.raises(DivergenceError, match="not finite"):
        trainer.run_round()
    trainer.set_state(last_state)


@pytest.mark.parametrize("case", ["paper, fused", "alternating, opaque"])
def test_models_load_in_safe_mode_and_treat_rows_apart(case, tmp_path):
    trainer = train_case(case).trainer
    messages = np.array([3, 3, 9], np.int32)
    blocks = trainer.networks.transmitter(messages)
    received = (
        to_iq(RoundingLink().transmit_checked(from_iq(blocks), 12.0, (0, 0)))
        if "opaque" in case
        else blocks
    )
    models = {**trainer.networks._asdict(), "critic": trainer.critic}
    inputs = {"transmitter": messages, "receiver": received, "critic": [messages, blocks]}
    save_models(tmp_path, **models)
    for name in filter(models.get, models):
        last_row = keras.tree.map_structure(lambda rows: tf.constant(rows[2:]), inputs[name])
        expected = models[name](keras.tree.map_structure(tf.constant, inputs[name]))[2:]
        np.testing.assert_allclose(load_model(tmp_path, name)(last_row), expected, atol=1e-4)


def test_the_papers_layers_are_convolutions():
    layer = paper.build_receiver(SMALL, 3, Scaling()).get_layer("second")
    inputs = tf.random.stateless_normal((5, 1, layer.filters), (1, 2))
    np.testing.assert_allclose(layer(inputs), keras.layers.Conv1D.call(layer, inputs), atol=1e-5)


def test_the_paper_trains_for_80_episodes_of_500_steps():
    trainer = build_trainer(Settings(trainer="ddpg-paper"), RoundingLink())
    assert (trainer.step_count, train_case("paper, fused").rounds[0].step) == (80 * 500, 500)


def test_unsupported_settings_are_refused():
    with pytest.raises(UserError, match="needs a differentiable built-in channel"):
        build_trainer(replace(SMALL, trainer="backprop"), RoundingLink())
    with pytest.raises(UserError, match="at least 853 blocks"):
        build_trainer(replace(PAPER, budget=852), RoundingLink())
    with pytest.raises(UserError, match="--init"):
        build_trainer(
            ALTERNATING, RoundingLink(), init_networks=train_case("backprop").trainer.networks
        )


def test_the_replay_buffer_keeps_the_newest_transitions():
    buffer = TransitionBuffer(capacity=5, length=1)
    for first, kept in [(1, {1, 2, 3}), (4, {2, 3, 4, 5, 6})]:
        ids = tf.range(first, first + 3)
        values = tf.cast(ids, tf.float32)
        buffer.store_transitions(
            Transitions(ids, values[:, None, None] * tf.ones((1, 2)), -values, ids + 1)
        )
        drawn = buffer.sample_transitions(200, (0, first))
        assert set(drawn.messages.numpy()) == kept
        for column in (drawn.actions[:, 0, 1], -drawn.rewards, drawn.next_messages - 1):
            np.testing.assert_array_equal(column, drawn.messages)


def test_a_tie_counts_as_an_error():
    logits = tf.constant([[2.0, 1.0], [2.0, 1.0], [1.0, 1.0], [-3.0, -2.0]])
    assert compute_bler(logits, tf.constant([0, 1, 0, 1])) == 0.5
