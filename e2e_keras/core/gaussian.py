"""Gaussians with diagonal plus low-rank covariance, as a faded, noisy block has."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]


@dataclass(frozen=True)
class Gaussians:
    """N distributions of y = mean + Σₖ zₖ·factorsₖ + √variance·n, with z and n standard normal.

    D counts real dimensions, in the order I₀, Q₀, I₁, Q₁, ...
    """

    mean: FloatArray  # [N, D]
    factors: FloatArray  # [N, rank, D]
    variance: FloatArray  # [N, D]

    @property
    def rank(self) -> int:
        return self.factors.shape[1]

    @cached_property
    def _whitened_factors(self) -> FloatArray:
        return self.factors / np.sqrt(self.variance, dtype=np.float64)[:, None]

    @cached_property
    def posterior_root(self) -> FloatArray:
        """Lower-triangular R [N, rank, rank], where RᵀR is the covariance of z given y."""
        whitened = self._whitened_factors
        precision = np.eye(self.rank) + whitened @ whitened.mT
        return np.linalg.inv(np.linalg.cholesky(precision))

    @cached_property
    def basis(self) -> FloatArray:
        """B [N, rank, D], where I − BᵀB is the precision of (y − mean)/√variance (Woodbury)."""
        return self.posterior_root @ self._whitened_factors

    @cached_property
    def log_peak(self) -> FloatArray:
        """[N]: the log density at the mean, without the constant −(D/2)·log 2π."""
        root_diagonal = np.diagonal(self.posterior_root, axis1=1, axis2=2)
        return np.log(root_diagonal).sum(1) - 0.5 * np.log(self.variance).sum(1)

    def log_density(self, y: FloatArray) -> FloatArray:
        """[N]: the log density of each row of y [N, D] under its own Gaussian, without 2π terms."""
        whitened = (y - self.mean) / np.sqrt(self.variance)
        projection = np.einsum("nkd,nd->nk", self.basis, whitened)
        return self.log_peak + 0.5 * ((projection**2).sum(1) - (whitened**2).sum(1))

    def infer_latents(self, y: FloatArray, normal_draws: FloatArray | float = 0.0) -> FloatArray:
        """The posterior mean of z [N, rank] given y [N, D], or a sample given `normal_draws`."""
        projection = np.einsum("nkd,nd->nk", self.basis, (y - self.mean) / np.sqrt(self.variance))
        return np.einsum("nkj,nk->nj", self.posterior_root, projection + normal_draws)

    def compute_conditional_mean(self, z: FloatArray) -> FloatArray:
        """[N, D]: the mean of y given z [N, rank]."""
        return self.mean + np.einsum("nk,nkd->nd", z, self.factors)
