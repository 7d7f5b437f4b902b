"""Select the simplest surrogate that fits held-out real blocks."""

from dataclasses import replace
from typing import Any

import numpy as np

from e2e_keras.core import thresholds
from e2e_keras.core.gaussian import FloatArray
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import to_iq
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.surrogate.layout import (
    LINEAR_FEATURES,
    NONLINEAR_FEATURES,
    POWER_FEATURES,
    FilterLayout,
)
from e2e_keras.schemes.block.surrogate.linear import (
    FactorRegression,
    LinearFit,
    build_initial_fit,
    get_max_block_count,
    is_identifiable,
)
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate, build_regression
from e2e_keras.schemes.block.surrogate.network import SurrogateShape

MIN_LAG_USES, MAX_LAG_USES, MAX_TAIL_USES = -4, 12, 32
SEARCH_BLOCK_COUNT = 8192
MAX_PROFILE_COUNT = 16
NOISE_COMPONENT_COUNT = 4
ONE_SAMPLE_COMPONENT_COUNT = 7  # for one-sample outputs, whose receiver is built from them
MIN_FADING_POWER = 0.2  # relative to the noise; a quantiser alone gives about 0.05


def fit_linear_model(
    blocks: ReplayBuffer, seed: int, rng: np.random.Generator, projected: bool = False
) -> BlockSurrogate:
    """A linear filter with fading taps, or a matrix for a `projected` output."""
    search = SurrogateSearch(blocks, seed, rng)
    fit = search.fit_filter(blocks)
    return search.build_surrogate(search.select_linear_fit(fit) if projected else fit)


def select_surrogate(blocks: ReplayBuffer, seed: int, rng: np.random.Generator) -> BlockSurrogate:
    """Try a varying filter, a full matrix, nonlinear features and a network, in that order."""
    search = SurrogateSearch(blocks, seed, rng)
    invariant = search.fit_filter(search.sample)
    if quantiser := Quantiser.detect_levels(search.scaling.apply(blocks.received)):
        # Under a Gaussian likelihood, spurious factors would fit the quantisation error.
        if search.estimate_fading_power(invariant) < MIN_FADING_POWER:
            start = search.select_linear_fit(search.fit_without_fading(), extra_factor_count=0)
            return search.fit_network(start, quantiser)
        return search.fit_network(search.select_linear_fit(invariant), quantiser)

    fit = search.select_linear_fit(invariant)
    best = search.build_surrogate(fit)
    if fit.layout.features == LINEAR_FEATURES and best.is_gaussian(search.training, rng):
        return best  # the residual is Gaussian noise
    # Signal-dependent noise looks like fading to a linear fit, so also try without factors.
    unfaded = search.fit_without_fading()
    starts = [unfaded] * (not search.has_strong_fading(fit, unfaded))
    for start in starts + [fit] * (fit.rank > 0 or not fit.layout.is_time_invariant):
        candidate = search.fit_network(start, None)
        density, best_density = (
            each.compute_log_density(search.held_out, rng) for each in (candidate, best)
        )
        # The linear fit is known not to be Gaussian, so it is kept only if it is clearly better.
        if (
            search.is_better(density, best_density)
            if best.shape.flexible
            else not search.is_better(best_density, density)
        ):
            best = candidate
    return best


