"""Estimate a signal's sample rate, carrier and interference blindly, and diagnose its faults.

A pulse-shaped signal's power has a spectral line at the symbol rate, and its spectrum is centred on
the carrier.
"""

import math

import numpy as np
from scipy import fft, ndimage

from e2e_keras.core.units import Blocks
from e2e_keras.waveform.burst import PREAMBLE_SYMBOLS, Waveform, generate_qpsk
from e2e_keras.waveform.conversion import Conversion, subtract_tone
from e2e_keras.waveform.marker import MarkerDetector
from e2e_keras.waveform.synchroniser import MAX_CARRIER_OFFSET, MAX_CLOCK_OFFSET, SEGMENT_SYMBOLS
from e2e_keras.waveform.window import Segment

BAND_COUNT = 128  # frequency bands in which the noise floor is estimated
LINE_THRESHOLD = 40  # times the median power nearby; noise reaches it about once in 10¹² bins
MIN_SYMBOL_RATE = 1 / 200  # cycles per sample; lines below it come from fading
MIN_RATE_ERROR = 0.01  # a smaller relative rate error is reported as a clock offset
MIN_PEAK_TO_FLOOR = 1.5  # for a spectrum that is not white
MAX_TONE_COUNT = 4
MIN_TONE_SHARE = 0.01  # of the power; a weaker tone is ignored
MIN_REPORTED_TONE_SHARE = 0.1
REAL_SAMPLES_FAULT = "the samples hold only one of I and Q; record both"


def diagnose_fault(samples: Blocks, waveform: Waveform) -> str | None:
    """The fault as a clause, or None if the signal has the right sample rate and carrier."""
    if not (samples := _normalise_samples(samples)).any():
        return "there is no signal in the samples"
    if not (samples.real.any() and samples.imag.any()):
        return REAL_SAMPLES_FAULT
    samples, tones = _remove_tones(samples)
    faults = [_describe_tone(tones), _diagnose_offsets(samples, waveform.samples_per_symbol)]
    return "; ".join(filter(None, faults)) or None


def diagnose_low_snr(samples: Blocks, waveform: Waveform) -> str | None:
    """The fault, if the SNR is low because of a tone or because only part of the signal was used.

    With a carrier offset of about one symbol rate, the edge of the band still shows the preamble.
    """
    if not (samples.real.any() and samples.imag.any()):
        return REAL_SAMPLES_FAULT
    samples, tones = _remove_tones(_normalise_samples(samples))
    carrier = _estimate_carrier(samples) or 0
    if abs(abs(carrier) * waveform.samples_per_symbol - 1) < 0.25:
        return _describe_carrier(carrier)
    return _describe_tone(tones)


def diagnose_oversampling(samples: Blocks) -> str | None:
    """The fault, if the model expects one sample per symbol but the samples are oversampled."""
    if not (samples := _normalise_samples(samples)).any():
        return None
    samples, _ = _remove_tones(samples)
    if _measure_occupancy(samples) > 0.7 or not (found := _estimate_samples_per_symbol(samples)):
        return None
    return (
        f"the sample rate is wrong: there are {found:.3g} samples per symbol, and the model "
        "needs 1; to use pulse-shaped samples, train with --samples-per-symbol"
    )


def estimate_conversion(samples: Blocks, waveform: Waveform) -> Conversion | None:
    """The conversion that brings `samples` within the synchroniser's limits, if they need one."""
    if not (samples := _normalise_samples(samples)).any():
        return None
    samples, tones = _remove_tones(samples)
    step = waveform.samples_per_symbol
    decimation = (_estimate_samples_per_symbol(samples) or step) / step
    carrier = _estimate_carrier(samples) or 0.0
    if not tones and abs(decimation - 1) < MAX_CLOCK_OFFSET and abs(carrier) < MAX_CARRIER_OFFSET:
        return None
    if decimation > 2:  # the signal spans few bands, so the carrier is refined after decimation
        (samples,) = Conversion(decimation, carrier).convert_chunks([samples.astype(np.complex64)])
        if (samples := _normalise_samples(samples)).any():
            carrier += (_estimate_carrier(samples) or 0) / decimation
    return Conversion(decimation, carrier, tuple(tones))


def _diagnose_offsets(samples: Blocks, step: int) -> str | None:
    advice = f"the model needs {step}; match the radios, or give receive both sample rates"
    if _has_unshaped_preamble(samples):
        return f"the sample rate is wrong: there is 1 sample per symbol, and {advice}"
    found, carrier = _estimate_samples_per_symbol(samples), _estimate_carrier(samples)
    if found is None:
        return (
            "the signal is too weak or absent: the samples show no symbols above the noise"
            if carrier is None
            else "the signal is too weak, or is not this waveform: the samples show no symbol rate"
        )
    error, resolution = found / step - 1, step / len(samples)
    if abs(error) > MIN_RATE_ERROR:
        return f"the sample rate is wrong: there are {found:.3g} samples per symbol, and {advice}"
    if carrier is not None and abs(carrier) > 1.2 * MAX_CARRIER_OFFSET:
        return _describe_carrier(carrier)
    if abs(error) > MAX_CLOCK_OFFSET + resolution / 4:
        return (
            f"the clock offset is about {1e6 * error:+,.0f} ppm, and up to ±100 ppm can be "
            "recovered; correct the sample rate of one of the radios"
        )
    return None


