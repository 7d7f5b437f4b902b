"""The default receiver: received blocks to one logit per message."""

from dataclasses import dataclass

import numpy as np

from e2e_keras.backend import keras
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.core.seeds import derive_seed
from e2e_keras.core.units import Blocks, Floats, from_iq, to_iq
from e2e_keras.models.layers import build_zero_init_dense
from e2e_keras.models.pair import find_layer
from e2e_keras.schemes.block.networks.detectors import (
    MixtureDetector,
    NoiseAdaptiveSubspace,
    Subspace,
)

MAX_SCALING_SAMPLES = 2**22
SAMPLE_UNITS = 16
BLOCK_UNITS = 128


@dataclass(frozen=True)
class Scaling:
    """Removes a link's DC offset and gain, so that training sees unit variance per axis."""

    offset: complex = 0j
    scale: float = 1.0

    @classmethod
    def from_received(cls, received: Blocks) -> Scaling:
        samples = received[: max(MAX_SCALING_SAMPLES // received.shape[1], 1)].astype(np.complex128)
        return cls(complex(samples.mean()), float(samples.std() / np.sqrt(2)) or 1.0)

    def build_layer(self, name: str) -> keras.layers.Rescaling:
        """Standardises samples [..., 2]."""
        shift = -self.offset / self.scale
        return keras.layers.Rescaling(1 / self.scale, [shift.real, shift.imag], name=name)

    def apply(self, received: Blocks) -> Floats:
        """[batch, L'] to standardised real vectors [batch, 2L']."""
        return to_iq((received - self.offset) / self.scale).reshape(len(received), -1)


@dataclass(frozen=True)
class Projection:
    """Projects a long output onto a few samples, which all later stages work on."""

    scaling: Scaling
    matrix: Floats  # [2L', 2·samples kept]

    def apply(self, received: Blocks) -> Blocks:
        return from_iq((self.scaling.apply(received) @ self.matrix).reshape(len(received), -1, 2))

    def apply_layers(self, iq: keras.KerasTensor) -> keras.KerasTensor:
        """`apply`, for [batch, L', 2] in a Keras model."""
        dense = keras.layers.Dense(self.matrix.shape[1], use_bias=False, name="projection")
        projected = dense(keras.layers.Flatten()(self.scaling.build_layer("wide_scaling")(iq)))
        dense.set_weights([self.matrix])
        return keras.layers.Reshape((self.matrix.shape[1] // 2, 2))(projected)

    def to_arrays(self) -> list[np.ndarray]:
        return [np.array(self.scaling.offset), np.array(self.scaling.scale), self.matrix]

    @classmethod
    def from_arrays(cls, offset: np.ndarray, scale: np.ndarray, matrix: Floats) -> Projection:
        """The inverse of `to_arrays`."""
        return cls(Scaling(complex(offset), float(scale)), matrix)


def create_initializer(seed: int, name: str) -> keras.initializers.Initializer:
    return keras.initializers.GlorotUniform(derive_seed(seed, name)[0])


def build_seeded_dense(
    units: int, activation: str | None, seed: int, name: str
) -> keras.layers.Dense:
    """A hidden layer whose initial weights are derived from the run's seed."""
    initializer = create_initializer(seed, name)
    return keras.layers.Dense(units, activation, kernel_initializer=initializer, name=name)


def build_receiver(
    messages: int,
    length: int,
    scaling: Scaling,
    *,
    rank: int,
    own_noise: bool = False,
    flexible: bool = False,
    components: int = 0,
    noise_freedom: int = 0,
    logit_scale: float = 1.0,
    projection: Projection | None = None,
    seed: int = 0,
) -> keras.Model:
    """float32 [batch, length, 2], as it left the link, to logits [batch, messages].

    The detector is a `Subspace` of `rank`. With `noise_freedom` it estimates the noise from the
    block, and with `components` it is a `MixtureDetector` instead. `flexible` adds a dense branch
    and, for a subspace, a per-sample front end, for links that are not Gaussian. A `projection`
    comes first, and reduces a longer output to `length` samples.
    """
    layers = keras.layers
    iq = keras.Input((len(projection.matrix) // 2 if projection else length, 2), name="iq")
    samples = scaling.build_layer("scaling")(projection.apply_layers(iq) if projection else iq)
    if flexible and not components:
        powers = layers.Multiply()([samples, samples])
        hidden = build_seeded_dense(SAMPLE_UNITS, "tanh", seed, "sample_hidden")(
            layers.Concatenate()([samples, powers])
        )
        gain = build_zero_init_dense(2, "sample_gain")(hidden)
        samples = layers.Add()(
            [
                samples,
                layers.Multiply()([samples, gain]),
                build_zero_init_dense(2, "sample_shift")(hidden),
            ]
        )
    if components:
        detector = MixtureDetector(messages, components, name="detector")
    elif noise_freedom:
        detector = NoiseAdaptiveSubspace(messages, rank, own_noise, noise_freedom, name="detector")
    else:
        detector = Subspace(
            messages, rank, own_noise, derive_seed(seed, "basis")[0], name="subspace"
        )
    y = layers.Flatten()(samples)
    logits = detector(y)
    if flexible:
        hidden = build_seeded_dense(BLOCK_UNITS, "relu", seed, "block_hidden")(y)
        logits = layers.Add()([logits, build_zero_init_dense(messages, "block_logits")(hidden)])
    if logit_scale != 1:
        logits = layers.Rescaling(logit_scale, name="calibration")(logits)
    return keras.Model(iq, logits, name="receiver")


def build_matched_receiver(gaussians: Gaussians, scaling: Scaling) -> keras.Model:
    """The maximum-likelihood receiver when message m arrives, after `scaling`, as Gaussian m."""
    messages, size = gaussians.mean.shape
    own_noise = not np.allclose(gaussians.variance, gaussians.variance[0], atol=0)
    receiver = build_receiver(
        messages, size // 2, scaling, rank=gaussians.rank, own_noise=own_noise
    )
    find_layer(receiver, Subspace).match_gaussians(gaussians)
    return receiver
