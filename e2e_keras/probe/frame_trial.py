"""Send trial frames, since only a long block shows whether gain and multipath stay constant."""

from dataclasses import dataclass

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds
from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError, UserError
from e2e_keras.probe.rate import (
    FADING_FRAME_USES,
    LONG_FRAME_USES,
    FrameShape,
    choose_frame_shape,
)
from e2e_keras.probe.stream_fit import StreamFit, fit_stream, split_antennas
from e2e_keras.schemes.single_carrier.surrogate.sounding import (
    count_branches,
    estimate_channel_profile,
)

TRIAL_USES = 2**16
CALL_COUNT = 32  # per trial, since a link may draw its gain only once per call
LAG_MARGIN_USES = 6  # on each side of the detected paths
MAX_FIT_SIZE = 2**21  # samples times lags
MIN_FRAME_COUNT = 16  # in a fit


@dataclass(frozen=True)
class FrameTrial:
    shape: FrameShape | None
    rejection_reason: str | None  # why frames are not suggested, as a clause
    uses_sent: int


def run_frame_trial(link: Link, snr_db: float) -> FrameTrial:
    """Send long frames, and then short ones if the link fades or the long ones were rejected."""
    shape, reason, uses_sent = None, None, 0
    for length in (LONG_FRAME_USES, FADING_FRAME_USES):
        uses_sent += TRIAL_USES
        metered = MeteredLink(link)
        try:
            fit = _fit_frames(*_send_frames(metered, snr_db, length), metered.spec.output_shape)
        except (LinkError, UserError) as error:
            reason = f"a block of {length:,} uses failed: {error}"
            break
        shape = (fit and choose_frame_shape(fit, length)) or shape
        if shape and shape.frame * shape.uses > FADING_FRAME_USES:
            break
        reason = _describe_rejection(fit)
    return FrameTrial(shape, None if shape else reason, uses_sent)


def _send_frames(link: MeteredLink, snr_db: float, length: int) -> tuple[Blocks, Blocks]:
    """Frames of unit mean energy, and the link's output for them."""
    # Symbols uniform on a disc, like a learned constellation, lack a Gaussian's rare peaks.
    rng = seeds.create_generator(0, "probe frames", length)
    power, cycles = rng.random((2, TRIAL_USES // length, length))
    transmitted = (np.sqrt(2 * power) * np.exp(2j * np.pi * cycles)).astype(np.complex64)
    received = [
        link.send_blocks(batch, snr_db, seeds.derive_seed(0, "probe frames", length, call_index))
        for call_index, batch in enumerate(np.split(transmitted, CALL_COUNT))
    ]
    return transmitted, np.concatenate(received)


def _fit_frames(
    transmitted: Blocks, received: Blocks, output_shape: tuple[int, ...]
) -> StreamFit | None:
    """None if the trainer would find no path, or the delay spread is too long for the frame."""
    length = transmitted.shape[1]
    branch_count = count_branches(output_shape, length)
    try:
        profile = estimate_channel_profile(transmitted, received, output_shape, 0)
    except UserError:
        return None
    half_window = profile.memory + LAG_MARGIN_USES
    lags = profile.delay + np.arange(-half_window, half_window + 1)
    # The ends of a frame may hold echoes of its neighbours.
    inner = slice(max(lags[-1], 0), length + min(lags[0], 0))
    if inner.stop - inner.start < length // 4:
        return None
    frame_count = max(MAX_FIT_SIZE // (length * len(lags) * branch_count), MIN_FRAME_COUNT)
    samples = split_antennas(received[:frame_count], output_shape, branch_count)[:, :, inner]
    return fit_stream(
        stack_delayed_blocks(transmitted[:frame_count], lags)[..., inner], lags, samples
    )


def _describe_rejection(fit: StreamFit | None) -> str:
    if fit is None or not (fit.drift_power or fit.varying_echo_power):
        return "too little of the link's output is explained by the symbols sent"
    if fit.drift_power > fit.varying_echo_power:
        return "the gain or phase changes within a frame"
    return "the echoes change from frame to frame"
