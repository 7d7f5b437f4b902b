"""Metrics with intervals, baselines over the same link, and a verdict."""

from e2e_keras.evaluation.bler.metric import BlerMetric
from e2e_keras.evaluation.results import Curve, Evaluation, Point, Verdict

measure = BlerMetric().measure

__all__ = ["Curve", "Evaluation", "Point", "Verdict", "measure"]
