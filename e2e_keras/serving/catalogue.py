"""Synchronises the loaded versions of every model with the file system."""

import gc
import logging
from pathlib import Path

from grpc import StatusCode

from e2e_keras.errors import UserError
from e2e_keras.protocol.model_repository import list_versions
from e2e_keras.serving.config import ConfigSource
from e2e_keras.serving.model import ServedModel
from e2e_keras.serving.status import InvalidArgumentError, RequestError

# isort: split
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

log = logging.getLogger(__name__)

Listing = set[tuple[Path, int, int]]


def _list_files(directory: Path) -> Listing:
    """The size and mtime of every file in `directory`, to detect an incomplete copy."""
    stats = {path: path.stat() for path in directory.rglob("*")}
    return {(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


class ModelVersions:
    """The versions of one model.

    One thread polls while others read, so shared dicts are replaced and never changed in place.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.is_configured = config, True
        self.labels: dict[str, int] = {}
        self.available: dict[int, ServedModel] = {}
        self.statuses: dict[int, ModelVersionStatus] = {}
        self._last_listings: dict[int, Listing] = {}
        self._failed_listings: dict[int, Listing] = {}

    def poll_versions(self, *, wait_for_copies: bool) -> bool:
        """Load the versions that the policy selects, except those that failed to load.

        Returns whether any version was unloaded.
        """
        directories = list_versions(Path(self.config.base_path)) if self.is_configured else {}
        policy = self.config.model_version_policy
        if policy.HasField("specific"):
            directories = {
                n: path for n, path in directories.items() if n in policy.specific.versions
            }
        unlimited = policy.HasField("all") or policy.HasField("specific")
        limit = len(directories) if unlimited else policy.latest.num_versions or 1
        retained: dict[int, ServedModel] = {}
        for version in sorted(directories, reverse=True):
            if len(retained) == limit:
                break
            model = self.available.get(version)
            if model := model or self._load_version(version, directories[version], wait_for_copies):
                retained[version] = model
        if directories and not retained:
            retained = self.available  # keep serving the old versions until a new one loads
        # A label moves only once its new version has loaded.
        previous, self.available = self.available, self.available | retained
        self.labels = {
            label: version if version in retained else self.labels.get(label, version)
            for label, version in self.config.version_labels.items()
        }
        self.available = retained
        for version in sorted(retained.keys() - previous.keys()):
            self._set_status(version, "AVAILABLE")
            log.info("%s: serving version %d", self.config.name, version)
        for version in previous.keys() - retained.keys():
            self._set_status(version, "END")
            log.info("%s: unloaded version %d", self.config.name, version)
        return bool(previous.keys() - retained.keys())

    def _load_version(
        self, version: int, directory: Path, wait_for_copies: bool
    ) -> ServedModel | None:
        listing, previous_listing = _list_files(directory), self._last_listings.get(version)
        self._last_listings[version] = listing
        is_changing = wait_for_copies and listing != previous_listing
        if is_changing or listing == self._failed_listings.get(version):
            return None
        self._set_status(version, "LOADING")
        try:
            return ServedModel(directory)
        except Exception as error:  # TensorFlow's loader raises many exception types
            reason = str(error).strip().partition("\n")[0]
            self._failed_listings[version] = listing
            self._set_status(version, "END", reason or type(error).__name__)
            log.warning("%s: version %d does not load: %s", self.config.name, version, reason)
            return None

    def _set_status(self, version: int, state: str, error: str = "") -> None:
        status = {"error_code": "UNKNOWN" if error else "OK", "error_message": error}
        entry = ModelVersionStatus(version=version, state=state, status=status)
        self.statuses = self.statuses | {version: entry}


class Catalogue:
    """Loads every model of `source`, and raises if there are versions but none loads."""

    def __init__(self, source: ConfigSource) -> None:
        self._source = source
        self.models: dict[str, ModelVersions] = {}
        self.poll_models(wait_for_copies=False)
        if not any(versions.available for versions in self.models.values()):
            if any(versions.statuses for versions in self.models.values()):
                raise UserError("no version of any model could be loaded")
            log.warning("there is no model yet; each will be served once it is exported")

    def poll_models(self, *, wait_for_copies: bool = True) -> None:
        configs = {config.name: config for config in self._source()}
        self.models = self.models | {
            name: ModelVersions(config)
            for name, config in configs.items()
            if name not in self.models or self.models[name].config.base_path != config.base_path
        }
        for name, versions in self.models.items():
            versions.config = configs.get(name, versions.config)
            versions.is_configured = name in configs
            try:
                if versions.poll_versions(wait_for_copies=wait_for_copies):
                    gc.collect()  # a graph is full of reference cycles
            except OSError as error:
                log.warning("%s: %s", name, error)

    def find_model(self, spec: ModelSpec) -> ServedModel:
        if not spec.name:
            raise InvalidArgumentError("model_spec.name is missing")
        versions, choice = self.models.get(spec.name), spec.WhichOneof("version_choice")
        labels, available = (versions.labels, versions.available) if versions else ({}, {})
        if choice == "version_label":
            if spec.version_label not in labels:
                raise InvalidArgumentError(
                    f"model {spec.name!r} has no version label {spec.version_label!r}"
                )
            version = labels[spec.version_label]
        else:
            version = spec.version.value if choice else max(available, default=-1)
        if version not in available:
            servable = f"Specific({spec.name}, {version})" if choice else f"Latest({spec.name})"
            raise RequestError(StatusCode.NOT_FOUND, f"Servable not found for request: {servable}")
        return available[version]

    def get_status(self, spec: ModelSpec) -> GetModelStatusResponse:
        statuses = [
            status
            for version, status in sorted(self._get_versions(spec).statuses.items(), reverse=True)
            if not spec.HasField("version") or version == spec.version.value
        ]
        if not statuses:
            raise RequestError(StatusCode.NOT_FOUND, f"model {spec.name!r} has no such version")
        return GetModelStatusResponse(model_version_status=statuses)

    def _get_versions(self, spec: ModelSpec) -> ModelVersions:
        if not spec.name:
            raise InvalidArgumentError("model_spec.name is missing")
        if spec.name not in self.models:
            raise RequestError(
                StatusCode.NOT_FOUND, f"there is no model {spec.name!r} among {sorted(self.models)}"
            )
        return self.models[spec.name]
