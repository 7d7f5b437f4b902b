"""Classical codes for short blocks, with exact, textbook, trained or equalising receivers."""

from functools import partial

from e2e_keras.channels.fading import Fading
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import Code
from e2e_keras.codes.selection import list_suitable_codes
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks
from e2e_keras.evaluation.bler.metric import MIN_POINT_BLOCKS, BlerMetric
from e2e_keras.evaluation.evaluator import Baseline, BaselineBuilder, BaselineSet, TrainReceiver
from e2e_keras.models.codebook import draw_random_symbols
from e2e_keras.models.power import limit_complex_power
from e2e_keras.schemes.block.evaluation.trials import MAX_TRIAL_COUNT, LinkTrials
from e2e_keras.schemes.block.modems.classical import build_exact_modem, build_textbook_modem
from e2e_keras.settings import Settings

SCREENING_PRECISION = 0.02
MAX_BLOCKS_PER_TRIAL = 512
TRIAL_DIVISOR = 8  # all trials together use this fraction of `max_blocks`


def build_codebook(code: Code, settings: Settings) -> Blocks:
    """[M, L]: `code` after the pilots, under the run's power limits."""
    return limit_complex_power(code.symbols, settings)


def build_exact_baseline(code: Code, fading: Fading, settings: Settings) -> Baseline:
    codebook = build_codebook(code, settings)
    return Baseline(code.name, "ML", partial(build_exact_modem, codebook, fading))


def _create_random_code(settings: Settings) -> Code:
    return Code("random codebook", draw_random_symbols(settings, "baseline"))


class ExactBaselineBuilder(BaselineBuilder):
    """For a built-in link: the best code on AWGN, the best on this link, and a random one."""

    def __init__(self, fading: Fading, settings: Settings, max_blocks: int | None) -> None:
        self.fading, self.settings = fading, settings
        self.codes = list_suitable_codes(settings, fading.traits, faded=bool(fading.tap_variance))
        # The textbook receiver needs a fade that the pilots can measure.
        self.has_textbook = bool(settings.pilots and fading.tap_variance and not fading.per_symbol)
        self.screening_blocks = BlerMetric().get_default_limits(fading, settings).curve
        if max_blocks is not None:
            share = max_blocks // (TRIAL_DIVISOR * len(self.codes))
            self.screening_blocks = max(min(self.screening_blocks, share), 1)
        self.max_baseline_count = 3 * (1 + self.has_textbook)
        self.max_trial_blocks = len(self.codes) * self.screening_blocks

    def build_baselines(
        self, link: MeteredLink, verdict_snr_db: float, train_receiver: TrainReceiver
    ) -> BaselineSet:
        fading, settings = self.fading, self.settings

        def measure_bler(code: Code) -> float:
            """Its seed differs from the verdict's, which avoids selection bias."""
            point = BlerMetric().measure(
                build_exact_baseline(code, fading, settings).get_modem(verdict_snr_db),
                fading,
                verdict_snr_db,
                max_blocks=self.screening_blocks,
                precision=SCREENING_PRECISION,
                importance=None,
                seed=seeds.derive_seed(settings.seed, "screening")[0],
                on_sent=link.count_blocks,
            )
            return point.bler

        codes = [self.codes[0], min(self.codes, key=measure_bler), _create_random_code(settings)]
        baselines = []
        for code in dict.fromkeys(codes):
            if self.has_textbook:
                codebook = build_codebook(code, settings)
                textbook = partial(build_textbook_modem, codebook, settings.pilots, fading)
                baselines.append(Baseline(code.name, "textbook", textbook))
            baselines.append(build_exact_baseline(code, fading, settings))
        return BaselineSet(baselines, _describe_traits(str(fading.traits)), fading.traits)


class TrainedBaselineBuilder(BaselineBuilder):
    """The best classical code and a random one with our receiver, and an equaliser if it can help.

    The receiver's trainer chooses among every code that learning may start from, so that a win
    cannot come from the choice of code alone.
    """

    max_baseline_count, trained_receiver_count = 3, 2
    has_context = True

    def __init__(self, settings: Settings, max_blocks: int | None) -> None:
        self.settings, self.blocks_per_trial = settings, MAX_BLOCKS_PER_TRIAL
        if max_blocks is not None:
            share = max_blocks // (TRIAL_DIVISOR * MAX_TRIAL_COUNT)
            self.blocks_per_trial = max(min(MAX_BLOCKS_PER_TRIAL, share), MIN_POINT_BLOCKS)
        self.max_trial_blocks = MAX_TRIAL_COUNT * self.blocks_per_trial

    def build_baselines(
        self, link: MeteredLink, verdict_snr_db: float, train_receiver: TrainReceiver
    ) -> BaselineSet:
        trials = LinkTrials(link, self.settings, verdict_snr_db, self.blocks_per_trial)
        traits = trials.detect_traits()
        trained = map(train_receiver, (None, _create_random_code(self.settings)))
        baselines = [Baseline.from_modem(name, "trained", modem) for name, modem in trained]
        if traits.has_interblock_interference:
            code, modem = trials.tune_equaliser(
                list_suitable_codes(self.settings, traits, faded=False)
            )
            baselines.append(Baseline.from_modem(code.name, "equalising", modem))
        return BaselineSet(baselines, _describe_traits(str(traits)), traits)


def _describe_traits(traits: str) -> list[str]:
    return [f"The baselines were chosen for a link that {traits}."] if traits else []
