"""What a released version stored must keep opening. Add an archive for each new format."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import e2e_keras
from e2e_keras.backend import keras
from e2e_keras.core.units import to_iq
from e2e_keras.runs.store import load_model
from e2e_keras.serving.model import ServedModel

MESSAGES = [0, 1, 2, 3]


@pytest.fixture(autouse=True)
def released(workdir):
    """Runs of 2 bits in 2 uses, without their reports, and the export of `ddpg`."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), filter="data")


def apply_one_bit_link(x, rng):
    """The link of the run `ddpg`, whose models therefore have every optional layer."""
    y = x + 0.3 * (rng.standard_normal(x.shape) + 1j * rng.standard_normal(x.shape))
    return np.sign(y.real) + 1j * np.sign(y.imag)


def send_through_link(modem):
    return apply_one_bit_link(10 * modem.encode(MESSAGES), np.random.default_rng(0))


def encode_in_float64(transmitter):
    """In float32, a deep transmitter's blocks differ by more than 1e-6 between processors."""
    wide = keras.models.model_from_json(transmitter.to_json().replace('"float32"', '"float64"'))
    wide.set_weights(transmitter.get_weights())
    return wide(np.int32(MESSAGES))


@pytest.mark.parametrize("name", ["ddpg", "paper", "alternating"])
def test_runs_open(name):
    modem = e2e_keras.load(name)
    assert modem.run.read_history()[-1]["blocks_sent"] > 0
    transmitter = load_model(modem.run.folder, "transmitter")
    with np.load(Path(__file__).with_name("format_1_blocks.npz")) as expected:
        np.testing.assert_allclose(encode_in_float64(transmitter), expected[name], atol=1e-12)
    np.testing.assert_array_equal(to_iq(modem.codebook), transmitter(np.int32(MESSAGES)))
    np.testing.assert_array_equal(modem.run.read_codebook(), np.load(f"runs/{name}/codebook.npy"))
    if name != "alternating":
        critic = load_model(modem.run.folder, "critic")
        assert critic.count_params() > 0
        values = critic([np.ones((2, *each.shape[1:]), each.dtype) for each in critic.inputs])
        assert values.shape == (2,)
        assert np.isfinite(values).all()


def test_a_run_stored_in_format_1_still_works():
    shutil.unpack_archive(Path(__file__).with_name("format_1_run.tar.xz"), "runs", filter="data")
    modem = e2e_keras.load("old")
    assert modem.run.settings.bits == 2 and modem.run.read_history()[-1]["blocks_sent"] > 0
    np.testing.assert_allclose(modem.codebook, modem.run.read_codebook(), atol=1e-6)
    assert modem.decode(modem.encode(range(4))).tolist() == [0, 1, 2, 3]


def test_a_stored_evaluation_opens_and_still_describes_its_models():
    modem = e2e_keras.load("alternating")
    modem.run.report_path.touch()
    assert (modem.evaluation.point.errors, modem.evaluation.point.blocks) == (8020, 103_046)
    again = modem.evaluate(10, blocks=100_000, baselines=False).point
    assert again.bler == pytest.approx(modem.evaluation.point.bler, rel=0.07)


def test_the_export_is_served_and_agrees_with_its_run():
    modem, served = e2e_keras.load("ddpg"), ServedModel(Path("saved_models/ddpg/1"))
    outputs = served.get_signature("decode").run({"iq": to_iq(send_through_link(modem))}, (), 10**6)
    assert served.is_native_export
    assert (
        outputs["messages"].tolist() == modem.decode(send_through_link(modem)).tolist() == MESSAGES
    )


@pytest.mark.long
def test_an_unfinished_run_resumes_without_sending_its_blocks_again():
    Path("runs/ddpg/training.json").unlink()
    Path("l.py").write_text("def link(x, rng):\n    raise RuntimeError\n")
    modem = e2e_keras.train("l.py:link", name="ddpg", resume=True, evaluate=False)
    assert modem.run.read_history()[0]["blocks_sent"] == modem.run.settings.budget
    assert modem.decode(send_through_link(modem)).tolist() == MESSAGES
