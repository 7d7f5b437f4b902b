"""Detect whether a link has changed since a run was trained, from its output for fixed inputs.

Hashing files is not enough: the change may be in anything that the link reads, or in hardware.
"""

import hashlib
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks, from_iq
from e2e_keras.evaluation.results import Point
from e2e_keras.settings import WAVEFORM_KEYS, Settings
from e2e_keras.sweeps.job import Job

LEVEL_CALL_COUNT = 16  # several, because a link may draw its state once per call
LEVEL_MESSAGE_COUNT = 32  # per call; few, because a link that is not reproducible may be a radio
MIN_LEVEL_BLOCK_COUNT = 2
SEGMENT_USES = 32
DIGEST_MESSAGE_COUNT = 2**16
LEVEL_TOLERANCE = 0.25  # about 1 dB; a smaller relative change counts as hardware drift
LEVEL_STANDARD_ERRORS = 5


@dataclass(frozen=True)
class FingerprintSpec:
    """Determines the test inputs. Jobs with equal specs share one fingerprint of the link."""

    settings: Settings  # only the channel, the block's shape and the power limits
    snrs: tuple[float, ...]

    @classmethod
    def from_job(cls, job: Job) -> FingerprintSpec:
        keys = ("channel", "uses", "pilots", "frame", "power", "peak_db", *WAVEFORM_KEYS)
        training_snrs = np.linspace(*job.settings.snr_range, 5).tolist()
        settings = Settings(**{key: getattr(job.settings, key) for key in keys})
        return cls(settings, tuple(sorted({*training_snrs, *job.snrs})))

    def is_sufficient_for(self, point: Point) -> bool:
        """Whether any change that an equal digest can hide is within `point`'s interval.

        If n messages are unchanged, at most 3/n of all messages changed, with 95% confidence.
        """
        _, low, high = point.score
        return 3 * len(self.snrs) / DIGEST_MESSAGE_COUNT <= (high - low) / 2


@dataclass(frozen=True)
class Fingerprint:
    digest: str | None  # None if the link's output is not reproducible
    levels: list[list[float]]  # [LEVEL_CALL_COUNT, 2]: mean received power, and its linear part


def measure_fingerprint(link: Link, spec: FingerprintSpec) -> Fingerprint:
    """Send fixed blocks with fixed seeds. Each is sent twice, until two outputs differ."""
    snrs = np.resize(spec.snrs, max(LEVEL_CALL_COUNT, len(spec.snrs))).tolist()
    frame, metered = spec.settings.frame, MeteredLink(link)
    level_block_count = max(LEVEL_MESSAGE_COUNT // frame, MIN_LEVEL_BLOCK_COUNT)
    calls = [(level_block_count, spec.snrs[-1])] * LEVEL_CALL_COUNT
    calls += [(max(DIGEST_MESSAGE_COUNT // len(snrs) // frame, 1), snr_db) for snr_db in snrs]
    digest, levels, is_reproducible = hashlib.sha256(bytes([link.takes_snr])), [], True
    for index, (block_count, snr_db) in enumerate(calls):
        if index >= LEVEL_CALL_COUNT and not is_reproducible:
            break
        # Stored digests depend on these seed labels.
        rng, seed = (
            seeds.create_generator(0, "question", index),
            seeds.derive_seed(0, "answer", index),
        )
        transmitted = draw_test_blocks(spec.settings, block_count, rng)
        received = metered.send_blocks(transmitted, snr_db, seed)
        if is_reproducible:
            repeated = metered.send_blocks(transmitted, snr_db, seed)
            is_reproducible = np.array_equal(received, repeated)
        digest.update(received.tobytes())
        if index < LEVEL_CALL_COUNT:
            levels.append(_measure_levels(transmitted, received, metered.spec.output_shape[-1]))
    return Fingerprint(digest.hexdigest() if is_reproducible else None, levels)


def draw_test_blocks(settings: Settings, count: int, rng: np.random.Generator) -> Blocks:
    """complex64 [count, L] within the power limits, with a range of powers and peak ratios."""
    shape = (count, settings.symbol_count)
    symbols = from_iq(rng.standard_normal((*shape, 2))) * rng.random(shape) ** 2
    symbols *= np.minimum(rng.uniform(0, 2, (count, 1)), 1) / _compute_rms(symbols, axis=1)
    if settings.power == "average":
        symbols *= rng.exponential(size=(count, 1))
        symbols /= _compute_rms(symbols, axis=None)
    if settings.peak_amplitude:
        symbols /= np.maximum(np.abs(symbols) / settings.peak_amplitude, 1)
    return np.hstack([np.ones((count, settings.pilots)), symbols]).astype(np.complex64)


def _compute_rms(symbols: np.ndarray, axis: int | None) -> np.ndarray:
    return np.sqrt(np.mean(np.abs(symbols) ** 2, axis, keepdims=True))


def _measure_levels(transmitted: Blocks, received: Blocks, antenna_length: int) -> list[float]:
    """The received power, and its linear part: each sample's largest correlation with an input.

    If there are too few blocks to average over, they are split into segments, which also keeps the
    cost linear in their length. Then only the first antenna's `antenna_length` samples are used.
    """
    block_count, length = transmitted.shape
    if block_count < LEVEL_MESSAGE_COUNT:
        oversampling, uses = max(antenna_length // length, 1), min(length, antenna_length)
        width = min(SEGMENT_USES, uses)
        uses -= uses % width
        transmitted = transmitted[:, :uses].reshape(-1, width)
        received = received[:, : uses * oversampling].reshape(-1, width * oversampling)
    samples = received.astype(np.complex128)
    correlation = np.abs(transmitted.conj().T @ samples / len(samples)).max(0)
    return [float(np.mean(np.abs(samples) ** 2)), float(np.mean(correlation**2))]


def has_level_change(old: Fingerprint, new: Fingerprint) -> bool:
    """Detects a repaired link, on which a pair that learned nothing would score as before."""
    levels = np.array([old.levels, new.levels])
    means, error = levels.mean(1), np.sqrt(levels.var(1, ddof=1).sum(0) / levels.shape[1])
    tolerance = np.maximum(LEVEL_STANDARD_ERRORS * error, LEVEL_TOLERANCE * means.min(0))
    return bool((np.abs(means[0] - means[1]) > tolerance).any())


def has_score_change(old: list[Point], new: list[Point]) -> bool:
    """Whether any old and new interval are disjoint, after a Bonferroni correction to 95%."""
    if [point.snr_db for point in old] != [point.snr_db for point in new]:
        return True
    correction = NormalDist().inv_cdf(0.025 / len(new)) / NormalDist().inv_cdf(0.025)
    scores = (sorted([first.score, second.score]) for first, second in zip(old, new, strict=True))
    return any(
        larger - smaller > correction * (high - smaller + larger - low)
        for (smaller, _, high), (larger, low, _) in scores
    )
