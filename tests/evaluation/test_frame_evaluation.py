"""The evaluation of frames: its measurements, limits, verdict, report and command."""

import csv
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.integrate import quad
from scipy.special import exp1, ndtr
from scipy.stats import norm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.links import add_noise, draw_gaussian
from benchmarks.stream_links import ringing
from e2e_keras import experiment
from e2e_keras.backend import keras, tf
from e2e_keras.channels.fading import awgn
from e2e_keras.channels.open import open_link
from e2e_keras.cli import main
from e2e_keras.errors import LinkError, UserError
from e2e_keras.evaluation import Curve, Evaluation, frames
from e2e_keras.evaluation.bounds import compute_capacity
from e2e_keras.evaluation.gmi.metric import GmiMetric
from e2e_keras.evaluation.verdict import decide_verdict
from e2e_keras.runs.directory import Run
from e2e_keras.schemes.single_carrier.evaluation.inspection import count_multiplications
from e2e_keras.settings import Settings
from e2e_keras.training.journal import Journal, LinkCall
from tests.evaluation.helpers import GrayQpsk, create_plan, open_baseline, run_evaluation

FRAME = 64
SETTINGS = Settings("awgn", bits=2, uses=1, pilots=0, snr_db=4, frame=FRAME)


def create_qpsk(snr_db=4, settings=SETTINGS):
    return open_baseline(GrayQpsk(snr_db), settings).modem


def return_weak_modem(code):
    """Replaces a receiver's training. Its LLRs are too small to win."""
    return code.name, create_qpsk(-10)


def compute_qpsk_gmi(snr_db, assumed_db=None):
    """By quadrature: an LLR's mean is twice the SNR, and its variance twice that."""
    snr, scale = 10 ** (snr_db / 10), 10 ** (((assumed_db or snr_db) - snr_db) / 10)
    loss = quad(
        lambda z: norm.pdf(z) * np.logaddexp(0, -scale * (2 * snr + 2 * snr**0.5 * z)), -9, 9
    )
    return 2 * (1 - loss[0] / np.log(2))


@pytest.mark.parametrize("assumed_db", [4, 10])
def test_llrs_are_scored_exactly_as_given(assumed_db):
    point = frames.measure(create_qpsk(assumed_db), awgn(), 4, max_blocks=4000, precision=None)
    assert point.blocks == 4000
    assert point.gmi == pytest.approx(
        compute_qpsk_gmi(4, assumed_db), abs=point.gmi_high - point.gmi_low
    )
    assert point.ber == pytest.approx(ndtr(-(10**0.2)), abs=point.ber_high - point.ber_low)
    assert point.gmi_high - point.gmi_low < 0.05 and sum(point.bit_gmi) == pytest.approx(point.gmi)


def test_a_point_stops_at_its_precision():
    point = frames.measure(create_qpsk(), awgn(), 4, max_blocks=10**5, precision=0.003)
    assert 0.001 < (point.gmi_high - point.gmi_low) / 2 / point.gmi <= 0.003


def test_intervals_allow_for_frames_that_share_a_fade():
    def apply_shadowing(x, snr_db, rng):
        return add_noise(x, rng.choice([0, 8]), rng)  # one SNR for the whole call

    link, expected_gmi = (
        open_link(apply_shadowing),
        (compute_qpsk_gmi(0, 4) + compute_qpsk_gmi(8, 4)) / 2,
    )
    ber = (ndtr(-1) + ndtr(-(10**0.4))) / 2
    points = [
        frames.measure(create_qpsk(), link, 4, max_blocks=64, precision=None, seed=seed)
        for seed in range(24)
    ]
    assert sum(point.gmi_low < expected_gmi < point.gmi_high for point in points) >= 19
    assert sum(point.ber_low < ber < point.ber_high for point in points) >= 19


