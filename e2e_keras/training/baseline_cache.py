"""Train our receiver for a baseline's code, and reuse it while the link stays the same."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from e2e_keras.channels.link import Link
from e2e_keras.codes import Code
from e2e_keras.core import files
from e2e_keras.errors import UserError
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.runs.directory import lock_directory, read_json, write_json
from e2e_keras.runs.store import load_modem_networks, save_models
from e2e_keras.training.journal import Journal
from e2e_keras.training.rounds import RoundTrainer

CACHE_VERSION = 4  # increase it when a trainer changes, so that older receivers are not reused


@dataclass(frozen=True)
class BaselineCache:
    """A stored receiver is reused only if the link reproduces every block it was trained on.

    Training it again would then give the same receiver. A file hash could not show that, since the
    link may import other files or drive hardware. Without a `directory`, nothing is stored.
    """

    link: Link
    build_trainer: Callable[[Code | None, Path | None], RoundTrainer]  # (code, journal directory)
    directory: Path | None

    def get_networks(self, code: Code | None) -> tuple[str, ModemNetworks]:
        """The name of `code` and its networks. None selects the best classical code."""
        if self.directory is None:
            return self._train_networks(code, None)
        key = hashlib.sha256(code.symbols.tobytes()).hexdigest()[:12] if code else "classical"
        entry = self.directory / f"{key}-{CACHE_VERSION}"
        entry.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(entry))
            except UserError:  # another evaluation is using it
                return self._train_networks(code, None)
            return self._load_networks(entry) or self._train_networks(code, entry)

    def _load_networks(self, entry: Path) -> tuple[str, ModemNetworks] | None:
        """The stored networks, or None if the link has changed.

        They are renamed during the check, so that an interruption cannot leave stale ones.
        """
        verified, unverified = entry / "pair", entry / "unverified"
        shutil.rmtree(unverified, ignore_errors=True)
        with suppress(FileNotFoundError):
            verified.rename(unverified)
        try:
            if Journal(entry / "blocks").verify_link(self.link) and unverified.exists():
                with suppress(UserError):  # damaged networks are trained again from their blocks
                    name = read_json(unverified / "code.json", "name")["name"]
                    networks = load_modem_networks(unverified)
                    unverified.rename(verified)
                    return name, networks
            return None
        finally:
            shutil.rmtree(unverified, ignore_errors=True)

    def _train_networks(self, code: Code | None, entry: Path | None) -> tuple[str, ModemNetworks]:
        trainer = self.build_trainer(code, entry and entry / "blocks")
        while not trainer.is_finished:
            trainer.run_round()
        name, networks = trainer.schedule.start_name, trainer.networks
        if entry:
            with files.write_atomically(entry / "pair") as temporary_path:
                save_models(temporary_path, **networks._asdict())
                write_json(temporary_path / "code.json", {"name": name})
        return name, networks
