"""Synthetic measurements for the tests of sweeps."""

from e2e_keras.evaluation.results import Point


def build_point(snr_db, bler, low, high, block_count=1000):
    error_count = round(bler * block_count)
    return Point(snr_db, None, error_count, block_count, bler, low, high, 0, 0.0, 0.0, 1.0, "plain")
