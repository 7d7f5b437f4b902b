"""Failures that a user can act on. The command line prints each as one line."""

import importlib
from types import ModuleType


class UserError(Exception):
    """Bad input or a bad environment; the message names the cause."""


class LinkError(UserError):
    """The link raised, hung, died or returned something unusable."""


class DivergenceError(UserError):
    """Training produced a loss or a weight that is not finite."""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'this needs {module}; in the e2e-keras checkout, run: pip install ".[{extra}]"'
        ) from error
