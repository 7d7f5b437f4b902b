"""`ddpg` on black boxes: beside its baselines and `alternating`, and in an ablation study."""

import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks import held_out_links, links
from benchmarks.commands import ACCEPTANCE_DIRECTORY
from e2e_keras.runtime.cluster import SINGLE_THREAD_ENVIRONMENT
from e2e_keras.settings import Settings

TEST_BLOCK_COUNT = 400_000
LOCAL_CASES = [*links.CASES.items(), *held_out_links.CASES.items()]
# These are measured only where their file is beside the checkout.
REFERENCE_LINKS = ACCEPTANCE_DIRECTORY / "links.py"
SMALL_BUDGET, LARGE_BUDGET = {"budget": 16_384}, {"pilots": 0, "budget": 262_144}
REFERENCE_CASES = [
    ("rayleigh", SMALL_BUDGET),
    ("rayleigh", SMALL_BUDGET | {"snr_db": 20}),
    ("rician", SMALL_BUDGET),
    ("rayleigh", SMALL_BUDGET | {"uses": 16}),
    ("rician", SMALL_BUDGET | {"uses": 16}),
    ("awgn", LARGE_BUDGET | {"snr_db": 4}),
    ("multipath", SMALL_BUDGET),
    ("one_bit", LARGE_BUDGET | {"snr_db": 6}),
    ("crescent", LARGE_BUDGET | {"bits": 4, "uses": 1, "power": "average", "snr_db": 18}),
]


def measure_case(case: tuple[str, dict]) -> dict:
    """Points by name, and the `verdict` for one of `LOCAL_CASES`."""
    from benchmarks.ablation import RealRewardsOnlySchedule, SurrogateOnlySchedule
    from e2e_keras import evaluation
    from e2e_keras.channels.open import open_link
    from e2e_keras.evaluation.comparison import evaluate_modem
    from e2e_keras.evaluation.evaluator import EvaluationJob
    from e2e_keras.evaluation.options import EvaluationOptions
    from e2e_keras.experiment import build_receiver_trainer
    from e2e_keras.schemes import get_scheme
    from e2e_keras.training.context import Initialisation
    from e2e_keras.training.rounds import RoundTrainer

    name, settings = case[0], Settings(**case[1])
    local_links = vars(links) | vars(held_out_links)
    link = open_link(
        (local_links if case in LOCAL_CASES else runpy.run_path(str(REFERENCE_LINKS)))[name]
    )

    def build_modem(trainer):
        return scheme.build_modem(trainer.networks, settings)

    def measure_trainer(trainer):
        limits = {"max_blocks": TEST_BLOCK_COUNT, "precision": None}
        return evaluation.measure(build_modem(trainer), link, settings.snr_db, **limits)

    def finish_training(trainer, state=None):
        if state:
            trainer.set_state(state)
        while not trainer.is_finished:
            trainer.run_round()
        return measure_trainer(trainer)

    def build_trainer(schedule_type):
        return RoundTrainer(schedule_type(settings, link, Initialisation()))

    scheme, results, states = get_scheme(settings), {}, []
    full_trainer = scheme.build_trainer(settings, link)
    schedule, is_surrogate_only = full_trainer.schedule, True
    while not full_trainer.is_finished:
        full_trainer.run_round()
        # Until a real reward is used, the surrogate alone would make identical updates.
        is_surrogate_only &= not any(vars(schedule.policy).values())
        if is_surrogate_only and len(states) < 2 + schedule.ddpg_round_count:
            states.append(full_trainer.get_state())
        if schedule.context.round_index == 2:
            results["start"] = measure_trainer(full_trainer)
    results["full"] = measure_trainer(full_trainer)
    results["model"] = finish_training(build_trainer(SurrogateOnlySchedule), states[-1])
    results["real"] = finish_training(build_trainer(RealRewardsOnlySchedule), states[1])
    if case in LOCAL_CASES:
        options = EvaluationOptions(settings.snr_db, blocks=TEST_BLOCK_COUNT)
        train_receiver = build_receiver_trainer(settings, link)
        job = EvaluationJob(scheme.evaluator, link, settings, options, train_receiver)
        result = evaluate_modem(build_modem(full_trainer), job)
        best = min(result.baselines, key=lambda curve: curve.points[0].bler)
        results |= {"full": result.point, "baseline": best.points[0], "code": best.code}
        alternating = {"trainer": "alternating", "networks": "ours"}
        alternating["budget"] = 10 * scheme.get_default_budget(settings)
        results["alternating"] = finish_training(
            scheme.build_trainer(replace(settings, **alternating), link)
        )
        results["verdict"] = result.verdict.outcome
    print(case, {key: str(value) for key, value in results.items()}, file=sys.stderr, flush=True)
    return results


def _format_row(case: tuple[str, dict], *cells: str) -> str:
    settings = Settings(**case[1])
    shape = f"{settings.bits} in {settings.uses} + {settings.pilots}, {settings.snr_db:g} dB"
    return f"| `{case[0]}` | {shape} | {' | '.join(cells)} |"


def _format_blers(results: dict, *names: str) -> list[str]:
    return [f"{results[name].bler:#.3g}" for name in names]


def format_tables(case_results: list[tuple[tuple[str, dict], dict]]) -> dict[str, str]:
    header = "| Link | Bits in uses + pilots |"
    comparison_lines = [
        f"{header} `ddpg` | Best baseline | `alternating` | Verdict |",
        "|---|---|--:|--:|--:|---|",
    ]
    ablation_lines = [
        f"{header} Start alone | Link model alone | Real rewards alone | Whole trainer |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for case, results in case_results:
        if case in LOCAL_CASES:
            blers = _format_blers(results, "full", "baseline", "alternating")
            comparison_lines.append(_format_row(case, *blers, results["verdict"]))
        names, cells = ("start", "model", "real"), []
        for name, text in zip(names, _format_blers(results, *names), strict=True):
            cells.append(f"{text} (lower)" if results[name].high < results["full"].low else text)
        bold = "**" * (results["full"].high < results["model"].low)
        ablation_lines.append(
            _format_row(case, *cells, bold + _format_blers(results, "full")[0] + bold)
        )
    return {"hard_links": "\n".join(comparison_lines), "ablation": "\n".join(ablation_lines)}


def build_tables(names: list[str] | None = None) -> dict[str, str]:
    cases = REFERENCE_CASES * REFERENCE_LINKS.exists() + LOCAL_CASES
    cases = [case for case in cases if not names or case[0] in names]
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, max_tasks_per_child=1) as pool:
        return format_tables(list(zip(cases, pool.map(measure_case, cases), strict=True)))


if __name__ == "__main__":
    print(*build_tables(sys.argv[1:]).values(), sep="\n\n")
