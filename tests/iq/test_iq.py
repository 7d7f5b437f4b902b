import gzip
import hashlib
import json
import os
import pickle
import struct
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from scipy.io import savemat

from e2e_keras import iq
from e2e_keras.core.units import to_iq
from e2e_keras.errors import UserError
from e2e_keras.iq import raw

SAMPLES = np.array([0.5 - 0.25j, -1.5 + 2j, 0.125j], np.complex64)
PAIRS = to_iq(SAMPLES)


@pytest.mark.parametrize(
    "name", ["a.cf32", "a.CFILE", "a.cf64", "a.npy", "a.mat", "a.csv", "a.sigmf", "a.b.sigmf-data"]
)
def test_float_formats_round_trip_exactly(name, workdir):
    samples = np.random.default_rng(0).standard_normal(600).astype("f").view("F") * 1348
    iq.write_stream(name, np.array_split(samples, 3))
    assert (iq.read(name) == samples).all()
    with pytest.raises(UserError, match="already exists"):
        iq.write(name, SAMPLES)


@pytest.mark.parametrize(("name", "step"), [("a.sc16", 2**-14), ("a.ci8", 2**-6), ("a.cu8", 2**-7)])
def test_integer_scale_is_independent_of_the_samples(name, step, workdir):
    for amplitude in (0.5, 4):
        samples = amplitude * np.exp(2j * np.pi * np.arange(64) / 64)
        iq.write_stream(name, [samples], overwrite=True)
        np.testing.assert_allclose(to_iq(iq.read(name)), to_iq(0.25 * samples), atol=step)
    with pytest.raises(UserError, match=r"4\.1 would clip"):
        iq.write_stream(name, [np.array([-4.1j])], overwrite=True)
    assert len(iq.read(name)) == 64


def test_a_pipe_yields_samples_before_it_closes(monkeypatch):
    read_fd, write_fd = os.pipe()
    os.set_blocking(read_fd, False)
    with os.fdopen(read_fd) as reader, os.fdopen(write_fd, "wb", 0) as writer:
        monkeypatch.setattr("sys.stdin", reader)
        chunks = iq.stream_samples("-")
        writer.write(SAMPLES.tobytes()[:11])
        assert next(chunks).tolist() == SAMPLES[:1].tolist()
        writer.write(SAMPLES.tobytes()[11:])
        assert next(chunks).tolist() == SAMPLES[1:].tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.wav", (48_000, 3, False)),
        ("a.sigmf", (48_000, 3, False)),
        ("a.sigmf-data", (48_000, 3, False)),
        ("a.ci8", (None, 3, True)),
        ("a.csv", (None, None, False)),
    ],
)
def test_metadata(name, expected, workdir):
    iq.write_stream(name, [SAMPLES], sample_rate_hz=48_000)
    assert iq.read_metadata(name) == expected


def test_non_finite_samples_of_a_damaged_file_are_preserved(workdir):
    iq.write("a.cf32", [1, np.nan])
    assert np.isnan(next(iq.stream_samples("a.cf32", allow_damage=True))).tolist() == [False, True]


def test_raw_integers_are_read_with_unit_full_scale(workdir):
    (workdir / "a.cs16").write_bytes(b"\x00\x40\x00\x80")
    (workdir / "a.cu8").write_bytes(bytes([255, 0]))
    assert iq.read("a.cs16") == [0.5 - 1j]
    assert iq.read("a.cu8") == [1 - 1j]


@pytest.mark.parametrize("name", ["a.cf32", "a.npy", "a.sigmf-meta"])
def test_long_files_stream_in_chunks(name, workdir):
    samples = np.arange(2 * raw.CHUNK_SAMPLE_COUNT + 5) * 1j
    iq.write(name, samples)
    chunks = list(iq.stream_samples(name))
    assert max(map(len, chunks)) == raw.CHUNK_SAMPLE_COUNT
    assert (np.concatenate(chunks) == samples).all()


