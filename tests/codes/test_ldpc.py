import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import e2e_keras
from e2e_keras.codes.bicm import CodedModulation, code_for
from e2e_keras.codes.labelled import build_gray_qam
from e2e_keras.codes.ldpc import LDPC, MAX_RATE, MIN_RATE
from e2e_keras.core.units import build_bit_table
from e2e_keras.errors import UserError

PACKAGE = Path(e2e_keras.__file__).parent
# Of codewords from Sionna 1.2.2's LDPC5GEncoder, for the data in the test that reads them.
DIGESTS = {
    # All of base graph 1, then of 2, at the largest size in each lifting set.
    (5629, 16887): "996dcda77070",
    (8445, 25335): "6fd48a8e4634",
    (7037, 21111): "fb49da954a90",
    (4925, 14775): "ac0992b0dace",
    (6333, 18999): "f15e38a08cbd",
    (7741, 23223): "d544590d4851",
    (4573, 13719): "c8e013cd61ac",
    (5277, 15831): "f57202213261",
    (2559, 12795): "79d3693acd2d",
    (3840, 15360): "3dadcd57b11e",
    (3199, 15995): "2cc70997b395",
    (2239, 11195): "4464cb1953b6",
    (2879, 14395): "34fd409d9e51",
    (3519, 17595): "309418a5f4d1",
    (2079, 10395): "951bb1aa0e98",
    (2399, 11995): "290ed7f67abe",
    # Each side of the thresholds that choose the graph and the size.
    (12, 13): "41e2933328c4",
    (192, 400): "fa3ad52ccb78",
    (193, 400): "cf9b6de79bb8",
    (292, 320): "7ce28c1a2b68",
    (293, 320): "80485cb4dd09",
    (560, 1200): "6da9bc56fd93",
    (561, 1200): "0bbb68d53721",
    (640, 1280): "e726c2bf7138",
    (641, 1280): "fc54b3494c68",
    (670, 1000): "d0382e839c38",
    (671, 1000): "386b1bb95636",
    (3824, 7000): "c7968b6f801f",
    (3825, 7000): "140882769010",
    (8448, 8893): "d2d375d8c47d",
}


def draw_data(code, count):
    return np.random.default_rng(1).integers(0, 2, (count, code.k), np.uint8)


def map_to_bpsk(bits):
    return 1 - 2 * bits.astype(np.float32)


def simulate_qpsk(code, ebno_db, count):
    data, mean = draw_data(code, count), 4 * code.rate * 10 ** (ebno_db / 10)
    return data, np.random.default_rng(2).normal(
        mean * map_to_bpsk(code.encode(data)), (2 * mean) ** 0.5
    )


def count_errors(decoded, data):
    return (decoded != data).any(1).sum()


def compute_error_bound(rate, count):
    """A decoder with this error rate makes fewer errors than this with probability 0.001."""
    return stats.binom.ppf(1e-3, count, rate)


def run_python(script, directory=PACKAGE.parent, **environment):
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=directory,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


@pytest.mark.parametrize(("k", "n"), DIGESTS)
def test_codewords_equal_sionnas(k, n):
    data = np.unpackbits(np.frombuffer(hashlib.shake_128(b"data").digest(k), np.uint8))
    words = LDPC(k, n).encode(data.reshape(8, k))
    assert hashlib.sha256(words.tobytes()).hexdigest()[:12] == DIGESTS[k, n]


@pytest.mark.parametrize(
    ("graph", "k", "size", "lifting_set", "data_columns", "rows"),
    [(1, 4000, 192, 1, 22, 46), (2, 100, 18, 4, 10, 42), (2, 13, 3, 1, 10, 42)],
)
def test_the_circular_buffer_meets_the_tables_checks_and_then_repeats(
    graph, k, size, lifting_set, data_columns, rows
):
    buffer_length = k + (rows - 2) * size
    code = LDPC(k, buffer_length + 50)
    data = draw_data(code, 3)
    sent = code.encode(data)
    assert np.array_equal(sent[:, buffer_length:], sent[:, :50])
    filler = np.zeros((3, data_columns * size - k), np.uint8)
    systematic, parity = np.split(sent[:, :buffer_length], [k - 2 * size], 1)
    word = np.hstack([data[:, : 2 * size], systematic, filler, parity]).reshape(3, -1, size)
    syndrome = np.zeros((rows, 3, size), np.uint8)
    table = np.loadtxt(PACKAGE / "codes" / "ldpc" / f"base_graph_{graph}.txt", int)
    for row, column, *shifts in table:
        syndrome[row] ^= np.roll(word[:, column], -shifts[lifting_set], 1)
    assert np.array_equal(systematic, data[:, 2 * size :]) and not syndrome.any()


