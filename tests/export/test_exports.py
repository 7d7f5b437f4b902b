import ctypes
import resource
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.io import loadmat

from e2e_keras import iq
from e2e_keras.backend import keras
from e2e_keras.cli import main
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.export import c, c_layers, radio
from e2e_keras.export.c_program import CProgram
from e2e_keras.export.fixed_point import quantise_codebook
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
from e2e_keras.runs.directory import read_json, write_json
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver
from e2e_keras.schemes.block.networks.receiver import Projection, Scaling, build_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.schemes.block.reference.networks import alternating, paper
from e2e_keras.settings import Settings

SMALL = Settings(bits=4, uses=3, pilots=2)
SCALING = Scaling(3 - 1j, 20.0)
RECEIVERS = {
    "plain": lambda: build_receiver(16, 7, SCALING, rank=0),
    "flexible": lambda: build_receiver(16, 7, SCALING, rank=3, own_noise=True, flexible=True),
    "judging": lambda: build_receiver(16, 7, SCALING, rank=2, noise_freedom=12, logit_scale=0.5),
    "own noise": lambda: build_receiver(16, 7, SCALING, rank=0, own_noise=True, noise_freedom=14),
    # Seven samples are projected to the one that a mixture detector takes.
    "mixture": lambda: build_receiver(
        16, 1, Scaling(), rank=0, components=3, projection=Projection(SCALING, np.eye(14, 2))
    ),
    "paper": lambda: paper.build_receiver(SMALL, 7, SCALING),
    "alternating": lambda: alternating.build_receiver(SMALL, 7, SCALING),
}
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def run_export(*options):
    return CliRunner().invoke(main, ["export", "demo", *options])


def build_perturbed_modem(kind):
    """Every weight is perturbed, so that no layer's output is masked by a zero initialiser."""
    receiver, rng = RECEIVERS[kind](), np.random.default_rng(0)
    receiver.set_weights([w + rng.normal(0, 0.1, w.shape) for w in receiver.get_weights()])
    return LearnedBlockTransceiver(
        build_transmitter(SMALL, draw_random_symbols(SMALL, "")), receiver, 4
    )


