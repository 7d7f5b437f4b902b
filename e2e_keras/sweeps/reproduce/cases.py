"""The paper's eight cases, each with three trainers."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from e2e_keras.schemes.block.reference import paper
from e2e_keras.settings import Settings, parse_snr_grid
from e2e_keras.sweeps.job import Job, JobResult

TRAINERS = ("ddpg-paper", "alternating", "ddpg")  # slowest first, so that workers end together
CHANNELS = ("rayleigh", "rician")
USES = (16, 8)
TRAINING_SNRS = (10.0, 20.0)

QUICK_EPISODES = 2
QUICK_DDPG_BUDGET = 4096


class Case(NamedTuple):
    channel: str
    uses: int
    snr_db: float  # in training

    def __str__(self) -> str:
        return f"{self.channel.title()}, {self.uses} uses, {self.snr_db:g} dB"


CASES = [Case(*values) for values in product(CHANNELS, USES, TRAINING_SNRS)]

ResultsByCase = dict[tuple[str, Case], JobResult]  # by trainer and case


def build_jobs(quick: bool) -> list[Job]:
    """The two published trainers send the same number of blocks; `ddpg` sends its default."""
    published_budget = paper.compute_budget(QUICK_EPISODES if quick else paper.EPISODES)
    budgets = dict.fromkeys(TRAINERS, published_budget) | {
        "ddpg": QUICK_DDPG_BUDGET if quick else None
    }
    snrs = parse_snr_grid("0:20:5" if quick else "0:20:2")
    return [
        Job(
            Settings(**case._asdict(), trainer=trainer, budget=budgets[trainer]),
            snrs,
            max_blocks=20_000 if quick else 1_000_000,
            precision=0.015,
        )
        for trainer, case in product(TRAINERS, CASES)
    ]


def map_by_case(results: Sequence[JobResult]) -> ResultsByCase:
    """`results` are those of `build_jobs`, in order."""
    return dict(zip(product(TRAINERS, CASES), results, strict=True))
