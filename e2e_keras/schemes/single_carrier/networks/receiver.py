"""A frame's receiver: an equaliser with memory, then distances to learned centres, then LLRs.

It works on *aligned* blocks [batch, 1 + messages·uses, branches, 2]. Their first instant is the
mean of the pilots' samples, and each later one is where a symbol's strongest path arrives.
"""

import math
from typing import Any

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core import seeds
from e2e_keras.core.units import build_bit_table
from e2e_keras.models.layers import ConfiguredLayer, build_zero_init_dense, register_layer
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

MAX_EQUALISER_USES, MAX_NETWORK_USES = 96, 8  # at most, on each side
GAIN_STEP_COUNT = 3
POOLED_FEATURE_COUNT = 8  # features that the network may average over the frame
MIN_ODDS = 1e-30  # keeps a certain bit's LLR finite, near ±69
MAX_LOG_PRECISION = 14.0
EPSILON = 1e-6


@keras.saving.register_keras_serializable("e2e_keras")
class Align(ConfiguredLayer):
    """The link's outputs [batch, *output_shape, 2] to aligned blocks of zero mean and unit power.

    The pilots begin at the instant `delay`, and the `symbols` that are kept at the instant `start`.
    """

    def __init__(
        self,
        branches: int,
        pilots: int,
        delay: int,
        start: int,
        symbols: int,
        offset: tuple[float, float],
        scale: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.branches, self.pilots, self.delay = branches, pilots, delay
        self.start, self.symbols, self.offset, self.scale = start, symbols, offset, scale

    def call(self, iq: tf.Tensor) -> tf.Tensor:
        antenna_count, length = math.prod(iq.shape[1:-2]), iq.shape[-2]
        step = self.branches // antenna_count
        instants = length // step
        iq = (tf.reshape(iq, [-1, antenna_count, length, 2]) - tuple(self.offset)) / self.scale
        iq = tf.reshape(iq[:, :, : instants * step], [-1, antenna_count, instants, 2 * step])
        iq = tf.reshape(tf.transpose(iq, [0, 2, 1, 3]), [-1, instants, self.branches, 2])
        first, end = max(self.delay, 0), self.delay + self.pilots
        pilot = tf.reduce_mean(iq[:, first:end], 1, True) if first < end else 0 * iq[:, :1]
        return tf.concat([pilot, iq[:, self.start : self.start + self.symbols]], 1)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], 1 + self.symbols, self.branches, 2


@keras.saving.register_keras_serializable("e2e_keras")
class Demapper(ConfiguredLayer):
    """Equalised points and the log of their precision, each [batch, messages, axes], to:

    - each bit's LLR, [batch, messages, bits];
    - the expected centre, [batch, messages, axes];
    - the centre's expected energy, [batch, messages, 1].
    """

    def __init__(self, bits: int, axes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bits, self.axes = bits, axes
        self.centres = self.add_weight((2**bits, axes), "zeros", name="centres")

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        points, log_precision = inputs
        precision = tf.exp(tf.minimum(log_precision, MAX_LOG_PRECISION))
        precision += tf.zeros_like(points)  # it may be given once for the frame
        centres, squares = self.centres.value, tf.square(self.centres.value)
        features = tf.concat([2 * precision * points, -precision], -1)
        logits = tf.matmul(
            tf.reshape(features, [-1, 2 * self.axes]),
            tf.concat([centres, squares], -1),
            transpose_b=True,
        )
        odds = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True)))
        ones = build_bit_table(self.bits).astype(np.float32)
        zero, one = tf.split(tf.math.log(odds @ np.hstack([1 - ones, ones]) + MIN_ODDS), 2, -1)
        moments = odds @ tf.concat([centres, tf.reduce_sum(squares, -1, True)], -1)
        moments /= tf.reduce_sum(odds, -1, keepdims=True)
        results = zero - one, moments[:, :-1], moments[:, -1:]
        return [tf.reshape(result, [-1, points.shape[1], result.shape[-1]]) for result in results]

    def compute_output_shape(self, shapes: list[tuple]) -> list[tuple]:
        return [(*shapes[0][:2], width) for width in (self.bits, self.axes, 1)]


