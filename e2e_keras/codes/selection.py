"""Choose classical codes to try on a link, and tune their back-off and phase to it."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from e2e_keras.channels.link import LinkTraits
from e2e_keras.codes import catalogue
from e2e_keras.codes.catalogue import Code
from e2e_keras.settings import Settings

BACK_OFF_STEPS_DB = (2, 1, 0.5)  # every code gets the first, and the best one the others too
MAX_BACK_OFF_DB = 20
# (phase rotation, phase step per symbol) in degrees. QPSK and QAM repeat every 90. A step, as in
# carrier-suppressed on-off keying, decides how a pulse adds to its neighbour's echo.
PHASES_DEG = ((15, 0), (30, 0), (45, 0), (60, 0), (75, 0), (0, 90), (0, 180), (0, 270))
MAX_COST_RATIO = 0.97  # a change must reduce the cost to this fraction; a smaller gain may be noise


def list_suitable_codes(settings: Settings, traits: LinkTraits, faded: bool) -> list[Code]:
    """Candidate codes within the power limits. `faded` means a random gain for each block."""
    shape, limits = (settings.bits, settings.uses), (settings.power, settings.peak_amplitude)
    codes = [
        *catalogue.list_candidates(*shape, *limits),
        *catalogue.list_constellations(*shape, *limits),
    ]
    if faded or not traits.is_coherent:
        codes += catalogue.list_noncoherent_candidates(*shape, settings.pilots, *limits)
    on_axis = [*catalogue.list_real_candidates(*shape, *limits)] if traits.axis else []
    if traits.axis or not traits.is_coherent:
        on_axis += catalogue.list_intensity_candidates(*shape, *limits)
    codes += [Code(code.name, code.symbols * (traits.axis or 1)) for code in on_axis]
    return list({code.name: code for code in reversed(codes)}.values())[::-1]


def tune_codes(codes: Sequence[Code], cost: Callable[[Code], float]) -> list[Code]:
    """`codes` sorted by cost, each at its best back-off. The first is also at its best phase."""

    @cache
    def compute_cost(code: Code, back_off_db: float, *phase: float) -> float:
        return cost(code.apply_gain(back_off_db, *phase))

    def find_back_off(code: Code) -> float:
        level_db, step = 0.0, BACK_OFF_STEPS_DB[0]
        while level_db < MAX_BACK_OFF_DB:
            # Near a BLER of 1, an improvement shows only in the fraction of correct blocks.
            current_cost = compute_cost(code, level_db)
            next_cost = compute_cost(code, level_db + step)
            if next_cost >= current_cost - (1 - MAX_COST_RATIO) * min(
                current_cost, 1 - current_cost
            ):
                break
            level_db += step
        return level_db

    levels_db = {code: find_back_off(code) for code in codes}
    best, *others = sorted(codes, key=lambda code: compute_cost(code, levels_db[code]))
    level_db = levels_db[best]
    for step in BACK_OFF_STEPS_DB[1:]:
        nearby = min((max(level_db - step, 0), level_db + step), key=partial(compute_cost, best))
        if compute_cost(best, nearby) < MAX_COST_RATIO * compute_cost(best, level_db):
            level_db = nearby
    phase = min(PHASES_DEG, key=lambda candidate: compute_cost(best, level_db, *candidate))
    if compute_cost(best, level_db, *phase) >= MAX_COST_RATIO**3 * compute_cost(best, level_db):
        phase = (0, 0)
    return [
        best.apply_gain(level_db, *phase),
        *(code.apply_gain(levels_db[code]) for code in others),
    ]