@pytest.mark.parametrize("name", ["a.sigmf", "a.sigmf-meta"])
def test_written_sigmf_passes_reference_validation(name, workdir):
    sigmf = pytest.importorskip("sigmf")
    iq.write(name, SAMPLES)
    recording = sigmf.fromfile(name)
    recording.validate()
    assert (recording.read_samples() == SAMPLES).all()


def test_sigmf_datatype_size_hash_and_channel_count(workdir):
    def read_recording(data, **fields):
        (workdir / "a.sigmf-data").write_bytes(data)
        global_fields = {f"core:{k}": v for k, v in {"version": "1.0.0", **fields}.items()}
        metadata = {"global": global_fields, "captures": [], "annotations": []}
        (workdir / "a.sigmf-meta").write_text(json.dumps(metadata))
        return iq.read("a.sigmf-meta")

    assert read_recording(b"\x40\x00\x80\x00", datatype="ci16_be") == [0.5 - 1j]
    with pytest.raises(UserError, match="integer number of samples"):
        read_recording(bytes(7), datatype="ci16_le")
    with pytest.raises(UserError, match="hash"):
        read_recording(bytes(8), datatype="ci16_le", sha512="0" * 128)
    with pytest.raises(UserError, match="2 channels"):
        read_recording(bytes(8), datatype="ci16_le", num_channels=2)


@pytest.mark.parametrize(
    "array", [SAMPLES.astype(">c16"), SAMPLES[None], PAIRS, PAIRS.T, PAIRS[None], PAIRS.copy("F")]
)
def test_npy_layouts(array, workdir):
    np.save("a.npy", array)
    assert (iq.read("a.npy") == SAMPLES).all()


def test_npy_is_never_unpickled(workdir):
    class PickleProbe:
        def __reduce__(self):
            return open, ("executed", "w")

    np.save("objects.npy", np.array([PickleProbe()]))
    (workdir / "pickle.npy").write_bytes(pickle.dumps(PickleProbe()))
    for name in ("objects.npy", "pickle.npy"):
        with pytest.raises(UserError, match="file of numbers"):
            iq.read(name)
    assert not (workdir / "executed").exists()


@pytest.mark.parametrize(
    "variables",
    [
        {"rx": SAMPLES, "fs": 1e6, "note": "text", "t": np.arange(3.0)},
        {"Q": SAMPLES.imag, "I": SAMPLES.real},
        {"capture": {"samples": SAMPLES[:, None], "fc": 2.4e9}},
        {"x": PAIRS},
        {"rx": SAMPLES, "I": SAMPLES.real, "Q": SAMPLES.imag},
    ],
)
def test_mat_layouts(variables, workdir):
    savemat("a.mat", variables, do_compression=True)
    assert (iq.read("a.mat") == SAMPLES).all()


