"""Short trials that tune a classical short-block modem to an unknown link."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from e2e_keras.channels.link import LinkTraits
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import Code
from e2e_keras.codes.catalogue import compute_squared_distances
from e2e_keras.codes.selection import tune_codes
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks, from_iq
from e2e_keras.models.power import draw_random_blocks, limit_complex_power
from e2e_keras.schemes.block.modems.equalised import EqualisedTransceiver
from e2e_keras.schemes.block.networks.receiver import Projection
from e2e_keras.schemes.block.surrogate.projection import fit_projection, is_long_output
from e2e_keras.schemes.block.surrogate.traits import estimate_traits
from e2e_keras.settings import Settings

# The trials that detect the link's traits, that choose an equaliser's code, and that fit its taps.
SURVEY_TRIAL_COUNT, TUNING_TRIAL_COUNT, FITTING_TRIAL_COUNT = 16, 48, 32
MAX_TRIAL_COUNT = SURVEY_TRIAL_COUNT + TUNING_TRIAL_COUNT + FITTING_TRIAL_COUNT
UNION_BOUND_CODEWORDS = 256


class LinkTrials:
    """Each trial sends `block_count` blocks."""

    def __init__(
        self, link: MeteredLink, settings: Settings, snr_db: float, block_count: int
    ) -> None:
        self.link, self.settings, self.snr_db = link, settings, snr_db
        self.block_count, self.call_indices = block_count, itertools.count()
        self.rng = seeds.create_generator(settings.seed, "trials")
        self.projection: Projection | None = None  # of a very long output; set by `detect_traits`

    def detect_traits(self) -> LinkTraits:
        transmitted = draw_random_blocks(
            self.settings, SURVEY_TRIAL_COUNT * self.block_count, self.rng
        )
        # Many calls, since a link may draw a phase once per call.
        calls = np.array_split(transmitted, 4 * SURVEY_TRIAL_COUNT)
        call_indices = np.repeat(np.arange(len(calls)), [len(call) for call in calls])
        received = np.concatenate([self._send_blocks(call) for call in calls])
        if is_long_output(received.shape[1], self.settings.length):
            self.projection = fit_projection(received, self.settings.length)
            received = self.projection.apply(received)
        return estimate_traits(transmitted[:, self.settings.pilots :], received, call_indices)

    def tune_equaliser(self, codes: Sequence[Code]) -> tuple[Code, EqualisedTransceiver]:
        """The best code, back-off and phase for an equalising receiver, and that modem."""
        trial_indices = itertools.count()

        def estimate_cost(code: Code) -> float:
            if next(trial_indices) >= TUNING_TRIAL_COUNT:
                return 1.0
            return _compute_union_bound(self._fit_equaliser(code, 1))

        best = tune_codes(codes, estimate_cost)[0]
        return best, self._fit_equaliser(best, FITTING_TRIAL_COUNT)

    def _fit_equaliser(self, code: Code, trial_count: int) -> EqualisedTransceiver:
        codebook, shape = (
            limit_complex_power(code.symbols, self.settings),
            (trial_count, self.block_count),
        )
        messages = self.rng.integers(len(codebook), size=shape, dtype=np.int32)
        calls = [(batch, self._send_blocks(codebook[batch])) for batch in messages]
        return EqualisedTransceiver(codebook, self.settings.pilots, calls, self.projection)

    def _send_blocks(self, blocks: Blocks) -> Blocks:
        seed = seeds.derive_seed(self.settings.seed, "trials", next(self.call_indices))
        return self.link.send_blocks(blocks, self.snr_db, seed)


def _compute_union_bound(modem: EqualisedTransceiver) -> float:
    """A union bound mapped to 0..1. It can rank codes on too few blocks to count errors."""
    centres = from_iq(modem.centres.reshape(len(modem.centres), -1, 2))
    indices = np.arange(0, len(centres), -(-len(centres) // UNION_BOUND_CODEWORDS))
    pairwise_errors = ndtr(-np.sqrt(compute_squared_distances(centres[indices], centres)) / 2)
    pairwise_errors[np.arange(len(indices)), indices] = 0
    bound = pairwise_errors.sum(1).mean()
    return float(bound / (1 + bound))
