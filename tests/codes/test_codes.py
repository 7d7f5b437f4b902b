"""Classical codes and Shannon's bound against published values."""

import numpy as np
import pytest
from scipy.special import ndtr

from e2e_keras.codes import list_candidates, list_noncoherent_candidates
from e2e_keras.codes.binary import (
    build_nordstrom_robinson,
    iterate_known_linear_codes,
    list_codewords,
    search_code,
)
from e2e_keras.codes.catalogue import compute_squared_distances
from e2e_keras.codes.modulation import modulate_psk, modulate_qam
from e2e_keras.core.units import build_bit_table
from e2e_keras.evaluation.bounds import compute_shannon_bound


def compute_min_squared_distance(symbols):
    squared = compute_squared_distances(symbols[:256], symbols)
    np.fill_diagonal(squared, np.inf)
    return squared.min()


def test_nordstrom_robinson_has_its_weights_from_every_word():
    words = build_nordstrom_robinson()
    for word in words:
        weights, counts = np.unique((words ^ word).sum(1), return_counts=True)
        assert (list(weights), list(counts)) == ([0, 6, 8, 10, 16], [1, 112, 30, 112, 1])


def test_known_codes_have_their_distances():
    actual = {
        (len(columns), bits, list_codewords(columns, bits)[1:].sum(1).min())
        for _, bits, columns in iterate_known_linear_codes()
    }
    reed_muller = {(2**order, order + 1, 2 ** (order - 1)) for order in range(2, 9)}
    others = {(16, 11, 4), (24, 12, 8), (16, 7, 6), (32, 11, 12), (64, 10, 28), (33, 8, 14)}
    assert actual == reed_muller | others


@pytest.mark.parametrize(
    ("bits", "uses", "name", "distance"),
    [
        (2, 1, "uncoded QPSK", 1),
        (1, 4, "repetition", 8),
        (4, 4, "Hamming [8, 4, 4]", 4),
        (5, 8, "Reed-Muller [16, 5, 8]", 8),
        (8, 8, "Nordstrom-Robinson", 6),
        (12, 12, "Golay [24, 12, 8]", 8),
        (8, 16, "[32, 8, 13]", 13),
    ],
)
def test_the_best_known_code_comes_first(bits, uses, name, distance):
    best = list_candidates(bits, uses, "block")[0]
    assert name in best.name
    assert compute_min_squared_distance(best.symbols) == pytest.approx(2 * distance, rel=1e-5)


@pytest.mark.parametrize(("length", "bits", "best"), [(16, 8, 5), (12, 6, 4), (24, 8, 8)])
def test_the_search_reaches_the_best_linear_distance(length, bits, best):
    assert list_codewords(search_code(bits, length), bits)[1:].sum(1).min() == best


@pytest.mark.parametrize("modulate", [modulate_psk, modulate_qam])
def test_neighbouring_symbols_differ_in_one_bit(modulate):
    symbols = modulate(build_bit_table(4), 1)
    first, second = np.nonzero(
        np.isclose(
            compute_squared_distances(symbols, symbols), compute_min_squared_distance(symbols)
        )
    )
    assert set(np.bitwise_count(first ^ second)) == {1}


def test_one_use_offers_256_qam_and_nothing_worse_comes_first():
    codes = {
        code.name: compute_min_squared_distance(code.symbols)
        for code in list_candidates(8, 1, "average")
    }
    assert codes["uncoded 256-QAM"] == pytest.approx(6 / 255, rel=1e-4)
    assert next(iter(codes.values())) >= codes["uncoded 256-QAM"]


@pytest.mark.parametrize(("power", "peak"), [("block", None), ("average", None), ("average", 1.1)])
@pytest.mark.parametrize(("bits", "uses"), [(1, 1), (1, 128), (3, 1), (7, 3), (12, 1), (12, 5)])
def test_any_shape_gets_distinct_words_within_the_limits(bits, uses, power, peak):
    codes = list_candidates(bits, uses, power, peak)
    for code in codes + list_noncoherent_candidates(bits, uses, 1, power, peak):
        assert code.symbols.shape == (2**bits, uses)
        assert len(np.unique(code.symbols, axis=0)) == 2**bits
        energy = np.abs(code.symbols) ** 2
        used = energy.mean(1).max() if power == "block" else energy.mean()
        assert max(used, energy.max() / peak**2 if peak else 0) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("snr_db", "bler"), [(0, 0.195), (2, 0.0395), (4, 2.00e-3), (6, 9.39e-6)])
def test_shannon_bound_on_awgn(snr_db, bler):
    assert compute_shannon_bound(8, 8, snr_db) == pytest.approx(bler, rel=3e-3)
    assert compute_shannon_bound(8, 8, snr_db, k=1e6) == pytest.approx(bler, rel=5e-3)
    assert compute_shannon_bound(8, 8, snr_db, equal_energy=False) < 0.99 * bler


@pytest.mark.parametrize(("snr_db", "bler"), [(10, 0.0538), (20, 0.00558)])
def test_shannon_bound_over_rayleigh_fades(snr_db, bler):
    assert compute_shannon_bound(8, 9, snr_db, k=0) == pytest.approx(bler, rel=3e-3)


def test_shannon_bound_is_exact_for_bpsk_and_qpsk():
    assert compute_shannon_bound(1, 1, 10) == pytest.approx(ndtr(-(20**0.5)), rel=1e-3)
    assert compute_shannon_bound(2, 1, 10) == pytest.approx(1 - ndtr(10**0.5) ** 2, rel=1e-3)
