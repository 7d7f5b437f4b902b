"""The report's plots of a learned frame modem's symbols."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from e2e_keras.evaluation.report.figures import SQUARE_SIZE, Plot, create_axes, plot_unit_circle
from e2e_keras.evaluation.results import Snapshot

MAX_POINT_COUNT, MAX_LABELLED_BITS = 8192, 6
REAL_THRESHOLD = 1e-3  # Q counts as unused if its deviation is below this fraction of I's
OUTLIER_FRACTION = 0.002  # of the points, on each side, that may lie outside a plot


def plot_snapshot(snapshot: Snapshot) -> list[Plot]:
    equalised = snapshot.equalised.real if _is_real(snapshot.received) else snapshot.equalised
    return [
        Plot(
            "Sent points",
            "The first symbol of each message, labelled at its mean position. A precoder moves "
            "each symbol according to its neighbours. The circle marks unit energy.",
            plot_transmitted(snapshot),
        ),
        Plot(
            "Received points",
            "The link's output, for the first antenna and sampling phase. Each message has its "
            "own colour.",
            plot_received(snapshot.received, snapshot.messages),
        ),
        Plot(
            "After the receiver",
            "The same symbols after equalisation. Crosses mark where the receiver expects each "
            "point.",
            plot_received(equalised, snapshot.messages, snapshot.centres),
        ),
    ]


def plot_transmitted(snapshot: Snapshot) -> Figure:
    figure, axes = create_axes(SQUARE_SIZE, xlabel="I", ylabel="Q")
    (message_count, uses), means = snapshot.table.shape, snapshot.table[:, 0].copy()
    symbols, messages = snapshot.transmitted[::uses], snapshot.messages[::uses]
    for message in np.unique(messages):  # a precoder can shift a point's mean
        means[message] = symbols[messages == message].mean()
    _plot_points(axes, symbols, messages)
    size = float(np.clip(600 / message_count, 1, 14))
    axes.scatter(means.real, means.imag, size, "k", linewidths=0)
    if (bits := message_count.bit_length() - 1) <= MAX_LABELLED_BITS:
        is_collinear = means.imag.std() < 0.1 * means.real.std()  # horizontal labels would overlap
        style = {"fontsize": 8 if bits <= 4 else 5, "ha": "center", "rotation": 90 * is_collinear}
        style["path_effects"] = [withStroke(linewidth=2, foreground="white")]
        for message, mean in enumerate(means):
            label, position = f"{message:0{bits}b}", (mean.real, mean.imag)
            axes.annotate(label, position, (0, 3), textcoords="offset points", **style)
    plot_unit_circle(axes)
    return figure


def plot_received(points: NDArray, messages: NDArray, centres: NDArray | None = None) -> Figure:
    """Scatter `points`, coloured by message. Real ones are plotted against their index."""
    is_real = _is_real(points)
    figure, axes = create_axes(SQUARE_SIZE, xlabel="I", ylabel="Symbol" if is_real else "Q")
    _plot_points(axes, points.real + 1j * np.arange(len(points)) if is_real else points, messages)
    if centres is not None and len(centres) <= 2**MAX_LABELLED_BITS:
        middle = np.full(centres.size, min(len(points), MAX_POINT_COUNT) / 2)
        heights = middle if is_real else centres.imag.ravel()
        axes.plot(centres.real.ravel(), heights, "k+", markersize=5)
    if not is_real:  # deep fades cause outliers
        quantiles = [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION]
        low, high = np.quantile([points.real, points.imag], quantiles, axis=1)
        centre, radius = (low + high) / 2, 0.6 * (high - low).max()
        (left, bottom), (right, top) = centre - radius, centre + radius
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    return figure


def _is_real(points: NDArray) -> bool:
    return bool(points.imag.std() <= REAL_THRESHOLD * points.real.std())


def _plot_points(axes: Axes, points: NDArray, messages: NDArray) -> None:
    # Neighbours differ in one bit, so steps of the golden ratio give them distinct hues.
    colours = colormaps["turbo"](0.05 + 0.9 * (messages[:MAX_POINT_COUNT] * 0.618034 % 1))
    points = points[:MAX_POINT_COUNT]
    axes.scatter(points.real, points.imag, 4, colours, alpha=0.55, linewidths=0)