def test_codeword_interval_covers_with_per_call_outages():
    def apply_shadowing(x, snr_db, rng):
        return add_noise(
            x, rng.choice([-10, 10]), rng
        )  # a call loses all of its codewords, or none

    link, modem = open_link(apply_shadowing), create_qpsk()
    options = {"baselines": False, "blocks": 128, "code_rate": 0.5, "code_length": 2 * FRAME}
    points = [
        run_evaluation(modem, link, replace(SETTINGS, seed=seed), 4, **options).point
        for seed in range(40)
    ]
    assert sum(point.cer_low < 0.5 < point.cer_high for point in points) >= 35


def test_identical_modems_tie_on_a_drifting_link():
    sent = []

    def apply_drift(x, snr_db, rng):
        sent.append(len(x))
        return add_noise(x, 3 + sum(sent) / 300, rng)

    user_baselines = [open_baseline(GrayQpsk(), SETTINGS)]
    options = {"user_baselines": user_baselines, "baselines": False, "blocks": 512}
    result = run_evaluation(create_qpsk(), open_link(apply_drift), SETTINGS, 4, **options)
    assert result.verdict.outcome == "tied" and abs(result.verdict.gain_bits) < 0.03
    assert result.blocks_sent == sum(sent)


def test_repeated_noise_is_refused():
    link = open_link(lambda x: add_noise(x, 4, np.random.default_rng(0)))
    with pytest.raises(LinkError, match="noise repeats"):
        run_evaluation(create_qpsk(), link, SETTINGS)


@pytest.mark.parametrize(
    "limits", [{}, {"max_blocks": 20_000, "code_rate": 0.5, "code_length": 512}]
)
def test_no_more_is_sent_than_was_announced(limits):
    sent = []

    def count_blocks(x, snr_db, rng):
        sent.append(len(x))
        return add_noise(x, snr_db, rng)

    link, snrs = open_link(count_blocks), None if limits else 4
    result = run_evaluation(
        create_qpsk(), link, SETTINGS, snrs, train_receiver=return_weak_modem, **limits
    )
    planned = create_plan(link, SETTINGS, snrs, **limits).total_blocks
    assert sum(sent) == result.blocks_sent <= planned <= limits.get("max_blocks", planned)
    assert result.verdict.outcome == "tied" and "QAM" in result.verdict.baseline


def test_capacity_has_its_closed_forms():
    assert compute_capacity(10) == pytest.approx(np.log2(11))
    assert compute_capacity(10, k=0) == pytest.approx(np.exp(0.1) * exp1(0.1) / np.log(2), abs=1e-3)


def test_a_modem_that_leaks_its_messages_is_a_fault():
    class LeakingQpsk(GrayQpsk):
        def encode(self, messages):
            self.sent = super().encode(messages)
            return self.sent

        def llr(self, received):
            return super().llr(self.sent)

    leaky = open_baseline(LeakingQpsk(), SETTINGS).modem
    result = run_evaluation(leaky, awgn(), SETTINGS, 0, baselines=False, blocks=64)
    assert result.verdict.outcome == "fault" and "capacity of 1.000" in str(result.verdict)


@pytest.mark.parametrize(
    ("gain_bits", "outcome", "gain_db", "expected_text"),
    [
        (0.3, "better", 3, "a gain of 0.300 bit, or 3.0 dB"),
        (-0.1, "worse", -1, "a loss of 0.100 bit, or 1.0 dB"),
        (0.015, "tied", None, "intervals overlap"),
        (0.7, "better", None, "reaches that learned GMI at any SNR measured, up to 14 dB"),
        (-0.7, "worse", None, "exceeds that learned GMI at every SNR measured, down to 6 dB"),
    ],
)
def test_the_verdict_gives_bits_and_decibels(gain_bits, outcome, gain_db, expected_text):
    any_point = frames.measure(create_qpsk(), awgn(), 4, max_blocks=4, precision=None)

    def build_curve(name, gain_bits):
        gmis = {snr: snr / 10 + gain_bits for snr in range(6, 15, 2)}
        changes = [(snr, gmi, gmi - 0.01, gmi + 0.01) for snr, gmi in gmis.items()]
        keys = "snr_db", "gmi", "gmi_low", "gmi_high"
        points = [replace(any_point, **dict(zip(keys, row, strict=True))) for row in changes]
        return Curve(name, "", points)

    verdict = decide_verdict(
        GmiMetric(),
        build_curve("learned", gain_bits),
        [build_curve("weak", -0.5), build_curve("good", 0)],
        [],
        10,
    )
    assert (verdict.outcome, verdict.baseline) == (
        outcome,
        "good",
    ) and expected_text in verdict.sentence
    assert (verdict.gain_bits, verdict.gain_db) == pytest.approx((gain_bits, gain_db))


