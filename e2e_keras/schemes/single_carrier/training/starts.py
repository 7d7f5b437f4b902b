"""Where a frame's transmitter starts: labelled constellations, ranked on the surrogate."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes import Code, labelled
from e2e_keras.core.units import Blocks, from_iq
from e2e_keras.models.codebook import Codebook, set_symbols
from e2e_keras.models.pair import ModemNetworks, find_layer
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.linear_start import fit_linear_receiver
from e2e_keras.schemes.single_carrier.training.scorer import SegmentScorer
from e2e_keras.settings import Settings

BACK_OFF_STEP_DB, MAX_BACK_OFF_DB = 1.5, 18
MIN_BACK_OFF_GAIN = 0.004  # nats per message
MAX_REWARD_GAP = 0.2  # nats per message behind the best start; DDPG does not close a larger one
CARRIER_AMPLITUDE = 0.15
INIT_NAME = "the earlier run"


def list_constellations(settings: Settings, has_fading: bool) -> list[Code]:
    bits, uses = settings.bits, settings.uses
    pam = labelled.build_gray_pam(bits, uses)
    codes = [labelled.build_gray_qam(bits, uses), pam, Code(f"{pam.name} on Q", 1j * pam.symbols)]
    codes += [
        Code(
            f"unipolar {pam.name}", labelled.normalise_energy(pam.symbols - pam.symbols.real.min())
        )
    ]
    if uses == 1 and bits > 2:
        codes += [
            labelled.build_gray_apsk(bits, rings) for rings in {(bits - 2) // 2, (bits - 1) // 2}
        ]
    if uses == 1 and bits in labelled.DVB_S2_LABELS:
        codes.append(labelled.build_dvb_s2(bits))
    if has_fading:  # a mean that is not zero acts as a pilot under every symbol
        codes += [
            Code(
                f"{code.name} with a carrier",
                labelled.normalise_energy(code.symbols + CARRIER_AMPLITUDE),
            )
            for code in codes
        ]
    return codes


def load_constellation(scorer: SegmentScorer, table: Blocks) -> list[NDArray]:
    """Load `table` [M, uses] with no precoder and a fitted equaliser. Returns those weights."""
    modem = scorer.modem
    modem.networks.set_weights(modem.initial_weights)
    set_symbols(modem.networks.transmitter, table)
    segments = scorer.simulate_segments(tuning.TEST_BATCH_COUNT // 4, "equaliser")
    fit_linear_receiver(modem.networks.receiver, table, segments, modem.settings, modem.profile)
    return modem.networks.get_weights()


def select_finalists(
    scorer: SegmentScorer, earlier: ModemNetworks | None
) -> dict[str, list[NDArray]]:
    """The weights of the few modems that do best with a linear receiver, by name."""

    def estimate_reward(code: Code) -> float:
        load_constellation(scorer, code.symbols)
        return scorer.estimate_reward(tuning.TEST_BATCH_COUNT // 4)

    def tune_back_off(code: Code) -> tuple[float, Code, float]:
        best = estimate_reward(code), code, 0.0
        for back_off in np.arange(BACK_OFF_STEP_DB, MAX_BACK_OFF_DB, BACK_OFF_STEP_DB).tolist():
            if (reward := estimate_reward(code.apply_gain(back_off))) < best[0] + MIN_BACK_OFF_GAIN:
                break
            best = reward, code, back_off
        return best

    modem = scorer.modem
    tuned = map(tune_back_off, list_constellations(modem.settings, modem.profile.fades))
    ranked = sorted(tuned, key=lambda each: -each[0])[: tuning.FINALIST_COUNT]
    best_reward, best_code, best_back_off = ranked[0]
    codes = [
        code.apply_gain(back_off)
        for reward, code, back_off in ranked
        if reward > best_reward - MAX_REWARD_GAP
    ]
    # A precoder lets an amplifier be driven harder than a plain constellation can be.
    codes += [
        best_code.apply_gain(best_back_off * share) for share in (2 / 3, 1 / 3) if best_back_off
    ]
    finalists = {code.name: load_constellation(scorer, code.symbols) for code in codes}
    if weights := get_compatible_weights(earlier, modem.networks):
        finalists[INIT_NAME] = weights
    elif earlier:
        table = find_layer(earlier.transmitter, Codebook)(np.arange(modem.settings.message_count))
        name = f"{INIT_NAME}'s constellation, since its networks do not fit this link"
        finalists[name] = load_constellation(scorer, from_iq(table))
    return finalists


def get_compatible_weights(earlier: ModemNetworks | None, networks: ModemNetworks) -> list[NDArray]:
    """The weights of `earlier`, or none if their shapes differ from those of `networks`."""
    weights = earlier.get_weights() if earlier else []
    shapes = [each.shape for each in networks.get_weights()]
    return weights if [each.shape for each in weights] == shapes else []
