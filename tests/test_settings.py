import json
from dataclasses import asdict

import numpy as np
import pytest

from e2e_keras.errors import UserError
from e2e_keras.settings import KEYS, Settings, parse_snr_grid, read_options


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bits", 0),
        ("bits", 13),
        ("bits", 7.5),
        ("bits", True),
        ("bits", "8"),
        ("bits", None),
        ("uses", 129),
        ("pilots", -1),
        ("pilots", 10**9),
        ("budget", 0),
        ("budget", float("inf")),
        ("seed", -1),
        ("snr_db", "nan"),
        ("snr_db", "ten"),
        ("snr_db", "20:0"),
        ("snr_db", "0:20:2"),
        ("snr_db", []),
        ("snr_db", 1e9),
        ("peak_db", float("nan")),
        ("power", "peak"),
        ("trainer", "sgd"),
        ("channel", ""),
    ],
)
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=key):
        Settings(**{key: value})


def test_spellings_of_one_value_are_equal():
    assert Settings(snr_db="10") == Settings(snr_db=[10, 10]) == Settings(bits=np.int64(8))
    assert Settings(snr_db="-5:20") == Settings(snr_db=[-5, 20])
    assert Settings(budget=1e6) == Settings(budget=1_000_000)


def test_settings_survive_json():
    settings = Settings(bits=np.int32(12), uses=128, snr_db=(0, 20), peak_db=np.float32(3))
    assert Settings.from_mapping(json.loads(json.dumps(asdict(settings)))) == settings


@pytest.mark.parametrize(
    ("written", "snrs"),
    [("0:4:2", (0, 2, 4)), ("0:0.3:0.1", (0, 0.1, 0.2, 0.3)), ("10,-2", (-2, 10)), (7, (7,))],
)
def test_snr_grids(written, snrs):
    assert parse_snr_grid(written) == snrs


@pytest.mark.parametrize("written", ["0:20:0", "20:0:2", "0:20:1e-12", "0:inf:1", "nan", "", []])
def test_a_bad_snr_grid_is_refused(written):
    with pytest.raises(UserError):
        parse_snr_grid(written)


def test_a_settings_file_may_come_from_windows_and_spell_keys_as_options(tmp_path):
    path = tmp_path / "job.toml"
    path.write_bytes(b"\xef\xbb\xbfBits = 4\r\n\r\nsnr-db = 3\r\n")
    assert read_options(path, KEYS) == {"bits": 4, "snr_db": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pilot = 2", "did you mean pilots"),
        ("snr-db = 1\nsnr_db = 2", "twice"),
        ("bits = ", "not valid TOML"),
    ],
)
def test_a_fault_in_a_settings_file_is_named(tmp_path, text, message):
    path = tmp_path / "job.toml"
    path.write_text(text)
    with pytest.raises(UserError, match=f"job.toml.*{message}"):
        read_options(path, KEYS)
