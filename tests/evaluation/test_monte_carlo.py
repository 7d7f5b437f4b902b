"""Measurements against reference values, and the coverage of their intervals."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, softmax

from e2e_keras.channels.fading import apply_gains, awgn, multipath, rayleigh, rician
from e2e_keras.channels.link import Link
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.codes import list_candidates
from e2e_keras.codes.binary import iterate_known_linear_codes, list_codewords
from e2e_keras.core import statistics
from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.errors import UserError
from e2e_keras.evaluation import measure
from e2e_keras.schemes.block.evaluation.baselines import build_codebook
from e2e_keras.schemes.block.modems.classical import (
    ClassicalTransceiver,
    build_exact_modem,
    build_textbook_modem,
)
from e2e_keras.settings import Settings

BPSK = ClassicalTransceiver(
    np.array([[1], [-1]], np.complex64), lambda y: np.hstack([y.real, -y.real])
)


def find_codebook(uses=8, pilots=1, bits=8, name=""):
    code = next(code for code in list_candidates(bits, uses, "block") if name in code.name)
    return build_codebook(code, Settings(bits=bits, uses=uses, pilots=pilots))


def assert_near(point, expected, tolerance=0.0):
    """Within about four standard errors, and `tolerance` for the reference's own error."""
    assert point.bler == pytest.approx(expected, abs=point.high - point.low + tolerance * expected)


@pytest.mark.parametrize(
    ("link", "uses", "pilots", "snr_db", "textbook", "exact"),
    [
        (rayleigh(), 8, 1, 10, 0.1315, 0.1241),
        (rayleigh(), 8, 1, 20, 0.0147, 0.0139),
        (rician(), 8, 1, 10, 0.0996, 0.0935),
        (rayleigh(), 16, 1, 10, 0.0828, 0.0421),
        (rician(), 16, 1, 10, 0.0595, 0.0318),
        (awgn(), 8, 0, 4, None, 0.00424),
        (multipath(), 8, 1, 10, None, 0.0981),
    ],
)
def test_reference_error_rates(link, uses, pilots, snr_db, textbook, exact):
    codewords = find_codebook(uses, pilots, name="Nordstrom" if uses == 8 else "[32, 8, 12]")
    options = {"precision": 0.012, "importance": None}
    point = measure(build_exact_modem(codewords, link, snr_db), link, snr_db, **options)
    assert_near(point, exact, 0.01)
    if textbook:
        modem = build_textbook_modem(codewords, pilots, link, snr_db)
        assert_near(measure(modem, link, snr_db, **options), textbook, 0.01)


