"""Finished Keras models, as .keras files."""

from pathlib import Path

from e2e_keras.backend import keras, use_cpu
from e2e_keras.core import files
from e2e_keras.errors import UserError
from e2e_keras.models.pair import ModemNetworks


def save_models(directory: Path, **models: keras.Model | None) -> None:
    for name, model in models.items():
        if model is not None:
            with files.write_atomically(
                directory / f"{name}.keras", overwrite=True
            ) as temporary_path:
                model.save(temporary_path)


@use_cpu()
def load_model(directory: Path, name: str) -> keras.Model:
    """Keras's safe mode runs no code from the file. It needs `Scheme.register_layers`."""
    path = directory / f"{name}.keras"
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras, zipfile and h5py each raise their own exception types
        raise UserError(f"{path} is missing or damaged: {str(error)[:200]}") from error


def load_modem_networks(directory: Path) -> ModemNetworks:
    return ModemNetworks(*(load_model(directory, name) for name in ModemNetworks._fields))
