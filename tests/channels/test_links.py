"""One contract for every way to attach a link, then specs, functions and subprocesses."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from benchmarks import flowgraph
from e2e_keras import iq
from e2e_keras.channels.link import SimulatedLink
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.open import is_external_channel, open_link
from e2e_keras.errors import LinkError, UserError

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SEED = (1, 2)
ONES = np.ones((4, 3), np.complex64)
PROGRAM = """
import struct, sys, time
read, write = sys.stdin.buffer.read, sys.stdout.buffer.write
print({greeting!r}, flush=True)
while header := read(16):
    blocks, length, seed, snr_db = struct.unpack("<IIIf", header)
    {action}
    sys.stdout.flush()
"""
ECHO = "write(struct.pack('<II', blocks, length) + read(8 * blocks * length))"


def write_program(directory, action=ECHO, greeting="e2e-link 1"):
    script = directory / "my link.py"
    script.write_text(PROGRAM.format(greeting=greeting, action=action))
    return "exec:" + shlex.join([sys.executable, str(script)])


def draw_qpsk(*shape):
    return np.exp(0.5j * np.pi * np.random.default_rng(0).integers(4, size=shape)).astype("c8")


def make_capture_spec(directory, stack):
    sent = draw_complex_noise(np.random.default_rng(0), (4000,))
    iq.write(directory / "sent.cf32", sent)
    iq.write(directory / "received.npy", 50 * np.roll(sent, 9))
    (directory / "link.toml").write_text('[capture]\nsent = "sent.cf32"\nreceived = "received.npy"')
    return str(directory / "link.toml")


def make_octave_spec(directory, stack):
    if not shutil.which("octave-cli"):
        pytest.skip("needs Octave")
    return "exec:" + shlex.join(["octave-cli", "--quiet", str(EXAMPLES / "octave_link.m")])


def start_flowgraph(directory, stack):
    if not flowgraph.is_gnu_radio_installed():
        pytest.skip("needs GNU Radio")
    return stack.enter_context(flowgraph.start_flowgraph("--snr-db", "20", "--taps", "1", "0.4j"))


def make_chain_spec(directory, stack):
    stages = ['kind = "rapp"\nbackoff_db = 30', 'kind = "awgn"', 'kind = "converter"\nbits = 12']
    (directory / "link.toml").write_text("".join(f"[[stage]]\n{stage}\n" for stage in stages))
    return str(directory / "link.toml")


# name: (how to make its spec, its response to unit-amplitude symbols, whether it runs code)
KINDS = {
    "built-in": (lambda *_: "awgn", [1, 0], False),
    "chain": (make_chain_spec, [1, 0], False),
    "capture": (make_capture_spec, [1, 0], False),
    "function": (lambda *_: f"{EXAMPLES / 'numpy_link.py'}:link", [1, 0.4j], True),
    "octave": (make_octave_spec, [1, 0.4j], True),
    "gnuradio": (start_flowgraph, [1, 0.4j], True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_link_meets_the_contract(kind, tmp_path):
    make_spec, taps, is_live = KINDS[kind]
    sent = draw_qpsk(2000, 5)
    expected = taps[0] * sent[:, 1:] + taps[1] * sent[:, :-1]
    with ExitStack() as stack:
        spec = make_spec(tmp_path, stack)
        assert is_external_channel(spec) == is_live
        for _ in range(2):  # gain, phase, lag and noise are the same at every opening
            with open_link(spec) as link:
                received = link.transmit_checked(sent, 20, SEED)
                assert (received.shape, received.dtype) == (sent.shape, np.complex64)
                assert np.array_equal(sent, draw_qpsk(2000, 5))
                error = np.mean(np.abs(received[:, 1:] - expected) ** 2)
                assert error == pytest.approx(0.01, rel=0.06)
                assert not np.array_equal(received, link.transmit_checked(sent, 20, (3, 4)))
                if link.takes_snr:
                    assert np.array_equal(received, link.transmit_checked(sent, 20, SEED))
                    assert link.transmit_checked(sent, 60, SEED)[:, 1:] == pytest.approx(
                        expected, abs=0.01
                    )
                assert link.transmit_checked(sent[:1], 20, SEED).shape == (1, 5)
            link.close()  # a second time


def test_built_in_names_take_parameters():
    link = open_link("Multipath: taps=2, K=3, per-symbol=True")
    assert (link.taps, link.k, link.per_symbol) == (2, 3.0, True)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("raleigh", "unknown channel 'raleigh'; use awgn, rayleigh"),
        ("multipath:tap=2", "did you mean taps"),
        ("multipath:taps=2.5", "taps must be a whole number"),
        ("rician:k=nan", "k must be a number"),
        ("rician:k=1,k=2", "once"),
        ("rician:3", "KEY=VALUE"),
        ("awgn:k=1", "takes no parameters"),
        ("link.py", "link.py:FUNCTION"),
        ("absent.py:link", "no file absent.py"),
        ("absent.toml", "no file absent.toml"),
        ("absent_module:link", "No module named"),
        ("link.py:lnk", "it defines link, with_gain"),
        ("link.py:with_gain", "missing a required argument: 'gain'"),
        ("link.py:link,timeout=0", "timeout must be from"),
        ("broken.py:link", r"ZeroDivisionError.*broken.py, line 2"),
        ("exec:", "command must be text"),
        ("exec:./absent", "cannot start"),
        ("capture:sent=a.cf32", "received is missing"),
        ("two.toml", "must hold"),
    ],
)
def test_bad_specs_name_the_cause(spec, cause, workdir):
    Path("link.py").write_text("def link(x): return x\ndef with_gain(x, gain): return x")
    Path("broken.py").write_text("\n1 / 0")
    Path("two.toml").write_text("[exec]\n[capture]")
    with pytest.raises(UserError, match=cause):
        open_link(spec)


def test_a_simulated_link_needs_only_apply():
    class ScalingLink(SimulatedLink):
        def apply(self, iq, snr_db, seed):
            return snr_db * iq

    assert np.array_equal(ScalingLink().transmit_checked(ONES, 2, SEED), 2 * ONES)


def test_checking_whether_a_spec_runs_code_runs_nothing(workdir):
    Path("link.py").write_text("open('ran', 'w')")
    Path("link.toml").write_text('[exec]\ncommand = "touch ran"')
    specs = ["link.py:f", "link:f", "link.toml", "exec:touch ran", "EXEC:command=touch ran", "zmq"]
    assert all(map(is_external_channel, specs))
    assert not Path("ran").exists()


def test_a_file_imports_sibling_files_and_a_module_is_found_in_the_working_directory(workdir):
    Path("my links").mkdir()
    Path("my links/link_gain.py").write_text("GAIN = 3")
    Path("my links/a.py").write_text("from link_gain import GAIN\ndef f(x): return GAIN * x")
    Path("link_module.py").write_text("def f(x): return 2 * x")
    for spec, gain in [("my links/a.py:f", 3), ("link_module:f", 2)]:
        with open_link(spec) as link:
            assert np.array_equal(link.transmit_checked(ONES, 0, SEED), gain * ONES)
            assert not link.takes_snr


def test_a_file_is_compiled_again_after_an_edit_that_keeps_its_size_and_time(workdir):
    for gain in (2, 3):
        Path("link.py").write_text(f"def f(x): return {gain} * x")
        os.utime("link.py", (1e9, 1e9))
        with open_link("link.py:f") as link:
            assert np.array_equal(link.transmit_checked(ONES, 0, SEED), gain * ONES)


def test_a_function_may_write_into_its_input_and_reuse_its_output():
    buffer = np.zeros_like(ONES)

    def scale_in_place(x, *, snr_db):
        x *= snr_db
        buffer[:] = x
        return buffer

    with open_link(scale_in_place) as link:
        first, second = link.transmit_checked(ONES, 2, SEED), link.transmit_checked(ONES, 3, SEED)
    assert (ONES == 1).all() and (first == 2).all() and (second == 3).all()


def test_a_function_may_return_tensors_and_real_samples():
    from e2e_keras.backend import tf

    with open_link(lambda x: tf.concat([tf.math.real(x), tf.math.imag(x)], 1)) as link:
        assert link.transmit_checked(ONES, 0, SEED).tolist() == [[1, 1, 1, 0, 0, 0]] * 4


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: {}["gain"], r"KeyError: 'gain' \(test_links.py, line \d+\)"),
        (lambda x: sys.exit(3), "SystemExit: 3"),
        (lambda x: None, "returned None"),
        (lambda x: x[1:], r"must return shape \[4, samples\]"),
        (lambda x: [[1], [1, 2]], "one array"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x.astype(complex) * 1e60, "beyond float32"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_failing_function_is_diagnosed(function, cause):
    with open_link(function) as link, pytest.raises(LinkError, match=cause):
        link.transmit_checked(ONES, 0, SEED)


def test_a_function_that_hangs_times_out():
    release = threading.Event()
    link = open_link(lambda x: release.wait(), timeout=0.05)
    with pytest.raises(LinkError, match=r"did not answer within 0\.05 s"):
        link.transmit_checked(ONES, 0, SEED)
    release.set()


def test_a_program_may_respond_while_it_reads(tmp_path):
    action = "write(header[:8]); [write(read(8 * length)) for _ in range(blocks)]"
    sent = draw_qpsk(50_000, 9)
    with open_link(write_program(tmp_path, action)) as link:
        assert np.array_equal(link.transmit_checked(sent, 0, SEED), sent)
        assert not link.takes_snr


def test_a_program_in_a_toml_file_runs_in_that_directory(tmp_path):
    write_program(tmp_path)
    command = shlex.join([sys.executable, "my link.py"])
    (tmp_path / "link.toml").write_text(f'[exec]\ncommand = "{command}"\ntimeout = 20')
    with open_link(str(tmp_path / "link.toml")) as link:
        assert link.timeout == 20
        assert np.array_equal(link.transmit_checked(ONES, 0, SEED), ONES)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("time.sleep(60)", "did not answer within 0.3 s"),
        ("write(header[:8] + read(8 * blocks * length)[8:])", "every sample that its header"),
        ("sys.exit('no licence')", "ended with status 1: no licence"),
        ("print('debugging')", "text on its standard output"),
        (ECHO + "; write(bytes(8))", "too many samples"),
    ],
)
def test_a_failing_program_is_diagnosed_and_killed(action, cause, tmp_path):
    before = set(psutil.Process().children())
    with open_link(write_program(tmp_path, action)) as link:
        link.timeout = 0.3 if "within" in cause or "every" in cause else 30
        with pytest.raises(LinkError, match=cause):
            for _ in range(2):
                link.transmit_checked(ONES, 0, SEED)
        with pytest.raises(LinkError, match="has been stopped"):
            link.transmit_checked(ONES, 0, SEED)
    assert set(psutil.Process().children()) <= before


def test_windows_gets_the_command_line_with_its_backslashes(monkeypatch):
    command, popen = r'C:\tools\link.exe "D:\my links\a.m"', Mock(side_effect=OSError)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="cannot start"):
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "Popen", popen)
        open_link(f"exec:{command}")
    assert popen.call_args.args == (command,)


def test_a_program_must_print_a_greeting(tmp_path):
    with pytest.raises(LinkError, match="must first print"):
        open_link(write_program(tmp_path, greeting="Welcome!"))


@pytest.mark.parametrize("spec", ["~nobody-here/a.toml", "~nobody-here/a.py:link"])
def test_an_unknown_home_directory_is_a_missing_file(spec):
    with pytest.raises(UserError, match="there is no file ~nobody-here"):
        open_link(spec)
