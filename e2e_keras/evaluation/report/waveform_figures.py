"""The report's plots of the shaped signal."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import signal

from e2e_keras.evaluation.report.figures import (
    BASELINE_COLOURS,
    LEARNED_COLOUR,
    SMALL_SIZE,
    Plot,
    create_axes,
)
from e2e_keras.evaluation.results import Emission

FFT_SIZE = 512
CCDF_LEVEL = 1e-3  # at which the peak-to-average ratio is quoted
FLOOR_DB = -80
LEGEND_STYLE: dict[str, Any] = {"loc": "outside upper center", "ncols": 2, "fontsize": 8}


def plot_emission(emission: Emission) -> list[Plot]:
    return [
        Plot(
            "Spectrum",
            "One burst after pulse shaping. Dotted lines are the link's output, including noise.",
            plot_spectrum(emission),
        ),
        Plot(
            "Peaks after pulse shaping",
            "The complementary distribution (CCDF) of sample power in the same bursts. Noise adds "
            "to the received peaks.",
            plot_power_ccdf(emission),
        ),
    ]


def _iterate_signals(emission: Emission) -> Iterator[tuple[str, NDArray, dict[str, Any]]]:
    for name, colour in zip(
        emission.transmitted, (LEARNED_COLOUR, BASELINE_COLOURS[0]), strict=True
    ):
        style = {"color": colour, "zorder": 3 if colour == LEARNED_COLOUR else 2}
        yield (
            name,
            emission.transmitted[name],
            style | {"linewidth": 1.1 if colour == LEARNED_COLOUR else 2.4},
        )
        if len(received := emission.received[name]) >= FFT_SIZE and received.std():
            yield f"{name}, received", received, style | {"linewidth": 1, "linestyle": ":"}


def plot_spectrum(emission: Emission) -> Figure:
    labels = {"xlabel": "Frequency / symbol rate", "ylabel": "PSD relative to in-band (dB)"}
    figure, axes = create_axes(SMALL_SIZE, **labels)
    step = emission.samples_per_symbol
    for name, samples, style in _iterate_signals(emission):
        options = {"nperseg": FFT_SIZE, "detrend": False, "return_onesided": False}
        frequency, density = np.fft.fftshift(signal.welch(samples, step, **options), 1)
        level = density / np.median(density[np.abs(frequency) < 0.3]) + 1e-30
        axes.plot(frequency, 10 * np.log10(level), label=name, **style)
    axes.set(xlim=(-min(step / 2, 2), min(step / 2, 2)), ylim=(FLOOR_DB, None))
    figure.legend(**LEGEND_STYLE)
    return figure


def plot_power_ccdf(emission: Emission) -> Figure:
    labels = {"xlabel": "Power relative to the mean (dB)", "ylabel": "Fraction of samples above"}
    figure, axes = create_axes(SMALL_SIZE, yscale="log", **labels)
    fractions = np.geomspace(1, CCDF_LEVEL / 10, 100)
    for name, samples, style in _iterate_signals(emission):
        power = np.abs(samples) ** 2
        ratios_db = 10 * np.log10(
            np.quantile(power / power.mean(), 1 - np.append(fractions, CCDF_LEVEL)) + 1e-9
        )
        axes.plot(ratios_db[:-1], fractions, label=f"{name}: {ratios_db[-1]:.1f} dB", **style)
    axes.set(xlim=(0, max(axes.dataLim.x1, 0) + 0.5), ylim=(fractions[-1], 1))
    figure.legend(**LEGEND_STYLE, title=f"At {CCDF_LEVEL:.1%}", title_fontsize=8)
    return figure
