"""A run of frames and its export, as format 2 stored them, must keep working."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import e2e_keras
from e2e_keras.core.units import to_iq
from e2e_keras.export.savedmodel import read_metadata
from e2e_keras.runs.store import load_model
from e2e_keras.serving.model import ServedModel

EXPORT = Path("saved_models/framed/1")
LLR_TOLERANCE = {"rtol": 1e-3, "atol": 1e-2}  # processors round float32 differently


@pytest.fixture(autouse=True)
def released(workdir):
    """The run `framed`, its export, and what it made of four frames when it was stored.

    It has 2 pilots and 16 messages of 2 bits. Its link is `rayleigh`, so that the receiver has
    the layers that estimate a gain.
    """
    shutil.unpack_archive(Path(__file__).with_name("format_2.tar.xz"), filter="data")
    with np.load("by_the_release.npz") as arrays:
        return dict(arrays)


def test_the_run_opens():
    modem = e2e_keras.load("framed")
    assert json.loads((modem.run.folder / "run.json").read_bytes())["format"] == 2
    assert (modem.bits, modem.frame, modem.length) == (2, 16, 18)
    assert modem.run.read_history()[-1]["blocks_sent"] == 1024
    assert load_model(modem.run.folder, "critic").count_params() > 0


def test_it_encodes_and_decodes_as_it_did(released):
    modem = e2e_keras.load("framed")
    np.testing.assert_allclose(modem.encode(released["messages"]), released["sent"], atol=1e-5)
    np.testing.assert_allclose(modem.llr(released["received"]), released["llr"], **LLR_TOLERANCE)
    np.testing.assert_array_equal(modem.decode(released["received"]), released["messages"])


def test_its_evaluation_opens_and_still_describes_its_models():
    modem = e2e_keras.load("framed")
    modem.run.report_path.touch()
    stored = modem.evaluation.point
    assert (stored.blocks, len(stored.bit_gmi)) == (512, 2)
    again = modem.evaluate(20, blocks=4096, baselines=False).point
    assert again.gmi == pytest.approx(stored.gmi, abs=0.05)


def test_the_export_is_served(released):
    served, iq = ServedModel(EXPORT), to_iq(released["received"])

    def run_signature(signature, **inputs):
        return served.get_signature(signature).run(inputs, (), 10**6)

    assert served.is_native_export and read_metadata(EXPORT).frame == 16
    sent = run_signature("encode", messages=released["messages"])["iq"]
    np.testing.assert_allclose(sent, to_iq(released["sent"]), atol=1e-5)
    np.testing.assert_array_equal(run_signature("decode", iq=iq)["messages"], released["messages"])
    llr = run_signature("decode_soft", iq=iq)["llr"]
    np.testing.assert_allclose(llr, released["llr"], **LLR_TOLERANCE)
