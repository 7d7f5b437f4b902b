"""Learn a radio transmitter and receiver through a link that cannot be differentiated.

modem = e2e_keras.train(channel=my_link, bits=8, uses=8)
messages = modem.decode(my_link(modem.encode([3, 141])))
"""

import importlib
from typing import TYPE_CHECKING, Any

from e2e_keras.errors import DivergenceError, LinkError, UserError

if TYPE_CHECKING:
    from e2e_keras.api import Modem, load, train

__all__ = ["DivergenceError", "LinkError", "Modem", "UserError", "load", "train"]


def __getattr__(name: str) -> Any:
    """TensorFlow takes seconds to import, so the API loads when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("e2e_keras.api"), name)
