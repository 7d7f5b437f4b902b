"""Atomic writes, when they replace a file and when their writer is stopped."""

import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from e2e_keras import iq
from e2e_keras.core import files
from e2e_keras.core.pipes import check_output_path
from e2e_keras.errors import UserError
from e2e_keras.runs.directory import write_json


def test_an_overwritten_file_keeps_its_mode_and_its_links(workdir):
    private = workdir / "elsewhere" / "private.cf32"
    iq.write(private, [1])
    private.chmod(0o600)
    Path("link.cf32").symlink_to(private)
    iq.write("link.cf32", [2j], overwrite=True)
    assert Path("link.cf32").is_symlink() and iq.read(private) == [2j]
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


def test_overwriting_needs_no_chown(workdir, monkeypatch):
    monkeypatch.delattr("os.chown")
    for sample in (1, 2):
        iq.write("a.cf32", [sample], overwrite=True)
    assert iq.read("a.cf32") == [2]


def test_a_run_file_replaces_a_symlink_instead_of_following_it(workdir):
    Path("mine").write_text("kept")
    Path("export.json").symlink_to("mine")
    write_json(Path("export.json"), {"version": 1})
    assert Path("mine").read_text() == "kept" and "version" in Path("export.json").read_text()


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_draft_is_removed_only_after_its_writer_terminates(stored_run, stop_signal):
    def list_drafts():
        return list(Path().glob(".partial-*/big.cf32"))

    def write_in_same_directory(name):
        subprocess.run([*program, "encode", "demo", "1", "-o", name], check=True)

    program = [sys.executable, "-m", "e2e_keras"]
    Path(".partial-my_notes").mkdir()
    Path("big").write_bytes(bytes(10**7))
    with subprocess.Popen([*program, "send", "demo", "big", "big.cf32", "--rate", "0.5"]) as send:
        try:
            while not list_drafts():
                assert send.poll() is None
                time.sleep(0.002)
            send.send_signal(signal.SIGSTOP)
            write_in_same_directory("first.cf32")
            assert list_drafts()
        finally:
            send.send_signal(stop_signal)
            send.send_signal(signal.SIGCONT)
    if stop_signal == signal.SIGKILL:
        write_in_same_directory("second.cf32")
    assert [path.name for path in Path().glob(".partial-*")] == [".partial-my_notes"]
    assert not Path("big.cf32").exists()


def test_a_sigmf_output_is_refused_early_if_its_other_file_exists(workdir):
    Path("out.sigmf-data").touch()
    with pytest.raises(UserError, match=r"out\.sigmf-data already exists"):
        check_output_path(Path("out.sigmf-meta"), False, [], is_sigmf=True)
    check_output_path(Path("out.sigmf-meta"), True, [], is_sigmf=True)
    check_output_path(Path("out.sigmf-meta"), False, [])  # `receive` writes only the named file


def test_only_abandoned_drafts_are_removed(workdir):
    with files.write_atomically(Path("run/evaluations/report.html")) as draft:
        draft.write_text("complete")
        shutil.copytree(draft.parent, abandoned := Path("run", draft.parent.name))
        files.remove_stale_temporary_files(Path("run"), recursive=True)
        assert not abandoned.exists()
    assert Path("run/evaluations/report.html").read_text() == "complete"
