"""Verdicts, the report and the evaluate command for short blocks."""

import csv
import errno
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from e2e_keras.channels.fading import awgn, rayleigh
from e2e_keras.channels.link import Link
from e2e_keras.cli import main
from e2e_keras.codes import list_candidates
from e2e_keras.core import statistics
from e2e_keras.evaluation import Curve, Evaluation, Point
from e2e_keras.evaluation.bler.metric import BlerMetric
from e2e_keras.evaluation.report.page import write_report
from e2e_keras.evaluation.report.tables import format_summary
from e2e_keras.evaluation.verdict import decide_verdict, describe_other_losses
from e2e_keras.models.codebook import compute_codebook
from e2e_keras.schemes.block import SCHEME
from e2e_keras.schemes.block.evaluation.baselines import build_codebook
from e2e_keras.schemes.block.modems.classical import ClassicalTransceiver, build_exact_modem
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings
from tests.evaluation.helpers import run_evaluation


def build_curve(name, errors, blocks=100_000):
    points = []
    for snr_db, count in errors.items():
        rate = statistics.estimate_binomial_rate(count, blocks)
        points.append(Point(snr_db, snr_db, count, blocks, *rate, count, *rate, "plain"))
    return Curve(name, "", points)


@pytest.mark.parametrize(
    ("learned_errors", "baseline_errors", "outcome", "expected_text"),
    [
        (1000, 2000, "better", "2.00x lower"),
        (3000, 1000, "worse", "3.00x higher"),
        (1000, 1080, "tied", "intervals overlap"),
        (1080, 1000, "tied", "intervals overlap"),
        (0, 3, "tied", "below 3.69e-05 against 3.00e-05"),
        (0, 0, "tied", "neither made an error"),
        (0, 100, "better", "at least 22.1x lower"),
        (100, 0, "worse", "at least 22.1x higher"),
    ],
)
def test_verdict_follows_the_intervals(learned_errors, baseline_errors, outcome, expected_text):
    baselines = [
        build_curve("mismatched", {10: 50_000}),
        build_curve("good", {10: baseline_errors}),
    ]
    verdict = decide_verdict(
        BlerMetric(), build_curve("learned", {10: learned_errors}), baselines, [], 10
    )
    assert (verdict.outcome, verdict.baseline, verdict.gain_db) == (outcome, "good", None)
    assert expected_text in verdict.sentence


def test_baseline_with_a_wide_interval_prevents_a_win():
    baselines = [build_curve("fine", {10: 2000}), build_curve("loose", {10: 3}, blocks=100)]
    assert (
        decide_verdict(BlerMetric(), build_curve("learned", {10: 1000}), baselines, [], 10).outcome
        == "tied"
    )


def test_gain_in_db_is_interpolated():
    early, late = build_curve("a", {6: 4000, 10: 1000}), build_curve("b", {6: 8000, 10: 2000})
    for snr_db in (6, 10):
        assert decide_verdict(BlerMetric(), early, [late], [], snr_db).gain_db == pytest.approx(2)
        assert (
            "a loss of 2.0 dB" in decide_verdict(BlerMetric(), late, [early], [], snr_db).sentence
        )
    for no_crossing in ({6: 90_000, 10: 80_000}, {10: 9000, 30: 10}):
        assert (
            decide_verdict(BlerMetric(), early, [build_curve("c", no_crossing)], [], 10).gain_db
            is None
        )


def test_a_loss_away_from_the_verdicts_snr_is_noted():
    learned, baselines = (
        build_curve("a", {0: 9000, 10: 1000}),
        [build_curve("b", {0: 5000, 10: 2000})],
    )
    remark = describe_other_losses(
        learned, baselines, decide_verdict(BlerMetric(), learned, baselines, [], 10)
    )
    assert remark == "A baseline beats the learned pair at 0 dB."


