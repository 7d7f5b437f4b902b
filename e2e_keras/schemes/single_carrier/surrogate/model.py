"""The frame surrogate: the mean of each sample and the covariance of its noise.

    y = gain · mean(neighbouring symbols) + spread(neighbouring symbols) · noise

The spread is a 2×2 matrix: a standard deviation for each axis, then a shear. The gain and the noise
are taken from real frames, so their distributions need no model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core import seeds
from e2e_keras.core.regression import solve_least_squares
from e2e_keras.core.units import Floats, from_iq, to_iq
from e2e_keras.models.layers import ConfiguredLayer, build_zero_init_dense
from e2e_keras.models.learner import Learner
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.runtime.xla import compile_xla, sum_steps
from e2e_keras.schemes.single_carrier.networks.layers import (
    EdgeBias,
    Neighbours,
    apply_gate,
    apply_silu,
    build_dense,
    choose_width,
    multiply_complex,
)
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

MAX_HALF_WINDOW_USES = 6  # of the network
LEARNING_RATE = 3e-3
MIN_DEVIATION = 1e-3  # of a standardised sample, since an axis may be unused
GAIN_ITERATION_COUNT = 3
SOFT_STEP_WIDTH = 0.1  # the width of a quantiser's steps, in deviations of the noise before it


class FrameLatents(NamedTuple):
    """The gains and noise inferred from N real segments."""

    gains: Floats  # [N, 1, branches, 2]
    noise: Floats  # [N, 1 + symbols, branches, 2]; index 0 is the received pilot instead


def apply_shear(noise: tf.Tensor, shear: tf.Tensor) -> tf.Tensor:
    """Add `shear` [..., 1] times I to the Q of `noise` [..., 2], to correlate the two axes."""
    return noise + tf.concat([tf.zeros_like(shear), shear * noise[..., :1]], -1)


@keras.saving.register_keras_serializable("e2e_keras", "Answer")
class FrameOutputSampler(ConfiguredLayer):
    """Means, log deviations, shears, gains and noise to aligned blocks.

    `levels` are those of a `Quantiser`. Its steps are smoothed, so that they have a gradient.
    """

    def __init__(self, levels: list | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.levels = levels

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        mean, log_deviation, shear, gains, noise = inputs
        samples = multiply_complex(mean, gains) + apply_shear(
            tf.exp(log_deviation) * noise[:, 1:], shear
        )
        if quantiser := Quantiser.from_levels(self.levels):
            lowest, thresholds, heights = quantiser.get_steps(2)
            width = SOFT_STEP_WIDTH * tf.stop_gradient(tf.exp(log_deviation))
            above = tf.sigmoid((samples[..., None, :] - thresholds) / width[..., None, :])
            samples = lowest + tf.reduce_sum(heights * above, -2)
        return tf.concat([noise[:, :1], samples], 1)

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return shapes[-1]


def build_network(settings: Settings, profile: ChannelProfile, frame: int) -> keras.Model:
    """Blocks [batch, L, 2] to means, log deviations and shears [batch, symbols, branches, n]."""
    layers, axes, symbols = keras.layers, 2 * settings.uses, frame * settings.uses
    blocks = keras.Input((settings.pilots + symbols, 2), name="action")
    rows = layers.Reshape((frame, axes))(layers.Cropping1D((settings.pilots, 0))(blocks))
    half_window = profile.compute_half_window(MAX_HALF_WINDOW_USES, settings.uses)
    neighbours, seed = (
        Neighbours(half_window)(rows),
        seeds.derive_seed(settings.seed, "response")[0],
    )
    hidden = build_dense(choose_width(half_window), "first", seed)(neighbours)
    hidden = apply_gate(hidden, neighbours, "gate", seed)
    hidden = apply_silu(build_dense(choose_width(half_window), "second", seed)(hidden))
    # Distortion may come before the echoes, as an amplifier's does, or after them.
    distorted = layers.Add()([rows, build_zero_init_dense(axes, "distortion")(hidden)])
    window = Neighbours(-(-profile.memory // settings.uses))(distorted)
    width = axes * profile.branches
    paths = [
        build_zero_init_dense(width, "filter")(window),
        build_zero_init_dense(width, "correction")(hidden),
    ]
    log_deviation = EdgeBias(name="edges")(build_zero_init_dense(width, "deviation")(hidden))
    by_branch = layers.Reshape((symbols, profile.branches, 2))
    shear = build_zero_init_dense(width // 2, "shear")(hidden)
    shear = layers.Reshape((symbols, profile.branches, 1))(shear)
    outputs = [by_branch(layers.Add()(paths)), by_branch(log_deviation), shear]
    return keras.Model(blocks, outputs, name="response")


def build_simulator(network: keras.Model, quantiser: Quantiser | None) -> keras.Model:
    """[blocks, *Latents] to aligned blocks."""
    _, symbols, branches, _ = network.output_shape[0]
    blocks = keras.Input(network.input_shape[1:], name="action")
    gains = keras.Input((1, branches, 2), name="gains")
    noise = keras.Input((1 + symbols, branches, 2), name="noise")
    sampler = FrameOutputSampler([*map(list, quantiser.levels)] if quantiser else None)
    received = sampler([*network(blocks), gains, noise])
    return keras.Model([blocks, gains, noise], received, name="simulator")


def estimate_gains(samples: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """[N, 1, branches, 2]: least-squares gains from `mean` to `samples` [N, n, branches, 2]."""
    correlation = tf.reduce_sum(multiply_complex(samples, mean, conjugate=True), 1, keepdims=True)
    return correlation / (tf.reduce_sum(tf.square(mean), [1, 3], keepdims=True) + 1e-9)


class FrameSurrogate:
    """Fits real segments: `transmitted` [N, L, 2] and `aligned` [N, 1 + symbols, K, 2]."""

    def __init__(
        self, settings: Settings, profile: ChannelProfile, frame: int, quantiser: Quantiser | None
    ) -> None:
        self.settings, self.profile, self.quantiser = settings, profile, quantiser
        self.network = build_network(settings, profile, frame)
        self.network.get_layer("shear").trainable = quantiser is None  # unobservable if quantised
        self.learner = Learner.create_adam(self.network, LEARNING_RATE)
        self.simulator = build_simulator(self.network, quantiser)
        self._compiled_predict: Callable = compile_xla(self._predict_samples)
        self._compiled_updates: Callable = compile_xla(self._run_updates)

    def initialise_filter(self, transmitted: Floats, aligned: Floats) -> None:
        """Initialise the linear filter by least squares."""
        filter_, samples = self.network.get_layer("filter"), aligned[:, 1:]
        window = keras.Model(self.network.input, filter_.input)(transmitted).numpy()
        gains = np.ones((len(transmitted), 1, self.profile.branches), np.complex64)
        mean = transmitted[:, self.settings.pilots :, None]
        for _ in range(GAIN_ITERATION_COUNT if self.profile.fades else 1):
            if self.profile.fades:
                gains = from_iq(estimate_gains(samples, mean))
            # Undo each segment's fade, and weight the segment by its amplitude.
            amplitude = np.sqrt(np.mean(np.abs(gains) ** 2, 2, keepdims=True))
            power = np.abs(gains) ** 2 + 0.01 * amplitude**2 + 1e-9
            equalised = from_iq(samples) * gains.conj() / power
            targets = to_iq(amplitude * equalised).reshape(-1, filter_.units)
            kernel = solve_least_squares((amplitude * window).reshape(len(targets), -1), targets)
            mean = (window @ kernel.astype(np.float32)).reshape(samples.shape)
        filter_.kernel.assign(kernel)
        residual = samples - multiply_complex(mean, to_iq(gains))
        deviation = self.network.get_layer("deviation").bias
        log_deviation = np.log(np.std(residual, (0, 1)) + MIN_DEVIATION)
        deviation.assign(np.tile(log_deviation.ravel(), self.settings.uses))

    def fit_batches(self, transmitted: Floats, aligned: Floats, schedule: NDArray) -> float:
        """One update per batch of `transmitted` [updates, batch, L, 2]. Returns the mean loss."""
        total = self._compiled_updates(transmitted, aligned, schedule.astype(np.float32))[0]
        return float(total) / len(schedule)

    def infer_latents(
        self, transmitted: Floats, aligned: Floats, rng: np.random.Generator
    ) -> FrameLatents:
        """Infer the gains and noise of the segments in `transmitted` [batches, batch, L, 2]."""
        parts = zip(*map(self._compiled_predict, transmitted, aligned, strict=True), strict=True)
        gains, centre, log_deviation, shear = map(np.concatenate, parts)
        pilot, samples = np.split(np.concatenate(aligned), [1], 1)
        deviation = np.exp(log_deviation)
        if self.quantiser:
            y, mean, spread = (each.reshape(-1, 2) for each in (samples, centre, deviation))
            samples = self.quantiser.sample_inputs(y, mean, spread, rng)
            samples = samples.reshape(centre.shape).astype(np.float32)
        residual, symbol_count = samples - centre, centre.shape[1]
        if self.profile.fades:
            residual *= (symbol_count / (symbol_count - 1)) ** 0.5  # the gain absorbed one sample
            if self.settings.pilots:  # many segments share a frame's pilots, so resample them
                pilot_gain = estimate_gains(pilot[None, :, 0], gains[None, :, 0])
                variance = np.mean(residual**2, (1, 3), keepdims=True) / self.settings.pilots
                noise = np.sqrt(variance) * rng.standard_normal(pilot.shape, np.float32)
                pilot = multiply_complex(gains, pilot_gain) + noise
        return FrameLatents(
            gains, np.concatenate([pilot, apply_shear(residual, -shear) / deviation], 1)
        )

    def _predict_samples(self, transmitted: tf.Tensor, aligned: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Each segment's gains, and each sample's centre, log deviation and shear."""
        mean, log_deviation, shear = self.network(transmitted)
        gains = tf.zeros_like(aligned[:, :1]) + to_iq([1])
        if self.profile.fades:
            gains = tf.stop_gradient(estimate_gains(aligned[:, 1:], mean))
        return gains, multiply_complex(mean, gains), log_deviation, shear

    def _compute_loss(self, transmitted: tf.Tensor, aligned: tf.Tensor) -> tf.Tensor:
        """The negative log likelihood of a sample's axis, up to a constant."""
        samples = aligned[:, 1:]
        _, centre, log_deviation, shear = self._predict_samples(transmitted, aligned)
        if self.quantiser:
            pairs = (tf.reshape(x, [-1, 2]) for x in (samples, centre, tf.exp(log_deviation)))
            return -tf.reduce_mean(self.quantiser.compute_log_probability(*pairs))
        # The noise is assumed Gaussian, with a separate level in each segment.
        squares = tf.square(apply_shear(samples - centre, -shear)) + MIN_DEVIATION**2
        squares *= tf.exp(-2 * log_deviation)
        levels = tf.math.log(tf.reduce_mean(squares, [1, 2, 3])) / 2
        return tf.reduce_mean(log_deviation) + tf.reduce_mean(levels)

    def _run_updates(
        self, transmitted: tf.Tensor, aligned: tf.Tensor, schedule: tf.Tensor
    ) -> tf.Tensor:
        def run_step(index: tf.Tensor) -> list[tf.Tensor]:
            self.learner.optimizer.learning_rate = LEARNING_RATE * schedule[index]
            with tf.GradientTape() as tape:
                loss = self._compute_loss(transmitted[index], aligned[index])
            self.learner.minimise_loss(tape, loss)
            return [loss]

        return sum_steps(run_step, schedule.shape[0], 1)
