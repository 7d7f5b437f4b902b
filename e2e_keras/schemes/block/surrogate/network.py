"""The surrogate's network: the distribution of the output y, given the transmitted block a.

    y = quantise(mean(a) + Σₖ zₖ·factorₖ(a) + deviation(a)·n)

z holds what a whole block shares (fades, phase, interference) and n is each sample's noise:
standard normal, or a mixture whose shape depends on the transmitted symbols.
All of it is in the receiver's standardised units, as real vectors of D = 2L' entries.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.models.layers import build_zero_init_dense
from e2e_keras.models.pair import find_layer
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.schemes.block.networks.receiver import build_seeded_dense
from e2e_keras.schemes.block.surrogate.layout import FilterLayout
from e2e_keras.schemes.block.surrogate.mixture import Mixture, NoiseComponents, multiply_axes

MIN_DEVIATION = 1e-3
HIDDEN_UNITS = 24
NEIGHBOUR_LAGS = (-1, 0, 1, 2)


@dataclass(frozen=True)
class SurrogateShape:
    """Stored networks hold the field names."""

    layout: FilterLayout
    rank: int  # entries of z
    live: tuple[bool, ...]  # [D]: False for constant dimensions, such as Q of a real output
    flexible: bool = False  # adds a small network in front of the filter
    quantiser: Quantiser | None = None
    components: int = 0  # of the noise's mixture, which needs `flexible`; 0 for Gaussian noise

    @property
    def noise_size(self) -> int:
        """Random values in one block's noise: D normal values, and each sample's component."""
        return len(self.live) + self.layout.received_length * bool(self.components)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> SurrogateShape:
        """The inverse of `dataclasses.asdict`, also after a JSON round trip."""
        lags, quantiser = stored["layout"]["lags"], stored["quantiser"]
        return cls(
            FilterLayout(**{**stored["layout"], "lags": lags and tuple(lags)}),
            stored["rank"],
            tuple(stored["live"]),
            stored["flexible"],
            quantiser and Quantiser.from_levels(quantiser["levels"]),
            stored.get("components", 0),
        )


class ShapedLayer(keras.layers.Layer):
    """A layer that a `SurrogateShape` fully describes."""

    def __init__(self, shape: SurrogateShape, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shape": asdict(self.shape)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ShapedLayer:
        return cls(**config | {"shape": SurrogateShape.from_dict(config["shape"])})


@keras.saving.register_keras_serializable("e2e_keras")
class SymbolFeatures(ShapedLayer):
    """Blocks [batch, L, 2] to [batch, L, features]."""

    def call(self, iq: tf.Tensor) -> tf.Tensor:
        return self.shape.layout.compute_features(iq, keras.ops)


@keras.saving.register_keras_serializable("e2e_keras", "Neighbours")
class NeighbourWindow(keras.layers.Layer):
    """[batch, L, 2] to each symbol and its neighbours, [batch, L, 2·len(NEIGHBOUR_LAGS)]."""

    def call(self, iq: tf.Tensor) -> tf.Tensor:
        return FilterLayout(iq.shape[1], iq.shape[1], NEIGHBOUR_LAGS).extract_windows(iq, keras.ops)


@keras.saving.register_keras_serializable("e2e_keras")
class Filter(ShapedLayer):
    """Features [batch, L, features] to moments [batch, rank + 2, D].

    The rows are the mean, the factors, and the logarithm of the deviation. The class name is part
    of its weights' path in stored networks.
    """

    def build(self, _: tuple) -> None:
        layout, rows = self.shape.layout, self.shape.rank + 2
        taps = (layout.tap_count * layout.features, layout.profiles, rows, layout.output_count)
        self.taps = self.add_weight(taps, "zeros", name="taps")
        self.bias = self.add_weight((rows, 2 * layout.received_length), "zeros", name="bias")

    def call(self, features: tf.Tensor) -> tf.Tensor:
        layout = self.shape.layout
        windows = layout.extract_windows(features, keras.ops)
        if layout.profiles == 1:
            filtered = tf.einsum("btp,pkc->bktc", windows, self.taps[:, 0])
        else:
            taps = tf.einsum("tq,pqkc->tpkc", layout.cosines, self.taps)
            filtered = tf.einsum("btp,tpkc->bktc", windows, taps)
        active_mask = np.array(self.shape.live, np.float32)
        return tf.reshape(filtered, [-1, *self.bias.shape]) * active_mask + self.bias


@keras.saving.register_keras_serializable("e2e_keras")
class ComplexGain(keras.layers.Layer):
    """Features [batch, L, features] and a gain g [batch, L, 2]: each symbol x becomes x·(1 + g)."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        features, gain = inputs
        symbols = multiply_axes(
            (features[..., 0], features[..., 1]), (1 + gain[..., 0], gain[..., 1])
        )
        return tf.concat([tf.stack(symbols, -1), features[..., 2:]], -1)


@keras.saving.register_keras_serializable("e2e_keras")
class Beats(keras.layers.Layer):
    """Each symbol's products with its neighbours' conjugates, and their powers.

    These are the terms that a square-law detector or a fibre generates, and a small network learns
    them poorly.
    """

    def call(self, neighbours: tf.Tensor) -> tf.Tensor:
        i, q, centre_index = neighbours[..., 0::2], neighbours[..., 1::2], NEIGHBOUR_LAGS.index(0)
        beats = multiply_axes((i[..., centre_index, None], q[..., centre_index, None]), (i, -q))
        return tf.concat([*beats, i * i + q * q], -1) / 2