@pytest.mark.parametrize(
    ("k", "n", "ebno_db", "sionna", "count"),
    [
        # From Sionna's tutorial on 5G codes.
        (1000, 2000, 1.25, 0.148, 1000),
        (1000, 2000, 1.5, 0.0245, 2000),
        (1000, 2000, 1.75, 0.00218, 8000),
        # Measured with Sionna 1.2.2, also at 20 flooding iterations.
        (1900, 2000, 5.2, 0.110, 1000),
        (8448, 9600, 3.4, 0.67, 100),
        (4000, 12000, 0.4, 0.31, 100),
        (400, 2000, 0.5, 0.089, 1000),
        (64, 128, 3.0, 0.023, 8000),
        (12, 60, 3.0, 0.079, 4000),
    ],
)
def test_the_decoder_beats_flooding_belief_propagation(k, n, ebno_db, sionna, count):
    code = LDPC(k, n)
    data, llr = simulate_qpsk(code, ebno_db, count)
    assert count_errors(code.decode(llr), data) < compute_error_bound(sionna, count)


def test_repeated_bits_add_up():
    """Six passes of the buffer at the same Eb/N0 are as good as one: Sionna's rate is 0.089."""
    code = LDPC(400, 12000)
    data, llr = simulate_qpsk(code, 0.5, 500)
    assert count_errors(code.decode(llr), data) < compute_error_bound(0.089, 500)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 80, 1e300, np.inf])
@pytest.mark.parametrize(("k", "n"), [(12, 400), (40, 45), (300, 316), (3900, 15000)])
def test_clean_llrs_of_any_size_decode(k, n, size):
    code = LDPC(k, n)
    data = draw_data(code, 5)
    assert np.array_equal(code.decode(np.float64(size) * map_to_bpsk(code.encode(data))), data)


@pytest.mark.parametrize(
    ("corrupt", "sionna"),
    [
        (lambda llr, sent, uniform: np.where(uniform < 0.42, 0, sent * np.inf), 0.30),
        (lambda llr, sent, uniform: np.where(uniform < 0.05, -sent, sent) * np.inf, 0.185),
        (lambda llr, sent, uniform: np.where(uniform < 0.002, -80 * sent, llr + sent), 0.021),
    ],
    ids=["erased", "hard", "confidently wrong"],
)
def test_extreme_llrs_decode(corrupt, sionna):
    code = LDPC(500, 1000)
    data, llr = simulate_qpsk(code, 2.0, 2000)
    llr = corrupt(llr, map_to_bpsk(code.encode(data)), np.random.default_rng(3).random(llr.shape))
    assert count_errors(code.decode(llr), data) < compute_error_bound(sionna, 2000)


@pytest.mark.parametrize("scale", [1e-300, 1e-40, 1e-6, 0.3, 16, 1e6, 1e37, 1e300])
def test_the_scale_of_llrs_does_not_matter(scale):
    code = LDPC(1000, 2000)
    data, llr = simulate_qpsk(code, 1.5, 1000)
    llr[:, ::100], llr[:, 1::100] = 0, np.inf * map_to_bpsk(code.encode(data))[:, 1::100]
    assert count_errors(code.decode(llr * scale), data) < compute_error_bound(0.0245, 1000)


