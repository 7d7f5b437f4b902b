"""The waveform's transmitter and synchroniser, against closed forms."""

import numpy as np
import pytest
from scipy import signal

from benchmarks.radios import measure_emission
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.codes import labelled
from e2e_keras.errors import LinkError
from e2e_keras.settings import Settings
from e2e_keras.transfer.burst_modem import BurstModem
from e2e_keras.waveform import diagnosis
from e2e_keras.waveform.burst import Waveform
from e2e_keras.waveform.conversion import Conversion
from e2e_keras.waveform.synchroniser import Synchroniser
from e2e_keras.waveform.window import SampleWindow
from examples import radios

QAM = labelled.build_gray_qam(4, 1).symbols[:, 0]
WAVEFORM = Waveform(4)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_bursts(rng, waveform=WAVEFORM, bursts=3, blocks=16):
    """Bursts [bursts, blocks, 1024] of 16-QAM, and their samples."""
    sent = rng.choice(QAM, (bursts, blocks, 1024))
    return sent, np.concatenate(list(waveform.modulate_bursts(sent)))


def apply_impairments(samples, rng, step=4, snr_db=14, carrier=0.0, clock_ppm=0.0, delay=1000.4):
    delayed = radios.resample_clock(np.pad(samples, (0, 64)), delay, clock_ppm)
    rotated = delayed * np.exp(2j * np.pi * (carrier * np.arange(len(delayed)) + rng.random()))
    noise = step**0.5 * 10 ** (-snr_db / 20) * draw_complex_noise(rng, delayed.shape)
    return (rotated + noise).astype(np.complex64)


def find_bursts(samples, waveform=WAVEFORM, blocks=16):
    return list(Synchroniser(SampleWindow(np.array_split(samples, 37)), waveform, blocks, 1024))


def measure_snr_db(received, sent):
    """After the least-squares gain, since an equaliser shrinks its output."""
    fitted = sent * np.vdot(sent, received) / np.vdot(sent, sent)
    return 20 * np.log10(np.linalg.norm(fitted) / np.linalg.norm(received - fitted))


@pytest.mark.parametrize("waveform", [WAVEFORM, Waveform(2), Waveform(5, 0.2), Waveform(16, 1.0)])
def test_the_two_filters_leave_no_interference(waveform, rng):
    sent, samples = generate_bursts(rng, waveform, 2, 2)
    received = np.stack(
        [burst.blocks for burst in find_bursts(samples, waveform, 2) if burst.is_intact]
    )
    assert measure_snr_db(received, sent) > 38
    assert np.std(received) == pytest.approx(np.std(sent), rel=0.01)


@pytest.mark.parametrize(
    ("step", "carrier", "clock_ppm", "inverted"),
    [(4, 0.01, 100, False), (4, -0.01, -100, True), (2, 0.01, -100, False), (16, -0.01, 100, True)],
)
def test_the_largest_offsets_are_measured_and_cost_little(step, carrier, clock_ppm, inverted, rng):
    sent, samples = generate_bursts(rng, Waveform(step), 2)
    received = apply_impairments(samples, rng, step, 14, carrier, clock_ppm)
    received = 3e-4 * ((received.conj() if inverted else received) + 0.5 - 0.2j)
    bursts = [burst for burst in find_bursts(received, Waveform(step)) if burst.is_intact]
    assert 13.6 < measure_snr_db(np.stack([burst.blocks for burst in bursts]), sent) < 14.1
    for burst in bursts:
        assert burst.is_inverted == inverted
        assert burst.carrier == pytest.approx(-carrier if inverted else carrier, abs=2e-5)
        assert 1e6 * burst.clock == pytest.approx(clock_ppm, abs=4)
        assert burst.snr_db == pytest.approx(14, abs=0.8)


