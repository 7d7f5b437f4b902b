"""Infer the latent z and noise of real received blocks, under a surrogate."""

import numpy as np
from scipy.special import logsumexp

from e2e_keras.core.gaussian import FloatArray, Gaussians
from e2e_keras.core.units import Floats
from e2e_keras.schemes.block.surrogate.mixture import join_axes, split_axes
from e2e_keras.schemes.block.surrogate.network import OutputDistribution

# Gibbs sweeps from a cold start and from an earlier draw. With a quantiser the chain mixes slowly.
QUANTISER_SWEEPS, MIXTURE_SWEEPS = (24, 3), (3, 1)
EVIDENCE_SWEEPS = 16


class LatentPosterior:
    """For standardised blocks y [N, D], and the surrogate's `outputs` for the transmitted ones.

    Given the values before the quantiser, or each sample's mixture component, z is Gaussian. Gibbs
    sampling therefore alternates between those and z.
    """

    def __init__(self, outputs: OutputDistribution, y: Floats) -> None:
        self.outputs, self.y, self.shape = outputs, y, outputs.shape
        self.prior = outputs.to_gaussians()
        self.deviation = np.sqrt(self.prior.variance)

    def sample_z(self, rng: np.random.Generator, previous_z: FloatArray | None = None) -> Floats:
        """[N, rank]."""
        z = previous_z
        if z is None or not (self.shape.quantiser or self.shape.components):
            z = self.prior.infer_latents(
                self.y, rng.standard_normal((len(self.y), self.shape.rank))
            )
        sweeps = QUANTISER_SWEEPS if self.shape.quantiser else MIXTURE_SWEEPS
        if self.shape.rank and (self.shape.quantiser or self.shape.components):
            for _ in range(sweeps[previous_z is not None]):
                gaussians, y, _ = self._sample_noise_latents(z, rng)
                z = gaussians.infer_latents(y, rng.standard_normal(z.shape))
        return z.astype(np.float32)

    def sample_latents(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """z, and the noise as the simulator takes it."""
        z = self.sample_z(rng)
        gaussians, y, choices = self._sample_noise_latents(z, rng)
        noise = (y - gaussians.compute_conditional_mean(z)) / np.sqrt(gaussians.variance)
        return z, np.hstack([noise, choices], dtype=np.float32)

    def estimate_log_evidence(self, rng: np.random.Generator) -> FloatArray:
        """[N]: log p(y) = log p(y | z) + log p(z) − log p(z | y), at one draw of z (Chib).

        With both fading and a mixture, p(z | y) is a mean over draws of the components. One draw
        would favour the z that it came from, and so understate the evidence for a mixture.
        """
        z = chain = self.sample_z(rng)
        log_posteriors = []
        for _ in range(EVIDENCE_SWEEPS if self.shape.rank and self.shape.components else 1):
            gaussians, y, _ = self._sample_noise_latents(chain, rng)
            root = gaussians.posterior_root
            whitened = np.linalg.solve(root.mT, (z - gaussians.infer_latents(y))[..., None])[..., 0]
            log_width = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
            log_posteriors.append(-0.5 * (whitened**2).sum(1) - log_width)
            chain = gaussians.infer_latents(y, rng.standard_normal(z.shape))
        log_posterior = logsumexp(log_posteriors, 0) - np.log(len(log_posteriors))
        log_likelihood = self.outputs.compute_log_likelihood(self.y, z).numpy()
        return log_likelihood - 0.5 * (z**2).sum(1) - log_posterior

    def _sample_noise_latents(
        self, z: FloatArray, rng: np.random.Generator
    ) -> tuple[Gaussians, FloatArray, FloatArray]:
        """Draw the other latents. Returns a Gaussian model for z, its y, and the components."""
        gaussians, outputs, no_choices = self.prior, self.outputs, z[:, :0]
        if quantiser := self.shape.quantiser:
            y = quantiser.sample_inputs(
                self.y, gaussians.compute_conditional_mean(z), self.deviation, rng
            )
            return gaussians, y, no_choices
        if not outputs.mixture:
            return gaussians, self.y, no_choices
        noise = ((self.y - gaussians.compute_conditional_mean(z)) / self.deviation).astype(
            np.float32
        )
        components = outputs.get_components()
        log_joint = components.compute_log_joint(noise, outputs.active_mask).numpy()
        gumbel = -np.log(rng.standard_exponential(log_joint.shape, np.float32) + 1e-30)
        choices = (log_joint + gumbel).argmax(0).astype(np.float32)
        chosen = components.select_components(choices)
        centred = ((self.y - gaussians.mean) / self.deviation).astype(np.float32)
        factors = (gaussians.factors / self.deviation[:, None]).astype(np.float32)
        if self.shape.rank:
            axes = chosen.transform_axes(split_axes(factors.swapaxes(0, 1)), -1)
            factors = join_axes(*axes).numpy().swapaxes(0, 1)
        y = join_axes(*chosen.whiten_noise(centred)).numpy()
        return Gaussians(np.zeros_like(y), factors, np.ones_like(y)), y, choices