@pytest.mark.parametrize("link", [multipath(), multipath(2, 3.0), rician(2)], ids=str)
def test_the_textbook_receiver_decodes_as_if_its_mmse_estimate_were_exact(link):
    codewords, noise = find_codebook(4, 3, 4), 0.5
    received = link.transmit_checked(codewords, -10 * np.log10(noise), (1, 2))
    pilot_matrix = stack_delayed_blocks(codewords, range(link.taps))[0, :, :3].T
    covariance = link.tap_variance * pilot_matrix @ pilot_matrix.T + noise * np.eye(3)
    innovation = received[:, :3] - pilot_matrix @ link.mean_gains
    gains = link.mean_gains + innovation @ np.linalg.solve(
        covariance, link.tap_variance * pilot_matrix
    )
    expected = [
        softmax(-(np.abs(y - apply_gains(codewords, h[None, :, None])) ** 2).sum(1) / noise)
        for y, h in zip(received, gains, strict=True)
    ]
    modem = build_textbook_modem(codewords, 3, link, -10 * np.log10(noise))
    np.testing.assert_allclose(modem.decode_soft(received).probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("link", [awgn(), rician(3, True), multipath(2, 1.0)], ids=str)
def test_exact_probabilities_are_the_gaussian_posterior(link):
    codewords = find_codebook(2, 1, 3) * np.linspace(0.5, 1, 8, dtype=np.float32)[:, None]
    received, model = (
        link.transmit_checked(codewords, 3.0, (1, 2)),
        link.compute_gaussians(codewords, 3.0),
    )
    densities = np.transpose(
        [
            stats.multivariate_normal(mean, f.T @ f + np.diag(v)).pdf(received.view(np.float32))
            for mean, f, v in zip(model.mean, model.factors, model.variance, strict=True)
        ]
    )
    modem = build_exact_modem(codewords, link, 3.0)
    posterior = densities / densities.sum(1, keepdims=True)
    np.testing.assert_allclose(modem.decode_soft(received).probabilities, posterior, atol=1e-3)
    np.testing.assert_array_equal(modem.decide(received).messages, modem.decode(received))


@pytest.mark.parametrize(
    ("ebno_db", "published"), [(0, 0.266), (2, 0.126), (4, 0.0387), (6, 5.72e-3), (8, 2.69e-4)]
)
def test_hamming_7_4_with_hard_decisions(ebno_db, published):
    signs = 1 - 2 * list_codewords(next(iterate_known_linear_codes())[2][:7], 4).astype(np.float32)
    modem = ClassicalTransceiver(signs.astype(np.complex64), lambda y: np.sign(y.real) @ signs.T)
    snr = 10 ** (ebno_db / 10) * 4 / 7
    point = measure(modem, awgn(), 10 * np.log10(snr), precision=0.02, importance=None)
    assert_near(point, stats.binom.sf(1, 7, ndtr(-((2 * snr) ** 0.5))))
    assert_near(point, published, 0.06)  # simulated by AFF3CT


def test_extended_hamming_with_soft_decisions():
    modem = build_exact_modem(find_codebook(4, 0, 4), awgn(), 6.72)
    point = measure(modem, awgn(), 6.72, precision=0.02, importance=True)
    assert point.ebno_db == pytest.approx(6.72)
    assert_near(point, 1e-4, 0.02)


@pytest.mark.parametrize(
    ("link", "snr_db"),
    [(awgn(), 4), (rayleigh(), 20), (rician(10), 10), (multipath(), 18), (rician(20, True), 6)],
    ids=str,
)
def test_importance_sampling_agrees_with_plain_counting(transceiver, link, snr_db):
    for modem in (transceiver, build_exact_modem(find_codebook(), link, snr_db)):
        plain = measure(modem, link, snr_db, max_blocks=300_000, precision=0.03)
        weighted = measure(modem, link, snr_db, max_blocks=40_000, precision=0.03, importance=True)
        assert (
            abs(plain.bler - weighted.bler) < plain.high - plain.low + weighted.high - weighted.low
        )
        assert weighted.ber == pytest.approx(plain.ber, rel=3 * plain.precision + 0.06)


@pytest.mark.parametrize(
    ("link", "snr_db", "expected"),
    [(awgn(), 10.5, ndtr(-((2 * 10**1.05) ** 0.5))), (rayleigh(), 57, 1 / (2 + 2 * 10**5.7))],
)
def test_importance_intervals_cover_rare_errors_with_few_blocks(link, snr_db, expected):
    """BPSK on AWGN, and differential BPSK on Rayleigh fading."""
    codewords = np.array([[1, 1], [1, -1]] if link.tap_variance else [[1], [-1]], np.complex64)
    modem = build_exact_modem(codewords, link, snr_db)
    points = [
        measure(modem, link, snr_db, precision=0.1, importance=True, seed=s) for s in range(1000)
    ]
    assert 5e-7 < expected < 2e-6
    assert np.mean([point.low <= expected <= point.high for point in points]) >= 0.93
    assert max(point.blocks for point in points) < 384 / expected / 1000


@pytest.mark.parametrize("importance", [None, True])
@pytest.mark.parametrize(("snr_db", "expected"), [(16, 1.03e-9), (20, 3.64e-22), (100, 0)])
def test_a_bias_that_misses_the_errors_gives_only_an_upper_bound(importance, snr_db, expected):
    """A receiver that ignores phase errs towards rotated codewords, which the bias omits.

    `expected` is the union bound with Marcum's Q, which is tight at these rates.
    """
    modem = build_exact_modem(find_codebook(), rayleigh(), 10)
    point = measure(modem, awgn(), snr_db, max_blocks=30_000, importance=importance)
    assert point.low <= expected < point.high


def test_intervals_of_independent_errors_cover_at_any_rate():
    counts = np.arange(201)
    low, high = np.transpose(
        [statistics.estimate_binomial_rate(count, 200)[1:] for count in counts]
    )
    for expected in np.geomspace(1e-3, 0.99, 50):
        assert (
            stats.binom.pmf(counts, 200, expected)[(low <= expected) & (expected <= high)].sum()
            >= 0.95
        )


class OutageLink(Link):
    """Flips every block during outages of a mean `length`, which persist across calls."""

    takes_snr = False

    def __init__(self, outage_rate, length, seed):
        rng = np.random.default_rng(seed)
        runs = int(2 * 2**16 * outage_rate / length) + 50
        lengths = rng.geometric(
            [1 / length * outage_rate / (1 - outage_rate), 1 / length], (runs, 2)
        )
        first = int(rng.random() < outage_rate)
        self.signs = np.repeat(np.tile([1, -1], runs)[first:], lengths.ravel()[first:])

    def transmit(self, blocks, snr_db, seed):
        signs, self.signs = np.split(self.signs, [len(blocks)])
        return blocks * signs[:, None]


@pytest.mark.parametrize(
    ("outage_rate", "length"), [(0.1, 1 / 0.9), (0.1, 50), (0.02, 100), (0.3, 1500)]
)
def test_intervals_cover_with_bursts_and_early_stopping(outage_rate, length):
    options = {"max_blocks": 2**15, "precision": 0.25}
    points = [
        measure(BPSK, OutageLink(outage_rate, length, seed), 0, **options) for seed in range(300)
    ]
    assert np.mean([point.low <= outage_rate <= point.high for point in points]) >= 0.93
    naive = [statistics.estimate_binomial_rate(point.errors, point.blocks) for point in points]
    if length > 2:
        assert np.mean([rate.low <= outage_rate <= rate.high for rate in naive]) < 0.5
    else:
        widths = [(p.high - p.low) / (r.high - r.low) for p, r in zip(points, naive, strict=True)]
        assert np.mean(widths) < 1.25


class CallFadingLink(Link):
    """One real Rayleigh gain for each call, or a constant gain."""

    def __init__(self, fades):
        self.fades = fades

    def transmit(self, blocks, snr_db, seed):
        rng = np.random.default_rng(seed)
        gain = rng.exponential() ** 0.5 if self.fades else 1
        return gain * blocks + draw_complex_noise(rng, blocks.shape, 10 ** (-snr_db / 10))


@pytest.mark.parametrize("snr_db", [20, 30])
def test_interval_covers_when_few_calls_meet_a_deep_fade(snr_db):
    snr, options = 10 ** (snr_db / 10), {"max_blocks": 2**14, "precision": None}
    expected = (1 - (snr / (1 + snr)) ** 0.5) / 2
    points = [measure(BPSK, CallFadingLink(True), snr_db, seed=n, **options) for n in range(60)]
    assert np.mean([point.low <= expected <= point.high for point in points]) >= 0.9
    steady = measure(BPSK, CallFadingLink(False), snr_db, **options)
    assert steady.high == pytest.approx(1 - 0.025 ** (1 / 2**14))


def test_zero_errors_are_an_upper_bound():
    point = measure(BPSK, awgn(), 30, max_blocks=10_000)
    assert (point.errors, point.blocks, point.low) == (0, 10_000, 0)
    assert point.high == pytest.approx(1 - 0.025 ** (1 / 10_000))
    assert str(point) == "below 0.000369"


@pytest.mark.parametrize(("snr_db", "method"), [(0, "plain"), (5, "plain"), (9, "importance")])
def test_only_rare_errors_are_weighted_and_the_trial_is_counted(snr_db, method):
    sent = []
    point = measure(BPSK, awgn(), snr_db, importance=None, on_sent=sent.append)
    assert point.method == method
    assert point.precision <= 0.05
    assert point.blocks < sum(sent) <= 2**20


@pytest.mark.parametrize("blocks", [1, 31, 4097, 300_001])
def test_a_fixed_count_is_exact(blocks):
    point = measure(BPSK, awgn(), 0, max_blocks=blocks, precision=None)
    assert point.blocks == blocks
    assert (point.bler, point.ber) == (point.errors / blocks,) * 2


def test_memory_is_flat_in_the_number_of_blocks(transceiver):
    measure(transceiver, awgn(), 0, max_blocks=1000)  # builds its session
    peaks = []
    for blocks in (10**5, 2 * 10**6):
        tracemalloc.start()
        measure(transceiver, awgn(), 0, max_blocks=blocks, precision=None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2.5 * peaks[0]


def test_dask_workers_match_one_process(transceiver):
    distributed = pytest.importorskip("distributed")
    cluster = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "n_workers": 2}
    with distributed.Client(**cluster, dashboard_address=None, threads_per_worker=1) as client:
        executor = client.get_executor(pure=False)
        for options in ({"precision": None}, {"importance": True, "precision": 0.02}):
            job = (transceiver, rayleigh(), 15)
            local = measure(*job, max_blocks=100_000, **options)
            assert measure(*job, max_blocks=100_000, executor=executor, **options) == local
            assert measure(*job, max_blocks=100_000, seed=1, **options) != local
        assert all(worker.state.executed_count for worker in client.cluster.workers.values())
        with pytest.raises(UserError, match="built-in"):
            measure(BPSK, OutageLink(0.1, 2, 0), 0, executor=executor)
