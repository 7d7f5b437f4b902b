"""Layered belief propagation in fixed point, with one codeword in each SIMD lane.

A lane takes the next codeword as soon as its own is finished, so slow ones do not delay others.
`posteriors` are the LLRs of the bits, and `messages` go from the checks to the bits.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes.ldpc import scaling
from e2e_keras.codes.ldpc.simd import (
    LANE_COUNT,
    absolute,
    add_saturating,
    broadcast_scalar,
    load_row,
    maximum,
    minimum,
    select_negative,
    store_row,
    subtract_saturating,
)
from e2e_keras.runtime.kernels import compile_kernel

MAX_ITERATIONS = 50  # in one attempt
# A bit is in at most 30 checks, so its posterior stays below 31·MAX_MESSAGE, within int16.
MAX_MESSAGE = 30 * scaling.STEPS_PER_NAT
# Checks can overrule a channel LLR within these limits. The higher applies once the gain rises.
MAX_FIRST_LLR, MAX_LLR = 10.0, 16.0
# log(1 + exp(−x)) is close to (3.3 − x)²/16 up to x = 3.3, and to 0 from there.
CORRECTION_RANGE, CORRECTION_SHIFT = 106, 9
# A check whose inputs have box-plus t has odd parity with probability near (1 − t/4)²/2, if the
# gain is right. Checks in this range of t are compared with that.
MIN_CONFLICT, MAX_CONFLICT = scaling.STEPS_PER_NAT // 2, 4 * scaling.STEPS_PER_NAT
MAX_SAMPLED_CHECKS = 640  # keeps the sums within uint16
CALIBRATION_ITERATIONS = 8  # after these, cycles in the graph bias the comparison
# A gain that is wrong by the first factor ends an attempt once it is measured. One that is wrong by
# the second earns a last attempt if this one fails.
ABORT_FACTOR, RETRY_FACTOR, MAX_ATTEMPTS = 1.35, 1.1, 6
MIN_ABORT_CHECKS = 400  # in a smaller graph, the cycles are too short to abort on a measurement


@numba.njit
def _compute_box_plus(a: Any, b: Any) -> Any:
    """The |LLR| of the XOR of two bits, from their own |LLR|s."""
    low, high, limit = minimum(a, b), maximum(a, b), broadcast_scalar(CORRECTION_RANGE)
    near, far = subtract_saturating(limit, high - low), subtract_saturating(limit, high + low)
    return low - ((near - far) * (near + far) >> broadcast_scalar(CORRECTION_SHIFT))


@numba.njit
def _compute_conflict(total: Any, signs: Any) -> tuple[Any, Any]:
    """A check's box-plus `total` if its parity is odd, and that value's mean, in half steps."""
    limit, shift = broadcast_scalar(MAX_CONFLICT), broadcast_scalar(7)
    zero = broadcast_scalar(0)
    total = select_negative(total - broadcast_scalar(MIN_CONFLICT) | limit - total, zero, total)
    expected = total * ((limit - total) * (limit - total) >> shift) >> shift
    return select_negative(signs, total + total, zero), expected


@numba.njit(inline="always")
def _update_incoming(
    edge: int, bits: NDArray, posteriors: NDArray, messages: NDArray, mask: Any
) -> Any:
    """Replace the edge's message by the one from its bit to its check, and return that."""
    incoming = load_row(posteriors, bits[edge]) - (load_row(messages, edge) & mask)
    store_row(messages, edge, incoming)
    return incoming


@numba.njit
def _run_iteration(
    offsets: NDArray, bits: NDArray, posteriors: NDArray, messages: NDArray, mask: Any
) -> tuple[Any, Any]:
    """Update all checks. Lanes where `mask` is 0 start with messages of zero.

    This is the approximate min* rule, which takes a third of the exact rule's work. A check sends
    its least reliable bit the exact message, and all others the box-plus of all its inputs.
    Returns the sums of `_compute_conflict` over evenly spaced checks.
    """
    observed_sum = expected_sum = zero = broadcast_scalar(0)
    limit = broadcast_scalar(MAX_MESSAGE)
    sampled_check, stride = 0, len(offsets) // MAX_SAMPLED_CHECKS + 1
    for check in range(np.uint32(len(offsets) - 1)):
        # Every check has at least two edges, and those two need no box-plus.
        first = _update_incoming(offsets[check], bits, posteriors, messages, mask)
        second = _update_incoming(offsets[check] + np.uint32(1), bits, posteriors, messages, mask)
        signs = first ^ second
        first, second = minimum(absolute(first), limit), minimum(absolute(second), limit)
        smallest, others = minimum(first, second), maximum(first, second)
        for edge in range(offsets[check] + np.uint32(2), offsets[check + np.uint32(1)]):
            incoming = _update_incoming(edge, bits, posteriors, messages, mask)
            others = _compute_box_plus(others, maximum(absolute(incoming), smallest))
            smallest = minimum(absolute(incoming), smallest)
            signs = signs ^ incoming
        total = _compute_box_plus(others, smallest)
        if check == sampled_check:
            observed, expected = _compute_conflict(total, signs)
            observed_sum = add_saturating(observed_sum, observed)
            expected_sum = add_saturating(expected_sum, expected)
            sampled_check += stride
        for edge in range(offsets[check], offsets[check + np.uint32(1)]):
            incoming = load_row(messages, edge)
            magnitude = select_negative(smallest - absolute(incoming), total, others)
            outgoing = select_negative(signs ^ incoming, zero - magnitude, magnitude)
            store_row(messages, edge, outgoing)
            store_row(posteriors, bits[edge], incoming + outgoing)
    return observed_sum, expected_sum


