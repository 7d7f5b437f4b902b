"""Combine several readings of a group's codewords, each of which is valid in part."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.transfer.packing import Codewords
from e2e_keras.transfer.reed_solomon.group import CODEWORD_BYTES, ReedSolomonHeader

BYTE_INDICES = np.arange(CODEWORD_BYTES)  # which are also the order of transmission


class GroupReadings(NamedTuple):
    """A group's codewords, as read from one recording."""

    forward: Codewords  # with the timing of the header before each burst
    backward: Codewords  # with the timing of the header after it
    spliced: Codewords  # the best estimate from both

    @classmethod
    def from_array(cls, array: NDArray) -> GroupReadings:
        """The inverse of `np.array(readings)`."""
        return cls(*(Codewords(values.astype(np.uint8), rest) for values, rest in array))


def splice_readings(
    header: ReedSolomonHeader,
    forward: Codewords,
    backward: Codewords,
    spans: NDArray,
    slips: NDArray,
) -> GroupReadings:
    """Switch from `forward` to `backward` at one cut between each two headers that were found.

    `spans` [depth] is the index of the last header found at or before each burst. `slips` [headers]
    is the number of bytes of each codeword that were inserted after that header, negative if they
    were dropped.
    """
    byte_spans = spans[BYTE_INDICES * header.depth // CODEWORD_BYTES]
    gaps = 1 + np.ceil(np.maximum(-slips, 0))

    def splice_rows(rows: slice, cuts: NDArray) -> Codewords:
        """`cuts` is [..., headers]. A span whose cut is NaN is erased."""
        starts, stops = cuts[..., byte_spans], (cuts + gaps)[..., byte_spans]
        return _splice_at(forward, backward, rows, starts, stops)

    cuts = np.where(slips, np.nan, CODEWORD_BYTES)
    for span in np.argsort(slips == 0, kind="stable"):  # the phase can jump even without a slip
        trials = np.tile(cuts, ((byte_spans == span).sum() // 2 + 1, 1))
        trials[:, span] = (byte_spans < span).sum() + 2 * np.arange(len(trials))
        if (best := _select_trial(header, splice_rows(np.s_[:1], trials))) is not None:
            cuts = trials[best]
    return GroupReadings(forward, backward, splice_rows(np.s_[:], cuts))


def decode_recordings(header: ReedSolomonHeader, recordings: list[GroupReadings]) -> bytes | None:
    """Decode a group from readings whose gaps differ. Only pairs with the last one are new."""
    values, confidence = map(np.stack, zip(*(each.spliced for each in recordings), strict=True))
    likeliest = np.take_along_axis(values, confidence.argmax(0)[None], 0)[0]
    conflict = (confidence * (values != likeliest)).max(0)
    if content := header.decode_payload(Codewords(likeliest, confidence.max(0) - conflict)):
        return content
    # A slip or interference gives confident errors. One recording is still valid up to its gap,
    # and the other after its own.
    *earlier, latest = recordings
    cuts = BYTE_INDICES[::2, None]
    for other in earlier:
        for pair in ((other.forward, latest.backward), (latest.forward, other.backward)):
            best = _select_trial(header, _splice_at(*pair, np.s_[:1], cuts, cuts))
            if best is not None and (
                content := header.decode_payload(_splice_at(*pair, np.s_[:], *cuts[[best, best]]))
            ):
                return content
    return None


def _splice_at(
    forward: Codewords, backward: Codewords, rows: slice, start: NDArray, stop: NDArray
) -> Codewords:
    """Bytes before `start` come from `forward`, and those from `stop` on from `backward`."""
    is_forward, is_backward = start > BYTE_INDICES, stop <= BYTE_INDICES
    return Codewords(
        np.where(is_forward, forward.values[rows], backward.values[rows]),
        forward.confidence[rows] * is_forward + backward.confidence[rows] * is_backward,
    )


def _select_trial(header: ReedSolomonHeader, trials: Codewords) -> int | None:
    """The index of the codeword that needs the fewest corrections, or None if none decodes."""
    corrected, is_valid = header.code.decode(*trials)
    error_counts = ((corrected != trials.values) & (trials.confidence > 0)).sum(1)
    if not is_valid.any():
        return None
    return int(np.where(is_valid, error_counts, CODEWORD_BYTES).argmin())