def test_a_receiver_that_beats_shannon_is_a_fault(transceiver):
    class LeakingModem(ClassicalTransceiver):
        def encode(self, messages):
            self.sent = messages
            return super().encode(messages)

        def decide(self, received):
            return self.sent, np.ones(len(received))

    modem = LeakingModem(transceiver.codebook, None)
    result = run_evaluation(modem, rayleigh(), Settings(), 10, blocks=2000, baselines=False)
    assert result.verdict.outcome == "fault"
    assert "Shannon" in result.verdict.sentence


@pytest.mark.parametrize(
    "settings",
    [
        Settings(bits=1, uses=1, pilots=0, snr_db=0),
        Settings(bits=8, uses=1, pilots=0, snr_db=24, power="average"),
        Settings(bits=4, uses=2, pilots=2, snr_db=8, peak_db=-3),
    ],
)
def test_the_best_code_ties_with_itself_and_respects_the_bound(settings):
    code = list_candidates(settings.bits, settings.uses, settings.power, settings.peak_amplitude)[0]
    modem = build_exact_modem(build_codebook(code, settings), awgn(), settings.snr_db)
    result = run_evaluation(modem, awgn(), settings, settings.snr_db, blocks=20_000)
    assert result.verdict.outcome == "tied"
    assert all(each.points[0].high > result.bound[0][1] > 0 for each in result.curves)


class RecordingLink(Link):
    def __init__(self, inner, takes_snr=True):
        self.inner, self.takes_snr, self.sent = inner, takes_snr, []

    def transmit(self, blocks, snr_db, seed):
        self.sent.append(blocks)
        return self.inner.transmit(blocks, snr_db if self.takes_snr else 4.0, seed)

    def create_receiver_trainer(self, settings, budget):
        """Sends `budget` blocks, but computes the exact receiver instead of training one."""

        def train_receiver(code):
            code = code or list_candidates(settings.bits, settings.uses, "block")[0]
            transmitter = build_transmitter(settings, code.symbols)
            codebook = compute_codebook(transmitter, settings.bits)
            self.sent.append(np.resize(codebook, (budget, settings.length)))
            receiver = build_matched_receiver(self.inner.compute_gaussians(codebook, 10), Scaling())
            return code.name, LearnedBlockTransceiver(transmitter, receiver, settings.bits)

        return train_receiver


def test_a_win_by_an_unchanged_classical_code_is_not_credited_to_learning():
    settings, link = Settings(bits=4, uses=4, pilots=0, snr_db=3), RecordingLink(awgn())
    code = list_candidates(4, 4, "block")[0]
    mismatched = RecordingLink(rayleigh()).create_receiver_trainer(settings, 10)
    for rotation, has_remark in [(1, True), (1j**0.5, False)]:
        modem = build_exact_modem(
            np.complex64(rotation) * build_codebook(code, settings), awgn(), 3
        )
        result = run_evaluation(modem, link, settings, 3, blocks=4000, train_receiver=mismatched)
        assert result.verdict.outcome == "better"
        assert any(code.name in note for note in result.notes) == has_remark


@pytest.mark.parametrize("inner", [awgn(), rayleigh()], ids=str)
def test_unknown_link_gets_baselines_within_the_cap(transceiver, inner):
    link, settings, plans = RecordingLink(inner), Settings(), []
    result = run_evaluation(
        transceiver,
        link,
        settings,
        [10],
        train_receiver=link.create_receiver_trainer(settings, 1000),
        receiver_budget=1000,
        max_blocks=20_000,
        on_planned=lambda text: plans.append((text, len(link.sent))),
    )
    sent = np.concatenate(link.sent)
    [(text, calls_before)] = plans
    planned = int(re.search(r"at most ([\d,]+)", text)[1].replace(",", ""))
    assert calls_before == 0
    assert result.blocks_sent + 2000 == len(sent) <= planned <= 20_000
    assert (np.abs(sent) ** 2).mean(1).max() < 1.0001
    assert [each.receiver for each in result.baselines] == ["trained", "trained"]
    assert result.bound == []


