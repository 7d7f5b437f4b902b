"""Estimate each frame's channel from its pilots and then from soft decisions, and equalise it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.optimize import nnls
from scipy.spatial import KDTree
from scipy.special import softmax

from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.core.units import Blocks, Floats, build_bit_table, to_iq
from e2e_keras.schemes.single_carrier.modems.classical.demapper import GaussianDemapper
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile

MAX_MEMORY_USES, USES_PER_PATH = 16, 4  # a fixed equaliser afterwards handles longer echoes
EM_STEP_COUNT = 4  # of expectation-maximisation
MIN_BLIND_SYMBOLS = 32  # from here, blind estimates of gain and phase outperform the pilots
SEARCH_MESSAGE_COUNT, SEARCH_PHASE_COUNT = 128, 8
MAX_SYMMETRY_ORDER = 8
MIN_MEAN_SNR = 9  # the paths' mean is used if its power exceeds this many times its error variance
EPSILON = 1e-6


class CombinedSymbols(NamedTuple):
    symbols: Blocks  # [batch, L], at the level at which they were sent
    noise: Floats  # [batch, L]: their variance
    flip_probability: Floats  # [batch, 1, bits]: of each bit, due to phase ambiguity


class FadingEqualiser:
    """Fitted to frames `transmitted` [N, L] of `table`, and `samples` [N, instants, branches].

    Paths are [batch, branches, lags]. Their prior is Gaussian, and the branches are independent.
    """

    def __init__(
        self,
        transmitted: Blocks,
        samples: NDArray,
        table: Blocks,
        pilots: int,
        profile: ChannelProfile,
    ) -> None:
        self.table, self.pilots, self.length = table, pilots, transmitted.shape[1]
        self.demapper = GaussianDemapper.from_table(table)
        self.energy = float(np.mean(np.abs(table) ** 2))
        self.rotations, self.flip_rates = _find_symmetries(table)
        memory = min(profile.memory, MAX_MEMORY_USES, self.length // (2 * USES_PER_PATH))
        self.lags = profile.delay + np.arange(-memory, memory + 1)
        paths, errors, residual = self._measure_paths(transmitted, samples)
        is_significant = np.mean(np.abs(paths) ** 2, (0, 1)) > 2 * errors
        if not (is_significant := is_significant | (self.lags == profile.delay)).all():
            self.lags = self.lags[is_significant]
            paths, errors, residual = self._measure_paths(transmitted, samples)

        # The residual is noise, plus distortion that grows with the signal.
        power = np.mean(np.abs(paths) ** 2, 1).sum(-1)
        terms = np.column_stack([np.ones_like(power), power]) / (residual[:, None] + EPSILON)
        coefficients = nnls(terms, np.ones(len(residual)))[0] + EPSILON
        self.noise, self.distortion = coefficients * np.mean(1 / (terms @ coefficients))
        self.powers = np.mean(np.abs(paths) ** 2, (0, 1))
        mean = paths.mean(0)
        mean = np.where(np.abs(mean) ** 2 * len(paths) > MIN_MEAN_SNR * paths.var(0), mean, 0)
        scatter = np.einsum("nbk,nbl->bkl", paths - mean, (paths - mean).conj()) / len(paths)
        eigenvalues, axes = np.linalg.eigh(scatter - np.diag(errors))
        eigenvalues = np.maximum(eigenvalues, errors.mean() / len(paths) ** 0.5 + EPSILON)
        self.precision = axes / eigenvalues[:, None] @ axes.conj().mT
        self.prior_information = _apply_matrices(self.precision, mean)

    def _measure_paths(
        self, transmitted: Blocks, samples: NDArray
    ) -> tuple[NDArray, NDArray, NDArray]:
        """Least-squares paths, their errors' variance [lags], and each frame's noise [N]."""
        delayed = stack_delayed_blocks(transmitted, self.lags, samples.shape[1])
        ridge = 1e-3 * self.energy * np.eye(len(self.lags))
        inverse = np.linalg.inv(delayed.conj() @ delayed.mT + ridge)
        paths = (inverse @ (delayed.conj() @ samples)).mT
        residual = np.abs(samples.mT - paths.astype(np.complex64) @ delayed) ** 2
        residual = residual.sum(2).mean(1) / (samples.shape[1] - len(self.lags))
        errors = residual.mean() * np.einsum("nkk->k", inverse).real / len(transmitted)
        return paths, errors, residual

    def __call__(self, samples: NDArray, refined: bool) -> CombinedSymbols:
        """All branches and paths combined. Unless `refined`, the pilots alone give the paths."""
        information, covariance = self._estimate_from_pilots(samples)
        paths = _apply_matrices(covariance, information)
        spectra = fft.fft(samples.mT, self._choose_fft_size(samples))
        symbols, noise = self._combine_paths(spectra, paths, covariance)
        flip_probability = np.zeros((len(samples), 1, self.flip_rates.shape[1]), np.float32)
        if not refined:
            return CombinedSymbols(symbols, noise, flip_probability)
        data = np.s_[:, self.pilots :]
        if self.length - self.pilots >= MIN_BLIND_SYMBOLS:
            paths = self._match_power(paths, samples)
            symbols, noise = self._combine_paths(spectra, paths, 0 * covariance)
            correlation = _correlate_paths(information, paths)
            symbols *= self._search_rotation(symbols[data], noise[data], correlation)
        expected, energy = np.ones_like(symbols), np.ones_like(noise)
        for _ in range(EM_STEP_COUNT):
            expected[data], energy[data] = self.demapper.compute_moments(symbols[data], noise[data])
            paths, covariance = self._estimate_from_decisions(samples, expected, energy, paths)
            symbols, noise = self._combine_paths(spectra, paths, covariance)
            # Remove each symbol's own contribution from its gain estimate, to avoid self-bias.
            total = energy.sum(1, keepdims=True) + np.float32(self.noise / self.powers.sum())
            ratio = (total - symbols * expected.conj()) / (total - energy) + EPSILON
            symbols, noise = symbols / ratio, noise / np.abs(ratio) ** 2

        # The data fit equally at each rotational symmetry of the table, so the pilots decide.
        correlation = _correlate_paths(information, paths)
        best = self.rotations[(correlation / self.rotations).real.argmax(1)][:, None]
        probabilities = softmax(2 * (correlation / best / self.rotations).real, 1)
        flip_probability = (probabilities @ self.flip_rates)[:, None].astype(np.float32)
        return CombinedSymbols(symbols * best, noise, flip_probability)

    def _estimate_from_pilots(self, samples: NDArray) -> tuple[NDArray, NDArray]:
        """The paths' posterior: its precision times its mean, and its covariance.

        The data count as noise, apart from their mean.
        """
        known = np.ones((2, self.length), np.complex64)
        known[0, self.pilots :] = np.resize(self.table.mean(0), self.length - self.pilots)
        known[1] = self.table.var(0).mean() * (np.arange(self.length) >= self.pilots)
        delayed, unknown = stack_delayed_blocks(known, self.lags, samples.shape[1])
        noise = self.noise + self.distortion * self.powers.sum() + self.powers @ unknown.real
        weighted = (delayed.conj() / noise).astype(np.complex64)
        covariance = np.linalg.inv(self.precision + weighted @ delayed.T)
        return self.prior_information + samples.mT @ weighted.T, covariance

    def _estimate_from_decisions(
        self, samples: NDArray, expected: Blocks, energy: Floats, paths: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Refined paths and their covariance, from each symbol's moments [batch, L]."""
        delayed = stack_delayed_blocks(expected, self.lags, samples.shape[1])
        noise = self._compute_noise(paths)[..., None]
        variance = (energy - np.abs(expected) ** 2).sum(1)[:, None, None] * np.eye(len(self.lags))
        gram = (delayed.conj() @ delayed.mT + variance) / noise
        covariance = np.linalg.inv(self.precision + gram[:, None])
        information = self.prior_information + (delayed.conj() @ samples).mT / noise
        return _apply_matrices(covariance, information), covariance

    def _compute_noise(self, paths: NDArray) -> NDArray:
        """[batch, 1], on each branch."""
        return self.noise + self.distortion * np.mean(np.abs(paths) ** 2, 1).sum(1, keepdims=True)

    def _choose_fft_size(self, samples: NDArray) -> int:
        return fft.next_fast_len(max(samples.shape[1], self.length) + int(np.abs(self.lags).max()))

    def _combine_paths(
        self, spectra: NDArray, paths: NDArray, covariance: NDArray
    ) -> tuple[Blocks, Floats]:
        """An unbiased MMSE equaliser. With one path, that is maximum-ratio combining."""
        uncertainty = np.einsum("...kk->...", covariance).real.mean(-1)[..., None]
        noise = self._compute_noise(paths) + self.energy * uncertainty
        scale = (self.energy / noise).astype(np.float32)
        delays = np.exp(-2j * np.pi * np.outer(self.lags, fft.fftfreq(spectra.shape[2])))
        response = np.tensordot(paths.astype(np.complex64), delays.astype(np.complex64), 1)
        snr = scale * (response.real**2 + response.imag**2).sum(1)
        signal_gain, error_power = (
            np.mean(numerator / (1 + snr), 1, keepdims=True) for numerator in (snr + EPSILON, 1)
        )
        symbols = fft.ifft((response.conj() * spectra).sum(1) * (scale / signal_gain / (1 + snr)))
        noise = np.broadcast_to(self.energy * error_power / signal_gain, (len(paths), self.length))
        return symbols[:, : self.length], noise

    def _match_power(self, paths: NDArray, samples: NDArray) -> NDArray:
        """Scale `paths` to match the received power of the whole frame."""
        power = np.mean(np.abs(samples) ** 2, (1, 2))
        target = np.maximum(power - self.noise, 0.1 * power) / (self.energy + self.distortion)
        path_power = np.mean(np.abs(paths) ** 2, 1).sum(1) + EPSILON
        return paths * np.sqrt(target / path_power)[:, None, None]

    def _search_rotation(self, symbols: Blocks, noise: Floats, correlation: NDArray) -> Blocks:
        """[batch, 1]: the best phase on a grid, since soft decisions fix only small errors."""
        first = np.s_[:, : SEARCH_MESSAGE_COUNT * self.table.shape[1]]
        step = 2 * np.pi / max(len(self.rotations), 4) / SEARCH_PHASE_COUNT
        rotations = np.exp(1j * step * (np.arange(SEARCH_PHASE_COUNT) - SEARCH_PHASE_COUNT // 2))
        noise = noise[first] + self.energy * step**2 / 4  # the right phase lies between two steps
        scores = [
            self.demapper.compute_log_likelihood(np.complex64(rotation) * symbols[first], noise)
            + 2 * (correlation / rotation / self.rotations).real.max(1)
            for rotation in rotations
        ]
        return rotations[np.argmax(scores, 0), None].astype(np.complex64)


def _correlate_paths(information: NDArray, paths: NDArray) -> NDArray:
    """[batch, 1]. Twice its real part is what the pilots and the prior add to a log-likelihood."""
    return np.sum(information.conj() * paths, (1, 2))[:, None]


def _apply_matrices(matrices: NDArray, vectors: NDArray) -> NDArray:
    return (matrices @ vectors[..., None])[..., 0]


def _find_symmetries(table: Blocks) -> tuple[Blocks, NDArray]:
    """The rotations that map `table` onto itself, and bit flip rates [rotations, bits]."""
    labels = build_bit_table(len(table).bit_length() - 1)
    tree, tolerance = KDTree(to_iq(table).reshape(len(table), -1)), 1e-3 * np.abs(table).max()
    rotations, flip_rates = [], []
    for rotation in np.exp(2j * np.pi * np.arange(MAX_SYMMETRY_ORDER) / MAX_SYMMETRY_ORDER):
        rotated = to_iq(rotation * table).reshape(len(table), -1)
        distances, images = tree.query(rotated, distance_upper_bound=tolerance)
        if np.isfinite(distances).all():
            rotations.append(rotation)
            flip_rates.append((labels != labels[images]).mean(0))
    return np.array(rotations, np.complex64), np.array(flip_rates)
