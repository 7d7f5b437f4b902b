"""The short-block surrogate: its network, its fitting and its sampling."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, softmax

from e2e_keras.backend import tf
from e2e_keras.core import thresholds
from e2e_keras.core.gaussian import FloatArray, Gaussians
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import Blocks, Floats, to_iq
from e2e_keras.models.learner import Learner
from e2e_keras.models.pair import find_layer
from e2e_keras.runtime.xla import compile_xla, sum_steps
from e2e_keras.schemes.block.networks.detectors import Mixtures
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.surrogate.layout import FilterLayout
from e2e_keras.schemes.block.surrogate.linear import (
    FactorRegression,
    LinearFit,
    get_max_block_count,
)
from e2e_keras.schemes.block.surrogate.mixture import Mixture, split_axes
from e2e_keras.schemes.block.surrogate.network import (
    MIN_DEVIATION,
    Filter,
    OutputDistribution,
    SurrogateShape,
    build_network,
)
from e2e_keras.schemes.block.surrogate.posterior import LatentPosterior

BATCH_SAMPLE_COUNT = 2048  # in one step of a fit
MIN_STEP_COUNT, MAX_STEP_COUNT = 80, 250  # in a pass
FINITE_DIFFERENCE_STEP = 0.01  # per axis; a smaller one is lost in float32 rounding
WEIGHT_PENALTY = 5.0  # L2 penalty on the small network's weights, in nats, against overfitting
MAX_INFERENCE_SIZE = 600_000  # real dimensions whose latents are inferred at once


class BlockSurrogate:
    """The distribution of a link's output, given a transmitted block."""

    def __init__(self, shape: SurrogateShape, scaling: Scaling, seed: int) -> None:
        self.shape, self.scaling = shape, scaling
        self.network = build_network(shape, seed)
        self.active_mask = np.array(shape.live)
        self.max_block_count = MAX_INFERENCE_SIZE // len(shape.live)

    def get_config(self) -> dict[str, Any]:
        """Everything except the weights, for JSON."""
        offset, scale = self.scaling.offset, self.scaling.scale
        return {"shape": asdict(self.shape), "offset": [offset.real, offset.imag], "scale": scale}

    @classmethod
    def from_config(cls, config: dict[str, Any], seed: int) -> BlockSurrogate:
        scaling = Scaling(complex(*config["offset"]), config["scale"])
        return cls(SurrogateShape.from_dict(config["shape"]), scaling, seed)

    def predict_distribution(self, transmitted: FloatArray) -> OutputDistribution:
        """For blocks [N, L, 2]."""
        return OutputDistribution.from_tensors(self.network(transmitted), self.shape)

    def predict_moments(self, transmitted: FloatArray) -> Gaussians:
        """For blocks [N, L, 2]: the moments of the standardised outputs, before any quantiser."""
        outputs = self.predict_distribution(transmitted)
        moments = outputs.to_gaussians()
        if not outputs.mixture:
            return moments
        scale = outputs.get_components().compute_variance().numpy()
        return replace(moments, variance=moments.variance * scale)

    def predict_gaussians(self, codebook: Blocks, noise_scale: float = 1.0) -> Gaussians:
        """The output's distribution for each codeword, with `noise_scale` times the noise."""
        moments = self.predict_moments(to_iq(codebook))
        moments = replace(moments, variance=moments.variance * noise_scale**2)
        return self.shape.quantiser.compute_moments(moments) if self.shape.quantiser else moments

    def predict_mixtures(self, codebook: Blocks, noise_scale: float = 1.0) -> Mixtures:
        """Each codeword's exact output density, for one sample without fading."""
        outputs = self.predict_distribution(to_iq(codebook))
        moments, mixture = outputs.to_gaussians(), outputs.get_components()
        mean, deviation, active_mask = (
            np.array(split_axes(each[None]))  # [2, 1, M or 1, L']
            for each in (
                moments.mean,
                noise_scale * np.sqrt(moments.variance),
                self.active_mask[None],
            )
        )
        offset, ones = np.array([mixture.offset_i, mixture.offset_q]), tf.ones_like(mixture.beta_i)
        unit_axes = (ones, 0 * ones), (0 * ones, ones)
        columns = [mixture.transform_axes(axis, -1) for axis in unit_axes]
        whitening = np.stack(columns, 1) / deviation * active_mask[:, None]
        log_width = (active_mask * (np.log(deviation) + mixture.log_scale.numpy())).sum(0)
        arrays = (mean + deviation * offset, whitening, mixture.log_weight.numpy() - log_width)
        return Mixtures(*(each[..., 0] for each in arrays))

    def measure_sensitivity(
        self, codebook: Blocks, rng: np.random.Generator
    ) -> tuple[float, float]:
        """The noise's standard deviation and the link's small-signal gain, around `codebook`."""
        transmitted = to_iq(codebook)
        step = FINITE_DIFFERENCE_STEP * rng.standard_normal(transmitted.shape, np.float32)
        before, after = (
            self.predict_distribution(transmitted),
            self.predict_distribution(transmitted + step),
        )
        shift = (
            np.square(after.moments - before.moments)[:, :-1].sum(1)[:, self.active_mask].mean()
            ** 0.5
        )
        deviation = np.sqrt(before.to_gaussians().variance)
        if before.mixture:  # use the typical width, which rare impulses hardly change
            mixture = before.get_components()
            log_scale = (np.exp(mixture.log_weight) * mixture.log_scale).numpy().sum(0)
            deviation *= np.exp(log_scale).repeat(2, 1)
        return float(np.median(deviation[:, self.active_mask])), float(
            shift / FINITE_DIFFERENCE_STEP
        )

    def compute_log_density(self, blocks: ReplayBuffer, rng: np.random.Generator) -> FloatArray:
        """[N]: the log density of each received block, on a link without a quantiser."""
        return self._build_posterior(blocks).estimate_log_evidence(rng)

    def assign_weights(self, fit: LinearFit, blocks: ReplayBuffer) -> None:
        """Assign the weights of a linear fit, whose layout may have fewer features."""
        layer, layout = find_layer(self.network, Filter), self.shape.layout
        taps = np.zeros(layer.taps.shape).reshape(-1, layout.features, *layer.taps.shape[1:])
        given, constants = np.split(fit.weights, [-layout.profiles])
        shared = taps[:, : fit.layout.features, :, :-1]
        shared[:] = given.reshape(shared.shape)
        bias = np.einsum("tq,qkc->ktc", layout.cosines, constants).reshape(fit.rank + 1, -1)
        bias *= self.active_mask
        bias[0] += self.scaling.apply(blocks.received[:1])[0] * ~self.active_mask
        layer.taps.assign(taps.reshape(layer.taps.shape))
        layer.bias.assign(np.vstack([bias, np.log(np.sqrt(fit.variance) - MIN_DEVIATION)]))

    def refit_weights(
        self, blocks: ReplayBuffer, rng: np.random.Generator, pass_count: int = 4
    ) -> None:
        """Continue from the current weights."""
        if self.shape.flexible:
            self._run_stochastic_em(blocks, rng, pass_count)
            return
        regression = build_regression(self.shape.layout, blocks, self.scaling, self.active_mask)
        self.assign_weights(regression.run_em(self.predict_moments, 4, prune=False), blocks)

    def sample_latents(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Draw z [count, rank] and noise [count, `noise_size`] from the model's distributions."""
        shape = self.shape
        z, noise = (
            rng.standard_normal((count, n), np.float32) for n in (shape.rank, len(self.active_mask))
        )
        if shape.components:
            ends = softmax(find_layer(self.network, Mixture).logits.numpy().ravel()).cumsum()[:-1]
            quantile = rng.random((count, shape.layout.received_length), np.float32)
            noise = np.hstack([noise, sum((quantile > end).astype(np.float32) for end in ends)])
        return z, noise

    def infer_latents(
        self, blocks: ReplayBuffer, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Infer the z and noise with which the model reproduces each real received block.

        If the model is right, they are distributed like those of `sample_latents`. If not, they
        apply the link's true phases and interference to blocks that were never transmitted.
        """
        return self._build_posterior(blocks.select_evenly(self.max_block_count)).sample_latents(rng)

    def is_gaussian(self, blocks: ReplayBuffer, rng: np.random.Generator) -> bool:
        """Whether the latents' skew, kurtosis and spread of energy fit a Gaussian."""
        if self.shape.quantiser or self.shape.components:
            return False
        blocks = blocks.select_evenly(self.max_block_count)
        z, noise = self.infer_latents(blocks, rng)
        for part in (z, noise[:, self.active_mask]):
            if size := part.shape[1]:
                part = part / part.std()
                if np.abs(part).max() > -ndtri(thresholds.OUTLIER_PROBABILITY / part.size):
                    return False  # impulses would also inflate the standard errors below
                skew = ((part - part.mean()) ** 3).mean(1)
                tails = (part**4).mean(1) / 3 - 1
                spread = ((part**2).sum(1) - size) ** 2 / (2 * size) - 1
                for excess in (skew, tails, spread):
                    is_significant = abs(blocks.compute_z_score(excess)) > thresholds.NON_GAUSSIAN_Z
                    if is_significant and abs(excess.mean()) > thresholds.MIN_MOMENT_EXCESS:
                        return False
        return True

    def _build_posterior(self, blocks: ReplayBuffer) -> LatentPosterior:
        outputs = self.predict_distribution(to_iq(blocks.transmitted))
        return LatentPosterior(outputs, self.scaling.apply(blocks.received))

    def _run_stochastic_em(
        self, blocks: ReplayBuffer, rng: np.random.Generator, pass_count: int
    ) -> None:
        """Stochastic expectation-maximisation: draw z for each block, then regress with Adam."""
        blocks = blocks.select_evenly(self.max_block_count * (1 if self.shape.rank else 8))
        transmitted, y = to_iq(blocks.transmitted), self.scaling.apply(blocks.received)
        z = None if self.shape.rank else np.zeros((len(y), 0), np.float32)
        batch_size = min(max(BATCH_SAMPLE_COUNT // self.shape.layout.received_length, 128), 1024)
        step_count = np.clip(4 * len(y) // batch_size, MIN_STEP_COUNT, MAX_STEP_COUNT)
        constants = tf.constant(step_count, tf.int32), tf.constant(WEIGHT_PENALTY / len(y))
        learner, run_steps = self._learner
        for variable in learner.optimizer.variables:  # so that a refit needs no earlier state
            variable.assign(tf.zeros_like(variable))
        for index in range(pass_count):
            if self.shape.rank:
                z = self._build_posterior(blocks).sample_z(rng, z)
            assert z is not None
            angle = np.pi * (index + 0.5) / pass_count
            learner.optimizer.learning_rate = 5e-3 * (1 + np.cos(angle))
            rows = rng.integers(len(y), size=(MAX_STEP_COUNT, batch_size), dtype=np.int32)
            run_steps(transmitted[rows], y[rows], z[rows], *constants)

    @cached_property
    def _learner(self) -> tuple[Learner, Any]:
        learner = Learner.create_adam(self.network, 1e-2)
        kernels = [layer.kernel for layer in self.network.layers if hasattr(layer, "kernel")]

        def run_steps(
            transmitted: tf.Tensor, y: tf.Tensor, z: tf.Tensor, count: tf.Tensor, penalty: tf.Tensor
        ) -> tf.Tensor:
            def run_step(index: tf.Tensor) -> list[tf.Tensor]:
                with tf.GradientTape() as tape:
                    outputs = self.predict_distribution(transmitted[index])
                    likelihood = outputs.compute_log_likelihood(y[index], z[index])
                    size = sum(tf.reduce_sum(tf.square(kernel)) for kernel in kernels)
                    loss = penalty * size - tf.reduce_mean(likelihood)
                learner.minimise_loss(tape, loss)
                return [loss]

            return sum_steps(run_step, count, 1)

        return learner, compile_xla(run_steps)


def build_regression(
    layout: FilterLayout, blocks: ReplayBuffer, scaling: Scaling, active_mask: NDArray[np.bool_]
) -> FactorRegression:
    blocks = blocks.select_evenly(get_max_block_count(layout))
    return FactorRegression(
        layout, to_iq(blocks.transmitted), scaling.apply(blocks.received), active_mask
    )