def test_a_link_without_an_snr_gets_one_point(transceiver, stored_run):
    link = RecordingLink(rayleigh(), takes_snr=False)
    result = run_evaluation(transceiver, link, Settings(), "0:20:2", blocks=500, baselines=False)
    assert [(point.snr_db, point.ebno_db) for point in result.points] == [(None, None)]
    assert " dB" not in format_summary(result)
    assert (
        "Block error rate"
        not in write_report(stored_run.folder, result, stored_run, SCHEME.evaluator).read_text()
    )


def test_default_curve_omits_snrs_after_zero_errors(transceiver):
    link = RecordingLink(awgn())
    result = run_evaluation(
        transceiver, link, Settings(snr_db=20), max_blocks=5000, baselines=False
    )
    assert [(point.snr_db, point.errors) for point in result.points] == [(14, 0), (20, 0)]


def test_the_command_prints_json_and_writes_a_report(stored_run):
    arguments = ["evaluate", "demo", "--snr-db", "0:20:10", "--blocks", "30000", "--json"]
    outcome = CliRunner().invoke(main, arguments)
    assert outcome.exit_code == 0, outcome.output
    printed = json.loads(outcome.stdout)
    assert [(p["snr_db"], p["blocks"]) for p in printed["points"]] == [
        (snr_db, 30_000) for snr_db in (0, 10, 20)
    ]
    point = printed["points"][1]
    assert point["bler"] == point["errors"] / 30_000 == pytest.approx(0.0978, abs=0.007)
    assert 0 < point["sure_errors"] < point["errors"] <= point["sure_errors"] + point["unsure"]
    assert {each["receiver"] for each in printed["baselines"]} == {"textbook", "ML"}
    assert "will send at most" in outcome.stderr

    assert json.loads((stored_run.folder / "evaluation.json").read_text()) == printed
    result = Evaluation.from_dict(printed)
    with (stored_run.folder / "evaluation.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["errors"]) for row in rows] == [
        p.errors for c in result.curves for p in c.points
    ]
    assert format_summary(result).endswith(result.verdict.sentence)

    injected = replace(result, channel="<script>alert(1)</script>")
    page = write_report(stored_run.folder, injected, stored_run, SCHEME.evaluator).read_text(
        encoding="utf-8"
    )
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "<th>trainer</th>" in page and "<th>networks</th>" not in page
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * 5


def test_link_output_does_not_corrupt_the_json(stored_run, workdir):
    (workdir / "link.py").write_text("print('loaded')\ndef f(x): return print('called') or x")
    options = ["--channel", "link.py:f", "--blocks", "100", "--no-baselines", "--json"]
    outcome = CliRunner().invoke(main, ["evaluate", "demo", *options])
    printed = json.loads(outcome.stdout)
    assert (printed["points"][0]["blocks"], printed["blocks_sent"]) == (100, 100 + 1024)
    assert "loaded" in outcome.stderr and "called" in outcome.stderr


def test_a_result_that_cannot_be_stored_is_still_shown(stored_run, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    outcome = CliRunner().invoke(main, ["evaluate", "demo", "--blocks", "100", "--no-baselines"])
    assert outcome.exit_code == 1
    *_, verdict, error = outcome.stderr.splitlines()
    assert verdict.startswith("The learned pair's BLER at 10 dB")
    assert str(stored_run.folder) in error and "No space" in error


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["absent"], "no run"),
        (["demo", "--snr-db", "0:20:0"], "FIRST:LAST:STEP"),
        (["demo", "--blocks", "0"], "--blocks"),
        (["demo", "--blocks", "9", "--precision", "0.1"], "not both"),
        (["demo", "--precision", "nan"], "precision"),
        (["demo", "--max-blocks", "10"], "cap is 10"),
        (["demo", "--channel", "link.py:longer", "--no-baselines"], "trained on 9"),
    ],
)
def test_command_errors_name_the_cause(stored_run, workdir, arguments, expected_text):
    (workdir / "link.py").write_text("def longer(x):\n    return x.repeat(2, axis=1)\n")
    outcome = CliRunner().invoke(main, ["evaluate", *arguments])
    assert outcome.exit_code != 0
    assert expected_text in outcome.stderr
    assert not (stored_run.folder / "report.html").exists()
