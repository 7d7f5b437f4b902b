"""TF Serving's directory layout, ROOT/NAME/VERSION, and the configuration that lists it."""

import os
import re
from pathlib import Path

from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

SERVED_VERSION_COUNT = 2  # so that a job pinned to one version survives the next export
CONFIG_NAME = "models.config"
CONFIG_HEADER = "# Rewritten by every export. Remove this line to keep your own edits.\n"
MOUNT_PATH = "/models"  # where the files in serving/ put saved_models


def list_versions(base: Path) -> dict[int, Path]:
    """The entries of `base` whose names are numbers."""
    entries = base.iterdir() if base.is_dir() else ()
    return {int(each.name): each for each in entries if re.fullmatch("[0-9]{1,18}", each.name)}


def get_history_directory(base: Path) -> Path:
    """The directory that records, as empty files, every version ever published in `base`.

    It lies outside `base` if possible, so that it survives when the model is deleted.
    A server never reloads a number that it has loaded, so no number may be used twice.
    """
    base = Path(os.path.abspath(base))  # noqa: PTH100
    return (base.parent if os.access(base.parent, os.W_OK) else base) / ".versions" / base.name


def get_next_version(base: Path) -> int:
    return max(list_versions(base) | list_versions(get_history_directory(base)), default=0) + 1


def build_server_config(root: Path, mount: str) -> ModelServerConfig:
    """Every model under `root`, for a server that sees that directory at the path `mount`."""
    models = [
        ModelConfig(
            name=base.name,
            base_path=f"{mount}/{base.name}",
            model_platform="tensorflow",
            model_version_policy={"latest": {"num_versions": SERVED_VERSION_COUNT}},
        )
        for base in sorted(root.glob("[!.]*"))
        if base.name.isprintable() and list_versions(base)  # protobuf takes only UTF-8
    ]
    return ModelServerConfig(model_config_list={"config": models})
