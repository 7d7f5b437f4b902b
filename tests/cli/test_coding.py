import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.io import savemat

from e2e_keras import iq
from e2e_keras.cli import main
from e2e_keras.errors import UserError
from e2e_keras.export.savedmodel import export
from e2e_keras.iq.messages import read_messages
from e2e_keras.serving.config import watch_directory
from e2e_keras.serving.server import Server


def run_cli(line, **options):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)


@pytest.fixture(scope="module")
def address(transceiver, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    export(transceiver, root / "demo")
    with Server(watch_directory(root), port=0) as server:
        yield server.address


@pytest.mark.parametrize("served", [False, True])
def test_round_trip_through_files_and_pipes(stored_run, transceiver, address, served):
    server_options = f"--server {address} --model-version 1" if served else ""
    sent = np.arange(20_000) % 256  # more than one chunk of the reader, cut inside a block
    np.savetxt("sent.txt", sent)
    assert run_cli(f"encode demo -i sent.txt -o x.cf32 {server_options}").exit_code == 0
    np.testing.assert_array_equal(iq.read("x.cf32"), transceiver.encode(sent).ravel())
    run_cli(f"decode demo x.cf32 -o got.txt {server_options}")
    np.testing.assert_array_equal(np.loadtxt("got.txt"), sent)
    piped = run_cli(f"encode demo 128 -o - {server_options}").stdout_bytes
    llr = run_cli(f"decode demo - --show llr {server_options}", input=piped).stdout.split(",")
    assert [float(each) < 0 for each in llr] == [True] + [False] * 7


@pytest.mark.parametrize("name", ["x.ci16", "x.ci8", "x.cu8"])
def test_integer_formats_decode_at_the_training_scale(name, stored_run, transceiver, address):
    expected = transceiver.llr(transceiver.codebook[7:8])[0]
    for encode_options, decode_options in [("", ""), ("--full-scale 3", "--gain 3")]:
        run_cli(f"encode demo 7 -o {name} --overwrite {encode_options}")
        line = run_cli(f"decode demo {name} {decode_options} --show llr --server {address}").stdout
        np.testing.assert_allclose(np.array(line.split(","), float), expected, 0.1, 0.3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_invalid_input_reports_the_cause_and_preserves_files(stored_run, address):
    iq.write("cut.cf32", np.ones(10))
    Path("m.txt").write_text("1")
    Path("wide.csv").write_text("0,7\n1,9")
    np.save("none.npy", np.zeros(0, int))
    np.save("bad.npy", np.ones(9))
    Path("bad.npy").write_bytes(Path("bad.npy").read_bytes().replace(b"}", b"("))
    for line, cause in {
        "encode demo 256": "from 0 to 255",
        "encode demo": "either messages",
        "encode other 1": "no run 'other'",
        "encode demo 1 -o cut.cf32": "already exists",
        "encode demo -i m.txt -o m.txt --overwrite": "both an input",
        "decode demo cut.cf32 -o cut.cf32 --overwrite": "both an input",
        "encode demo -i bad.npy": "not a whole .npy",
        "encode demo -i none.npy": "holds no messages",
        "encode demo -i wide.csv": "one column or one row",
        f"encode caf\udce9 1 --server {address}": "printable text",
        f"decode demo cut.cf32 --gain 1e300 --server {address}": "too large",
        "decode demo bad.npy": "not a whole .npy",
        "encode demo 1 --server 8500": "HOST:PORT",
        "encode demo 1 --model-version 1": "needs --server",
        f"encode demo 1 --server {address} --model-version 5": "no model 'demo' of that version "
        "(Servable not found for request: Specific(demo, 5))",
        f"decode demo cut.cf32 -o out.txt --server {address}": "10 samples, but a block has 9",
        "encode demo -i absent.mat:x": "does not exist",
    }.items():
        result = run_cli(line)
        assert result.exit_code != 0 and cause in result.stderr.splitlines()[-1], line
    assert len(iq.read("cut.cf32")) == 10
    assert not Path("out.txt").exists()


def test_encoding_and_the_client_need_no_tensorflow(stored_run, address):
    script = f"""
import sys
from e2e_keras.cli import main
main(["encode", "demo", "9", "-o", "x.cf32"], standalone_mode=False)
main(["decode", "demo", "x.cf32", "--server", "{address}"], standalone_mode=False)
assert "tensorflow" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "9\n"


@pytest.mark.parametrize(
    "text",
    [
        "1 2 30",
        "\ufeff1;2;30\r\n",
        'Trial 4\n\nmessage\n"1"\n2.0\n\n30,\n',
        "1,0;2,0;30,0",
        "# message\n1.0e+00\n2.0e+00\n3.0e+01\n",
        ",0\n0,1\n1,2\n2,30\n",
        ",Message\n0,1\n1,2\n2,30\n",
        "message\n1,2,30",
        'Trial\n""\nmessage\n1\n2\n30\n',
        "sep=;\n1;2;30\n",
    ],
)
def test_message_files(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert read_messages(tmp_path / "m.csv").tolist() == [1, 2, 30]


@pytest.mark.parametrize(("name", "text"), [("m.txt", "0\n7\n"), ("m.csv", "message\n0\n7\n")])
def test_the_first_message_may_be_zero(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_messages(tmp_path / name).tolist() == [0, 7]


def test_encode_reads_standard_input(stored_run):
    assert (
        run_cli("encode demo -i -", input="0\n7\n").stdout
        == run_cli("encode demo 0 7").stdout
        != ""
    )


def test_encode_reads_a_named_variable(stored_run):
    savemat("m.mat", {"first": [7.0, 42.0], "second": [3.0]})
    assert run_cli("encode demo -i m.mat:first").stdout == run_cli("encode demo 7 42").stdout != ""
    assert "found first, second" in run_cli("encode demo -i m.mat").stderr
    assert "both an input" in run_cli("encode demo -i m.mat:first -o m.mat --overwrite").stderr


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0,7\n1,9\n",
        "0\n7\n42\n",
        "1\n,\n3\n",
        "id,message\n1,7\n2,42\nTotal,49\n",
        "1\n2.5\n",
        "1\ntotal\n",
        "message\nn/a\n1\n",
        "x\n1\n",
        "1,,3",
        '""',
        '""\n1\n',
        'message\n""\n1\n',
        "1, 2 3",
        '1\n""\n3\n',
        '7\n"1,000"\n',
        "1e99",
        "nan",
    ],
)
def test_ambiguous_message_files_are_rejected(tmp_path, text):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(UserError, match=r"m\.csv"):
        read_messages(tmp_path / "m.csv")