@needs_compiler
@pytest.mark.parametrize("kind", RECEIVERS)
def test_c_gives_the_logits_of_keras(kind, tmp_path):
    modem = build_perturbed_modem(kind)
    c.generate_sources(modem, tmp_path)
    command = ["cc", *STRICT, "-shared", "-fPIC", "modem.c", "golden.c", "-lm", "-o", "modem.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "modem.so")
    blocks = np.random.default_rng(1).normal(0, 20, (20, 7, 2)).astype(np.float32)
    logits = np.zeros((20, 16), np.float32)
    for block, row in zip(blocks, logits, strict=True):
        library.modem_logits(block.ctypes, row.ctypes)
    np.testing.assert_allclose(logits, modem.receiver(blocks), rtol=1e-4, atol=1e-4)
    assert library.main() == 0
    assert library.modem_decode(blocks[0].ctypes, None) == logits[0].argmax()
    llr = np.zeros((20, 4), np.float32)
    assert not any(
        library.modem_llr(b.ctypes, row.ctypes) for b, row in zip(blocks, llr, strict=True)
    )
    np.testing.assert_allclose(
        llr.clip(-50, 50), modem.llr(from_iq(blocks)).clip(-50, 50), atol=0.01
    )
    blocks[0, 3, 1] = np.nan
    assert library.modem_llr(blocks[0].ctypes, llr.ctypes) == -1
    assert library.modem_decode(blocks[0].ctypes, None) == -1
    assert [library.modem_encode(m, blocks.ctypes) for m in (-1, 15, 16)] == [-1, 0, -1]


@pytest.mark.parametrize("kind", ["flexible", "judging", "mixture"])
def test_a_long_input_goes_through_xla_and_gives_the_logits_of_keras(kind):
    modem = build_perturbed_modem(kind)
    blocks = np.random.default_rng(1).normal(0, 20, (140_000, 7, 2)).astype(np.float32)
    logits = modem.receiver(blocks).numpy()
    chosen = np.take_along_axis(logits, modem.decode(from_iq(blocks))[:, None], 1)[:, 0]
    np.testing.assert_allclose(chosen, logits.max(1), atol=1e-3)


@needs_compiler
def test_c_that_disagrees_with_keras_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(c_layers.ACTIVATIONS, "tanh", "{0}")
    with pytest.raises(UserError, match="failed its check"):
        radio.write(build_perturbed_modem("alternating"), "c", tmp_path / "c", SMALL.pilots)
    assert not list(tmp_path.iterdir())


def test_c_names_a_layer_that_it_cannot_translate():
    block = keras.Input((2, 2))
    with pytest.raises(UserError, match="LayerNormalization"):
        CProgram(
            keras.Model(block, keras.layers.LayerNormalization()(block)), c_layers.TRANSLATORS, "iq"
        )


@needs_compiler
def test_c_export_passes_its_own_vectors(stored_run):
    assert run_export("--format", "c").exit_code == 0
    build = "cc -std=c99 -O2 modem.c golden.c -lm -o golden && ./golden"
    output = subprocess.check_output(build, shell=True, cwd="exports/demo/c", text=True)
    assert output == "64 of 64 golden vectors match\n"
    repeated = run_export("--format", "c")
    assert repeated.exit_code == 1 and "already exists" in repeated.stderr


@pytest.mark.parametrize("kind", ["flexible", "judging", "mixture", "paper", "alternating"])
def test_litert_matches_keras_at_any_batch_size(kind, tmp_path):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    modem = build_perturbed_modem(kind)
    radio.write(modem, "litert", tmp_path / "out", SMALL.pilots)
    run = runtime.Interpreter(str(tmp_path / "out/modem.tflite")).get_signature_runner
    for count in (1, 100):
        blocks = np.random.default_rng(1).normal(0, 20, (count, 7, 2)).astype(np.float32)
        assert (run("decode")(iq=blocks)["messages"] == modem.decode(from_iq(blocks))).all()
    golden = np.load(tmp_path / "out/golden.npz")
    np.testing.assert_allclose(run("encode")(messages=golden["messages"])["iq"], golden["sent"])


@pytest.mark.parametrize("kind", ["savedmodel", "litert", "c", "mat"])
def test_an_export_that_cannot_be_written_is_one_line_and_leaves_nothing(stored_run, kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        result = run_export("--format", kind, "--output", "out/new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.stderr.startswith("Error: ") and "File too large" in result.stderr
    assert not [path for path in Path("out").rglob("*") if path.is_file()]


def test_tables_hold_the_codebook_exactly(stored_run, transceiver):
    for kind in ("csv", "npz", "mat"):
        assert run_export("--format", kind, "--output", kind).exit_code == 0
    codebook = transceiver.codebook
    assert (iq.read("csv/codebook.csv") == codebook.ravel()).all()
    assert (np.load("npz/codebook.npz")["blocks"] == codebook).all()
    assert (loadmat("mat/codebook.mat")["blocks"] == codebook).all()
    golden = np.load("npz/golden.npz")
    assert (golden["iq"] == to_iq(codebook[golden["messages"]])).all()


def test_quantising_prints_a_loss_that_grows_with_fewer_bits(stored_run, transceiver):
    losses = {}
    for bits in ("3", "12"):
        result = run_export("--format", "npz", "--fixed-point", bits, "--blocks", "20000")
        losses[bits] = float(result.stdout.split("changes by ")[1].split("%")[0])
    assert losses["3"] > 15 and abs(losses["12"]) < 1
    stored = np.load("exports/demo/npz-12/codebook.npz")
    assert stored["iq"].dtype == np.int16
    step = 2.0 ** -stored["fraction_bits"]
    np.testing.assert_allclose(stored["iq"] * step, to_iq(transceiver.codebook), atol=step)


@pytest.mark.parametrize("power", ["block", "average"])
@pytest.mark.parametrize("peak_db", [None, 2.0])
def test_fixed_point_keeps_the_word_size_and_the_power_limits(power, peak_db):
    settings = replace(SMALL, power=power, peak_db=peak_db)
    codebook = compute_codebook(build_transmitter(settings, draw_random_symbols(settings, "")), 4)
    for bits in range(2, 17):
        fixed = quantise_codebook(codebook, bits, settings)
        assert 2 ** (bits - 2) - 1 <= np.abs(fixed.integers).max() < 2 ** (bits - 1)
        assert np.abs(to_iq(fixed.codebook - codebook)).max() <= 2.0**-fixed.fraction_bits
        energy = np.abs(fixed.codebook[:, settings.pilots :].astype(complex)) ** 2
        assert energy.mean(1 if power == "block" else None).max() <= 1 + 1e-12
        if peak_db is not None:
            assert energy.max() <= 10 ** (peak_db / 10)


def test_measuring_needs_a_link_that_runs_code_to_be_named_again(stored_run):
    Path("link.py").write_text("open('ran', 'w').close()\ndef clean(x): return x\n")
    stored = read_json(stored_run.folder / "run.json")
    stored["settings"]["channel"] = "link.py:clean"
    write_json(stored_run.folder / "run.json", stored)
    options = ["--format", "csv", "--fixed-point", "8", "--blocks", "100"]
    rejected = run_export(*options)
    assert rejected.exit_code == 1 and "--channel" in rejected.stderr
    assert "--blocks 0" in rejected.stderr
    assert not Path("ran").exists() and not Path("exports").exists()
    assert "not measurable" in run_export(*options, "--channel", "link.py:clean").stdout


def test_savedmodel_is_the_default_and_takes_the_next_version(stored_run):
    assert run_export().stdout == "Wrote saved_models/demo/1\n"
    assert run_export("--fixed-point", "8").exit_code == 2


@pytest.mark.parametrize(
    ("compiler", "cause"), [('"cc', "not a command"), (r"C:\absent", r"install C:\\absent")]
)
def test_a_bad_compiler_is_named(transceiver, tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UserError, match=cause):
        c.write(transceiver, tmp_path)
