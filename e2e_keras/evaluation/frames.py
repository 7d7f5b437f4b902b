"""The documented entry point that measures a frame modem's GMI at one SNR."""

from functools import partial

from e2e_keras.evaluation.gmi.metric import GmiMetric

measure = partial(GmiMetric().measure, max_blocks=256, precision=0.01)