def test_int8_llrs_decode_exactly_as_the_values_that_they_represent():
    code = LDPC(1000, 2000)
    data, llr = simulate_qpsk(code, 1.25, 1000)
    fixed_point = np.rint(16 * llr).clip(-128, 127).astype(np.int8)
    decoded = code.decode(fixed_point)
    assert 0 < count_errors(decoded, data) < compute_error_bound(0.148, 1000) / 3
    scales = 2.0 ** np.arange(-500, 500)[:, None]
    for equivalent in fixed_point / 16, fixed_point * scales:
        assert np.array_equal(code.decode(equivalent), decoded)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("draw_means", "unscaled_rate"),
    [
        (lambda rng: 4 * rng.exponential(size=(1000, 1000)), 0.18),
        (lambda rng: 3 * rng.lognormal(0, 3, (1000, 1000)), 0.23),
        (lambda rng: 10 * rng.exponential(size=(1000, 4)).repeat(250, 1), 0.12),
        (lambda rng: np.where(rng.random((1000, 1000)) < 0.3, 0, 6), 0.03),
        (lambda rng: np.repeat([0.6, 30], [400, 600]), 0.015),
        (lambda rng: np.repeat([0.6, 1e30], [400, 600]), 0.015),
    ],
    ids=["Rayleigh", "log-normal", "block fading", "erasures", "strong parity", "saturated parity"],
)
def test_unequal_reliabilities_decode_as_true_llrs_do(draw_means, unscaled_rate, scale):
    """`unscaled_rate` was measured with 50 layered iterations on the true LLRs at face value."""
    code, rng = LDPC(500, 1000), np.random.default_rng(5)
    data, means = draw_data(code, 1000), draw_means(rng)
    llr = rng.normal(means * map_to_bpsk(code.encode(data)), np.sqrt(2 * means))
    assert count_errors(code.decode(scale * llr), data) < stats.binom.isf(1e-4, 1000, unscaled_rate)


@pytest.mark.parametrize("symbol_bits", [1, 2, 4, 6, 8, 10])
@pytest.mark.parametrize("k", [24, 552, 3824])
def test_the_lowest_rate_may_be_rounded_to_whole_symbols(k, symbol_bits):
    code = LDPC(k, -(-k * 1024 // (30 * symbol_bits)) * symbol_bits)
    data = draw_data(code, 2)
    assert np.array_equal(code.decode(map_to_bpsk(code.encode(data))), data)


def test_a_codeword_decodes_identically_in_any_batch_and_thread():
    code = LDPC(100, 200)
    data, llr = simulate_qpsk(code, 1.0, 300)
    llr[7] = 0
    alone = np.concatenate([code.decode(row[None]) for row in llr])
    assert 30 < count_errors(alone, data) < 270  # so lanes finish at different times
    with ThreadPoolExecutor(4) as threads:
        for decoded in threads.map(code.decode, [llr, np.asfortranarray(llr)] * 4):
            assert np.array_equal(decoded, alone)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_imports_are_lazy_and_child_processes_decode():
    script = """
import multiprocessing, sys
import numpy as np
from e2e_keras.codes.bicm import code_for
code, data = code_for(0.5, 200), np.ones((200, 100))
llr = 1.0 - 2 * code.encode(data)
print([name for name in ("numba", "tensorflow") if name in sys.modules], code.decode(llr).all())
for method in "fork", "spawn":
    with multiprocessing.get_context(method).Pool(1) as pool:
        print(pool.apply(code.decode, [llr]).all())
"""
    assert run_python(script).split() == ["[]", "True", "True", "True"]


def test_a_read_only_package_caches_elsewhere_or_not_at_all(tmp_path):
    copy = tmp_path / "e2e_keras"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = copy / "codes" / "ldpc" / "__pycache__"
    blocked.touch()  # a file in place of the directory stops root too
    script = """
from e2e_keras.codes.ldpc import LDPC, decoder
code = LDPC(20, 40)
decoded = code.decode(1.0 - 2 * code.encode([[1] * 20]))
print(decoded.all(), len(decoder._decode_rows.stats.cache_hits))
"""
    homes = [str(home) for home in (tmp_path, tmp_path, blocked)]
    runs = [
        run_python(script, directory=tmp_path, HOME=home, XDG_CACHE_HOME=home) for home in homes
    ]
    assert runs == ["True 0", "True 1", "True 0"]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: LDPC(11, 22), "12 to 8448"),
        (lambda: LDPC(8449, 17000), "12 to 8448"),
        (lambda: LDPC(96, 100), "0.0293 to 0.95"),
        (lambda: LDPC(29, 1000), "0.0293 to 0.95"),
        (lambda: LDPC(100, 0), "0.0293 to 0.95"),
        (lambda: LDPC(3841, 15364), "at most 3840"),
        (lambda: LDPC(50.5, 100), "whole numbers"),
        (lambda: LDPC(20, 40).encode(np.zeros(20)), r"\[batch, 20\]"),
        (lambda: LDPC(20, 40).encode(np.full((1, 20), -1)), "0 or 1"),
        (lambda: LDPC(20, 40).decode(np.zeros((1, 20))), r"\[batch, 40\]"),
        (lambda: LDPC(20, 40).decode(np.zeros((1, 40), complex)), "real LLRs"),
        (lambda: LDPC(20, 40).decode(np.r_[np.ones(3999), np.nan].reshape(-1, 40)), "NaN"),
        (lambda: LDPC(103, 110).decode(np.ones((1, 110))), "even without noise"),
        (lambda: code_for(np.nan, 1000), "0.0293 to 0.95"),
        (lambda: code_for(0.5, 20000), "length 20000.*12 to 8448"),
        (lambda: code_for(0.94, 110), "even without noise"),
        (lambda: CodedModulation(LDPC(20, 40), []), "1 to 12 label bits"),
        (lambda: CodedModulation(LDPC(20, 40), [1, 2, 3]).decode(np.ones((13, 3)), 1), "14 or"),
    ],
)
def test_bad_input_is_refused(call, pattern):
    with pytest.raises(UserError, match=pattern):
        call()


