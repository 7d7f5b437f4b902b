"""Bursts for a link that takes symbols. Each starts with known messages that serve as a marker."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.seeds import generate_keystream
from e2e_keras.core.units import Floats, Messages
from e2e_keras.iq.raw import Samples
from e2e_keras.schemes.single_carrier.surrogate.sounding import MAX_DELAY_USES
from e2e_keras.transceivers.base import SignalLevel, Transceiver
from e2e_keras.transfer import packing
from e2e_keras.transfer.calibration import ALL_STEPS, PHASE_STEPS, Calibrator, Correction
from e2e_keras.transfer.ldpc.carrier import BurstCarrier, BurstReading
from e2e_keras.transfer.stream import SampleStream
from e2e_keras.waveform.marker import MarkerDetector
from e2e_keras.waveform.window import SampleWindow, Segment

BURST_USES = 2**15
MIN_MARKER_USES, MIN_MARKER_MESSAGES = 256, 64
MAX_SEGMENT_USES = 32  # that are correlated coherently
SCAN_SAMPLES = 2**15  # start indices searched at a time
SEARCH_FALSE_ALARM_RATE, TRACKING_FALSE_ALARM_RATE = 1e-9, 1e-4
MIN_PATH_SHARE = 0.7  # of the strongest path's score; a lower score may come from an echo
MAX_RELATIVE_LOSS = 0.9  # on the known messages, relative to random guessing
MAX_EXCESS_LOSS_NATS = 4.0  # of one message, above random guessing
LEVEL_TOLERANCE = 0.05  # a recording within this fraction of the training level is not rescaled
MIN_GAIN_NATS = 6.0  # that a correction must achieve over a simpler one


class UnshapedCarrier(BurstCarrier):
    def __init__(self, transceiver: Transceiver) -> None:
        frame, bits = transceiver.frame, transceiver.bits
        message_count = max(MIN_MARKER_USES * frame // transceiver.length, MIN_MARKER_MESSAGES)
        frame_count, known_per_frame = math.ceil(message_count / frame), min(message_count, frame)
        super().__init__(transceiver, BURST_USES, frame_count * known_per_frame)
        data = generate_keystream("marker", math.ceil(frame_count * frame * bits / 8))
        self._closing = packing.split_bytes(data, bits)[: frame_count * frame].reshape(-1, frame)
        self._known = self._closing[:, :known_per_frame]
        self._samples_per_use = transceiver.output_shape[-1] // transceiver.length
        self._max_delay = MAX_DELAY_USES * self._samples_per_use
        self._burst_samples = self.frame_count * transceiver.received_length
        self._delay: int | None = None  # from a burst's start to its strongest path, in samples
        self._correction, self._typical_loss = Correction(), 0.0
        self._window: SampleWindow

    def count_uses(self, burst_count: int) -> int:
        return (burst_count * self.frame_count + len(self._closing)) * self.transceiver.length

    def send_bursts(self, bursts: Iterable[Messages]) -> Iterator[Samples]:
        encode = self.transceiver.encode
        for burst in bursts:
            yield encode(np.append(self._known, burst).reshape(self.frame_count, -1)).ravel()
        yield encode(self._closing).ravel()

    @cached_property
    def _marker(self) -> MarkerDetector:
        length, frame = self.transceiver.length, self.transceiver.frame
        frames = self.transceiver.encode(self._closing)
        stop = length - length // frame * (frame - self._known.shape[1])
        segment = min(stop, MAX_SEGMENT_USES)
        count = min(stop, MIN_MARKER_USES * MIN_MARKER_MESSAGES) // segment * segment
        uses = np.arange(stop - count, stop)
        starts = self.transceiver.received_length * np.arange(len(frames))[:, None]
        symbols = frames[:, uses] - frames[:, uses].mean()
        offsets = starts + self._samples_per_use * uses
        return MarkerDetector(symbols.reshape(-1, segment), offsets.reshape(-1, segment))

    def receive_bursts(self, stream: SampleStream) -> Iterator[BurstReading]:
        spacing = self.transceiver.received_length // self.transceiver.frame
        self._window, size = stream.open_window(pulse_spacing=spacing), self._burst_samples
        peak, is_tracking = self._search_marker(-self._samples_per_use), False
        while peak is not None:
            llr, is_calibrated = self._demap_frames(peak, self.frame_count)
            if not (is_calibrated and is_tracking) and self._acquire_marker(peak):
                llr, _ = self._demap_frames(peak, self.frame_count)
            if llr is not None and not is_tracking and peak > size / 16:
                # The marker also ends a burst, which slipped or whose own marker was lost.
                backward, _ = self._demap_frames(peak - size, self.frame_count)
                yield self._build_reading(backward, False)
            self._window.discard_before(peak - self._max_delay)
            is_on_time = self._has_marker(peak + size)
            if llr is not None:
                yield self._build_reading(llr, is_on_time)
            is_tracking = is_on_time and llr is not None
            peak = peak + size if is_on_time else self._search_marker(peak + self._marker.span // 2)

    def _build_reading(self, llr: Floats | None, is_intact: bool) -> BurstReading:
        assert llr is not None
        return BurstReading(llr.reshape(-1, self.capacity.bits)[self._known.size :], is_intact)

    def _has_marker(self, peak: int) -> bool:
        marker, max_delay = self._marker, self._max_delay
        segment = self._window.read_segment(peak - max_delay, marker.span + 2 * max_delay)
        scores = marker.compute_scores(segment.samples)
        if scores[max_delay] <= marker.compute_threshold(TRACKING_FALSE_ALARM_RATE):
            return False
        is_strong = bool(scores[max_delay] > MIN_PATH_SHARE * scores.max())
        return is_strong or self._demap_frames(peak, len(self._known))[1]

    def _search_marker(self, index: int) -> int | None:
        """The sample index of the next marker's strongest path, or None at the stream's end."""
        marker, window = self._marker, self._window
        while window.has_sample(index + marker.span // 2):
            window.discard_before(index - self._burst_samples - self._max_delay)
            segment = window.read_segment(
                index, SCAN_SAMPLES + 2 * marker.span, may_have_onset=True
            )
            scores = marker.compute_scores(segment.samples)
            is_detected = scores[:SCAN_SAMPLES] > marker.compute_threshold(SEARCH_FALSE_ALARM_RATE)
            if is_detected.any():
                first = int(is_detected.argmax())
                return index + first + int(scores[first:][: marker.span].argmax())
            index += SCAN_SAMPLES
        return None

    def _read_frames(self, start: int, count: int) -> Segment:
        """Both arrays are [count, received_length]."""
        segment = self._window.read_segment(start, count * self.transceiver.received_length)
        return Segment(*(array.reshape(count, -1) for array in segment))

    def _demap_frames(self, peak: int, count: int) -> tuple[Floats | None, bool]:
        """LLRs [count, frame, bits], and whether they decode the known messages as well as usual.

        The LLRs are None until a marker has been acquired.
        """
        if self._delay is None:
            return None, False
        transceiver, known = self.transceiver, np.s_[: len(self._known), : self._known.shape[1]]
        frames, is_valid = self._read_frames(peak - self._delay, count)
        llr = transceiver.llr(self._correction.correct_blocks(frames))
        losses = math.log(2) * compute_bit_loss(compute_llr_margins(llr[known], self._known))
        if not is_valid.all():
            by_antenna = np.roll(is_valid, -self._delay).reshape(
                count, -1, transceiver.output_shape[-1]
            )
            by_sample = by_antenna.mean(1)[:, : transceiver.length * self._samples_per_use]
            by_use = by_sample.reshape(count, transceiver.length, -1).mean(2)
            weights = self._average_by_message(by_use)
            llr, losses = llr * weights, losses * (weights[known] == 1)
        return llr, bool(losses.sum() < 2 * (self._typical_loss + MIN_GAIN_NATS))

    def _acquire_marker(self, peak: int) -> bool:
        """Find the delay and correction that decode the known messages best. False if none do."""
        calibrator, known = Calibrator(self.transceiver), self._known
        samples = self._read_frames(peak, self.frame_count).valid_samples
        levelled = list(calibrator.match_level(samples))
        likely = [Correction(), self._correction, *levelled]
        self.unread_marker_count += 1
        plans = [(self._delay or 0, likely), (0, list(calibrator.scan_gains(samples)))]
        # The delay search is slow, so it backs off exponentially, and ignores one faded marker.
        failure_count = self.unread_marker_count - (self._delay is not None)
        if failure_count.bit_count() == 1:
            delays = sorted(range(-self._max_delay, self._max_delay + 1), key=abs)
            plans += [(delay, likely) for delay in delays]
        for delay, corrections in plans:
            frames = self._read_frames(peak - delay, len(known)).samples
            losses = calibrator.compute_losses(frames, known, corrections)
            if losses.min() < MAX_RELATIVE_LOSS * math.log(2) * known.size * self.capacity.bits:
                break
        else:
            return False
        # A whole burst's level gives a better scale estimate than a few known messages do.
        level_error = abs(SignalLevel.from_samples(samples).rms / calibrator.trained_level.rms - 1)
        best_levelled = levelled[calibrator.compute_losses(frames, known, levelled).argmin()]
        candidates = [
            Correction(),
            self._correction,
            calibrator.refine_correction(frames, known, best_levelled, PHASE_STEPS),
            calibrator.refine_correction(frames, known, corrections[losses.argmin()], ALL_STEPS),
        ]
        # Without a limit, a damaged part of the marker would favour too low a gain.
        max_loss = math.log(2) * self.capacity.bits + MAX_EXCESS_LOSS_NATS
        losses = calibrator.compute_losses(frames, known, candidates, max_loss)
        penalties = MIN_GAIN_NATS * np.array([level_error >= LEVEL_TOLERANCE, 1, 0.5, 1.5])
        best = int((losses + penalties).argmin())
        self._delay, self._correction, self._typical_loss = delay, candidates[best], losses[best]
        self.unread_marker_count = 0
        return True
