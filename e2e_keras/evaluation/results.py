"""The results of an evaluation, as plain data. Field names are JSON keys."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.errors import UserError

Bound = list[tuple[float, float]]  # (SNR in dB, the metric's theoretical limit)

BER_HEADING = "BER (95% interval)"


@dataclass(frozen=True)
class Point:
    """Error rates at one SNR, with 95% intervals. With no errors, `high` is an upper bound."""

    snr_db: float | None  # None for a link with one operating point
    ebno_db: float | None
    errors: int
    blocks: int
    bler: float
    low: float
    high: float
    bit_errors: int
    ber: float
    ber_low: float
    ber_high: float
    method: str  # "plain", or "importance": errors are weighted, so bler is not errors/blocks
    unsure: int | None = None  # blocks decided with a confidence below 0.5, if that was counted
    sure_errors: int | None = None  # block errors with a confidence of 0.5 or more

    @property
    def precision(self) -> float:
        """The interval's half-width, as a fraction of the BLER."""
        return (self.high - self.low) / 2 / self.bler if self.bler else float("inf")

    @property
    def score(self) -> tuple[float, float, float]:
        """The value that a verdict compares, and the low and high ends of its interval."""
        return self.bler, self.low, self.high

    @property
    def ber_interval(self) -> tuple[float, float, float]:
        return self.ber, self.ber_low, self.ber_high

    @property
    def rank(self) -> tuple[float, float]:
        """A sort key that puts the best point first."""
        return self.bler, self.high

    def is_better_than(self, other: Point) -> bool:
        """Whether this point is better and the two intervals do not overlap."""
        return self.high < other.low

    def format_cells(self) -> dict[str, str]:
        """A table row, keyed by heading. The first cell holds `score`."""
        return {
            "BLER (95% interval)": str(self),
            "Errors ": f"{self.errors:,}{'*' if self.method == 'importance' else ' '}",
            "Blocks": f"{self.blocks:,}",
            BER_HEADING: format_rate(*self.ber_interval),
        }

    def describe_result(self) -> str:
        ebno = "" if self.ebno_db is None else f" (Eb/N0 {self.ebno_db:.1f} dB)"
        counts = f"{self.errors:,} errors in {self.blocks:,} blocks"
        method = ", importance sampled" if self.method == "importance" else ""
        return f"BLER {self}{format_snr(self.snr_db)}{ebno}; 95% interval, {counts}{method}."

    def __str__(self) -> str:
        return format_rate(*self.score)


@dataclass(frozen=True, kw_only=True)
class GmiPoint(Point):
    """A block is a frame, which is in error if any uncoded bit is."""

    gmi: float  # bits per use, including pilot overhead, from the LLRs without rescaling
    gmi_low: float
    gmi_high: float
    bit_gmi: list[float]  # of each label bit, most significant first; at most 1
    code_rate: float | None  # the highest usable LDPC rate; None if too few frames were sent
    codewords: int | None = None  # this and the following fields are set if codewords were sent
    codeword_errors: int | None = None
    cer: float | None = None
    cer_low: float | None = None
    cer_high: float | None = None

    @property
    def score(self) -> tuple[float, float, float]:
        return self.gmi, self.gmi_low, self.gmi_high

    @property
    def cer_interval(self) -> tuple[float, float, float]:
        assert self.cer is not None and self.cer_low is not None and self.cer_high is not None
        return self.cer, self.cer_low, self.cer_high

    @property
    def rank(self) -> tuple[float, float]:
        return -self.gmi, -self.gmi_low

    def is_better_than(self, other: Point) -> bool:
        return self.gmi_low > other.score[2]

    def format_cells(self) -> dict[str, str]:
        cells = {
            "GMI (95% interval)": str(self),
            BER_HEADING: format_rate(*self.ber_interval),
            "Frames": f"{self.blocks:,}",
        }
        if self.codewords is not None:
            error_rate = format_rate(*self.cer_interval)
            return cells | {"Codeword error rate": error_rate, "Codewords": f"{self.codewords:,}"}
        return cells | {"Max code rate": "" if self.code_rate is None else f"{self.code_rate:.2f}"}

    def describe_result(self) -> str:
        snr = format_snr(self.snr_db)
        return f"GMI {self} bits per use{snr}; 95% interval, from {self.blocks:,} frames."

    def __str__(self) -> str:
        return f"{self.gmi:z.3f} ({self.gmi_low:z.3f} to {self.gmi_high:z.3f})"


def format_snr(snr_db: float | None) -> str:
    return "" if snr_db is None else f" at {snr_db:g} dB"


def format_rate(value: float, low: float, high: float) -> str:
    return f"{value:#.3g} ({low:#.3g} to {high:#.3g})" if value else f"below {high:#.3g}"


@dataclass(frozen=True)
class Curve:
    code: str
    receiver: str
    points: list[Point]  # by increasing SNR; unmeasured SNRs are absent

    @property
    def name(self) -> str:
        return f"{self.code}, {self.receiver} receiver" if self.receiver else self.code

    def get_point(self, snr_db: float | None) -> Point | None:
        return next((point for point in self.points if point.snr_db == snr_db), None)


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "better", "tied", "worse", "fault", or "alone" when there are no baselines
    sentence: str
    snr_db: float | None
    baseline: str | None = None
    factor: float | None = None  # the baseline's BLER divided by the learned modem's
    gain_db: float | None = None  # negative if the learned modem loses

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class GmiVerdict(Verdict):
    gain_bits: float | None = None  # the learned modem's GMI minus the baseline's
    code_rate: float | None = None  # the learned modem's highest usable LDPC rate