@pytest.mark.parametrize("spread_db", [0, 1.5], ids=["steady", "slow fades"])
def test_predicted_code_rate_matches_measured_codewords(spread_db):
    def apply_shadowing(x, snr_db, rng):
        """The signal fades, and is then weighted so that the receiver's LLRs stay exact."""
        power = 10 ** (rng.normal(0, spread_db, (len(x), 1)) / 10)
        return power * x + (power * 10 ** (-snr_db / 10)) ** 0.5 * draw_gaussian(rng, *x.shape)

    settings, link = replace(SETTINGS, frame=1024), open_link(apply_shadowing)

    def measure_at_rate(rate):
        options = {"baselines": False, "blocks": 512, "code_rate": rate, "code_length": 2048}
        return run_evaluation(create_qpsk(4, settings), link, settings, 4, **options).point

    rate = measure_at_rate(0.5).code_rate
    at_limit, above_limit = measure_at_rate(rate), measure_at_rate(rate + 0.03 + spread_db / 10)
    assert at_limit.codewords == 512 and at_limit.cer < 0.04 and above_limit.cer > 0.06


def test_multiplications_are_counted_for_each_use():
    def build_model(*widths):
        return keras.Sequential([keras.Input((10, 2)), *map(keras.layers.Dense, widths)])

    modem = SimpleNamespace(transmitter=build_model(3), receiver=build_model(8, 4), length=10)
    assert count_multiplications(modem) == {"transmitter": 2 * 3, "receiver": 2 * 8 + 8 * 4}


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"llr": None, "decode": len}, "needs llr"),
        ({"encode": lambda m: 1.1 * GrayQpsk().encode(m)}, "mean energy per use is 1.21"),
        ({"encode": lambda m: m[:, :3]}, "encode must return"),
        ({"llr": lambda y: y.real}, r"llr must return real numbers \[2, 64, 2\]"),
        ({"llr": lambda y: np.nan * GrayQpsk().llr(y)}, "NaN"),
    ],
)
def test_a_users_modem_is_checked(changes, expected_text):
    modem = SimpleNamespace(**{"encode": GrayQpsk().encode, "llr": GrayQpsk().llr} | changes)
    with pytest.raises(UserError, match=expected_text):
        open_baseline(modem, SETTINGS).modem.llr(np.ones((2, FRAME)))


def test_a_users_table_is_scaled_to_the_limits_and_gets_our_receiver():
    baseline, trained = (
        open_baseline(2 * GrayQpsk().encode(np.arange(4)), replace(SETTINGS, pilots=2)),
        [],
    )

    def train_receiver(code):
        trained.append(code.symbols)
        return code.name, create_qpsk()

    options = {"user_baselines": [baseline], "train_receiver": train_receiver, "baselines": False}
    result = run_evaluation(create_qpsk(), awgn(), SETTINGS, 4, blocks=8, **options)
    assert result.baselines[0].name == "your codebook, scaled down 6.02 dB, trained receiver"
    np.testing.assert_allclose(trained, [GrayQpsk().encode(np.arange(4))], atol=1e-6)


@pytest.fixture
def run(frame_run, workdir):
    shutil.copytree(frame_run.folder, workdir / "runs" / "frames")
    return Run.open("frames")


