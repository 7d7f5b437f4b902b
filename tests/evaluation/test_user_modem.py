"""The user's codebooks and modems as baselines."""

import csv
import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import savemat

from e2e_keras import iq
from e2e_keras.core.units import to_iq
from e2e_keras.errors import UserError
from e2e_keras.evaluation.bler.figures import plot_bler_curves
from e2e_keras.evaluation.report import figures, tables
from e2e_keras.evaluation.results import Curve, Evaluation, Point, Verdict
from e2e_keras.export import tables as exported
from e2e_keras.export.fixed_point import quantise_codebook
from e2e_keras.settings import Settings
from tests.evaluation.helpers import open_baseline

SETTINGS = Settings(bits=2, uses=3, pilots=1)
CODEWORDS = np.complex64(0.7 * np.exp(1j * np.arange(12).reshape(4, 3)))
BLOCKS = np.hstack([np.ones((4, 1), np.complex64), CODEWORDS])
MODEM = """
import numpy as np

class Differential:
    context = 1

    def encode(self, messages):
        symbols = self.last_sent * np.cumprod(1j**messages)
        self.last_sent = symbols[-1]
        return symbols[:, None].repeat(4, 1)

    def decode(self, received):
        symbols = np.append(self.last_received, received[:, 0])
        self.last_received = symbols[-1]
        return np.rint(np.angle(symbols[1:] / symbols[:-1]) * 2 / np.pi) % 4

    def __init__(self):
        self.last_sent = self.last_received = 1j
"""


def create_modem(encode=lambda m: BLOCKS[m], decode=lambda y: np.zeros(len(y), int)):
    return SimpleNamespace(encode=encode, decode=decode)


@pytest.mark.parametrize("kind", ["cf32", "npy", "mat", "csv"])
@pytest.mark.parametrize("table", [CODEWORDS, BLOCKS], ids=["bare", "pilots"])
def test_iq_file_is_read_as_a_codebook(workdir, kind, table):
    iq.write(f"mine.{kind}", table)
    name, codewords = open_baseline(f"mine.{kind}", SETTINGS)
    assert name == f"mine.{kind}" and codewords.dtype == np.complex64
    np.testing.assert_allclose(codewords, CODEWORDS, atol=1e-6)


def test_integer_file_without_pilots_keeps_its_level(workdir):
    iq.write("mine.ci16", CODEWORDS)
    np.testing.assert_allclose(open_baseline("mine.ci16", SETTINGS).modem, CODEWORDS, atol=1e-3)


def test_pilots_set_the_scale_of_integer_samples(workdir):
    peaky = BLOCKS.copy()
    peaky[0, 1:] = [1.7, 0, 0]
    iq.write("mine.ci16", peaky)
    np.testing.assert_allclose(open_baseline("mine.ci16", SETTINGS).modem, peaky[:, 1:], atol=1e-3)


@pytest.mark.parametrize("kind", ["npz", "mat", "csv"])
@pytest.mark.parametrize("word_bits", [None, 12])
def test_an_export_is_read_back(workdir, transceiver, kind, word_bits):
    fixed = word_bits and quantise_codebook(transceiver.codebook, word_bits, Settings())
    exported.write(transceiver, workdir, kind, 1, fixed)
    codewords = open_baseline(f"codebook.{kind}", Settings()).modem
    np.testing.assert_allclose(codewords, transceiver.codebook[:, 1:], atol=4e-3)
    with pytest.raises(UserError):
        open_baseline(f"golden.{kind}", Settings())
    with pytest.raises(UserError, match="needs 512 codewords"):
        open_baseline(f"codebook.{kind}", Settings(bits=9))


def test_rows_are_sorted_by_message_and_use(workdir):
    rows = [f"{m};{u};{x.real};{x.imag}" for (m, u), x in np.ndenumerate(CODEWORDS)]
    Path("sorted.csv").write_text("\n".join(["Message;Use;I;Q", *rows[::-1]]))
    np.testing.assert_allclose(open_baseline("sorted.csv", SETTINGS).modem, CODEWORDS)
    with pytest.raises(UserError, match=r"got shape \[4, 3\]"):  # also 12 symbols
        open_baseline("sorted.csv", Settings(bits=1, uses=6))


def test_matrix_orientation_is_detected_unless_ambiguous(workdir):
    for matrix in (CODEWORDS, CODEWORDS.T, BLOCKS, BLOCKS.T, to_iq(CODEWORDS)):
        savemat("mine.mat", {"code": {"C": matrix}, "rate": 0.5})
        np.testing.assert_array_equal(open_baseline("mine.mat", SETTINGS).modem, CODEWORDS)
    savemat("two.mat", {"first": CODEWORDS[::-1], "second": CODEWORDS})
    np.testing.assert_array_equal(open_baseline("two.mat:second", SETTINGS).modem, CODEWORDS)
    square = Settings(bits=2, uses=4, pilots=0)
    savemat("square.mat", {"C": BLOCKS})
    with pytest.raises(UserError, match="rows or its columns"):
        open_baseline("square.mat", square)
    savemat("square.mat", {"C": BLOCKS, "messages": np.arange(4)})
    np.testing.assert_array_equal(open_baseline("square.mat", square).modem, BLOCKS)


