"""reedsolo's Reed-Solomon code over GF(256), applied to many codewords at once.

The library supplies the field and the encoder. Its decoder takes one word at a time in Python,
too slowly for a radio, so Berlekamp-Massey runs here on arrays and is tested against it.
"""

from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
import reedsolo
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from e2e_keras.core.units import Floats

Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]

ERASURE_THRESHOLDS = (
    1 / 2,
    3 / 4,
)  # the first attempts erase the bytes whose confidence is below these
# The fraction of the parity used for erasures in each later attempt. The last miscorrects most.
ERASURE_FRACTIONS = (2 / 3, 1 / 3, 0, 7 / 8)

_log, _exp, _ = reedsolo.init_tables()
LOG, EXP = np.array(_log, np.intp), np.array(_exp, np.uint8)
PRODUCT = EXP[LOG[:, None] + LOG]
PRODUCT[0] = PRODUCT[:, 0] = 0
INVERSE = EXP[255 - LOG]


def _multiply_gf(a: Bytes, b: Bytes) -> Bytes:
    return PRODUCT.take(a.astype(np.uint16) << 8 | b)


class _FieldMatrix:
    """Multiplies by a fixed matrix: every multiple of every row is looked up, then summed."""

    def __init__(self, matrix: Bytes) -> None:
        self.columns = matrix.shape[1]
        padded = np.pad(matrix, [(0, 0), (0, -self.columns % 8)])
        self.multiples = np.ascontiguousarray(PRODUCT[padded].swapaxes(1, 2)).view(np.uint64)

    def __call__(self, vectors: Bytes) -> Bytes:
        terms = self.multiples[np.arange(vectors.shape[1])[:, None], vectors.T]
        return np.ascontiguousarray(np.bitwise_xor.reduce(terms)).view(np.uint8)[:, : self.columns]


class ReedSolomon:
    """Words of `length` bytes: the data, then `parity` check bytes."""

    def __init__(self, length: int, parity: int) -> None:
        self.length, self.parity = length, parity
        degrees = np.arange(length)[::-1]
        self._locators = EXP[degrees]
        self._syndromes = _FieldMatrix(EXP[np.outer(degrees, np.arange(parity)) % 255])
        self._evaluate = _FieldMatrix(EXP[np.outer(np.arange(parity + 1), -degrees) % 255])

    @cached_property
    def _parity_matrix(self) -> _FieldMatrix:
        codec = reedsolo.RSCodec(self.parity, self.length)
        units = np.eye(self.length - self.parity, dtype=np.uint8)
        return _FieldMatrix(
            np.array([codec.encode(unit.tobytes())[-self.parity :] for unit in units])
        )

    def encode(self, data: Bytes) -> Bytes:
        """[words, length − parity] to [words, length]."""
        return np.hstack([data, self._parity_matrix(data)])

    def decode(self, words: Bytes, confidence: Floats) -> tuple[Bytes, Mask]:
        """Corrected `words` [words, length], and which of them are now codewords.

        Bytes below a confidence threshold are erased first. Words that still fail are tried
        again with other numbers of their least certain bytes erased.
        """
        words = words.copy()
        valid = self._syndromes(words).max(1) == 0
        order = np.argsort(confidence, axis=1)[:, : self.parity]
        threshold_counts = (
            (confidence < each).sum(1).clip(0, self.parity * 2 // 3) for each in ERASURE_THRESHOLDS
        )
        fixed_counts = (np.full(len(words), int(each * self.parity)) for each in ERASURE_FRACTIONS)
        for erasure_counts in chain(threshold_counts, fixed_counts):
            if valid.all():
                break
            pending = np.flatnonzero(~valid)
            corrected, is_corrected = self.correct_errata(
                words[pending], order[pending], erasure_counts[pending]
            )
            words[pending[is_corrected]], valid[pending] = corrected[is_corrected], is_corrected
        return words, valid

    def correct_errata(
        self, words: Bytes, erasure_indices: NDArray, erasure_counts: NDArray
    ) -> tuple[Bytes, Mask]:
        """One attempt, erasing the first `erasure_counts` of `erasure_indices` [words, parity]."""
        syndromes = self._syndromes(words)
        padded = np.pad(syndromes, [(0, 0), (self.parity, 0)])
        windows = sliding_window_view(padded, self.parity + 1, 1)[..., ::-1]  # [w, r, i] = S[r − i]
        locator, errata = self._locate_errata(
            windows, self._locators[erasure_indices], erasure_counts
        )

        # Forney's formula: at each root x of the locator, the error is evaluator(x) / odd(x).
        evaluator = np.bitwise_xor.reduce(_multiply_gf(locator[:, None], windows), 2)
        odd = self._evaluate(locator * (np.arange(self.parity + 1) % 2 == 1))
        errors = _multiply_gf(self._evaluate(evaluator), INVERSE[odd])
        corrected = words ^ errors * (self._evaluate(locator) == 0)
        is_correctable = 2 * errata - erasure_counts <= self.parity
        return corrected, is_correctable & ~self._syndromes(corrected).any(1)

    def _locate_errata(
        self, windows: Bytes, erasures: Bytes, erasure_counts: NDArray
    ) -> tuple[Bytes, NDArray]:
        """The polynomial [words, parity + 1] that locates erasures and errors, and their count."""
        locator = np.zeros((len(windows), self.parity + 1), np.uint8)
        locator[:, 0] = 1
        previous, errata = locator.copy(), erasure_counts.copy()
        for step in range(self.parity):
            active = np.s_[:, : step + 2]
            previous[:, 1:], previous[:, 0] = previous[:, :-1].copy(), 0
            discrepancy = np.bitwise_xor.reduce(
                _multiply_gf(locator[active], windows[:, step][active]), 1
            )
            erasing = step < erasure_counts
            discrepancy = np.where(erasing, erasures[:, step], discrepancy)
            if not discrepancy.any():
                continue
            grows = ~erasing & (discrepancy != 0) & (2 * errata <= step + erasure_counts)
            rescaled = _multiply_gf(INVERSE[discrepancy[grows], None], locator[grows])
            locator[active] ^= _multiply_gf(discrepancy[:, None], previous[active])
            previous[grows], previous[erasing] = rescaled, locator[erasing]
            errata = np.where(grows, step + 1 + erasure_counts - errata, errata)
        return locator, errata


@lru_cache(maxsize=4)
def get_code(length: int, parity: int) -> ReedSolomon:
    return ReedSolomon(length, parity)