def test_the_command_gives_json_a_report_and_a_baseline_in_tensorboard(run, monkeypatch):
    # Training a receiver for the best table would take most of this file's time.
    modem = experiment.load_modem(run)
    monkeypatch.setattr(experiment, "build_receiver_trainer", lambda *_: lambda _: ("", modem))
    options = ["--channel", run.settings.channel, "--snr-db", "6,8", "--blocks", "256", "--json"]
    coded = ["--code-rate", "0.5", "--code-length", "1000"]
    outcome = CliRunner().invoke(main, ["evaluate", "frames", *options, *coded])
    assert outcome.exit_code == 0, outcome.stderr
    printed = json.loads(outcome.stdout)
    point = printed["points"][1]
    assert (printed["format"], printed["code"]) == (2, {"k": 500, "n": 1000})
    assert 1.4 < point["gmi_low"] < point["gmi"] < point["gmi_high"] < 2 * 64 / 65
    assert (point["blocks"], point["codewords"], point["codeword_errors"]) == (256, 32, 0)

    stored = experiment.load_evaluation(run)
    assert stored == Evaluation.from_dict(printed)
    assert run.report_path.read_text(encoding="utf-8").count("<img") == 8
    with (run.folder / "evaluation.csv").open() as file:
        assert float(list(csv.DictReader(file))[1]["gmi"]) == point["gmi"]
    events = EventAccumulator(str(run.folder / "tensorboard" / "baseline")).Reload()
    logged = tf.make_ndarray(events.Tensors("gmi/real")[-1].tensor_proto)
    assert logged == pytest.approx(stored.best_baseline[1].gmi)


def test_snapshot_aligns_messages_with_their_points(run):
    modem = experiment.load_modem(run)
    with open_link(run.settings.channel) as link:
        snapshot = run_evaluation(modem, link, run.settings, 8, baselines=False, blocks=32).snapshot
    for points, centres in [
        (snapshot.equalised, snapshot.centres),
        (snapshot.transmitted, snapshot.table),
    ]:
        assert np.mean(np.abs(points[:, None] - centres.T).argmin(1) == snapshot.messages) > 0.85
    assert abs(np.corrcoef(snapshot.transmitted, snapshot.received)[0, 1]) > 0.6


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--code-length", "1000"], "needs --code-rate"),
        (["--code-rate", "0.99"], "code rate must be"),
        (["--code-rate", "0.5", "--blocks", "10"], "fills 64 frames"),
        (["--max-blocks", "100"], "cap is 100"),
    ],
)
def test_command_errors_name_the_cause(run, arguments, expected_text):
    outcome = CliRunner().invoke(main, ["evaluate", "frames", "--channel", "awgn", *arguments])
    assert outcome.exit_code == 1 and expected_text in outcome.stderr.splitlines()[-1]
    assert "will send" not in outcome.stderr


def test_options_of_the_other_metric_are_rejected(run, stored_run):
    with pytest.raises(UserError, match="short blocks only"):
        experiment.evaluate(run, channel="awgn", executor=object())
    with pytest.raises(UserError, match="need a run of frames"):
        experiment.evaluate(stored_run, code_rate=0.5)


def test_train_suggests_frames_on_a_link_with_memory(stored_run, monkeypatch):
    sent = draw_gaussian(np.random.default_rng(0), 2048, 9).astype(np.complex64)
    received = ringing(sent, 25, np.random.default_rng(1)).astype(np.complex64)
    (stored_run.folder / "blocks").mkdir()
    Journal(stored_run.folder / "blocks").write_call(0, LinkCall(sent, 10.0, (0, 0), received))
    monkeypatch.setattr("e2e_keras.cli.train.open_link", lambda *_, **__: open_link(ringing))
    outcome = CliRunner().invoke(main, ["train", "--name", "demo", "--resume", "--no-evaluate"])
    assert outcome.exit_code == 0, outcome.stderr
    assert re.search(r"train --channel \S+ --bits \d+ .*--frame \d+ --snr-db 10\n", outcome.stdout)
