"""Convert a recording to the sample rate and centre frequency at which it was sent."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from e2e_keras.core.units import Blocks
from e2e_keras.waveform import filters
from e2e_keras.waveform.window import MAX_AMPLITUDE, Segment

TONE_SAMPLES = 4096  # over which a tone's amplitude and phase are averaged


def subtract_tone(samples: Blocks, frequency: float) -> Blocks:
    """Remove the tone at `frequency` cycles per sample."""
    tone = np.exp(2j * np.pi * frequency * np.arange(len(samples)))
    return samples - tone * ndimage.uniform_filter1d(samples * tone.conj(), TONE_SAMPLES)


class Conversion(NamedTuple):
    """Frequencies are in cycles per input sample."""

    decimation: float = 1.0  # input samples per output sample
    carrier: float = 0.0  # the frequency that is moved to 0
    tones: tuple[float, ...] = ()  # the frequencies of interference to remove

    def append_conversion(self, second: Conversion) -> Conversion:
        """One conversion that does this one and then `second`."""
        carrier, *tones = (
            self.carrier + f / self.decimation for f in (second.carrier, *second.tones)
        )
        return Conversion(self.decimation * second.decimation, carrier, (*self.tones, *tones))

    def describe_steps(self) -> str:
        tones = ", ".join(f"{frequency:+.1%}" for frequency in self.tones)
        return (
            f"the recording has {self.decimation:.5g} times the sent sample rate, and is centred "
            f"at {self.carrier:+z.2%} of its own"
            + (f", with tones removed at {tones}" if tones else "")
        )

    def convert_chunks(self, chunks: Iterable[Blocks]) -> Iterator[Blocks]:
        """Invalid samples come out as NaN. An empty chunk is passed on."""
        taps = filters.build_lowpass_bank(max(self.decimation, 1))
        half_width = taps.shape[1] // 2
        samples, is_valid = np.zeros(0, np.complex64), np.zeros(0, bool)
        input_index = output_index = 0  # of `samples[0]`, and of the next output
        for chunk in chunks:
            if not len(chunk):
                yield chunk
                continue
            segment = self._remove_interference(chunk)
            samples = np.append(samples, segment.samples)
            is_valid = np.append(is_valid, segment.is_valid)
            start = output_index * self.decimation - input_index
            if (count := math.floor((len(samples) - half_width - start) / self.decimation)) < 1:
                continue
            lowpass = filters.PolyphaseFilter(samples, taps, self.carrier)
            output = lowpass.read_output(start, self.decimation, count)
            output *= np.exp(-2j * np.pi * self.carrier * input_index)
            times = start + self.decimation * np.arange(count)
            output[~is_valid[np.rint(times).astype(int)]] = np.nan
            yield output
            used_count = max(int(times[-1]) - half_width, 0)
            samples, is_valid = samples[used_count:], is_valid[used_count:]
            input_index, output_index = input_index + used_count, output_index + count

    def _remove_interference(self, chunk: Blocks) -> Segment:
        segment = Segment.from_samples(chunk, max_step=math.inf)
        if self.decimation > 1:
            segment = segment.interpolate_isolated()
        samples = segment.samples.view(np.float32).clip(-MAX_AMPLITUDE, MAX_AMPLITUDE).view("c8")
        # The frequency shift would turn the recorder's DC offset into a tone.
        for frequency in (0.0,) * bool(self.carrier) + self.tones:
            samples = subtract_tone(samples, frequency)
        return Segment((samples * segment.is_valid).astype(np.complex64), segment.is_valid)