def test_rounding_keeps_the_extreme_rates_allowed():
    assert [code_for(rate, 1001).k for rate in (MIN_RATE, 1 / 3, MAX_RATE)] == [30, 334, 950]


@pytest.mark.parametrize("count", [0, 1, 25])
@pytest.mark.parametrize("bits", [1, 4, 6, 7, 12])
def test_messages_carry_codewords_with_no_waste(bits, count):
    code = LDPC(50, 106)
    mapping = CodedModulation(code, np.random.default_rng(bits).random(bits))
    data = draw_data(code, count)
    messages = mapping.messages(data)
    assert messages.dtype == np.int32 and messages.shape == (mapping.message_count(count),)
    assert 0 <= len(messages) * bits - count * code.n < bits
    llr = np.vstack([map_to_bpsk(build_bit_table(bits)[messages]), np.ones((3, bits))])
    assert np.array_equal(mapping.decode(llr, count), data)


def test_systematic_bits_map_to_the_most_reliable_label_bits():
    code = LDPC(60, 161)  # it sends 40 of its data bits, and a quarter of n holds them
    data = draw_data(code, 8)
    labels = build_bit_table(4)[CodedModulation(code, [0.1, 0.5, 0.9, 0.3]).messages(data)]
    llr = map_to_bpsk(labels) * [0, 0, 1, 0]
    assert np.array_equal(CodedModulation(code, [1, 3, 4, 2]).decode(llr, 8)[:, 20:], data[:, 20:])


def test_padding_and_repetition_leave_messages_equally_likely():
    padded = CodedModulation(LDPC(50, 101), [4, 3, 2, 1])
    last = [padded.messages(row[None])[-1] for row in draw_data(padded.code, 400)]
    assert stats.chisquare(np.bincount(last, minlength=16)).pvalue > 1e-4
    twice = CodedModulation(LDPC(400, 2 * 2480), [2, 1])  # two whole repeats of the buffer
    frequencies = np.bincount(twice.messages(draw_data(twice.code, 50)), minlength=4) / (50 * 2480)
    assert frequencies == pytest.approx(0.25, abs=0.02)


def test_ordering_the_bits_of_64_qam_reduces_errors():
    """In this order, Sionna's decoder lost 0.11 of the codewords."""
    code, points, labels = LDPC(750, 1500), build_gray_qam(6, 1).symbols[:, 0], build_bit_table(6)
    data, variance = draw_data(code, 600), 10**-1.08

    def count_lost_codewords(reliability):
        mapping = CodedModulation(code, reliability)
        sent = points[mapping.messages(data)]
        noise = np.random.default_rng(4).normal(0, (variance / 2) ** 0.5, (len(sent), 2)) @ [1, 1j]
        likelihoods = np.exp(-(np.abs((sent + noise)[:, None] - points) ** 2) / variance)
        llr = np.log(likelihoods @ (1 - labels)) - np.log(likelihoods @ labels)
        return count_errors(mapping.decode(llr, len(data)), data)

    assert (
        count_lost_codewords([3, 2, 1, 3, 2, 1])
        < compute_error_bound(0.11, len(data))
        < count_lost_codewords([1, 2, 3, 1, 2, 3])
    )