@pytest.mark.parametrize(
    ("limits", "divisor", "expected_db"),
    [({}, 3, "9.54"), ({"power": "average"}, 5**0.5, "6.99"), ({"peak_db": -20}, 30, "29.5")],
)
def test_a_codebook_is_scaled_down_as_a_whole(limits, divisor, expected_db):
    levels = np.array([[-3], [-1], [1], [3]])
    name, codewords = open_baseline(levels, Settings(bits=2, uses=1, **limits))
    assert name == f"your codebook, scaled down {expected_db} dB"
    np.testing.assert_allclose(codewords, levels / divisor, 1e-6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (CODEWORDS[[0, 1, 2, 1]], "messages 1 and 3 have the same"),
        (CODEWORDS * np.nan, "NaN"),
        (CODEWORDS[:3], "needs 4 codewords of 3"),
        (BLOCKS[:, ::-1] * np.arange(1, 5)[:, None], "do not start with the run's pilots"),
        (object(), "encode and decode"),
        ("absent.npy", "no such file"),
        ("modem.py", "name the modem too"),
        ("pickled.npy", "file of numbers"),
        (create_modem(encode=lambda m: CODEWORDS[m]), r"must return \[32, 4\]"),
        (create_modem(encode=lambda m: 2 * BLOCKS[m]), "over the run's limit of 1"),
        (create_modem(encode=lambda m: np.nan * BLOCKS[m]), "NaN"),
        (
            create_modem(encode=lambda m: sys.exit("no\nlicence")),
            r"no licence \(test_user_modem.py, line",
        ),
        (create_modem(decode=lambda y: [4] * len(y)), "from 0 to 3; got 4"),
        (create_modem(decode=lambda y: y), r"messages \[4\]"),
        (create_modem(decode=lambda y: None), "array of numbers"),
    ],
    ids=range(15),
)
def test_invalid_baseline_raises_a_one_line_error(workdir, spec, message):
    np.save("pickled.npy", np.array([{}, {}]))
    with pytest.raises(UserError, match=message) as raised:
        open_baseline(spec, SETTINGS).modem.decode(BLOCKS)
    assert "\n" not in str(raised.value)


def test_modem_power_is_checked_against_the_run():
    levels = np.array([-3, -1, 1, 3])[:, None] / 5**0.5
    pam, average = (
        create_modem(lambda m: levels[m]),
        Settings(bits=2, uses=1, pilots=0, power="average"),
    )
    open_baseline(pam, average).modem.encode([0] * 100)
    for spec, settings in [
        (pam, replace(average, power="block")),
        (pam, replace(average, peak_db=2)),
        (create_modem(lambda m: 1.01 * levels[m]), average),
    ]:
        with pytest.raises(UserError, match="over the run's limit"):
            open_baseline(spec, settings)


def test_stateful_modem_stays_synchronised(workdir):
    Path("mine.py").write_text(MODEM)
    name, modem = open_baseline("mine.py:Differential", Settings(bits=2, uses=3), (5,))
    assert (name, modem.context) == ("mine.py:Differential", 1)
    for messages in ([1, 3, 0, 2, 1], [2, 2, 1]):
        received = np.pad(modem.encode(messages), [(0, 0), (0, 1)])
        assert modem.decide(received).messages.tolist() == messages


def test_concurrent_calls_are_serialised():
    active_calls = []

    def decode(received):
        active_calls.append(1)
        time.sleep(0.005)
        others = len(active_calls) - 1
        active_calls.pop()
        return [others] * len(received)

    modem = open_baseline(create_modem(decode=decode), SETTINGS).modem
    with ThreadPoolExecutor(4) as threads:
        assert not np.any(list(threads.map(modem.decode, [BLOCKS] * 8)))


def test_names_are_escaped_and_codes_get_distinct_colours(workdir):
    points = [Point(snr, snr, 9, 90, 0.1, 0.05, 0.2, 9, 0.1, 0.05, 0.2, "plain") for snr in (0, 5)]
    names = ["=1+1.csv", "$\\x$.npy", "_mine.py:a", "b*", "c", "d"]
    curves = [Curve(name, "", points) for name in names]
    result = Evaluation("awgn", points, curves, [], Verdict("tied", "", 0), 0)
    tables.write_csv(Path("out.csv"), result)
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[3][0] == "'=1+1.csv"
    assert tables.WEIGHTED_FOOTNOTE not in tables.format_summary(result)
    figures.plot_ranking(result, "BLER").figure.savefig(io.BytesIO(), dpi=20)
    legend = plot_bler_curves(result).axes[0].get_legend()
    assert len({line.get_color() for line in legend.get_lines()}) == 7
    assert legend.get_texts()[2].get_text() == r"\$\x\$.npy"
