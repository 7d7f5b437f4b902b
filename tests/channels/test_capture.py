"""Links fitted to recordings."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import savemat

from e2e_keras import iq
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import open_link
from e2e_keras.errors import UserError
from e2e_keras.evaluation.report.tables import format_summary
from e2e_keras.settings import Settings
from e2e_keras.waveform import pulses
from tests.evaluation.helpers import open_baseline, run_evaluation

SEED = (1, 2)
SYMBOLS = draw_complex_noise(np.random.default_rng(0), (6000,))
QPSK = np.exp(0.5j * np.pi * np.random.default_rng(1).integers(4, size=(4000, 2))).astype("c8")


def amplify_signal(x):
    return x * (1 - 0.03 * np.abs(x) ** 2 + 0.02j * np.abs(x) ** 2)


def compute_power_db(error):
    return 10 * np.log10(np.mean(np.abs(error) ** 2))


@pytest.fixture
def capture(workdir):
    def open_link_for(sent, received, options=""):
        iq.write("sent.cf32", sent, overwrite=True)
        iq.write("received.cf32", received, overwrite=True)
        return open_link(f"capture:sent=sent.cf32,received=received.cf32,{options}")

    return open_link_for


@pytest.mark.parametrize("lag", [-700, 0, 1234])
def test_a_known_response_is_recovered_at_any_lag_and_scale(capture, lag, capsys):
    received = 1e-3j * amplify_signal(SYMBOLS)
    link = capture(1348 * SYMBOLS, np.pad(received, (lag, 0)) if lag > 0 else received[-lag:])
    assert link.held_out_db < -55
    assert f"held-out error {link.held_out_db:.1f} dB" in capsys.readouterr().err
    ramp = np.linspace(0.1, 2, 200)[:, None].astype("c8")
    expected = 1j * amplify_signal(ramp) / abs(amplify_signal(1))
    assert compute_power_db(link.transmit_checked(ramp, 100, SEED) - expected) < -45


def test_a_capture_takes_a_format(workdir):
    iq.write("a.bin", SYMBOLS, "cf64")
    with pytest.raises(UserError, match="format="):
        open_link("capture:sent=a.bin,received=a.bin")
    assert open_link("capture:sent=a.bin,received=a.bin,format=cf64").held_out_db < -55


def test_one_file_may_hold_both_recordings(workdir):
    savemat("both.mat", {"before": SYMBOLS, "after": amplify_signal(SYMBOLS)})
    link = open_link("capture:sent=both.mat:before,received=both.mat:after")
    symbol = np.full((1, 1), 2, np.complex64)
    expected = amplify_signal(symbol) / abs(amplify_signal(1))
    assert link.transmit_checked(symbol, 100, SEED) == pytest.approx(expected, abs=0.02)


def test_the_error_is_measured_on_samples_held_out_of_the_fit(capture):
    received = SYMBOLS.copy()
    received[4800:] *= 1.1
    assert capture(SYMBOLS, received).held_out_db == pytest.approx(
        compute_power_db(0.1 / 1.1), abs=0.2
    )


@pytest.mark.parametrize("oversampling", [2, 4, 8])
def test_an_oversampled_capture_gets_pulses_sampled_at_the_right_instant(capture, oversampling):
    sent = pulses.shape_pulses(SYMBOLS, oversampling)
    delayed = np.fft.ifft(np.fft.fft(sent) * np.exp(-2j * np.pi * 0.4 * np.fft.fftfreq(len(sent))))
    link = capture(sent, delayed)
    assert link.oversampling == oversampling
    assert compute_power_db(link.transmit_checked(QPSK, 100, SEED) - QPSK) < -35
    assert compute_power_db(link.transmit_checked(QPSK, 10, SEED) - QPSK) == pytest.approx(
        -10, abs=0.2
    )


def test_leaving_the_captured_range_is_reported_once_and_clipped(capture, capsys):
    link = capture(SYMBOLS, amplify_signal(SYMBOLS))
    link.transmit_checked(QPSK, 10, SEED)
    assert "Warning" not in capsys.readouterr().err
    clipped, also_clipped = (
        link.transmit_checked(10 * QPSK, 100, SEED),
        link.transmit_checked(20 * QPSK, 100, SEED),
    )
    assert capsys.readouterr().err.count("left the range") == 1
    assert clipped == pytest.approx(also_clipped, abs=1e-3)


def test_a_capture_of_constant_amplitude_does_not_cover_weak_symbols(capture, capsys):
    capture(QPSK, QPSK).transmit_checked(0.5 * QPSK, 10, SEED)
    assert "left the range" in capsys.readouterr().err


def test_a_wider_band_than_the_capture_and_a_poor_fit_are_reported(capture, capsys):
    sent = pulses.shape_pulses(SYMBOLS, 4)
    capture(
        sent,
        sent + 0.2 * draw_complex_noise(np.random.default_rng(2), sent.shape),
        "oversampling=2",
    )
    warnings = capsys.readouterr().err
    assert "frequencies that the capture does not cover" in warnings
    assert "unexplained" in warnings


@pytest.mark.parametrize(
    ("received", "options", "cause"),
    [
        (SYMBOLS[:500], "", "holds 500 samples"),
        (SYMBOLS.real, "", "both I and Q"),
        (0 * SYMBOLS, "", "holds no signal"),
        (
            draw_complex_noise(np.random.default_rng(2), (6000,)),
            "",
            "does not explain|one transmission",
        ),
        (SYMBOLS, "test_sent=sent.cf32", "both"),
        (SYMBOLS, "oversampling=0", "oversampling must be"),
    ],
)
def test_an_unusable_capture_is_diagnosed(capture, received, options, cause):
    with pytest.raises(UserError, match=cause):
        capture(SYMBOLS, received, options)


def test_a_measured_amplifier_is_fitted(shared, monkeypatch):
    monkeypatch.chdir(shared / "data" / "amplifier")
    spec = "capture:sent=train_input.csv,received=train_output.csv"
    assert open_link(spec).held_out_db < -36
    tested = open_link(f"{spec},test_sent=test_input.csv,test_received=test_output.csv")
    assert tested.held_out_db < -36.8  # what a plain memory polynomial reaches


@pytest.mark.parametrize("frame", [1, 64])
def test_an_evaluation_says_that_it_measured_the_fitted_model(capture, frame):
    link = capture(SYMBOLS, amplify_signal(SYMBOLS))
    settings = Settings(bits=1, uses=1, pilots=0, frame=frame)
    bpsk = SimpleNamespace(
        encode=lambda messages: (1 - 2 * messages + 0j).reshape(len(messages), -1),
        decode=lambda received: (received[:, 0].real < 0).astype(int),
        llr=lambda received: received.real[..., None],
    )
    modem = open_baseline(bpsk, settings).modem
    result = run_evaluation(modem, link, settings, 10, baselines=False, blocks=64)
    assert "not through the device" in format_summary(result)
    assert open_link(link, settings=Settings(samples_per_symbol=4)).caveats == link.caveats
