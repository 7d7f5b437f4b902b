"""Constellations, and codes that are built directly from them. Scale is left to the caller."""

import itertools

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import Blocks, build_bit_table, from_iq

GROUP_TRIAL_COUNT = 2000
# By bits per symbol, the points on each ring and the rings' radii, for DVB-S2 at rate 3/4.
DVB_S2_RINGS = {4: ((4, 12), (1, 2.85)), 5: ((4, 12, 16), (1, 2.84, 5.27))}


def compute_gray_rank(labels: NDArray) -> NDArray:
    """The position of each row of bits [..., width] in the Gray sequence."""
    return np.bitwise_xor.accumulate(labels, -1) @ 2 ** np.arange(labels.shape[-1])[::-1]


def modulate_psk(words: NDArray, uses: int) -> Blocks:
    """Bits [M, n] split as evenly as possible among `uses` Gray-labelled PSK symbols."""
    turns = [
        (compute_gray_rank(part) + 0.5) / 2 ** part.shape[1] for part in _split_bits(words, uses)
    ]
    return np.exp(2j * np.pi * np.stack(turns, 1)).astype(np.complex64)


def modulate_pam(words: NDArray, uses: int) -> NDArray:
    """Bits [M, n] split among `uses` Gray-labelled real symbols, of levels ±1, ±3, ..."""
    return np.stack(
        [2 ** part.shape[1] - 1 - 2 * compute_gray_rank(part) for part in _split_bits(words, uses)],
        1,
    )


def modulate_qam(words: NDArray, uses: int) -> Blocks:
    """Bits [M, n] split among the axes of `uses` Gray-labelled symbols; 2 bits per use is QPSK."""
    return from_iq(modulate_pam(words, 2 * uses).reshape(len(words), uses, 2))


def modulate_apsk(words: NDArray, uses: int) -> Blocks:
    """Bits [M, n] split among `uses` symbols of unit mean energy, whose points lie on rings."""
    symbols = [
        _build_rings(part.shape[1])[compute_gray_rank(part)] for part in _split_bits(words, uses)
    ]
    return np.stack(symbols, 1).astype(np.complex64)


def _build_rings(bits: int) -> NDArray:
    """[2**bits]. Outside DVB-S2's sizes, ring k has radius 2k − 1 and up to 8k − 4 points."""
    ends = np.minimum(4 * np.arange(np.ceil(2 ** (bits / 2 - 1)) + 1) ** 2, 2**bits)
    counts, radii = DVB_S2_RINGS.get(bits, (np.diff(ends), 2 * np.arange(len(ends) - 1) + 1))
    points = np.concatenate(
        [
            radius * np.exp(2j * np.pi * (np.arange(count) + 0.5) / count)
            for count, radius in zip(counts, radii, strict=True)
        ]
    )
    return points / np.sqrt(np.mean(np.abs(points) ** 2))


def build_pulse_positions(bits: int, slots: int, pulses: int, distance: int) -> NDArray | None:
    """[2**bits, slots] of 0 and 1, with `pulses` ones in each word; None if too few words exist.

    At `distance` 4 rather than 2, the positions of a word's pulses add up to one value modulo
    `slots` (Graham and Sloane), so moving a single pulse never gives another word.
    """
    class_count = slots if distance == 4 else 1
    combinations = itertools.combinations(range(slots), pulses)
    positions = np.array(list(itertools.islice(combinations, 2 * class_count * 2**bits)))
    sums = positions.sum(1) % class_count
    positions = positions[sums == np.bincount(sums).argmax()]
    if len(positions) < 2**bits:
        return None
    words = np.zeros((2**bits, slots))
    np.put_along_axis(words, np.random.default_rng(0).permutation(positions)[: 2**bits], 1, 1)
    return words


def _split_bits(words: NDArray, part_count: int) -> list[NDArray]:
    return np.array_split(words, part_count, axis=1)


def build_uncoded_qam(bits: int, uses: int) -> Blocks:
    return modulate_qam(build_bit_table(bits), uses)


def build_shaped_qam(bits: int, uses: int) -> Blocks:
    """The 2**bits lowest-energy QAM blocks that pass one parity check: the lattice Dₙ."""
    messages = 2**bits
    half_width = int(np.ceil((4 * messages) ** (0.5 / uses)))
    levels = np.arange(-half_width, half_width) + 0.5
    points = np.zeros((1, 0))
    for _ in range(2 * uses):
        points = np.column_stack([np.repeat(points, len(levels), 0), np.tile(levels, len(points))])
        points = points[np.argsort((points**2).sum(1), kind="stable")[: 4 * messages]]
    points = points[np.floor(points).sum(1) % 2 == 0][:messages]
    return from_iq((points - points.mean(0)).reshape(messages, uses, 2))


def build_cyclic_psk(bits: int, uses: int, pilots: int | None = None) -> Blocks:
    """The best of many group codes, in which each symbol's phase steps evenly with the message.

    Given the number of `pilots`, it is chosen for a receiver that does not know the phase, as in
    the systematic unitary constellations of Hochwald and others.
    """
    messages = np.arange(2**bits)
    circle = np.exp(2j * np.pi * messages / 2**bits).astype(np.complex64)
    trial_count = min(GROUP_TRIAL_COUNT, 2**22 // (2**bits * uses))
    steps = np.random.default_rng([bits, uses]).integers(2**bits, size=(trial_count, uses))
    steps[:, 0] = 1

    def compute_cost(step: NDArray) -> float:
        overlaps = circle[np.outer(step, messages[1:]) % 2**bits].sum(0)
        if pilots is None:
            return overlaps.real.max()
        correlation = np.abs(pilots + overlaps) / (pilots + uses)
        return ((1.0001 - correlation) ** -4).sum()

    return circle[np.outer(messages, min(steps, key=compute_cost)) % 2**bits]
