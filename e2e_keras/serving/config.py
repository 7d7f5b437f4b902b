"""Which models to serve. A `ConfigSource` lists them, and is called again at each poll."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from e2e_keras.errors import UserError
from e2e_keras.protocol.model_repository import CONFIG_HEADER, MOUNT_PATH, build_server_config
from e2e_keras.runs.directory import SAVED_MODELS_DIRECTORY

log = logging.getLogger(__name__)

ConfigSource = Callable[[], Sequence[ModelConfig]]


def watch_directory(root: Path) -> ConfigSource:
    """Every model under `root`, including those exported later."""
    root = root.absolute()
    if not root.is_dir():
        raise UserError(f"there is no directory {root}; train a model, or give --model_base_path")
    return lambda: build_server_config(root, str(root)).model_config_list.config


def watch_model(name: str, base_path: Path) -> ConfigSource:
    """The newest version under `base_path`."""
    if not base_path.is_dir():
        raise UserError(f"there is no directory {base_path}")
    if (base_path / "saved_model.pb").exists():
        raise UserError(f"{base_path} is one version; give the directory that holds the versions")
    return lambda: [ModelConfig(name=name, base_path=str(base_path.absolute()))]


def watch_config_file(path: Path, poll_seconds: float = 0) -> ConfigSource:
    """The models in a TF Serving model configuration, which is read again every `poll_seconds`."""
    models, read_time, last_error = _read_config(path), time.monotonic(), ""

    def list_models() -> Sequence[ModelConfig]:
        nonlocal models, read_time, last_error
        if 0 < poll_seconds <= time.monotonic() - read_time:
            read_time = time.monotonic()
            try:
                models, last_error = _read_config(path), ""
            except (UserError, OSError) as error:
                if last_error != str(error):
                    log.warning("keeping the previous configuration: %s", error)
                last_error = str(error)
        return models

    return list_models


def _resolve_base_path(base_path: str, path: Path, is_generated: bool) -> str:
    """Map a `base_path` under the container's mount point to a local directory, if one exists."""
    if Path(base_path).is_relative_to(MOUNT_PATH) and (
        is_generated or not Path(base_path).exists()
    ):
        for root in (path.parent, SAVED_MODELS_DIRECTORY):
            if (local := root.absolute() / Path(base_path).relative_to(MOUNT_PATH)).is_dir():
                return str(local)
    return base_path


def _read_config(path: Path) -> Sequence[ModelConfig]:
    try:
        text = path.read_text("utf-8-sig")
        config = text_format.Parse(text, ModelServerConfig())
    except (text_format.ParseError, UnicodeError) as error:
        raise UserError(f"{path} is not a model configuration: {error}") from error
    models = config.model_config_list.config
    if not models:
        raise UserError(f"{path} lists no models")
    names = [model.name for model in models]
    for model in models:
        if not model.name or names.count(model.name) > 1:
            raise UserError(f"{path}: each model needs a unique name; got {model.name!r}")
        if model.model_platform != "tensorflow":
            raise UserError(f'{path}: model {model.name!r} needs model_platform: "tensorflow"')
        model.base_path = _resolve_base_path(model.base_path, path, text.startswith(CONFIG_HEADER))
        if not (Path(model.base_path).is_absolute() and Path(model.base_path).is_dir()):
            raise UserError(
                f"{path}: base_path must be an absolute directory path; got {model.base_path!r}"
            )
    return models
