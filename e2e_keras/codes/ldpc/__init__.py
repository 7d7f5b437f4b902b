"""The LDPC code of 5G NR (3GPP TS 38.212). Only decoding imports Numba."""

from e2e_keras.codes.ldpc.code import LDPC
from e2e_keras.codes.ldpc.graph import MAX_K, MAX_RATE, MIN_K, MIN_RATE

__all__ = ["LDPC", "MAX_K", "MAX_RATE", "MIN_K", "MIN_RATE"]
