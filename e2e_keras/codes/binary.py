"""Binary codes: well-known ones, and a seeded search for every other shape.

A linear code is given by its generator's columns, each an integer with one bit per message bit.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import build_bit_table

Words = NDArray[np.uint8]  # [2**bits, length] of 0 and 1
Columns = NDArray[np.int64]  # [length]

# A [33, 8, 14] code, found by searching among those with an automorphism of order 6.
COLUMNS_33_8_14 = (
    *(59, 236, 62, 248, 110, 127, 18, 72, 231, 33, 132, 89, 163, 197, 154, 46, 184),
    *(169, 237, 58, 232, 50, 200, 174, 241, 74, 239, 93, 179, 133, 14, 56, 224),
)
SEARCH_STEP_COUNT = 200
REGISTER_COUNT, START_COUNT = 40, 150
MAX_CHANGED_COLUMNS = 6  # further from a known code's length, the search does as well


def list_codewords(columns: Columns, bits: int) -> Words:
    """Every codeword of a linear code, in message order."""
    return np.bitwise_count(np.arange(2**bits)[:, None] & columns) & np.uint8(1)


def compute_min_distance(words: Words) -> int:
    """The minimum distance of a distance-invariant code."""
    return int((words[1:] ^ words[0]).sum(1).min())


def _pack_columns(generator: NDArray) -> Columns:
    return 2 ** np.arange(len(generator))[::-1] @ generator


def _build_extended_cyclic(polynomial: int, length: int) -> Columns:
    """The cyclic code of a generator polynomial, then an overall parity bit."""
    bits = length + 1 - polynomial.bit_length()
    rows = np.array([[polynomial << i >> j & 1 for j in range(length)] for i in range(bits)])
    return _pack_columns(np.column_stack([rows, rows.sum(1) % 2]))


def iterate_known_linear_codes() -> Iterator[tuple[str, int, Columns]]:
    """(family, bits, columns) of each well-known linear code of at most 12 bits."""
    yield "Hamming", 4, _build_extended_cyclic(0o13, 7)
    yield "Hamming", 11, _build_extended_cyclic(0o23, 15)
    yield "Golay", 12, _build_extended_cyclic(0o5343, 23)
    for order in range(2, 9):
        yield "Reed-Muller", order + 1, np.arange(2**order, 2 ** (order + 1))
    yield "BCH", 7, _build_extended_cyclic(0o721, 15)
    yield "BCH", 11, _build_extended_cyclic(0o5423325, 31)
    yield "BCH", 10, _build_extended_cyclic(0o472622305527250155, 63)
    yield "linear", 8, np.array(COLUMNS_33_8_14)


def build_nordstrom_robinson() -> Words:
    """The (16, 256, 6) code: the Gray image of the octacode, which is linear over Z₄."""
    rows = np.array([np.roll([3, 1, 2, 1, 0, 0, 0], shift) for shift in range(4)])
    generator = np.column_stack([rows, -rows.sum(1) % 4])
    digits = np.array(list(itertools.product(range(4), repeat=4))) @ generator % 4
    return build_bit_table(2)[digits ^ digits >> 1].reshape(256, 16)


@functools.cache
def _build_hadamard(size: int) -> NDArray:
    return (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))


def _apply_walsh_transform(values: NDArray) -> NDArray:
    """The Walsh-Hadamard transform, as two small matrix products."""
    rows = 2 ** (len(values).bit_length() // 2)
    return (
        _build_hadamard(rows) @ values.reshape(rows, -1) @ _build_hadamard(len(values) // rows)
    ).ravel()


def _score_columns(weights: NDArray) -> NDArray:
    """[2**bits]: how much each possible column would add to the lowest-weight codewords."""
    penalties = 4.0 ** (weights[1:].min() - weights[1:])
    return -_apply_walsh_transform(np.append(0, penalties))


def _compute_weights(columns: Columns, bits: int) -> NDArray:
    counts = np.bincount(columns, minlength=2**bits).astype(float)
    return (len(columns) - _apply_walsh_transform(counts)) / 2


def resize_code(columns: Columns, bits: int, length: int) -> Columns:
    """Puncture the least useful columns, or append the most useful, one at a time."""
    while len(columns) != length:
        scores = _score_columns(_compute_weights(columns, bits))
        if len(columns) > length:
            columns = np.delete(columns, scores[columns].argmin())
        else:
            columns = np.append(columns, scores.argmax())
    return columns


def _compute_union_bound(columns: Columns, bits: int) -> float:
    """A union bound on errors, up to a factor; infinite if two messages share a codeword."""
    weights = _compute_weights(columns, bits)[1:]
    return (4.0**-weights).sum() if weights.min() else np.inf


def _search_by_swaps(bits: int, length: int, rng: np.random.Generator) -> Iterator[Columns]:
    """A greedy code, then a local search in which random columns are swapped for better ones."""
    columns = resize_code(2 ** np.arange(bits), bits, length)
    for _ in range(SEARCH_STEP_COUNT):
        yield columns
        perturbed = columns.copy()
        perturbed[rng.integers(length)] = rng.integers(1, 2**bits)
        columns = resize_code(resize_code(perturbed, bits, length + 1), bits, length)


def _search_quasi_cyclic(bits: int, length: int, rng: np.random.Generator) -> Iterator[Columns]:
    """Codes whose columns are whole cycles of a shift register, as in many best-known codes."""

    def run_register(states: NDArray, feedback: NDArray, steps: int) -> NDArray:
        history = [states]
        for _ in range(steps - 1):
            history.append(history[-1] << 1 ^ feedback * (history[-1] >> bits - 1))
        return np.stack(history, -1)

    feedbacks = np.arange(2**bits + 1, 2 ** (bits + 1), 2)
    is_initial_state = run_register(np.ones_like(feedbacks), feedbacks, length + 3)[:, 1:] == 1
    periods = is_initial_state.argmax(1) + 1
    cycles = np.maximum(np.round(length / periods), 1).astype(int)
    suitable = np.flatnonzero(is_initial_state.any(1) & (np.abs(cycles * periods - length) <= 2))
    for index in rng.permutation(suitable)[:REGISTER_COUNT]:
        starts = rng.integers(1, 2**bits, (START_COUNT, cycles[index]))
        trials = run_register(starts, feedbacks[index], periods[index]).reshape(START_COUNT, -1)
        best = min(trials, key=lambda columns: _compute_union_bound(columns, bits))
        yield resize_code(best, bits, length)


def search_code(bits: int, length: int) -> Columns:
    """A good [length, bits] code; deterministic."""
    rng = np.random.default_rng([bits, length])
    candidates = [*_search_by_swaps(bits, length, rng), *_search_quasi_cyclic(bits, length, rng)]
    return min(candidates, key=lambda columns: _compute_union_bound(columns, bits))


def _format_entry(family: str, words: Words, bits: int) -> tuple[str, Words]:
    return f"{family} [{words.shape[1]}, {bits}, {compute_min_distance(words)}]", words


def iterate_binary_codes(bits: int, length: int) -> Iterator[tuple[str, Words]]:
    """(name, words) of good codes of exactly this shape, the well-known ones first."""
    if length == bits:
        yield "uncoded", build_bit_table(bits)
    elif bits == 1:
        yield "repetition", np.repeat(build_bit_table(1), length, axis=1)
    if length <= bits or bits == 1:
        return
    if (bits, length) == (8, 16):
        yield "Nordstrom-Robinson (16, 256, 6)", build_nordstrom_robinson()
    elif bits <= 8 and 14 <= length <= 16:
        words = build_nordstrom_robinson()
        for _ in range(16 - length):
            subcode = words[words[:, -1] == 0]  # shortening costs a bit; puncturing costs distance
            words = (subcode if len(subcode) >= 2**bits else words)[:, :-1]
        yield "trimmed Nordstrom-Robinson", words[: 2**bits]
    for family, family_bits, columns in iterate_known_linear_codes():
        shortened = columns % 2**bits  # the unused message bits are held at zero
        shortened = shortened[shortened > 0]
        if 0 <= family_bits - bits <= 4 and abs(len(shortened) - length) <= MAX_CHANGED_COLUMNS:
            words = list_codewords(resize_code(shortened, bits, length), bits)
            is_unmodified = (family_bits, len(columns)) == (bits, length) or family == "linear"
            if compute_min_distance(words):
                yield _format_entry(family if is_unmodified else f"resized {family}", words, bits)
    yield _format_entry("searched", list_codewords(search_code(bits, length), bits), bits)
