"""A table of symbols, and a receiver that is fitted to known frames by least squares."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.units import Blocks, Floats, Messages
from e2e_keras.models.branches import split_branches
from e2e_keras.models.power import limit_complex_power
from e2e_keras.schemes.single_carrier.modems.classical.demapper import GaussianDemapper
from e2e_keras.schemes.single_carrier.modems.classical.equaliser import Equaliser
from e2e_keras.schemes.single_carrier.modems.classical.fades import FadingEqualiser
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transceivers.validation import validate_blocks, validate_messages

MAX_TAP_COUNT, SYMBOLS_PER_TAP = 512, 64  # more taps than that would mostly fit noise
LLR_SCALES = 2.0 ** np.arange(-3, 1.51, 1 / 16)
LLR_LIMITS = np.array([16, 12, 10, 8, 7, 6, 5, 4, 3, 2])
STEPS_PER_NAT, MAX_MARGIN_NATS = 8, 64  # of the histogram that chooses among them
EDGE_PRIOR = 8  # the weight, in frames, of the prior that edge symbols are no noisier


class KnownFrames(NamedTuple):
    messages: Messages  # [N, frame]
    received: Blocks  # [N, samples]


def limit_table(table: Blocks, settings: Settings) -> Blocks:
    """Symbols [2**bits, uses] within the mean energy and the peak. It never amplifies."""
    return limit_complex_power(table, replace(settings, pilots=0, power="average"))


def build_frames(table: Blocks, messages: Messages, settings: Settings) -> Blocks:
    """[batch, L]: `messages` [batch, frame] as rows of a `limit_table`, after the pilots."""
    symbols = table[messages].reshape(len(messages), settings.symbol_count)
    if settings.power == "block":
        return limit_complex_power(symbols, settings)
    return np.hstack([np.ones((len(messages), settings.pilots), np.complex64), symbols])


class ClassicalFrameTransceiver(Transceiver):
    """Sends a `limit_table`, and is fitted to `known` frames of it at one SNR.

    `target_table` is the constellation to be received, if `table` is predistorted. `receiver` is
    "linear", "Volterra" or "pilot-only". On a fading link, the first two refine the pilots' channel
    estimate from the whole frame. "pilot-only" is the linear receiver without that step.
    """

    def __init__(
        self,
        settings: Settings,
        profile: ChannelProfile,
        table: Blocks,
        known: KnownFrames,
        receiver: str = "linear",
        target_table: Blocks | None = None,
    ) -> None:
        self.settings, self.profile, self.table = settings, profile, table
        self.bits, self.frame, self.length = settings.bits, settings.frame, settings.length
        self.received_length, self.refined = known.received.shape[1], receiver != "pilot-only"
        self.received_slice, self.fading = profile.get_received_slice(settings), None
        target_table = table if target_table is None else target_table
        self.level = float(np.sqrt(np.mean(np.abs(target_table) ** 2)))
        if profile.fades:
            frames = build_frames(target_table, known.messages, settings)
            samples = self._standardise_samples(known.received)
            self.fading = FadingEqualiser(frames, samples, target_table, settings.pilots, profile)

        messages = known.messages[:, self.received_slice]
        symbols = (target_table / self.level)[messages].reshape(len(messages), -1)
        delay = 0 if profile.fades else profile.delay
        first = settings.pilots + self.received_slice.start * settings.uses + delay
        self.data_slice = slice(first, first + symbols.shape[1])
        samples, noise, flip_probability = self._remove_fading(known.received)
        taps = min(MAX_TAP_COUNT, symbols.size // SYMBOLS_PER_TAP) // (2 * samples.shape[2])
        span = 3 * profile.memory + 2 * bool(profile.memory)
        half_window = min(span, taps // 2, settings.symbol_count)
        arguments = samples, self.data_slice, symbols, np.reciprocal(noise), half_window
        self.equaliser = Equaliser(*arguments)
        if receiver == "Volterra":
            self.equaliser = Equaliser(*arguments, self.equaliser)

        points = self.equaliser(samples)
        self.edge_noise = _estimate_edge_noise(np.abs(points - symbols) ** 2 / noise, half_window)
        demapper = GaussianDemapper.from_table(target_table / self.level)
        self.demapper = demapper.fit_points(points, noise * self.edge_noise, messages)
        llr = _clip_llrs(self.demapper.llr(points, noise * self.edge_noise), flip_probability)
        self.scale, self.limit, loss = _calibrate_llrs(compute_llr_margins(llr, messages))
        # The GMI in bits per message on the fitted frames, for comparing constellations.
        self.information = self.bits * (1 - loss)

    def encode(self, messages: ArrayLike) -> Blocks:
        validated = validate_messages(messages, self.bits, self.frame)
        return build_frames(self.table, validated, self.settings)

    def llr(self, received: ArrayLike) -> Floats:
        """[batch, frame, bits]. A message delayed beyond the link's output has LLRs of 0."""
        blocks = validate_blocks(received, self.received_length)
        llr = np.zeros((len(blocks), self.frame, self.bits), np.float32)
        if len(blocks):
            samples, noise, flip_probability = self._remove_fading(blocks)
            raw = self.demapper.llr(self.equaliser(samples), noise * self.edge_noise)
            raw = _clip_llrs(raw, flip_probability)
            llr[:, self.received_slice] = np.clip(self.scale * raw, -self.limit, self.limit)
        return llr

    def _standardise_samples(self, received: Blocks) -> NDArray:
        samples = split_branches(received, self.profile.output_shape, self.profile.branches)
        return (samples - complex(*self.profile.offset)) / self.profile.scale

    def _remove_fading(self, received: Blocks) -> tuple[NDArray, Floats, Floats | None]:
        """Samples [batch, instants, branches] without fading, noise and flip probabilities."""
        samples = self._standardise_samples(received)
        if not self.fading:
            return samples, np.ones(samples[:, self.data_slice, 0].shape, np.float32), None
        symbols, noise, flip_probability = self.fading(samples, self.refined)
        noise = noise[:, self.data_slice] / self.level**2
        return symbols[..., None] / self.level, noise, flip_probability


