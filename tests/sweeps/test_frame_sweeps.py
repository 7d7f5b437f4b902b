"""Sweeps of frames, alone and beside short blocks."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from synthetic_points import build_point

from benchmarks.stream_links import ringing
from e2e_keras import experiment
from e2e_keras.channels.open import open_link
from e2e_keras.errors import UserError
from e2e_keras.settings import Settings
from e2e_keras.sweeps import summary, worker
from e2e_keras.sweeps.fingerprint import (
    FingerprintSpec,
    has_level_change,
    has_score_change,
    measure_fingerprint,
)
from e2e_keras.sweeps.grid import read_grid
from e2e_keras.sweeps.job import Job, JobPayload, JobResult
from e2e_keras.sweeps.storage import PointsFile

HISTORY = [{"blocks_sent": 5, "seconds": 1}]
SPEC = FingerprintSpec.from_job(Job(Settings(uses=1, frame=8192), (10.0,), 32, 0.002))


def test_run_names_equal_those_of_released_sweeps(tmp_path):
    (tmp_path / "grid.toml").write_text("frame = [1, 1024]\nuses = 1\npilots = 0\n")
    names = [JobPayload.from_job(job).run_name for job in read_grid(tmp_path / "grid.toml")]
    assert names == ["ddpg-222e66944325", "ddpg-fda8a2d9c0a4"]


def test_default_limits_depend_on_the_metric(tmp_path):
    (tmp_path / "grid.toml").write_text("frame = [1, 1024]\nuses = 1\npilots = 0\n")
    short, framed = read_grid(tmp_path / "grid.toml")
    assert (short.max_blocks, short.precision) == (1_000_000, 0.05)
    assert (framed.max_blocks, framed.precision) == (256, 0.002)


def test_frames_are_measured_and_ranked_by_gmi(frame_run, tmp_path, capsys):
    job = Job(frame_run.settings, (6.0, 8.0), 64, 0.05)
    with open_link(job.settings.channel) as link:
        points = worker.measure_points(experiment.load_modem(frame_run), link, job)
    keys = ("gmi", "gmi_low", "gmi_high")
    worse = [replace(point, **{key: getattr(point, key) - 0.5 for key in keys}) for point in points]
    assert has_score_change(points, worse) and not has_score_change(points, points)
    results = [
        JobResult(replace(job, settings=replace(job.settings, seed=1)), "a", HISTORY, worse),
        JobResult(job, "b", HISTORY, points),
        JobResult(
            replace(job, settings=Settings()), "c", HISTORY, [build_point(8.0, 0.1, 0.05, 0.2)]
        ),
    ]
    groups = summary.group_results(results)
    summary.print_table(groups, ["frame"])
    output = capsys.readouterr().out
    assert "mean GMI" in output and "mean BLER" in output
    with summary.write_summary(tmp_path, groups, ["frame"])[0].open() as file:
        _, framed, plain = csv.DictReader(file)
    assert float(framed["gmi_best"]) == points[1].gmi > 1.4
    assert float(framed["gmi_mean"]) == pytest.approx(points[1].gmi - 0.25)
    assert (plain["bler_mean"], plain["gmi_mean"]) == ("0.1", "")


def test_the_fingerprint_sends_few_frames_and_detects_a_level_change():
    shapes, rng = [], np.random.default_rng(0)

    def measure_radio(gain):
        def transmit_frames(x):
            shapes.append(x.shape)
            return gain * ringing(x, 15, rng)

        return measure_fingerprint(open_link(transmit_frames), SPEC)

    before = measure_radio(1)
    assert {length for _, length in shapes} == {8193} and sum(n for n, _ in shapes) < 64
    assert has_level_change(before, measure_radio(0.2)) and not has_level_change(
        before, measure_radio(1)
    )


def test_an_oversampled_frame_has_the_linear_level_of_a_plain_one():
    plain, oversampled = (
        measure_fingerprint(open_link(link), SPEC)
        for link in (lambda x: x, lambda x: x.repeat(2, 1))
    )
    np.testing.assert_allclose(oversampled.levels, plain.levels, rtol=1e-5)


def test_points_of_frames_without_their_gmi_are_damaged(tmp_path):
    path = tmp_path / "points.json"
    stored = PointsFile([build_point(0.0, 0.1, 0.05, 0.2)])
    stored.write(path)
    assert PointsFile.read(path, Settings()) == stored
    with pytest.raises(UserError, match="is damaged"):
        PointsFile.read(path, Settings(frame=2))