def test_echoes_phase_noise_and_gain_drift_are_tracked(rng):
    sent, samples = generate_bursts(rng)
    echoed = signal.lfilter([0.3j, 0, 0, 0.9, *[0] * 8, -0.3], 1, samples)
    drift = 1 + 0.2 * np.sin(np.arange(len(samples)) / 8000)
    drifting = echoed * drift * np.exp(1j * np.cumsum(rng.normal(0, 0.002, len(samples))))
    bursts = find_bursts(apply_impairments(drifting, rng, snr_db=20))[:3]
    assert measure_snr_db(np.stack([burst.blocks for burst in bursts]), sent) > 17.5


@pytest.mark.parametrize("dropped", [1, 2, 1001, 30_000])
def test_dropped_samples_damage_at_most_one_burst_which_is_flagged(dropped, rng):
    sent, samples = generate_bursts(rng, bursts=4)
    received = np.delete(
        apply_impairments(samples, rng, carrier=0.004), np.s_[90_000 : 90_000 + dropped]
    )
    first, slipped, *rest = find_bursts(received)
    assert not slipped.is_intact or measure_snr_db(slipped.blocks, sent[1]) > 8
    assert (
        measure_snr_db(np.stack([each.blocks for each in (first, *rest[:2])]), sent[[0, 2, 3]])
        > 13.3
    )


def test_the_synchroniser_does_not_lock_on_other_signals(rng):
    noise, time = draw_complex_noise(rng, (2**21,)), np.arange(2**18)
    others = [
        noise,
        np.zeros(1000),
        np.exp(0.1j * time) + 1e-3 * noise[: len(time)],
        noise[: len(time)] * (time % 5000 < 20),
        signal.resample_poly(rng.choice(QAM, 2**16), 4, 1),
    ]
    assert [find_bursts(each.astype(np.complex64)) for each in others] == [[]] * len(others)


@pytest.mark.parametrize("peak", [None, 10 ** (3 / 20)])
def test_the_spectrum_has_no_lines_and_stays_in_its_band(peak, rng):
    blocks = rng.choice(QAM, (20, 1821, 9))
    blocks[..., 0] = 1  # the blocks' own pilots, which would make a comb
    samples = np.concatenate(list(BurstModem(Waveform(4, peak=peak), 9).modulate_bursts(blocks)))
    emission = measure_emission(samples, 4)
    assert (
        (0.9 if peak else 0.98) < emission.power <= 1
        and emission.line_db < 3
        and emission.leak_db < -45
    )
    assert (np.abs(samples).max() <= 10 ** (3 / 20)) == (peak is not None)


@pytest.mark.parametrize(
    ("sent_step", "fault", "cause"),
    [
        (8, {}, "there are 8 samples per symbol, and the model needs 4"),
        (2, {}, "there are 2 samples per symbol"),
        (4, {"clock_ppm": 24_000}, "there are 4.1 samples per symbol"),
        (4, {"snr_db": -25}, "too weak"),
        (4, {"carrier": 0.05}, "carrier offset is about +5."),
        (4, {"clock_ppm": -1000}, "clock offset is about -"),
    ],
)
def test_a_signal_that_cannot_be_read_is_diagnosed(sent_step, fault, cause, rng):
    received = apply_impairments(
        generate_bursts(rng, Waveform(sent_step))[1], rng, sent_step, **fault
    )
    assert not any(burst.is_intact for burst in find_bursts(received))
    assert cause in diagnosis.diagnose_fault(received, WAVEFORM)


@pytest.mark.parametrize("frequency", [0.05, -0.3])
def test_a_strong_tone_is_not_reported_as_a_carrier_offset(frequency, rng):
    received = apply_impairments(generate_bursts(rng)[1], rng)
    received += 20 * np.exp(2j * np.pi * frequency * np.arange(len(received)))
    for diagnose in (diagnosis.diagnose_fault, diagnosis.diagnose_low_snr):
        assert f"tone at {frequency:+.1%}" in diagnose(received, WAVEFORM)
        assert "carrier" not in diagnose(received, WAVEFORM)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_real_signal_is_not_reported_as_inverted(noise, rng):
    samples = generate_bursts(rng, bursts=1, blocks=1)[1].real
    for _ in range(8):
        received = (samples + noise * draw_complex_noise(rng, samples.shape)).astype(np.complex64)
        assert not find_bursts(received, blocks=1)[0].is_inverted


