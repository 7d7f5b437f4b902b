"""The built-in links: a tapped delay line of Gaussian gains with unit mean power, then noise."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.link import LinkTraits, SimulatedLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks, compute_noise_variance, to_iq
from e2e_keras.errors import UserError

if TYPE_CHECKING:
    from e2e_keras.backend import tf

MAX_TAPS = 16


@functools.cache
def _get_unit_normal() -> Any:
    """One axis of a circular Gaussian of unit variance. TensorFlow loads on first use."""
    from e2e_keras.backend import suppress_stderr, tf

    with suppress_stderr(), tf.init_scope():
        import tensorflow_probability as tfp

        return tfp.distributions.Normal(0.0, 0.5**0.5)


@dataclass
class Fading(SimulatedLink):
    """y[t] = Σₖ hₖ·x[t − k] + noise, with silence before each block and its tail cut.

    `k` is the Rician factor as a power ratio: 0 is Rayleigh and infinity is no fading. The line
    of sight is on the first tap, at phase zero; the taps share the scattered power equally.
    Gains are drawn once for each block, or `per_symbol`. Blocks are independent.
    """

    k: float = 0.0
    taps: int = 1
    per_symbol: bool = False

    independent_blocks = True

    def __post_init__(self) -> None:
        if type(self.k) not in (int, float) or not self.k >= 0:
            raise UserError(f"k must be a power ratio of 0 or more; got {self.k!r}")
        if type(self.taps) is not int or not 1 <= self.taps <= MAX_TAPS:
            raise UserError(f"taps must be a whole number from 1 to {MAX_TAPS}; got {self.taps!r}")
        if not isinstance(self.per_symbol, bool):
            raise UserError(f"per_symbol must be true or false; got {self.per_symbol!r}")

    @property
    def tap_variance(self) -> float:
        """The variance of each tap's gain."""
        return 1 / (1 + self.k) / self.taps

    @property
    def mean_gains(self) -> NDArray[np.float32]:
        """[taps], real."""
        return math.sqrt(1 - 1 / (1 + self.k)) * np.eye(self.taps, dtype=np.float32)[0]

    @property
    def statistics(self) -> Fading:
        return self

    @property
    def traits(self) -> LinkTraits:
        """With a new fade for every symbol, a receiver cannot track the carrier phase."""
        return LinkTraits(is_coherent=not (self.per_symbol and self.tap_variance))

    def get_gain_shape(self, batch: Any, length: Any) -> list:
        return [batch, self.taps, length if self.per_symbol else 1]

    def draw_gains_and_noise(
        self, batch: Any, length: Any, seed: "tf.Tensor | Seed"
    ) -> tuple[Any, Any]:
        """Gains [batch or 1, taps, 1 or L, 2] and noise of unit variance [batch, L, 2]."""
        from e2e_keras.backend import tf

        gains = to_iq(self.mean_gains[None, :, None])
        if not self.tap_variance:
            return gains, _get_unit_normal().sample([batch, length, 2], seed=seed)
        gain_seed, noise_seed = tf.unstack(tf.random.split(seed))
        scattered = _get_unit_normal().sample(
            [*self.get_gain_shape(batch, length), 2], seed=gain_seed
        )
        noise = _get_unit_normal().sample([batch, length, 2], seed=noise_seed)
        return gains + self.tap_variance**0.5 * scattered, noise

    def apply(self, iq: "tf.Tensor", snr_db: "tf.Tensor", seed: "tf.Tensor") -> "tf.Tensor":
        from e2e_keras.backend import tf

        length = iq.shape[1]
        gains, noise = self.draw_gains_and_noise(iq.shape[0] or tf.shape(iq)[0], length, seed)
        received = 10 ** (-tf.cast(snr_db, tf.float32) / 20) * noise
        for lag in range(self.taps):
            x, h = tf.pad(iq, [[0, 0], [lag, 0], [0, 0]])[:, :length], gains[:, lag]
            received += h[..., :1] * x + h[..., 1:] * tf.stack([-x[..., 1], x[..., 0]], -1)
        return received

    def draw_gains(
        self, blocks: Blocks, rng: np.random.Generator, scale: NDArray | float = 1.0
    ) -> Blocks:
        """[batch, taps, 1 or L]. `scale` [batch, 1, 1] scales their mean and variance."""
        scattered = draw_complex_noise(rng, self.get_gain_shape(*blocks.shape), self.tap_variance)
        return scale * self.mean_gains[:, None] + scale**0.5 * scattered

    def sample_output(self, blocks: Blocks, snr_db: float, rng: np.random.Generator) -> Blocks:
        """The same distribution as `apply`, in NumPy.

        In Monte Carlo, TensorFlow's sampler would take longer than the receiver does.
        """
        received = draw_complex_noise(rng, blocks.shape, compute_noise_variance(snr_db))
        received += apply_gains(blocks, self.draw_gains(blocks, rng))
        return received

    def compute_gaussians(self, codebook: Blocks, snr_db: float) -> Gaussians:
        """The exact distribution of the received block, for each row of `codebook` [M, L]."""
        message_count, length = codebook.shape
        paths = self.tap_variance**0.5 * stack_delayed_blocks(
            codebook, range(self.taps if self.tap_variance else 0)
        )
        variance = np.full((message_count, length), compute_noise_variance(snr_db))
        if self.per_symbol:
            variance += (np.abs(paths) ** 2).sum(1)
            paths = paths[:, :0]
        factors = to_iq(np.concatenate([paths, 1j * paths], 1) * 0.5**0.5)
        return Gaussians(
            mean=to_iq(self.mean_gains[0] * codebook).reshape(message_count, -1),
            factors=factors.reshape(message_count, factors.shape[1], 2 * length),
            variance=np.repeat(variance / 2, 2, axis=1),
        )


def apply_gains(blocks: Blocks, gains: Blocks) -> Blocks:
    """Blocks [batch, L] through known gains [batch or 1, taps, 1 or L], without noise."""
    if gains.shape[1] == 1:
        return blocks * gains[:, 0]
    return (stack_delayed_blocks(blocks, range(gains.shape[1])) * gains).sum(1)


def awgn() -> Fading:
    return Fading(math.inf)


def rayleigh(per_symbol: bool = False) -> Fading:
    return Fading(0.0, 1, per_symbol)


def rician(k: float = 1.0, per_symbol: bool = False) -> Fading:
    return Fading(k, 1, per_symbol)


def multipath(taps: int = 3, k: float = 0.0, per_symbol: bool = False) -> Fading:
    return Fading(k, taps, per_symbol)


BUILT_IN_CHANNELS: dict[str, Callable[..., SimulatedLink]] = {
    factory.__name__: factory for factory in (awgn, rayleigh, rician, multipath)
}
