"""Classical constellations for frames, with equalising and trained receivers."""

import math
from dataclasses import replace
from functools import lru_cache, partial

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import Code, labelled
from e2e_keras.evaluation.evaluator import Baseline, BaselineBuilder, BaselineSet, TrainReceiver
from e2e_keras.evaluation.gmi.metric import MIN_SIZE, count_frames
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.models.power import draw_random_blocks
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.schemes.single_carrier.evaluation.trials import (
    EQUALISERS,
    MAX_TRIALS_PER_FAMILY,
    ConstellationTuner,
    SymbolTable,
    TunedTable,
)
from e2e_keras.schemes.single_carrier.modems.classical import KnownFrames
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.surrogate.sounding import estimate_channel_profile
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transceivers.rescaled import RescaledTransceiver

SURVEY_SIZE, TRIAL_SIZE, FIT_SIZE = (2**15, 16), (2**14, 4), (2**15, 8)  # (uses, minimum frames)
TRIAL_DIVISOR, FIT_DIVISOR = 8, 4  # all trials and all fits use these fractions of `max_blocks`
FIT_CALL_COUNT = 16


class FrameBaselineBuilder(BaselineBuilder):
    """Each family with each equaliser, and the best table also with pilot-only and our receiver.

    Tables are chosen at the verdict's SNR. Their equalisers are fitted again at each SNR.
    """

    trained_receiver_count = 1

    def __init__(self, settings: Settings, snr_count: int, max_blocks: int | None) -> None:
        self.settings, self.families = (
            settings,
            labelled.list_families(settings.bits, settings.uses),
        )
        table_count = len(EQUALISERS) * len(self.families)
        trial_count = MAX_TRIALS_PER_FAMILY * len(self.families)
        fit_count = table_count * (snr_count + 1)  # the verdict's SNR counts twice

        def count_capped_frames(size: tuple[int, int], divisor: int) -> int:
            frame_count = count_frames(size, settings)
            if max_blocks is None:
                return frame_count
            return max(min(frame_count, max_blocks // divisor), count_frames(MIN_SIZE, settings))

        self.trial_frames = count_capped_frames(TRIAL_SIZE, TRIAL_DIVISOR * trial_count)
        self.fit_frames = count_capped_frames(FIT_SIZE, FIT_DIVISOR * fit_count)
        self.max_baseline_count = table_count + 2
        self.max_trial_blocks = count_frames(SURVEY_SIZE, settings)
        self.max_trial_blocks += trial_count * self.trial_frames + fit_count * self.fit_frames

    def build_baselines(
        self, link: MeteredLink, verdict_snr_db: float, train_receiver: TrainReceiver
    ) -> BaselineSet:
        settings = self.settings
        operating_point = OperatingPoint(link, verdict_snr_db, settings.seed)
        tuned: list[tuple[str, TunedTable]] = []
        with limit_blas_threads():
            profile = survey_link(operating_point, settings, count_frames(SURVEY_SIZE, settings))
            for variants in self.families:
                tuner = ConstellationTuner(operating_point, settings, profile, self.trial_frames)
                tuned += tuner.tune_family(variants).items()
            best = max((each for _, each in tuned), key=lambda each: each.gmi).table
            _, trained = train_receiver(best.code)
        tables = {each.table.code: each.table for _, each in tuned}

        @lru_cache(len(tables))
        def send_known_frames(code: Code, snr_db: float) -> KnownFrames:
            frame_count = self.fit_frames * (1 + (snr_db == verdict_snr_db))
            return tables[code].send_known_frames(
                replace(operating_point, snr_db=snr_db),
                settings,
                frame_count,
                "fit",
                FIT_CALL_COUNT,
            )

        def fit_modem(table: SymbolTable, receiver: str, snr_db: float) -> Transceiver:
            known = send_known_frames(table.code, snr_db)
            return table.fit_modem(settings, profile, known, receiver)

        def rescale_trained(snr_db: float) -> Transceiver:
            if snr_db == settings.snr_db:
                return trained
            return RescaledTransceiver(trained, *send_known_frames(best.code, snr_db))

        receivers = [(receiver, each.table) for receiver, each in tuned]
        if profile.fades and settings.pilots:
            receivers.append(("pilot-only", best))
        baselines = [
            Baseline(table.code.name, receiver, partial(fit_modem, table, receiver))
            for receiver, table in receivers
        ]
        baselines.append(Baseline(best.code.name, "trained", rescale_trained))
        return BaselineSet(baselines, describe_profile(profile))


def survey_link(
    operating_point: OperatingPoint, settings: Settings, frame_count: int
) -> ChannelProfile:
    """Send random frames, at the training SNR or above, where the link is known to work."""
    snr_db = max(operating_point.snr_db, settings.middle_snr_db)
    operating_point = replace(operating_point, snr_db=snr_db)
    transmitted = draw_random_blocks(settings, frame_count, operating_point.create_rng("survey"))
    received = operating_point.send_in_calls(transmitted, "survey")
    output_shape = operating_point.metered.spec.output_shape
    return estimate_channel_profile(
        transmitted, received, output_shape, settings.pilots, settings.is_pulse_shaped
    )


def describe_profile(profile: ChannelProfile) -> list[str]:
    antenna_count = math.prod(profile.output_shape[:-1])
    oversampling = profile.branches // antenna_count
    memory = f"{profile.memory} use{'s' * (profile.memory > 1)}"
    conditions = {
        f"paths up to {memory} from the strongest one": profile.memory,
        "a gain that changes from frame to frame": profile.fades,
        f"{antenna_count} antennas": antenna_count > 1,
        f"{oversampling} samples per use": oversampling > 1,
    }
    text = " and ".join(", ".join(filter(conditions.get, conditions)).rsplit(", ", 1))
    return [f"The baselines were built for a link with {text}."] if text else []