def _estimate_edge_noise(errors: Floats, half_window: int) -> np.ndarray:
    """[symbols]: noise ratio of `half_window` symbols at each end, from `errors` [N, symbols]."""
    ratios = (errors.sum(0) / (errors.mean() + 1e-12) + EDGE_PRIOR) / (len(errors) + EDGE_PRIOR)
    inner = slice(half_window, len(ratios) - half_window)
    ratios[inner] = ratios[inner].mean() if ratios[inner].size else 1
    return ratios


def _clip_llrs(llr: Floats, flip_probability: Floats | None) -> Floats:
    """Clip `llr` to the confidence allowed by `flip_probability`."""
    if flip_probability is None:
        return llr
    flip_probability = flip_probability.clip(1e-20, 0.5)
    limit = np.log((1 - flip_probability) / flip_probability)
    return llr.clip(-limit, limit)


def _calibrate_llrs(margins: Floats) -> tuple[float, float, float]:
    """The LLR scale and clipping limit that maximise the GMI, and the loss per bit with them.

    An equaliser's residual error is not Gaussian, so LLRs from distances alone are miscalibrated.
    """
    steps = np.rint(margins.clip(-MAX_MARGIN_NATS, MAX_MARGIN_NATS).ravel() * STEPS_PER_NAT)
    bins = steps.astype(int) + MAX_MARGIN_NATS * STEPS_PER_NAT
    counts = np.bincount(bins)
    occupied = np.flatnonzero(counts)
    values = np.bincount(bins, margins.ravel())[occupied] / counts[occupied]
    limits = LLR_LIMITS[:, None, None]
    losses = (
        compute_bit_loss((LLR_SCALES[:, None] * values).clip(-limits, limits)) @ counts[occupied]
    )
    limit, scale = np.unravel_index(losses.argmin(), losses.shape)
    return float(LLR_SCALES[scale]), float(LLR_LIMITS[limit]), float(losses.min() / margins.size)