@register_layer("FirstGains")
class InitialChannelEstimator(keras.layers.Layer):
    """Aligned blocks to each branch's gain [batch, 1, branches, 2], before any decision.

    The phase comes from the pilots, the mean of the symbols and the link's average gain. The
    magnitude comes from the block's power. The second output is the noise power, [batch, 1, 1].
    """

    def build(self, shape: tuple) -> None:
        self.mean_gain = self.add_weight(shape[2:], "zeros", name="usual")
        self.mean_symbol = self.add_weight((2,), "zeros", name="mean_symbol")
        self.log_noise = self.add_weight((), "zeros", name="log_noise")

    def call(self, aligned: tf.Tensor) -> list[tf.Tensor]:
        mean = tf.reduce_mean(aligned[:, 1:], 1, keepdims=True)
        correlation = multiply_complex(mean, self.mean_symbol.value, conjugate=True)
        direction = aligned[:, :1] + correlation + self.mean_gain
        power, noise = 2 * tf.reduce_mean(tf.square(aligned), [1, 3], True), tf.exp(self.log_noise)
        signal = tf.maximum(power - noise, 0.1 * power) + EPSILON
        size = tf.reduce_sum(tf.square(direction), -1, keepdims=True) + EPSILON
        return [direction * tf.sqrt(signal / size), 0 * power[:, :, 0] + noise]

    def compute_output_shape(self, shape: tuple) -> list[tuple]:
        return [(shape[0], 1, *shape[2:]), (shape[0], 1, 1)]


@register_layer("BetterGains")
class EmChannelEstimator(keras.layers.Layer):
    """One step of expectation-maximisation: new gains and noise, from soft decisions.

    The inputs are aligned blocks, the current gains, and the `Demapper`'s two moments.
    """

    def build(self, shapes: list[tuple]) -> None:
        self.step = self.add_weight((), "ones", name="step")
        self.pilot_weight = self.add_weight((), "zeros", name="pilot_weight")

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        aligned, gains, expected, energy = inputs
        pilot, samples = aligned[:, :1], aligned[:, 1:]
        count, pilots = samples.shape[1], tf.abs(self.pilot_weight)
        symbols = tf.reshape(expected, [-1, count, 1, 2])
        correlation = tf.reduce_sum(
            multiply_complex(samples, symbols, conjugate=True), 1, keepdims=True
        )
        energy = tf.reduce_sum(energy, 1, keepdims=True)[..., None] + EPSILON
        fitted = (correlation + pilots * pilot) / (energy + pilots)
        residual_energy = tf.reduce_sum(tf.square(samples), 1, True) - fitted * (
            2 * correlation - energy * fitted
        )
        noise = 2 * tf.reduce_mean(residual_energy, [2, 3])[..., None] / count
        return [gains + self.step * (fitted - gains), tf.maximum(noise, EPSILON)]

    def compute_output_shape(self, shapes: list[tuple]) -> list[tuple]:
        return [shapes[1], (shapes[0][0], 1, 1)]


@register_layer("Combine")
class MaximumRatioCombiner(keras.layers.Layer):
    """Aligned blocks, gains and noise to maximum-ratio samples [batch, symbols, branches, 2].

    Their sum over the branches has unit gain. The second output, [batch, 1, 2], holds the log of
    that sum's SNR and the log of the gains' power.
    """

    def build(self, shapes: list[tuple]) -> None:
        # The effective noise is a weighted sum of the estimated noise, 1 and the signal power.
        self.log_mix = self.add_weight((3,), keras.initializers.Constant(-1.0), name="log_mix")

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        aligned, gains, noise = inputs
        power = tf.reduce_sum(tf.square(gains), [2, 3])[..., None] + 0.1 * noise + EPSILON
        noise_weight, constant, relative = tf.unstack(tf.exp(self.log_mix))
        log_power = tf.math.log(power)
        log_snr = log_power - tf.math.log(noise_weight * noise + constant + relative * power)
        samples = multiply_complex(aligned[:, 1:], gains / power[..., None], conjugate=True)
        return [samples, tf.concat([log_snr, log_power], -1)]

    def compute_output_shape(self, shapes: list[tuple]) -> list[tuple]:
        batch, instants, *rest = shapes[0]
        return [(batch, instants - 1, *rest), (batch, 1, 2)]


@register_layer("Misfit")
class LogMeanSquaredError(keras.layers.Layer):
    """Points and the `Demapper`'s two moments to the log of their mean squared error.

    The result is [batch, 1, 1]. It estimates the frame's noise level.
    """

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        points, expected, energy = inputs
        errors = tf.reduce_sum(points * (points - 2 * expected), -1, keepdims=True) + energy
        return tf.math.log(tf.maximum(tf.reduce_mean(errors, 1, keepdims=True), EPSILON))

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return shapes[0][0], 1, 1


def build_receiver(settings: Settings, profile: ChannelProfile, frame: int) -> keras.Model:
    """Aligned blocks of `frame` messages to LLRs [batch, frame, bits].

    No weight depends on `frame`, so weights trained on a segment apply to the full frame.
    """
    aligned = keras.Input((1 + frame * settings.uses, profile.branches, 2), name="aligned")
    return keras.Model(aligned, _build_llrs(aligned, settings, profile), name="receiver")


