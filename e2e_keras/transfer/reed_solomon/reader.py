"""Find and decode the bursts in a recording, holding about two groups of them in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from e2e_keras.core.units import Blocks, Messages
from e2e_keras.transceivers.base import Decisions, Transceiver
from e2e_keras.transfer.calibration import ALL_STEPS, PHASE_STEPS, Calibrator, Correction
from e2e_keras.transfer.packing import Codewords
from e2e_keras.transfer.reader import DecodedGroup, GroupReader
from e2e_keras.transfer.reed_solomon import group, marker, splicing
from e2e_keras.transfer.reed_solomon.group import TRAINING_BLOCKS, ReedSolomonHeader
from e2e_keras.transfer.reed_solomon.splicing import GroupReadings
from e2e_keras.transfer.store import GroupStore
from e2e_keras.transfer.stream import SampleStream
from e2e_keras.waveform.window import SampleWindow, Segment

SCAN_SAMPLES = 2**14  # start indices searched at a time
CERTAIN_METRIC = 2.0  # noise does not reach this marker metric
MIN_SYMBOL_WEIGHT = 0.1  # a waveform's symbol of a lower weight is treated as missing


class BurstLocation(NamedTuple):
    header: ReedSolomonHeader
    start: int  # of the marker, in samples
    correction: Correction


class ReedSolomonReader(GroupReader):
    has_closing_burst = True

    def __init__(self, transceiver: Transceiver, store: GroupStore) -> None:
        self._transceiver, self._store = transceiver, store
        self._calibrator, self._length = Calibrator(transceiver), transceiver.received_length
        self._training = group.build_training(transceiver.bits)
        self._known_block_count = TRAINING_BLOCKS + group.count_header_blocks(transceiver.bits)
        self._payload_offset = (marker.BLOCK_COUNT + self._known_block_count) * self._length
        # A group's headers may be lost, so a search retains the bursts that it has passed.
        burst_samples = self._payload_offset + group.PAYLOAD_BLOCKS * self._length
        self._lookback = group.get_max_depth(self._length) * burst_samples
        self._correction = Correction()  # the last that worked
        self._window: SampleWindow
        if transceiver.waveform:
            from e2e_keras.transfer.burst_modem import BurstModem  # Numba is slow to load

            self.burst_modem = BurstModem(transceiver.waveform, transceiver.length)

    def count_uses(self, header: ReedSolomonHeader) -> int:
        count = header.payload_burst_blocks + header.closing.block_count
        modem = self.burst_modem
        return modem.count_uses(count) if modem else count * self._transceiver.length

    def iterate_groups(self, stream: SampleStream) -> Iterator[DecodedGroup]:
        symbols = None
        if self.burst_modem:
            bursts = self.burst_modem.demodulate_bursts(stream.open_window())
            symbols = (
                np.where(burst.weights < MIN_SYMBOL_WEIGHT, np.nan, burst.blocks).ravel()
                for burst in bursts
            )
        self._window = stream.open_window(symbols, self._length)
        location, previous, end = self._search_burst(-2 * self._length), None, 0
        while location:
            yield from self._iterate_earlier_groups(location, previous, end)
            header, end = location.header, self._get_start(location, location.header.depth)
            self._window.discard_before(self._get_start(location, 0))
            content, following, locations = self._decode_group(location), None, [location]
            if content is not None:
                yield header, content
                following = self._read_header(end, self._correction)
            if content and not following and header.byte_range.stop == header.file_size:
                # The closing burst is lost, and a live stream may send no more.
                yield header.closing, b""
            following = following or self._search_past_group(locations)
            if content is None:
                yield header, self._recover_group(locations, following)
            location, previous = following, header.get_sibling(0)

    def _iterate_earlier_groups(
        self, location: BurstLocation, previous: ReedSolomonHeader | None, previous_end: int
    ) -> Iterator[DecodedGroup]:
        """The groups between `previous` and `location`. Their lost headers are inferred."""
        while (header := location.header.get_sibling(-1)).sequence >= 0:
            end = self._get_start(location, 0)
            if header.get_sibling(0) == previous or end < previous_end + self._payload_offset:
                return
            start = end - header.block_count * self._length
            location = BurstLocation(header, start, location.correction)
            content = self._decode_group(location) or self._recover_group([location], None)
            yield header, content
            if content is None:
                return

    def _get_start(self, location: BurstLocation, burst_index: int) -> int:
        """Where that burst of `location`'s group starts, if no samples slipped."""
        header = location.header
        return (
            location.start + (burst_index - header.burst_index) * header.block_count * self._length
        )

    def _search_past_group(self, locations: list[BurstLocation]) -> BurstLocation | None:
        """The first burst after the group. The group's own bursts are appended to `locations`."""
        first = locations[0]
        retain_until = 2 * self._get_start(first, first.header.depth) - self._get_start(first, 0)
        while found := self._search_burst(
            locations[-1].start + self._payload_offset // 2, retain_until
        ):
            index = found.header.burst_index
            is_sibling = found.header == first.header.get_sibling(index)
            if not is_sibling or index <= locations[-1].header.burst_index:
                break
            locations.append(found)
        return found

    def _read_blocks(self, start: int, count: int) -> Segment:
        """Both arrays are [count, length]."""
        segment = self._window.read_segment(start, count * self._length)
        return Segment(*(array.reshape(count, self._length) for array in segment))

    def _decide_blocks(self, start: int, count: int, correction: Correction) -> Decisions:
        blocks, is_valid = self._read_blocks(start, count)
        messages, confidence = self._transceiver.decide(correction.correct_blocks(blocks))
        if not is_valid.all():
            confidence = confidence * is_valid.mean(1, np.float32)
        return Decisions(messages, confidence)

    def _search_burst(self, index: int, retain_until: int = 0) -> BurstLocation | None:
        """The first burst from sample `index` on. Nothing is discarded before `retain_until`."""
        span = marker.BLOCK_COUNT * self._length
        scan = max(SCAN_SAMPLES, 4 * span)
        while self._window.has_sample(index + span):
            if index > retain_until + scan:
                self._window.discard_before(index - span - self._lookback)
            segment = self._window.read_segment(index, scan + 2 * span - 1, may_have_onset=True)
            metrics = marker.compute_metric(segment.samples, self._length)
            detections = np.flatnonzero(metrics[:scan] > 1)
            if not len(detections):
                index += scan
                continue
            peak = int(detections[0] + metrics[detections[0] :][:span].argmax())
            if metrics[peak:][:span].max() > metrics[peak]:  # still on a side lobe
                index += peak + 1
            elif location := self._acquire_burst(index + peak, metrics[peak] > CERTAIN_METRIC):
                return location
            else:
                index += peak + span // 2
        return None

    def _acquire_burst(self, peak: int, is_certain: bool) -> BurstLocation | None:
        """Try corrections, likeliest first, on a marker that starts within a block of `peak`."""
        calibrator, max_shift, training = self._calibrator, self._length + 1, self._training
        start = peak - max_shift + marker.BLOCK_COUNT * self._length
        count = self._known_block_count * self._length + 2 * max_shift
        segment = self._window.read_segment(start, count)
        likely = [self._correction, *calibrator.match_level(segment.valid_samples)]
        plans: list[tuple[list[Correction], tuple]] = [(likely, PHASE_STEPS)]
        self.unread_burst_count += is_certain
        if is_certain and self.unread_burst_count.bit_count() == 1:  # slow: exponential back-off
            plans.append(([*likely, *calibrator.scan_gains(segment.valid_samples)], ALL_STEPS))
        for corrections, steps in plans:
            shifts = range(2 * max_shift + 1)
            shift, best = calibrator.search_timing(segment.samples, training, shifts, corrections)
            blocks = self._read_blocks(start + shift, TRAINING_BLOCKS).samples
            best = calibrator.refine_correction(blocks, training, best, steps)
            if location := self._read_header(peak - max_shift + shift, best):
                self.unread_burst_count = 0
                return location
        return None

    def _read_header(self, start: int, correction: Correction) -> BurstLocation | None:
        bits, offset = self._transceiver.bits, (marker.BLOCK_COUNT + TRAINING_BLOCKS) * self._length
        decisions = self._decide_blocks(start + offset, group.count_header_blocks(bits), correction)
        header = ReedSolomonHeader.from_decisions(decisions, bits)
        return BurstLocation(header, start, correction) if header else None

    def _decode_group(self, location: BurstLocation) -> bytes | None:
        """Decode the whole group with the timing of one header."""
        header = location.header
        if not header.byte_range:
            return b""
        for correction in self._iterate_corrections(location):
            references = [location._replace(correction=correction)] * header.depth
            if (content := header.decode_payload(self._read_codewords(references))) is not None:
                self._correction = correction
                return content
        return None

    def _iterate_corrections(self, location: BurstLocation) -> Iterator[Correction]:
        """The header's correction, then alternatives, since one header may have been in a fade."""
        yield location.correction
        if self._correction != location.correction:
            yield self._correction
        indices = range(location.header.depth)
        blocks, known = self._read_known_blocks(location, indices)
        yield self._calibrator.refine_correction(blocks, known, location.correction, ALL_STEPS)
        yield self._match_level(location, indices)

    def _read_bursts(
        self, location: BurstLocation, indices: range, count: int
    ) -> Iterator[Segment]:
        """The `count` blocks after the marker, in each burst of the group at `indices`."""
        offset = marker.BLOCK_COUNT * self._length
        return (self._read_blocks(self._get_start(location, n) + offset, count) for n in indices)

    def _read_known_blocks(
        self, location: BurstLocation, indices: range
    ) -> tuple[Blocks, Messages]:
        """The training and header blocks of the bursts at `indices`, and their messages."""
        segments = self._read_bursts(location, indices, self._known_block_count)
        headers = (location.header.get_sibling(index).encode_header() for index in indices)
        known = np.concatenate([np.append(self._training, header) for header in headers])
        return np.concatenate([segment.samples for segment in segments]), known

    def _match_level(self, location: BurstLocation, indices: range) -> Correction:
        """The correction that restores the bursts at `indices` to the training level."""
        calibrator, count = self._calibrator, location.header.block_count - marker.BLOCK_COUNT
        parts = [
            Segment(*(array[:: len(indices)] for array in segment)).valid_samples
            for segment in self._read_bursts(location, indices, count)
        ]
        corrections = list(calibrator.match_level(np.concatenate(parts)))
        blocks, known = self._read_known_blocks(location, indices)
        best = corrections[calibrator.compute_losses(blocks, known, corrections).argmin()]
        return calibrator.refine_correction(blocks, known, best, PHASE_STEPS)

    def _read_codewords(self, references: Sequence[BurstLocation]) -> Codewords:
        """Each burst of the group is read with the timing and correction of its reference."""
        header = references[0].header
        decisions = [
            self._decide_blocks(
                self._get_start(reference, index) + self._payload_offset,
                header.payload_block_count,
                reference.correction,
            )
            for index, reference in enumerate(references)
        ]
        return header.unpack_payload(Decisions(*map(np.concatenate, zip(*decisions, strict=True))))

    def _recover_group(
        self, locations: list[BurstLocation], following: BurstLocation | None
    ) -> bytes | None:
        """Decode a group from both sides of each slip, and then with the earlier recordings."""
        header, last = locations[0].header, locations[-1]
        if following:  # treat it as one more burst of this group
            end = self._get_start(last, header.depth)
            slip = self._get_start(following, 0) - end
            if abs(slip) <= end - self._get_start(last, 0):
                last = BurstLocation(last.header, last.start + slip, following.correction)
        readings = self._splice_group([*locations, last])
        content = header.decode_payload(readings.spliced)
        if content is None and header.depth > 1:  # a fade may have biased a header's level
            levelled = []
            for location in locations:
                index = location.header.burst_index
                correction = self._match_level(location, range(index, index + 1))
                levelled.append(location._replace(correction=correction))
            levelled.append(levelled[-1] if last is locations[-1] else last)
            content = header.decode_payload(self._splice_group(levelled).spliced)
        if content is not None:
            return content
        stored = self._store.load_arrays(header)
        self._store.save_array(header, self, np.array(readings, np.float32))
        earlier = [GroupReadings.from_array(stored[each]) for each in stored if each is not self]
        return splicing.decode_recordings(header, [*earlier, readings]) if earlier else None

    def _splice_group(self, locations: list[BurstLocation]) -> GroupReadings:
        """`locations` are the group's headers that were found, then a timing for its end."""
        header = locations[0].header
        indices = [0, *(each.header.burst_index for each in locations[1:-1]), header.depth]
        spans = np.repeat(np.arange(len(locations) - 1), np.diff(indices))
        forward = self._read_codewords([locations[span] for span in spans])
        backward = self._read_codewords([locations[span + 1] for span in spans])
        slips = np.diff([self._get_start(location, 0) for location in locations])
        sample_count = header.depth * header.payload_block_count * self._length
        byte_slips = slips * group.CODEWORD_BYTES / sample_count
        return splicing.splice_readings(header, forward, backward, spans, byte_slips)
