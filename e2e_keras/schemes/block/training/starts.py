"""Choose the starting codebook. Random and classical codes each win on some links."""

from collections.abc import Sequence

import numpy as np

from e2e_keras.codes import Code
from e2e_keras.codes.selection import list_suitable_codes, tune_codes
from e2e_keras.core import seeds
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols, set_symbols
from e2e_keras.schemes.block.surrogate.layout import LINEAR_FEATURES
from e2e_keras.schemes.block.surrogate.traits import estimate_traits
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.scorer import QUICK_BLOCK_COUNT, BlockScorer
from e2e_keras.training.context import Initialisation

INIT_NAME = "the earlier run's codebook"


def rank_starts(
    scorer: BlockScorer, replay_buffer: ReplayBuffer, initialisation: Initialisation
) -> list[Code]:
    """The few codes that do best on the surrogate. The first is loaded, with its ML receiver."""
    settings, shape = scorer.modem.settings, scorer.modem.surrogate.shape
    if initialisation.code:
        return _rank_codes(scorer, [], [initialisation.code])
    first = replay_buffer[: tuning.FIRST_BLOCK_COUNT]
    traits = estimate_traits(
        first.transmitted[:, settings.pilots :], first.received, first.call_indices
    )
    others = []
    if not initialisation.is_fixed:
        others.append(Code("a random codebook", draw_random_symbols(settings, "start")))
    if initialisation.networks:
        codebook = compute_codebook(initialisation.networks.transmitter, settings.bits)
        others.append(Code(INIT_NAME, codebook[:, settings.pilots :]))
    return _rank_codes(scorer, list_suitable_codes(settings, traits, faded=shape.rank > 0), others)


def _rank_codes(
    scorer: BlockScorer, classical: Sequence[Code], others: Sequence[Code]
) -> list[Code]:
    """On a nonlinear link the `classical` codes are tuned in level and phase; `others` are not."""
    modem, noise_scale = scorer.modem, 1.0

    def load_code(code: Code, noise_scale: float) -> np.random.Generator:
        set_symbols(modem.networks.transmitter, code.symbols)
        modem.match_receiver(noise_scale)
        return seeds.create_generator(modem.settings.seed, "trial")  # the same draws for all

    def estimate_loss(code: Code, block_count: int = QUICK_BLOCK_COUNT) -> float:
        scores = scorer.score_simulated(block_count, load_code(code, noise_scale), noise_scale)
        factor = tuning.INIT_LOSS_FACTOR if code.name == INIT_NAME else 1
        return (1 - np.exp(scores.rewards).mean()) * factor

    ranked, shape = [*classical, *others], modem.surrogate.shape
    if len(ranked) > 1:
        rng = load_code(min(ranked, key=estimate_loss), 1.0)
        noise_scale = scorer.find_noise_scale(tuning.RANKING_BLER, rng)
        if classical and (shape.layout.features != LINEAR_FEATURES or shape.flexible):
            ranked = [*tune_codes(classical, estimate_loss), *others]
        ranked = sorted(ranked, key=estimate_loss)[: tuning.FINALIST_COUNT]
        if scorer.is_compiled:
            ranked.sort(key=lambda code: estimate_loss(code, 8 * QUICK_BLOCK_COUNT))
    load_code(ranked[0], 1.0)
    return ranked
