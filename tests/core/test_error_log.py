"""Coverage and tightness of the final test's upper limit."""

import numpy as np
import pytest
from scipy.special import expit

from e2e_keras.core import statistics
from e2e_keras.core.error_log import ErrorLog, plan_test_calls


@pytest.mark.parametrize(("blocks", "snr_db"), [(128, 4), (512, 15), (16_384, 22)])
def test_upper_limit_covers_with_per_call_fades(blocks, snr_db):
    """BPSK on Rayleigh fading, with a receiver that knows the fade."""
    rng, calls, snr = (
        np.random.default_rng(0),
        np.array(plan_test_calls(blocks)),
        10 ** (snr_db / 10),
    )
    true_bler, is_covered = (1 - (snr / (1 + snr)) ** 0.5) / 2, []
    for _ in range(100):
        mean = 4 * snr * rng.exponential(size=len(calls)).repeat(calls)
        llr = rng.normal(mean, (2 * mean) ** 0.5)
        log = ErrorLog((llr < 0).astype(np.uint16), expit(np.abs(llr)).astype(np.float32), calls)
        is_covered.append(true_bler <= log.bler.high)
    assert np.mean(is_covered) >= 0.9


@pytest.mark.parametrize("errors", [0, 2, 5])
def test_independent_errors_give_the_binomial_limit(errors):
    flips = (np.arange(512) % 97 == 0) & (np.arange(512) < 97 * errors)
    log = ErrorLog(
        flips.astype(np.uint16), np.ones(512, np.float32), np.array(plan_test_calls(512))
    )
    assert log.reported_bler == pytest.approx(
        statistics.estimate_binomial_rate(errors, 512).high, rel=0.1
    )
    assert f"a BLER below {log.reported_bler:#.3g}" in str(log)
