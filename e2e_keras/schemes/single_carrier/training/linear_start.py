"""Initialise a frame's receiver as a least-squares equaliser."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras
from e2e_keras.core.regression import solve_least_squares
from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.schemes.single_carrier.networks.layers import Neighbours
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import GAIN_STEP_COUNT, MAX_EQUALISER_USES
from e2e_keras.schemes.single_carrier.surrogate.model import estimate_gains
from e2e_keras.schemes.single_carrier.training.segments import Segments
from e2e_keras.settings import Settings

PRIOR_MESSAGE_COUNT = 2  # weight of each centre's prior, since some messages may not occur
MIN_RELATIVE_VARIANCE = 0.25  # of the noisiest axis's, since another axis may be unused


def fit_linear_receiver(
    receiver: keras.Model,
    table: Blocks,
    segments: Segments,
    settings: Settings,
    profile: ChannelProfile,
) -> None:
    """Set an untrained `receiver` for the `table` [M, uses], from `segments` of it."""
    messages, transmitted, samples = (
        segments.messages,
        segments.transmitted[:, settings.pilots :],
        segments.aligned[:, 1:],
    )
    gain_power: np.ndarray = np.ones((len(transmitted), 1, 1), np.float32)  # each segment's weight
    if profile.fades:
        gains = from_iq(estimate_gains(samples, transmitted[:, :, None]))
        gain_power = np.sum(np.abs(gains) ** 2, 2, keepdims=True) + 1e-6
        samples = to_iq(from_iq(samples) * gains.conj() / gain_power)

    rows, targets = (each.reshape(*messages.shape, -1) for each in (samples, transmitted))
    window = Neighbours(profile.compute_half_window(MAX_EQUALISER_USES, settings.uses))(
        rows
    ).numpy()
    window = np.concatenate([window, np.ones_like(window[..., :1])], -1)
    weighted = ((gain_power**0.5 * each).reshape(messages.size, -1) for each in (window, targets))
    taps = solve_least_squares(*weighted).astype(np.float32)
    receiver.get_layer("equaliser").set_weights([taps[:-1], taps[-1]])

    points = window @ taps
    centres = _estimate_centres(points, messages, gain_power / gain_power.mean(), table)
    receiver.get_layer("demapper").centres.assign(centres)
    variance = np.mean(gain_power * (points - centres[messages]) ** 2, (0, 1))
    noise = 2 * np.maximum(variance, MIN_RELATIVE_VARIANCE * variance.max() + 1e-6)
    if profile.fades:
        _initialise_gain_estimator(
            receiver, gains, table.mean() * transmitted.shape[1], noise.mean(), settings.pilots
        )
        noise /= noise.mean()
    for layer in receiver.layers:
        if layer.name in ("trial_precision", "final_precision"):
            layer.bias.assign(-np.log(noise))


def _estimate_centres(
    points: NDArray, messages: NDArray, weights: NDArray, table: Blocks
) -> NDArray:
    """[M, axes]: the weighted mean of the `points` [N, n, axes] of each message."""
    symbols = to_iq(table).reshape(len(table), -1)
    gain = np.sum(points * symbols[messages]) / np.sum(symbols[messages] ** 2)
    totals, counts = (
        PRIOR_MESSAGE_COUNT * gain * symbols,
        np.full((len(table), 1), PRIOR_MESSAGE_COUNT, "f"),
    )
    np.add.at(totals, messages, weights * points)
    np.add.at(counts, messages, weights)
    return totals / counts


def _initialise_gain_estimator(
    receiver: keras.Model, gains: NDArray, symbol_sum: complex, noise: float, pilots: int
) -> None:
    """From real gains [N, 1, branches], a segment's expected sum, and a branch's noise power.

    Each source of the first gain estimate is weighted by its precision, relative to the pilots'.
    """
    get_layer, share = receiver.get_layer, 1 / max(pilots, 1)
    first = get_layer("first_gains")
    first.mean_gain.assign(to_iq(share * gains.mean((0, 1)) * noise / (gains.var((0, 1)) + 1e-3)))
    first.mean_symbol.assign(to_iq([share * symbol_sum * noise / (1 + noise)])[0])
    first.log_noise.assign(np.log(noise))
    for step in range(
        GAIN_STEP_COUNT + 1
    ):  # the error of the gain counts as noise, less at each step
        get_layer(f"combine_{step}").log_mix.assign(np.log([0.5, 0.5 * noise, 0.05 / 4**step]))
    for step in range(GAIN_STEP_COUNT):
        get_layer(f"gains_{step}").pilot_weight.assign(pilots)
    for name in ["trial_level", "final_level", *(f"precision_{n}" for n in range(GAIN_STEP_COUNT))]:
        kernel = np.zeros(get_layer(name).kernel.shape, np.float32)
        kernel[0] = 1  # the precision is the SNR that `Combine` gives
        get_layer(name).kernel.assign(kernel)
