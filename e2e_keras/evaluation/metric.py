"""The `Metric` interface, against which the planner, the Monte Carlo loop and the verdict run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from e2e_keras.channels.fading import Fading
from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.errors import UserError
from e2e_keras.evaluation.options import EvaluationOptions, check_executor_support
from e2e_keras.evaluation.results import (
    Bound,
    Comparison,
    Curve,
    Evaluation,
    Margin,
    Point,
    Verdict,
)
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

BatchObserver = Callable[[Messages, Blocks, Blocks], None]  # messages, transmitted, received


@dataclass(frozen=True)
class MeasurementSpec:
    """How to measure several modems at one SNR. A metric ignores the fields that it cannot use."""

    snr_db: float
    max_blocks: int  # for each modem
    precision: float | None  # the relative half-width at which to stop; None: score `max_blocks`
    seed: int = 0
    importance: bool | None = False  # None: use importance sampling where it is faster
    confidence: bool = False  # count the first modem's low-confidence decisions
    observers: tuple[BatchObserver, ...] = ()  # of the first modem's link calls
    executor: Executor | None = None  # distributes a seeded link's calls, with the same result
    coded_blocks: int = 0  # the maximum for each modem's codewords, beyond `max_blocks`


class BlockLimits(NamedTuple):
    """One modem's maximum block count at the verdict's SNR, and at each other SNR."""

    verdict: int
    curve: int
    coded_verdict: int = 0
    coded_curve: int = 0


class Metric(ABC):
    """The quantity by which modems are compared."""

    name: ClassVar[str]
    key: ClassVar[str]  # of the value in a stored point
    label: ClassVar[str]  # for a plot's axis
    axis_scale: ClassVar[str]
    higher_is_better: ClassVar[bool]
    point_type: ClassVar[type[Point]]
    evaluation_type: ClassVar[type[Evaluation]]
    verdict_precision: ClassVar[float]
    curve_precision: ClassVar[float]
    min_round_growth: ClassVar[float]  # the factor by which a round increases the scored blocks
    is_check_capped: ClassVar[bool]  # whether `measure` charges the noise check to `max_blocks`

    def measure(
        self,
        transceiver: Transceiver,
        link: Link,
        snr_db: float,
        *,
        max_blocks: int = 2**20,
        precision: float | None = 0.05,
        importance: bool | None = False,
        confidence: bool = False,
        seed: int = 0,
        executor: Executor | None = None,
        on_sent: Callable[[int], None] = lambda block_count: None,
    ) -> Point:
        """Send blocks until the 95% interval is within ±`precision` of the value, or `max_blocks`.

        With `precision=None` it scores exactly `max_blocks`; blocks for the repeated-noise check
        and the receiver's `context` are extra. `on_sent` receives every block count. The other
        keywords are those of `MeasurementSpec`.
        """
        self.apply_options(EvaluationOptions(executor=executor))
        check_executor_support(link, executor)
        if importance and not link.statistics:
            raise UserError("importance sampling needs a built-in link")
        cap = max_blocks if precision and self.is_check_capped else None
        check_blocks = self.count_check_blocks(link, transceiver.length, cap)
        if max_blocks < 1:
            raise UserError(f"a measurement needs at least one block; got {max_blocks}")
        if cap and (max_blocks := cap - check_blocks) < 1:
            raise UserError(
                f"the check for repeated noise takes {check_blocks} blocks, which leaves none to "
                f"measure within the limit of {cap}"
            )
        metered, snr_db = MeteredLink(link, on_sent=on_sent), float(snr_db)
        observers = self.check_link(transceiver, metered, snr_db, check_blocks, seed)
        spec = MeasurementSpec(
            snr_db, max_blocks, precision, seed, importance, confidence, observers, executor
        )
        with limit_blas_threads():
            return self.measure_modems([transceiver], metered, spec)[0]

    # Planning.

    @abstractmethod
    def apply_options(self, options: EvaluationOptions) -> Metric:
        """This metric configured by `options`. Raises `UserError` if it does not support one."""

    @abstractmethod
    def get_snr_span_db(self, link: Link) -> float:
        """The range of a default curve on each side of the training SNR."""

    @abstractmethod
    def get_default_limits(self, link: Link, settings: Settings) -> BlockLimits: ...

    @abstractmethod
    def get_min_limits(self, settings: Settings, defaults: BlockLimits) -> BlockLimits:
        """The limits that `max_blocks` must cover."""

    @abstractmethod
    def get_sweep_limits(self, settings: Settings) -> tuple[int, float]:
        """The default `max_blocks` and `precision` of a sweep. Stored run names depend on them."""

    @abstractmethod
    def count_check_blocks(self, link: Link, length: int, max_blocks: int | None) -> int:
        """The blocks of `length` uses that `check_link` sends, if `max_blocks` caps the total."""

    # Measuring.

    @abstractmethod
    def check_link(
        self, modem: Transceiver, link: MeteredLink, snr_db: float, block_count: int, seed: int
    ) -> tuple[BatchObserver, ...]:
        """Raise `LinkError` if the noise repeats. Returns observers that continue the check."""

    @abstractmethod
    def measure_modems(
        self, modems: Sequence[Transceiver], link: MeteredLink, spec: MeasurementSpec
    ) -> list[Point]:
        """Create an accumulator for each modem, and pass them to `run_monte_carlo`."""

    @abstractmethod
    def compute_relative_margin(self, points: Sequence[Point]) -> float:
        """The widest interval's half-width, in the unit of `precision`."""

    def has_enough_samples(self, points: Sequence[Point]) -> bool:
        """Whether the intervals are reliable enough to stop a measurement."""
        return True

    def is_curve_complete(self, curve: Curve) -> bool:
        """Whether a default curve omits the higher SNRs."""
        return False

    def suggest_extra_snrs(
        self, curves: list[Curve], link: Link, settings: Settings, verdict_snr_db: float
    ) -> list[float]:
        """SNRs to add to a default curve that has codewords. `curves[0]` is the learned one."""
        return []

    # The verdict and the report.

    @abstractmethod
    def compute_bound(
        self, fading: Fading, settings: Settings, snrs: list[float], modems: Sequence[Transceiver]
    ) -> Bound:
        """The theoretical limit for all of `modems`; empty if none is known for this link."""

    @abstractmethod
    def describe_violation(self, point: Point, bound: float) -> str | None:
        """How `point` violates `bound`, or None if it does not."""

    @abstractmethod
    def compare_results(self, comparison: Comparison) -> Margin: ...

    def annotate_verdict(self, verdict: Verdict, point: Point, baseline: Point | None) -> Verdict:
        """`verdict` with this metric's additional figures."""
        return verdict

    def annotate_evaluation(self, evaluation: Evaluation) -> Evaluation:
        """`evaluation` with this metric's configuration."""
        return evaluation

    def get_training_baseline(
        self, evaluation: Evaluation, settings: Settings
    ) -> tuple[str, float] | None:
        """The name and value of a baseline to show on the learning curve."""
        return None