def test_mat_version_7_3(workdir):
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["rx"] = SAMPLES[None].view([("real", "f"), ("imag", "f")])
        file["fs"] = [[1e6]]
        file["note"] = np.array([[104], [105]], np.uint16)
        file["note"].attrs["MATLAB_class"] = np.bytes_("char")
    assert (iq.read("a.mat") == SAMPLES).all()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"tx": SAMPLES, "rx": SAMPLES}, "tx, rx"), ({"x": np.outer(SAMPLES, SAMPLES)}, "one vector")],
)
def test_ambiguous_mat_is_rejected(variables, cause, workdir):
    savemat("a.mat", variables)
    with pytest.raises(UserError, match=cause):
        iq.read("a.mat")


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-0.25\n-1.5,2\n0,0.125",
        "\ufeffI;Q\r\n0,5;-0,25\r\n\r\n−1,5;2\r\n0;1,25E-1\r\n;\r\n",
        "Scope\nRate,1000\n\nt,Imag (V),Real (V)\ns,V,V\n0,-.25,.5\n1,2,-1.5\n2,.125,0",
        ',rx_i,rx_q,\n0,"0.5",-0.25,\n1, -1.5, 2,\n2,0,0.125,\n',
        "# Q I\n  -0.25   0.5\n 2 -1.5\n# pause\n0.125 0\n",
        "In-phase\tQuadrature\n0.5\t-0.25\n-1.5\t2\n0\t0.125\n",
        "0.5 - 0.25i\n-1.5 + 2i\n0+0.125i\n",
        "0.5-0.25i,-1.5+2i,0+0.125i\n",
        " (5.0e-01-2.5e-01j)\n (-1.5+2j)\n0.125j\n",
        ",0,1\n0,0.5,-0.25\n1,-1.5,2.0\n2,0.0,0.125\n",  # three from pandas
        ",0\n0,(0.5-0.25j)\n1,(-1.5+2j)\n2,0.125j\n",
        "0\n(0.5-0.25j)\n(-1.5+2j)\n0.125j\n",
        "# I then Q\n0.5 -0.25\n-1.5 2\n0 0.125\n",
        "# I then Q\n0.5,-0.25\n-1.5,2\n0,0.125\n",
        "# Q,I\n-0.25,0.5\n2,-1.5\n0.125,0\n",
        ",0.5,-0.25\n,-1.5,2\n,0,0.125\n",
        "0,5 -0,25\n-1,5 2\n0 0,125\n",
        "0.5-0.25J\n-1.5+2I\n0.125j\n",
        ",rx\n0,(0.5-0.25j)\n1,(-1.5+2j)\n2,0.125j\n",
        "2.4 GHz\n0.5-0.25j\n-1.5+2j\n0.125j\n",
        "I (V) Q (V) Mag (V)\n0.5 -0.25 0.6\n-1.5 2 2.5\n0 0.125 0.125\n",
        "t [µs] I [arb units] Q [arb units]\n0 0.5 -0.25\n1 -1.5 2\n2 0 0.125\n",
        ",\nScope,\n,\nI,Q\n[mV],[mV]\n0.5,-0.25\n-1.5,2\n0,0.125\n,\n",
        "t,I,Q\n0,0.5,-0.25\n####,-1.5,2\n### pause\n2,0,0.125\n",
        "I,Q,note\n0.5,-0.25\n-1.5,2\n0,0.125\n",
        "# t,I,Q,flag\n0,0.5,-0.25,\n1,-1.5,2,\n2,0,0.125,\n",
    ],
)
def test_csv_layouts(text, workdir):
    (workdir / "a.csv").write_text(text, "utf-8", newline="")
    assert (iq.read("a.csv") == SAMPLES).all()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"time,volts\n0,1\n1,2\n", "which of the 2 columns"),
        ("a.csv", b"1,2,3\n4,5,6\n", "which of the 3 columns"),
        ("a.csv", b"I,Q\n0,5,0,25\n1,5,2,5\n", "line 2 has 4 columns"),
        ("a.csv", b"I,Q\n1,2\n3,n/a\n", "line 3.*n/a"),
        ("a.csv", b"I,Q\n1,2\n3\n", "line 3 has 1 columns"),
        ("a.csv", b"I,Q\n1,2\n3,NaN\n", "sample 1 is NaN"),
        ("a.csv", b"I,Q\n#N/A,2\n3,4\n", "line 2.*#N/A"),
        ("a.csv", b"I,Q\n1,(2)\n", "line 2"),
        ("a.csv", b"I,Q\n1,2 3\n", "line 2.*'2 3'"),
        ("a.csv", b"I,Q\n", "no rows"),
        ("a.csv", b"I data Q data Mag\n0.3 -0.4 0.5\n", "line 2 has 3 columns; expected 5"),
        ("a.csv", b"I,V,Q,V,Mag,V\n0.3,-0.4,0.5\n", "line 2 has 3 columns; expected 6"),
        ("a.csv", b"I,Q\n1,2\n,\n3,4\n", "line 3 has only empty cells"),
        ("a.csv", b"I\tQ\n\t\n3\t4\n", "line 2 has only empty cells"),
        ("a.csv", b",\n0.5,0.25\n", "line 1 has only empty cells"),
        ("a.csv", b"I,Q\nERR,ERR\n3,4\n", "line 2.*ERR"),
        ("a.csv", b"I,Q\nsaturated,saturated\n3,4\n", "line 2.*saturated"),
        ("a.csv", b"I,Q\n1,2\n###,###\n3,4\n", "line 3.*###"),
        ("a.csv", b"t,I,Q\n0,1,2\n1,3,4\nTotal,4,6\n", "line 4 is a summary row"),
        ("a.csv", b"ERR\n0.5\n", "line 1.*ERR"),
        ("a.csv", b"0.5,0.25,clipped\n0.3,0.1\n", "3 columns at line 1"),
        ("a.csv", b"0\n0.5\n0.25\n", "pandas"),
        ("a.cf32", b"0.5,0.25\n" * 16, "it is text"),
        ("a.cf32.gz", gzip.compress(bytes(80)), "compressed"),
        ("a.npz", b"PK\x03\x04", "not a whole npz"),
        ("a.h5", b"nonsense", "not a whole hdf5"),
        ("a.wav", b"nonsense", "not a WAV"),
        ("a.cf32", bytes(12), "cut short"),
        ("a.cf32", b"\xff" * 8, "NaN"),
        ("a.cf32", b"", "no samples"),
        ("a.mat", b"# Created by Octave\n" * 9, "save -v7"),
        ("a.npy", b"", "not a whole"),
        ("a.sigmf", b"nonsense", "not a whole"),
        ("a.sigmf-meta", b"{}", "not a whole"),
        ("a.bin", bytes(8), "cannot tell the IQ format.*--format"),
        ("cf32_to_ci16.iq", bytes(8), "--format"),
        ("a.csv", b",0.5\n1.5,0.125\n2.5,0.25", "line 1.*empty cell"),
        ("a.csv", b"Amplitude\n0,5\n1,25", "decimal comma"),
        ("a.csv", b"0,0.5\n0.001,-0.25\n0.002,0.75", "as a time"),
        ("a.csv", b"0,1\n0.5,-0.25\n1.5,2.0", "pandas"),
        ("a.csv", b"# Q then I\n0.5 -0.25\n-1.5 2", "Q first"),
        ("a.csv", b"# mag,phase\n0.5,-0.25\n1.5,2", "magnitude and phase"),
        ("a.csv", b'I,Q\n"1,250",-300\n12,7', "line 2.*thousands"),
        ("a.csv", b"I;Q\n1.250,5;3\n", "line 2.*thousands"),
        ("a.csv", b"n/a\n0.5\n", "line 1"),
        ("a.csv", b"0.5+x\n1.5+2j\n", "above line 2.*neither"),
        ("a.csv", b'rx\n0.5\n""\n1.5\n', "line 3.*empty cell"),
        ("a.csv", b"1+2j,good\n3+4j,bad\n", "need a header"),
        ("a.csv", b"I;Q\n1.250;3\n", "line 2.*thousands"),
    ],
)
def test_invalid_file_error_names_the_cause(name, content, cause, workdir):
    (workdir / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        iq.read(name)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_windows_text_encodings(encoding, workdir):
    Path("a.txt").write_text("I (µV)\tQ (µV)\r\n0.5\t-0.25\r\n-1.5\t2\r\n0\t0.125\r\n", encoding)
    assert (iq.read("a.txt") == SAMPLES).all()


def test_three_decimals_between_commas_are_not_thousands(workdir):
    Path("a.csv").write_text("I,Q\n1.125,0\n0,-1.375\n")
    assert iq.read("a.csv").tolist() == [1.125, -1.375j]


def test_time_column_detection_without_a_header(workdir):
    tone, step = np.exp(0.005j * np.arange(2000)), np.arange(2000) > 300
    for samples in (tone, tone * step):
        np.savetxt("a.csv", to_iq(samples) + 0, "%.9g", ",")
        np.testing.assert_allclose(iq.read("a.csv"), samples, atol=1e-6)
    for columns in ([np.arange(2000), step / 2], [np.arange(2000) % 500, tone.imag]):
        np.savetxt("a.csv", np.transpose(columns), "%.3f", ",")
        with pytest.raises(UserError, match="as a time"):
            iq.read("a.csv")


def test_signal_selection_ignores_short_arrays(workdir):
    signal = np.tile(SAMPLES, 100)
    savemat("a.mat", {"I": signal.real, "Q": signal.imag, "h": SAMPLES})
    assert (iq.read("a.mat") == signal).all()
    savemat("b.mat", {"x": to_iq(signal), "h": SAMPLES})
    with pytest.raises(UserError, match="found h, x"):
        iq.read("b.mat")


def test_format_is_inferred_from_a_word_in_the_name(workdir):
    for name in ("x_cf32.iq", "gqrx_20240101_120000_433920000_1800000_fc.raw", "X.FC32.BIN"):
        SAMPLES.tofile(name)
        assert (iq.read(name) == SAMPLES).all()


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_wav_signature_rejects_other_formats(subtype, workdir):
    soundfile.write("a.wav", np.tile(PAIRS / 4, (100, 1)), 2_048_000, subtype)
    np.testing.assert_allclose(iq.read("a.wav"), np.tile(SAMPLES / 4, 100), atol=2**-7)
    for file_format in set(iq.FORMATS) - {"wav"}:
        with pytest.raises(UserError, match="it is a wav file"):
            iq.read("a.wav", file_format)


def save_sigmf(meta, data, content, captures=(), annotations=(), **global_fields):
    def add_namespace(fields):
        return {f"core:{name}": value for name, value in fields.items()}

    Path(data).write_bytes(content)
    global_fields = add_namespace({"datatype": "cf32_le", "version": "1.2.0", **global_fields})
    lists = {
        "captures": [*map(add_namespace, captures)],
        "annotations": [*map(add_namespace, annotations)],
    }
    Path(meta).write_text(json.dumps({"global": global_fields, **lists}))


@pytest.mark.parametrize("first", [0, 1000], ids=["relative", "absolute"])
def test_sigmf_with_headers_between_its_segments_and_an_offset(first, workdir):
    content = b"HEAD" + SAMPLES[:1].tobytes() + b"HEADER" + SAMPLES[1:].tobytes() + b"END"
    segments = [{"sample_start": first + n, "header_bytes": 4 + 2 * n} for n in (0, 1)]
    annotations = [{"sample_start": first + 1, "sample_count": 2}]
    fields = {"offset": 1000, "trailing_bytes": 3, "sha512": hashlib.sha512(content).hexdigest()}
    save_sigmf("a.sigmf-meta", "a.dat", content, segments, annotations, dataset="a.dat", **fields)
    assert (iq.read("a.sigmf-meta") == SAMPLES).all()
    save_sigmf("b.sigmf-meta", "b.sigmf-data", SAMPLES[:2].tobytes(), [], annotations, offset=1000)
    with pytest.raises(UserError, match="ends before"):
        iq.read("b.sigmf-data")


@pytest.mark.parametrize("datatype", ["cu8", "ci8", "cu16_be", "ci32_le", "rf64_be", "ri16_le"])
def test_sigmf_samples_match_the_reference_library(datatype, workdir):
    sigmf = pytest.importorskip("sigmf")
    content = np.random.default_rng(0).standard_normal(64).astype(">f8").tobytes()
    save_sigmf("a.sigmf-meta", "a.sigmf-data", content, datatype=datatype)
    expected = sigmf.fromfile("a.sigmf-meta").read_samples()
    np.testing.assert_allclose(iq.read("a.sigmf-meta"), expected, atol=1e-6)


def test_sigmf_extension_case_and_archives(workdir):
    save_sigmf("A.SIGMF-META", "A.SIGMF-DATA", SAMPLES.tobytes())
    save_sigmf("b.sigmf-meta", "b.sigmf-data", bytes(16))
    with tarfile.open("A.SIGMF.GZ", "w:gz") as tar, zipfile.ZipFile("a.sigmf.zip", "w") as zipped:
        for name in ("A.SIGMF-META", "A.SIGMF-DATA"):
            tar.add(name, f"A/{name}")
            zipped.write(name)
    for name in ("A.SIGMF-META", "A.SIGMF-DATA", "A.SIGMF.GZ", "a.sigmf.zip"):
        assert (iq.read(name) == SAMPLES).all()
    with tarfile.open("two.sigmf", "w") as tar:
        for name in ("A.SIGMF-META", "A.SIGMF-DATA", "b.sigmf-meta", "b.sigmf-data"):
            tar.add(name)
    with pytest.raises(UserError, match=r"2 recordings \(A, b\)"):
        iq.read("two.sigmf")


def test_sigmf_ignores_a_segment_that_starts_past_the_data(workdir):
    segments = [{"sample_start": 0}, {"sample_start": 9, "header_bytes": 8}]
    save_sigmf("a.sigmf-meta", "a.sigmf-data", SAMPLES.tobytes(), segments)
    assert iq.read("a.sigmf-meta").tolist() == SAMPLES.tolist()


@pytest.mark.parametrize("file_format", [None, "cf32"])
def test_a_tar_archive_is_not_read_as_samples(file_format, workdir):
    SAMPLES.tofile("samples")
    with tarfile.open("a.iq.tar", "w") as tar:
        tar.add("samples")
    with pytest.raises(UserError, match="tar archive; unpack it"):
        iq.read("a.iq.tar", file_format)


def test_a_time_column_beside_leading_silence_is_rejected(workdir):
    values = np.append(np.zeros(12_000), np.cos(np.arange(99)))
    np.save("a.npy", np.stack([np.arange(len(values)) / 1e6, values], 1))
    with pytest.raises(UserError, match="as a time"):
        iq.read("a.npy")


@pytest.mark.parametrize("times", [np.arange(99) / 1e6, np.arange(99) // 4, np.arange(4)])
def test_arrays_of_time_and_value_are_rejected(times, workdir):
    rows = np.stack([times, np.cos(np.arange(len(times)))], 1)
    np.save("rows.npy", rows)
    np.save("columns.npy", rows.T)
    savemat("a.mat", {"trace": rows})
    for name in ("rows.npy", "columns.npy", "a.mat"):
        with pytest.raises(UserError, match="as a time"):
            iq.read(name)


@pytest.mark.parametrize("name", ["a.mat", "a.npz", "a.h5"])
def test_a_path_selects_a_variable(name, workdir):
    variables = {"before": SAMPLES, "after": -SAMPLES, "rx_i": SAMPLES.imag, "rx_q": SAMPLES.real}
    savemat("a.mat", variables)
    np.savez("a.npz", **variables)
    with h5py.File("a.h5", "w") as file:
        file.update(variables)
    for variable, expected in [
        ("before", SAMPLES),
        ("after", -SAMPLES),
        ("rx", 1j * SAMPLES.conj()),
    ]:
        assert iq.read(f"{name}:{variable}").tolist() == expected.tolist()
    with pytest.raises(UserError, match="FILE:VARIABLE"):
        iq.read(name)
    with pytest.raises(UserError, match=r"no variable 'tx'; found .*before"):
        iq.read(f"{name}:tx")


def test_hdf5_groups_and_compound_types(workdir):
    with h5py.File("a.h5", "w") as file:
        file["run/rx"] = SAMPLES.view([("Q", "f"), ("I", "f")])
        file["run/tx"] = SAMPLES
        file["run/empty"] = h5py.Empty("f")
    assert iq.read("a.h5:/run/rx").tolist() == (1j * SAMPLES.conj()).tolist()
    assert iq.read("a.h5:run.tx").tolist() == SAMPLES.tolist()
    with pytest.raises(UserError, match=r"found run\.rx, run\.tx"):
        iq.read("a.h5:run")


def pack_chunk(chunk_id, content, size=None):
    return struct.pack("<4sI", chunk_id, len(content) if size is None else size) + content


def save_wav(content):
    format_chunk = pack_chunk(b"fmt ", struct.pack("<HHIIHH", 3, 2, 8000, 64_000, 8, 32))
    Path("a.wav").write_bytes(pack_chunk(b"RIFF", b"WAVE" + format_chunk + content))


@pytest.mark.parametrize(
    "content",
    [
        b"".join(
            pack_chunk(b"kiwi", bytes(10)) + pack_chunk(b"data", x.tobytes()) for x in SAMPLES
        ),
        pack_chunk(b"data", SAMPLES.tobytes(), 2**32 - 1),
        pack_chunk(b"data", SAMPLES.tobytes()) + pack_chunk(b"LIST", b"INFO"),
        pack_chunk(b"data", SAMPLES.tobytes()) + b"TAG" + bytes(125),
    ],
    ids=["several data chunks", "unknown size", "trailing chunk", "trailing tag"],
)
def test_wav_chunk_layouts(content, workdir):
    save_wav(content)
    assert iq.read("a.wav").tolist() == SAMPLES.tolist()


@pytest.mark.parametrize(("size", "cause"), [(0, "killed"), (8, "killed"), (32, "cut short")])
def test_wav_with_a_wrong_size_is_read_only_as_damaged(size, cause, workdir):
    save_wav(pack_chunk(b"data", SAMPLES.tobytes(), size))
    with pytest.raises(UserError, match=cause):
        iq.read("a.wav")
    assert (
        np.concatenate([*iq.stream_samples("a.wav", allow_damage=True)]).tolist()
        == SAMPLES.tolist()
    )


@pytest.mark.parametrize(
    "options", [{"format": "RF64"}, {"format": "WAVEX"}, {"endian": "BIG"}], ids=str
)
@pytest.mark.parametrize("subtype", ["PCM_24", "FLOAT"])
def test_wav_variants(options, subtype, workdir):
    soundfile.write("a.wav", PAIRS / 4, 8000, subtype, **options)
    assert iq.read("a.wav").tolist() == (SAMPLES / 4).tolist()
    assert iq.read_metadata("a.wav") == (8000, 3, subtype != "FLOAT")


def test_written_wav_is_valid_for_libsndfile(workdir):
    iq.write_stream("a.wav", [SAMPLES[:1], SAMPLES[1:]], sample_rate_hz=8000)
    values, rate = soundfile.read("a.wav")
    assert (values.tolist(), rate) == (PAIRS.tolist(), 8000)


@pytest.mark.parametrize("extension", ["wav", "npy", "mat", "csv", "cf32"])
def test_a_named_pipe_receives_a_complete_file(extension, workdir):
    os.mkfifo(pipe := Path(f"pipe.{extension}"))
    with ThreadPoolExecutor() as executor:
        writer = executor.submit(iq.write, pipe, SAMPLES)
        Path(f"a.{extension}").write_bytes(pipe.read_bytes())
        writer.result()
    assert iq.read(f"a.{extension}").tolist() == SAMPLES.tolist()


def test_public_recordings(shared):
    assert len(iq.read(shared / "data/recordings/wifi.ci16")) == 21_440
    path = shared / "data/amplifier/test_input.csv"
    assert (to_iq(iq.read(path)) == np.loadtxt(path, "f", delimiter=",", skiprows=1)).all()
