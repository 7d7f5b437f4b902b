"""The paper's claims, each judged by a stated rule on the measured runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from e2e_keras.schemes.block.reference.paper import EPISODES
from e2e_keras.sweeps.job import JobResult
from e2e_keras.sweeps.reproduce.cases import CASES, CHANNELS, Case, ResultsByCase

HOLDS, FAILS, UNKNOWN = "holds", "does not hold", "cannot be told"

NEAR_ZERO_REWARD = -0.02 * math.log(256)  # 2% of the reward for guessing
SEGMENT_COUNT = 10  # into which a run's history is split to find where it converges
MIN_CONVERGED_SEGMENTS = 3
CONVERGENCE_RATIO = 1.1
DDPG_SECONDS = {"rayleigh": 800, "rician": 1000}
ALTERNATING_SECONDS = 1600

RULES = (
    "One curve is lower than another at an SNR when their 95% intervals do not overlap. "
    "A trainer beats another in a case when it is lower at most SNRs and higher at none, and "
    "loses when it is higher at more SNRs than it is lower. "
    f"A reward is near zero above {NEAR_ZERO_REWARD:.2f} nats, 2% of the reward for guessing. "
    "To judge convergence, each 10 dB run is cut into ten parts. It has settled once the BLER of "
    f"every remaining part is within {CONVERGENCE_RATIO - 1:.0%} of the last part's, and at least "
    "three parts remain. "
    "A claim holds if it holds in every case, and does not hold if it fails in one. "
    "Each run has one seed, so the intervals leave out the spread between seeds."
)


class Finding(NamedTuple):
    case: str
    verdict: str
    evidence: str


class Claim(NamedTuple):
    text: str
    findings: list[Finding]

    @property
    def verdict(self) -> str:
        verdicts = {finding.verdict for finding in self.findings}
        return next(verdict for verdict in (FAILS, UNKNOWN, HOLDS) if verdict in verdicts)


def evaluate_claims(results: ResultsByCase) -> list[Claim]:
    cases_10_db, cases_20_db = ([case for case in CASES if case.snr_db == snr] for snr in (10, 20))
    claims = [
        Claim(
            f"DDPG's reward comes near zero within {EPISODES} episodes (Figure 4)",
            [_check_reward(case, results["ddpg-paper", case]) for case in cases_20_db],
        ),
        Claim(
            "DDPG beats alternating training (Figures 5 to 8)",
            [_check_lower_bler(results, "ddpg-paper", case) for case in CASES],
        ),
        Claim(
            "With 16 uses, DDPG trained at 10 dB is better at low SNR and worse at high SNR "
            "than DDPG trained at 20 dB (Figures 5 and 7)",
            [_check_crossover(results, channel) for channel in CHANNELS],
        ),
        Claim(
            "With 8 uses, DDPG trained at 10 dB is better at every SNR (Figures 6 and 8)",
            [_check_dominance(results, channel) for channel in CHANNELS],
        ),
        Claim(
            "DDPG converges within 800 s on Rayleigh and 1,000 s on Rician (Figures 9 and 10)",
            [_check_convergence(case, results["ddpg-paper", case]) for case in cases_10_db],
        ),
        Claim(
            "Alternating training has not converged after 1,600 s (Figures 9 and 10)",
            [_check_non_convergence(case, results["alternating", case]) for case in cases_10_db],
        ),
        Claim(
            "Not in the paper: our default `ddpg` beats alternating training",
            [_check_lower_bler(results, "ddpg", case) for case in CASES],
        ),
    ]
    if all(len(results["ddpg-paper", case].history) >= EPISODES for case in CASES):
        return claims
    return [  # shorter runs are inconclusive
        Claim(text, [finding._replace(verdict=UNKNOWN) for finding in findings])
        for text, findings in claims
    ]


def format_markdown(claims: Sequence[Claim]) -> str:
    lines = ["| Claim | Verdict |", "|---|---|"]
    lines += [f"| {claim.text} | **{claim.verdict}** |" for claim in claims]
    lines += ["", RULES]
    for claim in claims:
        lines += ["", f"### {claim.text}", "", "| Case | Verdict | Evidence |", "|---|---|---|"]
        lines += [f"| {' | '.join(finding)} |" for finding in claim.findings]
    return "\n".join(lines) + "\n"


def _get_verdict(*, holds: bool, fails: bool) -> str:
    return HOLDS if holds else FAILS if fails else UNKNOWN


def _check_reward(case: Case, run: JobResult) -> Finding:
    rewards = [entry["scalars"]["reward"] for entry in run.history[:EPISODES]]
    last_low_episode = max(
        (episode for episode, reward in enumerate(rewards, 1) if reward < NEAR_ZERO_REWARD),
        default=0,
    )
    is_near_zero = last_low_episode < len(rewards)
    evidence = f"{rewards[-1]:.3f} in episode {len(rewards)}"
    if is_near_zero:
        evidence += f"; near zero from episode {last_low_episode + 1}"
    return Finding(str(case), HOLDS if is_near_zero else FAILS, evidence)


class CurveComparison(NamedTuple):
    """The SNRs at which one curve is significantly below or above another."""

    lower: list[float]
    higher: list[float]
    snrs: list[float]

    @classmethod
    def from_runs(cls, run: JobResult, other: JobResult) -> CurveComparison:
        pairs = list(zip(run.points, other.points, strict=True))
        return cls(
            [value.snr_db or 0 for value, baseline in pairs if value.high < baseline.low],
            [value.snr_db or 0 for value, baseline in pairs if value.low > baseline.high],
            [value.snr_db or 0 for value, _ in pairs],
        )


def _check_lower_bler(results: ResultsByCase, trainer: str, case: Case) -> Finding:
    runs = results[trainer, case], results["alternating", case]
    lower, higher, snrs = CurveComparison.from_runs(*runs)
    value, baseline = (run.points[snrs.index(case.snr_db)].bler for run in runs)
    return Finding(
        str(case),
        _get_verdict(
            holds=len(lower) > len(snrs) / 2 and not higher, fails=len(higher) > len(lower)
        ),
        f"{value:#.3g} against {baseline:#.3g} at {case.snr_db:g} dB; "
        f"lower at {len(lower)} of {len(snrs)} SNRs and higher at {len(higher)}",
    )


def _compare_training_snrs(
    results: ResultsByCase, channel: str, uses: int
) -> tuple[CurveComparison, str]:
    comparison = CurveComparison.from_runs(
        *(results["ddpg-paper", Case(channel, uses, snr)] for snr in (10, 20))
    )
    lower, higher = (
        f"at {', '.join(f'{snr:g}' for snr in snrs)} dB" if snrs else "nowhere"
        for snrs in (comparison.lower, comparison.higher)
    )
    return comparison, f"the 10 dB model is lower {lower}, and higher {higher}"


def _check_crossover(results: ResultsByCase, channel: str) -> Finding:
    (lower, higher, snrs), evidence = _compare_training_snrs(results, channel, 16)
    crosses = bool(lower and higher) and max(lower) < min(higher)
    verdict = _get_verdict(holds=crosses, fails=snrs[-1] in lower or snrs[0] in higher)
    return Finding(channel.title(), verdict, evidence)


def _check_dominance(results: ResultsByCase, channel: str) -> Finding:
    (lower, higher, snrs), evidence = _compare_training_snrs(results, channel, 8)
    return Finding(channel.title(), _get_verdict(holds=lower == snrs, fails=bool(higher)), evidence)


def _find_convergence(run: JobResult) -> tuple[float | None, str]:
    """The seconds that the run took to converge, or None, and a description."""
    entries = np.array([(entry["seconds"], entry["bler"]) for entry in run.history])
    segments = np.array_split(entries, min(SEGMENT_COUNT, len(entries)))
    blers = np.array([segment[:, 1].mean() for segment in segments])
    is_converged = (blers <= blers[-1] * CONVERGENCE_RATIO) & (
        blers >= blers[-1] / CONVERGENCE_RATIO
    )
    first_index = max(np.flatnonzero(~is_converged), default=-1) + 1
    description = f"a run of {entries[-1, 0]:.0f} s, ending near {blers[-1]:#.3g}"
    if len(segments) - first_index < MIN_CONVERGED_SEGMENTS:
        return None, f"not settled in {description}"
    seconds = float(segments[first_index][-1, 0])
    return seconds, f"settled after {seconds:.0f} s of {description}"


def _check_deadline(run: JobResult, limit_seconds: float) -> tuple[bool, bool, str]:
    """Whether `run` converged within `limit_seconds`, whether it did not, and the evidence."""
    seconds, evidence = _find_convergence(run)
    is_in_time = seconds is not None and seconds <= limit_seconds
    return is_in_time, not is_in_time and run.history[-1]["seconds"] > limit_seconds, evidence


def _check_convergence(case: Case, run: JobResult) -> Finding:
    is_in_time, is_late, evidence = _check_deadline(run, DDPG_SECONDS[case.channel])
    return Finding(str(case), _get_verdict(holds=is_in_time, fails=is_late), evidence)


def _check_non_convergence(case: Case, run: JobResult) -> Finding:
    is_in_time, is_late, evidence = _check_deadline(run, ALTERNATING_SECONDS)
    return Finding(str(case), _get_verdict(holds=is_late, fails=is_in_time), evidence)