def _describe_carrier(carrier: float) -> str:
    return (
        f"the carrier offset is about {carrier:+.1%} of the sample rate, and up to "
        f"±{MAX_CARRIER_OFFSET:.0%} can be recovered; retune a radio, or give receive "
        "--frequency-offset"
    )


def _describe_tone(tones: dict[float, float]) -> str | None:
    frequency, share = next(iter(tones.items()), (0, 0))
    if share < MIN_REPORTED_TONE_SHARE:
        return None
    return (
        f"an interfering tone at {frequency:+.1%} of the sample rate has {share:.0%} of the power"
    )


def _normalise_samples(samples: Blocks) -> Blocks:
    """Mask spikes, and scale to zero mean and a peak of 1. All zeros if there are too few."""
    if len(samples) < 2 * PREAMBLE_SYMBOLS:
        return np.zeros_like(samples)
    samples = Segment.from_samples(samples, max_step=math.inf).samples
    centred = samples.astype(complex) - samples.mean(dtype=complex)
    return centred / (np.abs(centred).max() or 1)


def _remove_tones(samples: Blocks) -> tuple[Blocks, dict[float, float]]:
    """The samples without their tones, and each tone's share of the power by its frequency."""
    tones, size, total_power = {}, 4 * fft.next_fast_len(len(samples)), samples.var()
    for _ in range(MAX_TONE_COUNT):
        powers = np.abs(fft.fft(samples, size) / len(samples)) ** 2
        if powers.max() <= max(MIN_TONE_SHARE, 4 * LINE_THRESHOLD / len(samples)) * samples.var():
            break
        frequency, power = float(fft.fftfreq(size)[powers.argmax()]), samples.var()
        samples = subtract_tone(samples, frequency)
        tones[frequency] = float((power - samples.var()) / total_power)
    return samples, tones


def _has_unshaped_preamble(samples: Blocks) -> bool:
    marker = MarkerDetector.from_symbols(
        generate_qpsk("preamble", PREAMBLE_SYMBOLS), SEGMENT_SYMBOLS
    )
    return bool(marker.compute_scores(samples).max() > marker.compute_threshold(1e-14))


def _estimate_samples_per_symbol(samples: Blocks) -> float | None:
    """None if the power has no spectral line."""
    power = np.abs(samples) ** 2
    size = 4 * fft.next_fast_len(len(power), real=True)
    lines = np.abs(fft.rfft(power - power.mean(), size)) ** 2
    bands = np.array_split(lines, BAND_COUNT)
    heights = np.concatenate([band / (np.median(band) + 1e-30) for band in bands])
    heights[: round(MIN_SYMBOL_RATE * size)] = 0
    if not (lines := np.where(heights > LINE_THRESHOLD, lines, 0)).any():
        return None
    rate = float(lines.argmax()) / size
    # Below two samples per symbol the line is aliased, and the signal fills the band.
    is_aliased = rate > 0.1 and _measure_occupancy(samples) > 2.2 * rate
    return 1 / (1 - rate if is_aliased else rate)


def _measure_spectrum(samples: Blocks) -> np.ndarray:
    """[BAND_COUNT]: the power above the noise floor, as a multiple of that floor."""
    rows = samples[: len(samples) // BAND_COUNT * BAND_COUNT].reshape(-1, BAND_COUNT)
    density = np.mean(np.abs(fft.fft(rows * np.hanning(BAND_COUNT))) ** 2, 0)
    density = ndimage.median_filter(density, 3, mode="wrap")
    return density / (np.quantile(density, 0.1) + 1e-30) - 1


def _estimate_carrier(samples: Blocks) -> float | None:
    """The carrier offset in cycles per sample. None if the spectrum is flat."""
    excess = _measure_spectrum(samples)
    if excess.max() < MIN_PEAK_TO_FLOOR - 1:
        return None
    # Flatten the top, so that multipath does not bias the centre.
    band = np.clip(excess / excess.max() - 0.1, 0, 0.1)
    return float(np.angle(band @ np.exp(2j * np.pi * fft.fftfreq(BAND_COUNT)))) / (2 * np.pi)


def _measure_occupancy(samples: Blocks) -> float:
    """The share of the band that the signal fills."""
    density = _measure_spectrum(samples) + 1
    return float(np.mean(density > density.max() / 4))
