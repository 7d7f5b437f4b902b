"""Detects links whose noise repeats, which would make measured error rates wrong.

Noise is *restarted* if every call gets the same sequence, and *pooled* if it is drawn from a stored
buffer. A check makes two *signal* calls at normal power, and two *noise* calls whose input is
negligible. The signal calls send different blocks, because distortion that the input determines,
such as a speech codec's, would otherwise look like restarted noise.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from e2e_keras.core.regression import solve_least_squares
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError

REPEATED_NOISE_WARNING = (
    "its noise repeats, so rare errors never occur and low error rates will be wrong"
)
RESTARTED_NOISE_ADVICE = (
    "every call gets the same noise; draw it from the rng or seed that the link is given, or "
    "from one generator that is made outside the call"
)
POOLED_NOISE_ADVICE = (
    "the same values recur, as from a stored pool or buffer; draw new noise for every sample (in "
    "GNU Radio, add a Noise Source in place of channel_model's noise or a Fast Noise Source)"
)

MIN_CHECK_BLOCKS, MAX_CHECK_BLOCKS = 64, 1024  # in a check; a smaller one could detect nothing
PATTERN_USES = 8  # the period of a test frame
MIN_SIGNAL_USES, MIN_NOISE_USES = 256, 1024  # in one call of frames
MAX_FRAME_SAMPLES = 2**13  # examined in each received frame
NOISE_CALL_GAIN = 1e-15  # far below any noise; exact zeros would break a link that normalises
ROUNDING_TOLERANCE = 1e-5  # relative to the amplitude
MIN_CALL_SAMPLES = 24  # with fewer, a filter's transient is indistinguishable from noise
MAX_PREDICTOR_ORDER = 32  # blocks
MIN_PREDICTION_ERROR = 0.4  # of noise, relative to its power
MIN_EVIDENCE_NATS = 25  # calls agree this well by chance about once in e**25
MIN_RECURRING_VALUES = 20
MAX_STATE_COUNT = 16  # a link may choose among a few gains or phases, which recur but are not noise

SendFunction = Callable[[Blocks], Blocks]


def round_check_size(blocks: int) -> int:
    """How many blocks a check sends if it may send up to `blocks`."""
    return blocks // 4 * 4 if blocks >= MIN_CHECK_BLOCKS else 0


def choose_check_size(share: int) -> int:
    """How many blocks a check sends if its share of the budget is `share` blocks."""
    return round_check_size(min(max(share, MIN_CHECK_BLOCKS), MAX_CHECK_BLOCKS))


def count_check_frames(length: int) -> int:
    """How many frames of `length` uses `check_frame_noise` sends."""
    return 2 * (_count_frames(MIN_SIGNAL_USES, length) + _count_frames(MIN_NOISE_USES, length))


def make_repeated_noise_error(cause: str) -> LinkError:
    return LinkError(f"the link's noise repeats, so error rates would be wrong: {cause}")


def check_block_noise(send: SendFunction, block: Blocks, blocks: int) -> None:
    """Raise `LinkError` if `diagnose_repeated_noise` finds a cause."""
    if cause := diagnose_repeated_noise(send, block, blocks):
        raise make_repeated_noise_error(cause)


def diagnose_repeated_noise(send: SendFunction, block: Blocks, blocks: int) -> str | None:
    """Text that says how the noise repeats and how to fix it, or None if it is fresh.

    `send` makes one call of the link with a new seed, from complex64 [batch, L] to [batch, L'].
    The 4 calls hold copies of `block` [L] or of a scrambled version.
    """
    if not round_check_size(blocks):
        return None
    sent = np.tile(block, (blocks // 4, 1)).astype(np.complex64)
    signal, noise = [send(sent), send(_scramble_blocks(sent))], _receive_noise(send, sent)
    if _is_restarted(*signal) or (len(noise) == 2 and _is_restarted(*noise)):
        return RESTARTED_NOISE_ADVICE
    return POOLED_NOISE_ADVICE if noise and _is_pooled_noise(noise) else None


def check_frame_noise(send: SendFunction, length: int) -> None:
    """`check_block_noise` for frames of `length` uses. `send` returns [batch, *output_shape].

    Each frame repeats a short pattern, so its output can be split into many short blocks.
    """
    chirp = np.exp(1j * np.pi * np.arange(PATTERN_USES) ** 2 / PATTERN_USES).astype(np.complex64)
    sent = np.tile(np.resize(chirp, length), (_count_frames(MIN_NOISE_USES, length), 1))
    signal = sent[: _count_frames(MIN_SIGNAL_USES, length)]
    outputs = [send(signal), send(_scramble_blocks(signal)), *_receive_noise(send, sent)]
    sample_count = outputs[0].shape[-1]
    width = min(PATTERN_USES, length) * max(sample_count // length, 1)
    by_antenna = [each.reshape(len(each), -1, sample_count).swapaxes(0, 1) for each in outputs]
    for antenna_outputs in zip(*by_antenna, strict=True):
        calls = [frames[:, :MAX_FRAME_SAMPLES] for frames in antenna_outputs]
        first, second, *noise = (_split_frames(_subtract_pairs(each), width) for each in calls)
        # Signal calls must be nearly equal: a fixed pattern in a frame would also correlate.
        is_equal = np.linalg.norm(first - second) < 0.1 * np.linalg.norm(first)
        if (is_equal and _is_noisy(first)) or (len(noise) == 2 and _is_restarted(*noise)):
            raise make_repeated_noise_error(RESTARTED_NOISE_ADVICE)
        noise_blocks = [_split_frames(each, width) for each in calls[2:]]
        if noise and _is_noisy(noise[0]) and _is_pooled_noise(noise_blocks):
            raise make_repeated_noise_error(POOLED_NOISE_ADVICE)


def is_pooled_stream(noise: Blocks) -> bool:
    """Whether a stream's output `noise` [n], while nothing is sent, comes from a pool."""
    return has_recurring_values(noise[:, None]) and _is_noisy(
        noise[-4096:, None]
    )  # a tone recurs too


def is_unquantised(outputs: list[Blocks]) -> bool:
    """Whether the noise in these outputs is unquantised, so that values should not recur."""
    axis = np.concatenate(outputs).real
    tie_count = axis.size - len(np.unique(axis))
    max_tie_count = 2 + axis.size**2 / 2**21  # float32 rounding causes some ties
    return axis.size >= 2**10 and tie_count <= max_tie_count and _is_noisy(outputs[-1])


def has_recurring_values(noise: np.ndarray) -> bool:
    """Whether values of `noise` [batch, L'] recur far more often than quantisation explains."""
    axis = max(noise.real, noise.imag, key=np.std)
    is_complex = min(noise.real.std(), noise.imag.std()) > ROUNDING_TOLERANCE * axis.std()
    values, counts = np.unique(noise if is_complex else axis, return_counts=True)
    if len(values) <= MAX_STATE_COUNT * max(noise.shape[1], 8):
        return False
    recurring_count = int(np.sum(counts > 1))
    if is_complex:
        # Shuffling Q against I keeps the ties due to a quantiser, but removes those due to a pool.
        shuffled = noise.real + 1j * np.random.default_rng(0).permuted(noise.imag, axis=0)
        observed, expected = noise.size - len(values), noise.size - len(np.unique(shuffled))
    else:
        observed, expected = recurring_count, _count_adjacent_levels(values)
    # After a quantiser, values near the mean recur most. In a pool, all recur equally often.
    repeats = (counts[np.argsort(np.abs(values - values.mean()))] if is_complex else counts) - 1
    bin_means = [part.mean() for part in np.array_split(repeats, 12)]
    tail_mean = bin_means[-1] if is_complex else min(bin_means[0], bin_means[-1])
    return bool(
        recurring_count > MIN_RECURRING_VALUES
        and observed > MIN_RECURRING_VALUES + 3 * expected
        and tail_mean > 0.5 * repeats.mean()
    )


def _count_frames(use_count: int, length: int) -> int:
    """An even number of frames of `length` uses that hold at least `use_count`."""
    return 2 * -(-use_count // (2 * length))


def _scramble_blocks(blocks: Blocks) -> Blocks:
    """`blocks` [batch, L] rotated by one use, with Thue-Morse signs. The amplitudes are kept."""
    rotated = np.roll(blocks, 1, axis=1)
    return np.where(np.bitwise_count(np.arange(blocks.shape[1])) % 2, -rotated, rotated)


def _receive_noise(send: SendFunction, sent: Blocks) -> list[Blocks]:
    """The outputs of up to two noise calls. With no signal, fading cannot mask repeated noise."""
    outputs = []
    for _ in range(2):
        with suppress(LinkError):  # some links need a signal to lock on to
            outputs.append(send(NOISE_CALL_GAIN * sent))
    return outputs


def _subtract_pairs(frames: Blocks) -> Blocks:
    """Differences within pairs of `frames` [N, L'], which cancel what all frames share."""
    first, second = frames[::2].astype(complex), frames[1::2].astype(complex)
    energies = np.vecdot(first, first).real * np.vecdot(second, second).real
    is_scaled_copy = np.abs(np.vecdot(first, second)) ** 2 >= (1 - ROUNDING_TOLERANCE**2) * energies
    is_significant = np.abs(second - first) > ROUNDING_TOLERANCE * np.abs(frames).mean()
    return np.where(is_significant & ~is_scaled_copy[:, None], second - first, 0)


def _split_frames(frames: Blocks, width: int) -> Blocks:
    """`frames` [N, L'] as blocks of up to `width` samples."""
    width = min(width, frames.shape[1])
    return frames[:, : frames.shape[1] // width * width].reshape(-1, width)


def _is_pooled_noise(outputs: list[Blocks]) -> bool:
    noise = np.concatenate(outputs)
    # A sample-and-hold makes values recur too, but only in adjacent columns.
    is_held = np.append(False, (noise[:, 1:] == noise[:, :-1]).all(0))
    return _is_noisy(outputs[0]) and has_recurring_values(noise[:, ~is_held])


def _is_noisy(received: Blocks) -> bool:
    """Whether the outputs [batch, L'] for one repeated block vary unpredictably.

    A filter's transient, a frequency offset or a tone varies too, but can be predicted.
    """
    residuals = _subtract_median(received)
    norms = np.linalg.norm(residuals, axis=1, keepdims=True)
    upper_quartile = np.quantile(norms, 0.75)
    rounding_error = ROUNDING_TOLERANCE * np.linalg.norm(received, axis=1).mean()
    if received.size < MIN_CALL_SAMPLES or upper_quartile <= rounding_error:
        return False
    residuals /= np.maximum(norms, 3 * upper_quartile)  # so that a few impulses do not decide
    order = max(min(len(residuals) // 4, residuals.size // 8, MAX_PREDICTOR_ORDER), 1)
    windows = sliding_window_view(residuals, order + 1, axis=0)
    windows = (windows - windows.mean(0)).reshape(-1, windows.shape[-1])
    past, present = windows[:, :-1], windows[:, -1]
    error = present - past @ solve_least_squares(past, present)
    power = np.var(residuals, axis=0).mean()
    return bool(np.mean(np.abs(error) ** 2) > MIN_PREDICTION_ERROR * power)


def _is_restarted(first: Blocks, second: Blocks) -> bool:
    """Whether two calls [batch, L'] have the same noise, beyond the ties of a quantiser."""
    return (_is_identical(first, second) or _is_correlated(first, second)) and _is_noisy(first)


def _is_identical(first: Blocks, second: Blocks) -> bool:
    _, indices, counts = np.unique(
        np.concatenate([first, second]), axis=0, return_inverse=True, return_counts=True
    )
    information = -np.log(counts[indices] / counts.sum()).reshape(2, -1).mean(0)
    # Not every block need match: a filter may carry the end of one call into the next.
    evidence = information[(first == second).all(1)].sum()
    return bool(evidence > max(MIN_EVIDENCE_NATS, 0.75 * information.sum()))


def _is_correlated(first: Blocks, second: Blocks) -> bool:
    """Whether most of the noise agrees. Only phases count, so an impulse cannot decide.

    Each column may have its own phase, so repeated fades are found although the inputs differ.
    """
    left, right = (np.sign(_subtract_median(each)) for each in (first, second))
    count = max(int(np.count_nonzero(left)), int(np.count_nonzero(right)), 1)
    correlation = np.abs(np.vecdot(left.T, right.T)).sum() / count
    return bool(correlation > 0.6 and count * correlation**2 > 2 * MIN_EVIDENCE_NATS)


def _subtract_median(received: Blocks) -> np.ndarray:
    """Each row of `received` [batch, L'] minus the median row."""
    received = received.astype(complex)
    return received - np.median(received.real, 0) - 1j * np.median(received.imag, 0)


def _count_adjacent_levels(values: np.ndarray) -> int:
    """How many sorted, distinct `values` are one step apart. This bounds a quantiser's ties."""
    gaps = np.diff(values)
    segments = np.array_split(gaps, max(len(gaps) // 256, 16))  # the step may vary with the level
    return int(sum(np.sum(segment < 1.5 * segment.min()) for segment in segments))