@keras.saving.register_keras_serializable("e2e_keras")
class MainPath(ShapedLayer):
    """[batch, L, units] to [batch, L', units]: the symbol on each sample's strongest path."""

    def call(self, values: tf.Tensor) -> tf.Tensor:
        layout = self.shape.layout
        if layout.lags is None:  # a full matrix has no strongest path
            return tf.zeros((tf.shape(values)[0], layout.received_length, values.shape[2]))
        return replace(layout, lags=layout.lags[:1]).extract_windows(values, keras.ops)


def build_network(shape: SurrogateShape, seed: int = 0) -> keras.Model:
    """Transmitted blocks, float32 [batch, L, 2], to the tensors of an `OutputDistribution`."""
    iq = keras.Input((shape.layout.length, 2), name="action")
    features = SymbolFeatures(shape)(iq)
    if shape.flexible:
        neighbours = NeighbourWindow()(iq)
        beats = [Beats()(neighbours)] if shape.components else []
        hidden = keras.layers.Concatenate()([features, neighbours, *beats])
        for name in ("link_hidden_1", "link_hidden_2"):
            hidden = build_seeded_dense(HIDDEN_UNITS, "tanh", seed, name)(hidden)
        if shape.components:
            hidden = keras.layers.Concatenate()([hidden, *beats])
            features = ComplexGain()([features, build_zero_init_dense(2, "link_gain")(hidden)])
        change = build_zero_init_dense(shape.layout.features, "link_features")(hidden)
        features = keras.layers.Add()([features, change])
    outputs = Filter(shape, name="filter")(features)
    if shape.components:
        outputs = [outputs, *Mixture(shape.components)(MainPath(shape)(hidden))]
    return keras.Model(iq, outputs, name="link_model")


def get_surrogate_shape(network: keras.Model) -> SurrogateShape:
    return find_layer(network, Filter).shape


class OutputDistribution(NamedTuple):
    """The distribution of the link's output for each block of a batch."""

    shape: SurrogateShape
    moments: tf.Tensor  # [batch, rank + 2, D]: the mean, the factors and the log deviation
    mixture: list[tf.Tensor]  # the `Mixture` layer's outputs; none if the noise is Gaussian

    @classmethod
    def from_tensors(
        cls, tensors: tf.Tensor | list[tf.Tensor], shape: SurrogateShape
    ) -> OutputDistribution:
        moments, *mixture = keras.tree.flatten(tensors)
        return cls(shape, moments, mixture)

    @property
    def active_mask(self) -> np.ndarray:
        return np.array(self.shape.live, np.float32)

    def get_components(self) -> NoiseComponents:
        shapes, log_weight = self.mixture
        return NoiseComponents.from_outputs(
            shapes, log_weight, self.moments[:, 0], self.active_mask
        )

    def compute_conditional_moments(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The centre and deviation of y before the quantiser, given z [..., batch, rank]."""
        centre, *factors, log_deviation = tf.unstack(self.moments, axis=1)
        for index, factor in enumerate(factors):
            centre += z[..., index, None] * factor
        return centre, tf.exp(log_deviation) + MIN_DEVIATION

    def to_gaussians(self) -> Gaussians:
        """The distributions of y before the quantiser, if the noise were standard normal."""
        rows = np.asarray(self.moments, np.float64)
        return Gaussians(rows[:, 0], rows[:, 1:-1], (np.exp(rows[:, -1]) + MIN_DEVIATION) ** 2)

    def simulate_output(self, z: tf.Tensor, noise: tf.Tensor, noise_scale: tf.Tensor) -> tf.Tensor:
        """y [..., batch, D]. Any leading axes of the draws give further outputs for each block.

        `noise` [..., batch, `noise_size`] ends with each sample's component, if there are any.
        """
        size, (centre, deviation) = len(self.active_mask), self.compute_conditional_moments(z)
        if self.mixture:
            noise = (
                self.get_components()
                .select_components(noise[..., size:])
                .transform_noise(noise[..., :size])
            )
        values = centre + deviation * noise_scale[..., None] * noise * self.active_mask
        if self.shape.quantiser is None:
            return values
        lowest, thresholds, heights = self.shape.quantiser.get_steps(size)
        steps = zip(thresholds, heights, strict=True)
        return lowest + sum(tf.where(values > threshold, height, 0) for threshold, height in steps)

    def compute_log_likelihood(
        self, y: tf.Tensor, z: tf.Tensor, noise_scale: tf.Tensor | None = None
    ) -> tf.Tensor:
        """[..., batch]: of y [..., batch, D] given z, up to a constant.

        With a mixture, there may be no leading axes.
        """
        centre, deviation = self.compute_conditional_moments(z)
        if noise_scale is not None:
            deviation *= noise_scale[..., None]
        if self.shape.quantiser is not None:
            log_probabilities = self.shape.quantiser.compute_log_probability(y, centre, deviation)
            return tf.reduce_sum(log_probabilities * self.active_mask, -1)
        noise = (y - centre) / deviation
        if not self.mixture:
            each = -0.5 * tf.square(noise) * self.active_mask
        else:
            each = tf.reduce_logsumexp(
                self.get_components().compute_log_joint(noise, self.active_mask), 0
            )
        return tf.reduce_sum(each, -1) - tf.reduce_sum(
            tf.math.log(deviation) * self.active_mask, -1
        )