@pytest.mark.parametrize("slip", [-1, -2, -4, -1001, 4, 3000])
@pytest.mark.parametrize("burst_index", [0, 1])
def test_a_slipped_burst_is_read_from_both_ends(slip, burst_index, rng):
    sent, samples = generate_bursts(rng, bursts=2)
    received = apply_impairments(samples, rng, carrier=0.004, clock_ppm=70)
    index = 25_000 + 68_000 * burst_index
    received = np.concatenate(
        [received[:index], received[5000:][: max(slip, 0)], received[index - min(slip, 0) :]]
    )
    bursts = list(BurstModem(WAVEFORM, 1024).demodulate_bursts(SampleWindow([received])))[:2]
    for burst, blocks in zip(bursts, sent, strict=True):
        is_valid = burst.weights > 0.5
        assert is_valid.sum() > 16_384 + min(slip, 0) / 4 - 300
        assert measure_snr_db(burst.blocks[is_valid], blocks[is_valid]) > 13.3


@pytest.mark.parametrize("decimation", [0.6, 1, 2.4])
def test_a_conversion_is_continuous_across_chunks(decimation):
    tone = np.exp(2j * np.pi * 0.23 * np.arange(60_000)).astype(np.complex64)
    chunks = Conversion(decimation, 0.2).convert_chunks(np.array_split(tone, 7))
    output = np.concatenate(list(chunks))
    expected = np.exp(2j * np.pi * 0.03 * decimation * np.arange(len(output)))
    assert len(output) == pytest.approx(len(tone) / decimation, abs=40)
    assert np.abs(output - expected)[40:].max() < 0.01


def test_a_good_signal_has_no_fault_unless_the_model_expects_symbols(rng):
    received = apply_impairments(generate_bursts(rng)[1], rng, carrier=0.009, clock_ppm=90)
    assert diagnosis.diagnose_fault(received, WAVEFORM) is None
    assert "4 samples per symbol, and the model needs 1" in diagnosis.diagnose_oversampling(
        received
    )
    assert diagnosis.diagnose_oversampling(rng.choice(QAM, 50_000)) is None


@pytest.mark.parametrize("channel", ["awgn", "examples.radios:link"])
def test_a_wrapped_link_takes_blocks_at_the_snr_of_a_symbol(channel, rng):
    sent = 0.6 * rng.choice(QAM, (40, 1024))  # backed off, so that noise outweighs distortion
    with open_link(channel, settings=Settings(samples_per_symbol=4)) as link:
        measured = measure_snr_db(link.transmit_checked(sent, 10, (1, 2)), sent) - 20 * np.log10(
            0.6
        )
        assert link.compute_overhead(1024) == pytest.approx(1 + 1 / 64 + 1 / 48, abs=1e-4)
    assert measured == pytest.approx(10, abs=0.3 if channel == "awgn" else 0.8)


def test_a_link_that_loses_every_burst_is_diagnosed(rng):
    def decimate_samples(samples):
        return samples[:, ::2]

    link = open_link(decimate_samples, settings=Settings(samples_per_symbol=8))
    with pytest.raises(LinkError, match="there are 4 samples per symbol"):
        link.transmit_checked(rng.choice(QAM, (300, 1024)), 10, (1, 2))


def test_a_link_that_is_opened_again_has_one_waveform():
    first = open_link("awgn", settings=Settings(samples_per_symbol=2))
    second = open_link(first, settings=Settings(samples_per_symbol=4))
    assert second.link is first.link and second.waveform == WAVEFORM