class Comparison(NamedTuple):
    """The learned modem and the baseline that decides the outcome, at the verdict's SNR."""

    outcome: str  # "better", "tied" or "worse"
    learned: Curve
    point: Point
    baselines: list[Curve]
    best_baseline: Curve
    baseline_point: Point


class Margin(NamedTuple):
    description: str  # both values and their difference, as the verdict states them
    gain_db: float | None
    factor: float | None = None


class Emission(NamedTuple):
    """The samples of one burst of the learned modem and one of QAM, keyed by name."""

    samples_per_symbol: int
    transmitted: dict[str, NDArray]
    received: dict[str, NDArray]


class Snapshot(NamedTuple):
    """Frames of the learned modem at the verdict's SNR. The first four fields are [symbols]."""

    messages: NDArray  # the message that each symbol carries
    transmitted: NDArray
    received: NDArray  # the first branch's samples, aligned with the symbols
    equalised: NDArray
    table: NDArray  # [2**bits, uses]: the transmitter's symbols, before any precoder
    centres: NDArray  # [2**bits, uses]: the demapper's reference points


@dataclass(frozen=True)
class Evaluation:
    """Fields with `compare=False` are not stored."""

    FORMAT: ClassVar[int] = 1
    POINT_TYPE: ClassVar[type[Point]] = Point
    VERDICT_TYPE: ClassVar[type[Verdict]] = Verdict
    BOUND_NAME: ClassVar[str] = "Shannon's 1959 bound"
    VALUE_FORMAT: ClassVar[str] = "#.3g"

    channel: str
    points: list[Point]  # of the learned modem
    baselines: list[Curve]
    bound: Bound  # empty if none applies
    verdict: Verdict
    blocks_sent: int  # without those that trained the baselines' receivers
    notes: list[str] = field(default_factory=list)
    own_link: bool = False  # whether the run trained on this link
    emission: Emission | None = field(default=None, compare=False, repr=False)

    @property
    def curves(self) -> list[Curve]:
        return [Curve("learned", "", self.points), *self.baselines]

    @property
    def point(self) -> Point:
        """The learned modem's point at the verdict's SNR."""
        return next(point for point in self.points if point.snr_db == self.verdict.snr_db)

    @property
    def ranking(self) -> list[tuple[Curve, Point]]:
        """Every point at the verdict's SNR, best first."""
        snr_db = self.verdict.snr_db
        measured = [(curve, point) for curve in self.curves if (point := curve.get_point(snr_db))]
        return sorted(measured, key=lambda pair: pair[1].rank)

    @property
    def best_baseline(self) -> tuple[Curve, Point] | None:
        return next((pair for pair in self.ranking if pair[0] in self.baselines), None)

    def describe_details(self) -> list[str]:
        """Sentences on the fields that no table shows."""
        return []

    def to_dict(self) -> dict[str, Any]:
        """The argument for `json.dumps`."""
        keys = {each.name for each in fields(self) if each.compare}
        return {"format": self.FORMAT} | {k: v for k, v in asdict(self).items() if k in keys}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Evaluation:
        """The inverse of `to_dict`. Damaged input raises `KeyError` or `TypeError`."""
        types = {each.FORMAT: each for each in (Evaluation, GmiEvaluation)}
        if (stored_type := types.get(stored["format"])) is None:
            raise UserError(
                f"the evaluation has format {stored['format']!r}; this e2e-keras reads formats "
                f"{' and '.join(map(str, types))}"
            )

        def parse_points(curve: dict[str, Any]) -> list[Point]:
            return [stored_type.POINT_TYPE(**point) for point in curve["points"]]

        stored = {"own_link": False} | stored  # older files lack this key
        values = {each.name: stored[each.name] for each in fields(stored_type) if each.compare}
        values["points"] = parse_points(stored)
        values["baselines"] = [
            Curve(each["code"], each["receiver"], parse_points(each))
            for each in stored["baselines"]
        ]
        values["bound"] = [tuple(pair) for pair in stored["bound"]]
        values["verdict"] = stored_type.VERDICT_TYPE(**stored["verdict"])
        return stored_type(**values)


@dataclass(frozen=True, kw_only=True)
class GmiEvaluation(Evaluation):
    FORMAT = 2
    POINT_TYPE = GmiPoint
    VERDICT_TYPE = GmiVerdict
    BOUND_NAME = "capacity"
    VALUE_FORMAT = ".3f"

    code: dict[str, int] | None = None  # "k" and "n" of the LDPC code, if codewords were sent
    multiplications: dict[str, float] | None = None  # per symbol, for "transmitter" and "receiver"
    snapshot: Snapshot | None = field(default=None, compare=False, repr=False)

    def describe_details(self) -> list[str]:
        details = []
        if self.code:
            details.append(
                "The 5G LDPC code had {k:,} data bits in {n:,} code bits.".format(**self.code)
            )
        if counts := self.multiplications:
            details.append(
                f"For each symbol, the learned transmitter takes {counts['transmitter']:,.0f} real "
                f"multiplications and the receiver {counts['receiver']:,.0f}."
            )
        if self.snapshot:
            power = np.abs(self.snapshot.transmitted) ** 2
            papr_db = 10 * np.log10(power.max() / power.mean())
            details.append(f"The learned symbols' peak-to-average power ratio is {papr_db:.1f} dB.")
        return details
