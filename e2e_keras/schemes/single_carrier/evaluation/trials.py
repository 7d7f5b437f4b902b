"""Short trials that choose a constellation's back-off and predistortion for a link."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from e2e_keras.codes import Code
from e2e_keras.core.units import Blocks
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.schemes.single_carrier.modems.classical import (
    ClassicalFrameTransceiver,
    KnownFrames,
    build_frames,
    limit_table,
)
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

EQUALISERS = ("linear", "Volterra")
MAX_TRIALS_PER_FAMILY, TRIAL_CALL_COUNT = 32, 4
COARSE_STEP_DB, FINE_STEPS_DB, MAX_BACK_OFF_DB = 2, (1, 0.5), 18
MIN_GMI_GAIN, SIGNIFICANT_GMI_GAP = 0.004, 0.03  # bits per message
PREDISTORTION_OFFSETS_DB = (0, -1, 1)  # from the best back-off without predistortion
PREDISTORTION_STEP_COUNT = 3
MIN_DISTORTION = 0.02  # RMS error, relative to the constellation's RMS, that is corrected


class SymbolTable(NamedTuple):
    """Symbols [2**bits, uses] within the power limits, and the points that should be received."""

    code: Code
    target: Blocks

    def send_known_frames(
        self,
        operating_point: OperatingPoint,
        settings: Settings,
        frame_count: int,
        purpose: str,
        call_count: int,
    ) -> KnownFrames:
        rng, shape = operating_point.create_rng(purpose), (frame_count, settings.frame)
        messages = rng.integers(settings.message_count, size=shape, dtype=np.int32)
        transmitted = build_frames(self.code.symbols, messages, settings)
        return KnownFrames(
            messages, operating_point.send_in_calls(transmitted, purpose, call_count)
        )

    def fit_modem(
        self, settings: Settings, profile: ChannelProfile, known: KnownFrames, receiver: str
    ) -> ClassicalFrameTransceiver:
        return ClassicalFrameTransceiver(
            settings, profile, self.code.symbols, known, receiver, self.target
        )


class TunedTable(NamedTuple):
    gmi: float  # bits per message, in its trial
    table: SymbolTable
    back_off_db: float


class TrialLimitError(Exception):
    """`MAX_TRIALS_PER_FAMILY` was reached."""


class ConstellationTuner:
    """Finds one family's best variant, back-off and predistortion, for each equaliser.

    Every trial sends the same messages and, on a seeded link, meets the same noise.
    """

    def __init__(
        self,
        operating_point: OperatingPoint,
        settings: Settings,
        profile: ChannelProfile,
        frame_count: int,
    ) -> None:
        self.operating_point, self.settings, self.profile = operating_point, settings, profile
        self.frame_count, self.trial_count = frame_count, 0
        self.best_by_equaliser: dict[str, TunedTable] = {}
        self._gmi_cache: dict[tuple[Code, float], float] = {}

    def tune_family(self, variants: Sequence[Code]) -> dict[str, TunedTable]:
        """The best table, keyed by equaliser."""
        start_db = max(-(self.settings.peak_db or 0), 0)  # with less, most points would be clipped

        def score_variant(code: Code) -> float:
            """The first variant is the standard one, so another must be significantly better."""
            penalty = SIGNIFICANT_GMI_GAP * (code is not variants[0])
            return self._measure_gmi(code, start_db) - penalty

        with suppress(TrialLimitError):
            code = max(variants, key=score_variant)
            grid = np.arange(start_db, start_db + MAX_BACK_OFF_DB + 1, COARSE_STEP_DB)
            for back_off_db in grid.tolist():
                if self._measure_gmi(code, back_off_db) < self._best.gmi - SIGNIFICANT_GMI_GAP:
                    break
            for step_db in FINE_STEPS_DB:
                for centre_db in {each.back_off_db for each in self.best_by_equaliser.values()}:
                    self._measure_gmi(code, max(centre_db - step_db, 0))
                    self._measure_gmi(code, centre_db + step_db)
            for back_off_db in [self._best.back_off_db + db for db in PREDISTORTION_OFFSETS_DB]:
                if back_off_db >= 0 and not self._tune_predistortion(code, back_off_db):
                    break
        return self.best_by_equaliser

    @property
    def _best(self) -> TunedTable:
        return max(self.best_by_equaliser.values(), key=lambda each: each.gmi)

    def _build_table(self, code: Code, back_off_db: float) -> SymbolTable:
        backed_off = code.apply_gain(back_off_db)
        symbols = limit_table(backed_off.symbols, self.settings)
        return SymbolTable(Code(backed_off.name, symbols), symbols)

    def _measure_gmi(self, code: Code, back_off_db: float) -> float:
        if (code, back_off_db) not in self._gmi_cache:
            modems = self._run_trial(self._build_table(code, back_off_db), back_off_db)
            self._gmi_cache[code, back_off_db] = max(modem.information for modem in modems)
        return self._gmi_cache[code, back_off_db]

    def _tune_predistortion(self, code: Code, back_off_db: float) -> bool:
        """Move each point against its received error. Returns whether there was any distortion."""
        table = self._build_table(code, back_off_db)
        name, target = f"{table.code.name}, predistorted", table.target
        for step in range(PREDISTORTION_STEP_COUNT + 1):
            received = self._run_trial(table, back_off_db)[0].demapper.get_centres()
            expected, received = target - target.mean(0), received - received.mean(0)
            gain = np.vdot(expected, received) / np.vdot(expected, expected)
            error = np.linalg.norm(received - gain * expected)
            if not error > MIN_DISTORTION * np.linalg.norm(received):
                return step > 0
            symbols = (table.code.symbols + expected - received / gain).astype(np.complex64)
            table = SymbolTable(Code(name, limit_table(symbols, self.settings)), target)
        return True

    def _run_trial(self, table: SymbolTable, back_off_db: float) -> list[ClassicalFrameTransceiver]:
        if self.trial_count == MAX_TRIALS_PER_FAMILY:
            raise TrialLimitError
        self.trial_count += 1
        known = table.send_known_frames(
            self.operating_point, self.settings, self.frame_count, "trial", TRIAL_CALL_COUNT
        )
        modems = [table.fit_modem(self.settings, self.profile, known, name) for name in EQUALISERS]
        for name, modem in zip(EQUALISERS, modems, strict=True):
            best = self.best_by_equaliser.get(name)
            if modem.information > (best.gmi if best else -math.inf) + MIN_GMI_GAIN:
                self.best_by_equaliser[name] = TunedTable(modem.information, table, back_off_db)
        return modems
