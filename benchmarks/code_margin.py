"""The LDPC decoder's GMI margin over the code rate: `python -m benchmarks.code_margin`.

The SNR of Gray QAM on AWGN is raised until the codeword error rate is 1%. Each line gives the first
percentile of the codewords' GMI at that SNR minus the rate, and the rate that `evaluate` predicts.
"""

import itertools
import math

import numpy as np

from e2e_keras.channels.fading import awgn
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import labelled
from e2e_keras.codes.bicm import code_for
from e2e_keras.evaluation.gmi.accumulator import GmiAccumulator
from e2e_keras.evaluation.gmi.code_rate import TARGET_CER
from e2e_keras.evaluation.gmi.codewords import measure_codeword_errors
from e2e_keras.evaluation.gmi.metric import GmiMetric
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.evaluation.metric import MeasurementSpec
from e2e_keras.evaluation.monte_carlo import run_monte_carlo
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.schemes.single_carrier.evaluation.trials import SymbolTable
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

CODEWORD_COUNT, FRAME_LENGTH = 1024, 1024


def measure_margin(bits: int, rate: float, length: int) -> tuple[float, float]:
    settings, code = Settings("awgn", bits, 1, 0, frame=FRAME_LENGTH), code_for(rate, length)
    qam, frame_count = (
        labelled.build_gray_qam(bits, 1),
        CODEWORD_COUNT * length // (bits * FRAME_LENGTH),
    )
    table, measurements = SymbolTable(qam, qam.symbols), []
    snr_db = 10 * math.log10(2 ** (bits * rate) - 1) + 0.8
    while not measurements or measurements[-1][0] > math.log(TARGET_CER):
        operating_point = OperatingPoint(MeteredLink(awgn()), snr_db, 0)
        known = table.send_known_frames(operating_point, settings, 32, "fit", 1)
        modem = table.fit_modem(settings, ChannelProfile((FRAME_LENGTH,), 1), known, "linear")
        uncoded = GmiAccumulator(modem, operating_point, length)
        points = run_monte_carlo(
            GmiMetric(), [uncoded], MeasurementSpec(snr_db, frame_count // 4, None)
        )
        [point] = measure_codeword_errors(
            [modem], points, operating_point, code, frame_count, stop_early=True
        )
        gmis = uncoded.codewords.gmis
        low_gmi = gmis.mean() - 2.326 * gmis.std()
        measurements.append(
            (math.log(point.cer or 0.5 / CODEWORD_COUNT), low_gmi - code.rate, point.code_rate)
        )
        snr_db += (0.3 if point.cer > 0.9 else 0.1) * (8192 / length) ** 0.5
    log_error_rates, *columns = zip(*measurements[:-3:-1], strict=True)
    gmi_margin, predicted_rate = (
        np.interp(math.log(TARGET_CER), log_error_rates, column) for column in columns
    )
    return float(gmi_margin), float(predicted_rate)


if __name__ == "__main__":
    for length, rate, bits in itertools.product((8192, 1024), (0.1, 0.3, 0.5, 0.75, 0.9), (2, 6)):
        with limit_blas_threads():
            gmi_margin, predicted_rate = measure_margin(bits, rate, length)
        print(f"n {length}, rate {rate}, {bits} bits: margin {gmi_margin:.3f}", end=", ")
        print(f"predicted rate {predicted_rate:.3f}")
