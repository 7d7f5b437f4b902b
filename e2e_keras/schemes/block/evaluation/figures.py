"""The report's plots of a learned codebook."""

import numpy as np
from matplotlib.figure import Figure

from e2e_keras.codes.catalogue import compute_squared_distances
from e2e_keras.core.units import Blocks
from e2e_keras.evaluation.report import figures
from e2e_keras.evaluation.report.figures import LEARNED_COLOUR, SMALL_SIZE, Plot, create_axes

TILE_ROWS = 256  # 12 bits have 16 million pairs of codewords


def plot_codebook(codebook: Blocks, pilots: int) -> list[Plot]:
    return [
        Plot(
            "Constellation",
            "The learned symbols of all codewords, without pilots. The circle is unit energy.",
            figures.plot_constellation(codebook[:, pilots:]),
        ),
        Plot(
            "Codeword distances",
            "How many other codewords lie at each distance, on average.",
            plot_distances(codebook[:, pilots:]),
        ),
        Plot(
            "Peak-to-average power",
            "Each block's peak symbol power relative to the codebook's mean power, before pulse "
            "shaping.",
            plot_papr(codebook),
        ),
    ]


def plot_distances(symbols: Blocks) -> Figure:
    labels = {"xlabel": "Euclidean distance", "ylabel": "Neighbours per codeword"}
    figure, axes = create_axes(SMALL_SIZE, **labels)
    edges = np.linspace(0, 2.02 * np.linalg.norm(symbols, axis=1).max() + 1e-6, 81)
    counts, min_distance = np.zeros(len(edges) - 1), np.inf
    for start in range(0, len(symbols), TILE_ROWS):
        distances = np.sqrt(compute_squared_distances(symbols[start : start + TILE_ROWS], symbols))
        np.fill_diagonal(distances[:, start:], np.inf)
        counts += np.histogram(distances, len(counts), (0, edges[-1]))[0]
        min_distance = min(min_distance, distances.min())
    axes.stairs(counts / len(symbols), edges, fill=True, color=LEARNED_COLOUR)
    axes.axvline(min_distance, color="k", linestyle=":", label=f"minimum {min_distance:.3g}")
    axes.legend(loc="upper left")
    return figure


def plot_papr(codebook: Blocks) -> Figure:
    labels = {"xlabel": "Peak-to-average power ratio (dB)", "ylabel": "Fraction of blocks above"}
    figure, axes = create_axes(SMALL_SIZE, **labels)
    power = np.abs(codebook) ** 2 + 1e-12
    ratios_db = 10 * np.log10(power.max(1) / power.mean())
    label = f"highest {ratios_db.max():.1f} dB"
    axes.ecdf(ratios_db, complementary=True, color=LEARNED_COLOUR, label=label)
    axes.set(xlim=(min(ratios_db.min(), 0) - 0.25, ratios_db.max() + 0.5), ylim=(0, 1.02))
    axes.legend(loc="upper right")
    return figure