class SurrogateSearch:
    """Fits candidate surrogates to training blocks, and compares them on held-out blocks."""

    def __init__(self, blocks: ReplayBuffer, seed: int, rng: np.random.Generator) -> None:
        self.seed, self.rng, self.scaling = seed, rng, Scaling.from_received(blocks.received)
        self.active_mask = np.ptp(to_iq(blocks.received), axis=0).ravel() > 0
        self.training, held_out = blocks.split_holdout()
        self.sample = self.training.select_evenly(SEARCH_BLOCK_COUNT)
        self.held_out = held_out.select_evenly(SEARCH_BLOCK_COUNT // 2)
        length, received = blocks.transmitted.shape[1], blocks.received.shape[1]
        latest = min(max(MAX_LAG_USES, received - length), MAX_TAIL_USES, received - 1)
        lags = tuple(range(max(MIN_LAG_USES, 1 - length), latest + 1))
        self.full_layout = FilterLayout(length, received, lags, POWER_FEATURES)

    def fit_filter(self, blocks: ReplayBuffer) -> LinearFit:
        """Fit every lag, then only the significant ones."""
        regression = self._build_regression(self.full_layout, blocks)
        fit = regression.run_em(build_initial_fit(self.full_layout, self.rng), 8)
        lags = regression.find_significant_lags(fit) or (0,)
        layout = replace(self.full_layout, lags=lags, features=LINEAR_FEATURES)
        return self._build_regression(layout, blocks).run_em(fit, 6)

    def estimate_fading_power(self, fit: LinearFit) -> float:
        """The factors' power relative to the noise's, once nonlinearity is accounted for."""
        fit = self._select_better_fit(fit, replace(fit.layout, features=NONLINEAR_FEATURES))
        prediction = fit(to_iq(self.held_out.transmitted))
        return float((prediction.factors**2 / prediction.variance[:, None]).sum(1).mean())

    def has_strong_fading(self, fit: LinearFit, unfaded: LinearFit) -> bool:
        """Whether a few factors explain far more than noise that varies by sample could."""
        residual, total = (each.variance[self.active_mask].mean() for each in (fit, unfaded))
        return bool(0 < 4 * fit.rank <= self.active_mask.sum() and residual < total / 3)

    def select_linear_fit(self, best: LinearFit, extra_factor_count: int = 4) -> LinearFit:
        """The time-invariant filter `best`, or a more general layout that fits better."""
        invariant, lags = replace(best.layout, features=LINEAR_FEATURES), best.layout.lags or ()
        varying = replace(invariant, profiles=min(invariant.received_length, MAX_PROFILE_COUNT))
        layouts = [replace(varying, lags=lags[:1]), replace(varying, lags=lags[:3])]
        for layout in dict.fromkeys([*layouts, replace(invariant, lags=None)]):
            best = self._select_better_fit(best, layout, extra_factor_count)
        return self._select_better_fit(best, replace(best.layout, features=NONLINEAR_FEATURES))

    def fit_without_fading(self) -> LinearFit:
        """A fit without factors, using every lag that affects a sample or its magnitude."""
        blocks = self.sample.select_evenly(get_max_block_count(self.full_layout))
        lags: dict[int, None] = {}
        iq, y = to_iq(blocks.transmitted), self.scaling.apply(blocks.received)
        initial_fit = build_initial_fit(self.full_layout, self.rng, rank=0)
        two_valued = len(np.unique(y[:, 0])) <= 2  # then the magnitude is constant
        for target in (y,) if two_valued else (y, np.abs(y)):
            regression = FactorRegression(self.full_layout, iq, target, self.active_mask)
            fit = regression.run_em(initial_fit, 1)
            lags |= dict.fromkeys(regression.find_significant_lags(fit))
        layout = replace(self.full_layout, lags=tuple(lags) or (0,), features=NONLINEAR_FEATURES)
        return self._build_regression(layout, self.sample).run_em(initial_fit, 1)

    def fit_network(self, start: LinearFit, quantiser: Quantiser | None) -> BlockSurrogate:
        layout = start.layout
        if layout.is_time_invariant:  # it has so few weights that more features cost little
            layout = replace(layout, features=NONLINEAR_FEATURES)
        is_scalar = layout.received_length == 1
        component_count = ONE_SAMPLE_COMPONENT_COUNT if is_scalar else NOISE_COMPONENT_COUNT
        component_count *= quantiser is None  # the noise's shape is unobservable after a quantiser
        model = self.build_surrogate(
            start, layout=layout, flexible=True, quantiser=quantiser, components=component_count
        )
        model.refit_weights(self.training, self.rng, pass_count=10)
        return model

    def build_surrogate(self, fit: LinearFit, **changes: Any) -> BlockSurrogate:
        shape = SurrogateShape(fit.layout, fit.rank, tuple(self.active_mask.tolist()))
        model = BlockSurrogate(replace(shape, **changes), self.scaling, self.seed)
        model.assign_weights(fit, self.training)
        return model

    def _build_regression(self, layout: FilterLayout, blocks: ReplayBuffer) -> FactorRegression:
        return build_regression(layout, blocks, self.scaling, self.active_mask)

    def _select_better_fit(
        self, best: LinearFit, layout: FilterLayout, extra_factor_count: int = 0
    ) -> LinearFit:
        if not is_identifiable(layout, len(self.sample)):
            return best
        regression = self._build_regression(layout, self.sample)
        fit = regression.run_em(best, 4)
        if extra_factor_count:
            fit = regression.run_em(fit.add_factors(extra_factor_count, self.rng), 20)
        transmitted = to_iq(self.held_out.transmitted)
        y = self.scaling.apply(self.held_out.received) * self.active_mask
        densities = (each(transmitted).log_density(y) for each in (fit, best))
        return fit if self.is_better(*densities) else best

    def is_better(self, log_density: FloatArray, reference: FloatArray) -> bool:
        """Whether held-out blocks' `log_density` [N] is significantly above the `reference`."""
        return self.held_out.compute_z_score(log_density - reference) > thresholds.GENERAL_MODEL_Z