def build_full_receiver(settings: Settings, profile: ChannelProfile) -> keras.Model:
    """The link's outputs [batch, *output_shape, 2] to LLRs [batch, frame, bits].

    It has the weights of `build_receiver`. A message that arrives outside the output has LLRs of 0.
    """
    iq, span = (
        keras.Input((*profile.output_shape, 2), name="iq"),
        profile.get_received_slice(settings),
    )
    llr = _build_llrs(build_aligner(settings, profile)(iq), settings, profile)
    llr = keras.layers.ZeroPadding1D((span.start, settings.frame - span.stop))(llr)
    return keras.Model(iq, llr, name="receiver")


def build_aligner(settings: Settings, profile: ChannelProfile) -> Align:
    span = profile.get_received_slice(settings)
    start = profile.delay + settings.pilots + span.start * settings.uses
    symbols = (span.stop - span.start) * settings.uses
    return Align(
        profile.branches,
        settings.pilots,
        profile.delay,
        start,
        symbols,
        profile.offset,
        profile.scale,
    )


def _build_llrs(
    aligned: keras.KerasTensor, settings: Settings, profile: ChannelProfile
) -> keras.KerasTensor:
    layers, axes = keras.layers, 2 * settings.uses
    frame = (aligned.shape[1] - 1) // settings.uses
    equaliser = build_zero_init_dense(axes, "equaliser")
    demapper = Demapper(settings.bits, axes, name="demapper")

    def equalise_samples(samples: keras.KerasTensor) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        rows = layers.Reshape((frame, axes * profile.branches))(samples)
        return rows, equaliser(
            Neighbours(profile.compute_half_window(MAX_EQUALISER_USES, settings.uses))(rows)
        )

    # Estimate each branch's gain and phase from the whole block.
    features = []  # each [batch, 1, features]
    if profile.fades:
        gains, noise = InitialChannelEstimator(name="first_gains")(aligned)
        for step in range(GAIN_STEP_COUNT + 1):
            samples, levels = MaximumRatioCombiner(name=f"combine_{step}")([aligned, gains, noise])
            rows, linear = equalise_samples(samples)
            if step < GAIN_STEP_COUNT:
                log_precision = build_zero_init_dense(axes, f"precision_{step}")(levels)
                _, *moments = demapper([linear, log_precision])
                gains, noise = EmChannelEstimator(name=f"gains_{step}")([aligned, gains, *moments])
        features = [levels]
    else:
        symbols = layers.Reshape((aligned.shape[1], 2 * profile.branches))(aligned)
        rows, linear = equalise_samples(layers.Cropping1D((1, 0))(symbols))

    # A network corrects the linear equaliser, and estimates each point's noise precision.
    half_window = profile.compute_half_window(MAX_NETWORK_USES, settings.uses)
    units = choose_width(half_window or profile.fades)
    seed = seeds.derive_seed(settings.seed, "receiver")[0]
    window = layers.Concatenate()([Neighbours(half_window)(rows), linear])
    first = apply_gate(
        EdgeBias(name="edges")(build_dense(units, "first", seed)(window)), window, "gate", seed
    )
    second = build_dense(units, "second", seed)(first)

    def demap_points(features: list, name: str) -> tuple[keras.KerasTensor, list]:
        hidden, shifts = second, []
        if features:
            context = layers.Concatenate()(features) if len(features) > 1 else features[0]
            hidden = layers.Add()(
                [second, build_zero_init_dense(units, f"{name}_context")(context)]
            )
            shifts = [build_zero_init_dense(axes, f"{name}_level")(context)]
        hidden = apply_silu(hidden)
        correction = build_zero_init_dense(axes, f"{name}_correction")(hidden)
        points = layers.Add(name=f"{name}_points")([linear, correction])
        log_precision = build_zero_init_dense(axes, f"{name}_precision")(hidden)
        log_precision = EdgeBias(name=f"{name}_edges")(log_precision)
        return points, demapper([points, layers.Add()([log_precision, *shifts])])

    # If the noise level varies between frames, a first pass estimates it for the second.
    low, high = settings.snr_range
    if profile.fades or low < high or settings.is_pulse_shaped:
        pooled = layers.GlobalAveragePooling1D(keepdims=True)(first)
        points, (_, *moments) = demap_points(features, "trial")
        features = [*features, LogMeanSquaredError()([points, *moments])]
        features.append(build_dense(POOLED_FEATURE_COUNT, "pooled", seed)(pooled))
    return demap_points(features, "final")[1][0]
