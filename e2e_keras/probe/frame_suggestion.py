"""Suggest frame settings from the blocks that a short-block run has stored."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.core.regression import stack_delayed_blocks
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError
from e2e_keras.probe.rate import choose_frame_shape
from e2e_keras.probe.stream_fit import fit_stream, shift_stream, split_antennas
from e2e_keras.schemes.single_carrier.surrogate.sounding import count_branches
from e2e_keras.settings import Settings

MIN_USE_COUNT, TARGET_SAMPLE_COUNT = 2**10, 2**15
MAX_ADVANCE_USES, MAX_DELAY_USES = 8, 16  # the range of path delays that is searched
MAX_TAIL_USES = 64  # by which the link's output may be longer than its input
INTERFERENCE_RATIO = 0.9  # blocks interfere if a stream model's relative residual is below this
MIN_UNFADED_RATE = 3  # bits per use; in blocks of one use, fading looks like noise and gives less
MIN_FLAT_FADING_USES = 4  # that a block needs to distinguish flat fading from varying multipath
MAX_RATE_RATIO = 2  # of the link's rate to the run's, above which frames are suggested


class StoredCall(Protocol):
    """One call of the link, as a run's journal stores it."""

    @property
    def sent(self) -> Blocks: ...  # [batch, L]
    @property
    def snr_db(self) -> float: ...
    @property
    def received(self) -> Blocks: ...  # [batch, L'] or [batch, K, L']


def suggest_frame_settings(
    settings: Settings, link: Link, calls: Iterable[StoredCall]
) -> dict[str, int] | None:
    """The `bits`, `uses`, `pilots` and `frame` to suggest, or None.

    A link suits frames if it is stable over one, and if it also has inter-block interference,
    supports far more than the run's rate, or supports less, so that an outer code is needed.

    Nothing is sent, and `link` may be closed. `calls` are the run's own, oldest first. Only the
    first few are read, so pass a generator.
    """
    fading = link.statistics
    if settings.message_shape:
        return None
    if (
        fading
        and fading.tap_variance
        and (fading.per_symbol or fading.taps > 1 or settings.length == 1)
    ):
        return None
    selected = _select_calls(settings, link, calls)
    if sum(call.sent.size for call in selected) < MIN_USE_COUNT:
        return None
    max_block_count = -(-TARGET_SAMPLE_COUNT // selected[0].received[0].size)  # per call
    batches = [call.sent[:max_block_count] for call in selected]
    transmitted = np.concatenate(batches)
    received = np.concatenate([call.received[:max_block_count] for call in selected])
    call_indices = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
    try:
        branch_count = count_branches(received.shape[1:], settings.length)
    except UserError:  # frames do not support this output shape
        return None
    samples = split_antennas(received, received.shape[1:], branch_count)
    tail = samples.shape[2] - settings.length
    if tail > MAX_TAIL_USES:
        return None

    max_lag = settings.length - 1
    lags = np.arange(-min(MAX_ADVANCE_USES, max_lag), min(MAX_DELAY_USES, max_lag) + tail + 1)
    fit, interferes = (
        fit_stream(stack_delayed_blocks(transmitted, lags, samples.shape[2]), lags, samples),
        False,
    )
    if not tail:
        lags = np.arange(-MAX_ADVANCE_USES, MAX_DELAY_USES + 1)
        stream_fit = fit_stream(shift_stream(transmitted, lags, call_indices), lags, samples)
        if stream_fit.noise_power < INTERFERENCE_RATIO * fit.noise_power:
            fit, interferes = stream_fit, True
    shape = choose_frame_shape(fit)
    # A drift that is measurable within a short block is too large for a frame.
    if shape is None or fit.drift_power:
        return None
    may_hide_fading = settings.length == 1 and not (interferes or fading)
    if may_hide_fading and shape.bits_per_use < MIN_UNFADED_RATE:
        return None
    if fit.has_fading and settings.length < MIN_FLAT_FADING_USES and not fading:
        return None
    rate = settings.bits / settings.length
    is_rate_matched = rate <= shape.bits_per_use <= MAX_RATE_RATIO * rate
    return shape.settings if interferes or not is_rate_matched else None


def _select_calls(settings: Settings, link: Link, calls: Iterable[StoredCall]) -> list[StoredCall]:
    """The earliest calls, whose blocks vary most, from the middle of the training SNRs."""
    low, high = settings.snr_range
    selected, sample_count = [], 0
    for call in calls:
        if not link.takes_snr or abs(call.snr_db - settings.middle_snr_db) <= (high - low) / 4:
            selected.append(call)
            sample_count += call.received.size
            if sample_count >= TARGET_SAMPLE_COUNT and len(selected) > 1:
                break
    return selected
