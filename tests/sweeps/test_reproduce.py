"""The claims' rules and the command, on synthetic runs with known verdicts."""

import numpy as np
import pytest
from click.testing import CliRunner
from synthetic_points import build_point

from e2e_keras.cli import main
from e2e_keras.sweeps.job import JobResult
from e2e_keras.sweeps.reproduce import cases, claims
from e2e_keras.sweeps.reproduce.claims import FAILS, HOLDS, UNKNOWN


def build_result(job, factor, *, episodes=80, reward=-0.05, seconds=60, is_improving=False):
    """A run whose BLER is `factor(snr_db)` times a Rayleigh-like curve, to ±2%."""
    numbers = np.arange(1, episodes + 1)
    blers = 1 / numbers if is_improving else 0.1 + 0.5**numbers
    history = [
        {
            "step": 500 * number,
            "blocks_sent": 1000 * number,
            "seconds": seconds * number / episodes,
            "bler": bler,
            "scalars": {"reward": reward - 0.5**number},
        }
        for number, bler in zip(numbers.tolist(), blers, strict=True)
    ]
    rates = {snr: factor(snr) * 0.5 / (1 + 10 ** (snr / 10)) for snr in job.snrs}
    points = [build_point(snr, bler, 0.98 * bler, 1.02 * bler) for snr, bler in rates.items()]
    return JobResult(job, "synthetic", history, points)


def build_published_result(job, **options):
    settings = job.settings
    if settings.trainer == "alternating":
        return build_result(
            job, lambda snr: 1.8, **{"seconds": 2000, "is_improving": True} | options
        )
    if settings.snr_db == 20:
        return build_result(job, lambda snr: 1.0, **options)
    return build_result(
        job, lambda snr: 1.2 if settings.uses == 16 and snr > 12 else 0.8, **options
    )


def build_opposite_result(job):
    if job.settings.trainer == "alternating":
        return build_result(job, lambda snr: 0.5)
    factor = 1.2 if job.settings.snr_db == 10 else 1.0
    return build_result(job, lambda snr: factor, reward=-0.5, seconds=9000)


def evaluate_results(build):
    return claims.evaluate_claims(
        cases.map_by_case([build(job) for job in cases.build_jobs(quick=False)])
    )


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (build_published_result, [HOLDS] * 7),
        (build_opposite_result, [FAILS] * 7),
        (lambda job: build_published_result(job, episodes=79), [UNKNOWN] * 7),
        (
            lambda job: build_result(job, lambda snr: 1.0, is_improving=True),
            [HOLDS] + [UNKNOWN] * 6,
        ),
    ],
)
def test_verdicts_follow_the_data(build, expected):
    assert [claim.verdict for claim in evaluate_results(build)] == expected


def test_one_failed_case_fails_a_claim():
    def build(job):
        is_failing_case = job.settings.channel == "rician" and job.settings.uses == 8
        return build_published_result(job, reward=-0.5 if is_failing_case else -0.05)

    reward = evaluate_results(build)[0]
    assert reward.verdict == FAILS
    assert [finding.verdict for finding in reward.findings] == [HOLDS, HOLDS, HOLDS, FAILS]
    assert reward.findings[0].evidence == "-0.050 in episode 80; near zero from episode 5"


@pytest.mark.parametrize("quick", [False, True])
def test_the_published_trainers_get_equal_budgets(quick):
    jobs = cases.build_jobs(quick)
    assert len({job.settings for job in jobs}) == 24
    assert len({job.settings.budget for job in jobs if job.settings.trainer != "ddpg"}) == 1


def run_reproduce(monkeypatch, build):
    monkeypatch.setattr("e2e_keras.sweeps.runner.run_jobs", lambda jobs, *_: [*map(build, jobs)])
    return CliRunner().invoke(main, ["reproduce"])


def test_the_command_writes_figures_and_claims(workdir, monkeypatch):
    result = run_reproduce(monkeypatch, build_opposite_result)
    assert result.exit_code == 0, result.output
    assert "does not hold  DDPG beats alternating" in result.output
    directory = workdir / "sweeps" / "reproduce"
    assert {path.stem for path in directory.glob("figure-*")} == {
        f"figure-{n}" for n in range(4, 11)
    }
    assert "lower at 0 of 11 SNRs and higher at 11" in (directory / "claims.md").read_text()


def test_a_failed_run_is_reported_and_no_claims_are_written(workdir, monkeypatch):
    first = cases.build_jobs(quick=False)[0]
    result = run_reproduce(
        monkeypatch,
        lambda job: (
            JobResult(job, "", error="it died") if job == first else build_published_result(job)
        ),
    )
    assert result.exit_code == 1
    assert "ddpg-paper; Rayleigh, 16 uses, 10 dB): it died" in result.output
    assert not list(workdir.rglob("claims.md"))
