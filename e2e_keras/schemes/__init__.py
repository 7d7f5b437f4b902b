"""The kinds of modem. To add one, add a package here, and its name to `settings.SCHEMES`."""

import importlib

from e2e_keras.schemes.base import Scheme
from e2e_keras.settings import Settings


def get_scheme(settings: Settings) -> Scheme:
    return importlib.import_module(f"{__name__}.{settings.scheme}").SCHEME
