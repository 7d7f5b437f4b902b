"""The `sweep` command."""

from pathlib import Path

import click

from e2e_keras.cli.options import scheduler_option, workers_option
from e2e_keras.errors import UserError


@click.command()
@click.argument("grid", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@scheduler_option
@workers_option
def sweep(grid: Path, scheduler: str | None, workers: int | None) -> None:
    """Train and measure every combination in a TOML grid.

    Writes sweeps/GRID/results.csv and results.png. Repeating a sweep skips the finished runs,
    unless their link has changed.
    """
    from e2e_keras.sweeps import summary
    from e2e_keras.sweeps.grid import read_grid
    from e2e_keras.sweeps.runner import run_jobs

    directory = Path("sweeps", grid.stem)
    results = run_jobs(read_grid(grid), directory, scheduler, workers)

    keys = summary.find_varying_keys(results)
    if groups := summary.group_results(results):
        summary.print_table(groups, keys)
        paths = summary.write_summary(directory, groups, keys)
        click.echo(f"\nWrote {' and '.join(map(str, paths))}")
    failed = [result for result in results if result.error]
    for result in failed:
        label = summary.format_label(result.job.settings, [*keys, "seed"])
        click.echo(f"Failed ({label}): {result.error}", err=True)
    if failed:
        raise UserError(
            f"{len(failed)} of {len(results)} runs failed; repeat the command to try them again"
        )
