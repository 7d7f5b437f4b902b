"""The options of one evaluation."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass

from e2e_keras.channels.link import Link
from e2e_keras.errors import UserError
from e2e_keras.settings import validate_integer

MAX_BLOCK_COUNT = 10**13


@dataclass(frozen=True)
class EvaluationOptions:
    snrs: str | float | Iterable[float] | None = None  # None: a grid around the training SNR
    blocks: int | None = None  # the exact count to score at each point
    precision: float | None = None  # the relative half-width at which a point stops
    max_blocks: int | None = None  # caps all blocks sent, and replaces the points' default limits
    baselines: bool = True  # the user's baselines are measured in either case
    code_rate: float | None = None  # also send LDPC codewords of this rate
    code_length: int | None = None  # bits
    executor: Executor | None = None

    def __post_init__(self) -> None:
        if self.blocks is not None and self.precision is not None:
            raise UserError("give --blocks or --precision, not both")
        if self.precision is not None and not 0 < self.precision < 1:
            raise UserError(
                f"precision must be above 0 and below 1, such as 0.05; got {self.precision!r}"
            )
        for key in ("blocks", "max_blocks"):
            if (count := getattr(self, key)) is not None:
                object.__setattr__(self, key, validate_integer(key, count, 1, MAX_BLOCK_COUNT))


def check_executor_support(link: Link, executor: Executor | None) -> None:
    """Copies of an unseeded link could share a radio, or repeat each other's noise."""
    if executor and not link.seeded:
        raise UserError("only built-in links and impairment chains can be measured on a cluster")
