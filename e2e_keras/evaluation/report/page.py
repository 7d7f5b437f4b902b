"""Write an evaluation's files: a self-contained HTML page, CSV and JSON."""

import base64
import io
from pathlib import Path

import jinja2

from e2e_keras.core import files
from e2e_keras.evaluation.evaluator import SchemeEvaluator
from e2e_keras.evaluation.report import tables, waveform_figures
from e2e_keras.evaluation.report.figures import Plot, plot_ranking
from e2e_keras.evaluation.results import Evaluation
from e2e_keras.runs.directory import Run, write_json
from e2e_keras.settings import format_value

DOTS_PER_INCH = 150


def write_report(
    directory: Path, evaluation: Evaluation, run: Run, evaluator: SchemeEvaluator
) -> Path:
    """Write evaluation.json, evaluation.csv and report.html. Returns the page's path."""
    write_json(directory / "evaluation.json", evaluation.to_dict())
    with files.write_atomically(directory / "evaluation.csv", overwrite=True) as temporary_path:
        tables.write_csv(temporary_path, evaluation)
    with files.write_atomically(directory / "report.html", overwrite=True) as temporary_path:
        temporary_path.write_text(_render_page(evaluation, run, evaluator), encoding="utf-8")
    return directory / "report.html"


def format_settings(run: Run) -> dict[str, str]:
    """The settings that apply to the run, in their command-line form."""
    settings = run.settings.to_record()
    if run.settings.trainer != "alternating":
        del settings["networks"]
    return {key: format_value(value) for key, value in settings.items() if value is not None}


def create_plots(evaluation: Evaluation, run: Run, evaluator: SchemeEvaluator) -> list[Plot]:
    plots = evaluator.plot_results(evaluation, run)
    if evaluation.baselines:
        plots.insert(0, plot_ranking(evaluation, evaluator.metric.name))
    if evaluation.emission:
        plots += waveform_figures.plot_emission(evaluation.emission)
    return plots


def _render_page(evaluation: Evaluation, run: Run, evaluator: SchemeEvaluator) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("e2e_keras.evaluation.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    history, points = run.read_history(), [p for curve in evaluation.curves for p in curve.points]
    return environment.get_template("report.html.jinja").render(
        name=run.name,
        unit=run.settings.unit,
        settings=run.settings,
        evaluation=evaluation,
        remarks=evaluation.notes + evaluation.describe_details() + run.read_remarks(),
        training_blocks=history[-1]["blocks_sent"] if history else None,
        plots=create_plots(evaluation, run, evaluator),
        encode_image=_encode_image,
        tables=tables,
        has_weighted_points=any(point.method == "importance" for point in points),
        sections={"Settings": format_settings(run), "Versions": run.read_versions()},
    )


def _encode_image(plot: Plot) -> str:
    """A data URL."""
    image = io.BytesIO()
    plot.figure.savefig(image, format="png", dpi=DOTS_PER_INCH)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