@numba.njit
def _check_parity(offsets: NDArray, bits: NDArray, posteriors: NDArray) -> Any:
    """Negative in the lanes whose decisions fail a check."""
    failed = broadcast_scalar(0)
    for check in range(np.uint32(len(offsets) - 1)):
        parity = broadcast_scalar(0)
        for edge in range(offsets[check], offsets[check + np.uint32(1)]):
            parity = parity ^ load_row(posteriors, bits[edge])
        failed = failed | parity
    return failed


@compile_kernel()
def _decode_rows(
    llr: NDArray,
    positions: NDArray,
    offsets: NDArray,
    bits: NDArray,
    posteriors: NDArray,
    messages: NDArray,
    data: NDArray,
) -> None:
    """Fill `data`. `posteriors` [bits, lanes] and `messages` [edges, lanes] are scratch space."""
    normalised, quantised = np.empty(len(positions), np.float32), np.empty(len(positions), np.int16)
    rows, iterations, attempts = np.full((3, LANE_COUNT), -1)  # the row of an idle lane is −1
    gains, factors = np.zeros((2, LANE_COUNT))
    flags, conflicts = np.zeros((2, LANE_COUNT), np.int16), np.zeros((2, LANE_COUNT), np.uint16)
    running, failed = flags[0], flags[1]
    min_factor = 1 / ABORT_FACTOR if len(offsets) > MIN_ABORT_CHECKS else 0
    started_count = finished_count = 0
    while finished_count < len(llr):
        mask = load_row(flags, 0)  # all ones in the lanes that continue an attempt
        for position in range(len(posteriors)):
            store_row(posteriors, position, load_row(posteriors, position) & mask)
        for lane in range(LANE_COUNT):
            if rows[lane] < 0 and started_count < len(llr):
                rows[lane], attempts[lane] = started_count, 0
                started_count += 1
            if running[lane] or rows[lane] < 0:
                continue
            scaling.normalise_llrs(llr[rows[lane]], normalised)
            if attempts[lane]:
                gains[lane] = scaling.adjust_gain(normalised, gains[lane], factors[lane])
            else:
                gains[lane] = scaling.choose_gain(normalised, data.shape[1])
            max_llr = MAX_LLR if attempts[lane] and factors[lane] > 1 else MAX_FIRST_LLR
            scaling.quantise_llrs(normalised, gains[lane], max_llr, quantised)
            for i in range(len(positions)):
                posteriors[positions[i], lane] = quantised[i]
            running[lane], iterations[lane], conflicts[:, lane] = -1, 0, 0
            attempts[lane] += 1

        observed, expected = _run_iteration(offsets, bits, posteriors, messages, mask)
        store_row(conflicts, 0, add_saturating(load_row(conflicts, 0), observed))
        store_row(conflicts, 1, add_saturating(load_row(conflicts, 1), expected))
        store_row(flags, 1, _check_parity(offsets, bits, posteriors))
        for lane in range(LANE_COUNT):
            if not running[lane]:
                continue
            iterations[lane] += 1
            if (
                failed[lane] < 0
                and attempts[lane] < MAX_ATTEMPTS
                and gains[lane] < scaling.MAX_GAIN
            ):
                if iterations[lane] == CALIBRATION_ITERATIONS:
                    factor = scaling.estimate_gain_factor(conflicts[0, lane], conflicts[1, lane])
                    if not min_factor < factor < ABORT_FACTOR:
                        running[lane] = 0
                        if attempts[lane] > 1 and (factor < 1) != (factors[lane] < 1):  # overshot
                            factor, attempts[lane] = np.sqrt(factor), MAX_ATTEMPTS
                    factors[lane] = factor
                elif iterations[lane] == MAX_ITERATIONS and (
                    factors[lane] > RETRY_FACTOR
                    or (attempts[lane] == 1 and factors[lane] < 1 / RETRY_FACTOR)
                ):
                    running[lane], attempts[lane] = 0, MAX_ATTEMPTS
            if running[lane] and (failed[lane] >= 0 or iterations[lane] == MAX_ITERATIONS):
                decisions = data[rows[lane]]
                for i in range(len(decisions)):
                    decisions[i] = posteriors[i, lane] < 0
                running[lane], rows[lane] = 0, -1
                finished_count += 1


def _allocate_vectors(count: int) -> NDArray:
    """Uninitialised int16 [count, LANE_COUNT], aligned so that no row straddles two cache lines."""
    buffer = np.empty((count + 1) * LANE_COUNT, np.int16)
    start = -buffer.ctypes.data // buffer.itemsize % LANE_COUNT
    return buffer[start : start + count * LANE_COUNT].reshape(count, LANE_COUNT)


def decode(llr: NDArray, k: int, positions: NDArray, offsets: NDArray, bits: NDArray) -> NDArray:
    """float32 LLRs [batch, n] to uint8 [batch, k], on one core.

    `positions` are those in the codeword of one pass through the circular buffer. `offsets` and
    `bits` are from `Graph.list_checks`.
    """
    llr = llr.view()
    llr.flags.writeable = False  # or Numba would compile once for each kind of array
    data = np.empty((len(llr), k), np.uint8)
    posteriors, messages = _allocate_vectors(int(bits.max()) + 1), _allocate_vectors(len(bits))
    _decode_rows(llr, positions, offsets, bits, posteriors, messages, data)
    return data
