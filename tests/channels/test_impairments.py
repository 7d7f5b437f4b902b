"""Each impairment against its closed form, and chains of them."""

from pathlib import Path

import numpy as np
import pytest

from e2e_keras.backend import tf
from e2e_keras.channels.impairments import build_chain
from e2e_keras.channels.open import open_link
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import UserError

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SEED = (1, 2)
AWGN = {"kind": "awgn"}
RAMP = np.linspace(0, 3, 31)[None] * np.exp(0.7j)
ONES = np.ones((20_000, 6))


def apply_stage(x, **stage):
    return build_chain([stage, AWGN]).transmit_checked(np.asarray(x, np.complex64), 200, SEED)


@pytest.mark.parametrize("p", [0.5, 2, 100])
def test_rapp_matches_its_closed_form(p):
    expected = RAMP / (1 + (np.abs(RAMP) / 2) ** (2 * p)) ** (1 / (2 * p))
    received = apply_stage(RAMP, kind="rapp", backoff_db=20 * np.log10(2), smoothness=p)
    assert received == pytest.approx(expected, abs=1e-5)


def test_saleh_is_the_published_model_at_unit_gain():
    scale = 10 ** (-6 / 20) / 1.1517**0.5
    r = scale * np.abs(RAMP)
    amplitude, phase = 2.1587 * r / (1 + 1.1517 * r**2), 4.0033 * r**2 / (1 + 9.104 * r**2)
    expected = amplitude * np.exp(1j * (phase + 0.7)) / (2.1587 * scale)
    received = apply_stage(RAMP, kind="saleh", backoff_db=6)
    assert received == pytest.approx(expected, abs=1e-5)
    assert np.abs(received).argmax() == 20  # an input of 2, which is 6 dB


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_converter_has_its_levels_and_six_db_a_bit(bits):
    link = build_chain([AWGN, {"kind": "converter", "bits": bits, "full_scale": 1}])
    x = from_iq(np.random.default_rng(0).uniform(-1, 1, (20_000, 1, 2)))
    error = np.mean(np.abs(link.transmit_checked(x, 200, SEED) - x) ** 2)
    assert error == pytest.approx(2 / 3 / 4**bits, rel=0.02)
    assert len(np.unique(link.transmit_checked(2 * x, 200, SEED).imag)) == 2**bits


def test_phase_noise_is_a_random_walk():
    phase = np.angle(apply_stage(ONES, kind="phase_noise", step_deg=5), deg=True)
    assert phase.var(0) == pytest.approx(25 * np.arange(6), rel=0.04, abs=1e-6)
    random_start = apply_stage(ONES, kind="phase_noise", step_deg=0, random_start=True)
    assert abs(random_start.mean()) < 0.02
    assert random_start[:, 0] == pytest.approx(random_start[:, 5], abs=1e-6)


def test_a_frequency_offset_has_its_mean_and_spread():
    time = np.arange(6)
    mean = apply_stage(ONES, kind="frequency_offset", cycles=0.1, spread=0.05).mean(0)
    assert mean == pytest.approx(np.exp(0.2j * np.pi * time) * np.sinc(0.1 * time), abs=0.02)


def test_iq_imbalance_has_the_textbook_image():
    tone = np.exp(2j * np.pi * np.arange(8) / 8)
    spectrum = np.abs(
        np.fft.fft(apply_stage([tone], kind="iq_imbalance", gain_db=1, phase_deg=5)[0])
    )
    g, c = 10 ** (1 / 20), np.cos(np.radians(5))
    image = (1 - 2 * g * c + g**2) / (1 + 2 * g * c + g**2)
    assert (spectrum[-1] / spectrum[1]) ** 2 == pytest.approx(image, rel=1e-4)


@pytest.mark.parametrize("name", ["satellite", "cheap_radio"])
def test_examples_compile_and_have_gradients(name):
    link = open_link(str(EXAMPLES / f"{name}.toml"))

    @tf.function(jit_compile=True)
    def compute_power(iq):
        with tf.GradientTape() as tape:
            tape.watch(iq)
            power = tf.reduce_mean(link.apply(iq, tf.constant(10.0), tf.constant(SEED)) ** 2) * 2
        return power, tape.gradient(power, iq)

    sent = np.tile(RAMP[:, :12], (2000, 1)).astype(np.complex64)
    power, gradient = compute_power(tf.constant(to_iq(sent)))
    assert float(power) == pytest.approx(
        np.mean(np.abs(link.transmit_checked(sent, 10, SEED)) ** 2), rel=0.05
    )
    assert np.isfinite(gradient).all() and np.any(gradient)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([{"kind": "rapp"}], "exactly one stage"),
        ([AWGN, {"kind": "rayleigh"}], "exactly one stage"),
        ([AWGN, {"kind": "rap"}], "stage 2 needs a kind"),
        (["awgn"], "stage 1 needs a kind"),
        ([{"kind": "rapp", "backoff": 1}], "stage 1: rapp.*did you mean backoff_db"),
        ([{"kind": "converter"}], "bits is missing"),
        ([{"kind": "converter", "bits": True}], "whole number"),
        ([AWGN, {"kind": "converter", "bits": 0}], "stage 2: bits must be from 1 to 16"),
        ([{"knd": "rapp"}], "stage 1 needs a kind.*knd"),
    ],
)
def test_an_invalid_stage_is_diagnosed(stages, cause):
    with pytest.raises(UserError, match=cause):
        build_chain(stages)
