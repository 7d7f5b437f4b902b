"""The `reproduce` command."""

from pathlib import Path

import click

from e2e_keras.cli.options import scheduler_option, workers_option
from e2e_keras.core import files
from e2e_keras.errors import UserError


@click.command()
@click.option(
    "--quick",
    is_flag=True,
    help="Train each run for two episodes only, which is too short to test the claims.",
)
@scheduler_option
@workers_option
def reproduce(quick: bool, scheduler: str | None, workers: int | None) -> None:
    """Reproduce the paper's Figures 4 to 10, and test its claims.

    Writes to sweeps/reproduce/. Repeating the command skips the finished runs.
    """
    from e2e_keras.sweeps import summary
    from e2e_keras.sweeps.reproduce import cases, claims, figures
    from e2e_keras.sweeps.runner import run_jobs

    directory = Path("sweeps", "reproduce-quick" if quick else "reproduce")
    results = run_jobs(cases.build_jobs(quick), directory, scheduler, workers)
    results_by_case = cases.map_by_case(results)
    if failed := {key: result.error for key, result in results_by_case.items() if result.error}:
        for (trainer, case), error in failed.items():
            click.echo(f"Failed ({trainer}; {case}): {error}", err=True)
        raise UserError(
            f"{len(failed)} of {len(results_by_case)} runs failed; "
            "repeat the command to try them again"
        )

    figures.write_figures(directory, results_by_case)
    summary.write_summary(
        directory, summary.group_results(results), summary.find_varying_keys(results)
    )
    evaluated = claims.evaluate_claims(results_by_case)
    with files.write_atomically(directory / "claims.md", overwrite=True) as temporary:
        temporary.write_text(claims.format_markdown(evaluated), encoding="utf-8")
    for claim in evaluated:
        click.echo(f"{claim.verdict:>14}  {claim.text}")
    if quick:
        click.echo(
            "\nQuick runs are too short to judge the claims. Leave out --quick to test them."
        )
    click.echo(f"\nWrote figure-4.png to figure-10.png, claims.md and results.csv in {directory}")
