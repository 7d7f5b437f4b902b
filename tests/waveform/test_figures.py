"""The report's plots of the shaped signal."""

import numpy as np
import pytest

from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.codes import labelled
from e2e_keras.evaluation.report import waveform_figures
from e2e_keras.evaluation.results import Emission
from e2e_keras.waveform.burst import Waveform


@pytest.mark.parametrize("plot", [waveform_figures.plot_spectrum, waveform_figures.plot_power_ccdf])
def test_the_legend_hides_no_curve(plot):
    rng = np.random.default_rng(0)
    samples = Waveform(4).modulate_burst(
        rng.choice(labelled.build_gray_qam(4, 1).symbols[:, 0], (16, 1024))
    )
    sent = dict.fromkeys(("learned", "Gray 16-QAM"), samples)
    received = dict.fromkeys(sent, samples + 0.4 * draw_complex_noise(rng, samples.shape))
    figure = plot(Emission(4, sent, received))
    figure.draw_without_rendering()
    (axes,) = figure.axes
    legend = (axes.get_legend() or figure.legends[0]).get_window_extent()
    assert not legend.overlaps(axes.bbox) and axes.get_xlim()[1] < 9
